#include "hca/delegation.h"

#include "hca/sequence.h"

#include <errno.h>

/* Looking at a target that is in the way costs system calls. */
#define SECOND_TRY MILLISECOND

/* So many delegated requests save more time than a recall costs. */
#define WORTH_A_RECALL 64

static bool send_is_delegable(const struct hca_qp *qp, const struct hca_send *send)
{
    return is_delegable(qp, send_is_one_sided_copy(send), send->length);
}

static bool change(struct hca_qp_shared *shared, uint64_t from, uint64_t to)
{
    return atomic_compare_exchange_strong(&shared->sequence, &from, to);
}

/* Only speed depends on this: the target checks the key. Shared pages need no system call. */
static bool is_plain_target(const struct hca_qp *qp, uint32_t key)
{
    const struct hca_key_table *keys = qp->route->peer_keys;
    const struct hca_key *entry = &keys->entries[qp->peer_key_slot & (keys->count - 1)];

    if (unlikely(entry->key != key))
        entry = &keys->entries[hca_key_slot(keys, key)];
    return !entry->memory && !atomic_load_explicit(&entry->is_shared, memory_order_relaxed);
}

static bool may_delegate(const struct hca_qp *qp, const struct hca_send *send)
{
    const struct hca_requester *requester = &qp->requester;

    return qp->route->peer_polls && send_is_delegable(qp, send) &&
           requester->delegated == requester->current - requester->oldest &&
           requester->next_psn == requester->fresh_psn && is_plain_target(qp, send->remote.key);
}

static bool is_allowed(const struct hca_qp *qp)
{
    return qp->hca->delegations_left && !qp->route->delegating.left &&
           !qp->requester.has_recalled && qp->requester.delegated < UINT8_MAX &&
           (qp->requester.delegated ||
            atomic_load_explicit(qp->route->peer_polls, memory_order_relaxed));
}

ALWAYS_INLINE bool delegation_is_granted(const struct hca_qp *qp, const struct hca_send *send)
{
    return may_delegate(qp, send) && is_allowed(qp);
}

bool delegation_is_chosen(struct hca_qp *qp, const struct hca_send *send)
{
    if (!may_delegate(qp, send) || backoff_holds(&qp->route->delegating))
        return false;
    if (qp->requester.has_recalled) {
        const struct hca_qp_shared *peer = direct_peer(qp);

        if (!peer || (sequence_load(peer) & SEQUENCE_RECALLED))
            return false;
        qp->requester.has_recalled = false;
    }
    if (!is_allowed(qp))
        qp->hca->link->consider_delegating(qp->route);
    return is_allowed(qp);
}

void delegation_note_sent(struct hca_qp *qp)
{
    qp->requester.delegated++;
    qp->hca->delegations_left--;
    qp->hca->delegations++;
    qp->route->delegations++;
}

/* A READ that has not been answered is read again, as it would be for a duplicate. */
static bool complete_executed(struct hca_qp *qp, struct hca_qp_shared *peer, uint32_t expected)
{
    struct hca_requester *requester = &qp->requester;

    while (requester->delegated && requester->unacked_psn != expected) {
        const struct hca_send *send = qp->face->send_at(qp, requester->oldest);

        if (send->operation == HCA_READ) {
            if (!direct_read_again(qp, send))
                return false;
            atomic_store(&peer->last_reread, requester->unacked_psn + 1);
            requester->reads_in_flight--;
        }
        completer_acknowledge_part(qp, send, 1);
    }
    return true;
}

/* Finishes or undoes the step in which the target has stopped. Returns the word, if it could. */
static uint64_t settle_doubt(struct hca_qp *qp, struct hca_qp_shared *peer, uint64_t busy)
{
    uint64_t doubted = busy | SEQUENCE_DOUBTED;
    int has_placed =
        change(peer, busy, doubted) ? qp->hca->link->has_placed(qp->route, peer) : -EBUSY;

    if (has_placed >= 0)
        change(peer, doubted, has_placed ? sequence_after(busy, 1, true) : busy & ~SEQUENCE_FLAGS);
    return sequence_load(peer);
}

static bool take_back(struct hca_qp *qp, struct hca_qp_shared *peer, uint64_t sequence)
{
    struct hca_requester *requester = &qp->requester;

    atomic_store(&peer->recalled_until, requester->fresh_psn);
    if (!change(peer, sequence, sequence | SEQUENCE_RECALLED))
        return false;
    qp->counters->recalled_requests += requester->delegated;
    requester->has_recalled = true;
    requester->fresh_psn = requester->unacked_psn;
    requester->timer_kind = HCA_TIMER_OFF;
    completer_go_back(qp);
    hca_qp_wake(qp);
    backoff_fail(&qp->route->delegating, qp->route->delegations, WORTH_A_RECALL);
    return true;
}

/* For a target that has failed, or left: its answers or the retries decide what happens. */
static bool give_up(struct hca_qp *qp)
{
    qp->requester.delegated = 0;
    completer_after_progress(qp);
    return true;
}

