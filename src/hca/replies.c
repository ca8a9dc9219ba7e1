/* Sends the responder's answers, in the order of their requests: data first, then an ACK or NAK. */
#include "hca/delegation.h"
#include "hca/memory.h"
#include "hca/predicted.h"
#include "hca/sequence.h"

static void set_owing(struct hca_qp *qp, bool owing)
{
    atomic_store_explicit(&qp->shared->owes_reply, owing, memory_order_release);
}

void reply_ack(struct hca_qp *qp)
{
    qp->responder.ack_owed = true;
    set_owing(qp, true);
    if (!list_is_linked(&qp->ack_node))
        list_append(&qp->hca->owing_acks, &qp->ack_node);
}

void reply_nak(struct hca_qp *qp, uint8_t syndrome)
{
    qp->responder.nak_owed = syndrome;
    set_owing(qp, true);
    qp_schedule(qp);
}

static void owe_response(struct hca_qp *qp, unsigned slot)
{
    qp->responder.unanswered |= 1U << slot;
    set_owing(qp, true);
    qp_schedule(qp);
}

ALWAYS_INLINE void reply_with(struct hca_qp *qp, const struct hca_response *response)
{
    struct hca_responder *responder = &qp->responder;
    unsigned slot = responder->next_response;

    responder->responses[slot] = *response;
    responder->next_response = (slot + 1) % HCA_MAX_RESPONDER_DEPTH;
    responder->never_answered_count += !(responder->never_answered & 1U << slot);
    responder->never_answered |= 1U << slot;
    responder->ack_owed = false; /* the response acknowledges all before it */
    owe_response(qp, slot);
}

/*
 * An atomic's saved result is sent again; a READ is executed again, from where it asks. A duplicate
 * that matches no saved request is dropped. See rxe's duplicate_request().
 */
void reply_again(struct hca_qp *qp, const struct wire_packet *duplicate)
{
    struct hca_responder *responder = &qp->responder;
    uint8_t operation = duplicate->opcode & WIRE_OPERATION_MASK;

    for (unsigned age = 1; age <= HCA_MAX_RESPONDER_DEPTH; age++) {
        unsigned slot = (responder->next_response - age) % HCA_MAX_RESPONDER_DEPTH;
        struct hca_response *response = &responder->responses[slot];
        uint32_t skipped = psn_distance(response->first_psn, duplicate->psn);

        if (skipped >= response->psn_count)
            continue;
        if (operation == WIRE_READ_REQUEST) {
            uint32_t asked = wire_packet_count(duplicate->dma_length, qp_attributes(qp)->mtu);

            if (response->is_atomic || asked > response->psn_count - skipped ||
                !hca_permits(qp->shared, HCA_REMOTE_READ, qp_diagnosis(qp)))
                return;
            /* A stale duplicate must not skip what has yet to be sent for the first time. */
            if ((responder->unanswered & 1U << slot) &&
                psn_is_before(response->psn, duplicate->psn))
                return;
            response->psn = duplicate->psn;
            response->address = duplicate->address;
            response->key = duplicate->rkey;
            response->length = duplicate->dma_length;
        }
        response->has_begun = false;
        owe_response(qp, slot);
        return;
    }
}

static ALWAYS_INLINE void begin_reply(const struct hca_qp *qp, struct wire_packet *packet,
                                      uint8_t opcode, uint32_t psn)
{
    packet->opcode = opcode;
    packet->solicited = false;
    packet->ack_request = false;
    packet->pkey = qp_attributes(qp)->pkey;
    packet->dest_qpn = qp_attributes(qp)->peer_qpn;
    packet->psn = psn;
    packet->syndrome = WIRE_ACK_NO_CREDITS;
    packet->msn = sequence_msn(sequence_load(qp->shared));
    packet->length = 0;
    packet->burst_mtu = 0;
    packet->reference = NULL;
}

static ALWAYS_INLINE int send_acknowledgement(struct hca_qp *qp, uint8_t transport,
                                              uint8_t syndrome, uint32_t psn)
{
    struct wire_packet packet;

    begin_reply(qp, &packet, transport | WIRE_ACK, psn);
    packet.syndrome = syndrome;
    return qp_transmit_single(qp, &packet, NULL);
}

static OUT_OF_LINE int send_any_acknowledgement(struct hca_qp *qp, uint8_t syndrome, uint32_t psn)
{
    return send_acknowledgement(qp, qp_transport(qp), syndrome, psn);
}

static void drop_responses(struct hca_responder *responder)
{
    responder->unanswered = responder->never_answered = responder->never_answered_count = 0;
}

/*
 * The region went away between a READ's arrival and its answer. That is an access error, as in
 * rxe's read_reply().
 */
static int abandon_read(struct hca_qp *qp, unsigned slot, uint32_t psn)
{
    struct hca_responder *responder = &qp->responder;
    int error = send_any_acknowledgement(qp, WIRE_NAK_ACCESS, psn);

    if (error)
        return error;
    if (!(responder->never_answered & 1U << slot)) {
        /* A late duplicate: the READ may be long complete, and then the NAK is ignored. */
        responder->unanswered &= ~(1U << slot);
        return 0;
    }
    drop_responses(responder);
    responder->nak_owed = 0;
    responder->ack_owed = false;
    if (hca_state_receives(hca_qp_state(qp))) {
        qp->face->event(qp, HCA_EVENT_ACCESS_VIOLATION);
        qp_enter_error(qp);
    }
    return 0;
}

