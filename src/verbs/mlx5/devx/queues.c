/* CREATE_CQ and CREATE_RMP. */
#include "verbs/mlx5/devx/devx.h"

#include "verbs/limits.h"

bool devx_create_cq(struct fw_command *command)
{
    const struct devx_call *call = devx_call_of(command);
    struct given_place place;
    struct fw_ring ring;

    if (!fw_cq_decode(command, &ring) || !devx_find(command, DEVX_UAR, ring.uar) ||
        !devx_place(command, &ring.placement, &place))
        return false;
    if (ring.notifies - DEVX_FIRST_EQ >= LIMIT_COMP_VECTORS)
        return fw_refuse(command, FW_BAD_RESOURCE,
                         "EQ %#x is none that mlx5dv_devx_query_eqn gives", ring.notifies);

    struct ibv_cq_init_attr_ex init = {.cqe = MAX(ring.count - 1, 1),
                                       .comp_vector = ring.notifies - DEVX_FIRST_EQ};
    struct cq *cq = cq_create(call->context, &init);

    if (!cq)
        return devx_refuse(command, "ibv_create_cq", errno);
    call->object->kind = DEVX_CQ;
    call->object->cq = &cq->ibv;
    shard_enter_all(call->shard);
    cq->events.devx = call->object;
    cq->ignores_overrun = ring.ignores_overrun;
    if (verb_leave(call->shard, cq_expose_at(cq, &place, ring.count, ring.stride)))
        return devx_refuse(command, "mlx5dv_init_obj", ENOMEM);
    return devx_accept(command, "CQ", cq->ibv.handle);
}

bool devx_create_rmp(struct fw_command *command)
{
    const struct devx_call *call = devx_call_of(command);
    struct fw_work_queue queue;
    struct given_place place;
    struct ibv_pd *pd;

    if (!fw_any_rmp_decode(command, &queue) || !(pd = devx_find_pd(command, queue.pd)) ||
        !devx_place(command, &queue.placement, &place))
        return false;
    if (fw_get(command->in + FW_LONG_CONTEXT_AT, FW_QUEUE_STATE) != FW_QUEUE_READY)
        return fw_check(command, "its state is not RDY");
    if (queue.limit)
        return fw_check(command, "an RMP's limit is not modelled here");

    struct ibv_srq_init_attr init = {
        .attr = {.max_wr = queue.count, .max_sge = queue.stride / MLX5_UNIT - 1}};
    struct ibv_srq *srq = ibv_create_srq(pd, &init);

    if (!srq)
        return devx_refuse(command, "ibv_create_srq", errno);
    call->object->kind = DEVX_RMP;
    call->object->srq = srq;
    shard_enter_all(call->shard);
    srq_of(srq)->events.devx = call->object;
    if (verb_leave(call->shard,
                   srq_expose_at(srq_of(srq), &place, queue.count, queue.stride, queue.is_cyclic)))
        return devx_refuse(command, "mlx5dv_init_obj", ENOMEM);
    return devx_accept(command, "RMP", srq->handle);
}
