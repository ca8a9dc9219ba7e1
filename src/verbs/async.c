/*
 * async_fd is one end of a socket pair, and holds one byte while events are queued. Peeking at that
 * byte waits as a read of the kernel's descriptor would: it obeys O_NONBLOCK, signals, SA_RESTART
 * and cancellation. And unlike a count, the byte can be taken back when an object is destroyed.
 */
#include "base/descriptor.h"
#include "base/fork.h"
#include "verbs/limits.h"
#include "verbs/qp.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

struct event {
    struct list node, source_node;
    struct async_source *source;
    enum ibv_event_type type;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t acknowledged = PTHREAD_COND_INITIALIZER;
static struct list queues = {&queues, &queues};
static int cancel_state; /* of the thread that holds the lock */

static void enter(void)
{
    int state;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
    pthread_mutex_lock(&lock);
    cancel_state = state;
}

static void leave(void)
{
    int state = cancel_state;

    pthread_mutex_unlock(&lock);
    pthread_setcancelstate(state, NULL);
}

static void wait_for_acknowledgement(bool *has_said)
{
    int state = cancel_state;

    wait_for_ack(&acknowledged, &lock, "ibv_ack_async_event", has_said);
    cancel_state = state;
}

/* The object that an event is about; NULL if it is about a port or the device. */
static struct async_source *source_of(const struct ibv_async_event *event)
{
    switch (event->event_type) {
    case IBV_EVENT_CQ_ERR:
        return &cq_of(event->element.cq)->events;
    case IBV_EVENT_SRQ_ERR:
    case IBV_EVENT_SRQ_LIMIT_REACHED:
        return &srq_of(event->element.srq)->events;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_SQ_DRAINED:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
        return &qp_of(event->element.qp)->events;
    default:
        return NULL;
    }
}

static void start_source(struct async_source *source, void *object)
{
    *source = (struct async_source){.object = object};
    list_init(&source->queued);
    list_init(&source->unstored_node);
}

static bool is_empty(const struct async_queue *queue)
{
    return list_is_empty(&queue->queued) && list_is_empty(&queue->unstored);
}

static void enqueue(struct async_queue *queue, struct async_source *source,
                    enum ibv_event_type type)
{
    /* Once one is unstored, a stored one would overtake it. */
    struct event *event = list_is_empty(&queue->unstored) ? malloc(sizeof(*event)) : NULL;

    log_call("event: %s", ibv_event_type_str(type));
    if (is_empty(queue) && descriptor_is_kept(queue->bell))
        send(queue->bell, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (event) {
        *event = (struct event){.source = source, .type = type};
        list_append(&queue->queued, &event->node);
        list_append(&source->queued, &event->source_node);
        return;
    }
    source->unstored[type] += source->unstored[type] < UINT16_MAX;
    source->last_unstored = type;
    if (!list_is_linked(&source->unstored_node))
        list_append(&queue->unstored, &source->unstored_node);
}

static void free_event(struct event *event)
{
    list_remove(&event->node);
    list_remove(&event->source_node);
    free(event);
}

/* The most frequent first and the latest last, so that a port's ups and downs still alternate. */
static enum ibv_event_type take_unstored(struct async_source *source)
{
    unsigned chosen = source->last_unstored, total = 0;

