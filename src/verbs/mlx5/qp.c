/* The life of an exposed QP, and where a DC QP takes part in it. */
#include "verbs/mlx5/dc/dc.h"

#include <stdlib.h>

enum { BLUEFLAME_SIZE = 256, DOORBELL_PAGE = 4096 };

/* Nobody reads it: a program has written the record by the time that it rings here. */
static _Alignas(DOORBELL_PAGE) uint8_t doorbell_page[DOORBELL_PAGE];

static size_t size_of_copies(const struct exposed_qp *exposed)
{
    return (size_t)exposed->sends.count * MLX5_BLOCK + MLX5_MAX_ENTRY_SIZE;
}

static void free_exposed(struct exposed_qp *exposed)
{
    buffer_free(&exposed->sends.own);
    buffer_free(&exposed->receives.own);
    free(exposed->origins);
    free(exposed->copies);
    free(exposed->lists);
    free(exposed);
}

static uint32_t count_receives(const struct qp *qp)
{
    return qp->receives.depth ? round_up_to_power_of_two(qp->receives.depth) : 0;
}

static bool allocate_copies(struct exposed_qp *exposed, const struct qp *qp)
{
    exposed->origins = calloc(qp->sends.mask + 1, sizeof(*exposed->origins));
    exposed->copies = calloc(1, size_of_copies(exposed));
    exposed->lists = calloc(size_of_copies(exposed) / MLX5_UNIT, sizeof(*exposed->lists));
    return exposed->origins && exposed->copies && exposed->lists;
}

/* It grants nothing but local reading. */
static bool register_copies(struct exposed_qp *exposed, const struct qp *qp)
{
    struct hca_key *key = exposed->copies_key = shard_key_create(qp->shard, HCA_KEY_REGION);

    if (!key)
        return false;
    key->pd = qp->engine.hca.shared->pd;
    key->base = (uintptr_t)exposed->copies;
    key->length = size_of_copies(exposed);
    hca_key_publish(key);
    return true;
}

/* The counts go on from the portable requests so far. */
static void start_counting(struct exposed_qp *exposed, const struct qp *qp)
{
    exposed->blocks_taken = exposed->requests_counted = qp->sends.freed;
    mlx5_record_store(exposed->record, MLX5_RECORD_SENDS, exposed->blocks_taken);
    sends_count_portable(exposed);
    exposed->receives_taken = qp->ibv.srq ? 0
                                          : qp->receives_completed + qp->receives.posted_count +
                                                qp->engine.hca.responder.has_receive;
    mlx5_record_store(exposed->record, MLX5_RECORD_RECEIVES, exposed->receives_taken);
}

/* For one that has its rings. Frees it on failure. */
static int attach(struct exposed_qp *exposed, struct qp *qp)
{
    exposed->qp = qp;
    if (!allocate_copies(exposed, qp) || !register_copies(exposed, qp) ||
        watcher_add_qp(qp->shard, exposed)) {
        if (exposed->copies_key)
            shard_key_destroy(qp->shard, exposed->copies_key);
        free_exposed(exposed);
        return -ENOMEM;
    }
    start_counting(exposed, qp);
    __atomic_store_n(&qp->exposed, exposed, __ATOMIC_RELEASE);
    return 0;
}

static int start(struct qp *qp)
{
    struct exposed_qp *exposed = exposed_allocate(sizeof(*exposed));

    if (!exposed)
        return -ENOMEM;
    exposed->record = exposed->own_record;
    if (entry_ring_init(&exposed->sends, BUFFER_OF_QP, qp->sends.mask + 1, MLX5_BLOCK) &&
        entry_ring_init(&exposed->receives, BUFFER_OF_QP, count_receives(qp),
                        mlx5_receive_stride(qp->receives.max_sges)))
        return attach(exposed, qp);
    free_exposed(exposed);
    return -ENOMEM;
}

int qp_expose_at(struct qp *qp, const struct given_place *place, uint32_t send_blocks,
                 uint32_t receive_stride)
{
    struct exposed_qp *exposed = exposed_allocate(sizeof(*exposed));
    uint32_t receives = count_receives(qp);

    if (!exposed)
        return -ENOMEM;
    exposed->given = *place;
    exposed->record = place->record;
    exposed->receives =
        (struct entry_ring){.bytes = place->bytes, .count = receives, .stride = receive_stride};
    exposed->sends = (struct entry_ring){.bytes = place->bytes + (size_t)receives * receive_stride,
                                         .count = send_blocks,
                                         .stride = MLX5_BLOCK};
    qp->sends.mask = MAX(send_blocks, 1) - 1; /* an entry takes a block at least */
    return attach(exposed, qp);
}

static int describe(struct exposed_qp *exposed, struct mlx5dv_qp *out)
{
    out->dbrec = exposed->record;
    out->sq.buf = exposed->sends.bytes;
    out->sq.wqe_cnt = exposed->sends.count;
    out->sq.stride = exposed->sends.stride;
    out->rq.buf = exposed->receives.bytes;
    out->rq.wqe_cnt = exposed->receives.count;
    out->rq.stride = exposed->receives.stride;
    out->bf.reg = doorbell_page + BLUEFLAME_AT;
    out->bf.size = BLUEFLAME_SIZE;
    out->comp_mask = 0;
    return 0;
}

int qp_expose(struct qp *qp, struct mlx5dv_qp *out)
{
    if (qp->type == HCA_XRC_SEND || qp->type == HCA_XRC_RECEIVE)
        return qp_refuse(qp, EOPNOTSUPP, "an XRC QP has no rings in the card's format");

    int error = verb_enter_all(qp->shard);

    if (error)
        return error;
    error = qp->exposed ? 0 : start(qp);
    return verb_leave(qp->shard, error ?: describe(qp->exposed, out));
}

void mlx5_take_in(struct qp *qp)
{
    if (!qp->exposed)
        return;
    sends_take(qp->exposed);
    watcher_expect_doorbell(qp->shard);
}

void mlx5_end_work(struct qp *qp)
{
    mlx5_take_in(qp);
    if (qp->dc)
        dc_empty(qp->dc);
}

void mlx5_empty_qp(struct qp *qp)
{
    struct ibv_cq *cqs[] = {qp->ibv.send_cq, qp->ibv.recv_cq};

    for (size_t i = 0; i < ARRAY_SIZE(cqs); i++)
        if (cqs[i] && cq_of(cqs[i])->exposed)
            cq_hide_entries(cq_of(cqs[i])->exposed, qp->ibv.qp_num);
    qp->receives_completed = 0;
    if (!qp->exposed)
        return;
    qp->exposed->requests_counted = qp->exposed->blocks_taken = qp->exposed->receives_taken = 0;
    if (!place_is_there(&qp->exposed->given))
        return;
    mlx5_record_store(qp->exposed->record, MLX5_RECORD_SENDS, 0);
    mlx5_record_store(qp->exposed->record, MLX5_RECORD_RECEIVES, 0);
}

void mlx5_stop_qp(struct qp *qp)
{
    if (qp->dc)
        dc_stop(qp->dc);
    if (!qp->exposed)
        return;
    list_remove(&qp->exposed->node);
    shard_key_destroy(qp->shard, qp->exposed->copies_key);
}

void mlx5_free_qp(struct qp *qp)
{
    if (qp->exposed)
        free_exposed(qp->exposed);
    dc_free(qp->dc);
    batch_free_calls(qp);
}
