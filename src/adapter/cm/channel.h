/*
 * A queue of the connection manager's events, with a descriptor that is readable while it has any.
 *
 * The descriptor is a datagram socket connected to itself. Nobody else can write to it, poll and
 * O_NONBLOCK need no help, and its name tells it from whatever later gets its number.
 */
#pragma once

#include "base/list.h"
#include "wire/mad.h"

/* Numbered as in Linux. */
enum cm_notice_type {
    CM_ADDRESS_RESOLVED = 0,
    CM_ADDRESS_ERROR = 1,
    CM_ROUTE_RESOLVED = 2,
    CM_CONNECT_REQUEST = 4,
    CM_CONNECT_RESPONSE = 5,
    CM_UNREACHABLE = 7,
    CM_REJECTED = 8,
    CM_CONNECTED = 9,
    CM_DISCONNECTED = 10,
    CM_GROUP_JOINED = 12,
    CM_TIMEWAIT_EXIT = 15,
    CM_FROM_PROGRAM = 18,
    CM_FROM_LIBRARY = 19,
};

/* An event for a program. */
struct cm_notice {
    struct list node, id_node;
    enum cm_notice_type type;
    int status;
    struct cm_id *id;       /* of a request, the listener */
    struct cm_id *newcomer; /* of a request */
    struct cm_group *group; /* of a join */
    uint64_t argument;      /* of one that the program or librdmacm wrote */
    struct wire_cm message; /* what caused it; its kind is 0 if no message did */
};

struct cm_channel {
    int fd;
    uint64_t name;
    bool is_inherited; /* the socket is still the parent's */
    struct list notices, ids, node;
};

/* `flags` are open's. Returns 0 or a negative errno. */
int cm_channel_init(struct cm_channel *channel, int flags);

/* Frees the notices. The descriptor is the program's to close. */
void cm_channel_destroy(struct cm_channel *channel);

/* The name of the channel that a descriptor would be, or 0. Safe in a signal handler. */
uint64_t cm_channel_name_of(int fd);

/* Takes over a notice from malloc(). */
void cm_channel_post(struct cm_channel *channel, struct cm_notice *notice);
void cm_channel_remove(struct cm_channel *channel, struct cm_notice *notice);

static inline struct cm_notice *cm_notice_at(struct list *node)
{
    return container_of(node, struct cm_notice, node);
}

/* Waits as a read would until a notice may be there. Call it unlocked. Returns 0 or -errno. */
int cm_channel_wait(int fd);

/* In a child: empties every channel, and leaves the parent's sockets alone from now on. */
void cm_channels_after_fork(void);

/* Puts a socket of this process's own behind an inherited descriptor. Returns 0 or -errno. */
int cm_channel_renew(struct cm_channel *channel);

/*
 * Carries out the commands that a program writes to a channel. src/verbs defines it, and
 * src/preload calls it. The linker joins the two, so it works before any constructor has run.
 */
extern const struct cm_abi {
    struct shard *(*open_shard)(void); /* takes the adapter's lock; NULL with errno on failure */
    int (*execute)(struct cm_channel *channel, const void *bytes, size_t size);
} cm_abi;