static OUT_OF_LINE int send_response(struct hca_qp *qp, unsigned slot, uint32_t *budget)
{
    static const uint8_t read_operations[2][2] = {
        {WIRE_READ_RESPONSE_MIDDLE, WIRE_READ_RESPONSE_LAST},
        {WIRE_READ_RESPONSE_FIRST, WIRE_READ_RESPONSE_ONLY},
    };
    struct hca_response *response = &qp->responder.responses[slot];
    uint32_t mtu = qp_attributes(qp)->mtu, left = response->length, psn = response->psn;
    struct hca_key_use use = {
        .key = response->key,
        .pd = response->pd,
        .qpn = qp->shared->qpn,
        .right = HCA_REMOTE_READ,
        .address = response->address,
        .length = MIN(left, MAX(qp->route->max_burst, mtu)),
    };
    struct wire_packet packet;
    struct span span;

    if (!span_of_use(qp, &span, &use))
        return abandon_read(qp, slot, psn);
    if (unlikely(span.guard)) {
        use.length = MIN(left, mtu);
        if (!span_of_use(qp, &span, &use) || !span_steady(qp, &span))
            return abandon_read(qp, slot, psn);
    }

    bool is_last = use.length == left;

    begin_reply(qp, &packet,
                qp_transport(qp) |
                    (response->is_atomic ? WIRE_ATOMIC_ACK
                                         : read_operations[!response->has_begun][is_last]),
                psn);
    packet.original = response->address;
    packet.length = use.length;
    packet.burst_mtu = use.length > mtu ? mtu : 0;

    int error = qp_transmit(qp, &qp_attributes(qp)->path, &packet, span.pieces, span.count);

    if (error)
        return error;
    turn_spend(budget, use.length);
    if (is_last) {
        responder_mark_answered(&qp->responder, slot);
    } else {
        response->has_begun = true;
        response->psn = psn_add(psn, use.length / mtu);
        response->address += use.length;
        response->length -= use.length;
    }
    return 0;
}

/* Most are one packet, and need no span. Returns 0, -EAGAIN, or -EDOM if this one is not so. */
static ALWAYS_INLINE int send_short_response(struct hca_qp *qp, unsigned slot, uint32_t *budget)
{
    const struct hca_response *response = &qp->responder.responses[slot];
    struct hca_key_use use = {response->key,   response->pd,      qp->shared->qpn,
                              HCA_REMOTE_READ, response->address, response->length};
    const void *bytes = NULL;
    struct wire_packet packet;
    int error = -EDOM;

    if (qp->type != HCA_RC || qp->hca->never_predicts || response->has_begun)
        return error;
    if (response->is_atomic) {
        begin_reply(qp, &packet, WIRE_RC | WIRE_ATOMIC_ACK, response->psn);
        packet.original = response->address;
        error = qp_transmit_single(qp, &packet, NULL);
    } else if (fills_one_packet(qp, response->length) &&
               (bytes = predicted_bytes(qp, &use, &qp->receive_key_slot))) {
        begin_reply(qp, &packet, WIRE_RC | WIRE_READ_RESPONSE_ONLY, response->psn);
        packet.length = response->length;
        error = qp_transmit_single(qp, &packet, bytes);
    }
    if (!error) {
        turn_spend(budget, response->length);
        responder_mark_answered(&qp->responder, slot);
    }
    return error;
}

static OUT_OF_LINE enum turn send_responses(struct hca_qp *qp)
{
    struct hca_responder *responder = &qp->responder;

    delegation_forget_answered(qp);
    for (uint32_t budget = TURN_BYTES; responder->unanswered;) {
        uint32_t twice = responder->unanswered * (1U << HCA_MAX_RESPONDER_DEPTH | 1);
        unsigned oldest = responder->next_response;
        unsigned slot = (oldest + __builtin_ctz(twice >> oldest)) % HCA_MAX_RESPONDER_DEPTH;

        if (!budget)
            return TURN_MORE;

        int error = send_short_response(qp, slot, &budget);

        if (error == -EDOM ? send_response(qp, slot, &budget) : error)
            return TURN_BLOCKED;
    }
    return TURN_DONE;
}

static ALWAYS_INLINE int send_ack(struct hca_qp *qp, uint32_t psn)
{
    return likely(qp->type == HCA_RC) ? send_acknowledgement(qp, WIRE_RC, WIRE_ACK_NO_CREDITS, psn)
                                      : send_any_acknowledgement(qp, WIRE_ACK_NO_CREDITS, psn);
}

enum turn replies_run(struct hca_qp *qp)
{
    struct hca_responder *responder = &qp->responder;
    enum turn turn = responder->unanswered ? send_responses(qp) : TURN_DONE;

    if (turn != TURN_DONE)
        return turn;

    uint32_t expected = sequence_psn(sequence_load(qp->shared));

    /* A NAK acknowledges all before it. */
    if (responder->nak_owed ? send_any_acknowledgement(qp, responder->nak_owed, expected)
                            : responder->ack_owed && send_ack(qp, psn_add(expected, -1)))
        return TURN_BLOCKED;
    responder->nak_owed = 0;
    responder->ack_owed = false;
    list_remove(&qp->ack_node);
    set_owing(qp, false);
    return TURN_DONE;
}

/* Sends what can go now. The program may reuse its memory next, so no READ is answered later. */
void replies_finish(struct hca_qp *qp)
{
    replies_run(qp);
    drop_responses(&qp->responder);
    set_owing(qp, qp->responder.ack_owed || qp->responder.nak_owed);
}
