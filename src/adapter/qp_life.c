/*
 * Makes a QP's changes of state look as they do on real hardware. There a packet arrives within
 * microseconds; here it may wait in a ring for as long as its receiver is busy or stopped. Three
 * rules keep one life of a QP from the next, and tests/models/lives.pml checks them:
 *
 *   - All that was sent before a change is taken in before it.
 *   - What a QP owes leaves before it ends, by the spill if the ring is full.
 *   - A new life sends nothing while answers to the old one may still come.
 */
#include "adapter/injection.h"
#include "adapter/thread_setup.h"
#include "adapter/xrc/xrc.h"
#include "base/clock.h"

#define HOLD_RECHECK_TIME MILLISECOND

static void send_rest(struct link_flow *flow)
{
    hca_qp_send_answers(&container_of(flow, struct shard_qp, flow)->hca);
}

void qp_send_last_answers(struct shard_qp *qp)
{
    const struct hca_qp_attributes *attributes = &qp->hca.shared->attributes;

    moves_end_pause(qp);

    bool is_done = hca_qp_send_answers(&qp->hca);

    if (qp->flow.peer)
        qp->flow.peer->link->ops->end_flow(&qp->flow, &attributes->path, attributes->peer_qpn,
                                           is_done ? NULL : send_rest);
}

void qp_salvage_acks(struct shard_qp *qp)
{
    /* An ACK is first owed and then held back. Checking in that order cannot miss it. */
    hca_qp_salvage_acks(&qp->hca, false);

    int sender = shm_sender_of(route_member(qp), qp->hca.shared->attributes.peer_qpn);

    /* During a move it may be held back on a connection that we have parted from. */
    if (qp->may_hear_at_home || sender != qp->flow.peer->member ||
        shm_holds_back_ack(&shard_of_qp(qp)->shm, sender))
        hca_qp_salvage_acks(&qp->hca, true);
}

static struct past_life *past_life_of(const struct shard_qp *qp)
{
    return &shard_of_qp(qp)->private->numbers[qp->place].past;
}

/* Whether the peer may yet answer an earlier life. If not, shard_take_in() gets all its answers. */
static bool may_be_answered(struct adapter *adapter, int place, const struct past_life *life)
{
    struct shard *shard = adapter->shards[life->shard], *home = numbers_home(shard, place);
    struct shm_peer *peer = shard->shm.peer_of_member[life->member];

    if (!peer)
        return false;
    if (!peer->base.tables || !shm_has_taken(peer, life->last_sent))
        return true;

    const struct hca_qp_shared *responder = shm_peer_qp(peer, life->peer_qpn);
    int sender = shm_sender_of(peer, life->peer_qpn);

    return (responder && atomic_load(&responder->owes_reply)) ||
           shm_holds_back_ack(&shard->shm, sender) ||
           (life->may_hear_at_home && shm_has_mail_from(&home->shm, sender));
}

bool past_life_suits(struct shard *shard, int place)
{
    struct past_life *life = &shard->private->numbers[place].past;

    if (!life->is_unanswered || life->shard == shard->index)
        return true;
    if (may_be_answered(shard->adapter, place, life))
        return false;
    shard_take_in(shard);
    life->is_unanswered = false;
    return true;
}

static void release_held_packets(struct shard_qp *qp)
{
    if (shard_of_qp(qp)->injection)
        injector_end_qp(&shard_of_qp(qp)->injection->injector, &qp->hca);
}

/* Packets also wait in the injector. */
static void settle_outbound(struct shard_qp *qp)
{
    qp_send_last_answers(qp);
    release_held_packets(qp);
}