    for (unsigned type = 0; type < ARRAY_SIZE(source->unstored); type++) {
        total += source->unstored[type];
        if (source->unstored[type] + (chosen == source->last_unstored) > source->unstored[chosen])
            chosen = type;
    }
    source->unstored[chosen]--;
    if (total == 1)
        list_remove(&source->unstored_node);
    return chosen;
}

/* False once the program has closed it, and so may have another socket at its number. */
static bool has_descriptor(struct context *context)
{
    return descriptor_is_lent(context->verbs.context.async_fd, &context->async);
}

static void silence_if_empty(struct context *context)
{
    char byte;

    if (is_empty(&context->async) && has_descriptor(context))
        recv(context->verbs.context.async_fd, &byte, 1, MSG_DONTWAIT);
}

void async_post(struct ibv_context *context, const struct ibv_async_event *event)
{
    struct async_queue *queue = &context_of(context)->async;
    struct async_source *source = source_of(event);

    enter();
    if (!source->object)
        start_source(source, event->element.qp);
    if (list_is_linked(&queue->node))
        enqueue(queue, source, event->event_type);
    leave();
}

void async_broadcast(unsigned device, enum ibv_event_type type)
{
    enter();
    list_for_each (node, &queues) {
        struct context *context = container_of(node, struct context, async.node);

        if (context->device->port.index == device)
            enqueue(&context->async, &context->async.device, type);
    }
    leave();
}

void async_port_changed(struct adapter *adapter, const struct port *port)
{
    (void)adapter;
    async_broadcast(port->index, port->is_up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
}

void async_gids_changed(unsigned device)
{
    async_broadcast(device, IBV_EVENT_GID_CHANGE);
}

void async_forget(struct ibv_context *ibv, struct async_source *source)
{
    if (!source->object)
        return;
    enter();
    list_for_each (node, &source->queued)
        free_event(container_of(node, struct event, source_node));
    list_remove(&source->unstored_node);
    silence_if_empty(context_of(ibv));
    for (bool has_said = false;
         source->unacknowledged && list_is_linked(&context_of(ibv)->async.node);)
        wait_for_acknowledgement(&has_said);
    leave();
}

static void take_first(struct async_queue *queue, struct ibv_async_event *taken)
{
    struct async_source *source;

    if (list_is_empty(&queue->queued)) {
        source = container_of(queue->unstored.next, struct async_source, unstored_node);
        taken->event_type = take_unstored(source);
    } else {
        struct event *event = container_of(queue->queued.next, struct event, node);

        source = event->source;
        taken->event_type = event->type;
        free_event(event);
    }
    taken->element.qp = source->object;
    if (source->object)
        source->unacknowledged++;
    else
        taken->element.port_num = DEVICE_PORT;
}

static bool take_event(struct context *context, struct ibv_async_event *taken)
{
    enter();

    bool found = !is_empty(&context->async);

    if (found) {
        take_first(&context->async, taken);
        silence_if_empty(context);
    }
    leave();
    return found;
}

EXPORT int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    while (!take_event(context_of(context), event)) {
        if (!has_descriptor(context_of(context)))
            return fail_minus_one(EBADF);

        char byte;
        ssize_t received = recv(context->async_fd, &byte, 1, MSG_PEEK);

        if (received == 0)
            errno = EIO; /* another thread closed the device */
        if (received <= 0)
            return -1;
    }
    return 0;
}

EXPORT void ibv_ack_async_event(struct ibv_async_event *event)
{
    struct async_source *source = source_of(event);

    if (!source)
        return;
    enter();
    if (source->unacknowledged && --source->unacknowledged == 0)
        pthread_cond_broadcast(&acknowledged);
    leave();
}

static void start_queue(struct async_queue *queue)
{
    list_init(&queue->queued);
    list_init(&queue->unstored);
    start_source(&queue->device, NULL);
}

/* Opens the bell, and returns its other end; or -1 with errno. */
static int open_sockets(struct async_queue *queue)
{
    int ends[2] = {-1, -1};

    queue->bell =
        descriptor_keep(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) ? -1 : ends[1]);

    int fd = descriptor_lend(ends[0], queue);

    if (fd >= 0 && queue->bell >= 0)
        return fd;
    descriptor_close_lent(fd, queue);
    descriptor_close(queue->bell);
    return queue->bell = -1;
}

int async_open(struct context *context)
{
    struct async_queue *queue = &context->async;

    if ((context->verbs.context.async_fd = open_sockets(queue)) < 0)
        return -errno;
    start_queue(queue);
    enter();
    list_append(&queues, &queue->node);
    leave();
    return 0;
}

void async_close(struct context *context)
{
    struct async_queue *queue = &context->async;

    enter();
    list_remove(&queue->node);
    list_for_each (node, &queue->queued)
        free_event(container_of(node, struct event, node));
    while (list_pop(&queue->unstored))
        continue;
    pthread_cond_broadcast(&acknowledged);
    leave();
    descriptor_close_lent(context->verbs.context.async_fd, queue);
    descriptor_close(queue->bell);
}

/* Gives a child's context sockets of its own, so that it can't take or fake its parent's byte. */
static void part_from_parent(struct context *context)
{
    struct async_queue *queue = &context->async;
    int *fd = &context->verbs.context.async_fd;

    start_queue(queue); /* the parent's events are about objects that are dead here */
    queue->bell = -1;   /* closed already, like all that is kept */
    if (!has_descriptor(context))
        return;

    int flags = fcntl(*fd, F_GETFL), fresh = open_sockets(queue);

    if (fresh < 0) {
        descriptor_close_lent(*fd, queue);
        *fd = -1;
        return;
    }
    fcntl(fresh, F_SETFL, flags);
    *fd = descriptor_lend((int)syscall(SYS_dup3, fresh, *fd, O_CLOEXEC), queue);
    descriptor_close_lent(fresh, queue);
}

static void leave_in_child(void)
{
    pthread_cond_init(&acknowledged, NULL);
    list_for_each (node, &queues)
        part_from_parent(container_of(node, struct context, async.node));
    leave();
}

__attribute__((constructor)) static void watch_forks(void)
{
    fork_watch(FORK_EVENTS, (struct fork_handlers){enter, leave, leave_in_child});
}
