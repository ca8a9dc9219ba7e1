#include "base/descriptor.h"
#include "base/fork.h"
#include "verbs/limits.h"
#include "verbs/qp.h"

#include <stdlib.h>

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

/* The source for the object that an event is about; NULL for a port or the device. */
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
    case IBV_EVENT_WQ_FATAL:
        return &raw_qp_behind(event->element.wq)->events;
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

static void enqueue(struct async_queue *async, struct async_source *source,
                    enum ibv_event_type type)
{
    /* While any event is only counted, a stored one would overtake it. */
    struct event *event = list_is_empty(&async->unstored) ? malloc(sizeof(*event)) : NULL;

    log_call("event: %s", ibv_event_type_str(type));
    if (event) {
        *event = (struct event){.source = source, .type = type};
        event_queue_post(&async->queue, &event->node);
        list_append(&source->queued, &event->source_node);
        return;
    }
    source->unstored[type] += source->unstored[type] < UINT16_MAX;
    source->last_unstored = type;
    if (!list_is_linked(&source->unstored_node))
        list_append(&async->unstored, &source->unstored_node);
    if (list_is_linked(&async->overflow))
        event_queue_repeat(&async->queue);
    else
        event_queue_post(&async->queue, &async->overflow);
}

static void forget_unstored(struct async_queue *async, struct async_source *source)
{
    list_remove(&source->unstored_node);
    if (list_is_empty(&async->unstored))
        event_queue_remove(&async->queue, &async->overflow);
}

static void free_event(struct async_queue *async, struct event *event)
{
    event_queue_remove(&async->queue, &event->node);
    list_remove(&event->source_node);
    free(event);
}

/*
 * The order of counted events is lost. Taking the most frequent type first, and the latest type
 * last, keeps a port's ups and downs alternating.
 */
static enum ibv_event_type take_unstored(struct async_queue *async, struct async_source *source)
{
    unsigned chosen = source->last_unstored, total = 0;

    for (unsigned type = 0; type < ARRAY_SIZE(source->unstored); type++) {
        total += source->unstored[type];
        if (source->unstored[type] + (chosen == source->last_unstored) > source->unstored[chosen])
            chosen = type;
    }
    source->unstored[chosen]--;
    if (total == 1)
        forget_unstored(async, source);
    return chosen;
}

void async_post(struct ibv_context *context, const struct ibv_async_event *event)
{
    struct async_queue *async = &context_of(context)->async;
    struct async_source *source = source_of(event);

    if (source->devx) {
        devx_raise(source->devx, event->event_type);
        return;
    }
    enter();
    if (!source->object)
        start_source(source, event->element.qp);
    if (list_is_linked(&async->node))
        enqueue(async, source, event->event_type);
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

void async_port_event(struct adapter *adapter, const struct port *port, enum port_event event)
{
    static const enum ibv_event_type types[PORT_EVENTS] = {
        [PORT_GIDS_CHANGED] = IBV_EVENT_GID_CHANGE,
        [PORT_LID_CHANGED] = IBV_EVENT_LID_CHANGE,
        [PORT_PKEYS_CHANGED] = IBV_EVENT_PKEY_CHANGE,
        [PORT_MANAGER_CHANGED] = IBV_EVENT_SM_CHANGE,
        [PORT_REREGISTER] = IBV_EVENT_CLIENT_REREGISTER,
    };

    (void)adapter;
    async_broadcast(port->index, types[event]);
}

void async_forget(struct ibv_context *context, struct async_source *source)
{
    if (!source->object)
        return;

    struct async_queue *async = &context_of(context)->async;

    enter();
    list_for_each (node, &source->queued)
        free_event(async, container_of(node, struct event, source_node));
    forget_unstored(async, source);
    for (bool has_said = false; source->unacknowledged && list_is_linked(&async->node);)
        wait_for_acknowledgement(&has_said);
    leave();
}

/* Returns false if there is none. */
static bool take_first(struct async_queue *async, struct ibv_async_event *taken)
{
    struct list *first = event_queue_first(&async->queue);
    struct async_source *source;

    if (!first)
        return false;
    if (first == &async->overflow) {
        source = container_of(async->unstored.next, struct async_source, unstored_node);
        taken->event_type = take_unstored(async, source);
    } else {
        struct event *event = container_of(first, struct event, node);

        source = event->source;
        taken->event_type = event->type;
        free_event(async, event);
    }
    taken->element.qp = source->object;
    if (source->object)
        source->unacknowledged++;
    else
        taken->element.port_num = DEVICE_PORT;
    return true;
}

/* False once the program has closed async_fd, and so may have another file at its number. */
static bool has_descriptor(const struct async_queue *async)
{
    return descriptor_is_exposed(async->queue.fd, &async->queue);
}

EXPORT int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    struct async_queue *async = &context_of(context)->async;

    for (;;) {
        enter();

        bool found = take_first(async, event);

        leave();
        if (found)
            return 0;

        int error = has_descriptor(async) ? event_socket_wait(async->queue.fd) : -EBADF;

        if (error)
            return fail_minus_one(-error);
    }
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

static void start_queue(struct async_queue *async)
{
    list_init(&async->unstored);
    list_init(&async->overflow);
    start_source(&async->device, NULL);
}

int async_open(struct context *context)
{
    struct async_queue *async = &context->async;
    int error = event_queue_open(&async->queue, EVENT_QUEUE_SOCKET, 0);

    if (error)
        return error;
    context->verbs.context.async_fd = async->queue.fd;
    start_queue(async);
    enter();
    list_append(&queues, &async->node);
    leave();
    return 0;
}

void async_close(struct context *context)
{
    struct async_queue *async = &context->async;

    enter();
    list_remove(&async->node);
    while (list_pop(&async->unstored))
        continue;
    event_queue_remove(&async->queue, &async->overflow);
    list_for_each (node, &async->queue.events)
        free_event(async, container_of(node, struct event, node));
    pthread_cond_broadcast(&acknowledged);
    leave();
    event_queue_close(&async->queue);
}

/* A child gets a socket of its own, or it would wake its parent and be woken by it. */
static void part_from_parent(struct context *context)
{
    struct async_queue *async = &context->async;

    start_queue(async); /* the parent's events are about objects that are dead here */
    event_queue_disown(&async->queue);
    if (has_descriptor(async) && event_queue_renew(&async->queue)) {
        event_queue_close(&async->queue);
        context->verbs.context.async_fd = -1;
    }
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
