/* Packets to and from peers, and the doorbells that go with them. */
#include "adapter/adapter.h"
#include "base/clock.h"
#include "base/watch.h"

/* How long a datagram waits for a full ring that does not move. */
#define STALL_TIME (250 * MILLISECOND)

static bool holds_lease(const struct peer *peer)
{
    return peer->tables && atomic_load_explicit(&peer->tables->is_leased, memory_order_relaxed);
}

/* After its ring has changed. A peer that polls needs nothing more, unless an ACK is held back. */
static void touch(struct peer *peer)
{
    atomic_signal_fence(memory_order_seq_cst);
    bool is_listed = list_is_linked(&peer->touched_node);

    if (likely(holds_lease(peer) && !peer->out.holds_ack)) {
        peer->has_news = false;
        if (is_listed)
            list_remove(&peer->touched_node);
    } else if (!is_listed) {
        list_append(&peer->adapter->touched, &peer->touched_node);
    }
}

void peer_note_sent(struct peer *peer, const struct wire_packet *packet)
{
    peer->has_news = true;
    if ((packet->opcode & WIRE_OPERATION_MASK) != WIRE_ACK) {
        peer->may_be_waited = true;
        peer->owes_answer =
            (packet->opcode & WIRE_TRANSPORT_MASK) == WIRE_RC && packet->ack_request;
    }
    touch(peer);
}

int peer_send(struct peer *peer, const struct wire_packet *packet,
              const struct ring_envelope *envelope, const struct iovec *pieces, unsigned count)
{
    int error = ring_send(&peer->out, packet, envelope, pieces, count);

    if (!error)
        peer_note_sent(peer, packet);
    return error;
}

bool peer_is_worth_waiting_for(struct peer *peer)
{
    uint64_t now = clock_now();

    if (!peer->stalled_since || peer->stalled_at != peer->out.consumed) {
        peer->stalled_at = peer->out.consumed;
        peer->stalled_since = now;
    }
    if (now - peer->stalled_since >= STALL_TIME)
        return false;
    progress_retry_at(peer->adapter, peer->stalled_since + STALL_TIME);
    return true;
}

unsigned peer_receive(struct peer *peer, unsigned budget)
{
    if (!ring_has_packet(&peer->in))
        return 0;
    peer->owes_answer = false;
    unsigned count = ring_receive(&peer->in, budget, route_from_peer, peer);

    touch(peer); /* it may be waiting for the room that this made */
    return count;
}

void peer_receive_all(struct peer *peer)
{
    uint32_t until = peer->in.consumed + RING_SLOTS;

    while (peer->in.consumed != until && peer_receive(peer, until - peer->in.consumed))
        continue;
    spill_receive(peer->its_spill, &peer->in, route_from_peer, peer);
}

bool peers_receive(struct adapter *adapter, unsigned budget)
{
    unsigned count = 0;

    list_for_each (node, &adapter->peers)
        count += peer_receive(container_of(node, struct peer, node), budget);
    return count;
}

static bool take_flag(atomic_bool *flag)
{
    return atomic_load_explicit(flag, memory_order_relaxed) && atomic_exchange(flag, false);
}

void peers_flush(struct adapter *adapter)
{
    for (struct list *node; (node = list_pop(&adapter->touched));) {
        struct peer *peer = container_of(node, struct peer, touched_node);
        bool has_news = peer->has_news;

        peer->has_news = false;
        ring_flush(&peer->out);
        if (!peer->tables || holds_lease(peer))
            continue;
        atomic_store_explicit(&adapter->progress.has_served_sleeper, true, memory_order_relaxed);

        /* The peer sets its flag, then looks at the ring; we fill the ring, then look at the flag.
         */
        atomic_thread_fence(memory_order_seq_cst);
        if ((take_flag(&peer->in.ring->producer_waits) || has_news) &&
            take_flag(&peer->tables->needs_doorbell))
            doorbell_ring(peer->doorbell);
    }
}

/* A peer with a lease may have turned from polling to other work. Its thread then takes over. */
static void nudge(struct peer *peer)
{
    unsigned heartbeat = atomic_load_explicit(&peer->tables->heartbeat, memory_order_relaxed);
    bool has_stopped_polling = heartbeat == peer->heartbeat_seen && heartbeat % 2 == 0;

    peer->heartbeat_seen = heartbeat;
    if (!peer->owes_answer && ring_has_passed(&peer->out, peer->out.produced)) {
        peer->may_be_waited = false;
    } else if (has_stopped_polling) {
        doorbell_ring(peer->doorbell);
        peer->may_be_waited = false;
    }
}

/* Returns whether a peer polls on this CPU, and so cannot answer while we spin. */
bool peers_nudge(struct adapter *adapter, int cpu)
{
    bool shares_cpu = false;

    list_for_each (node, &adapter->peers) {
        struct peer *peer = container_of(node, struct peer, node);

        if (!peer->tables || peer->member == adapter->shard.fabric.member)
            continue;
        if (peer->may_be_waited)
            nudge(peer);
        shares_cpu |= atomic_load_explicit(&peer->tables->cpu, memory_order_relaxed) == cpu &&
                      !atomic_load_explicit(&peer->tables->needs_doorbell, memory_order_relaxed);
    }
    return shares_cpu;
}
