/* QPs that send and receive whole frames. */
#pragma once

#include "card/mlx4/qp.h"

/* Sends the frame that a WQE of an MLX QP holds. On failure chassis_diagnose() says why. */
enum hca_status ethernet_send(struct qp *qp, struct wqe *wqe);

/* Gives a frame to the QPs that the filters and the steering table name. */
void ethernet_receive(struct card *card, const struct wire_frame *frame, const uint8_t *bytes,
                      size_t size);
