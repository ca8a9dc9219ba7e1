/* Turns send requests into packets. */
#include "hca/congestion.h"
#include "hca/delegation.h"
#include "hca/memory.h"
#include "hca/pacing.h"
#include "hca/predicted.h"
#include "hca/sequence.h"
#include "wire/frame.h"

/* From this size, one copy with a system call beats two copies through a ring. */
#define BULK_BYTES (16U << 10)
/*
 * Limits the payloads that are outstanding by reference. Each takes only one slot of a ring, but
 * other QPs' packets wait behind it while the receiver copies all its bytes.
 */
#define REFERENCES_AHEAD 3
/* An ACK is requested this often in each window, but within these bounds in packets. */
enum { ACKS_PER_WINDOW = 4, LEAST_ACK_DISTANCE = 8, MOST_ACK_DISTANCE = 64 };
/* A request whose Q_Key has this bit sends the QP's own instead. It is Linux's IB_QP_SET_QKEY. */
#define QKEY_FROM_QP (1U << 31)

void requester_start(struct hca_qp *qp, uint32_t psn)
{
    struct hca_requester *requester = &qp->requester;

    requester->oldest_psn = requester->current_psn = psn;
    requester->unacked_psn = requester->next_psn = requester->fresh_psn = psn;
    pacing_start(&requester->pacing);
}

static bool is_oldest(const struct hca_qp *qp)
{
    return qp->requester.current == qp->requester.oldest;
}

/* Completions keep their order, so a bad request fails only once those before it are done. */
static enum step fail_in_turn(struct hca_qp *qp, enum hca_status status)
{
    if (is_oldest(qp))
        completer_fail(qp, status);
    return STEP_WAIT;
}

static void mark_started(struct hca_requester *requester)
{
    if (requester->fresh == requester->current)
        requester->fresh++;
}

static void advance(struct hca_qp *qp, uint32_t psn_count, bool ends_request)
{
    struct hca_requester *requester = &qp->requester;

    mark_started(requester);
    requester->next_psn = psn_add(requester->next_psn, psn_count);
    if (psn_is_before(requester->fresh_psn, requester->next_psn))
        requester->fresh_psn = requester->next_psn;
    if (ends_request) {
        requester->current++;
        requester->current_psn = requester->next_psn;
    }
}

/* Completes a request that needs no answer. It must be the only one under way. */
static enum step finish_at_once(struct hca_qp *qp, const struct hca_send *send, uint32_t psn_count)
{
    advance(qp, psn_count, true);
    qp->requester.unacked_psn = qp->requester.next_psn;
    completer_finish_oldest(qp, send);
    return STEP_TAKEN;
}

/* rxe_wqe_is_fenced() also makes an invalidation wait for all earlier requests (10.6.5.1). */
static enum step run_locally(struct hca_qp *qp, const struct hca_send *send)
{
    enum hca_status status = HCA_SUCCESS;

    if (!is_oldest(qp))
        return STEP_WAIT; /* an earlier request may need the key again for a retry */

    struct hca_send request = *send; /* the face is called below */

    if (send->operation == HCA_FACE_OPERATION)
        status = qp->face->execute(qp, qp->requester.current);
    else if (send->operation == HCA_BIND_WINDOW
                 ? !hca_key_bind(qp, &send->bind)
                 : !hca_key_invalidate(qp, qp->shared->pd, send->immediate))
        status = HCA_BIND_ERROR;
    return status ? fail_in_turn(qp, status) : finish_at_once(qp, &request, 0);
}

static uint32_t psns_outstanding(const struct hca_qp *qp)
{
    return psn_distance(qp->requester.unacked_psn, qp->requester.next_psn);
}

static uint32_t window(const struct hca_qp *qp)
{
    return qp->route->lossy ? qp->requester.pacing.window : MAX_PSNS_OUTSTANDING;
}

static bool is_time_for_ack(const struct hca_qp *qp)
{
    uint32_t room = window(qp);

    if (qp->route->congestion)
        room = MIN(room, qp->route->congestion->pacing.window);

    uint32_t distance = MIN(MAX(room / ACKS_PER_WINDOW, LEAST_ACK_DISTANCE), MOST_ACK_DISTANCE);

    return qp->requester.unasked + 1U >= distance || psns_outstanding(qp) + 1 >= window(qp);
}

