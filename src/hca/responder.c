/* Executes the requests that arrive. */
#include "base/checkers.h"
#include "hca/delegation.h"
#include "hca/memory.h"
#include "hca/sequence.h"

/* What became of a packet. */
enum verdict {
    EXECUTED,
    NOT_READY, /* no receive is posted */
    FETCH_FAILED,
    INVALID_REQUEST,
    ACCESS_VIOLATION,
    IMMEDIATE_REFUSED, /* an access violation by a packet that takes a receive */
    RECEIVE_TOO_SMALL,
    RECEIVE_UNUSABLE,
    INVALIDATION_FAILED,
};

/*
 * How each fatal verdict is reported: to the requester by a NAK, and here by the claimed receive's
 * status or by an event. The NAK codes follow the error classes in rxe_receiver(), where a failed
 * invalidation (class J) has none.
 */
static const struct {
    uint8_t nak, status, event;
} fatal[] = {
    [INVALID_REQUEST] = {WIRE_NAK_INVALID_REQUEST, .event = HCA_EVENT_INVALID_REQUEST},
    [ACCESS_VIOLATION] = {WIRE_NAK_ACCESS, .event = HCA_EVENT_ACCESS_VIOLATION},
    [IMMEDIATE_REFUSED] = {WIRE_NAK_ACCESS, .status = HCA_LOCAL_ACCESS_ERROR},
    [RECEIVE_TOO_SMALL] = {WIRE_NAK_INVALID_REQUEST, .status = HCA_LOCAL_LENGTH_ERROR},
    [RECEIVE_UNUSABLE] = {WIRE_NAK_OPERATION, .status = HCA_LOCAL_PROTECTION_ERROR},
    [INVALIDATION_FAILED] = {.status = HCA_LOCAL_ACCESS_ERROR}, /* no NAK */
};

static enum verdict refuse(struct hca_qp *qp, enum verdict verdict, enum hca_cause cause,
                           uint64_t a, uint64_t b)
{
    hca_diagnose(qp_diagnosis(qp), cause, a, b, 0);
    return verdict;
}

/* A receive stays claimed when its message is dropped, and serves the next. */
static const struct hca_receive *claim_receive(struct hca_qp *qp, uint32_t srq_number)
{
    struct hca_responder *responder = &qp->responder;
    const struct hca_face *face = qp->face;

    if (responder->has_receive)
        return face->receive_at(qp, responder->srq_number, responder->receive_index);

    const struct hca_receive *receive = face->claim_receive(qp, srq_number);

    if (receive)
        responder_hold_receive(responder, receive, srq_number);
    return receive;
}

static void complete_receive(struct hca_qp *qp, struct hca_completion *completion)
{
    assert(qp->responder.has_receive);
    completion->index = qp->responder.receive_index;
    completion->srq_number = qp->responder.srq_number;
    qp->responder.has_receive = false;
    if (completion->status == HCA_SUCCESS) {
        qp->counters->received_messages++;
        qp->counters->received_bytes += completion->length;
    } else if (completion->status != HCA_FLUSHED) {
        qp->counters->resp_cqe_error++;
        qp->shared->last_status = completion->status;
    }
    qp->face->complete(qp, completion);
}

static void fail_receive(struct hca_qp *qp, enum hca_status status)
{
    complete_receive(qp, &(struct hca_completion){.status = status, .operation = HCA_RECEIVE});
}

static void deliver(struct hca_qp *qp, const struct wire_packet *packet, uint32_t length,
                    const struct wire_path *path)
{
    unsigned traits = wire_traits[packet->opcode];
    uint8_t flags = (traits & WIRE_HAS_IMMEDIATE ? HCA_WITH_IMMEDIATE : 0) |
                    (traits & WIRE_HAS_INVALIDATE ? HCA_WITH_INVALIDATE : 0);

    complete_receive(qp, &(struct hca_completion){
                             .operation = traits & WIRE_IS_WRITE ? HCA_RECEIVE_WRITE : HCA_RECEIVE,
                             .flags = flags | (packet->solicited ? HCA_SOLICITED : 0),
                             .length = length,
                             .immediate = flags ? packet->immediate : 0,
                             .source_qpn = path ? packet->source_qpn : 0,
                             .path = path,
                         });
}

