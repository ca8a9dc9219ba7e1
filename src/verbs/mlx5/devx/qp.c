/* The commands on QPs and DC targets. */
#include "verbs/mlx5/devx/devx.h"

#include "mlx5/dct.h"
#include "verbs/mlx5/dc/dc.h"

#include <stdlib.h>

static const struct type {
    enum fw_service_type service;
    enum ibv_qp_type ibv;
} types[] = {
    {FW_RC, IBV_QPT_RC}, {FW_UC, IBV_QPT_UC}, {FW_UD, IBV_QPT_UD}, {FW_DC, IBV_QPT_DRIVER}};

/* A side that the QP lacks need not name a CQ, but a verb wants one. */
static bool find_queues(struct fw_command *command, const struct fw_qp *shape,
                        struct ibv_qp_init_attr_ex *init)
{
    bool receives = shape->service != FW_DC && (shape->has_srq || shape->receive_count);

    if (!(init->send_cq = devx_find_cq(
              command, shape->send_blocks || !receives ? shape->send_cq : shape->receive_cq)))
        return false;
    init->recv_cq = receives ? devx_find_cq(command, shape->receive_cq) : init->send_cq;
    return init->recv_cq &&
           (!receives || !shape->has_srq || (init->srq = devx_find_srq(command, shape->srq)));
}

static bool make_request(struct fw_command *command, const struct fw_qp *shape,
                         struct ibv_qp_init_attr_ex *init)
{
    *init = (struct ibv_qp_init_attr_ex){
        .cap = {.max_send_wr = shape->send_blocks,
                .max_recv_wr = shape->receive_count,
                .max_send_sge = 1,
                .max_recv_sge = shape->receive_count ? shape->receive_stride / MLX5_UNIT : 0},
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS,
        .create_flags = shape->blocks_loopback && shape->service == FW_UD
                            ? IBV_QP_CREATE_BLOCK_SELF_MCAST_LB
                            : 0,
    };
    for (size_t i = 0; i < ARRAY_SIZE(types); i++)
        if (types[i].service == shape->service)
            init->qp_type = types[i].ibv;
    if (!init->qp_type)
        return fw_check(command, "only RC, UC, UD and DCI QPs are modelled here");
    if (shape->source_qpn)
        return fw_check(command, "another QP's number as the source is not modelled here");
    if (shape->service == FW_DC && shape->receive_count)
        return fw_check(command, "a DCI has no receive queue of its own");
    return (init->pd = devx_find_pd(command, shape->pd)) && find_queues(command, shape, init);
}

/* With the lock. */
static void adopt(struct devx_object *object, enum devx_kind kind, struct ibv_qp *qp,
                  uint32_t user_index)
{
    object->kind = kind;
    object->qp = qp;
    object->user_index = user_index;
    qp_of(qp)->events.devx = object;
}

bool devx_create_qp(struct fw_command *command)
{
    const struct devx_call *call = devx_call_of(command);
    struct mlx5dv_dc_init_attr initiator = {.dc_type = MLX5DV_DCTYPE_DCI};
    struct ibv_qp_init_attr_ex init;
    struct given_place place;
    struct fw_qp shape;

    if (!fw_qp_decode(command, &shape) || !make_request(command, &shape, &init) ||
        !devx_find(command, DEVX_UAR, shape.uar) || !devx_place(command, &shape.placement, &place))
        return false;
    if (!(call->object->qp_context = malloc(FW_QP_CONTEXT_SIZE)))
        return devx_refuse(command, "ibv_create_qp", ENOMEM);
    memcpy(call->object->qp_context, command->in + FW_QP_CONTEXT_AT, FW_QP_CONTEXT_SIZE);

    struct ibv_qp *qp = shape.service == FW_DC
                            ? dc_create(call->context, &init, &initiator)
                            : context_of(call->context)->verbs.create_qp_ex(call->context, &init);

    if (!qp)
        return devx_refuse(command, "ibv_create_qp", errno);
    shard_enter_all(call->shard);
    adopt(call->object, DEVX_QP, qp, shape.user_index);
    if (verb_leave(call->shard,
                   qp_expose_at(qp_of(qp), &place, shape.send_blocks, shape.receive_stride)))
        return devx_refuse(command, "mlx5dv_init_obj", ENOMEM);
    return devx_accept(command, "QP", qp->qp_num);
}

