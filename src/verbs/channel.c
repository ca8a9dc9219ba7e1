#include "verbs/channel.h"

#include <assert.h>
#include <stdlib.h>

EXPORT struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct shard *shard = injected(create_comp_channel, context, 0) ? NULL : verb_shard();
    struct channel *channel = shard ? calloc(1, sizeof(*channel)) : NULL;

    if (!channel)
        return NULL;

    int error = event_queue_open(&channel->queue, EVENT_QUEUE_COUNTER, 0);

    if (error) {
        free(channel);
        return fail_null(-error);
    }
    channel->ibv = (struct ibv_comp_channel){context, channel->queue.fd, 0};
    channel->shard = shard;
    log_call("ibv_create_comp_channel: descriptor %d", channel->ibv.fd);
    return strict_made("completion channel", &channel->ibv);
}

EXPORT int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    if (__atomic_load_n(&channel->refcnt, __ATOMIC_ACQUIRE))
        return verb_result(refuse(EBUSY, "a CQ still uses the completion channel"));
    strict_gone(channel);
    log_call("ibv_destroy_comp_channel: descriptor %d", channel->fd);
    if (channel_of(channel)->shard->is_inherited)
        event_queue_disown(&channel_of(channel)->queue);
    event_queue_close(&channel_of(channel)->queue);
    free(channel_of(channel));
    return 0;
}

void channel_add_cq(struct cq *cq)
{
    __atomic_fetch_add(&cq->ibv.channel->refcnt, 1, __ATOMIC_RELAXED);
}

static void await_acks(struct cq *cq)
{
    pthread_mutex_lock(&cq->ibv.mutex);
    if ((int32_t)(cq->events_taken - cq->ibv.comp_events_completed) > 0)
        log_call("ibv_destroy_cq waits for ibv_ack_cq_events on %u events",
                 cq->events_taken - cq->ibv.comp_events_completed);
    for (bool has_said = false; (int32_t)(cq->events_taken - cq->ibv.comp_events_completed) > 0;)
        wait_for_ack(&cq->ibv.cond, &cq->ibv.mutex, "ibv_ack_cq_events", &has_said);
    pthread_mutex_unlock(&cq->ibv.mutex);
}

void channel_remove_cq(struct cq *cq)
{
    struct channel *channel = channel_of(cq->ibv.channel);

    if (!cq->shard->is_inherited) {
        lock_acquire(&channel->lock);
        event_queue_remove(&channel->queue, &cq->channel_node);
        lock_release(&channel->lock);
        await_acks(cq);
    }
    __atomic_fetch_sub(&channel->ibv.refcnt, 1, __ATOMIC_RELEASE);
}

OUT_OF_LINE void channel_notify(struct cq *cq)
{
    if (likely(!cq->moderation.count) || !moderation_holds_event(cq))
        channel_post_event(cq);
}

void channel_post_event(struct cq *cq)
{
    struct channel *channel = channel_of(cq->ibv.channel);

    cq->arming = HCA_UNARMED;
    cq->gauges->is_armed = false;
    shard_expect_waking(cq->shard);
    lock_acquire(&channel->lock);
    if (cq->events_waiting++ == 0)
        event_queue_post(&channel->queue, &cq->channel_node);
    else
        event_queue_repeat(&channel->queue);
    lock_release(&channel->lock);
}

/* NULL if the event has gone with its CQ. A CQ that has more events goes to the back. */
static struct cq *take_event(struct channel *channel)
{
    struct list *node = event_counter_pop(&channel->queue);

    if (!node)
        return NULL;

    struct cq *cq = container_of(node, struct cq, channel_node);

    assert(cq->events_waiting);
    cq->events_taken++;
    if (--cq->events_waiting)
        event_queue_post(&channel->queue, node);
    return cq;
}

EXPORT int ibv_get_cq_event(struct ibv_comp_channel *ibv_channel, struct ibv_cq **ibv_cq,
                            void **cq_context)
{
    struct channel *channel = channel_of(ibv_channel);
    struct cq *cq = NULL;

    if (channel->shard->is_inherited)
        return fail_minus_one(EIO);
    while (!cq) {
        int error = event_counter_wait(&channel->queue);

        if (error)
            return fail_minus_one(-error);
        lock_acquire(&channel->lock);
        cq = take_event(channel);
        lock_release(&channel->lock);
    }
    checkers_take(&cq->ibv);
    *ibv_cq = &cq->ibv;
    *cq_context = cq->ibv.cq_context;
    return 0;
}

EXPORT void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int nevents)
{
    if (cq_of(cq)->shard->is_inherited)
        return;
    pthread_mutex_lock(&cq->mutex);
    cq->comp_events_completed += nevents;
    pthread_cond_signal(&cq->cond);
    pthread_mutex_unlock(&cq->mutex);
}
