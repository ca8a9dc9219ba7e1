/*
 * On a real host the kernel's connection manager outlives every program. On a fabric each process
 * has a manager of its own, so the bridge does for its guest what is left over:
 *
 *   - It finds the process that a message is for.
 *   - It answers a message that is for no process, as a manager without listeners does.
 *   - It remembers the guest's connections, and sends a DREQ for each when its process ends.
 */
#pragma once

#include "adapter/shard.h"
#include "mad/cm.h"

/* Gives the guest a packet. Here and below, a path is as the guest sees it. */
typedef void bridge_cm_deliver(struct shard *shard, const struct wire_packet *packet,
                               const struct wire_path *path);

struct bridge_cm {
    struct shard *shard;
    bridge_cm_deliver *deliver;
    struct shard_service service;
    struct list connections; /* oldest first */
    unsigned connection_count;
    struct cm manager; /* it refuses everything, so it never has a connection */
};

void bridge_cm_init(struct bridge_cm *cm, struct shard *shard, bridge_cm_deliver *deliver);
void bridge_cm_destroy(struct bridge_cm *cm);

/*
 * Takes a packet of the guest's for QP1. Returns the member that should get it, -EBADMSG, or
 * -ENOENT if there is none. In that case the guest has had whatever answer is due.
 */
int bridge_cm_from_guest(struct bridge_cm *cm, const struct wire_packet *packet,
                         const struct wire_path *path);

/* Sees a member's packet for the guest's QP1. */
void bridge_cm_to_guest(struct bridge_cm *cm, const struct wire_packet *packet);