static void begin_packet(const struct hca_qp *qp, const struct hca_send *send,
                         struct wire_packet *packet)
{
    packet->solicited = false;
    packet->ack_request = false;
    packet->pkey = qp_attributes(qp)->pkey;
    packet->dest_qpn = qp_attributes(qp)->peer_qpn;
    packet->psn = qp->requester.next_psn;
    packet->srq_number = send->srq_number;
    packet->immediate = send->immediate;
    packet->address = send->remote.address;
    packet->rkey = send->remote.key;
    packet->dma_length = send->length;
    packet->length = 0;
    packet->burst_mtu = 0;
    packet->reference = NULL;
}

static enum step transmit(struct hca_qp *qp, const struct wire_packet *packet,
                          const struct span *span, uint32_t psn_count, bool ends_request)
{
    if (qp_transmit(qp, &qp_attributes(qp)->path, packet, span->pieces, span->count))
        return STEP_BLOCKED;
    if (qp->route->congestion && qp->requester.next_psn == qp->requester.fresh_psn)
        congestion_sent(qp, psn_count);
    qp->requester.unasked = packet->ack_request ? 0 : qp->requester.unasked + 1;
    advance(qp, psn_count, ends_request);
    if (!hca_qp_is_reliable(qp))
        completer_acknowledge(qp, qp->requester.next_psn);
    else if (qp->requester.timer_kind == HCA_TIMER_OFF)
        qp_start_timer(qp, HCA_TIMER_ACK);
    return STEP_TAKEN;
}

static uint8_t data_operation(const struct hca_send *send, bool is_first, bool is_last)
{
    uint8_t base = send->operation == HCA_WRITE ? WIRE_WRITE_FIRST : WIRE_SEND_FIRST;

    if (!is_last)
        return base + (is_first ? WIRE_SEND_FIRST : WIRE_SEND_MIDDLE);
    if (send->operation == HCA_SEND && (send->flags & HCA_WITH_INVALIDATE))
        return is_first ? WIRE_SEND_ONLY_INVALIDATE : WIRE_SEND_LAST_INVALIDATE;
    /* Each opcode with immediate data follows the one without. */
    return base + (is_first ? WIRE_SEND_ONLY : WIRE_SEND_LAST) +
           !!(send->flags & HCA_WITH_IMMEDIATE);
}

/* Finds a long part of one SGE to send by reference. Returns its length, or 0. */
static uint32_t find_reference(const struct hca_qp *qp, const struct hca_send *send,
                               uint32_t offset, struct wire_reference *reference)
{
    uint32_t left = send->length - offset;

    if (left < BULK_BYTES || !qp->route->peer_fetches || qp->type != HCA_RC || send->inline_data ||
        qp->requester.plain_packets)
        return 0;

    for (unsigned i = 0; i < send->sge_count; offset -= send->sges[i++].length) {
        const struct hca_sge *sge = &send->sges[i];

        if (offset >= sge->length)
            continue;

        uint32_t length = MIN(sge->length - offset, bulk_step(qp));

        *reference = (struct wire_reference){sge->address + offset, sge->key, qp->shared->qpn,
                                             sequence_generation(sequence_load(qp->shared))};
        if (length < left)
            length &= -(uint32_t)qp_attributes(qp)->mtu;
        return length < BULK_BYTES ? 0 : length;
    }
    return 0;
}

