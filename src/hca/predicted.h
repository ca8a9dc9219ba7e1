/*
 * Header prediction: a fast path for the commonest work, an RC request of one packet between
 * healthy QPs. Each function either does exactly what the general code would, or declines and
 * leaves the work to that code. So no failure is decided here. The simulator checks that its traces
 * are the same with and without prediction.
 */
#pragma once

#include "hca/engine.h"

/* predicted_sending.c */

/* A turn whose only new work is `send`, which is request `index`. */
bool predicted_turn(struct hca_qp *qp, uint32_t index, const struct hca_send *send);

/* One step of a turn, with the current request. It may return STEP_DECLINED. */
enum step predicted_step(struct hca_qp *qp, const struct hca_send *send, uint32_t *budget);

/* predicted_arrival.c */

/* For an acceptable packet. If it declines after claiming a receive, that stays claimed. */
bool predicted_packet(struct hca_qp *qp, const struct wire_packet *packet);

/* The bytes of a use that is not empty, if they are permitted and in plain memory. */
static ALWAYS_INLINE uint8_t *predicted_bytes(struct hca_qp *qp, const struct hca_key_use *use,
                                              uint32_t *slot_hint)
{
    struct hca_diagnosis unwanted;
    const struct hca_key *key = hca_key_check_hinted(qp->keys, use, slot_hint, &unwanted);

    return likely(key && !key->memory) ? (uint8_t *)(uintptr_t)hca_key_position(key, use->address)
                                       : NULL;
}

/* The same for the first `length` bytes of a list, if they are all in its first SGE. */
static ALWAYS_INLINE uint8_t *predicted_local_bytes(struct hca_qp *qp, const struct hca_sge *sges,
                                                    uint32_t count, uint32_t length, uint32_t pd,
                                                    uint32_t right)
{
    if (unlikely(!count || length > sges->length))
        return NULL;
    return predicted_bytes(qp,
                           &(struct hca_key_use){sges->key, pd, 0, right, sges->address, length},
                           right ? &qp->receive_key_slot : &qp->send_key_slot);
}

/* Whether an RC QP in RTS is on a lossless route, and is neither retrying nor told to wait. */
static ALWAYS_INLINE bool predicted_is_streaming(const struct hca_qp *qp)
{
    const struct hca_requester *requester = &qp->requester;

    return qp->type == HCA_RC && hca_qp_state(qp) == HCA_RTS && !qp->route->lossy &&
           requester->next_psn == requester->fresh_psn && requester->timer_kind < HCA_TIMER_RNR;
}
