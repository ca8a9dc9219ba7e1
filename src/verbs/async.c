/*
 * async_fd is one end of a socket pair, and holds one byte while events are queued. Peeking at that
 * byte waits as a read of the kernel's descriptor would: it obeys O_NONBLOCK, signals, SA_RESTART
 * and cancellation. And unlike a count, the byte can be taken back when an object is destroyed.
 */
#include "base/descriptor.h"
#include "verbs/advice.h"
#include "verbs/context.h"
#include "verbs/limits.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

struct event {
    struct list node;
    struct ibv_async_event ibv;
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

static struct event *event_at(struct list *node)
{
    return container_of(node, struct event, node);
}

/* The context of the object that an event is about; NULL if it is about a port or the device. */
static struct ibv_context *owner_of(const struct ibv_async_event *event)
{
    switch (event->event_type) {
    case IBV_EVENT_CQ_ERR:
        return event->element.cq->context;
    case IBV_EVENT_SRQ_ERR:
    case IBV_EVENT_SRQ_LIMIT_REACHED:
        return event->element.srq->context;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_SQ_DRAINED:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
        return event->element.qp->context;
    default:
        return NULL;
    }
}

static struct event *find_event(struct list *events, const void *object)
{
    list_for_each (node, events) {
        struct event *event = event_at(node);

        if ((const void *)event->ibv.element.qp == object)
            return event;
    }
    return NULL;
}

static void free_events(struct list *events)
{
    list_for_each (node, events)
        free(event_at(node));
    list_init(events);
}

static void enqueue(struct async_queue *queue, const struct ibv_async_event *what)
{
    struct event *event = malloc(sizeof(*event));

    if (!event) {
        log_error("out of memory: lost the event \"%s\"", ibv_event_type_str(what->event_type));
        return;
    }
    log_call("event: %s", ibv_event_type_str(what->event_type));
    event->ibv = *what;
    if (list_is_empty(&queue->queued))
        send(queue->bell, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    list_append(&queue->queued, &event->node);
}

/* False once the program has closed it, and so may have another socket at its number. */
static bool has_descriptor(struct context *context)
{
    return descriptor_is_lent(context->verbs.context.async_fd, &context->async);
}

static void dequeue(struct context *context, struct event *event)
{
    char byte;

    list_remove(&event->node);
    if (list_is_empty(&context->async.queued) && has_descriptor(context))
        recv(context->verbs.context.async_fd, &byte, 1, MSG_DONTWAIT);
}

void async_post(struct ibv_context *context, const struct ibv_async_event *event)
{
    struct async_queue *queue = &context_of(context)->async;

    enter();
    if (list_is_linked(&queue->node))
        enqueue(queue, event);
    leave();
}

void async_broadcast(unsigned device, enum ibv_event_type type)
{
    struct ibv_async_event event = {.event_type = type};

    event.element.port_num = DEVICE_PORT;
    enter();
    list_for_each (node, &queues) {
        struct context *context = container_of(node, struct context, async.node);

        if (context->device->index == device)
            enqueue(&context->async, &event);
    }
    leave();
}

void async_port_changed(unsigned device, bool is_up)
{
    async_broadcast(device, is_up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
}

void async_gids_changed(unsigned device)
{
    async_broadcast(device, IBV_EVENT_GID_CHANGE);
}

void async_forget(struct ibv_context *ibv, const void *object)
{
    struct context *context = context_of(ibv);

    enter();
    list_for_each (node, &context->async.queued) {
        struct event *event = event_at(node);

        if ((const void *)event->ibv.element.qp == object) {
            dequeue(context, event);
            free(event);
        }
    }
    for (bool has_said = false; find_event(&context->async.taken, object);)
        wait_for_acknowledgement(&has_said);
    leave();
}

static bool take_event(struct context *context, struct ibv_async_event *taken)
{
    struct async_queue *queue = &context->async;

    enter();
    bool found = !list_is_empty(&queue->queued);
    if (found) {
        struct event *event = event_at(queue->queued.next);

        *taken = event->ibv;
        dequeue(context, event);
        if (owner_of(taken))
            list_append(&queue->taken, &event->node);
        else
            free(event);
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
    struct ibv_context *owner = owner_of(event);

    if (!owner)
        return;
    enter();
    struct event *taken = find_event(&context_of(owner)->async.taken, event->element.qp);
    if (taken) {
        list_remove(&taken->node);
        free(taken);
        pthread_cond_broadcast(&acknowledged);
    }
    leave();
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
    list_init(&queue->queued);
    list_init(&queue->taken);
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
    free_events(&queue->queued);
    free_events(&queue->taken);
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

    free_events(&queue->queued);
    free_events(&queue->taken);
    queue->bell = -1; /* closed already, like all that is kept */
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
    int saved_errno = errno;

    pthread_cond_init(&acknowledged, NULL);
    list_for_each (node, &queues)
        part_from_parent(container_of(node, struct context, async.node));
    leave();
    errno = saved_errno;
}

/* Registered before the host's handlers, so that a fork takes the two locks in the usual order. */
__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(enter, leave, leave_in_child);
}
