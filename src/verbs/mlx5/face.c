/* What the engine asks of exposed queues: receives, completions, and entries that send nothing. */
#include "verbs/mlx5/devx/devx.h"
#include "verbs/mlx5/keys.h"

static const struct adapter_face *plain;
static struct adapter_face face;

/* An XRC receive QP is not embedded in one. */
static struct qp *owner_of(struct hca_qp *engine)
{
    return engine->type == HCA_XRC_RECEIVE ? NULL : container_of(engine, struct qp, engine.hca);
}

static const struct hca_receive *claim_receive(struct hca_qp *engine, uint32_t srq_number)
{
    struct qp *qp = owner_of(engine);

    if (qp && qp->ibv.srq && srq_of(qp->ibv.srq)->exposed)
        shared_receives_take(srq_of(qp->ibv.srq));
    else if (qp && qp->exposed)
        receives_take(qp->exposed);
    return plain->hca.claim_receive(engine, srq_number);
}

/* Either may be NULL. */
struct destination {
    struct cq *cq;
    struct srq *srq;
};

static struct destination destination_of(struct hca_qp *engine,
                                         const struct hca_completion *completion)
{
    struct qp *qp = owner_of(engine);

    if (!qp) {
        struct srq *srq =
            shard_srq_find(container_of(engine->hca, struct shard, hca), completion->srq_number);

        return (struct destination){srq ? srq->cq : NULL, srq};
    }
    if (!hca_is_receive(completion))
        return (struct destination){cq_of(qp->ibv.send_cq), NULL};
    return (struct destination){cq_of(qp->ibv.recv_cq), qp->ibv.srq ? srq_of(qp->ibv.srq) : NULL};
}

static void add_to_cq(struct hca_qp *engine, const struct hca_completion *completion, struct cq *cq)
{
    plain->hca.complete(engine, completion);
    if (completion->operation == HCA_FACE_OPERATION && cq && !cq->has_overrun &&
        key_change_of(&send_slot_at(&owner_of(engine)->sends, completion->index)->send))
        cq_entry_at(cq, cq->count - 1)->wc.opcode = KEY_CHANGE_IN_CQ;
}

/* A completion has one field for both. */
static uint32_t tag_of(const struct qp *qp, const struct srq *srq)
{
    if (qp && qp->events.devx)
        return qp->events.devx->user_index;
    return srq ? srq->number ?: srq->ibv.handle : 0;
}

static void complete(struct hca_qp *engine, const struct hca_completion *completion)
{
    struct qp *qp = owner_of(engine);
    struct destination to = destination_of(engine, completion);
    struct send_origin origin = {0};

    if (qp && hca_is_receive(completion))
        origin.counter = qp->receives_completed++;
    if (!to.cq || !to.cq->exposed) {
        add_to_cq(engine, completion, to.cq);
        if (qp && qp->exposed)
            watcher_expect_doorbell(qp->shard);
        return;
    }

    /* The event must wait until the entry is in the ring. */
    enum hca_arming arming = to.cq->arming;

    to.cq->arming = HCA_UNARMED;
    add_to_cq(engine, completion, to.cq);
    to.cq->arming = arming;
    if (!to.cq->count)
        return;
    if (to.srq)
        origin.counter = cq_entry_at(to.cq, 0)->wc.wr_id;
    else if (!hca_is_receive(completion))
        origin = send_origin_of(qp, completion->index);
    cq_publish(to.cq, completion, origin, tag_of(qp, to.srq));
}

static enum hca_status execute(struct hca_qp *engine, uint32_t index)
{
    struct qp *qp = owner_of(engine);
    const struct key_change *change = key_change_of(&send_slot_at(&qp->sends, index)->send);

    return change ? key_change_execute(qp, change) : sends_execute(qp, index);
}

static void build_face(void)
{
    face = *plain;
    face.hca.claim_receive = claim_receive;
    face.hca.complete = complete;
    face.hca.execute = execute;
}

const struct adapter_face *mlx5_face(const struct adapter_face *given)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const struct adapter_face *unset = NULL;

    __atomic_compare_exchange_n(&plain, &unset, given, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
    pthread_once(&once, build_face);
    return &face;
}
