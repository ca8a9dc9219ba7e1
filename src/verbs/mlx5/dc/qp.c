/* The verbs on a DC QP: creating, changing, querying and destroying it. */
#include "verbs/mlx5/dc/dc.h"

#include <stdlib.h>

enum {
    OPERATIONS = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_SEND_WITH_INV |
                 IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM |
                 IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
                 IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
    PORT = IBV_QP_PORT | IBV_QP_PKEY_INDEX,
    REQUESTER = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
};

/* As Linux's mlx5_ib has them. Any state may also go to RESET or ERR. */
static const struct transition {
    bool is_for_target;
    enum hca_qp_state from, to;
    unsigned required, optional;
} transitions[] = {
    {false, HCA_RESET, HCA_INIT, PORT, 0},
    {false, HCA_INIT, HCA_INIT, 0, PORT},
    {false, HCA_INIT, HCA_RTR, IBV_QP_PATH_MTU, IBV_QP_PKEY_INDEX | IBV_QP_AV},
    {false, HCA_RTR, HCA_RTS, REQUESTER | IBV_QP_SQ_PSN, IBV_QP_MIN_RNR_TIMER},
    {false, HCA_RTS, HCA_RTS, 0, IBV_QP_MIN_RNR_TIMER},
    {true, HCA_RESET, HCA_INIT, PORT | IBV_QP_ACCESS_FLAGS, 0},
    {true, HCA_INIT, HCA_RTR, IBV_QP_MIN_RNR_TIMER | IBV_QP_AV | IBV_QP_PATH_MTU, 0},
};

/* X(bit, field) */
#define OWN_ATTRIBUTES(X)                                                                          \
    X(IBV_QP_ACCESS_FLAGS, qp_access_flags)                                                        \
    X(IBV_QP_AV, ah_attr)                                                                          \
    X(IBV_QP_PATH_MTU, path_mtu)                                                                   \
    X(IBV_QP_MIN_RNR_TIMER, min_rnr_timer)                                                         \
    X(IBV_QP_TIMEOUT, timeout)                                                                     \
    X(IBV_QP_RETRY_CNT, retry_cnt)                                                                 \
    X(IBV_QP_RNR_RETRY, rnr_retry)                                                                 \
    X(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic)

static void copy_attributes(struct ibv_qp_attr *to, const struct ibv_qp_attr *from, unsigned mask)
{
#define X(bit, field) to->field = mask & (bit) ? from->field : to->field;
    OWN_ATTRIBUTES(X)
#undef X
}

static bool is_legal(const struct dc *dc, enum hca_qp_state to, unsigned mask)
{
    for (const struct transition *row = transitions; row < transitions + ARRAY_SIZE(transitions);
         row++)
        if (row->is_for_target == dc->is_target && row->from == dc_state(dc) && row->to == to)
            return (mask & ~row->optional) == row->required;
    return (to == HCA_RESET || to == HCA_ERR) && !mask;
}

static bool are_in_range(const struct ibv_qp_attr *attr)
{
    return attr->path_mtu >= IBV_MTU_256 && attr->path_mtu <= IBV_MTU_4096 &&
           attr->min_rnr_timer < 32 && attr->timeout < 32 && attr->retry_cnt < 8 &&
           attr->rnr_retry < 8 && attr->max_rd_atomic <= profile()->requester_depth;
}

int mlx5_modify_dc(struct qp *qp, const struct ibv_qp_attr *attr, unsigned mask,
                   qp_modifier *modify)
{
    struct dc *dc = qp->dc;

    dc_run(dc, clock_now());

    enum hca_qp_state from = dc_state(dc);
    enum hca_qp_state to = mask & IBV_QP_STATE ? (enum hca_qp_state)attr->qp_state : from;
    struct ibv_qp_attr kept = dc->attr, passed = *attr;

    copy_attributes(&kept, attr, mask);
    if (!is_legal(dc, to, mask & ~IBV_QP_STATE) || !are_in_range(&kept))
        return qp_refuse(qp, EINVAL, "a %s cannot go from %s to %s with mask %#x and these values",
                         dc->is_target ? "DCT" : "DCI", hca_qp_state_name(from),
                         hca_qp_state_name(to), mask);
    passed.qkey = DC_QKEY;
    mask &= IBV_QP_STATE | PORT | IBV_QP_SQ_PSN;

    int error = modify(qp, &passed, mask | (to == HCA_INIT ? IBV_QP_QKEY : 0));

    if (error)
        return error;
    dc->attr = kept;
    dc_run(dc, clock_now());
    dc_wake(dc);
    return 0;
}

void mlx5_query_dc(const struct qp *qp, struct ibv_qp_attr *attr)
{
    copy_attributes(attr, &qp->dc->attr, ~0U);
    attr->qkey = 0;
    if (qp->dc->has_failed)
        attr->qp_state = attr->cur_qp_state = IBV_QPS_ERR;
}

