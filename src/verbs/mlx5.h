/* --mlx5: what the rest of the face calls in mlx5/. mlx5/inside.h has the design. */
#pragma once

#include "verbs/buffer.h"
#include "verbs/context.h"

struct cq;
struct qp;
struct srq;

static inline bool is_mlx5(void)
{
    return unlikely(process_settings()->mlx5);
}

/* face.c: gives a face that does what `plain` does, and also serves exposed queues. */
const struct adapter_face *mlx5_face(const struct adapter_face *plain);

/* portable.c. These do nothing without --mlx5. */
void mlx5_install_ops(struct verbs_context *verbs);
void mlx5_install_cq_ops(struct ibv_cq_ex *ex);
void mlx5_install_batch_ops(struct ibv_qp_ex *ex);

/*
 * ring.c: follows libmlx5's MLX_*_ALLOC_TYPE. Returns false if ordinary memory will do. Otherwise
 * the buffer has huge pages, or no bytes if what is demanded cannot be had.
 */
bool mlx5_allocate_as_asked(struct buffer *buffer, enum buffer_owner owner, size_t size);
void mlx5_unmap(const struct buffer *buffer);

/* sends.c: how many slots a send queue needs, so that each block of its ring can have one. */
uint32_t mlx5_send_slots(const struct ibv_qp_init_attr_ex *init);

/* qp.c. These need all locks, and do nothing without --mlx5. */
void mlx5_take_in(struct qp *qp);  /* what the program has rung for, before the QP changes */
void mlx5_end_work(struct qp *qp); /* before its CQs are purged */
void mlx5_empty_qp(struct qp *qp);
void mlx5_stop_qp(struct qp *qp);

/* dc/qp.c: for a DC QP, with the lock. `modify` is what changes any other QP. */
typedef int qp_modifier(struct qp *qp, const struct ibv_qp_attr *attr, unsigned mask);
int mlx5_modify_dc(struct qp *qp, const struct ibv_qp_attr *attr, unsigned mask,
                   qp_modifier *modify);
void mlx5_query_dc(const struct qp *qp, struct ibv_qp_attr *attr);

/* devx/events.c, with the lock: an event of an object, and that of an armed CQ. */
void devx_raise(struct devx_object *object, enum ibv_event_type type);
void devx_raise_completion(struct devx_object *object);

/* For a QP, or an exposed queue, that is being destroyed. These need no lock. */
void mlx5_free_qp(struct qp *qp);
void mlx5_free_cq(struct cq *cq);
void mlx5_free_srq(struct srq *srq);
