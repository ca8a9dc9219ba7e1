/* An rdma_cm event channel: the ids that were made on it, and their events for the program. */
#pragma once

#include "base/event_queue.h"
#include "wire/mad.h"

/* Numbered as the RDMA_CM_EVENT_ values of Linux and librdmacm. */
enum cm_notice_type {
    CM_ADDRESS_RESOLVED = 0,
    CM_ADDRESS_ERROR = 1,
    CM_ROUTE_RESOLVED = 2,
    CM_ROUTE_ERROR = 3,
    CM_CONNECT_REQUEST = 4,
    CM_CONNECT_RESPONSE = 5,
    CM_UNREACHABLE = 7,
    CM_REJECTED = 8,
    CM_CONNECTED = 9,
    CM_DISCONNECTED = 10,
    CM_DEVICE_REMOVAL = 11,
    CM_GROUP_JOINED = 12,
    CM_GROUP_ERROR = 13,
    CM_ADDRESS_CHANGE = 14,
    CM_TIMEWAIT_EXIT = 15,
    CM_FROM_PROGRAM = 18,
    CM_FROM_LIBRARY = 19,
};

/* An event for a program. */
struct cm_notice {
    struct list node, id_node;
    enum cm_notice_type type;
    int status;
    struct cm_id *id;       /* for a connection request, the listener */
    struct cm_id *newcomer; /* of a request */
    struct cm_group *group; /* of a join */
    uint64_t argument;      /* of a notice that the program or librdmacm wrote */
    struct wire_cm message; /* what caused it; its kind is 0 if no message did */
};

struct cm_channel {
    struct event_queue queue; /* of notices, which come from malloc() */
    struct list ids, node;
};

/* `flags` are open's. Returns 0 or a negative errno. */
int cm_channel_init(struct cm_channel *channel, int flags);

/* Frees the notices. The descriptor is the program's to close. */
void cm_channel_destroy(struct cm_channel *channel);

static inline struct cm_notice *cm_notice_at(struct list *node)
{
    return container_of(node, struct cm_notice, node);
}

/* In a child: empties every channel, and leaves the parent's sockets alone from now on. */
void cm_channels_after_fork(void);

/*
 * Carries out the commands that a program writes to a channel. src/verbs defines it, and
 * src/preload calls it. The linker joins the two, so it works before any constructor has run.
 */
extern const struct cm_abi {
    struct shard *(*open_shard)(void); /* enters the first shard; NULL with errno on failure */
    int (*execute)(struct cm_channel *channel, const void *bytes, size_t size);
} cm_abi;
