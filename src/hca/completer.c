/* The requester's other half: answers, retries, and the completion of send requests. */
#include "hca/congestion.h"
#include "hca/delegation.h"
#include "hca/memory.h"
#include "hca/pacing.h"
#include "hca/sequence.h"

static const struct hca_send *oldest_send(struct hca_qp *qp)
{
    return qp->face->send_at(qp, qp->requester.oldest);
}

static ALWAYS_INLINE struct hca_completion
retire_oldest(struct hca_qp *qp, const struct hca_send *send, enum hca_status status)
{
    uint32_t index = qp->requester.oldest++;

    qp->requester.delegated -= qp->requester.delegated != 0;
    qp_gauges(qp)->sends_completed = index + 1;
    return (struct hca_completion){
        .index = index,
        .status = status,
        .operation = send->operation,
        .flags = send->flags & (HCA_WITH_IMMEDIATE | HCA_WITH_INVALIDATE),
        .length = send->length,
    };
}

ALWAYS_INLINE void completer_succeed_oldest(struct hca_qp *qp, const struct hca_send *send)
{
    struct hca_completion completion = retire_oldest(qp, send, HCA_SUCCESS);

    qp->counters->sent_messages++;
    qp->counters->sent_bytes += send->length;
    if (hca_is_receive(&completion))
        __builtin_unreachable();
    if (send->flags & HCA_SIGNALED)
        qp_complete(qp, completion);
}

/* A failed request completes even if it is unsignaled (10.7.3.1, in rxe's do_complete()). */
static void fail_oldest(struct hca_qp *qp, const struct hca_send *send, enum hca_status status)
{
    struct hca_completion completion = retire_oldest(qp, send, status);

    if (status != HCA_FLUSHED) {
        qp->counters->req_cqe_error++;
        qp->shared->last_status = status;
    }
    qp->face->complete(qp, &completion);
}

void completer_check_drained(struct hca_qp *qp)
{
    struct hca_requester *requester = &qp->requester;

    if (likely(!requester->draining) || requester->oldest != requester->fresh)
        return;
    requester->draining = false;
    if (qp_attributes(qp)->notify_drained)
        qp->face->event(qp, HCA_EVENT_DRAINED);
}

void completer_finish_oldest(struct hca_qp *qp, const struct hca_send *send)
{
    struct hca_requester *requester = &qp->requester;

    requester->oldest_psn = requester->unacked_psn;
    requester->copied = 0;
    requester->plain_packets = false;
    completer_succeed_oldest(qp, send);
    completer_check_drained(qp);
}

void completer_flush(struct hca_qp *qp)
{
    struct hca_requester *requester = &qp->requester;

    for (const struct hca_send *send; (send = oldest_send(qp));)
        fail_oldest(qp, send, HCA_FLUSHED);

    congestion_leave(qp);

    /* From SQE, sending resumes here. */
    *requester = (struct hca_requester){
        .oldest = requester->oldest,
        .current = requester->oldest,
        .fresh = requester->oldest,
        .fresh_psn = requester->fresh_psn,
    };
    requester_start(qp, requester->fresh_psn);
}

void completer_fail(struct hca_qp *qp, enum hca_status status)
{
    const struct hca_send *send = oldest_send(qp);

    if (send)
        fail_oldest(qp, send, status);
    if (hca_qp_is_reliable(qp)) {
        qp_enter_error(qp);
        return;
    }
    /* An unreliable QP's receive side is unharmed. */
    atomic_store(&qp->shared->state, HCA_SQE);
    completer_flush(qp);
}

/* Sending resumes at the first PSN that is not acknowledged. */
void completer_go_back(struct hca_qp *qp)
{
    struct hca_requester *requester = &qp->requester;

    requester->current = requester->oldest;
    requester->current_psn = requester->oldest_psn;
    requester->next_psn = requester->unacked_psn;
    requester->reads_in_flight = 0;
    requester->delegated = 0;
    qp_schedule(qp);
}

static void retransmit(struct hca_qp *qp)
{
    qp->counters->retransmissions++;
    qp->requester.plain_packets = true;
    completer_go_back(qp);
}