static enum step send_data(struct hca_qp *qp, const struct hca_send *send, uint32_t offset,
                           uint32_t *budget)
{
    uint32_t mtu = qp_attributes(qp)->mtu, left = send->length - offset;
    struct wire_packet packet;
    struct wire_reference reference;
    struct span span;

    begin_packet(qp, send, &packet);
    packet.length = find_reference(qp, send, offset, &reference);
    if (packet.length && psns_outstanding(qp) >= REFERENCES_AHEAD * bulk_step(qp) / mtu)
        return STEP_WAIT;
    if (packet.length)
        packet.reference = &reference;
    else
        packet.length = MIN(left, MAX(qp->route->max_burst, mtu));

    if (!span_of_send(qp, &span, send, offset, packet.length, 0))
        return fail_in_turn(qp, HCA_LOCAL_PROTECTION_ERROR);
    if (unlikely(span.guard)) {
        packet.reference = NULL;
        packet.length = MIN(left, mtu);
        if (!span_of_send(qp, &span, send, offset, packet.length, 0) || !span_steady(qp, &span))
            return fail_in_turn(qp, HCA_LOCAL_PROTECTION_ERROR);
    }

    bool is_last = packet.length == left;
    uint32_t psn_count = wire_packet_count(packet.length, mtu);

    packet.opcode = qp_transport(qp) | data_operation(send, !offset, is_last);
    packet.burst_mtu = psn_count > 1 ? mtu : 0;
    /* As in rxe's init_req_packet(), only a message that takes a receive can be solicited. */
    packet.solicited = is_last && (send->flags & HCA_SOLICITED) &&
                       (send->operation == HCA_SEND || (send->flags & HCA_WITH_IMMEDIATE));
    packet.ack_request =
        hca_qp_is_reliable(qp) && (is_last || psn_count > 1 || is_time_for_ack(qp));
    turn_spend(budget, packet.reference ? 0 : packet.length);
    return transmit(qp, &packet, &span, psn_count, is_last);
}

static enum step send_datagram(struct hca_qp *qp, const struct hca_send *send)
{
    struct wire_packet packet;
    struct span span;

    if (!span_of_send(qp, &span, send, 0, send->length, 0) || !span_steady(qp, &span))
        return fail_in_turn(qp, HCA_LOCAL_PROTECTION_ERROR);

    begin_packet(qp, send, &packet);
    packet.opcode = WIRE_UD | data_operation(send, true, true);
    packet.solicited = send->flags & HCA_SOLICITED;
    packet.dest_qpn = send->datagram.qpn & WIRE_24_BITS;
    packet.source_qpn = qp->shared->qpn;
    packet.qkey =
        send->datagram.qkey & QKEY_FROM_QP ? qp_attributes(qp)->qkey : send->datagram.qkey;
    packet.length = send->length;
    if (qp_transmit(qp, send->datagram.path, &packet, span.pieces, span.count))
        return STEP_BLOCKED;
    return finish_at_once(qp, send, 1);
}

static enum step refuse_frame(struct hca_qp *qp, enum hca_status status, enum hca_cause cause,
                              uint64_t a, uint64_t b)
{
    hca_diagnose(qp_diagnosis(qp), cause, a, b, 0);
    return fail_in_turn(qp, status);
}

static OUT_OF_LINE enum step send_frame(struct hca_qp *qp, const struct hca_send *send,
                                        uint32_t *budget)
{
    bool is_segmented = send->operation == HCA_SEGMENTED_SEND;
    uint32_t limit = is_segmented ? HCA_MAX_SEGMENTED : HCA_MAX_FRAME;
    uint32_t offset = qp->requester.copied, left = send->length - offset;
    uint32_t start = is_segmented ? send->segments.header_size : 0;
    uint32_t length = is_segmented ? MIN(left, send->segments.size) : left;
    uint8_t frame[HCA_MAX_FRAME];
    struct span span;

    if (send->length > limit)
        return refuse_frame(qp, HCA_LOCAL_LENGTH_ERROR, HCA_CAUSE_MESSAGE_SIZE, send->length,
                            limit);
    if (start + length < WIRE_ETHERNET_SIZE)
        return refuse_frame(qp, HCA_LOCAL_LENGTH_ERROR, HCA_CAUSE_FRAME_HEADERS, 0, 0);
    if (is_segmented)
        memcpy(frame, send->segments.header, start);
    if (!span_of_send(qp, &span, send, offset, length, 0) || !span_read(qp, &span, frame + start))
        return fail_in_turn(qp, HCA_LOCAL_PROTECTION_ERROR);

    int error = qp->hca->link->transmit_frame(qp, send, offset, frame, start + length);

    if (error == -EAGAIN)
        return STEP_BLOCKED;
    if (error)
        return refuse_frame(qp, HCA_LOCAL_OPERATION_ERROR, HCA_CAUSE_FRAME_HEADERS, 0, 0);
    qp->counters->port_xmit_packets++;
    qp->counters->port_xmit_bytes += start + length;
    turn_spend(budget, length);
    if (length == left)
        return finish_at_once(qp, send, 0);
    qp->requester.copied += length;
    mark_started(&qp->requester);
    return STEP_TAKEN;
}

