/* Event channels. An event is only its subscription's cookie, and one that waits stands for all. */
#include "verbs/mlx5/devx/devx.h"

#include <stdlib.h>

/* As an EQ's entries number them. */
enum {
    COMPLETION = 0x00,
    ESTABLISHED = 0x02,
    CQ_FAILED = 0x04,
    QP_FAILED = 0x05,
    INVALID_REQUEST = 0x10,
    ACCESS_VIOLATION = 0x11,
    RMP_FAILED = 0x12,
    LAST_RECEIVE = 0x13,
};

static const struct kind {
    uint16_t number;
    enum devx_kind object;
    enum ibv_event_type ibv;
} kinds[] = {
    {ESTABLISHED, DEVX_QP, IBV_EVENT_COMM_EST},
    {CQ_FAILED, DEVX_CQ, IBV_EVENT_CQ_ERR},
    {QP_FAILED, DEVX_QP, IBV_EVENT_QP_FATAL},
    {INVALID_REQUEST, DEVX_QP, IBV_EVENT_QP_REQ_ERR},
    {ACCESS_VIOLATION, DEVX_QP, IBV_EVENT_QP_ACCESS_ERR},
    {RMP_FAILED, DEVX_RMP, IBV_EVENT_SRQ_ERR},
    {LAST_RECEIVE, DEVX_QP, IBV_EVENT_QP_LAST_WQE_REACHED},
};

struct event_channel {
    struct ibv_context *context; /* where libmlx5's other calls look before they refuse */
    struct mlx5dv_devx_event_channel handle;
    struct shard *shard;
    struct event_queue queue; /* of subscriptions */
    struct list subscriptions;
};

struct subscription {
    struct list object_node, channel_node, event;
    struct event_channel *channel;
    uint64_t cookie;
    uint16_t number;
};

static struct event_channel *event_channel_of(struct mlx5dv_devx_event_channel *handle)
{
    return container_of(handle, struct event_channel, handle);
}

static void post(struct devx_object *object, uint16_t number)
{
    list_for_each (node, &object->subscriptions) {
        struct subscription *subscription = container_of(node, struct subscription, object_node);

        if (subscription->number != number)
            continue;
        if (list_is_linked(&subscription->event))
            event_queue_repeat(&subscription->channel->queue);
        else
            event_queue_post(&subscription->channel->queue, &subscription->event);
    }
}

void devx_raise(struct devx_object *object, enum ibv_event_type type)
{
    log_call("event: %s", ibv_event_type_str(type));
    for (size_t i = 0; i < ARRAY_SIZE(kinds); i++)
        if (kinds[i].ibv == type)
            post(object, kinds[i].number);
}

void devx_raise_completion(struct devx_object *object)
{
    struct cq *cq = cq_of(object->cq);

    cq->arming = HCA_UNARMED;
    cq->gauges->is_armed = false;
    shard_expect_waking(cq->shard);
    post(object, COMPLETION);
}

static void end_subscription(struct subscription *subscription)
{
    event_queue_remove(&subscription->channel->queue, &subscription->event);
    list_remove(&subscription->object_node);
    list_remove(&subscription->channel_node);
    free(subscription);
}

void devx_unsubscribe(struct devx_object *object)
{
    list_for_each (node, &object->subscriptions)
        end_subscription(container_of(node, struct subscription, object_node));
}

EXPORT struct mlx5dv_devx_event_channel *
mlx5dv_devx_create_event_channel(struct ibv_context *context,
                                 enum mlx5dv_devx_create_event_channel_flags flags)
{
    if (require_mlx5())
        return fail_null(EOPNOTSUPP);
    if (flags != MLX5DV_DEVX_CREATE_EVENT_CHANNEL_FLAGS_OMIT_EV_DATA)
        return fail_null(-refuse(EOPNOTSUPP, "an event channel must omit the events' data"));

    struct shard *shard = verb_shard();
    struct event_channel *channel = shard ? calloc(1, sizeof(*channel)) : NULL;

