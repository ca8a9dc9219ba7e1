/*
 * The functions of libmlx5 that we stand in for. The stock library keeps the rest: it sees that the
 * device is not its own, and refuses with EOPNOTSUPP. So do these without --mlx5.
 */
#include "verbs/mlx5/dc/dc.h"

#include "verbs/memory.h"

#include <stdlib.h>

enum {
    KNOWN_OBJECTS = MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ | MLX5DV_OBJ_SRQ | MLX5DV_OBJ_DM | MLX5DV_OBJ_AH |
                    MLX5DV_OBJ_PD,
    /* Older headers lack the last, MLX5DV_QP_EX_WITH_MKEY_CONFIGURE. */
    KEY_OPERATIONS = MLX5DV_QP_EX_WITH_MR_INTERLEAVED | MLX5DV_QP_EX_WITH_MR_LIST | 1 << 2,
    /* A card is free to use the buffer and not the completion for a message, and we always do. */
    KNOWN_QP_FLAGS =
        MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE | MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE,
};

int require_mlx5(void)
{
    return process_settings() && is_mlx5() ? 0 : refuse(EOPNOTSUPP, "mlx5dv calls need --mlx5");
}

EXPORT bool mlx5dv_is_supported(struct ibv_device *device)
{
    (void)device;
    return process_settings() && is_mlx5();
}

/* As with libmlx5, any context has DEVX, whether it asks or not. */
EXPORT struct ibv_context *mlx5dv_open_device(struct ibv_device *device,
                                              struct mlx5dv_context_attr *attr)
{
    int error = require_mlx5();

    if (!error && attr && ((attr->flags & ~MLX5DV_CONTEXT_FLAGS_DEVX) || attr->comp_mask))
        error = refuse(EINVAL, "a context has no flag but that for DEVX, and no comp_mask");
    return error ? fail_null(-error) : ibv_open_device(device);
}

/* The device has none of the features that `flags` and the optional fields describe. */
EXPORT int mlx5dv_query_device(struct ibv_context *context, struct mlx5dv_context *attrs)
{
    (void)context;
    if (require_mlx5())
        return fail_with(EOPNOTSUPP);
    attrs->version = 0;
    attrs->flags = attrs->comp_mask = 0;
    return 0;
}

static int describe_ah(struct ah *ah, struct mlx5dv_ah *out)
{
    out->av = (struct mlx5_wqe_av *)ah->vector;
    out->comp_mask = 0;
    return 0;
}

static int describe_pd(struct ibv_pd *pd, struct mlx5dv_pd *out)
{
    out->pdn = pd_of(pd)->number;
    out->comp_mask = 0;
    return 0;
}

static int describe_device_memory(struct ibv_dm *dm, struct mlx5dv_dm *out)
{
    size_t length;

    out->buf = device_memory_bytes(dm, &length);
    out->length = length;
    out->comp_mask = 0;
    return 0;
}

EXPORT int mlx5dv_init_obj(struct mlx5dv_obj *obj, uint64_t types)
{
    int error = require_mlx5();

    if (!error && (types & ~(uint64_t)KNOWN_OBJECTS))
        error = refuse(EOPNOTSUPP, "mlx5dv_init_obj has no objects of type %#llx",
                       (unsigned long long)(types & ~(uint64_t)KNOWN_OBJECTS));
    if (!error && (types & MLX5DV_OBJ_QP))
        error = qp_check(obj->qp.in) ?: qp_expose(qp_of(obj->qp.in), obj->qp.out);
    if (!error && (types & MLX5DV_OBJ_CQ))
        error = cq_check(obj->cq.in) ?: cq_expose(cq_of(obj->cq.in), obj->cq.out);
    if (!error && (types & MLX5DV_OBJ_SRQ))
        error = srq_check(obj->srq.in) ?: srq_expose(srq_of(obj->srq.in), obj->srq.out);
    if (!error && (types & MLX5DV_OBJ_DM))
        error = describe_device_memory(obj->dm.in, obj->dm.out);
    if (!error && (types & MLX5DV_OBJ_AH))
        error = describe_ah(ah_of(obj->ah.in), obj->ah.out);
    if (!error && (types & MLX5DV_OBJ_PD))
        error = pd_check(obj->pd.in) ?: describe_pd(obj->pd.in, obj->pd.out);
    return verb_result(error);
}