static enum step send_read_or_atomic(struct hca_qp *qp, const struct hca_send *send,
                                     uint32_t offset)
{
    uint32_t mtu = qp_attributes(qp)->mtu, length = send->length - offset;
    struct wire_packet packet;
    struct span span;

    if (requester_is_at_depth(qp))
        return STEP_WAIT;

    begin_packet(qp, send, &packet);
    packet.ack_request = true;
    span.count = 0;
    if (send->operation == HCA_READ) {
        /*
         * Parts start at fixed offsets, so that a retry never spans two of the original requests.
         */
        uint32_t part = PACING_READ_PART * mtu;

        if (qp->route->lossy)
            length = MIN(length, part - offset % part);
        packet.opcode = WIRE_READ_REQUEST;
        packet.address += offset;
        packet.dma_length = length;
    } else if (send->operation == HCA_FLUSH) {
        packet.opcode = WIRE_FLUSH;
        packet.dma_length = send->remote.flush_length;
        packet.placement = send->remote.placement;
        packet.selectivity = send->remote.selectivity;
    } else if (send->operation == HCA_ATOMIC_WRITE) {
        if (!span_of_send(qp, &span, send, 0, length, 0) || !span_steady(qp, &span))
            return fail_in_turn(qp, HCA_LOCAL_PROTECTION_ERROR);
        packet.opcode = WIRE_ATOMIC_WRITE;
        packet.length = length;
    } else {
        packet.opcode = send->operation == HCA_FETCH_ADD ? WIRE_FETCH_ADD : WIRE_COMPARE_SWAP;
        packet.swap_add = send->remote.swap_add;
        packet.compare = send->remote.compare;
    }
    packet.opcode |= qp_transport(qp);

    enum step step = transmit(qp, &packet, &span, wire_packet_count(length, mtu),
                              offset + length == send->length);

    qp->requester.reads_in_flight += step == STEP_TAKEN;
    return step;
}

/*
 * A datagram longer than the MTU fails here. rxe_requester() instead drops it and reports success,
 * citing C10-93.1.1. docs/conformance.md lists both behaviours.
 */
static enum hca_status check_request(struct hca_qp *qp, const struct hca_send *send)
{
    bool is_atomic = send->operation > HCA_READ && send->operation <= HCA_ATOMIC_WRITE;
    uint32_t limit = is_atomic ? 8 : qp->type == HCA_UD ? qp_attributes(qp)->mtu : HCA_MAX_MESSAGE;

    if ((send->flags & HCA_MALFORMED) || !hca_qp_supports(qp->type, send->operation, send->flags)) {
        if (qp->requester.injected_status) {
            hca_diagnose(qp_diagnosis(qp), HCA_CAUSE_INJECTED, 0, 0, 0);
            return qp->requester.injected_status;
        }
        hca_diagnose(qp_diagnosis(qp), HCA_CAUSE_MALFORMED, 0, 0, 0);
        return HCA_LOCAL_OPERATION_ERROR;
    }
    if (send->operation < HCA_INVALIDATE &&
        (is_atomic ? send->length != limit : send->length > limit)) {
        hca_diagnose(qp_diagnosis(qp), HCA_CAUSE_MESSAGE_SIZE, send->length, limit, 0);
        return HCA_LOCAL_LENGTH_ERROR;
    }
    return HCA_SUCCESS;
}

bool requester_may_copy(const struct hca_qp *qp, const struct hca_send *send)
{
    return qp->route->peer_keys && !qp->requester.plain_packets && qp->type <= HCA_UC &&
           send_is_one_sided_copy(send);
}

/*
 * Whether the QP must wait for the shared congestion window. It stops only after a packet that asks
 * for an ACK, since only an ACK frees the room that its packets hold.
 */