void responder_flush(struct hca_qp *qp)
{
    bool owns_queue = !qp->uses_srq && hca_transport(qp->type) != WIRE_XRC;

    qp->responder.message = 0;
    while (qp->responder.has_receive || (owns_queue && claim_receive(qp, 0)))
        fail_receive(qp, HCA_FLUSHED);
}

static void fail(struct hca_qp *qp, enum verdict verdict)
{
    if (hca_qp_is_reliable(qp) && fatal[verdict].nak)
        reply_nak(qp, fatal[verdict].nak);
    if (fatal[verdict].status && qp->responder.has_receive)
        fail_receive(qp, fatal[verdict].status);
    else
        qp->face->event(qp, fatal[verdict].status ? HCA_EVENT_FATAL : fatal[verdict].event);
    qp_enter_error(qp);
}

static enum verdict place(struct hca_qp *qp, const struct wire_packet *packet,
                          struct hca_route *route, const struct span *span,
                          enum verdict if_unmapped)
{
    bool is_last = wire_traits[packet->opcode] & WIRE_IS_LAST;

    if (packet->reference)
        return direct_fetch(qp, route, packet, span, is_last) ? EXECUTED : FETCH_FAILED;
    return span_fill(qp, span, packet->payload, is_last) ? EXECUTED : if_unmapped;
}

static bool has_room(struct hca_qp *qp, const struct hca_receive *receive, uint64_t length)
{
    uint64_t room = 0;

    for (unsigned i = 0; i < receive->sge_count; i++)
        room += receive->sges[i].length;
    return length <= MIN(room, HCA_MAX_MESSAGE) ||
           hca_diagnose(qp_diagnosis(qp), HCA_CAUSE_RECEIVE_TOO_SMALL, length, room, 0);
}

static enum verdict execute_send(struct hca_qp *qp, const struct wire_packet *packet,
                                 struct hca_route *route, uint32_t pd)
{
    struct hca_responder *responder = &qp->responder;
    unsigned traits = wire_traits[packet->opcode];
    const struct hca_receive *receive = claim_receive(qp, packet->srq_number);
    uint32_t offset = traits & WIRE_IS_FIRST ? 0 : responder->offset;
    struct span span;

    if (!receive)
        return refuse(qp, responder->has_receive ? RECEIVE_UNUSABLE : NOT_READY,
                      HCA_CAUSE_NO_RECEIVE, 0, 0);
    if (!has_room(qp, receive, (uint64_t)offset + packet->length))
        return RECEIVE_TOO_SMALL;
    if (!span_of_list(qp, &span, receive, offset, packet->length, HCA_LOCAL_WRITE))
        return RECEIVE_UNUSABLE;

    enum verdict verdict = place(qp, packet, route, &span, RECEIVE_UNUSABLE);

    if (verdict)
        return verdict;
    if ((traits & WIRE_HAS_INVALIDATE) && !hca_key_invalidate(qp, pd, packet->immediate))
        return INVALIDATION_FAILED;
    responder->offset = offset + packet->length;
    return EXECUTED;
}

static enum verdict match_receive(struct hca_qp *qp, const struct wire_packet *packet,
                                  struct hca_route *route)
{
    uint8_t start[HCA_MATCHED_BYTES];
    struct wire_packet head = *packet;

    head.length = MIN(packet->length, sizeof(start));

    struct span span = {.count = head.length != 0, .pieces = {{start, head.length}}};
    enum verdict verdict = place(qp, &head, route, &span, RECEIVE_UNUSABLE);

    if (verdict)
        return verdict;

    const struct hca_receive *receive = qp->face->match_receive(
        qp, start, packet->length,
        (wire_traits[packet->opcode] & WIRE_IS_LAST) && !packet->reference, &qp->responder.skipped);

    if (!receive)
        return refuse(qp, NOT_READY, HCA_CAUSE_NO_RECEIVE, 0, 0);
    responder_hold_receive(&qp->responder, receive, 0);
    return EXECUTED;
}

/* For the first packet of a SEND. If it comes again after a NAK, it has its receive already. */
static OUT_OF_LINE enum verdict execute_matched_send(struct hca_qp *qp,
                                                     const struct wire_packet *packet,
                                                     struct hca_route *route, uint32_t pd)
{
    enum verdict verdict = qp->responder.has_receive ? EXECUTED : match_receive(qp, packet, route);
    uint32_t skipped = MIN(qp->responder.skipped, packet->length);
    struct wire_packet rest = *packet;
    struct wire_reference reference;

