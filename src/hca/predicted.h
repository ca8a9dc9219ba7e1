/*
 * Header prediction: the commonest work, an RC SEND of one packet between healthy QPs, in a
 * straight line. Each function does exactly what the general code would, or declines and leaves the
 * work to it. So no failure is decided here, and the simulator requires the same traces with and
 * without.
 */
#pragma once

#include "hca/qp.h"

/* A turn whose only work is `send`, which is request `index`. */
bool predicted_turn(struct hca_qp *qp, uint32_t index, const struct hca_send *send);

/* For an acceptable packet. If it declines after claiming a receive, that stays claimed. */
bool predicted_request(struct hca_qp *qp, const struct wire_packet *packet);

/* For an acceptable answer, when each outstanding request is one packet that an ACK completes. */
bool predicted_answer(struct hca_qp *qp, const struct wire_packet *packet);