/* Returns the size of an entry, or a negative errno. */
static int read_cq_request(const struct mlx5dv_cq_init_attr *attr)
{
    uint64_t mask = attr ? attr->comp_mask : 0;

    if (mask >= MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE << 1)
        return refuse(EINVAL, "comp_mask of an mlx5 CQ has unknown bits");
    if ((mask & MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE) ||
        ((mask & MLX5DV_CQ_INIT_ATTR_MASK_FLAGS) && attr->flags))
        return refuse(EOPNOTSUPP, "completions are neither compressed nor padded");

    long size = mask & MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE
                    ? attr->cqe_size
                    : strtol(secure_getenv("MLX5_CQE_SIZE") ?: "64", NULL, 10);

    if (size != MLX5_COMPLETION_SIZE && size != 2L * MLX5_COMPLETION_SIZE)
        return refuse(EINVAL, "cqe_size or MLX5_CQE_SIZE is 64 or 128, not %ld", size);
    return (int)size;
}

EXPORT struct ibv_cq_ex *mlx5dv_create_cq(struct ibv_context *context,
                                          struct ibv_cq_init_attr_ex *init,
                                          struct mlx5dv_cq_init_attr *attr)
{
    int size = require_mlx5() ?: read_cq_request(attr);
    struct ibv_cq_ex *ex = size < 0 ? fail_null(-size) : cq_create_extended(context, init);

    if (ex)
        container_of(ex, struct cq, ex)->has_wide_entries = size > MLX5_COMPLETION_SIZE;
    return ex;
}

static int check_qp_request(enum ibv_qp_type type, const struct mlx5dv_qp_init_attr *attr)
{
    uint64_t mask = attr ? attr->comp_mask : 0;
    uint32_t flags = mask & MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS ? attr->create_flags : 0;

    if (mask & ~(uint64_t)(MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS | MLX5DV_QP_INIT_ATTR_MASK_DC |
                           MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS))
        return refuse(EOPNOTSUPP, "a DCI has no streams");
    if ((mask & MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS) &&
        (attr->send_ops_flags & ~(uint64_t)(type == IBV_QPT_RC ? KEY_OPERATIONS : 0)))
        return refuse(EOPNOTSUPP, "the mlx5dv_wr_* operations are those of indirect keys, on RC");
    if (flags & ~KNOWN_QP_FLAGS)
        return refuse(EOPNOTSUPP, "an mlx5 QP has no create_flags %#x", flags & ~KNOWN_QP_FLAGS);
    if (flags == KNOWN_QP_FLAGS)
        return refuse(EINVAL, "create_flags both allow and disable scattering to the CQE");
    return 0;
}

EXPORT struct ibv_qp *mlx5dv_create_qp(struct ibv_context *context,
                                       struct ibv_qp_init_attr_ex *init,
                                       struct mlx5dv_qp_init_attr *attr)
{
    int error = require_mlx5() ?: check_qp_request(init->qp_type, attr);

    if (error)
        return fail_null(-error);
    if (attr && (attr->comp_mask & MLX5DV_QP_INIT_ATTR_MASK_DC))
        return dc_create(context, init, &attr->dc_init_attr);

    /* Operations of mlx5's alone make a QP extended too. */
    struct ibv_qp *qp = context_of(context)->verbs.create_qp_ex(context, init);

    if (qp && attr && (attr->comp_mask & MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS))
        qp_extend(qp_of(qp));
    return qp;
}
