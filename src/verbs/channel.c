/*
 * The events are in a list, and the descriptor only says "look there". Taking an event starts
 * with a plain read of it, so O_NONBLOCK, signals and cancellation work as with a kernel's channel.
 */
#include "verbs/channel.h"

#include "base/descriptor.h"
#include "base/portable.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

/* These two run under the host's lock, so they avoid libc's wrappers, which may cancel a thread. */
static void make_readable(struct channel *channel)
{
    if (descriptor_is_kept(channel->own_fd))
        syscall(SYS_write, channel->own_fd, &(eventfd_t){1}, sizeof(eventfd_t));
}

/* A reader may get there first, so this must not block, whatever the descriptor's mode. */
static void make_unreadable(struct channel *channel)
{
    struct iovec count = {&(eventfd_t){0}, sizeof(eventfd_t)};

    if (descriptor_is_kept(channel->own_fd))
        syscall(SYS_preadv2, channel->own_fd, &count, 1, -1L, -1L, RWF_NOWAIT);
}

EXPORT struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct shard *shard = injected(create_comp_channel, context, 0) ? NULL : verb_shard();
    struct channel *channel = shard ? malloc(sizeof(*channel)) : NULL;

    if (!channel)
        return NULL;
    *channel = (struct channel){.ibv = {context, -1, 0}, .shard = shard};
    channel->own_fd = descriptor_keep(eventfd(0, EFD_CLOEXEC));
    if (channel->own_fd >= 0)
        channel->ibv.fd = descriptor_lend(fcntl(channel->own_fd, F_DUPFD_CLOEXEC, 0), channel);
    if (channel->ibv.fd < 0) {
        descriptor_close(channel->own_fd);
        free(channel);
        return NULL;
    }
    list_init(&channel->waiting);
    log_call("ibv_create_comp_channel: descriptor %d", channel->ibv.fd);
    return strict_made("completion channel", &channel->ibv);
}

EXPORT int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    if (__atomic_load_n(&channel->refcnt, __ATOMIC_ACQUIRE))
        return verb_result(refuse(EBUSY, "a CQ still uses the completion channel"));
    strict_gone(channel);
    log_call("ibv_destroy_comp_channel: descriptor %d", channel->fd);
    descriptor_close_lent(channel->fd, channel_of(channel));
    if (!channel_of(channel)->shard->is_inherited)
        descriptor_close(channel_of(channel)->own_fd);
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
        shard_enter(cq->shard);
        list_remove(&cq->channel_node);
        if (cq->events_waiting && list_is_empty(&channel->waiting))
            make_unreadable(channel);
        shard_leave(cq->shard);
        await_acks(cq);
    }
    __atomic_fetch_sub(&channel->ibv.refcnt, 1, __ATOMIC_RELEASE);
}

void channel_notify(struct cq *cq)
{
    struct channel *channel = channel_of(cq->ibv.channel);

    cq->arming = HCA_UNARMED;
    cq->gauges->is_armed = false;
    if (cq->events_waiting++ == 0)
        list_append(&channel->waiting, &cq->channel_node);
    make_readable(channel);
}

/* After a read, which cleared the descriptor. NULL if the event has gone with its CQ. */
static struct cq *take_event(struct channel *channel)
{
    struct list *node = list_pop(&channel->waiting);

    if (!node)
        return NULL;

    struct cq *cq = container_of(node, struct cq, channel_node);

    cq->events_taken++;
    if (--cq->events_waiting)
        list_append(&channel->waiting, node);
    if (!list_is_empty(&channel->waiting))
        make_readable(channel);
    return cq;
}

EXPORT int ibv_get_cq_event(struct ibv_comp_channel *ibv_channel, struct ibv_cq **ibv_cq,
                            void **cq_context)
{
    struct channel *channel = channel_of(ibv_channel);
    struct cq *cq = NULL;

    if (channel->shard->is_inherited) {
        errno = EIO;
        return -1;
    }
    while (!cq) {
        eventfd_t count;

        if (!descriptor_is_kept(channel->own_fd))
            return fail_minus_one(EBADF);
        if (eventfd_read(channel->own_fd, &count))
            return -1;
        shard_enter(channel->shard);
        cq = take_event(channel);
        shard_leave(channel->shard);
    }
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
