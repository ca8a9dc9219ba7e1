/* An InfiniBand port: its packets (infiniband.c), and its management (infiniband_port.c). */
#pragma once

#include "card/mlx4/qp.h"

link_send infiniband_transmit;

/* Takes a packet from the link. */
void infiniband_receive(struct chassis *chassis, const struct wire_packet *packet,
                        const struct wire_path *path);

/* Tells the driver of a change that a manager has made. */
void infiniband_report(struct chassis *chassis, enum port_event event);

/* For struct layer. */
command_handler infiniband_query_port, infiniband_set_port, infiniband_answer_mad;
