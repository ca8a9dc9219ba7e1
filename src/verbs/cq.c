/* Completion queues: their life, polling and arming. */
#include "verbs/cq.h"

#include "verbs/channel.h"
#include "verbs/limits.h"

#include <stdlib.h>

static atomic_uint cq_count;

static int check_size(int64_t entries)
{
    if (entries < 1 || entries > profile()->cqes)
        return refuse(EINVAL, "a CQ holds 1 to %d entries, not %lld", profile()->cqes,
                      (long long)entries);
    return 0;
}

static int check_request(const struct ibv_cq_init_attr_ex *init)
{
    if (init->comp_vector >= LIMIT_COMP_VECTORS)
        return refuse(EINVAL, "there is no completion vector %d", (int)init->comp_vector);
    if (init->channel && channel_of(init->channel)->shard->is_inherited)
        return refuse(EIO, "the completion channel was made before a fork");
    return check_size(init->cqe);
}

static int allocate_ring(struct buffer *buffer, struct ibv_pd *parent_domain, uint32_t entries)
{
    return buffer_allocate(buffer, parent_domain, BUFFER_OF_CQ, BUFFER_COMPLETIONS,
                           entries * sizeof(struct cq_entry));
}

struct cq *cq_create(struct ibv_context *context, const struct ibv_cq_init_attr_ex *init)
{
    struct shard *shard = verb_shard();

    if (!shard)
        return NULL;

    int error = injected(create_cq, context, 0) ?: check_request(init) ?: quota_take(&cq_count, profile()->cqs, "CQs");

    if (error)
        return fail_null(-error);

    struct cq *cq = calloc(1, sizeof(*cq));

    if (!cq || allocate_ring(&cq->buffer, init->parent_domain, init->cqe)) {
        free(cq);
        cq_count--;
        return fail_null(ENOMEM);
    }
    cq->ibv.context = context;
    cq->ibv.channel = init->channel;
    cq->ibv.cq_context = init->cq_context;
    cq->ibv.cqe = init->cqe;
    pthread_mutex_init(&cq->ibv.mutex, NULL);
    pthread_cond_init(&cq->ibv.cond, NULL);
    cq->shard = shard;
    cq->is_observed = is_observed();
    cq->parent_domain = init->parent_domain;
    list_init(&cq->qps);
    list_init(&cq->channel_node);
    if (cq->parent_domain)
        pd_of(cq->parent_domain)->users++;
    context_of(context)->users++;
    cq->gauges = queue_enrol(shard, QUEUE_CQ, context, cq, init->cqe);
    cq->ibv.handle = cq->gauges->number;
    cq->handle = handle_seen_in(&cq->ibv);
    if (init->channel)
        channel_add_cq(cq);
    log_call("ibv_create_cq: CQ %u of %d entries", cq->ibv.handle, cq->ibv.cqe);
    return strict_made("CQ", cq);
}

EXPORT struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                                    struct ibv_comp_channel *channel, int comp_vector)
{
    struct ibv_cq_init_attr_ex init = {
        .cqe = cqe, .cq_context = cq_context, .channel = channel, .comp_vector = comp_vector};
    struct cq *cq = cq_create(context, &init);

    return cq ? &cq->ibv : NULL;
}

EXPORT int ibv_destroy_cq(struct ibv_cq *ibv_cq)
{
    struct cq *cq = cq_of(ibv_cq);

    if (cq_check(ibv_cq))
        return fail_with(ENOENT);
    if (cq->users)
        return verb_result(refuse(EBUSY, "a QP or an SRQ still uses the CQ"));
    strict_gone(cq);
    log_call("ibv_destroy_cq: CQ %u", ibv_cq->handle);
    if (cq->moderation.count && !cq->shard->is_inherited) {
        struct shard *shard = shard_enter_at(&cq->shard);

        moderation_forget(cq);
        shard_leave(shard);
    }
    if (cq->exposed)
        mlx5_free_cq(cq);
    queue_withdraw(cq->shard, cq->gauges);
    if (ibv_cq->channel)
        channel_remove_cq(cq);
    if (!cq->shard->is_inherited)
        async_forget(ibv_cq->context, &cq->events);
    buffer_free(&cq->buffer);
    if (cq->parent_domain)
        pd_of(cq->parent_domain)->users--;
    context_of(ibv_cq->context)->users--;
    free(cq->chains);
    free(cq);
    cq_count--;
    return 0;
}