/* The command makes a target that is ready, which takes verbs two more steps. */
static int start_target(struct ibv_qp *qp, const struct fw_dct *dct)
{
    struct hca_qp_attributes values = {
        .mtu = dct->mtu, .access = dct->access, .rnr_timer = dct->rnr_timer};
    struct ibv_qp_attr attr;

    qp_attributes_to_ibv(&values, 0, &attr);
    attr.pkey_index = dct->pkey_index;
    attr.ah_attr.grh = (struct ibv_global_route){.flow_label = dct->flow_label,
                                                 .sgid_index = dct->gid_index,
                                                 .hop_limit = dct->hop_limit,
                                                 .traffic_class = dct->traffic_class};
    attr.qp_state = IBV_QPS_INIT;

    int error = ibv_modify_qp(qp, &attr,
                              IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS);

    attr.qp_state = IBV_QPS_RTR;
    return error
               ?: ibv_modify_qp(qp, &attr,
                                IBV_QP_STATE | IBV_QP_MIN_RNR_TIMER | IBV_QP_AV | IBV_QP_PATH_MTU);
}

bool devx_create_dct(struct fw_command *command)
{
    const struct devx_call *call = devx_call_of(command);
    struct ibv_qp_init_attr_ex init = {.qp_type = IBV_QPT_DRIVER, .comp_mask = IBV_QP_INIT_ATTR_PD};
    struct fw_dct dct;

    if (!fw_dct_decode(command, &dct) || !(init.pd = devx_find_pd(command, dct.pd)) ||
        !(init.recv_cq = devx_find_cq(command, dct.cq)) ||
        !(init.srq = devx_find_srq(command, dct.srq)))
        return false;

    struct mlx5dv_dc_init_attr target = {.dc_type = MLX5DV_DCTYPE_DCT, .dct_access_key = dct.key};
    struct ibv_qp *qp = dc_create(call->context, &init, &target);

    if (!qp)
        return devx_refuse(command, "mlx5dv_create_qp", errno);
    shard_enter_all(call->shard);
    adopt(call->object, DEVX_DCT, qp, dct.user_index);
    shard_leave(call->shard);

    int error = start_target(qp, &dct);

    return error ? devx_refuse(command, "ibv_modify_qp", error)
                 : devx_accept(command, "DCT", qp->qp_num);
}

/* With the lock. Returns false if it has refused the command. */
static bool read_context(struct fw_command *command, uint8_t *context)
{
    const struct devx_call *call = devx_call_of(command);
    const struct qp *qp = qp_of(call->qp);
    const struct type *type = types;

    while (type < types + ARRAY_SIZE(types) && type->ibv != qp->ibv.qp_type)
        type++;
    if (type == types + ARRAY_SIZE(types) || (qp->dc && qp->dc->is_target))
        return fw_check(command, "only RC, UC, UD and DCI QPs are modelled here");
    if (qp->dc)
        dc_run(qp->dc, clock_now()); /* one that has failed goes to ERR there */
    if (call->object)
        memcpy(context, call->object->qp_context, FW_QP_CONTEXT_SIZE);
    else
        fw_qp_encode(context, type->service, &qp->engine.hca);
    return true;
}

bool devx_modify_qp(struct fw_command *command)
{
    const struct devx_call *call = devx_call_of(command);
    const struct hca_qp *engine = &qp_of(call->qp)->engine.hca;
    uint8_t context[FW_QP_CONTEXT_SIZE];
    struct fw_transition transition;
    struct ibv_qp_attr attr = {0};

    shard_enter_all(call->shard);
    if (!verb_leave(call->shard,
                    read_context(command, context) &&
                        fw_transition_decode(command, &transition, engine, context,
                                             &context_of(call->context)->device->port)))
        return false;

    unsigned flags =
        transition.mask ? qp_attributes_to_ibv(&transition.attributes, transition.mask, &attr) : 0;

    attr.qp_state = (enum ibv_qp_state)transition.to;

    int error = ibv_modify_qp(call->qp, &attr, flags | IBV_QP_STATE);

    if (error)
        return devx_refuse(command, "ibv_modify_qp", error);
    shard_enter(call->shard);
    if (call->object)
        memcpy(call->object->qp_context, transition.context, FW_QP_CONTEXT_SIZE);
    return verb_leave(call->shard, fw_transition_describe(
                                       command, engine, qp_of(call->qp)->dc ? 0 : transition.mask));
}

bool devx_query_qp(struct fw_command *command)
{
    const struct devx_call *call = devx_call_of(command);
    const struct qp *qp = qp_of(call->qp);
    uint8_t *context = command->out + FW_QP_CONTEXT_AT;

    shard_enter_all(call->shard);
    if (!read_context(command, context))
        return verb_leave(call->shard, false);
    fw_qp_report(context, &qp->engine.hca);
    if (qp->exposed) {
        fw_put(context, FW_QP_BLOCKS_TAKEN, qp->exposed->blocks_taken);
        fw_put(context, FW_QP_RECEIVES_TAKEN, qp->receives_completed);
    }
    shard_leave(call->shard);
    return fw_accept(command, "QP %#x", call->qp->qp_num);
}
