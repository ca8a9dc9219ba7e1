#include "verbs/srq.h"

#include "verbs/grouping.h"

#include <stdlib.h>

enum {
    XRC_NEEDS = IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
    KNOWN_MASK = IBV_SRQ_INIT_ATTR_RESERVED - 1,
};

static atomic_uint srq_count;

static int check_size(uint32_t depth, uint32_t max_sges)
{
    if (depth < 1 || depth > profile()->srq_wrs || max_sges > profile()->srq_sges)
        return refuse(EINVAL, "an SRQ holds 1 to %d receives of up to %d SGEs, not %u of %u",
                      profile()->srq_wrs, profile()->srq_sges, depth, max_sges);
    return 0;
}

static enum ibv_srq_type type_asked(const struct ibv_srq_init_attr_ex *init)
{
    return init->comp_mask & IBV_SRQ_INIT_ATTR_TYPE ? init->srq_type : IBV_SRQT_BASIC;
}

static int check_request(const struct ibv_srq_init_attr_ex *init)
{
    if (!profile()->srqs)
        return refuse(EOPNOTSUPP, "%s has no SRQs", profile()->name);
    if ((init->comp_mask & ~KNOWN_MASK) || !(init->comp_mask & IBV_SRQ_INIT_ATTR_PD) || !init->pd)
        return refuse(EINVAL, "an SRQ needs a PD, and no unknown bits in comp_mask");
    if (pd_check(init->pd))
        return -EINVAL;
    if (pd_check_device(init->pd))
        return -EIO;
    if (type_asked(init) == IBV_SRQT_BASIC)
        return 0;
    if (type_asked(init) == IBV_SRQT_TM)
        return tag_matching_check_request(init);
    if (type_asked(init) != IBV_SRQT_XRC)
        return refuse(EOPNOTSUPP, "there is no SRQ type %d", type_asked(init));
    if ((XRC_NEEDS & ~init->comp_mask) || !init->xrcd)
        return refuse(EINVAL, "an XRC SRQ needs a domain and a CQ");
    return cq_check_usable(init->cq, init->pd->context);
}

static void free_srq(struct srq *srq)
{
    if (srq)
        buffer_free(&srq->receives.buffer);
    free(srq);
    srq_count--;
}

static int join_domain(struct srq *srq, const struct ibv_srq_init_attr_ex *init)
{
    srq->xrcd = xrcd_of(init->xrcd);
    srq->cq = cq_of(init->cq);
    shard_enter_all(srq->shard);

    int error = shard_srq_add(srq->shard, srq, &srq->number);

    if (!error) {
        group_take_cq(srq->shard, srq->cq);
        srq->xrcd->users++;
        srq->cq->users++;
    }
    return verb_leave(srq->shard, error);
}

static void leave_domain(struct srq *srq)
{
    if (!srq->shard->is_inherited) {
        shard_enter_all(srq->shard);
        shard_srq_remove(srq->shard, srq->number);
        cq_purge_srq(srq->cq, &srq->receives);
        shard_leave(srq->shard);
    }
    srq->xrcd->users--;
    srq->cq->users--;
}

static int set_up(struct srq *srq, struct shard *shard, const struct ibv_srq_init_attr_ex *init)
{
    int error = receive_queue_init(&srq->receives, init->pd, BUFFER_OF_SRQ, init->attr.max_wr,
                                   init->attr.max_sge);

    srq->ibv.context = init->pd->context;
    srq->ibv.srq_context = init->srq_context;
    srq->ibv.pd = init->pd;
    srq->shard = shard;
    if (error || type_asked(init) == IBV_SRQT_BASIC)
        return error;
    return type_asked(init) == IBV_SRQT_XRC ? join_domain(srq, init)
                                            : tag_matching_start(srq, init);
}

static struct ibv_srq *create_srq(struct ibv_context *context, struct ibv_srq_init_attr_ex *init)
{
    struct shard *shard = verb_shard();

    if (!shard || injected(create_srq, context, 0))
        return NULL;

    if (is_mlx5() && !init->attr.max_wr)
        init->attr.max_wr = 1; /* libmlx5 rounds it up */

    int error = check_request(init) ?: check_size(init->attr.max_wr, init->attr.max_sge);

    if (error || (error = quota_take(&srq_count, profile()->srqs, "SRQs")))
        return fail_null(-error);

    struct srq *srq = calloc(1, sizeof(*srq));

    error = srq ? set_up(srq, shard, init) : -ENOMEM;
    if (error) {
        free_srq(srq);
        return fail_null(-error);
    }
    srq->gauges = queue_enrol(shard, QUEUE_SRQ, context, srq, srq->receives.depth);
    srq->receives.posted_gauge = &srq->gauges->entries;
    srq->gauges->pd = pd_of(init->pd)->number;
    srq->gauges->is_xrc = srq->xrcd;
    srq->ibv.handle = srq->gauges->number;
    srq->handle = handle_seen_in(&srq->ibv);
    pd_of(init->pd)->users++;
    init->attr.max_sge = srq->receives.max_sges;
    log_call("ibv_create_srq: SRQ %u of %u receives", srq->ibv.handle, srq->receives.depth);
    return strict_made("SRQ", &srq->ibv);
}

