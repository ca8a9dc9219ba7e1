/*
 * Header prediction: a fast path for the commonest work, an RC request of one packet between
 * healthy QPs. Each function either does exactly what the general code would, or returns false and
 * leaves the work to that code. So no failure is decided here. The simulator checks that its traces
 * are the same with and without prediction.
 */
#pragma once

#include "hca/qp.h"

/* A turn whose only work is `send`, which is request `index`. */
bool predicted_turn(struct hca_qp *qp, uint32_t index, const struct hca_send *send);

/* For an acceptable packet. If it declines after claiming a receive, that stays claimed. */
bool predicted_request(struct hca_qp *qp, const struct wire_packet *packet);

/* For an acceptable answer, when each outstanding request is one packet that an ACK completes. */
bool predicted_answer(struct hca_qp *qp, const struct wire_packet *packet);
