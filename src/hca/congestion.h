/*
 * One congestion window for all the QPs that send to the same receiver. With windows of their own
 * alone, a few hundred would overrun its buffer even at their smallest, and some would run out of
 * retries. QPs queue for room in turn. Only packets that are sent for the first time need room, so
 * a QP whose timer runs is never kept from a retry.
 */
#pragma once

#include "hca/qp.h"

/* These four need a way that has a share. The first two go around a QP's turn to send. */
void congestion_begin_turn(struct hca_qp *qp);
void congestion_end_turn(struct hca_qp *qp);

/* Whether the QP may send new packets now. If not, it is scheduled once it may. */
bool congestion_admits(struct hca_qp *qp);
void congestion_sent(struct hca_qp *qp, uint32_t packets);

/* The rest do nothing on a way without one. */
void congestion_acknowledged(struct hca_qp *qp, uint32_t packets);
void congestion_lost(struct hca_qp *qp);

/* Gives up the QP's room and its place in the queue, so that a stuck QP holds up no other. */
void congestion_leave(struct hca_qp *qp);