    if (verdict)
        return verdict;
    rest.length -= skipped;
    if (packet->reference) {
        reference = *packet->reference;
        reference.address += skipped;
        rest.reference = &reference;
    } else if (skipped) {
        rest.payload += skipped;
    }
    return execute_send(qp, &rest, route, pd);
}

/*
 * Checks a whole one-sided request first, so that a bad one touches nothing. An empty one needs no
 * valid key (C9-88, in rxe's check_rkey()). A right that the QP lacks is an access error here;
 * rxe's check_op_valid() makes it an invalid request.
 */
static enum verdict check_target(struct hca_qp *qp, const struct hca_key_use *use)
{
    if (!hca_permits(qp->shared, use->right, qp_diagnosis(qp)))
        return qp_diagnosis(qp)->cause == HCA_CAUSE_QP_RIGHT ? ACCESS_VIOLATION : INVALID_REQUEST;
    if (use->length > HCA_MAX_MESSAGE)
        return refuse(qp, INVALID_REQUEST, HCA_CAUSE_MESSAGE_SIZE, use->length, HCA_MAX_MESSAGE);
    if (use->length && !hca_key_check(qp->keys, use, qp_diagnosis(qp)))
        return ACCESS_VIOLATION;
    return EXECUTED;
}

/*
 * The packet with the immediate data takes a receive before it is checked, so the receive reports
 * its violation. A burst fails at its first packet, which has no immediate data.
 */
static RARE enum verdict blame_write(struct hca_qp *qp, const struct wire_packet *packet,
                                     enum verdict verdict)
{
    bool takes_receive = (wire_traits[packet->opcode] & WIRE_HAS_IMMEDIATE) &&
                         packet_psn_count(packet) == 1 && hca_qp_is_reliable(qp);

    return verdict == ACCESS_VIOLATION && takes_receive && claim_receive(qp, packet->srq_number)
               ? IMMEDIATE_REFUSED
               : verdict;
}

static enum verdict execute_write(struct hca_qp *qp, const struct wire_packet *packet,
                                  struct hca_route *route, uint32_t pd)
{
    struct hca_responder *responder = &qp->responder;
    unsigned traits = wire_traits[packet->opcode];
    struct span span;

    if (traits & WIRE_IS_FIRST) {
        responder->write_address = packet->address;
        responder->write_key = packet->rkey;
        responder->write_length = packet->dma_length;
        responder->offset = 0;
    }

    struct hca_key_use use = {
        .key = responder->write_key,
        .pd = pd,
        .qpn = qp->shared->qpn,
        .right = HCA_REMOTE_WRITE,
        .address = responder->write_address + responder->offset,
        .length = responder->write_length - responder->offset,
    };
    enum verdict verdict = check_target(qp, &use);

    if (verdict)
        return blame_write(qp, packet, verdict);
    if (traits & WIRE_IS_LAST ? packet->length != use.length : packet->length >= use.length)
        return refuse(qp, INVALID_REQUEST, HCA_CAUSE_MESSAGE_SIZE,
                      (uint64_t)responder->offset + packet->length, responder->write_length);
    if ((traits & WIRE_HAS_IMMEDIATE) && !claim_receive(qp, packet->srq_number))
        return refuse(qp, NOT_READY, HCA_CAUSE_NO_RECEIVE, 0, 0);

    use.length = packet->length;
    verdict = span_of_use(qp, &span, &use) ? place(qp, packet, route, &span, ACCESS_VIOLATION)
                                           : ACCESS_VIOLATION;
    if (verdict)
        return blame_write(qp, packet, verdict);
    responder->offset += packet->length;
    return EXECUTED;
}

/*
 * For a word that the program has write-protected. No thread can store to it meanwhile, so a read
 * and then a write are atomic together.
 */
