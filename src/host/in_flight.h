/* Packets that wait outside the rings: on the fault line, in the UDP batch and in the socket. */
#pragma once

#include "host/host.h"

/*
 * To be called before a QP moves to a state, and with HCA_RESET before it is destroyed. It sees to
 * it that no packet passes from one life of the QP to the next.
 */
void in_flight_settle(struct host_qp *qp, enum hca_qp_state to);
