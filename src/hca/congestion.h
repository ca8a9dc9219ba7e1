/*
 * A shared congestion window, for all the QPs that send to the same receiver. If each had only its
 * own window, a few hundred QPs would overrun the receiver's buffer even at the smallest size, and
 * some would run out of retries. QPs queue for room in turn. Only packets that are sent for the
 * first time need room, so the window never delays a retry.
 */
#pragma once

#include "hca/qp.h"

/* These four need a route with a shared congestion window. The first two bracket a QP's turn. */
void congestion_begin_turn(struct hca_qp *qp);
void congestion_end_turn(struct hca_qp *qp);

/* Whether the QP may send new packets now. If not, it is scheduled once it may. */
bool congestion_admits(struct hca_qp *qp);
void congestion_sent(struct hca_qp *qp, uint32_t packets);

/* The rest do nothing on a route without one. */
void congestion_acknowledged(struct hca_qp *qp, uint32_t packets);
void congestion_lost(struct hca_qp *qp);

/* Gives up the QP's room and its place in the queue, so that a stuck QP holds up no other. */
void congestion_leave(struct hca_qp *qp);
