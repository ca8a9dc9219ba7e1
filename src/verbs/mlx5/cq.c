/* An exposed CQ: writing its ring, and arming it by its doorbell. */
#include "verbs/mlx5/inside.h"

#include "mlx5/work.h"
#include "verbs/channel.h"

#include <stdlib.h>

#define HIDDEN    UINT32_MAX /* as a QP number */
#define NO_ARMING UINT32_MAX

/* In a ring of wide entries, the completion is the second half. */
static uint8_t *completion_at(const struct exposed_cq *exposed, uint32_t counter)
{
    return entry_ring_at(&exposed->ring, counter) + exposed->ring.stride - MLX5_COMPLETION_SIZE;
}

static struct cq_entry *entry_at(const struct exposed_cq *exposed, uint32_t counter)
{
    return &exposed->entries[counter & (exposed->ring.count - 1)];
}

static uint32_t count_since(const struct exposed_cq *exposed, uint32_t consumed)
{
    return (exposed->produced - consumed) & MLX5_CONSUMED_MASK;
}

/* A program that ignores overruns need not keep its record, so this may exceed the ring. */
static uint32_t count_unread(const struct exposed_cq *exposed)
{
    return count_since(exposed, mlx5_record_load(exposed->record, MLX5_RECORD_CONSUMED));
}

static struct mlx5_completion describe(const struct cq_entry *entry,
                                       const struct hca_completion *completion)
{
    const struct ibv_wc *wc = &entry->wc;
    struct mlx5_completion described = fw_completion_of(completion);

    if (!(wc->wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV)))
        described.immediate = wc->pkey_index;
    described.qpn = wc->qp_num;
    described.length = wc->byte_len;
    described.time = entry->time;
    described.has_grh = wc->wc_flags & IBV_WC_GRH;
    described.source_qpn = wc->src_qp;
    described.source_lid = wc->slid;
    described.service_level = wc->sl;
    described.path_bits = wc->dlid_path_bits;
    return described;
}

static void notify(struct cq *cq)
{
    if (cq->events.devx)
        devx_raise_completion(cq->events.devx);
    else
        channel_notify(cq);
}

void cq_publish(struct cq *cq, const struct hca_completion *completion, struct send_origin origin,
                uint32_t srq_number)
{
    struct exposed_cq *exposed = cq->exposed;
    const struct cq_entry *entry = cq_take(cq);
    struct mlx5_completion described = describe(entry, completion);

    if (!place_is_there(&exposed->given))
        return;
    if (!cq->ignores_overrun && count_unread(exposed) >= exposed->ring.count) {
        log_error("a CQ of %u entries overran, so its QPs fail: write the count of those that "
                  "you have read to its dbrec",
                  exposed->ring.count);
        cq_fail(cq, HCA_CAUSE_COMPLETION_LOST);
        return;
    }
    cq_take_doorbell(exposed);
    described.counter = origin.counter;
    described.opcode = origin.opcode;
    described.srq_number = srq_number;
    if (exposed->entries)
        *entry_at(exposed, exposed->produced) = *entry;
    mlx5_completion_encode(completion_at(exposed, exposed->produced), &described,
                           exposed->produced / exposed->ring.count);
    exposed->produced++;
    if (hca_completion_fires(completion, HCA_ARMED_SOLICITED))
        exposed->solicited_end = exposed->produced;
    if (hca_completion_fires(completion, cq->arming))
        notify(cq);
    watcher_expect_doorbell(cq->shard);
}

/*
 * The CQs of a UAR share one doorbell, where each would overwrite the last. But a program writes
 * the same word into the record first. We replace it there with one that it never writes.
 */
static bool take_arming_word(struct exposed_cq *exposed, uint64_t *rung)
{
    uint32_t *word = &exposed->record[MLX5_RECORD_ARMING];

    if (!place_is_there(&exposed->given) || __atomic_load_n(word, __ATOMIC_RELAXED) == NO_ARMING)
        return false;
    memcpy(rung, &(uint32_t){__atomic_exchange_n(word, NO_ARMING, __ATOMIC_ACQUIRE)},
           sizeof(*word));
    return true;
}

static bool take_own_doorbell(struct exposed_cq *exposed, uint64_t *rung)
{
    uint64_t *doorbell = &exposed->doorbells[MLX5_ARMING_AT / sizeof(*doorbell)];

    if (!exposed->cq->ibv.channel || !__atomic_load_n(doorbell, __ATOMIC_RELAXED))
        return false;
    *rung = __atomic_exchange_n(doorbell, 0, __ATOMIC_ACQUIRE);
    return true;
}