/* When it has waited, it recalls nothing from a target that has moved on, and doubts a busy one. */
static bool recall(struct hca_qp *qp, bool has_waited)
{
    struct hca_requester *requester = &qp->requester;
    struct hca_qp_shared *peer = direct_peer(qp);
    uint32_t unacked = requester->unacked_psn;

    if (!peer)
        return give_up(qp);

    uint64_t sequence = sequence_load(peer);

    if (!direct_is_connected(qp, peer, sequence) ||
        psn_distance(unacked, sequence_psn(sequence)) > psn_distance(unacked, requester->fresh_psn))
        return give_up(qp);
    if (has_waited && sequence_psn(sequence) == unacked && (sequence & SEQUENCE_BUSY) &&
        sequence_generation(settle_doubt(qp, peer, sequence)) == sequence_generation(sequence))
        return recall(qp, false);
    if (!complete_executed(qp, peer, sequence_psn(sequence)))
        return give_up(qp);
    if (requester->unacked_psn != unacked) {
        completer_after_progress(qp);
        if (has_waited || !requester->delegated)
            return true;
    }
    return !(sequence & SEQUENCE_FLAGS) && take_back(qp, peer, sequence);
}

bool delegation_recall(struct hca_qp *qp)
{
    return recall(qp, false);
}

void hca_qp_finish_delegated(struct hca_qp *qp)
{
    struct hca_requester *requester = &qp->requester;
    const atomic_bool *peer_polls = qp->route->peer_polls;

    if (!requester->delegated || !recall(qp, true) || (requester->delegated && !recall(qp, false)))
        return;
    qp->route->peer_polls = NULL;
    for (uint32_t before = requester->oldest - 1; before != requester->oldest;) {
        before = requester->oldest;
        hca_qp_doorbell(qp);
    }
    qp->route->peer_polls = peer_polls;
}

void delegation_expire(struct hca_qp *qp, uint64_t now)
{
    if (!recall(qp, true))
        timer_start(&qp->hca->timers, &qp->timer, now + SECOND_TRY);
}

RARE void delegation_drop_reread(struct hca_qp *qp)
{
    struct hca_responder *responder = &qp->responder;
    uint32_t last = atomic_exchange(&qp->shared->last_reread, 0) - 1;

    for (unsigned slot = 0; slot < HCA_MAX_RESPONDER_DEPTH; slot++)
        if (psn_distance(responder->responses[slot].first_psn, last) <= UINT8_MAX)
            responder_mark_answered(responder, slot);
}

static void drop_recalled(struct hca_qp *qp, const struct wire_packet *packet)
{
    uint32_t psn_count = (packet->opcode & WIRE_OPERATION_MASK) == WIRE_READ_REQUEST
                             ? wire_packet_count(packet->dma_length, qp_attributes(qp)->mtu)
                             : packet_psn_count(packet);

    if (!psn_is_before(psn_add(packet->psn, psn_count), atomic_load(&qp->shared->recalled_until)))
        atomic_fetch_and(&qp->shared->sequence, ~SEQUENCE_RECALLED);
}

bool delegation_admits(struct hca_qp *qp, const struct wire_packet *packet, uint64_t *sequence)
{
    bool is_write_or_read = packet->opcode == (WIRE_RC | WIRE_WRITE_ONLY) ||
                            packet->opcode == (WIRE_RC | WIRE_READ_REQUEST);
    bool needs_claim = is_write_or_read && qp->shared->peer_is_local && !packet->reference &&
                       is_delegable(qp, true, packet->dma_length);

    delegation_forget_answered(qp);
    if (needs_claim)
        atomic_store_explicit(&qp->shared->placing_thread, 0, memory_order_relaxed);
    do {
        *sequence = sequence_load(qp->shared);
        if (unlikely(*sequence & SEQUENCE_RECALLED)) {
            drop_recalled(qp, packet);
            return false;
        }
    } while (needs_claim && sequence_expects(*sequence, packet->psn) &&
             !change(qp->shared, *sequence, *sequence | SEQUENCE_BUSY));
    return true;
}

bool delegation_take_write(struct hca_qp *qp, uint64_t sequence, uint8_t *to, const uint8_t *from,
                           uint32_t length)
{
    uint64_t after = sequence_after(sequence, 1, true);
    int has_placed = qp->hca->link->place
                         ? qp->hca->link->place(qp->shared, sequence, after, to, from, length)
                         : -ENOSYS;

    if (unlikely(sequence_load(qp->shared) & SEQUENCE_DOUBTED))
        change(qp->shared, sequence | SEQUENCE_BUSY | SEQUENCE_DOUBTED,
               has_placed > 0 ? after : sequence);
    return has_placed > 0;
}

bool delegation_take_read(struct hca_qp *qp, uint64_t sequence)
{
    return change(qp->shared, sequence, sequence_after(sequence, 1, true));
}