static void retry(struct hca_qp *qp)
{
    if (qp_gauges(qp)->retries++ >= qp_attributes(qp)->retry_count) {
        completer_fail(qp, HCA_RETRIES_EXCEEDED);
        return;
    }
    retransmit(qp);
    qp_start_timer(qp, HCA_TIMER_ACK);
}

/*
 * Every packet after a gap reports the same loss, so only the first report starts a retry.
 * rxe_completer() does the same.
 */
static void recover_from_loss(struct hca_qp *qp, uint64_t *counter)
{
    if (qp->requester.recovering || qp->requester.timer_kind == HCA_TIMER_RNR)
        return;
    qp->requester.recovering = true;
    (*counter)++;
    if (qp->route->lossy) {
        pacing_lost(&qp->requester.pacing);
        congestion_lost(qp);
    }
    if (qp->route->max_burst > WIRE_MAX_MTU && !qp->requester.plain_packets)
        retransmit(qp); /* no loss: the peer failed to copy a payload sent by reference */
    else
        retry(qp);
}

/* Acknowledges PSNs of the oldest request, and completes it if they were its last. */
void completer_acknowledge_part(struct hca_qp *qp, const struct hca_send *send, uint32_t psn_count)
{
    struct hca_requester *requester = &qp->requester;
    bool overtakes = psn_count > psn_distance(requester->unacked_psn, requester->next_psn);

    requester->unacked_psn = psn_add(requester->unacked_psn, psn_count);
    qp_gauges(qp)->retries = qp_gauges(qp)->rnr_retries = 0;
    requester->recovering = false;
    if (qp->route->lossy) {
        pacing_acknowledged(&requester->pacing, psn_count);
        congestion_acknowledged(qp, psn_count);
    }
    if (psn_distance(requester->oldest_psn, requester->unacked_psn) >= send_psn_count(qp, send))
        completer_finish_oldest(qp, send);
    /* This skips ahead: the ACK covers packets that a retry has not resent. */
    if (overtakes)
        completer_go_back(qp);
}

ALWAYS_INLINE void completer_after_progress(struct hca_qp *qp)
{
    struct hca_requester *requester = &qp->requester;

    if (!hca_qp_is_reliable(qp))
        return;
    if (requester->unacked_psn != requester->fresh_psn)
        qp_start_timer(qp, HCA_TIMER_ACK);
    else if (qp->route->lossy)
        qp_start_timer(qp, HCA_TIMER_OFF); /* so that hca_advance() times the round trip */
    else
        requester->timer_kind = HCA_TIMER_OFF;
    if (qp_send_at(qp, requester->current))
        qp_schedule(qp);
}

/* Stops early at a READ or atomic, which only its own response can complete. */
void completer_acknowledge(struct hca_qp *qp, uint32_t next_psn)
{
    struct hca_requester *requester = &qp->requester;
    uint32_t before = requester->unacked_psn;

    while (requester->unacked_psn != next_psn) {
        const struct hca_send *send = oldest_send(qp);

        if (!send || send->operation > HCA_WRITE)
            break;

        uint32_t end = psn_add(requester->oldest_psn, send_psn_count(qp, send));
        uint32_t to_end = psn_distance(requester->unacked_psn, end);
        uint32_t to_next = psn_distance(requester->unacked_psn, next_psn);

        completer_acknowledge_part(qp, send, MIN(to_end, to_next));
    }
    if (requester->unacked_psn != before)
        completer_after_progress(qp);
}

static bool is_outstanding(const struct hca_requester *requester, uint32_t psn)
{
    return psn_distance(requester->unacked_psn, psn) <
           psn_distance(requester->unacked_psn, requester->fresh_psn);
}

/* Acts on an RNR NAK. As in rxe_completer(), an rnr_retry of 7 never runs out. */
static void wait_for_receiver(struct hca_qp *qp, uint8_t timer_code)
{
    struct hca_requester *requester = &qp->requester;
    uint8_t limit = qp_attributes(qp)->rnr_retry;

    if (requester->timer_kind == HCA_TIMER_RNR)
        return;
    qp->counters->rnr_nak_retry_err++;
    qp_gauges(qp)->rnr_naks = qp_gauges(qp)->rnr_retries ? qp_gauges(qp)->rnr_naks + 1 : 1;
    if (limit == HCA_RNR_RETRY_FOREVER) {
        qp_gauges(qp)->rnr_retries = 1;
        explain_endless_rnr(qp, timer_code);
    }
    if (limit != HCA_RNR_RETRY_FOREVER && qp_gauges(qp)->rnr_retries++ >= limit) {
        completer_fail(qp, HCA_RNR_RETRIES_EXCEEDED);
        return;
    }
    qp_gauges(qp)->retries = 0; /* the peer is alive */
    requester->recovering = false;
    requester->rnr_code = timer_code;
    congestion_leave(qp);
    completer_go_back(qp);
    qp_start_timer(qp, HCA_TIMER_RNR);
}