/* As on a card, entries that the program had not read when it rang raise the event at once. */
bool cq_take_doorbell(struct exposed_cq *exposed)
{
    struct cq *cq = exposed->cq;
    uint64_t rung = 0;

    if (!(exposed->given.record ? take_arming_word : take_own_doorbell)(exposed, &rung))
        return false;

    struct mlx5_arming arming = mlx5_arming_decode((const uint8_t *)&rung);
    uint32_t unwanted = arming.is_for_solicited ? exposed->produced - exposed->solicited_end : 0;

    if (cq->arming != HCA_ARMED)
        cq->arming = arming.is_for_solicited ? HCA_ARMED_SOLICITED : HCA_ARMED;
    cq->gauges->is_armed = true;
    if (count_since(exposed, arming.consumed) > unwanted)
        notify(cq);
    return true;
}

const struct cq_entry *cq_consume(struct exposed_cq *exposed)
{
    uint32_t unread = count_unread(exposed);

    for (unread = MIN(unread, exposed->ring.count); unread; unread--) {
        uint32_t counter = exposed->produced - unread;

        mlx5_record_store(exposed->record, MLX5_RECORD_CONSUMED,
                          (counter + 1) & MLX5_CONSUMED_MASK);
        if (entry_at(exposed, counter)->wc.qp_num != HIDDEN)
            return entry_at(exposed, counter);
    }
    return NULL;
}

void cq_hide_entries(struct exposed_cq *exposed, uint32_t qpn)
{
    uint32_t unread = exposed->entries ? count_unread(exposed) : 0;

    for (unread = MIN(unread, exposed->ring.count); unread; unread--)
        if (entry_at(exposed, exposed->produced - unread)->wc.qp_num == qpn)
            entry_at(exposed, exposed->produced - unread)->wc.qp_num = HIDDEN;
}

static void free_exposed(struct exposed_cq *exposed)
{
    buffer_free(&exposed->ring.own);
    free(exposed->entries);
    free(exposed);
}

void mlx5_free_cq(struct cq *cq)
{
    if (!cq->shard->is_inherited) {
        shard_enter(cq->shard);
        list_remove(&cq->exposed->node);
        shard_leave(cq->shard);
    }
    free_exposed(cq->exposed);
}

static int start(struct cq *cq)
{
    uint32_t count = round_up_to_power_of_two(cq->ibv.cqe + 1);

    if (cq->count)
        return refuse(EBUSY, "poll the CQ's entries before mlx5dv_init_obj");

    struct exposed_cq *exposed = exposed_allocate(sizeof(*exposed));

    if (!exposed)
        return -ENOMEM;
    exposed->cq = cq;
    exposed->record = exposed->own_record;
    list_init(&exposed->node);
    exposed->entries = calloc(count, sizeof(*exposed->entries));
    if (!exposed->entries ||
        !entry_ring_init(&exposed->ring, BUFFER_OF_CQ, count,
                         MLX5_COMPLETION_SIZE << cq->has_wide_entries) ||
        (cq->ibv.channel && watcher_add_cq(cq->shard, exposed))) {
        free_exposed(exposed);
        return -ENOMEM;
    }
    for (uint32_t i = 0; i < count; i++)
        mlx5_completion_clear(completion_at(exposed, i));
    cq->keeps_time = true;
    cq_install_ring_polls(cq);
    __atomic_store_n(&cq->exposed, exposed, __ATOMIC_RELEASE);
    return 0;
}

int cq_expose_at(struct cq *cq, const struct given_place *place, uint32_t count, uint32_t stride)
{
    struct exposed_cq *exposed = cq->exposed = exposed_allocate(sizeof(*exposed));

    if (!exposed)
        return -ENOMEM;
    exposed->cq = cq;
    exposed->given = *place;
    exposed->record = place->record;
    exposed->record[MLX5_RECORD_ARMING] = NO_ARMING;
    exposed->ring = (struct entry_ring){.bytes = place->bytes, .count = count, .stride = stride};
    list_init(&exposed->node);
    cq->keeps_time = true;
    return 0;
}

static int describe_ring(const struct cq *cq, struct mlx5dv_cq *out)
{
    out->buf = cq->exposed->ring.bytes;
    out->dbrec = cq->exposed->record;
    out->cqe_cnt = cq->exposed->ring.count;
    out->cqe_size = cq->exposed->ring.stride;
    out->cq_uar = cq->exposed->doorbells;
    out->cqn = cq->ibv.handle;
    out->comp_mask = 0;
    return 0;
}

int cq_expose(struct cq *cq, struct mlx5dv_cq *out)
{
    int error = verb_enter(&cq->shard);

    if (error)
        return error;
    error = cq->exposed ? 0 : start(cq);
    return verb_leave(cq->shard, error ?: describe_ring(cq, out));
}
