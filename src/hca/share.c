#include "hca/share.h"

#include "hca/engine.h"
#include "hca/pacing.h"

void hca_share_init(struct hca_share *share)
{
    pacing_start(&share->pacing);
    share->in_flight = 0;
    list_init(&share->waiting);
}

static bool has_room(const struct hca_share *share)
{
    return share->in_flight < share->pacing.window;
}

static void call_next(struct hca_share *share)
{
    if (has_room(share) && !list_is_empty(&share->waiting))
        qp_schedule(container_of(share->waiting.next, struct hca_qp, share_node));
}

static void release(struct hca_qp *qp, uint32_t packets)
{
    packets = MIN(packets, qp->share_held);
    qp->share_held -= packets;
    qp->way->share->in_flight -= packets;
    call_next(qp->way->share);
}

void share_begin_turn(struct hca_qp *qp)
{
    struct hca_share *share = qp->way->share;

    qp->is_first_in_share = has_room(share) && (list_is_empty(&share->waiting) ||
                                                share->waiting.next == &qp->share_node);
    if (qp->is_first_in_share)
        list_remove(&qp->share_node);
}

void share_end_turn(struct hca_qp *qp)
{
    call_next(qp->way->share);
}

bool share_admits(struct hca_qp *qp)
{
    struct hca_share *share = qp->way->share;

    if (!hca_qp_is_reliable(qp) || (qp->is_first_in_share && has_room(share)))
        return true;
    if (!list_is_linked(&qp->share_node))
        list_append(&share->waiting, &qp->share_node);
    return false;
}

void share_sent(struct hca_qp *qp, uint32_t packets)
{
    struct hca_share *share = qp->way->share;
    struct hca_pacing *own = &qp->requester.pacing;

    if (!hca_qp_is_reliable(qp))
        return;
    qp->share_held += packets;
    share->in_flight += packets;
    own->wary = MAX(own->wary, share->pacing.wary); /* one QP's loss is a warning to all */
}

void share_acknowledged(struct hca_qp *qp, uint32_t packets)
{
    if (!qp->way->share || !hca_qp_is_reliable(qp))
        return;
    pacing_acknowledged(&qp->way->share->pacing, packets);
    release(qp, packets);
}

void share_lost(struct hca_qp *qp)
{
    if (qp->way->share)
        pacing_lost(&qp->way->share->pacing);
}

void share_leave(struct hca_qp *qp)
{
    if (!qp->way->share)
        return;
    list_remove(&qp->share_node);
    release(qp, qp->share_held);
}
