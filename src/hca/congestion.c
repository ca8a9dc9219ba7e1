#include "hca/congestion.h"

#include "hca/engine.h"
#include "hca/pacing.h"

void hca_congestion_init(struct hca_congestion *congestion)
{
    pacing_start(&congestion->pacing);
    congestion->in_flight = 0;
    list_init(&congestion->waiting);
}

static bool has_room(const struct hca_congestion *congestion)
{
    return congestion->in_flight < congestion->pacing.window;
}

static void call_next(struct hca_congestion *congestion)
{
    if (has_room(congestion) && !list_is_empty(&congestion->waiting))
        qp_schedule(container_of(congestion->waiting.next, struct hca_qp, congestion_node));
}

static void release(struct hca_qp *qp, uint32_t packets)
{
    packets = MIN(packets, qp->packets_in_window);
    qp->packets_in_window -= packets;
    qp->route->congestion->in_flight -= packets;
    call_next(qp->route->congestion);
}

void congestion_begin_turn(struct hca_qp *qp)
{
    struct hca_congestion *congestion = qp->route->congestion;

    qp->is_first_for_window =
        has_room(congestion) &&
        (list_is_empty(&congestion->waiting) || congestion->waiting.next == &qp->congestion_node);
    if (qp->is_first_for_window)
        list_remove(&qp->congestion_node);
}

void congestion_end_turn(struct hca_qp *qp)
{
    call_next(qp->route->congestion);
}

bool congestion_admits(struct hca_qp *qp)
{
    struct hca_congestion *congestion = qp->route->congestion;

    if (!hca_qp_is_reliable(qp) || (qp->is_first_for_window && has_room(congestion)))
        return true;
    if (!list_is_linked(&qp->congestion_node))
        list_append(&congestion->waiting, &qp->congestion_node);
    return false;
}

void congestion_sent(struct hca_qp *qp, uint32_t packets)
{
    struct hca_congestion *congestion = qp->route->congestion;
    struct hca_pacing *own = &qp->requester.pacing;

    if (!hca_qp_is_reliable(qp))
        return;
    qp->packets_in_window += packets;
    congestion->in_flight += packets;
    own->wary = MAX(own->wary, congestion->pacing.wary); /* after any QP's loss, all probe */
}

void congestion_acknowledged(struct hca_qp *qp, uint32_t packets)
{
    if (!qp->route->congestion || !hca_qp_is_reliable(qp))
        return;
    pacing_acknowledged(&qp->route->congestion->pacing, packets);
    release(qp, packets);
}

void congestion_lost(struct hca_qp *qp)
{
    if (qp->route->congestion)
        pacing_lost(&qp->route->congestion->pacing);
}

void congestion_leave(struct hca_qp *qp)
{
    if (!qp->route->congestion)
        return;
    list_remove(&qp->congestion_node);
    release(qp, qp->packets_in_window);
}
