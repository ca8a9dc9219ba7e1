/* Sending predicted requests. Each opcode has a call of its own, so that its headers are constants.
 */
#include "hca/delegation.h"
#include "hca/predicted.h"

static ALWAYS_INLINE bool is_predictable(const struct hca_qp *qp, const struct hca_send *send)
{
    return predicted_is_streaming(qp) && fills_one_packet(qp, send->length) &&
           !(send->flags & ~(HCA_SIGNALED | HCA_SOLICITED | HCA_WITH_IMMEDIATE)) &&
           psn_distance(qp->requester.unacked_psn, qp->requester.next_psn) < MAX_PSNS_OUTSTANDING;
}

static ALWAYS_INLINE bool is_atomic(const struct hca_send *send)
{
    return (send->operation == HCA_FETCH_ADD || send->operation == HCA_COMPARE_SWAP) &&
           send->length == sizeof(uint64_t);
}

static ALWAYS_INLINE bool is_delegated(const struct hca_qp *qp, const struct hca_send *send)
{
    return qp->route->peer_keys && !qp->requester.plain_packets && !qp->requester.copied &&
           delegation_is_granted(qp, send);
}

static ALWAYS_INLINE const void *payload_of(struct hca_qp *qp, const struct hca_send *send)
{
    return send->inline_data
               ?: predicted_local_bytes(qp, send->sges, send->sge_count, send->length,
                                        qp->shared->pd, 0);
}

static ALWAYS_INLINE enum step send_only(struct hca_qp *qp, const struct hca_send *send,
                                         uint8_t opcode, const void *payload)
{
    struct hca_requester *requester = &qp->requester;
    unsigned traits = wire_traits[opcode];
    struct wire_packet packet = {
        .opcode = opcode,
        .solicited =
            (traits & (WIRE_IS_SEND | WIRE_HAS_IMMEDIATE)) && (send->flags & HCA_SOLICITED),
        .ack_request = true,
        .pkey = qp_attributes(qp)->pkey,
        .dest_qpn = qp_attributes(qp)->peer_qpn,
        .psn = requester->next_psn,
        .length = traits & WIRE_HAS_PAYLOAD ? send->length : 0,
    };

    if (traits & WIRE_HAS_IMMEDIATE)
        packet.immediate = send->immediate;
    if (!(traits & WIRE_IS_SEND)) {
        packet.address = send->remote.address;
        packet.rkey = send->remote.key;
        packet.dma_length = send->length;
        qp->hca->has_sent_one_sided |= !(traits & WIRE_HAS_IMMEDIATE);
    }
    if (traits & WIRE_HAS_ATOMIC_ETH) {
        packet.swap_add = send->remote.swap_add;
        packet.compare = send->remote.compare;
    }
    if (unlikely(qp_transmit_single(qp, &packet, payload)))
        return STEP_BLOCKED;
    requester->unasked = 0;
    requester->reads_in_flight += !(traits & WIRE_HAS_PAYLOAD);
    requester->fresh = ++requester->current;
    requester->current_psn = requester->next_psn = requester->fresh_psn = psn_add(packet.psn, 1);
    if (requester->timer_kind == HCA_TIMER_OFF)
        qp_start_timer(qp, HCA_TIMER_ACK);
    return STEP_TAKEN;
}

/* If the link refuses the first, the general code copies it instead. */
static ALWAYS_INLINE enum step send_delegated(struct hca_qp *qp, const struct hca_send *send,
                                              uint8_t opcode, const void *payload)
{
    if (likely(send_only(qp, send, opcode, payload) == STEP_TAKEN)) {
        delegation_note_sent(qp);
        return STEP_TAKEN;
    }
    if (qp->requester.delegated)
        return STEP_BLOCKED;
    qp->route->delegating.left = 1;
    return STEP_DECLINED;
}

