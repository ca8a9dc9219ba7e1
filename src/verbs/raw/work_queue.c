/*
 * Work queues, and the tables that spread frames over them. Behind a work queue stands a raw QP
 * that only receives. For IBV_WQS_RESET that is in INIT, where it takes receives but no frames.
 */
#include "verbs/raw/inside.h"

#include <stdlib.h>

#define KNOWN_FLAGS (IBV_WQ_FLAGS_CVLAN_STRIPPING | IBV_WQ_FLAGS_SCATTER_FCS)

struct work_queue {
    struct ibv_wq ibv;
    struct ibv_qp *qp;
};

static atomic_uint table_count;

struct qp *raw_qp_behind(struct ibv_wq *wq)
{
    return qp_of(container_of(wq, struct work_queue, ibv)->qp);
}

struct ibv_wq *raw_work_queue_of(const struct qp *qp)
{
    return qp->raw ? qp->raw->work_queue : NULL;
}

static int post_receive(struct ibv_wq *wq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    return ibv_post_recv(&raw_qp_behind(wq)->ibv, wr, bad_wr);
}

static int move_qp(struct qp *qp, enum ibv_qp_state state)
{
    struct ibv_qp_attr attr = {.qp_state = state, .port_num = DEVICE_PORT};

    return -ibv_modify_qp(&qp->ibv, &attr,
                          IBV_QP_STATE | (state == IBV_QPS_INIT ? IBV_QP_PORT : 0));
}

static struct ibv_qp *create_hidden_qp(struct ibv_context *context, struct ibv_wq_init_attr *init)
{
    uint32_t flags = init->comp_mask & IBV_WQ_INIT_ATTR_FLAGS ? init->create_flags : 0;
    struct ibv_qp_init_attr_ex request = {
        .send_cq = init->cq,
        .recv_cq = init->cq,
        .cap = {.max_recv_wr = init->max_wr, .max_recv_sge = init->max_sge},
        .qp_type = IBV_QPT_RAW_PACKET,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS,
        .pd = init->pd,
        .create_flags = (flags & IBV_WQ_FLAGS_CVLAN_STRIPPING ? IBV_QP_CREATE_CVLAN_STRIPPING : 0) |
                        (flags & IBV_WQ_FLAGS_SCATTER_FCS ? IBV_QP_CREATE_SCATTER_FCS : 0),
    };

    if (init->wq_type != IBV_WQT_RQ || (init->comp_mask & ~IBV_WQ_INIT_ATTR_FLAGS))
        return fail_null(-refuse(EINVAL, "a work queue has a wrong type or comp_mask"));
    if (flags & ~KNOWN_FLAGS)
        return fail_null(
            -refuse(EOPNOTSUPP, "work queues lack the flags %#x", flags & ~KNOWN_FLAGS));

    struct ibv_qp *qp = context_of(context)->verbs.create_qp_ex(context, &request);
    int error = qp ? move_qp(qp_of(qp), IBV_QPS_INIT) : 0;

    if (error) {
        ibv_destroy_qp(qp);
        return fail_null(-error);
    }
    if (qp)
        init->max_sge = request.cap.max_recv_sge;
    return qp;
}

static struct ibv_wq *create_work_queue(struct ibv_context *context, struct ibv_wq_init_attr *init)
{
    struct work_queue *queue = calloc(1, sizeof(*queue));

    if (!queue || !(queue->qp = create_hidden_qp(context, init))) {
        int error = errno;

        free(queue);
        return fail_null(error);
    }
    queue->ibv = (struct ibv_wq){
        .context = context,
        .wq_context = init->wq_context,
        .pd = init->pd,
        .cq = init->cq,
        .wq_num = queue->qp->qp_num,
        .handle = queue->qp->handle,
        .post_recv = post_receive,
    };
    qp_of(queue->qp)->raw->work_queue = &queue->ibv;
    return &queue->ibv;
}

static int destroy_work_queue(struct ibv_wq *wq)
{
    int error = ibv_destroy_qp(&raw_qp_behind(wq)->ibv);

    if (!error)
        free(container_of(wq, struct work_queue, ibv));
    return error;
}

static enum ibv_wq_state state_of(const struct qp *qp)
{
    enum hca_qp_state state = hca_qp_state(&qp->engine.hca);

    return state == HCA_ERR ? IBV_WQS_ERR : state == HCA_RTR ? IBV_WQS_RDY : IBV_WQS_RESET;
}

static int change_state(struct qp *qp, enum ibv_wq_state from, enum ibv_wq_state to)
{
    if (to == IBV_WQS_RESET)
        return move_qp(qp, IBV_QPS_RESET) ?: move_qp(qp, IBV_QPS_INIT);
    if (to == from)
        return 0;
    if (to != from + 1 || to > IBV_WQS_ERR)
        return refuse(EINVAL, "a work queue goes from RESET to RDY, to ERR, and back to RESET");
    return move_qp(qp, to == IBV_WQS_RDY ? IBV_QPS_RTR : IBV_QPS_ERR);
}