static void end_life(struct shard_qp *qp)
{
    settle_outbound(qp);
    if (qp->hca.type == HCA_XRC_RECEIVE) {
        xrc_forget_held(qp);
        xrc_reset_responder(qp);
    }
    list_remove(&qp->held_node);
    if (route_member(qp) && qp->flow.has_sent && hca_qp_is_reliable(&qp->hca)) {
        struct past_life life = {.is_unanswered = true,
                                 .may_hear_at_home = qp->may_hear_at_home,
                                 .member = qp->flow.peer->member,
                                 .shard = shard_of_qp(qp)->index,
                                 .peer_qpn = qp->hca.shared->attributes.peer_qpn,
                                 .last_sent = qp->flow.last_sent};

        if (may_be_answered(shard_of_qp(qp)->adapter, qp->place, &life))
            *past_life_of(qp) = life;
    }
    qp->flow.has_sent = false;
    qp->ended_peer = 0;
}

static void release_if_quiet(struct shard_qp *qp)
{
    struct shard *shard = shard_of_qp(qp);

    if (may_be_answered(shard->adapter, qp->place, past_life_of(qp))) {
        link_retry_at(&shard->owner, clock_now() + HOLD_RECHECK_TIME);
        return;
    }
    shard_catch_up(shard);
    hca_send_acks(&shard->hca);
    past_life_of(qp)->is_unanswered = false;
    list_remove(&qp->held_node);
    hca_qp_hold_requests(&qp->hca, false);
}

void qps_release_held(struct shard *shard)
{
    list_for_each (node, &shard->held_qps)
        release_if_quiet(container_of(node, struct shard_qp, held_node));
}

/*
 * Holds a new life's requests while its peer may yet answer the old one. Answers from any other
 * process are refused anyway.
 */
static void begin_sending(struct shard_qp *qp)
{
    const struct past_life *past = past_life_of(qp);
    const struct shm_peer *former = shard_of_qp(qp)->shm.peer_of_member[past->member];

    if (!past->is_unanswered || !route_member(qp) || !former ||
        former->base.process != qp->flow.peer->process || !hca_qp_is_reliable(&qp->hca))
        return;
    hca_qp_hold_requests(&qp->hca, true);
    list_append(&shard_of_qp(qp)->held_qps, &qp->held_node);
    release_if_quiet(qp);
}

/*
 * On real hardware the ACKs have left before the peer's program sees the messages. So those
 * requests must complete, and not be flushed.
 */
static void prepare_for_error(struct shard_qp *qp)
{
    hca_qp_finish_delegated(&qp->hca);
    if (route_member(qp) && qp->hca.type != HCA_XRC_RECEIVE) {
        qp_salvage_acks(qp);
        shard_take_in(shard_of_qp(qp));
    }
    settle_outbound(qp);
}

int shard_qp_modify(struct shard *shard, struct shard_qp *qp, enum hca_qp_state to,
                    const struct hca_qp_attributes *attributes, uint32_t mask)
{
    enum hca_qp_state from = hca_qp_state(&qp->hca);

    /* With no attributes, these two changes cannot fail. */
    if (to == HCA_ERR && !mask)
        prepare_for_error(qp);
    if (to == HCA_RESET && !mask)
        end_life(qp);

    int error = hca_qp_modify(&qp->hca, to, attributes, mask);

    if (error)
        return error;
    if (to == HCA_RESET)
        route_forget(qp);
    else if (mask & HCA_ATTR_PATH)
        route_qp(qp);
    if (to == HCA_RTR)
        thread_outrank_caller(); /* the caller may next spin, waiting for a WRITE */
    if (from == HCA_RTR && to == HCA_RTS && !qp->is_proxy)
        begin_sending(qp);
    hca_send_acks(&shard->hca);
    hca_qp_doorbell(&qp->hca);
    return 0;
}

void shard_qp_destroy(struct shard *shard, struct shard_qp *qp)
{
    end_life(qp);
    hca_qp_destroy(&qp->hca);
    release_held_packets(qp);
    route_forget(qp);
    if (qp->place < 0)
        return;
    numbers_release(shard, qp->place);
    shard->qp_count--;
}
