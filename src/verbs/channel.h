/* Completion channels. */
#pragma once

#include "verbs/cq.h"

struct channel {
    struct ibv_comp_channel ibv; /* its fd is an eventfd, readable while a CQ is waiting */
    int own_fd;                  /* the same eventfd, at a number that the program cannot close */
    struct shard *shard;
    struct list waiting; /* CQs with events that the program has not taken */
};

static inline struct channel *channel_of(struct ibv_comp_channel *channel)
{
    return container_of(channel, struct channel, ibv);
}

/* Without the host's lock. Removing drops the CQ's waiting events, and awaits acks of the rest. */
void channel_add_cq(struct cq *cq);
void channel_remove_cq(struct cq *cq);

/* With the lock: disarms a CQ, and queues its event. */
void channel_notify(struct cq *cq);
