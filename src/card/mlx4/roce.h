/* The engine's packets as frames on the port. */
#pragma once

#include "card/mlx4/card.h"

/*
 * Takes in a frame if it is RoCE for this port; otherwise returns false. `sender` is the QP of ours
 * that sent it, or 0.
 */
bool roce_receive(struct card *card, const struct wire_frame *frame, const uint8_t *bytes,
                  size_t size, uint32_t sender);

link_send roce_transmit;
