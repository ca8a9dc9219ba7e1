/* Inside the connection manager: a connection's life, its indexes and its timer. */
#pragma once

#include "mad/cm.h"

/* The figures of Linux's cma.c. Timeouts are exponents: see wire_timeout(). */
enum {
    CM_RESPONSE_TIMEOUT = 20, /* 4.3 s */
    CM_SERVICE_TIMEOUT = 24,  /* 69 s, which an MRA asks for */
    CM_MAX_RETRIES = 15,
};

/* Has an id, and no state yet. Returns NULL if memory or ids have run out. */
struct cm_connection *cm_connection_new(struct cm *cm, const struct cm_route *route);
void cm_connection_free(struct cm_connection *connection);

struct cm_connection *cm_find(struct cm *cm, uint32_t id);

/* Finds the passive end by the sender's id: for a repeated request, or a REJ that lacks our id. */
struct cm_connection *cm_find_request(struct cm *cm, const struct cm_route *route,
                                      const struct wire_cm *message);

/* The established connection to a QP of a peer. */
struct cm_connection *cm_find_peer_qp(struct cm *cm, uint64_t guid, uint32_t qpn);

void cm_visit_peer(struct cm *cm, uint64_t peer, void (*visit)(struct cm_connection *connection));

/* Adds a connection to an index. The fields that the index uses must be set. */
void cm_index(struct cm_connection *connection, enum cm_index index);

/* A message of the connection's first exchange, with its ids. */
struct wire_cm cm_message(const struct cm_connection *connection, enum wire_cm_kind kind);

/* Enters a state. One that awaits an answer repeats the last message until that comes. */
void cm_enter(struct cm_connection *connection, enum cm_state state);
void cm_send_and_enter(struct cm_connection *connection, const struct wire_cm *message,
                       enum cm_state state);
void cm_send_again(struct cm_connection *connection);

void cm_report(struct cm_connection *connection, enum cm_event event,
               const struct wire_cm *message);

/* Hands a connection whose user has gone to the manager, which frees it in time. */
void cm_adopt(struct cm_connection *connection);
