/* Sends the responder's answers, in the order of their requests: data first, then an ACK or NAK. */
#include "hca/engine.h"
#include "hca/memory.h"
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

void reply_with(struct hca_qp *qp, const struct hca_response *response)
{
    struct hca_responder *responder = &qp->responder;
    unsigned slot = responder->next_response;

    responder->responses[slot] = *response;
    responder->next_response = (slot + 1) % HCA_MAX_RESPONDER_DEPTH;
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

static void begin_reply(const struct hca_qp *qp, struct wire_packet *packet, uint8_t operation,
                        uint32_t psn)
{
    packet->opcode = qp_transport(qp) | operation;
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

static int send_acknowledgement(struct hca_qp *qp, uint8_t syndrome, uint32_t psn)
{
    struct wire_packet packet;

    begin_reply(qp, &packet, WIRE_ACK, psn);
    packet.syndrome = syndrome;
    return qp_transmit(qp, &qp_attributes(qp)->path, &packet, NULL, 0);
}

/*
 * The region went away between a READ's arrival and its answer. That is an access error, as in
 * rxe's read_reply().
 */
static int abandon_read(struct hca_qp *qp, unsigned slot, uint32_t psn)
{
    struct hca_responder *responder = &qp->responder;
    int error = send_acknowledgement(qp, WIRE_NAK_ACCESS, psn);

    if (error)
        return error;
    if (!(responder->never_answered & 1U << slot)) {
        /* A late duplicate: the READ may be long complete, and then the NAK is ignored. */
        responder->unanswered &= ~(1U << slot);
        return 0;
    }
    responder->unanswered = responder->never_answered = 0;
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
                response->is_atomic ? WIRE_ATOMIC_ACK
                                    : read_operations[!response->has_begun][is_last],
                psn);
    packet.original = response->address;
    packet.length = use.length;
    packet.burst_mtu = use.length > mtu ? mtu : 0;

    int error = qp_transmit(qp, &qp_attributes(qp)->path, &packet, span.pieces, span.count);

    if (error)
        return error;
    turn_spend(budget, use.length);
    if (is_last) {
        qp->responder.unanswered &= ~(1U << slot);
        qp->responder.never_answered &= ~(1U << slot);
    } else {
        response->has_begun = true;
        response->psn = psn_add(psn, use.length / mtu);
        response->address += use.length;
        response->length -= use.length;
    }
    return 0;
}

enum turn replies_run(struct hca_qp *qp)
{
    struct hca_responder *responder = &qp->responder;

    for (uint32_t budget = TURN_BYTES; responder->unanswered;) {
        unsigned slot = responder->next_response;

        while (!(responder->unanswered & 1U << slot))
            slot = (slot + 1) % HCA_MAX_RESPONDER_DEPTH;
        if (!budget)
            return TURN_MORE;
        if (send_response(qp, slot, &budget))
            return TURN_BLOCKED;
    }

    uint32_t expected = sequence_psn(sequence_load(qp->shared));

    /* A NAK acknowledges all before it. */
    if (responder->nak_owed ? send_acknowledgement(qp, responder->nak_owed, expected)
                            : responder->ack_owed && send_acknowledgement(qp, WIRE_ACK_NO_CREDITS,
                                                                          psn_add(expected, -1)))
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
    qp->responder.unanswered = qp->responder.never_answered = 0;
    set_owing(qp, qp->responder.ack_owed || qp->responder.nak_owed);
}
