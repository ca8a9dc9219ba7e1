/* Taking in predicted requests and answers. */
#include "base/last_word.h"
#include "hca/delegation.h"
#include "hca/predicted.h"
#include "hca/sequence.h"

static ALWAYS_INLINE bool take_send(struct hca_qp *qp, const struct wire_packet *packet,
                                    uint64_t sequence)
{
    bool has_immediate = wire_traits[packet->opcode] & WIRE_HAS_IMMEDIATE;
    uint32_t length = packet->length;
    const struct hca_receive *receive =
        likely(fills_one_packet(qp, length)) ? qp_claim_receive(qp) : NULL;

    if (unlikely(!receive))
        return false;

    uint32_t index = receive->index;
    uint8_t *to = predicted_local_bytes(qp, receive->sges, receive->sge_count, length, receive->pd,
                                        HCA_LOCAL_WRITE);

    if (unlikely(!to)) {
        responder_hold_receive(&qp->responder, receive, 0);
        return false;
    }
    copy_last_word_last(to, packet->payload, length);
    reply_ack(qp);
    sequence_store(qp->shared, sequence_after(sequence, 1, true));
    qp->counters->received_messages++;
    qp->counters->received_bytes += length;
    qp_complete(qp, (struct hca_completion){
                        .index = index,
                        .operation = HCA_RECEIVE,
                        .flags = (has_immediate ? HCA_WITH_IMMEDIATE : 0) |
                                 (packet->solicited ? HCA_SOLICITED : 0),
                        .length = length,
                        .immediate = has_immediate ? packet->immediate : 0,
                    });
    return true;
}

/* The memory that a one-sided request of one packet names, if all is well with it. */
static ALWAYS_INLINE uint8_t *find_target(struct hca_qp *qp, const struct wire_packet *packet,
                                          uint32_t right, uint32_t length)
{
    struct hca_key_use use = {packet->rkey, qp->shared->pd,  qp->shared->qpn,
                              right,        packet->address, length};
    struct hca_diagnosis unwanted;

    if (unlikely(!fills_one_packet(qp, length) || !hca_permits(qp->shared, right, &unwanted)))
        return NULL;
    return predicted_bytes(qp, &use, &qp->receive_key_slot);
}

static ALWAYS_INLINE bool take_write(struct hca_qp *qp, const struct wire_packet *packet,
                                     uint64_t sequence)
{
    uint8_t *to = find_target(qp, packet, HCA_REMOTE_WRITE, packet->length);

    if (unlikely(!to || packet->length != packet->dma_length ||
                 !delegation_take_write(qp, sequence, to, packet->payload, packet->length)))
        return false;
    reply_ack(qp);
    return true;
}

static ALWAYS_INLINE struct hca_response response_to(const struct hca_qp *qp,
                                                     const struct wire_packet *packet)
{
    return (struct hca_response){.first_psn = packet->psn,
                                 .psn_count = 1,
                                 .psn = packet->psn,
                                 .key = packet->rkey,
                                 .pd = qp->shared->pd};
}

static ALWAYS_INLINE bool take_read(struct hca_qp *qp, const struct wire_packet *packet,
                                    uint64_t sequence)
{
    struct hca_response response = response_to(qp, packet);

    if (unlikely(!find_target(qp, packet, HCA_REMOTE_READ, packet->dma_length) ||
                 !responder_has_room(qp) || !delegation_take_read(qp, sequence)))
        return false;
    response.address = packet->address;
    response.length = packet->dma_length;
    reply_with(qp, &response);
    return true;
}

static ALWAYS_INLINE bool take_atomic(struct hca_qp *qp, const struct wire_packet *packet,
                                      uint64_t sequence)
{
    struct hca_response response = response_to(qp, packet);
    uint8_t *word = find_target(qp, packet, HCA_REMOTE_ATOMIC, sizeof(uint64_t));

    if (unlikely(!word || (packet->address | (uintptr_t)word) % sizeof(uint64_t) ||
                 !responder_has_room(qp)))
        return false;
    response.is_atomic = true;
    response.address = responder_apply_atomic(packet, (uint64_t *)word);
    reply_with(qp, &response);
    sequence_store(qp->shared, sequence_after(sequence, 1, true));
    return true;
}

