/*
 * This folder does for a process what Linux's rdma_cm does in the kernel (cma.c and ucma.c in
 * drivers/infiniband/core; the comments name their functions, as of 6.12). It has ids (id.h), their
 * event channels (channel.h), IP addresses (address.h) and ports (ports.h). The protocol is in
 * mad/cm.h. This header joins that to the adapter: it is an agent on QP1, and a service of the
 * first shard, and finds the member of the fabric that each message is for.
 *
 * Invariants:
 *   - No two ids of a node hold a port on terms that clash, in whichever processes they are.
 *   - The top bits of a communication id are a block of QP numbers, so an id leads to its member.
 *   - A notice is allocated before the step that causes it, so no event is lost for lack of memory.
 *   - When a member dies, every exchange with it ends as if it had released its ids.
 *   - The child of a fork can only destroy the ids that it inherits, and sends nothing for them.
 *
 * The state is in static variables, and belongs to the process's one adapter. Callers hold its
 * first shard, and call cm_service_settle() before they leave.
 */
#pragma once

#include "adapter/adapter.h"
#include "adapter/cm/id.h"

/*
 * Attaches the service to a shard, unless it is attached there. Every process must, since the
 * network may give any of them a message for another. A different shard means that the process has
 * forked, so the parent's connections are forgotten.
 */
void cm_service_attach(struct shard *shard);
struct shard *cm_service_shard(void);

/* Sends a request along the id's path, and sets the id's connection. */
int cm_service_connect(struct cm_id *id, const struct cm_request *request);

/* Calls cm_ids_tell() soon, since the caller may be inside the engine. */
void cm_service_tell_ids(unsigned device, enum cm_notice_type type);

/* To be called after acting on ids or connections, before the lock is released. */
void cm_service_settle(void);

/* From the kernel's generator: a peer sees these, and must learn nothing from them. */
uint64_t cm_service_random(void);

/*
 * The member that a message to this node is for, or -ENOENT; and the same for a message to a port
 * of the subnet. Any shard may ask, a card's too.
 */
int cm_receiver_of(struct shard *shard, const struct wire_cm *message);
int cm_receiver_on_subnet(struct shard *shard, const struct wire_cm *message,
                          const struct subnet_link *link);