static OUT_OF_LINE enum step send_with_immediate(struct hca_qp *qp, const struct hca_send *send)
{
    const void *payload = send->operation <= HCA_WRITE ? payload_of(qp, send) : NULL;

    if (unlikely(!payload))
        return STEP_DECLINED;
    return send->operation == HCA_SEND ? send_only(qp, send, WIRE_SEND_ONLY_IMMEDIATE, payload)
                                       : send_only(qp, send, WIRE_WRITE_ONLY_IMMEDIATE, payload);
}

static OUT_OF_LINE enum step send_read_or_atomic(struct hca_qp *qp, const struct hca_send *send)
{
    if (unlikely(!is_atomic(send) && !is_delegated(qp, send)))
        return STEP_DECLINED;
    if (requester_is_at_depth(qp))
        return STEP_WAIT;
    if (send->operation == HCA_READ)
        return send_delegated(qp, send, WIRE_READ_REQUEST, NULL);
    return send->operation == HCA_FETCH_ADD ? send_only(qp, send, WIRE_FETCH_ADD, NULL)
                                            : send_only(qp, send, WIRE_COMPARE_SWAP, NULL);
}

static ALWAYS_INLINE enum step send_request(struct hca_qp *qp, const struct hca_send *send)
{
    if (unlikely(!is_predictable(qp, send)))
        return STEP_DECLINED;
    if (unlikely(send->flags & HCA_WITH_IMMEDIATE))
        return send_with_immediate(qp, send);
    if (send->operation > HCA_WRITE)
        return send_read_or_atomic(qp, send);

    const void *payload = payload_of(qp, send);

    if (unlikely(!payload))
        return STEP_DECLINED;
    if (send->operation == HCA_SEND)
        return send_only(qp, send, WIRE_SEND_ONLY, payload);
    return is_delegated(qp, send) ? send_delegated(qp, send, WIRE_WRITE_ONLY, payload)
                                  : STEP_DECLINED;
}

ALWAYS_INLINE enum step predicted_step(struct hca_qp *qp, const struct hca_send *send,
                                       uint32_t *budget)
{
    enum step step = send_request(qp, send);

    if (step == STEP_TAKEN) {
        turn_spend(budget, 0);
        if (send->operation <= HCA_WRITE)
            turn_spend(budget, send->length);
    }
    return step;
}

/* Programs post more READs and atomics than may be outstanding. Then a turn does nothing. */
static OUT_OF_LINE enum step wait_behind_current(struct hca_qp *qp)
{
    const struct hca_send *send =
        requester_is_at_depth(qp) ? qp_send_at(qp, qp->requester.current) : NULL;

    return send && is_predictable(qp, send) &&
                   (is_atomic(send) || (send->operation == HCA_READ && is_delegated(qp, send)))
               ? STEP_WAIT
               : STEP_DECLINED;
}

/* A direct copy is the general code's, but it needs none of the rest of a turn. */
static OUT_OF_LINE __attribute__((flatten)) bool copy_alone(struct hca_qp *qp, uint32_t index,
                                                            const struct hca_send *send)
{
    uint32_t budget = TURN_BYTES;

    if (index != qp->requester.oldest || !is_predictable(qp, send) || !requester_may_copy(qp, send))
        return false;

    enum step step = requester_copy_or_send(qp, send, &budget);

    if (step == STEP_TAKEN && qp->requester.current == index)
        return false;
    qp_note_service(qp);
    if (step == STEP_BLOCKED && !list_is_linked(&qp->runner.node))
        qp_block(qp);
    return true;
}

ALWAYS_INLINE bool predicted_turn(struct hca_qp *qp, uint32_t index, const struct hca_send *send)
{
    if (unlikely(qp->failing || qp_owes_reply(qp) || list_is_linked(&qp->runner.node)))
        return false;

    enum step step =
        likely(index == qp->requester.current) ? send_request(qp, send) : wait_behind_current(qp);

    if (unlikely(step == STEP_DECLINED))
        return copy_alone(qp, index, send);
    qp_note_service(qp);
    if (unlikely(step == STEP_BLOCKED))
        qp_block(qp);
    return true;
}