static RARE enum verdict execute_atomic_by_copies(struct hca_qp *qp,
                                                  const struct wire_packet *packet,
                                                  const struct hca_memory *kind, uint64_t *word,
                                                  uint64_t *original)
{
    uint8_t operation = packet->opcode & WIRE_OPERATION_MASK;
    uint64_t before, after = packet->swap_add;

    if (!kind->copy(&before, word, sizeof(before)))
        return refuse(qp, ACCESS_VIOLATION, HCA_CAUSE_UNMAPPED, 0, 0);
    if (operation == WIRE_ATOMIC_WRITE)
        memcpy(&after, packet->payload, sizeof(after));
    else
        *original = before;
    if (operation == WIRE_FETCH_ADD)
        after += before;
    else if (operation == WIRE_COMPARE_SWAP && before != packet->compare)
        after = before;
    return kind->copy(word, &after, sizeof(after))
               ? EXECUTED
               : refuse(qp, ACCESS_VIOLATION, HCA_CAUSE_UNMAPPED, 0, 0);
}

/* The word may lie in a posted buffer, which a memory checker forbids to the program. */
static UNCHECKED void change_word(const struct wire_packet *packet, uint64_t *word,
                                  uint64_t *original)
{
    uint64_t value;

    valgrind_ask(VALGRIND_MUTE, 1, 0);
    if ((packet->opcode & WIRE_OPERATION_MASK) == WIRE_ATOMIC_WRITE) {
        memcpy(&value, packet->payload, sizeof(value));
        __atomic_store_n(word, value, __ATOMIC_RELEASE);
    } else {
        *original = responder_apply_atomic(packet, word);
    }
    valgrind_ask(VALGRIND_MUTE, -1, 0);
}

static enum verdict execute_atomic(struct hca_qp *qp, const struct wire_packet *packet,
                                   const struct hca_key_use *use, uint64_t *original)
{
    struct span span;

    if (!span_of_use(qp, &span, use))
        return ACCESS_VIOLATION;

    uint64_t *word = span.pieces[0].iov_base;

    if ((uintptr_t)word % sizeof(*word) || span.count != 1)
        return refuse(qp, INVALID_REQUEST, HCA_CAUSE_UNALIGNED, use->address, 0);
    if (span.guard && !span.guard->is_writable(word))
        return execute_atomic_by_copies(qp, packet, span.guard, word, original);
    change_word(packet, word, original);
    return EXECUTED;
}

static enum verdict execute_read_or_atomic(struct hca_qp *qp, const struct wire_packet *packet,
                                           uint32_t pd, uint32_t *psn_count)
{
    uint8_t operation = packet->opcode & WIRE_OPERATION_MASK;
    bool is_read = operation == WIRE_READ_REQUEST, is_write = operation == WIRE_ATOMIC_WRITE;
    uint8_t depth = qp_attributes(qp)->responder_depth;
    struct hca_key_use use = {
        .key = packet->rkey,
        .pd = pd,
        .qpn = qp->shared->qpn,
        .right = is_read    ? HCA_REMOTE_READ
                 : is_write ? HCA_REMOTE_WRITE
                            : HCA_REMOTE_ATOMIC,
        .address = packet->address,
        .length = is_read ? packet->dma_length : sizeof(uint64_t),
    };
    struct hca_response response = {
        .first_psn = packet->psn,
        .psn_count = wire_packet_count(use.length, qp_attributes(qp)->mtu),
        .psn = packet->psn,
        .key = use.key,
        .pd = pd,
        .length = is_read ? use.length : 0,
        .is_atomic = !is_read && !is_write,
        .address = use.address,
    };

    /*
     * As on ConnectX, alignment is checked before the key. rxe_mr_do_atomic_op() checks it after.
     */
    if (!is_read && use.address % sizeof(uint64_t))
        return refuse(qp, INVALID_REQUEST, HCA_CAUSE_UNALIGNED, use.address, 0);

    enum verdict verdict = check_target(qp, &use);

    if (verdict)
        return verdict;
    if (!responder_has_room(qp))
        return refuse(qp, INVALID_REQUEST, HCA_CAUSE_READ_DEPTH, depth, 0);
    /* An atomic write has exactly 8 bytes (oA19-28, in rxe's check_rkey()). */
    if (is_write &&
        (packet->reference || packet->length != use.length || packet->dma_length != use.length))
        return refuse(qp, INVALID_REQUEST, HCA_CAUSE_MESSAGE_SIZE, packet->length, use.length);
    if (!is_read && (verdict = execute_atomic(qp, packet, &use, &response.address)))
        return verdict;
    *psn_count = response.psn_count;
    reply_with(qp, &response);
    return EXECUTED;
}

