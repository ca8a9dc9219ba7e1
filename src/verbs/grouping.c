#include "verbs/grouping.h"

#include <stdlib.h>

/* So often must a CQ's one poller find that another thread has polled its shard in between. */
#define CLASHES_FOR_MOVE 16

#define FIRST_DELAY (200 * MICROSECOND)
#define LAST_DELAY  (10 * SECOND)

static void take_queue(struct shard *shard, struct shard *_Atomic *place, bool is_used)
{
    if (!is_used)
        *place = shard;
    else if (*place != shard)
        adapter_unite(shard->adapter);
}

void group_take_cq(struct shard *shard, struct cq *cq)
{
    if (cq->shard != shard)
        moderation_end_wait(cq);
    take_queue(shard, &cq->shard, cq->users);
}

static struct shard *shard_of_queues(const struct ibv_qp *qp)
{
    if (cq_of(qp->send_cq)->users)
        return cq_of(qp->send_cq)->shard;
    if (qp->recv_cq && cq_of(qp->recv_cq)->users)
        return cq_of(qp->recv_cq)->shard;
    return qp->srq && srq_of(qp->srq)->users ? srq_of(qp->srq)->shard : NULL;
}

void group_place_qp(struct qp *qp)
{
    const struct ibv_qp *ibv = &qp->ibv;
    const void *user = (void *)pd_of(ibv->pd)->parent.td ?: __builtin_thread_pointer();
    struct shard *shard = adapter_shard_with_number(
        shard_of_queues(ibv) ?: adapter_shard_for(qp->shard->adapter, user));

    qp->shard = shard;
    group_take_cq(shard, cq_of(ibv->send_cq));
    if (ibv->recv_cq)
        group_take_cq(shard, cq_of(ibv->recv_cq));
    if (ibv->srq)
        take_queue(shard, &srq_of(ibv->srq)->shard, srq_of(ibv->srq)->users);
}

/* A group as it is being found. A queue is marked as found by the number of the search. */
struct group {
    uint64_t search;
    struct shard_qp **qps;
    size_t count;
    bool is_tied; /* to its shard */
};

static struct qp *qp_at(const struct group *group, size_t index)
{
    return container_of(group->qps[index], struct qp, engine);
}

static void add_qp(struct group *group, struct qp *qp)
{
    if (qp->is_found)
        return;
    qp->is_found = true;
    group->qps[group->count++] = &qp->engine;
    group->is_tied |= !shard_qp_may_move(&qp->engine);
}

static void add_cq(struct group *group, struct ibv_cq *ibv_cq)
{
    struct cq *cq = cq_of(ibv_cq);
    unsigned uses = 0;

    if (cq->found_by == group->search)
        return;
    cq->found_by = group->search;
    list_for_each (node, &cq->qps) {
        add_qp(group,
               container_of(container_of(node, struct cq_user, node)->qp, struct qp, engine.hca));
        uses++;
    }
    group->is_tied |= uses != cq->users; /* the others are XRC SRQs */
}

static void add_srq(struct group *group, struct ibv_srq *srq)
{
    if (srq_of(srq)->found_by == group->search)
        return;
    srq_of(srq)->found_by = group->search;
    list_for_each (node, &all_qps)
        if (container_of(node, struct qp, node)->ibv.srq == srq)
            add_qp(group, container_of(node, struct qp, node));
}

static void find_group(struct group *group, struct cq *cq)
{
    add_cq(group, &cq->ibv);
    for (size_t i = 0; i < group->count; i++) {
        const struct ibv_qp *qp = &qp_at(group, i)->ibv;

        add_cq(group, qp->send_cq);
        if (qp->recv_cq)
            add_cq(group, qp->recv_cq);
        if (qp->srq)
            add_srq(group, qp->srq);
    }
    for (size_t i = 0; i < group->count; i++)
        qp_at(group, i)->is_found = false;
}

/* `cq` is only compared, since it may have been destroyed. */
static bool group_has(const struct group *group, const void *cq)
{
    for (size_t i = 0; i < group->count; i++)
        if (qp_at(group, i)->ibv.send_cq == cq || qp_at(group, i)->ibv.recv_cq == cq)
            return true;
    return false;
}

static void move_group(const struct group *group, struct shard *from)
{
    struct shard *to = adapter_refuge_for(from, __builtin_thread_pointer());

    if (!to || shard_move_qps(from, to, group->qps, group->count))
        return;
    for (size_t i = 0; i < group->count; i++) {
        struct qp *qp = qp_at(group, i);

        moderation_end_wait(cq_of(qp->ibv.send_cq));
        moderation_end_wait(cq_of(qp->ibv.recv_cq));
        qp->shard = cq_of(qp->ibv.send_cq)->shard = cq_of(qp->ibv.recv_cq)->shard = to;
        if (qp->ibv.srq)
            srq_of(qp->ibv.srq)->shard = to;
    }
}

static void try_moving(struct cq *cq, const void *rival)
{
    static uint64_t searches;
    struct shard *shard = cq->shard;
    struct group group = {++searches, .qps = malloc((shard->qp_count + 1) * sizeof(*group.qps))};

    if (group.qps && !shard->adapter->is_united)
        find_group(&group, cq);
    if (group.count && !group.is_tied && !group_has(&group, rival))
        move_group(&group, shard);
    free(group.qps);
}

static bool is_time_to_move(struct polling *polling)
{
    if (polling->thread != __builtin_thread_pointer()) {
        polling->thread = __builtin_thread_pointer();
        polling->clashes = 0;
    }
    if (++polling->clashes % CLASHES_FOR_MOVE)
        return false;

    uint64_t now = clock_now();

    if (now < polling->next_try)
        return false;
    polling->delay = MIN(MAX(polling->delay + polling->delay / 2, FIRST_DELAY), LAST_DELAY);
    polling->next_try = now + polling->delay;
    return true;
}

/* Threads that keep getting in each other's way, with queues of their own, are parted. */
OUT_OF_LINE struct shard *cq_note_clash(struct cq *cq)
{
    struct shard *shard = cq->shard;
    const void *rival = shard->polled;

    shard->poller = __builtin_thread_pointer();
    if (rival == cq || shard->is_wide || !is_time_to_move(&cq->polling))
        return shard;

    int saved_errno = errno;

    shard_leave(shard);
    shard_enter_all(shard);
    try_moving(cq, rival);
    shard_leave(shard);
    errno = saved_errno;
    return shard_enter_at(&cq->shard);
}
