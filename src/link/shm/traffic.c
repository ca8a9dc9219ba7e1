/*
 * Packets to and from peers, and the doorbells that go with them. A peer that holds a lease polls
 * its rings, and gets no doorbell: see adapter/progress.h, and tests/models/lease.pml.
 */
#include "base/clock.h"
#include "link/shm/inside.h"

#include <sched.h>

/* How long a datagram waits for a full ring that does not move. */
#define STALL_TIME (250 * MILLISECOND)

static bool holds_lease(const struct shm_peer *peer)
{
    return atomic_load_explicit(&peer->status->is_leased, memory_order_relaxed);
}

/* After its ring has changed. A peer that polls needs nothing more, unless an ACK is held back. */
static ALWAYS_INLINE void touch(struct shm_peer *peer)
{
    atomic_signal_fence(memory_order_seq_cst);
    bool is_listed = list_is_linked(&peer->touched_node);

    if (likely(holds_lease(peer) && !peer->out.holds_ack)) {
        peer->has_news = false;
        if (is_listed)
            list_remove(&peer->touched_node);
    } else if (!is_listed) {
        list_append(&shm_link_of(peer)->touched, &peer->touched_node);
    }
}

static ALWAYS_INLINE void note_sent(struct shm_peer *peer, const struct wire_packet *packet)
{
    peer->has_news = true;
    if ((packet->opcode & WIRE_OPERATION_MASK) != WIRE_ACK) {
        peer->may_be_waited = true;
        peer->owes_answer =
            (packet->opcode & WIRE_TRANSPORT_MASK) == WIRE_RC && packet->ack_request;
    }
    touch(peer);
}

int shm_send(struct shm_peer *peer, const struct wire_packet *packet,
             const struct link_envelope *envelope, const struct iovec *pieces, unsigned count)
{
    int error = ring_send(&peer->out, packet, envelope, pieces, count);

    if (!error)
        note_sent(peer, packet);
    return error;
}

int peer_send_datagram(struct shm_peer *peer, const struct wire_path *path,
                       const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    struct wire_path arrival = wire_path_reverse(path);
    bool is_urgent =
        packet->dest_qpn <= WIRE_GSI_QPN || (packet->opcode & WIRE_OPERATION_MASK) == WIRE_ACK;

    return shm_send(peer, packet, &(struct link_envelope){.path = &arrival, .is_urgent = is_urgent},
                    pieces, count);
}

static struct shm_peer *peer_of_flow(const struct link_flow *flow)
{
    return container_of(flow->peer, struct shm_peer, base);
}

/* A request that waits for room is marked too: it waits for all that is in the ring. */
static ALWAYS_INLINE void mark_request(struct link_flow *flow, const struct wire_packet *packet)
{
    if (wire_traits[packet->opcode] & WIRE_IS_RESPONSE)
        return;
    flow->last_sent = peer_of_flow(flow)->out.produced;
    flow->has_sent = true;
}

int peer_send_in_flow(struct link_flow *flow, const struct wire_path *path,
                      const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    struct shm_peer *peer = peer_of_flow(flow);

    (void)path;
    /* Bulk data waits to learn whether it can go by reference, rather than fill the ring's pages.
     */
    if (unlikely(!peer->has_said_if_it_copies) && !flow->has_lost_peer &&
        (packet->opcode & WIRE_TRANSPORT_MASK) == WIRE_RC &&
        !(wire_traits[packet->opcode] & (WIRE_IS_RESPONSE | WIRE_IS_LAST)))
        return -EAGAIN;

    int error =
        shm_send(peer, packet, &(struct link_envelope){.target = flow->target}, pieces, count);

    mark_request(flow, packet);
    return error;
}

ALWAYS_INLINE bool shm_send_small(struct link_flow *flow, const struct wire_packet *packet,
                                  const void *payload)
{
    if (unlikely(flow->send != peer_send_in_flow ||
                 !ring_send_small(&peer_of_flow(flow)->out, packet, flow->target, payload)))
        return false;
    mark_request(flow, packet);
    note_sent(peer_of_flow(flow), packet);
    return true;
}

int peer_send_with_path(struct link_flow *flow, const struct wire_path *path,
                        const struct wire_packet *packet, const struct iovec *pieces,
                        unsigned count)
{
    int error = peer_send_datagram(peer_of_flow(flow), path, packet, pieces, count);

    mark_request(flow, packet);
    return error;
}

int peer_send_to_spill(struct link_flow *flow, const struct wire_path *path,
                       const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    struct shm_peer *peer = peer_of_flow(flow);

    (void)path;
    return spill_send(peer->our_spill, &peer->out, packet, flow->target, pieces, count);
}

bool peer_is_worth_waiting_for(struct shm_peer *peer)
{
    uint64_t now = clock_now();

    if (!peer->stalled_since || peer->stalled_at != peer->out.consumed) {
        peer->stalled_at = peer->out.consumed;
        peer->stalled_since = now;
    }
    if (now - peer->stalled_since >= STALL_TIME)
        return false;
    link_retry_at(peer->base.link->owner, peer->stalled_since + STALL_TIME);
    return true;
}

bool shm_has_taken(struct shm_peer *peer, uint32_t mark)
{
    return ring_has_passed(&peer->out, mark);
}

