/* The calls that carry a command, and which commands each takes. */
#include "verbs/mlx5/devx/devx.h"

#include "verbs/limits.h"

#include <stdlib.h>

static const struct fw_service services[] = {
    {FW_QUERY_HCA_CAP, DEVX_GENERAL, devx_query_capabilities},
    {FW_QUERY_LAG, DEVX_GENERAL, devx_query_bonding},
    {FW_CREATE_MKEY, DEVX_CREATE, devx_create_key},
    {FW_CREATE_CQ, DEVX_CREATE, devx_create_cq},
    {FW_CREATE_RMP, DEVX_CREATE, devx_create_rmp},
    {FW_CREATE_QP, DEVX_CREATE, devx_create_qp},
    {FW_CREATE_DCT, DEVX_CREATE, devx_create_dct},
    {FW_RST2INIT_QP, DEVX_MODIFY, devx_modify_qp},
    {FW_INIT2INIT_QP, DEVX_MODIFY, devx_modify_qp},
    {FW_INIT2RTR_QP, DEVX_MODIFY, devx_modify_qp},
    {FW_RTR2RTS_QP, DEVX_MODIFY, devx_modify_qp},
    {FW_RTS2RTS_QP, DEVX_MODIFY, devx_modify_qp},
    {FW_SQERR2RTS_QP, DEVX_MODIFY, devx_modify_qp},
    {FW_2ERR_QP, DEVX_MODIFY, devx_modify_qp},
    {FW_2RST_QP, DEVX_MODIFY, devx_modify_qp},
    {FW_QUERY_QP, DEVX_QUERY, devx_query_qp},
    {0},
};

/* All that can be changed or queried is QPs. */
static bool admit(struct fw_command *command)
{
    static const char *const names[] = {"general_cmd", "obj_create", "obj_modify", "obj_query"};
    const struct devx_call *call = devx_call_of(command);

    if (command->detail != call->entrance)
        return fw_refuse(command, FW_BAD_OPCODE, "it belongs in mlx5dv_devx_%s",
                         names[command->detail]);
    if (call->entrance >= DEVX_MODIFY && (!call->qp || call->qp->qp_num != fw_number(command)))
        return fw_refuse(command, FW_BAD_RESOURCE, "QP %#x is not the object of the call",
                         fw_number(command));
    return true;
}

/* Returns 0 or a negative errno. As in Linux, -EREMOTEIO means that the output has a status. */
static int execute(struct devx_call *call, const void *in, size_t in_size, void *out,
                   size_t out_size)
{
    struct fw_command command;

    if (!fw_command_start(&command, call, in_size, out_size))
        return refuse(EINVAL, "a command cannot have %zu bytes in and %zu out", in_size, out_size);
    command.is_devx = true;
    memcpy(command.in, in, in_size);
    fw_interpret(&command, services, admit);
    memcpy(out, command.out, out_size);
    fw_command_end(&command);
    return command.status ? -EREMOTEIO : 0;
}

EXPORT int mlx5dv_devx_general_cmd(struct ibv_context *context, const void *in, size_t inlen,
                                   void *out, size_t outlen)
{
    struct devx_call call = {.entrance = DEVX_GENERAL, .context = context};

    return verb_result(require_mlx5() ?: context_check(context) ?: execute(&call, in, inlen, out, outlen));
}

EXPORT struct mlx5dv_devx_obj *mlx5dv_devx_obj_create(struct ibv_context *context, const void *in,
                                                      size_t inlen, void *out, size_t outlen)
{
    struct devx_object *object = calloc(1, sizeof(*object));
    int error = object ? devx_object_start(object, context) : -ENOMEM;

    if (error) {
        free(object);
        return fail_null(-error);
    }

    struct devx_call call = {DEVX_CREATE, context, object->shard, object, NULL};

    error = execute(&call, in, inlen, out, outlen);
    if (!error)
        return (struct mlx5dv_devx_obj *)object;
    devx_object_destroy(object);
    return fail_null(-error);
}

EXPORT int mlx5dv_devx_obj_destroy(struct mlx5dv_devx_obj *obj)
{
    return devx_object_destroy((struct devx_object *)obj);
}

static struct devx_call call_on_object(enum devx_entrance entrance, struct mlx5dv_devx_obj *obj)
{
    struct devx_object *object = (struct devx_object *)obj;

    return (struct devx_call){entrance, object->context, object->shard, object,
                              object->kind == DEVX_QP ? object->qp : NULL};
}

EXPORT int mlx5dv_devx_obj_modify(struct mlx5dv_devx_obj *obj, const void *in, size_t inlen,
                                  void *out, size_t outlen)
{
    struct devx_call call = call_on_object(DEVX_MODIFY, obj);

    return verb_result(verb_check_fork(call.shard) ?: execute(&call, in, inlen, out, outlen));
}

EXPORT int mlx5dv_devx_obj_query(struct mlx5dv_devx_obj *obj, const void *in, size_t inlen,
                                 void *out, size_t outlen)
{
    struct devx_call call = call_on_object(DEVX_QUERY, obj);

    return verb_result(verb_check_fork(call.shard) ?: execute(&call, in, inlen, out, outlen));
}

static int execute_on_qp(enum devx_entrance entrance, struct ibv_qp *qp, const void *in,
                         size_t in_size, void *out, size_t out_size)
{
    struct devx_call call = {entrance, qp->context, qp_of(qp)->shard, NULL, qp};

    return require_mlx5() ?: qp_check(qp) ?: verb_check_fork(call.shard) ?: execute(&call, in, in_size, out, out_size);
}

EXPORT int mlx5dv_devx_qp_modify(struct ibv_qp *qp, const void *in, size_t inlen, void *out,
                                 size_t outlen)
{
    return verb_result(execute_on_qp(DEVX_MODIFY, qp, in, inlen, out, outlen));
}

EXPORT int mlx5dv_devx_qp_query(struct ibv_qp *qp, const void *in, size_t inlen, void *out,
                                size_t outlen)
{
    return verb_result(execute_on_qp(DEVX_QUERY, qp, in, inlen, out, outlen));
}

EXPORT int mlx5dv_devx_query_eqn(struct ibv_context *context, uint32_t vector, uint32_t *eqn)
{
    int error = require_mlx5();

    (void)context;
    if (!error && vector >= LIMIT_COMP_VECTORS)
        error = refuse(EINVAL, "there is no completion vector %u", vector);
    if (!error)
        *eqn = DEVX_FIRST_EQ + vector;
    return verb_result(error);
}