/* Each known NAK code gives the same status as in rxe's check_ack(). */
static void take_nak(struct hca_qp *qp, uint8_t syndrome)
{
    if ((syndrome & WIRE_SYNDROME_KIND) == WIRE_SYNDROME_RNR)
        wait_for_receiver(qp, syndrome & WIRE_SYNDROME_DETAIL);
    else if (syndrome == WIRE_NAK_SEQUENCE)
        recover_from_loss(qp, &qp->counters->packet_seq_err);
    else if (syndrome == WIRE_NAK_INVALID_REQUEST)
        completer_fail(qp, HCA_REMOTE_INVALID_REQUEST);
    else if (syndrome == WIRE_NAK_ACCESS)
        completer_fail(qp, HCA_REMOTE_ACCESS_ERROR);
    else if (syndrome == WIRE_NAK_OPERATION)
        completer_fail(qp, HCA_REMOTE_OPERATION_ERROR);
    else
        completer_fail(qp, HCA_BAD_RESPONSE);
}

/* Stores the data of a READ response or an atomic's result. */
static enum hca_status store_response(struct hca_qp *qp, const struct hca_send *send,
                                      const struct wire_packet *packet)
{
    uint32_t mtu = qp_attributes(qp)->mtu;
    uint32_t offset = psn_distance(qp->requester.oldest_psn, packet->psn) * mtu;
    bool is_atomic_ack = (packet->opcode & WIRE_OPERATION_MASK) == WIRE_ATOMIC_ACK;
    const uint8_t *data = is_atomic_ack ? (const uint8_t *)&packet->original : packet->payload;
    uint32_t length = is_atomic_ack ? sizeof(packet->original) : packet->length;
    struct span span;

    if (!send_is_read_or_atomic(send) || packet->reference || offset > send->length ||
        is_atomic_ack !=
            (send->operation == HCA_COMPARE_SWAP || send->operation == HCA_FETCH_ADD)) {
        hca_diagnose(qp_diagnosis(qp), HCA_CAUSE_OPCODE_ORDER, packet->opcode, 0, 0);
        return HCA_BAD_RESPONSE;
    }
    if (send->operation >= HCA_ATOMIC_WRITE)
        return length ? HCA_BAD_RESPONSE : HCA_SUCCESS;

    uint32_t left = send->length - offset;

    if (!packet_fits_mtu(packet, mtu) || length != MIN(left, packet_psn_count(packet) * mtu)) {
        hca_diagnose(qp_diagnosis(qp), HCA_CAUSE_PACKET_SIZE, length, mtu, 0);
        return HCA_BAD_RESPONSE;
    }
    if (!span_of_send(qp, &span, send, offset, length, HCA_LOCAL_WRITE) ||
        !span_fill(qp, &span, data, length == left))
        return HCA_LOCAL_PROTECTION_ERROR;
    return HCA_SUCCESS;
}

static void take_response(struct hca_qp *qp, const struct wire_packet *packet)
{
    struct hca_requester *requester = &qp->requester;
    const struct hca_send *send = oldest_send(qp);
    enum hca_status status = send ? store_response(qp, send, packet) : HCA_BAD_RESPONSE;

    if (status) {
        completer_fail(qp, status);
        return;
    }
    if ((wire_traits[packet->opcode] & WIRE_IS_LAST) && requester->reads_in_flight)
        requester->reads_in_flight--;
    completer_acknowledge_part(qp, send, packet_psn_count(packet));
    completer_after_progress(qp);
}

