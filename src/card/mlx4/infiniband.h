/* An InfiniBand port: its packets (infiniband.c), and its management (infiniband_port.c). */
#pragma once

#include "card/mlx4/qp.h"

/* Takes a packet from the link. */
void infiniband_receive(struct card *card, const struct wire_packet *packet,
                        const struct wire_path *path);

/* Tells the driver of a change that a manager has made. */
void infiniband_report(struct card *card, enum port_event event);

/* For struct layer. */
command_handler infiniband_query_port, infiniband_set_port, infiniband_answer_mad;
void infiniband_follow_carrier(struct card *card);
