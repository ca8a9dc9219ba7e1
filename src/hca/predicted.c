#include "hca/predicted.h"

#include "base/last_word.h"
#include "hca/engine.h"
#include "hca/sequence.h"

/* The first `length` bytes of an SGE, if they are permitted and in plain memory. */
static ALWAYS_INLINE void *plain_bytes(struct hca_qp *qp, uint32_t *slot_hint,
                                       const struct hca_sge *sge, uint32_t length, uint32_t pd,
                                       uint32_t right)
{
    struct hca_key_use use = {sge->key, pd, 0, right, sge->address, length};
    struct hca_diagnosis unwanted;
    const struct hca_key *key = hca_key_check_hinted(qp->keys, &use, slot_hint, &unwanted);

    if (unlikely(!key || key->memory || length > sge->length))
        return NULL;
    return (void *)(uintptr_t)hca_key_position(key, sge->address);
}

static bool is_small_send(const struct hca_qp *qp, const struct hca_send *send)
{
    return send->operation == HCA_SEND && send->length - 1 < qp_attributes(qp)->mtu &&
           !(send->flags & ~(HCA_SIGNALED | HCA_SOLICITED | HCA_WITH_IMMEDIATE));
}

/* Whether an RC QP in RTS is on a lossless route, and is neither retrying nor told to wait. */
static bool is_streaming(const struct hca_qp *qp)
{
    const struct hca_requester *requester = &qp->requester;

    return qp->type == HCA_RC && hca_qp_state(qp) == HCA_RTS && !qp->route->lossy &&
           requester->next_psn == requester->fresh_psn && requester->timer_kind < HCA_TIMER_RNR;
}

bool predicted_turn(struct hca_qp *qp, uint32_t index, const struct hca_send *send)
{
    const struct hca_qp_attributes *attributes = qp_attributes(qp);
    struct hca_requester *requester = &qp->requester;
    uint32_t psn = requester->next_psn;

    if (unlikely(!is_streaming(qp) || qp->failing || qp_owes_reply(qp) ||
                 list_is_linked(&qp->runner.node) || index != requester->current ||
                 !is_small_send(qp, send) ||
                 psn_distance(requester->unacked_psn, psn) >= MAX_PSNS_OUTSTANDING))
        return false;

    struct iovec piece = {(void *)send->inline_data, send->length};
    struct wire_packet packet;

    if (!piece.iov_base && send->sge_count)
        piece.iov_base =
            plain_bytes(qp, &qp->send_key_slot, send->sges, send->length, qp->shared->pd, 0);
    if (unlikely(!piece.iov_base))
        return false;

    packet.opcode = send->flags & HCA_WITH_IMMEDIATE ? WIRE_SEND_ONLY_IMMEDIATE : WIRE_SEND_ONLY;
    packet.solicited = send->flags & HCA_SOLICITED;
    packet.ack_request = true;
    packet.pkey = attributes->pkey;
    packet.dest_qpn = attributes->peer_qpn;
    packet.psn = psn;
    packet.immediate = send->immediate;
    packet.length = send->length;
    packet.burst_mtu = 0;
    packet.reference = NULL;
    qp_note_service(qp);
    if (unlikely(qp_transmit(qp, &attributes->path, &packet, &piece, 1))) {
        qp_block(qp);
        return true;
    }
    requester->unasked = 0;
    requester->current = requester->fresh = index + 1;
    requester->current_psn = requester->next_psn = requester->fresh_psn = psn_add(psn, 1);
    if (requester->timer_kind == HCA_TIMER_OFF)
        qp_start_timer(qp, HCA_TIMER_ACK);
    return true;
}

bool predicted_request(struct hca_qp *qp, const struct wire_packet *packet)
{
    struct hca_responder *responder = &qp->responder;
    uint64_t sequence = sequence_load(qp->shared);
    bool has_immediate = packet->opcode == (WIRE_RC | WIRE_SEND_ONLY_IMMEDIATE);
    uint32_t length = packet->length;

    if (unlikely((packet->opcode != (WIRE_RC | WIRE_SEND_ONLY) && !has_immediate) ||
                 packet->psn != sequence_psn(sequence) || packet->reference || packet->burst_mtu ||
                 length - 1 >= qp_attributes(qp)->mtu || !qp->shared->established ||
                 responder->message || responder->has_receive || responder->nak_given))
        return false;

    const struct hca_receive *receive = qp->face->claim_receive(qp, 0);

    if (unlikely(!receive))
        return false;

    uint8_t *to = receive->sge_count ? plain_bytes(qp, &qp->receive_key_slot, receive->sges, length,
                                                   receive->pd, HCA_LOCAL_WRITE)
                                     : NULL;
    struct hca_completion completion = {
        .index = receive->index,
        .operation = HCA_RECEIVE,
        .flags = (has_immediate ? HCA_WITH_IMMEDIATE : 0) | (packet->solicited ? HCA_SOLICITED : 0),
        .length = length,
        .immediate = has_immediate ? packet->immediate : 0,
    };

    if (unlikely(!to)) {
        responder_hold_receive(responder, receive, 0);
        return false;
    }
    copy_last_word_last(to, packet->payload, length);
    reply_ack(qp);
    sequence_store(qp->shared, sequence_after(sequence, 1, true));
    qp->counters->received_messages++;
    qp->counters->received_bytes += length;
    qp->face->complete(qp, &completion);
    return true;
}

bool predicted_answer(struct hca_qp *qp, const struct wire_packet *packet)
{
    struct hca_requester *requester = &qp->requester;
    uint32_t outstanding = psn_distance(requester->unacked_psn, requester->fresh_psn);
    uint32_t count = psn_distance(requester->unacked_psn, packet->psn) + 1;

    if (unlikely(packet->opcode != (WIRE_RC | WIRE_ACK) || packet->burst_mtu ||
                 (packet->syndrome & WIRE_SYNDROME_KIND) != WIRE_SYNDROME_ACK ||
                 !is_streaming(qp) || count > outstanding ||
                 outstanding != requester->current - requester->oldest ||
                 requester->oldest_psn != requester->unacked_psn ||
                 requester->current_psn != requester->next_psn || requester->reads_in_flight))
        return false;

    for (const struct hca_send *send; count && (send = qp->face->send_at(qp, requester->oldest));
         count--) {
        requester->unacked_psn = psn_add(requester->unacked_psn, 1);
        completer_complete_oldest(qp, send, HCA_SUCCESS);
    }
    requester->oldest_psn = requester->unacked_psn;
    qp_gauges(qp)->retries = qp_gauges(qp)->rnr_retries = 0;
    requester->recovering = requester->plain_packets = false;
    requester->copied = 0;
    completer_after_progress(qp);
    return true;
}
