/* What the engine's files call in each other. Faces do not include this. */
#pragma once

#include "base/log.h"
#include "hca/accept.h"
#include "hca/usual.h"

#include <assert.h>

/* How much one QP may send before the next gets its turn. */
#define TURN_BYTES (256U << 10)
/* The limit for a direct copy or a payload sent by reference, while no other QP has traffic. */
#define LONE_TURN_BYTES (1U << 20)
/* Each packet also counts as this many bytes, so that small packets end a turn too. */
#define TURN_PACKET_COST 1024

/* Keeps all that is outstanding, a whole READ included, within half the sequence space. */
#define MAX_PSNS_OUTSTANDING (1U << 21)

enum turn { TURN_DONE, TURN_MORE, TURN_BLOCKED };
enum step { STEP_TAKEN, STEP_WAIT, STEP_BLOCKED, STEP_DECLINED };

/* hca.c */
void qp_schedule(struct hca_qp *qp);
void qp_block(struct hca_qp *qp); /* the QP must be on no list */
void qp_start_timer(struct hca_qp *qp, enum hca_timer_kind kind);
int qp_transmit(struct hca_qp *qp, const struct wire_path *path, const struct wire_packet *packet,
                const struct iovec *pieces, unsigned piece_count);

/* qp.c */
void qp_enter_error(struct hca_qp *qp);

/* requester.c sends requests; completer.c takes in their answers, and retries. */
enum turn requester_run(struct hca_qp *qp);
bool requester_may_copy(const struct hca_qp *qp, const struct hca_send *send);
enum step requester_copy_or_send(struct hca_qp *qp, const struct hca_send *send, uint32_t *budget);
void requester_start(struct hca_qp *qp, uint32_t psn);
void completer_receive(struct hca_qp *qp, const struct wire_packet *packet);
void completer_acknowledge(struct hca_qp *qp, uint32_t next_psn);
void completer_acknowledge_part(struct hca_qp *qp, const struct hca_send *send, uint32_t psn_count);
void completer_go_back(struct hca_qp *qp);
void completer_after_progress(struct hca_qp *qp);
void completer_succeed_oldest(struct hca_qp *qp, const struct hca_send *send);
void completer_finish_oldest(struct hca_qp *qp, const struct hca_send *send);
void completer_fail(struct hca_qp *qp, enum hca_status status);
void completer_flush(struct hca_qp *qp);
void completer_check_drained(struct hca_qp *qp);
void completer_expire(struct hca_qp *qp, uint64_t now);

/* responder.c executes requests; replies.c sends their answers. */
void responder_receive(struct hca_qp *qp, const struct wire_packet *packet,
                       struct hca_route *route);
void responder_receive_datagram(struct hca_qp *qp, const struct wire_packet *packet,
                                const struct wire_path *path);
void responder_flush(struct hca_qp *qp);
void reply_ack(struct hca_qp *qp);
void reply_nak(struct hca_qp *qp, uint8_t syndrome);
void reply_with(struct hca_qp *qp, const struct hca_response *response);
void reply_again(struct hca_qp *qp, const struct wire_packet *duplicate);
enum turn replies_run(struct hca_qp *qp);
void replies_finish(struct hca_qp *qp);

/* diagnosis.c tells of mistakes that bring no completion and no event. */
void explain_endless_rnr(const struct hca_qp *qp, uint8_t timer_code);
void explain_dropped_message(struct hca_qp *qp);

/* direct.c */
enum direct { DIRECT_DONE, DIRECT_MORE, DIRECT_REFUSED };
struct span;
struct hca_qp_shared *direct_peer(struct hca_qp *qp); /* NULL unless we can copy to it */
bool direct_is_connected(const struct hca_qp *qp, const struct hca_qp_shared *peer,
                         uint64_t sequence);
bool direct_read_again(struct hca_qp *qp, const struct hca_send *send); /* of one packet */
enum direct direct_copy(struct hca_qp *qp, const struct hca_send *send, uint32_t *budget);
bool direct_fetch(struct hca_qp *qp, struct hca_route *route, const struct wire_packet *packet,
                  const struct span *to, bool ends_message);

static inline const struct hca_qp_attributes *qp_attributes(const struct hca_qp *qp)
{
    return &qp->shared->attributes;
}

static inline struct hca_diagnosis *qp_diagnosis(const struct hca_qp *qp)
{
    return &qp->shared->diagnosis;
}

static inline struct hca_qp_gauges *qp_gauges(const struct hca_qp *qp)
{
    return &qp->shared->gauges;
}

static inline uint8_t qp_transport(const struct hca_qp *qp)
{
    return hca_transport(qp->type);
}

static ALWAYS_INLINE const struct hca_send *qp_send_at(struct hca_qp *qp, uint32_t index)
{
    return likely(qp->face->send_at == hca_usual_send_at) ? hca_usual_send_at(qp, index)
                                                          : qp->face->send_at(qp, index);
}

/* For a predicted SEND, which is declined if its face must see it first. */
static ALWAYS_INLINE const struct hca_receive *qp_claim_receive(struct hca_qp *qp)
{
    if (likely(qp->face->claim_receive == hca_usual_claim_receive))
        return hca_usual_claim_receive(qp, 0);
    return qp->face->match_receive ? NULL : qp->face->claim_receive(qp, 0);
}