/*
 * All earlier requests have been placed by now, so a fence makes them visible. For a whole region
 * the range is not checked, as in rxe's check_rkey().
 */
static OUT_OF_LINE enum verdict execute_flush(struct hca_qp *qp, const struct wire_packet *packet,
                                              uint32_t pd)
{
    struct hca_key_use use = {
        .key = packet->rkey,
        .pd = pd,
        .qpn = qp->shared->qpn,
        .right = (packet->placement & WIRE_FLUSH_GLOBAL ? HCA_FLUSH_GLOBAL : 0) |
                 (packet->placement & WIRE_FLUSH_PERSISTENT ? HCA_FLUSH_PERSISTENT : 0),
        .address = packet->address,
        .length = packet->dma_length,
    };

    if (!use.right || packet->selectivity > WIRE_FLUSH_REGION)
        return refuse(qp, INVALID_REQUEST, HCA_CAUSE_MALFORMED, 0, 0);
    if (packet->selectivity == WIRE_FLUSH_REGION) {
        use.address = qp->keys->count ? qp->keys->entries[hca_key_slot(qp->keys, use.key)].iova : 0;
        use.length = 0;
    }
    if (!hca_permits(qp->shared, use.right, qp_diagnosis(qp)))
        return qp_diagnosis(qp)->cause == HCA_CAUSE_QP_RIGHT ? ACCESS_VIOLATION : INVALID_REQUEST;
    if (!hca_key_check(qp->keys, &use, qp_diagnosis(qp)))
        return ACCESS_VIOLATION;
    if (!responder_has_room(qp))
        return refuse(qp, INVALID_REQUEST, HCA_CAUSE_READ_DEPTH, qp_attributes(qp)->responder_depth,
                      0);
    atomic_thread_fence(memory_order_seq_cst);
    reply_with(
        qp, &(struct hca_response){.first_psn = packet->psn, .psn_count = 1, .psn = packet->psn});
    return EXECUTED;
}

static enum verdict execute(struct hca_qp *qp, const struct wire_packet *packet,
                            struct hca_route *route, uint32_t *psn_count)
{
    unsigned traits = wire_traits[packet->opcode], kind = traits & (WIRE_IS_SEND | WIRE_IS_WRITE);
    uint32_t mtu = qp_attributes(qp)->mtu, pd = qp->shared->pd;

    /* A message's packets must come as first, middle and last, as in rxe's check_op_seq(). */
    if (qp->responder.message != (traits & WIRE_IS_FIRST ? 0 : kind) ||
        (qp->responder.has_receive && qp->responder.srq_number != packet->srq_number))
        return refuse(qp, INVALID_REQUEST, HCA_CAUSE_OPCODE_ORDER, packet->opcode, 0);
    if (!packet_fits_mtu(packet, mtu))
        return refuse(qp, INVALID_REQUEST, HCA_CAUSE_PACKET_SIZE,
                      packet->burst_mtu ? packet->burst_mtu : packet->length, mtu);
    if (qp->type == HCA_XRC_RECEIVE && !qp->face->find_xrc_srq(qp, packet->srq_number, &pd))
        return refuse(qp, INVALID_REQUEST, HCA_CAUSE_UNKNOWN_SRQ, packet->srq_number, 0);

    if (kind == WIRE_IS_SEND)
        return unlikely(qp->face->match_receive) && (traits & WIRE_IS_FIRST)
                   ? execute_matched_send(qp, packet, route, pd)
                   : execute_send(qp, packet, route, pd);
    if (kind == WIRE_IS_WRITE)
        return execute_write(qp, packet, route, pd);
    if (unlikely(traits & WIRE_HAS_FETH))
        return execute_flush(qp, packet, pd);
    return execute_read_or_atomic(qp, packet, pd, psn_count);
}

static void ask_again(struct hca_qp *qp, uint8_t syndrome)
{
    qp->responder.nak_given = true;
    reply_nak(qp, syndrome);
}