static bool waits_for_window(struct hca_qp *qp)
{
    return qp->requester.next_psn == qp->requester.fresh_psn && !qp->requester.unasked &&
           !congestion_admits(qp);
}

static enum step send_packet(struct hca_qp *qp, const struct hca_send *send, uint32_t offset,
                             uint32_t *budget)
{
    if (psns_outstanding(qp) >= window(qp) || (qp->route->congestion && waits_for_window(qp)))
        return STEP_WAIT;
    qp->hca->has_sent_one_sided |= send_is_one_sided(send) && fills_one_packet(qp, send->length);
    if (send_is_read_or_atomic(send))
        return send_read_or_atomic(qp, send, offset);
    return send_data(qp, send, offset, budget);
}

/* For a request that may be copied directly, and has sent no packet. */
enum step requester_copy_or_send(struct hca_qp *qp, const struct hca_send *send, uint32_t *budget)
{
    struct hca_requester *requester = &qp->requester;
    uint32_t index = requester->current;

    if (!requester->copied && delegation_is_chosen(qp, send)) {
        enum step step = send_packet(qp, send, 0, budget);

        if (step == STEP_TAKEN)
            delegation_note_sent(qp);
        if (step != STEP_BLOCKED || requester->delegated)
            return step;
    }
    if (requester->delegated && requester->delegated == index - requester->oldest)
        return delegation_recall(qp) ? STEP_TAKEN : STEP_WAIT;
    if (is_oldest(qp) && requester->next_psn == requester->fresh_psn) {
        enum direct result = direct_copy(qp, send, budget);

        if (result == DIRECT_DONE)
            return finish_at_once(qp, send, send_psn_count(qp, send));
        if (result == DIRECT_MORE) {
            mark_started(requester);
            return STEP_TAKEN;
        }
        requester->plain_packets = requester->copied;
    } else if (!is_oldest(qp) && send->operation == HCA_READ && send->length >= BULK_BYTES) {
        return STEP_WAIT; /* a direct copy is faster, but earlier requests must end first */
    }
    return send_packet(qp, send, 0, budget);
}

static OUT_OF_LINE enum step take_step(struct hca_qp *qp, const struct hca_send *send,
                                       uint32_t *budget)
{
    struct hca_requester *requester = &qp->requester;
    uint32_t offset =
        psn_distance(requester->current_psn, requester->next_psn) * qp_attributes(qp)->mtu;
    enum hca_status status = check_request(qp, send);

    if (unlikely(status || offset > send->length))
        return fail_in_turn(qp, status ? status : HCA_LOCAL_OPERATION_ERROR);
    /* A fence waits for earlier READs and atomics (10.8.3.3, in rxe_wqe_is_fenced()). */
    if ((send->flags & HCA_FENCE) && !offset && requester->reads_in_flight)
        return STEP_WAIT;

    turn_spend(budget, 0);
    if (send->operation >= HCA_INVALIDATE)
        return run_locally(qp, send);
    if (qp->type == HCA_UD)
        return send_datagram(qp, send);
    if (qp->type == HCA_RAW)
        return send_frame(qp, send, budget);

    if (requester_may_copy(qp, send) && !offset)
        return requester_copy_or_send(qp, send, budget);
    return send_packet(qp, send, offset, budget);
}

enum turn requester_run(struct hca_qp *qp)
{
    struct hca_requester *requester = &qp->requester;

    /* On a network, longer turns send fewer partly filled batches. */
    uint32_t budget = qp->route->lossy ? bulk_step(qp) : TURN_BYTES;

    while (requester->timer_kind < HCA_TIMER_RNR && !qp->failing) {
        if (requester->current == requester->fresh && hca_qp_state(qp) != HCA_RTS)
            break; /* SQD holds what has not started */

        const struct hca_send *send = qp_send_at(qp, requester->current);

        if (!send)
            break;
        if (!budget)
            return TURN_MORE;

        enum step step =
            qp->hca->never_predicts ? STEP_DECLINED : predicted_step(qp, send, &budget);

        if (step == STEP_DECLINED)
            step = take_step(qp, send, &budget);
        if (step != STEP_TAKEN)
            return step == STEP_BLOCKED ? TURN_BLOCKED : TURN_DONE;
    }
    return TURN_DONE;
}