static ALWAYS_INLINE void qp_complete(struct hca_qp *qp, struct hca_completion completion)
{
    if (likely(qp->face->complete == hca_usual_complete)) {
        hca_usual_complete(qp, &completion);
    } else {
        struct hca_completion copy = completion;

        qp->face->complete(qp, &copy);
    }
}

/* qp_transmit() for a connected QP's single packet, whose payload is in one piece. */
static ALWAYS_INLINE int qp_transmit_single(struct hca_qp *qp, const struct wire_packet *packet,
                                            const void *payload)
{
    if (likely(hca_usual_transmit && qp->hca->link->is_usual && !log_enabled(LOG_PACKETS) &&
               hca_usual_transmit(qp, packet, payload))) {
        qp->counters->port_xmit_packets++;
        qp->counters->port_xmit_bytes += packet->length;
        return 0;
    }

    struct wire_packet copy = *packet;

    return qp_transmit(qp, &qp_attributes(qp)->path, &copy,
                       &(struct iovec){(void *)payload, copy.length}, copy.length != 0);
}

/* Whether a request is answered by a response rather than by an ACK. So is a FLUSH. */
static inline bool send_is_read_or_atomic(const struct hca_send *send)
{
    return send->operation >= HCA_READ && send->operation <= HCA_FLUSH;
}

static inline bool send_is_one_sided_copy(const struct hca_send *send)
{
    return send->operation == HCA_READ ||
           (send->operation == HCA_WRITE && !(send->flags & HCA_WITH_IMMEDIATE));
}

static inline bool send_is_one_sided(const struct hca_send *send)
{
    return send_is_one_sided_copy(send) || send_is_read_or_atomic(send);
}

/* Whether so many bytes are the payload of one packet that is not empty. */
static ALWAYS_INLINE bool fills_one_packet(const struct hca_qp *qp, uint32_t length)
{
    return length - 1 < qp_attributes(qp)->mtu;
}

/* How many PSNs a request that goes on the wire takes. */
static inline uint32_t send_psn_count(const struct hca_qp *qp, const struct hca_send *send)
{
    return wire_packet_count(send->length, qp_attributes(qp)->mtu);
}

/* How many PSNs a packet stands for. */
static inline uint32_t packet_psn_count(const struct wire_packet *packet)
{
    return packet->burst_mtu ? wire_packet_count(packet->length, packet->burst_mtu) : 1;
}

/*
 * Whether a payload has the size that the path MTU dictates: full, unless it is the last. See
 * rxe_resp_check_length().
 */
static inline bool packet_fits_mtu(const struct wire_packet *packet, uint32_t mtu)
{
    if (packet->burst_mtu ? packet->burst_mtu != mtu : packet->length > mtu)
        return false;
    return (wire_traits[packet->opcode] & WIRE_IS_LAST) ||
           (packet->length && (packet->length & (mtu - 1)) == 0);
}

static inline bool qp_owes_reply(const struct hca_qp *qp)
{
    return qp->responder.ack_owed || qp->responder.nak_owed || qp->responder.unanswered;
}

/* As on ConnectX, a depth of 0 acts as 1. */
static inline bool requester_is_at_depth(const struct hca_qp *qp)
{
    return qp->requester.reads_in_flight >= MAX(qp_attributes(qp)->requester_depth, 1);
}

/* Executes a fetch-and-add or a compare-and-swap, and returns what the word held. */
static ALWAYS_INLINE uint64_t responder_apply_atomic(const struct wire_packet *packet,
                                                     uint64_t *word)
{
    uint64_t original = packet->compare;

    if ((packet->opcode & WIRE_OPERATION_MASK) == WIRE_FETCH_ADD)
        return __atomic_fetch_add(word, packet->swap_add, __ATOMIC_SEQ_CST);
    __atomic_compare_exchange_n(word, &original, packet->swap_add, false, __ATOMIC_SEQ_CST,
                                __ATOMIC_SEQ_CST);
    return original;
}

static inline bool responder_has_room(const struct hca_qp *qp)
{
    return qp->responder.never_answered_count < qp_attributes(qp)->responder_depth;
}

static inline void responder_mark_answered(struct hca_responder *responder, unsigned slot)
{
    responder->never_answered_count -= responder->never_answered >> slot & 1;
    responder->unanswered &= ~(1U << slot);
    responder->never_answered &= ~(1U << slot);
}

static inline void responder_hold_receive(struct hca_responder *responder,
                                          const struct hca_receive *receive, uint32_t srq_number)
{
    responder->has_receive = true;
    responder->receive_index = receive->index;
    responder->srq_number = srq_number;
}

static inline void qp_note_service(const struct hca_qp *qp)
{
    struct hca *hca = qp->hca;

    if (likely(hca->last_served == qp)) {
        hca->lone_turns++;
    } else {
        hca->last_served = qp;
        hca->lone_turns = 0;
    }
}

static inline uint32_t bulk_step(const struct hca_qp *qp)
{
    return qp->hca->lone_turns >= 8 ? LONE_TURN_BYTES : TURN_BYTES;
}

static inline void turn_spend(uint32_t *budget, uint32_t bytes)
{
    *budget -= MIN(*budget, bytes + TURN_PACKET_COST);
}
