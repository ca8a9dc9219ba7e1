/* Completion channels. */
#pragma once

#include "verbs/cq.h"

struct channel {
    struct ibv_comp_channel ibv;
    struct shard *shard;
    struct event_queue queue; /* of CQs, each of which counts its own events */
};

static inline struct channel *channel_of(struct ibv_comp_channel *channel)
{
    return container_of(channel, struct channel, ibv);
}

/*
 * Call these without the adapter's lock. Removing a CQ drops its queued events, and waits until the
 * program has acknowledged those that it took.
 */
void channel_add_cq(struct cq *cq);
void channel_remove_cq(struct cq *cq);

/* With the lock: disarms a CQ, and queues its event. */
void channel_notify(struct cq *cq);