/* Leaves the old ring in `ring`. */
static int move_entries(struct cq *cq, struct buffer *ring, uint32_t size)
{
    struct buffer old = cq->buffer;

    if (cq->exposed)
        return refuse(EOPNOTSUPP, "a CQ whose ring the program reads cannot be resized");
    cq_close_holes(cq);
    if (size < cq->count)
        return refuse(EINVAL, "a CQ with %u entries cannot shrink to %u", cq->count, size);
    for (uint32_t age = 0; age < cq->count; age++)
        ((struct cq_entry *)ring->bytes)[age] = *cq_entry_at(cq, age);
    cq->buffer = *ring;
    cq->oldest = 0;
    cq->ibv.cqe = cq->gauges->depth = size;
    *ring = old;
    return 0;
}

EXPORT int ibv_resize_cq(struct ibv_cq *ibv_cq, int cqe)
{
    struct cq *cq = cq_of(ibv_cq);
    struct buffer ring;
    int error = cq_check(ibv_cq) ?: check_size(cqe) ?: allocate_ring(&ring, cq->parent_domain, cqe);

    if (error)
        return verb_result(error);
    error = verb_enter(&cq->shard) ?: verb_leave(cq->shard, move_entries(cq, &ring, cqe));
    buffer_free(&ring);
    return verb_result(error);
}

int cq_check_usable(struct ibv_cq *cq, struct ibv_context *context)
{
    if (!cq || cq_check(cq) || context_of(cq->context)->device != context_of(context)->device)
        return refuse(EINVAL, "a CQ is missing, or is on another device");
    if (cq_of(cq)->shard->is_inherited)
        return refuse(EIO, "the CQ was made before a fork");
    return 0;
}

OUT_OF_LINE void cq_note_taken(struct cq *cq, const struct cq_entry *entry)
{
    if (cq->is_observed)
        strict_entry_taken(cq, entry);
    if (cq->chains)
        cq_chained_entry_taken(cq);
}

RARE bool cq_overrun(struct cq *cq)
{
    if (!cq->has_overrun && cq->gauges->holes) {
        cq_close_holes(cq);
        return true;
    }
    if (cq->ignores_overrun) {
        cq_take(cq);
        return true;
    }
    if (cq->has_overrun)
        return false;
    log_error("a CQ of %d entries overran, so its QPs fail: poll sooner, or make it larger",
              cq->ibv.cqe);
    cq_fail(cq, HCA_CAUSE_COMPLETION_LOST);
    return false;
}

void cq_fail(struct cq *cq, enum hca_cause cause)
{
    cq->has_overrun = cq->gauges->has_failed = true;
    async_post(cq->ibv.context,
               &(struct ibv_async_event){.element.cq = &cq->ibv, .event_type = IBV_EVENT_CQ_ERR});
    list_for_each (node, &cq->qps)
        hca_qp_fail_soon(container_of(node, struct cq_user, node)->qp, cause);
}

static ALWAYS_INLINE int take_completions(struct cq *cq, struct shard *shard, int wanted,
                                          struct ibv_wc *wcs)
{
    int taken = 0;

    cq_gather(cq, shard, wanted);
    while (taken < wanted && cq->count)
        wcs[taken++] = cq_take(cq)->wc;
    return taken;
}

static OUT_OF_LINE int poll_after_yield(struct cq *cq, int wanted, struct ibv_wc *wcs)
{
    return cq_leave_second_look(cq, take_completions(cq, cq_enter(cq), wanted, wcs));
}

static int poll_cq(struct ibv_cq *ibv_cq, int wanted, struct ibv_wc *wcs)
{
    struct cq *cq = cq_of(ibv_cq);
    int error = unlikely(wanted < 0) ? -EINVAL : injected(poll_cq, ibv_cq->context, 0) ?: verb_check_fork(cq->shard);

    if (unlikely(error))
        return -fail_with(-error);

    struct shard *shard = cq_enter(cq);
    int taken = take_completions(cq, shard, wanted, wcs);

    return unlikely(shard_leave_poll(shard, taken)) ? poll_after_yield(cq, wanted, wcs) : taken;
}

static int arm(struct ibv_cq *ibv_cq, int solicited_only)
{
    struct cq *cq = cq_of(ibv_cq);
    int error = injected(req_notify_cq, ibv_cq->context, 0) ?: verb_enter(&cq->shard);

    if (error)
        return verb_result(error);
    if (ibv_cq->channel) {
        if (cq->arming != HCA_ARMED)
            cq->arming = solicited_only ? HCA_ARMED_SOLICITED : HCA_ARMED;
        cq->gauges->is_armed = true;
        shard_expect_sleep(cq->shard);
    }
    return verb_leave(cq->shard, 0);
}

void cq_install_ops(struct verbs_context *verbs)
{
    verbs->context.ops.poll_cq = poll_cq;
    verbs->context.ops.req_notify_cq = arm;
    verbs->modify_cq = moderation_modify;
    verbs->create_cq_ex = cq_create_extended;
}