bool shm_drain(struct shm_peer *peer, uint64_t deadline)
{
    shm_flush(peer->base.link);
    while (!shm_has_taken_all(peer))
        if (clock_now() > deadline)
            return false;
    return spill_is_empty(peer->our_spill);
}

bool shm_holds_back_ack(const struct shm_link *link, int member)
{
    list_for_each (node, &link->peers)
        if (shm_peer_at(node)->base.member == member &&
            atomic_load(&shm_peer_at(node)->in.ring->ack_is_coming))
            return true;
    return false;
}

ALWAYS_INLINE void shm_receive_from(struct shm_peer *peer, unsigned budget, link_shortcut *shortcut,
                                    link_deliver *deliver)
{
    peer->owes_answer = false;
    ring_receive(&peer->in, budget, shortcut, deliver, &peer->base);
    touch(peer); /* it may be waiting for the room that this made */
}

void peer_receive(struct shm_peer *peer, unsigned budget)
{
    shm_receive_from(peer, budget, NULL, upcalls_of(peer)->deliver);
}

void shm_receive_spill(struct shm_peer *peer)
{
    spill_receive(peer->its_spill, &peer->in, upcalls_of(peer)->deliver, &peer->base);
}

void peer_receive_all(struct shm_peer *peer)
{
    uint32_t until = peer->in.consumed + RING_SLOTS;

    while (peer->in.consumed != until && ring_has_packet(&peer->in))
        peer_receive(peer, until - peer->in.consumed);
    shm_receive_spill(peer);
}

/* A delivery may add a peer, but never removes the one that it came from. */
ALWAYS_INLINE bool shm_receive(struct shm_link *link, unsigned budget, shm_receiver *receive)
{
    bool has_received = false;

    if (unlikely(atomic_load_explicit(link->unpark_flag, memory_order_relaxed)))
        parking_unpark_busy(link);
    for (struct list *node = link->polled.next; node != &link->polled; node = node->next) {
        struct shm_peer *peer = container_of(node, struct shm_peer, polled_node);

        if (ring_has_packet(&peer->in)) {
            receive(peer, budget);
            has_received = true;
        }
    }
    return has_received;
}

static bool take_flag(atomic_bool *flag)
{
    return atomic_load_explicit(flag, memory_order_relaxed) && atomic_exchange(flag, false);
}

void shm_flush(struct link *base)
{
    struct shm_link *link = shm_of(base);

    for (struct list *node; (node = list_pop(&link->touched));) {
        struct shm_peer *peer = container_of(node, struct shm_peer, touched_node);
        bool has_news = peer->has_news;

        peer->has_news = false;
        ring_flush(&peer->out);
        if (!peer->base.tables || holds_lease(peer))
            continue;
        atomic_store_explicit(&link->has_served_sleeper, true, memory_order_relaxed);

        /* The peer sets its flag and then reads the ring. We write the ring and then read the flag.
         */
        atomic_thread_fence(memory_order_seq_cst);
        if ((take_flag(&peer->in.ring->producer_waits) || has_news) &&
            take_flag(&peer->status->needs_doorbell))
            doorbell_ring(peer->doorbell);
    }
}

/* A peer with a lease may have turned from polling to other work. Its thread then takes over. */
static void nudge(struct shm_peer *peer)
{
    unsigned heartbeat = atomic_load_explicit(&peer->status->heartbeat, memory_order_relaxed);
    bool has_stopped_polling = heartbeat == peer->heartbeat_seen && heartbeat % 2 == 0;

    peer->heartbeat_seen = heartbeat;
    if (!peer->owes_answer && shm_has_taken_all(peer)) {
        peer->may_be_waited = false;
    } else if (has_stopped_polling) {
        doorbell_ring(peer->doorbell);
        peer->may_be_waited = false;
    }
}

bool shm_nudge(struct shm_link *link, int cpu)
{
    bool shares_cpu = false;

    list_for_each (node, &link->peers) {
        struct shm_peer *peer = shm_peer_at(node);

        if (!peer->base.tables || peer->base.member == link->self.member->number)
            continue;
        if (peer->may_be_waited)
            nudge(peer);
        shares_cpu |= atomic_load_explicit(&peer->status->cpu, memory_order_relaxed) == cpu &&
                      !atomic_load_explicit(&peer->status->needs_doorbell, memory_order_relaxed);
    }
    return shares_cpu;
}

enum shm_lag shm_wake_laggards(struct shm_link *link)
{
    enum shm_lag lag = SHM_NO_LAG;

    list_for_each (node, &link->peers) {
        struct shm_peer *peer = shm_peer_at(node);

        if (!peer->may_be_waited || !holds_lease(peer) || shm_has_taken_all(peer))
            continue;

        unsigned heartbeat = peer->status->heartbeat;

        if (heartbeat % 2 && heartbeat != peer->heartbeat_excused) {
            peer->heartbeat_excused = heartbeat;
            lag = SHM_IN_POLL;
        } else if (heartbeat % 2 == 0) {
            doorbell_ring(peer->doorbell);
            lag = MAX(lag, SHM_WOKEN);
        }
    }
    return lag;
}

void shm_invite(struct shm_peer *peer)
{
    atomic_store(&peer->status->inviter, sched_getcpu() + 1);
    if (take_flag(&peer->status->needs_doorbell))
        doorbell_ring(peer->doorbell);
}
