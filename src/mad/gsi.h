/*
 * Management datagrams (MADs), and the agents that answer them. Linux's find_mad_agent() also picks
 * an agent by class, and further by version and method.
 *
 * QP1, the general services interface, is a real UD QP of the engine, one for each port. So its
 * packets pass the same checks, links, faults and capture as any other's. This file is its face: it
 * keeps one receive posted, and hands each datagram to the *agent* for its management class. The
 * connection manager (cm.h) is the protocol behind one such agent. On InfiniBand QP0 is another
 * such QP, for subnet management. The agents that need no process are in agents.h.
 *
 * Every process of a fabric has a QP1 at the same addresses, so a path names the member that it
 * leads to. A datagram that finds no room waits in that member's *tray*, and holds up no other.
 *
 * Like the engine, this folder reads no clock and takes no lock. Agents are called after the engine
 * has returned, so they may send.
 */
#pragma once

#include "hca/qp.h"
#include "port/port.h"
#include "wire/mad.h"

/* A member may add a few bytes to a datagram that it passes on. */
#define GSI_MAX_DATAGRAM (WIRE_MAD_SIZE + 4)

struct mad_agent {
    struct list node;
    uint8_t management_class;
    void (*receive)(struct mad_agent *agent, const uint8_t *bytes, size_t size,
                    const struct wire_path *path);
};

/* The agents that a program has registered. They see each datagram first, and say if it is theirs.
 */
struct gsi_users {
    bool (*take)(struct gsi_users *users, const uint8_t mad[WIRE_MAD_SIZE],
                 const struct wire_path *path, uint32_t source_qpn);
};

struct gsi {
    struct hca *hca;
    struct port *const *ports;
    struct list agents, trays;
    struct gsi_users *users; /* or NULL */
    unsigned waiting;        /* in all trays */

    struct hca_face face;
    struct hca_qp *qps[2][HCA_MAX_PORTS]; /* by their numbers */
    struct hca_qp_shared states[2][HCA_MAX_PORTS];
    struct port_counters
        counters; /* never read: a port counts its programs' traffic without QP1's */

    const struct hca_send *offer; /* the send that is posted, or NULL */
    struct hca_receive receive;
    struct hca_sge sge;
    struct hca_key key;
    struct hca_key_table keys;
    uint32_t received; /* bytes in `buffer` */
    uint8_t buffer[WIRE_GRH_SIZE + GSI_MAX_DATAGRAM];
};

/* The first readies a zeroed struct gsi. The second sets up `qp`, and returns 0 or -ENOMEM. */
void gsi_init(struct gsi *gsi, struct hca *hca, struct port *const *ports);
int gsi_open_port(struct gsi *gsi, unsigned port, uint32_t qpn, struct hca_qp *qp);

void gsi_add_agent(struct gsi *gsi, struct mad_agent *agent);

/*
 * Takes a packet for QP0 or QP1 of `path->port`. On InfiniBand an agent finds the port's P_Key that
 * it matched in its path.
 */
void gsi_receive(struct gsi *gsi, const struct wire_packet *packet, const struct wire_path *path);

/* Returns false if the datagram has had to wait. The owner must then call gsi_advance() soon. */
bool gsi_send(struct gsi *gsi, const struct wire_path *path, const uint8_t *bytes, size_t size);

/* The same to any QP. What is for a QP0 leaves from ours. */
bool gsi_send_to(struct gsi *gsi, const struct wire_path *path, uint32_t qpn, const uint8_t *bytes,
                 size_t size);

/* Sends what waits. Returns when to call again, or TIME_NEVER. */
uint64_t gsi_advance(struct gsi *gsi, uint64_t now);

/* Drops what waits for a member, which is numbered as in a path. */
void gsi_forget(struct gsi *gsi, unsigned member);