static void change_flags(struct qp *qp, uint32_t flags, uint32_t mask)
{
    shard_enter(qp->shard);
    shard_take_in(qp->shard);
    if (mask & IBV_WQ_FLAGS_CVLAN_STRIPPING)
        qp->raw->adapter.strips_vlan = flags & IBV_WQ_FLAGS_CVLAN_STRIPPING;
    if (mask & IBV_WQ_FLAGS_SCATTER_FCS)
        qp->raw->adapter.keeps_fcs = flags & IBV_WQ_FLAGS_SCATTER_FCS;
    shard_leave(qp->shard);
}

static int modify(struct ibv_wq *wq, const struct ibv_wq_attr *attr)
{
    struct qp *qp = raw_qp_behind(wq);
    enum ibv_wq_state from = state_of(qp);
    uint32_t mask = attr->attr_mask;

    if (!mask || mask >= IBV_WQ_ATTR_RESERVED ||
        ((mask & IBV_WQ_ATTR_CURR_STATE) && attr->curr_wq_state != from))
        return refuse(EINVAL, "a change of a work queue has a wrong attr_mask or curr_wq_state");
    if ((mask & IBV_WQ_ATTR_FLAGS) && (attr->flags_mask & ~KNOWN_FLAGS))
        return refuse(EOPNOTSUPP, "work queues lack the flags %#x",
                      attr->flags_mask & ~KNOWN_FLAGS);

    if ((mask & IBV_WQ_ATTR_FLAGS) && (attr->flags_mask & IBV_WQ_FLAGS_CVLAN_STRIPPING) &&
        profile_require(FEATURE_FRAME_TAGS, "VLAN stripping"))
        return -EOPNOTSUPP;

    int error = mask & IBV_WQ_ATTR_STATE ? change_state(qp, from, attr->wq_state) : 0;

    if (!error && (mask & IBV_WQ_ATTR_FLAGS))
        change_flags(qp, attr->flags, attr->flags_mask);
    wq->state = state_of(qp);
    return error;
}

static int modify_work_queue(struct ibv_wq *wq, struct ibv_wq_attr *attr)
{
    return verb_result(verb_check_fork(raw_qp_behind(wq)->shard) ?: modify(wq, attr));
}

static int check_table(struct ibv_context *context, const struct ibv_rwq_ind_table_init_attr *init)
{
    if (raw_require(context))
        return -EOPNOTSUPP;
    if (init->comp_mask || !init->ind_tbl ||
        init->log_ind_tbl_size > (unsigned)__builtin_ctz(LIMIT_TABLE_SIZE))
        return refuse(EINVAL, "a table has up to %d work queues, and no comp_mask",
                      LIMIT_TABLE_SIZE);
    for (uint32_t i = 0; i < 1U << init->log_ind_tbl_size; i++) {
        if (!init->ind_tbl[i] || init->ind_tbl[i]->context != context)
            return refuse(EINVAL, "entry %u of a table is no work queue of its context", i);
        if (verb_check_fork(raw_qp_behind(init->ind_tbl[i])->shard))
            return -EIO;
    }
    return quota_take(&table_count, LIMIT_TABLES, "indirection tables");
}

static struct ibv_rwq_ind_table *create_table(struct ibv_context *context,
                                              struct ibv_rwq_ind_table_init_attr *init)
{
    static atomic_int numbers;
    int error = check_table(context, init);

    if (error)
        return fail_null(-error);

    uint32_t size = 1U << init->log_ind_tbl_size;
    struct indirection_table *table = calloc(1, sizeof(*table) + size * sizeof(struct raw_qp *));

    if (!table) {
        table_count--;
        return NULL;
    }
    table->ibv.context = context;
    table->ibv.ind_tbl_handle = table->ibv.ind_tbl_num = ++numbers;
    table->shard = raw_qp_behind(init->ind_tbl[0])->shard;
    table->size = size;
    for (uint32_t i = 0; i < size; i++) {
        struct raw_part *queue = raw_qp_behind(init->ind_tbl[i])->raw;

        queue->users++;
        table->queues[i] = &queue->adapter;
    }
    return strict_made("indirection table", &table->ibv);
}

static int destroy_table(struct ibv_rwq_ind_table *ibv)
{
    struct indirection_table *table = table_of(ibv);

    if (table->users)
        return verb_result(refuse(EBUSY, "a QP still uses the indirection table"));
    for (uint32_t i = 0; i < table->size; i++)
        container_of(table->queues[i], struct raw_part, adapter)->users--;
    strict_gone(ibv);
    free(table);
    table_count--;
    return 0;
}

void work_queue_install_ops(struct verbs_context *verbs)
{
    verbs->create_wq = create_work_queue;
    verbs->modify_wq = modify_work_queue;
    verbs->destroy_wq = destroy_work_queue;
    verbs->create_rwq_ind_table = create_table;
    verbs->destroy_rwq_ind_table = destroy_table;
}