    if (!channel)
        return NULL;

    int error = event_queue_open(&channel->queue, EVENT_QUEUE_COUNTER, 0);

    if (error) {
        free(channel);
        return fail_null(-error);
    }
    channel->context = context;
    channel->handle.fd = channel->queue.fd;
    channel->shard = shard;
    list_init(&channel->subscriptions);
    return strict_made("event channel", &channel->handle);
}

EXPORT void mlx5dv_devx_destroy_event_channel(struct mlx5dv_devx_event_channel *handle)
{
    struct event_channel *channel = event_channel_of(handle);

    if (verb_enter_all(channel->shard)) {
        event_queue_disown(&channel->queue);
    } else {
        list_for_each (node, &channel->subscriptions)
            end_subscription(container_of(node, struct subscription, channel_node));
        shard_leave(channel->shard);
    }
    strict_gone(handle);
    event_queue_close(&channel->queue);
    free(channel);
}

static int check_event(const struct devx_object *object, uint16_t number)
{
    for (size_t i = 0; i < ARRAY_SIZE(kinds); i++)
        if (kinds[i].number == number && kinds[i].object == object->kind)
            return 0;
    if (number == COMPLETION && object->kind == DEVX_CQ)
        return 0;
    return refuse(EINVAL, "this object has no event %#x", number);
}

/* A CQ's arming is watched for only once somebody cares. */
static int prepare(struct devx_object *object, uint16_t number, struct list *made)
{
    int error = check_event(object, number);

    if (!error && number == COMPLETION && !list_is_linked(&cq_of(object->cq)->exposed->node))
        error = watcher_add_cq(object->shard, cq_of(object->cq)->exposed);
    if (error)
        return error;

    struct subscription *subscription = calloc(1, sizeof(*subscription));

    if (!subscription)
        return -ENOMEM;
    subscription->number = number;
    list_init(&subscription->event);
    list_append(made, &subscription->object_node);
    return 0;
}

EXPORT int mlx5dv_devx_subscribe_devx_event(struct mlx5dv_devx_event_channel *handle,
                                            struct mlx5dv_devx_obj *obj, uint16_t events_sz,
                                            uint16_t events_num[], uint64_t cookie)
{
    struct event_channel *channel = event_channel_of(handle);
    struct devx_object *object = (struct devx_object *)obj;
    int error = object ? verb_check_fork(object->shard) ?: verb_enter_all(channel->shard)
                       : refuse(EOPNOTSUPP, "there are no events of the device itself");
    struct list made;

    if (error)
        return verb_result(error);
    list_init(&made);
    for (size_t i = 0; i < events_sz / sizeof(*events_num) && !error; i++)
        error = prepare(object, events_num[i], &made);
    for (struct list *node; (node = list_pop(&made));) {
        struct subscription *subscription = container_of(node, struct subscription, object_node);

        if (error) {
            free(subscription);
            continue;
        }
        subscription->channel = channel;
        subscription->cookie = cookie;
        list_append(&object->subscriptions, &subscription->object_node);
        list_append(&channel->subscriptions, &subscription->channel_node);
    }
    return verb_result(verb_leave(channel->shard, error));
}

EXPORT ssize_t mlx5dv_devx_get_event(struct mlx5dv_devx_event_channel *handle,
                                     struct mlx5dv_devx_async_event_hdr *event_data,
                                     size_t event_resp_len)
{
    struct event_channel *channel = event_channel_of(handle);

    if (event_resp_len < sizeof(event_data->cookie))
        return fail_minus_one(EINVAL);
    for (struct list *event = NULL; !event;) {
        int error = verb_check_fork(channel->shard) ?: event_counter_wait(&channel->queue);

        if (error)
            return fail_minus_one(-error);
        shard_enter(channel->shard);
        if ((event = event_counter_pop(&channel->queue)))
            event_data->cookie = container_of(event, struct subscription, event)->cookie;
        shard_leave(channel->shard);
    }
    return sizeof(event_data->cookie);
}