OUT_OF_LINE void completer_receive(struct hca_qp *qp, const struct wire_packet *packet)
{
    struct hca_requester *requester = &qp->requester;
    bool has_data = (packet->opcode & WIRE_OPERATION_MASK) != WIRE_ACK;
    bool is_ack = !has_data && (packet->syndrome & WIRE_SYNDROME_KIND) == WIRE_SYNDROME_ACK;

    if (!is_outstanding(requester, packet->psn) ||
        !is_outstanding(requester, psn_add(packet->psn, packet_psn_count(packet) - 1)))
        return;

    /*
     * An answer acknowledges every earlier PSN. If an earlier READ or atomic still lacks its
     * response, that was lost. See check_psn() in rxe_comp.c.
     */
    uint32_t acknowledged = psn_add(packet->psn, is_ack);

    completer_acknowledge(qp, acknowledged);
    if (requester->unacked_psn != acknowledged)
        recover_from_loss(qp, &qp->counters->implied_nak_seq_err); /* a response went missing */
    else if (has_data)
        take_response(qp, packet);
    else if (!is_ack)
        take_nak(qp, packet->syndrome);
}

/* The peer's QP, if it is visible and connected to this one. */
static const struct hca_qp_shared *find_peer(struct hca_qp *qp)
{
    const struct hca_link *link = qp->hca->link;
    const struct hca_qp_shared *peer =
        link->peer_qp ? link->peer_qp(qp->route, qp_attributes(qp)->peer_qpn) : NULL;

    return peer && peer->peer_is_local && peer->attributes.peer_qpn == qp->shared->qpn ? peer
                                                                                       : NULL;
}

static bool peer_owes_reply(const struct hca_qp_shared *peer)
{
    return peer && atomic_load(&peer->owes_reply);
}

void hca_qp_salvage_acks(struct hca_qp *qp, bool is_held_back)
{
    const struct hca_qp_shared *peer = find_peer(qp);

    if (!peer || !hca_qp_is_reliable(qp) || !hca_state_sends(hca_qp_state(qp)))
        return;

    /*
     * A live peer may be reset at any moment, and then its PSN belongs to another connection. So
     * its generation is read again after the other fields.
     */
    uint64_t sequence = sequence_load(peer);
    uint32_t expected = sequence_psn(sequence);

    if ((is_held_back || peer_owes_reply(peer)) && peer->established && find_peer(qp) &&
        sequence_generation(sequence_load(peer)) == sequence_generation(sequence) &&
        is_outstanding(&qp->requester, psn_add(expected, -1)))
        completer_acknowledge(qp, expected);
}

/* A timeout is no loss while a live peer is only slow, or stopped in a debugger. */
static bool expiry_is_forgiven(struct hca_qp *qp)
{
    bool (*is_in_transit)(struct hca_qp *) = qp->hca->link->is_in_transit;

    /*
     * A request is first in the ring, then owed an answer, and then that answer is in the other
     * ring. Checking in the same order cannot miss a request that moves on meanwhile.
     */
    return is_in_transit &&
           (is_in_transit(qp) || peer_owes_reply(find_peer(qp)) || is_in_transit(qp));
}

void completer_expire(struct hca_qp *qp, uint64_t now)
{
    struct hca_requester *requester = &qp->requester;

    if (requester->timer_kind == HCA_TIMER_OFF)
        return;
    if (requester->timer_kind == HCA_TIMER_RNR) {
        qp_start_timer(qp, HCA_TIMER_ACK);
        qp_schedule(qp);
        return;
    }
    if (requester->delegated) {
        delegation_expire(qp, now);
        return;
    }
    if (expiry_is_forgiven(qp)) {
        /* However short the timeout, a long stop must not cost much CPU. */
        timer_start(&qp->hca->timers, &qp->timer,
                    now + MAX(wire_timeout(qp_attributes(qp)->timeout), MILLISECOND));
        return;
    }
    if (qp->route->lossy) {
        pacing_silent(&requester->pacing);
        if (qp->packets_in_window)
            congestion_lost(qp);
    }
    if (now < requester->expires) {
        retransmit(qp); /* a probe, which is not one of the retries */
        timer_start(&qp->hca->timers, &qp->timer,
                    pacing_next_probe(&requester->pacing, now, requester->expires));
        return;
    }
    qp->counters->local_ack_timeout_err++;
    congestion_leave(qp);
    retry(qp);
}
