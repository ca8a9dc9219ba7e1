/* The life of objects, and finding those that a command names. */
#include "verbs/mlx5/devx/devx.h"

#include <stdlib.h>

static struct list listed = {&listed, &listed};

int devx_object_start(struct devx_object *object, struct ibv_context *context)
{
    int error = require_mlx5() ?: context_check(context);

    if (error)
        return error;
    object->context = context;
    object->shard = verb_shard();
    list_init(&object->node);
    list_init(&object->subscriptions);
    return object->shard ? 0 : -errno;
}

/* A refused command may have left nothing to destroy. */
static int destroy_part(const struct devx_object *object)
{
    switch (object->kind) {
    case DEVX_KEY:
        return object->key ? mlx5dv_destroy_mkey(object->key) : 0;
    case DEVX_CQ:
        return object->cq ? ibv_destroy_cq(object->cq) : 0;
    case DEVX_RMP:
        return object->srq ? ibv_destroy_srq(object->srq) : 0;
    case DEVX_QP:
    case DEVX_DCT:
        return object->qp ? ibv_destroy_qp(object->qp) : 0;
    default:
        return 0;
    }
}

int devx_object_destroy(struct devx_object *object)
{
    int error = destroy_part(object);

    if (error)
        return error;
    if (!verb_enter_all(object->shard)) {
        devx_unsubscribe(object);
        shard_leave(object->shard);
    }
    for (size_t i = 0; i < ARRAY_SIZE(object->umems); i++)
        if (object->umems[i])
            object->umems[i]->users--;
    free(object->qp_context);
    free(object);
    return 0;
}

void devx_list(struct devx_object *object, enum devx_kind kind)
{
    static uint32_t count;

    object->kind = kind;
    object->number = 1 + count++ % WIRE_24_BITS;
    list_append(&listed, &object->node);
    context_of(object->context)->users++;
}

void devx_unlist(struct devx_object *object)
{
    list_remove(&object->node);
    context_of(object->context)->users--;
}

static void *require(struct fw_command *command, void *found, const char *name, uint32_t number)
{
    if (!found)
        fw_refuse(command, FW_BAD_RESOURCE, "the context has no %s %#x", name, number);
    return found;
}

/* The newest first, since a queue's umem is mostly made just before it. */
struct devx_object *devx_find(struct fw_command *command, enum devx_kind kind, uint32_t number)
{
    const struct devx_call *call = devx_call_of(command);
    struct devx_object *found = NULL;

    shard_enter(call->shard);
    for (struct list *node = listed.previous; node != &listed && !found; node = node->previous) {
        struct devx_object *object = container_of(node, struct devx_object, node);

        if (object->number == number && object->kind == kind && object->context == call->context &&
            object->shard == call->shard)
            found = object;
    }
    shard_leave(call->shard);
    return require(command, found, kind == DEVX_UMEM ? "umem" : "UAR", number);
}

struct ibv_pd *devx_find_pd(struct fw_command *command, uint32_t number)
{
    return require(command, pd_with_number(devx_call_of(command)->context, number), "PD", number);
}

static void *find_queue(const struct devx_call *call, enum queue_kind kind, uint32_t number)
{
    shard_enter(call->shard);

    void *queue = adapter_find_queue(call->shard->adapter, kind, number);

    shard_leave(call->shard);
    return queue;
}

struct ibv_cq *devx_find_cq(struct fw_command *command, uint32_t number)
{
    const struct devx_call *call = devx_call_of(command);
    struct cq *cq = find_queue(call, QUEUE_CQ, number);

    return require(command, cq && cq->ibv.context == call->context ? &cq->ibv : NULL, "CQ", number);
}

struct ibv_srq *devx_find_srq(struct fw_command *command, uint32_t number)
{
    const struct devx_call *call = devx_call_of(command);
    struct srq *srq = find_queue(call, QUEUE_SRQ, number);

    return require(command, srq && srq->ibv.context == call->context ? &srq->ibv : NULL,
                   "RMP or SRQ", number);
}

bool devx_refuse(struct fw_command *command, const char *verb, int error)
{
    return fw_refuse(command,
                     error == ENOMEM   ? FW_NO_RESOURCES
                     : error == EINVAL ? FW_BAD_PARAMETER
                                       : FW_INTERNAL_ERROR,
                     "as %s would, with \"%s\"; --log calls gives the reason", verb,
                     strerror(error));
}

bool devx_accept(struct fw_command *command, const char *name, uint32_t number)
{
    devx_call_of(command)->object->number = number;
    fw_put(command->out, FW_NUMBER, number);
    return fw_accept(command, "%s %#x", name, number);
}