void dc_empty(struct dc *dc)
{
    (dc->is_target ? target_close : initiator_close)(dc);
    for (; dc->oldest != dc->qp->sends.posted && !dc->is_target; dc->oldest++)
        dc_address_at(dc, dc->oldest)->qpn = 0;
    dc->oldest = dc->next = dc->notice_count = 0;
    dc->has_failed = false;
}

void dc_stop(struct dc *dc)
{
    list_remove(&dc->service.node);
    shard_key_destroy(dc->qp->shard, dc->inbox_key);
}

void dc_free(struct dc *dc)
{
    if (dc)
        free(dc->addresses);
    free(dc);
}

/* Makes a DC QP of a new UD QP. */
static int convert(struct qp *qp, const struct mlx5dv_dc_init_attr *attr)
{
    struct dc *dc = calloc(1, sizeof(*dc));

    if (!dc)
        return -ENOMEM;
    dc->qp = qp;
    dc->is_target = attr->dc_type == MLX5DV_DCTYPE_DCT;
    dc->key = dc->is_target ? attr->dct_access_key : 0;
    dc->attr.path_mtu = IBV_MTU_4096;
    dc->addresses = calloc(qp->sends.mask + 1, sizeof(*dc->addresses));
    list_init(&dc->channels);
    if (!dc->addresses || notices_start(dc)) {
        dc_free(dc);
        return -ENOMEM;
    }
    dc_start_service(dc);
    qp->dc = dc;
    qp->type = HCA_RC; /* for the operations that it takes */
    qp->ibv.qp_type = IBV_QPT_DRIVER;
    qp->engine.hca.face = &notices_face;
    return 0;
}

static int check_request(const struct ibv_qp_init_attr_ex *init,
                         const struct mlx5dv_dc_init_attr *attr)
{
    bool is_target = attr->dc_type == MLX5DV_DCTYPE_DCT;

    if (init->qp_type != IBV_QPT_DRIVER || (!is_target && attr->dc_type != MLX5DV_DCTYPE_DCI))
        return refuse(EINVAL, "a DC QP is of IBV_QPT_DRIVER, and is a DCI or a DCT");
    if (is_target && !init->srq)
        return refuse(EINVAL, "a DCT needs an SRQ");
    if ((init->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) &&
        (init->send_ops_flags & ~(uint64_t)(is_target ? 0 : OPERATIONS)))
        return refuse(EOPNOTSUPP, "this DC QP lacks an operation in send_ops_flags");
    return 0;
}

static struct ibv_qp_init_attr_ex request_for_ud(const struct ibv_qp_init_attr_ex *init,
                                                 bool is_target)
{
    struct ibv_qp_init_attr_ex ud = {
        .qp_context = init->qp_context,
        .send_cq = is_target ? init->recv_cq : init->send_cq,
        .recv_cq = is_target ? init->recv_cq : init->send_cq,
        .srq = is_target ? init->srq : NULL,
        .qp_type = IBV_QPT_UD,
        .sq_sig_all = init->sq_sig_all,
        .comp_mask = init->comp_mask & ~IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = init->pd,
        .create_flags = init->comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS ? init->create_flags : 0,
    };
    uint32_t inline_bytes = init->cap.max_inline_data;

    if (is_target)
        return ud;
    /* An entry needs room for a remote address too. */
    if (inline_bytes <= profile()->inline_bytes - MLX5_UNIT)
        inline_bytes += MLX5_UNIT;
    ud.cap = (struct ibv_qp_cap){.max_send_wr = init->cap.max_send_wr,
                                 .max_send_sge = init->cap.max_send_sge,
                                 .max_inline_data = inline_bytes};
    return ud;
}

struct ibv_qp *dc_create(struct ibv_context *context, struct ibv_qp_init_attr_ex *init,
                         const struct mlx5dv_dc_init_attr *attr)
{
    int error = check_request(init, attr);

    if (error)
        return fail_null(-error);

    struct ibv_qp_init_attr_ex ud = request_for_ud(init, attr->dc_type == MLX5DV_DCTYPE_DCT);
    struct ibv_qp *made = context_of(context)->verbs.create_qp_ex(context, &ud);

    if (!made)
        return NULL;

    struct qp *qp = qp_of(made);

    shard_enter_all(qp->shard);
    error = verb_leave(qp->shard, convert(qp, attr));
    if (error) {
        ibv_destroy_qp(made);
        return fail_null(-error);
    }
    if (!qp->dc->is_target && (init->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS))
        qp_extend(qp);
    log_call("mlx5dv_create_qp: QP %#x: is a %s", made->qp_num, qp->dc->is_target ? "DCT" : "DCI");
    init->cap = ud.cap;
    return made;
}
