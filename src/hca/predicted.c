#include "hca/predicted.h"

#include "base/last_word.h"
#include "hca/delegation.h"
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

static bool is_small(const struct hca_qp *qp, const struct hca_send *send)
{
    return send->length - 1 < qp_attributes(qp)->mtu &&
           !(send->flags & ~(HCA_SIGNALED | HCA_SOLICITED | HCA_WITH_IMMEDIATE));
}

/* Whether an RC QP in RTS is on a lossless route, and is neither retrying nor told to wait. */
static bool is_streaming(const struct hca_qp *qp)
{
    const struct hca_requester *requester = &qp->requester;

    return qp->type == HCA_RC && hca_qp_state(qp) == HCA_RTS && !qp->route->lossy &&
           requester->next_psn == requester->fresh_psn && requester->timer_kind < HCA_TIMER_RNR;
}

static ALWAYS_INLINE bool find_payload(struct hca_qp *qp, const struct hca_send *send,
                                       struct iovec *piece)
{
    *piece = (struct iovec){(void *)send->inline_data, send->length};
    if (!piece->iov_base && send->sge_count)
        piece->iov_base =
            plain_bytes(qp, &qp->send_key_slot, send->sges, send->length, qp->shared->pd, 0);
    return piece->iov_base;
}

/* Sends a request whose opcode and own headers are filled in. False if the link refuses it. */
static ALWAYS_INLINE bool send_only(struct hca_qp *qp, struct wire_packet *packet,
                                    const struct iovec *piece)
{
    const struct hca_qp_attributes *attributes = qp_attributes(qp);
    struct hca_requester *requester = &qp->requester;

    packet->ack_request = true;
    packet->pkey = attributes->pkey;
    packet->dest_qpn = attributes->peer_qpn;
    packet->psn = requester->next_psn;
    packet->length = piece->iov_len;
    packet->burst_mtu = 0;
    packet->reference = NULL;
    if (unlikely(qp_transmit(qp, &attributes->path, packet, piece, piece->iov_len != 0)))
        return false;
    requester->unasked = 0;
    requester->fresh = ++requester->current;
    requester->current_psn = requester->next_psn = requester->fresh_psn = psn_add(packet->psn, 1);
    if (requester->timer_kind == HCA_TIMER_OFF)
        qp_start_timer(qp, HCA_TIMER_ACK);
    return true;
}

static ALWAYS_INLINE bool send_message(struct hca_qp *qp, const struct hca_send *send)
{
    struct wire_packet packet;
    struct iovec piece;

    if (unlikely(!find_payload(qp, send, &piece)))
        return false;
    packet.opcode = send->flags & HCA_WITH_IMMEDIATE ? WIRE_SEND_ONLY_IMMEDIATE : WIRE_SEND_ONLY;
    packet.solicited = send->flags & HCA_SOLICITED;
    packet.immediate = send->immediate;
    qp_note_service(qp);
    if (unlikely(!send_only(qp, &packet, &piece)))
        qp_block(qp);
    return true;
}

static OUT_OF_LINE bool send_delegated(struct hca_qp *qp, const struct hca_send *send)
{
    struct hca_requester *requester = &qp->requester;
    bool is_read = send->operation == HCA_READ;
    struct wire_packet packet;
    struct iovec piece = {0};

    if (!qp->route->peer_keys || requester->plain_packets || requester->copied ||
        !delegation_is_granted(qp, send) ||
        (is_read ? requester->reads_in_flight >= qp_attributes(qp)->requester_depth
                 : !find_payload(qp, send, &piece)))
        return false;
    packet.opcode = is_read ? WIRE_READ_REQUEST : WIRE_WRITE_ONLY;
    packet.solicited = false;
    packet.address = send->remote.address;
    packet.rkey = send->remote.key;
    packet.dma_length = send->length;
    qp_note_service(qp);
    qp->hca->has_sent_one_sided = true;
    if (likely(send_only(qp, &packet, &piece))) {
        requester->reads_in_flight += is_read;
        delegation_note_sent(qp);
    } else if (requester->delegated) {
        qp_block(qp);
    }
    return requester->delegated;
}

bool predicted_turn(struct hca_qp *qp, uint32_t index, const struct hca_send *send)
{
    const struct hca_requester *requester = &qp->requester;

    if (unlikely(!is_streaming(qp) || qp->failing || qp_owes_reply(qp) ||
                 list_is_linked(&qp->runner.node) || index != requester->current ||
                 !is_small(qp, send) ||
                 psn_distance(requester->unacked_psn, requester->next_psn) >= MAX_PSNS_OUTSTANDING))
        return false;
    return send->operation == HCA_SEND ? send_message(qp, send) : send_delegated(qp, send);
}

/* The plain memory that a WRITE or a READ of one packet names, if all is well with it. */
static ALWAYS_INLINE uint8_t *find_target(struct hca_qp *qp, const struct wire_packet *packet,
                                          uint32_t right)
{
    struct hca_key_use use = {packet->rkey, qp->shared->pd,  qp->shared->qpn,
                              right,        packet->address, packet->dma_length};
    struct hca_diagnosis unwanted;

    if (unlikely(!is_delegable(qp, true, packet->dma_length) ||
                 !hca_permits(qp->shared, right, &unwanted)))
        return NULL;

    const struct hca_key *key =
        hca_key_check_hinted(qp->keys, &use, &qp->receive_key_slot, &unwanted);

    return likely(key && !key->memory) ? (uint8_t *)(uintptr_t)hca_key_position(key, use.address)
                                       : NULL;
}

static OUT_OF_LINE bool take_write(struct hca_qp *qp, const struct wire_packet *packet,
                                   uint64_t sequence)
{
    uint8_t *to = find_target(qp, packet, HCA_REMOTE_WRITE);

    if (unlikely(!to || packet->length != packet->dma_length ||
                 !delegation_take_write(qp, sequence, to, packet)))
        return false;
    reply_ack(qp);
    return true;
}

static OUT_OF_LINE bool take_read(struct hca_qp *qp, const struct wire_packet *packet,
                                  uint64_t sequence)
{
    if (unlikely(!find_target(qp, packet, HCA_REMOTE_READ) || !responder_has_room(qp) ||
                 !delegation_take_read(qp, sequence)))
        return false;
    reply_with(qp, &(struct hca_response){.first_psn = packet->psn,
                                          .psn_count = 1,
                                          .psn = packet->psn,
                                          .key = packet->rkey,
                                          .pd = qp->shared->pd,
                                          .length = packet->dma_length,
                                          .address = packet->address});
    return true;
}

bool predicted_request(struct hca_qp *qp, const struct wire_packet *packet)
{
    struct hca_responder *responder = &qp->responder;
    uint64_t sequence = sequence_load(qp->shared);
    bool has_immediate = packet->opcode == (WIRE_RC | WIRE_SEND_ONLY_IMMEDIATE);
    uint32_t length = packet->length;

    if (unlikely(!sequence_expects(sequence, packet->psn) || packet->reference ||
                 packet->burst_mtu || !qp->shared->established || responder->message ||
                 responder->has_receive || responder->nak_given))
        return false;
    if (packet->opcode == (WIRE_RC | WIRE_WRITE_ONLY))
        return take_write(qp, packet, sequence);
    if (packet->opcode == (WIRE_RC | WIRE_READ_REQUEST))
        return take_read(qp, packet, sequence);
    if (unlikely((packet->opcode != (WIRE_RC | WIRE_SEND_ONLY) && !has_immediate) ||
                 length - 1 >= qp_attributes(qp)->mtu))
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