/*
 * Returns whether a packet with an unexpected PSN is to be executed all the same. As in check_psn()
 * of rxe_resp.c, a gap gets one NAK, and UC starts again at the next first packet. A duplicate SEND
 * or WRITE is acknowledged again (C9-105, in rxe's duplicate_request()).
 */
static bool take_out_of_order(struct hca_qp *qp, const struct wire_packet *packet,
                              uint32_t expected)
{
    unsigned traits = wire_traits[packet->opcode];

    if (qp->type == HCA_UC) {
        /* The broken message is dropped, and any first packet starts afresh. */
        qp->counters->out_of_sequence++;
        qp->responder.message = 0;
        return traits & WIRE_IS_FIRST;
    }
    if (!qp->shared->established) /* later ones only follow from a loss or a NAK */
        hca_diagnose(qp_diagnosis(qp), HCA_CAUSE_WRONG_PSN, packet->psn, expected, 0);
    if (psn_is_before(packet->psn, expected)) {
        qp->counters->duplicate_request++;
        if (traits & (WIRE_IS_SEND | WIRE_IS_WRITE))
            reply_ack(qp);
        else
            reply_again(qp, packet);
    } else if (!qp->responder.nak_given) {
        qp->counters->out_of_sequence++;
        ask_again(qp, WIRE_NAK_SEQUENCE);
    }
    return false;
}

/* Without a receive, RC answers with an RNR NAK and UC drops the message, as in rxe_receiver(). */
static void reject(struct hca_qp *qp, enum verdict verdict)
{
    qp->counters->out_of_buffer += verdict == NOT_READY;
    if (qp->type == HCA_UC && !fatal[verdict].status)
        explain_dropped_message(qp);
    if (qp->type == HCA_UC && !fatal[verdict].status)
        qp->responder.message = 0;
    else if (verdict == NOT_READY)
        ask_again(qp, WIRE_SYNDROME_RNR | qp_attributes(qp)->rnr_timer);
    else if (verdict == FETCH_FAILED)
        ask_again(qp, WIRE_NAK_SEQUENCE); /* the retry will not go by reference */
    else
        fail(qp, verdict);
}

OUT_OF_LINE void responder_receive(struct hca_qp *qp, const struct wire_packet *packet,
                                   struct hca_route *route)
{
    struct hca_responder *responder = &qp->responder;
    unsigned traits = wire_traits[packet->opcode], kind = traits & (WIRE_IS_SEND | WIRE_IS_WRITE);
    uint64_t sequence;
    uint32_t psn_count = packet_psn_count(packet);
    bool is_last = traits & WIRE_IS_LAST;

    if (!delegation_admits(qp, packet, &sequence))
        return;
    if (unlikely(packet->psn != sequence_psn(sequence))) {
        if (!take_out_of_order(qp, packet, sequence_psn(sequence)))
            return;
        sequence = sequence_make(packet->psn, 0, sequence_generation(sequence));
    }
    if (unlikely(!qp->shared->established)) {
        qp->shared->established = true;
        if (hca_qp_state(qp) == HCA_RTR)
            qp->face->event(qp, HCA_EVENT_ESTABLISHED);
    }
    if (qp->type == HCA_UC && (traits & WIRE_IS_FIRST))
        responder->message = 0;

    enum verdict verdict = execute(qp, packet, route, &psn_count);

    if (unlikely(verdict)) {
        reject(qp, verdict);
        return;
    }
    responder->message = is_last ? 0 : kind;
    responder->nak_given = false;
    /* An unsent NAK is now out of date. An ACK replaces it, since peers have seen `owes_reply`. */
    if (responder->nak_owed || (kind && hca_qp_is_reliable(qp) && (packet->ack_request || is_last)))
        reply_ack(qp);
    responder->nak_owed = 0;
    sequence_store(qp->shared, sequence_after(sequence, psn_count, is_last));
    if (is_last && (kind == WIRE_IS_SEND || (traits & WIRE_HAS_IMMEDIATE)))
        deliver(qp, packet, responder->offset, NULL);
}

static bool place_grh(struct hca_qp *qp, const struct hca_receive *receive,
                      const struct wire_packet *packet, const struct wire_path *path)
{
    uint8_t grh[WIRE_GRH_SIZE];
    struct span span;

    wire_grh_encode(path, wire_transport_size(packet), grh);
    return span_of_list(qp, &span, receive, 0, sizeof(grh), HCA_LOCAL_WRITE) &&
           span_fill(qp, &span, grh, false);
}