static ALWAYS_INLINE bool take_request(struct hca_qp *qp, const struct wire_packet *packet)
{
    const struct hca_responder *responder = &qp->responder;
    uint64_t sequence = sequence_load(qp->shared);

    if (unlikely(!sequence_expects(sequence, packet->psn) || !qp->shared->established ||
                 responder->message || responder->has_receive || responder->nak_given))
        return false;
    switch (packet->opcode) {
    case WIRE_RC | WIRE_SEND_ONLY:
    case WIRE_RC | WIRE_SEND_ONLY_IMMEDIATE:
        return take_send(qp, packet, sequence);
    case WIRE_RC | WIRE_WRITE_ONLY:
        return take_write(qp, packet, sequence);
    case WIRE_RC | WIRE_READ_REQUEST:
        return take_read(qp, packet, sequence);
    case WIRE_RC | WIRE_FETCH_ADD:
    case WIRE_RC | WIRE_COMPARE_SWAP:
        return take_atomic(qp, packet, sequence);
    default:
        return false;
    }
}

static ALWAYS_INLINE void note_progress(struct hca_qp *qp)
{
    struct hca_requester *requester = &qp->requester;

    requester->oldest_psn = requester->unacked_psn;
    qp_gauges(qp)->retries = qp_gauges(qp)->rnr_retries = 0;
    requester->recovering = requester->plain_packets = false;
    requester->copied = 0;
    completer_after_progress(qp);
}

/* For when each outstanding request is one packet that an ACK completes. */
static ALWAYS_INLINE bool take_ack(struct hca_qp *qp, const struct wire_packet *packet)
{
    struct hca_requester *requester = &qp->requester;
    uint32_t outstanding = psn_distance(requester->unacked_psn, requester->fresh_psn);
    uint32_t count = psn_distance(requester->unacked_psn, packet->psn) + 1;

    if (unlikely((packet->syndrome & WIRE_SYNDROME_KIND) != WIRE_SYNDROME_ACK ||
                 count > outstanding || outstanding != requester->current - requester->oldest ||
                 requester->current_psn != requester->next_psn || requester->reads_in_flight))
        return false;
    for (const struct hca_send *send; count && (send = qp_send_at(qp, requester->oldest));
         count--) {
        requester->unacked_psn = psn_add(requester->unacked_psn, 1);
        completer_succeed_oldest(qp, send);
    }
    note_progress(qp);
    return true;
}

/* For the whole answer to the oldest request. */
static ALWAYS_INLINE bool take_response(struct hca_qp *qp, const struct wire_packet *packet)
{
    struct hca_requester *requester = &qp->requester;
    bool is_atomic = packet->opcode == (WIRE_RC | WIRE_ATOMIC_ACK);
    uint64_t original = is_atomic ? packet->original : 0;
    uint32_t length = is_atomic ? sizeof(original) : packet->length;
    const struct hca_send *send = qp_send_at(qp, requester->oldest);

    if (unlikely(!send || packet->psn != requester->unacked_psn ||
                 packet->psn == requester->fresh_psn || !requester->reads_in_flight ||
                 length != send->length || !fills_one_packet(qp, length) || send->inline_data ||
                 (is_atomic
                      ? send->operation != HCA_FETCH_ADD && send->operation != HCA_COMPARE_SWAP
                      : send->operation != HCA_READ)))
        return false;

    uint8_t *to = predicted_local_bytes(qp, send->sges, send->sge_count, length, qp->shared->pd,
                                        HCA_LOCAL_WRITE);

    if (unlikely(!to))
        return false;
    copy_last_word_last(to, is_atomic ? (const uint8_t *)&original : packet->payload, length);
    requester->reads_in_flight--;
    requester->unacked_psn = psn_add(packet->psn, 1);
    completer_succeed_oldest(qp, send);
    note_progress(qp);
    return true;
}

ALWAYS_INLINE bool predicted_packet(struct hca_qp *qp, const struct wire_packet *packet)
{
    if (unlikely(packet->reference || packet->burst_mtu))
        return false;
    if (!(wire_traits[packet->opcode] & WIRE_IS_RESPONSE))
        return take_request(qp, packet);
    if (unlikely(!predicted_is_streaming(qp) ||
                 qp->requester.oldest_psn != qp->requester.unacked_psn))
        return false;
    if (packet->opcode == (WIRE_RC | WIRE_ACK))
        return take_ack(qp, packet);
    return (packet->opcode == (WIRE_RC | WIRE_ATOMIC_ACK) ||
            packet->opcode == (WIRE_RC | WIRE_READ_RESPONSE_ONLY)) &&
           take_response(qp, packet);
}