EXPORT struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *srq_init_attr)
{
    struct ibv_srq_init_attr_ex init = {
        .srq_context = srq_init_attr->srq_context,
        .attr = srq_init_attr->attr,
        .comp_mask = IBV_SRQ_INIT_ATTR_PD,
        .pd = pd,
    };
    struct ibv_srq *srq = create_srq(pd->context, &init);

    srq_init_attr->attr = init.attr;
    return srq;
}

EXPORT int ibv_destroy_srq(struct ibv_srq *ibv_srq)
{
    struct srq *srq = srq_of(ibv_srq);
    struct pd *pd = pd_of(ibv_srq->pd);

    if (srq_check(ibv_srq))
        return fail_with(ENOENT);
    if (srq->users)
        return verb_result(refuse(EBUSY, "a QP still uses the SRQ"));
    strict_gone(ibv_srq);
    log_call("ibv_destroy_srq: SRQ %u", srq->ibv.handle);
    if (is_tracking() && !verb_enter(&srq->shard)) {
        strict_empty_receives(&srq->receives);
        shard_leave(srq->shard);
    }
    queue_withdraw(srq->shard, srq->gauges);
    if (srq->xrcd)
        leave_domain(srq);
    if (srq->tags)
        tag_matching_stop(srq);
    if (!srq->shard->is_inherited)
        async_forget(ibv_srq->context, &srq->events);
    if (srq->exposed)
        mlx5_free_srq(srq);
    free_srq(srq);
    pd->users--;
    return 0;
}

/* `resized` is the queue to move into, or NULL. */
static int modify(struct srq *srq, struct receive_queue *resized, const uint32_t *new_limit)
{
    uint32_t depth = resized ? resized->depth : srq->receives.depth;
    uint32_t limit = new_limit ? *new_limit : srq->limit;

    if (limit > depth)
        return refuse(EINVAL, "a limit of %u is above the SRQ's %u receives", limit, depth);

    int error = resized ? receive_queue_move(&srq->receives, resized) : 0;

    if (error)
        return error;
    srq->limit = limit;
    srq->gauges->depth = depth;
    return 0;
}

EXPORT int ibv_modify_srq(struct ibv_srq *ibv_srq, struct ibv_srq_attr *attr, int mask)
{
    struct srq *srq = srq_of(ibv_srq);
    struct receive_queue spare = {0}, *resized = mask & IBV_SRQ_MAX_WR ? &spare : NULL;
    const uint32_t *limit = mask & IBV_SRQ_LIMIT ? &attr->srq_limit : NULL;
    int error = 0;

    if (srq_check(ibv_srq) ||
        (resized && profile_require(FEATURE_SRQ_RESIZING, "way to resize an SRQ")))
        error = -EINVAL;
    else if (mask & ~(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT))
        error = refuse(EINVAL, "mask %#x of an SRQ has unknown bits", mask);
    else if (resized)
        error = check_size(attr->max_wr, 0)
                    ?: receive_queue_init(resized, ibv_srq->pd, BUFFER_OF_SRQ, attr->max_wr,
                                          srq->receives.max_sges);
    if (!error)
        error = verb_enter(&srq->shard) ?: verb_leave(srq->shard, modify(srq, resized, limit));
    buffer_free(&spare.buffer);
    return verb_result(error);
}

EXPORT int ibv_query_srq(struct ibv_srq *ibv_srq, struct ibv_srq_attr *attr)
{
    struct srq *srq = srq_of(ibv_srq);
    int error = srq_check(ibv_srq) ? -EINVAL : verb_enter(&srq->shard);

    if (error)
        return verb_result(error);
    *attr = (struct ibv_srq_attr){srq->receives.depth, srq->receives.max_sges, srq->limit};
    return verb_leave(srq->shard, 0);
}

static int get_number(struct ibv_srq *srq, uint32_t *number)
{
    if (!srq_of(srq)->xrcd && !is_mlx5())
        return verb_result(refuse(EOPNOTSUPP, "only an XRC SRQ has a number"));
    *number = srq_of(srq)->xrcd ? srq_of(srq)->number : srq->handle;
    return 0;
}

static int post(struct ibv_srq *ibv_srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    struct srq *srq = srq_of(ibv_srq);
    int error =
        injected(post_srq_recv, ibv_srq->context, 0) ?: verb_enter(&srq->shard) ?: verb_leave(srq->shard, receive_queue_post(&srq->receives, &wr));

    if (unlikely(error) && bad_wr)
        *bad_wr = wr;
    return verb_result(error);
}

const struct hca_receive *srq_claim(struct srq *srq)
{
    const struct hca_receive *receive = receive_queue_claim(&srq->receives);

    if (unlikely(srq->receives.posted_count < srq->limit)) {
        srq->limit = 0;
        async_post(srq->ibv.context,
                   &(struct ibv_async_event){.element.srq = &srq->ibv,
                                             .event_type = IBV_EVENT_SRQ_LIMIT_REACHED});
    }
    return receive;
}

void srq_install_ops(struct verbs_context *verbs)
{
    verbs->context.ops.post_srq_recv = post;
    verbs->create_srq_ex = create_srq;
    verbs->get_srq_num = get_number;
    tag_matching_install_ops(verbs);
}
