/* The connection manager as a service of the host: it carries messages between QP1s. */
#pragma once

#include "adapter/adapter.h"
#include "adapter/cm/id.h"

/*
 * Joins a host, if it has not yet. Every process must, since the network may give any of them a
 * message for another. A new host means a fork, and what was the parent's is let go.
 */
void cm_service_attach(struct shard *shard);
struct shard *cm_service_shard(void);

/* Sends a request along the id's path, and sets the id's connection. */
int cm_service_connect(struct cm_id *id, const struct cm_request *request);

/* To be called after acting on ids or connections, before the lock is released. */
void cm_service_settle(void);

/* From the kernel's generator: a peer sees these, and must learn nothing from them. */
uint64_t cm_service_random(void);

/* The member that a message to this host is for, or -ENOENT. Any shard may ask, a card's too. */
int cm_receiver_of(struct shard *shard, const struct wire_cm *message);
