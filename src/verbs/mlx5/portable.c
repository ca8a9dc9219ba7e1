/* Portable verbs on exposed queues: they keep their order with the rings, and keep the records. */
#include "verbs/mlx5/keys.h"

/* Any thread that opens a device or makes a QP may set these, always to the same values. */
static struct {
    int (*_Atomic post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
    int (*_Atomic post_recv)(struct ibv_qp *, struct ibv_recv_wr *, struct ibv_recv_wr **);
    int (*_Atomic post_srq_recv)(struct ibv_srq *, struct ibv_recv_wr *, struct ibv_recv_wr **);
    int (*_Atomic poll_cq)(struct ibv_cq *, int, struct ibv_wc *);
    void (*_Atomic wr_start)(struct ibv_qp_ex *);
    int (*_Atomic wr_complete)(struct ibv_qp_ex *);
} plain;

/* Another thread may expose a queue at any time. */
#define is_exposed(queue) __atomic_load_n(&(queue)->exposed, __ATOMIC_ACQUIRE)

/* Before a post it takes the entries that come first, and after one it counts the new requests. */
static int settle_sends(struct ibv_qp *ibv_qp, int result)
{
    struct qp *qp = qp_of(ibv_qp);

    if (is_exposed(qp) && !qp->shard->is_inherited) {
        shard_enter(qp->shard);
        sends_take(qp->exposed);
        shard_leave(qp->shard);
    }
    return result;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr)
{
    if (qp_of(qp)->dc) {
        if (bad_wr)
            *bad_wr = wr;
        return verb_result(qp_refuse(qp_of(qp), EOPNOTSUPP, "a DCI takes only ibv_wr_* calls"));
    }
    settle_sends(qp, 0);
    return settle_sends(qp, plain.post_send(qp, wr, bad_wr));
}

static void wr_start(struct ibv_qp_ex *ex)
{
    settle_sends(&ex->qp_base, 0);
    plain.wr_start(ex);
}

static int wr_complete(struct ibv_qp_ex *ex)
{
    return settle_sends(&ex->qp_base, plain.wr_complete(ex));
}

static int post_recv(struct ibv_qp *ibv_qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    struct qp *qp = qp_of(ibv_qp);
    struct exposed_qp *exposed = is_exposed(qp);
    struct ibv_recv_wr *refused = NULL;

    if (!exposed || verb_enter(&qp->shard))
        return plain.post_recv(ibv_qp, wr, bad_wr);
    receives_take(exposed);
    shard_leave(qp->shard);

    int error = plain.post_recv(ibv_qp, wr, &refused);

    shard_enter(qp->shard);
    for (; wr != refused; wr = wr->next)
        mlx5_record_store(exposed->record, MLX5_RECORD_RECEIVES, ++exposed->receives_taken);
    if (error && bad_wr)
        *bad_wr = refused;
    return verb_leave(qp->shard, error);
}

static int post_srq_recv(struct ibv_srq *ibv_srq, struct ibv_recv_wr *wr,
                         struct ibv_recv_wr **bad_wr)
{
    struct srq *srq = srq_of(ibv_srq);

    if (is_exposed(srq) && !verb_enter(&srq->shard)) {
        shared_receives_take(srq);
        shard_leave(srq->shard);
    }
    return plain.post_srq_recv(ibv_srq, wr, bad_wr);
}

/* Enters the shard, and runs the engine unless the ring has an entry. */
static const struct cq_entry *begin_poll(struct cq *cq)
{
    struct shard *shard = cq_enter(cq);
    const struct cq_entry *entry = cq_consume(cq->exposed);

    shard_poll(shard, !entry);
    return entry ?: cq_consume(cq->exposed);
}

static int poll_ring(struct ibv_cq *ibv_cq, int wanted, struct ibv_wc *wcs)
{
    struct cq *cq = cq_of(ibv_cq);
    int taken = 0;

    if (!is_exposed(cq) || wanted <= 0 || cq->shard->is_inherited)
        return plain.poll_cq(ibv_cq, wanted, wcs);
    if (injected(poll_cq, ibv_cq->context, 0))
        return -errno;
    for (const struct cq_entry *entry = begin_poll(cq); entry;
         entry = taken < wanted ? cq_consume(cq->exposed) : NULL)
        wcs[taken++] = entry->wc;
    shard_leave_poll(cq->shard, taken);
    return taken;
}

static int poll_cq(struct ibv_cq *cq, int wanted, struct ibv_wc *wcs)
{
    int count = poll_ring(cq, wanted, wcs);

    for (int i = 0; i < count; i++)
        wcs[i].opcode = opcode_for_program(wcs[i].opcode);
    return count;
}

static enum ibv_wc_opcode read_opcode(struct ibv_cq_ex *ex)
{
    return opcode_for_program(container_of(ex, struct cq, ex)->current.wc.opcode);
}

void mlx5_install_cq_ops(struct ibv_cq_ex *ex)
{
    if (is_mlx5())
        ex->read_opcode = read_opcode;
}

static int next_poll(struct ibv_cq_ex *ex)
{
    struct cq *cq = container_of(ex, struct cq, ex);

    if (cq->shard->is_inherited)
        return EIO;

    const struct cq_entry *entry = begin_poll(cq);

    if (entry) {
        cq->current = *entry;
        ex->wr_id = entry->wc.wr_id;
        ex->status = entry->wc.status;
        strict_scramble(&cq->current.wc);
    }
    shard_leave_poll(cq->shard, entry);
    return entry ? 0 : ENOENT;
}

static int start_poll(struct ibv_cq_ex *ex, struct ibv_poll_cq_attr *attr)
{
    struct cq *cq = container_of(ex, struct cq, ex);

    if (attr && attr->comp_mask)
        return EINVAL;
    if (cq->shard->is_inherited)
        return EIO;
    if (injected(poll_cq, ex->context, 0))
        return errno;
    lock_acquire(&cq->batch_lock);

    int error = next_poll(ex);

    if (error)
        lock_release(&cq->batch_lock);
    return error;
}

void cq_install_ring_polls(struct cq *cq)
{
    if (!cq->is_extended)
        return;
    cq->ex.start_poll = start_poll;
    cq->ex.next_poll = next_poll;
}

void mlx5_install_batch_ops(struct ibv_qp_ex *ex)
{
    if (!is_mlx5())
        return;
    plain.wr_start = ex->wr_start;
    plain.wr_complete = ex->wr_complete;
    ex->wr_start = wr_start;
    ex->wr_complete = wr_complete;
}

void mlx5_install_ops(struct verbs_context *verbs)
{
    struct ibv_context_ops *ops = &verbs->context.ops;

    if (!is_mlx5())
        return;
    plain.post_send = ops->post_send;
    plain.post_recv = ops->post_recv;
    plain.post_srq_recv = ops->post_srq_recv;
    plain.poll_cq = ops->poll_cq;
    ops->post_send = post_send;
    ops->post_recv = post_recv;
    ops->post_srq_recv = post_srq_recv;
    ops->poll_cq = poll_cq;
}