/* The first 40 bytes of the receive are for the network header, if there is one: see
 * ibv_post_recv(3). */
static enum verdict execute_datagram(struct hca_qp *qp, const struct wire_packet *packet,
                                     const struct wire_path *path)
{
    const struct hca_receive *receive = claim_receive(qp, 0);
    struct span span;

    if (!receive)
        return refuse(qp, NOT_READY, HCA_CAUSE_NO_RECEIVE, 0, 0);
    if (!has_room(qp, receive, WIRE_GRH_SIZE + packet->length))
        return refuse(qp, RECEIVE_TOO_SMALL, HCA_CAUSE_DATAGRAM_TOO_LARGE, packet->length,
                      qp_diagnosis(qp)->numbers[1]);
    if ((wire_path_has_grh(path) && !place_grh(qp, receive, packet, path)) ||
        !span_of_list(qp, &span, receive, WIRE_GRH_SIZE, packet->length, HCA_LOCAL_WRITE))
        return RECEIVE_UNUSABLE;
    return place(qp, packet, NULL, &span, RECEIVE_UNUSABLE);
}

/* A datagram with the wrong Q_Key is counted and dropped, as in rxe's check_keys(). */
OUT_OF_LINE void responder_receive_datagram(struct hca_qp *qp, const struct wire_packet *packet,
                                            const struct wire_path *path)
{
    if (packet->qkey != qp_attributes(qp)->qkey) {
        qp->counters->qkey_violations++;
        hca_diagnose(qp_diagnosis(qp), HCA_CAUSE_WRONG_QKEY, packet->qkey, qp_attributes(qp)->qkey,
                     0);
        explain_dropped_message(qp);
        return;
    }

    enum verdict verdict = execute_datagram(qp, packet, path);

    if (unlikely(verdict == NOT_READY))
        explain_dropped_message(qp);
    if (verdict == EXECUTED)
        deliver(qp, packet, WIRE_GRH_SIZE + packet->length, path);
    else if (verdict == NOT_READY)
        qp->counters->out_of_buffer++;
    else if (verdict == RECEIVE_TOO_SMALL && packet->qkey == WIRE_GSI_QKEY)
        qp->counters->port_rcv_errors++; /* a stranger must not be able to stop QP1 */
    else
        fail(qp, verdict);
}

static enum verdict execute_frame(struct hca_qp *qp, const struct hca_frame *frame, size_t size)
{
    const struct hca_receive *receive = claim_receive(qp, 0);
    const struct iovec *piece = frame->pieces;
    struct span span;

    if (!receive)
        return refuse(qp, NOT_READY, HCA_CAUSE_NO_RECEIVE, 0, 0);
    if (!has_room(qp, receive, size))
        return RECEIVE_TOO_SMALL;
    for (size_t offset = 0; offset < size; offset += piece++->iov_len)
        if (!span_of_list(qp, &span, receive, offset, piece->iov_len, HCA_LOCAL_WRITE) ||
            !span_fill(qp, &span, piece->iov_base, offset + piece->iov_len == size))
            return RECEIVE_UNUSABLE;
    return EXECUTED;
}

void hca_receive_frame(struct hca_qp *qp, const struct hca_frame *frame)
{
    size_t size = 0;

    if (qp->failing || !hca_state_receives(hca_qp_state(qp))) {
        qp->counters->no_receiver++;
        return;
    }
    for (size_t i = 0; i < ARRAY_SIZE(frame->pieces); i++)
        size += frame->pieces[i].iov_len;
    qp->counters->port_rcv_packets++;
    qp->counters->port_rcv_bytes += size;

    enum verdict verdict = execute_frame(qp, frame, size);

    if (verdict == NOT_READY)
        qp->counters->out_of_buffer++;
    else if (verdict)
        fail(qp, verdict);
    else
        complete_receive(qp, &(struct hca_completion){
                                 .operation = HCA_RECEIVE_FRAME,
                                 .flags = frame->has_good_checksums ? HCA_CHECKSUMS : 0,
                                 .length = size,
                                 .immediate = frame->flow_tag,
                                 .source_qpn = frame->vlan_tag,
                             });
}
