/* Completion channels. */
#pragma once

#include "verbs/cq.h"

struct channel {
    struct ibv_comp_channel ibv;
    struct shard *shard;      /* the first, which tells of a fork */
    struct lock lock;         /* its CQs may be on any shards */
    struct event_queue queue; /* of CQs, each of which counts its own events */
};

static inline struct channel *channel_of(struct ibv_comp_channel *channel)
{
    return container_of(channel, struct channel, ibv);
}

/*
 * Call these without a shard's lock. Removing a CQ drops its queued events, and waits until the
 * program has acknowledged those that it took.
 */
void channel_add_cq(struct cq *cq);
void channel_remove_cq(struct cq *cq);

/* With the CQ's lock: disarms a CQ, and queues its event. The first lets moderation hold that. */
void channel_notify(struct cq *cq);
void channel_post_event(struct cq *cq);
