/*
 * A QP's changes of state, as a card would see them. There a packet arrives within microseconds;
 * here it may wait in a ring for as long as its receiver is busy or stopped. Three rules keep one
 * life of a QP from the next, and tests/models/lives.pml checks them:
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

void shard_take_in(struct shard *shard)
{
    struct adapter *adapter = adapter_of(shard);

    peers_catch_up(adapter);
    if (adapter->net)
        net_catch_up(adapter);
    list_for_each (node, &adapter->peers)
        peer_receive_all(container_of(node, struct peer, node));
}

void qp_send_last_answers(struct shard_qp *qp)
{
    bool is_done = hca_qp_send_answers(&qp->hca);
    struct peer *peer = qp->peer;

    if (!peer)
        return;
    /* Now, so that the ACK is never missing from both the ring and the published state. */
    ring_flush(&peer->out);
    if (is_done)
        return;
    qp->spills_to = peer;
    qp->peer = NULL;
    hca_qp_send_answers(&qp->hca);
    qp->peer = peer;
    qp->spills_to = NULL;
    peer_say(peer, GREETING_SPILLED);
}

static bool holds_back_ack(struct adapter *adapter, int member)
{
    list_for_each (node, &adapter->peers) {
        const struct peer *peer = container_of(node, struct peer, node);

        if (peer->member == member && atomic_load(&peer->in.ring->ack_is_coming))
            return true;
    }
    return false;
}

void qp_salvage_acks(struct shard_qp *qp)
{
    /* An ACK is first owed and then held back; asking in that order misses nothing. */
    hca_qp_salvage_acks(&qp->hca, false);
    if (holds_back_ack(adapter_of_qp(qp), qp->peer->member))
        hca_qp_salvage_acks(&qp->hca, true);
}

static struct past_life *past_life_of(const struct shard_qp *qp)
{
    struct adapter *adapter = adapter_of_qp(qp);

    return &adapter->numbers.uses[place_of_number(adapter->tables, qp->hca.shared->qpn)].past;
}

/* Once this is false, all its answers are where shard_take_in() finds them. */
static bool may_be_answered(struct adapter *adapter, const struct past_life *life)
{
    struct peer *peer = adapter->peer_of_member[life->member];

    if (!peer)
        return false;
    if (!peer->tables || !ring_has_passed(&peer->out, life->last_sent))
        return true;

    const struct hca_qp_shared *responder = peer_find_qp(peer, life->peer_qpn);

    return (responder && atomic_load(&responder->owes_reply)) ||
           holds_back_ack(adapter, life->member);
}

/* Packets also wait on the fault line, and in the network's batch. */
static void settle_outbound(struct shard_qp *qp)
{
    struct adapter *adapter = adapter_of_qp(qp);

    qp_send_last_answers(qp);
    if (adapter->tap)
        injector_end_qp(&adapter->tap->line, qp->hca.shared->qpn);
    if (qp->net_peer)
        net_withdraw(qp);
}

static void end_life(struct shard_qp *qp)
{
    settle_outbound(qp);
    if (qp->hca.type == HCA_XRC_RECEIVE) {
        xrc_forget_held(qp);
        xrc_reset_responder(qp);
    }
    list_remove(&qp->held_node);
    if (qp->peer && qp->has_sent && hca_qp_is_reliable(&qp->hca)) {
        struct past_life life = {true, qp->peer->member, qp->hca.shared->attributes.peer_qpn,
                                 qp->last_sent};

        if (may_be_answered(adapter_of_qp(qp), &life))
            *past_life_of(qp) = life;
    }
    qp->has_sent = false;
    qp->ended_peer = 0;
}

static void release_if_quiet(struct shard_qp *qp)
{
    struct adapter *adapter = adapter_of_qp(qp);

    if (may_be_answered(adapter, past_life_of(qp))) {
        progress_retry_at(adapter, clock_now() + HOLD_RECHECK_TIME);
        return;
    }
    shard_take_in(&adapter->shard);
    hca_send_acks(&adapter->shard.hca);
    past_life_of(qp)->is_unanswered = false;
    list_remove(&qp->held_node);
    hca_qp_hold_requests(&qp->hca, false);
}

void qps_release_held(struct adapter *adapter)
{
    list_for_each (node, &adapter->held_qps)
        release_if_quiet(container_of(node, struct shard_qp, held_node));
}

/* Answers from any other member than its peer are refused anyway. */
static void begin_sending(struct shard_qp *qp)
{
    const struct past_life *past = past_life_of(qp);

    if (!past->is_unanswered || !qp->peer || qp->peer->member != past->member ||
        !hca_qp_is_reliable(&qp->hca))
        return;
    hca_qp_hold_requests(&qp->hca, true);
    list_append(&adapter_of_qp(qp)->held_qps, &qp->held_node);
    release_if_quiet(qp);
}

/* A card's peer has sent its ACKs by the time that its program can know of the messages. */
static void prepare_for_error(struct shard_qp *qp)
{
    if (qp->peer && qp->hca.type != HCA_XRC_RECEIVE) {
        qp_salvage_acks(qp);
        shard_take_in(&adapter_of_qp(qp)->shard);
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
        thread_outrank_caller(); /* which may spin for the first WRITE next */
    if (from == HCA_RTR && to == HCA_RTS && !qp->is_proxy)
        begin_sending(qp);
    hca_send_acks(&shard->hca);
    hca_qp_doorbell(&qp->hca);
    return 0;
}

void shard_qp_destroy(struct shard *shard, struct shard_qp *qp)
{
    uint32_t number = qp->hca.shared->qpn;

    end_life(qp);
    hca_qp_destroy(&qp->hca);
    route_forget(qp);
    numbers_release(adapter_of(shard), number);
}
