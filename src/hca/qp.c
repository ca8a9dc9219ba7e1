/* A QP's life: creation, changes of state, and destruction. */
#include "hca/congestion.h"
#include "hca/engine.h"
#include "hca/sequence.h"

#include <errno.h>

static struct hca_route plain_route;

static void set_state(struct hca_qp *qp, enum hca_qp_state state)
{
    atomic_store(&qp->shared->state, state);
}

static void revoke_direct_access(struct hca_qp *qp)
{
    if (qp->hca->link->revoke && qp->type != HCA_UD && qp->type != HCA_RAW)
        qp->hca->link->revoke(qp->hca, 0, qp->shared->qpn);
}

/* Peers that looked at the QP before this can no longer advance it. */
static void begin_generation(struct hca_qp_shared *shared)
{
    sequence_store(shared, sequence_make(0, 0, sequence_generation(sequence_load(shared)) + 1));
    atomic_store(&shared->owes_reply, false);
    atomic_store(&shared->last_reread, 0);
    shared->established = false;
    shared->peer_is_local = false;
    shared->diagnosis = (struct hca_diagnosis){0};
    shared->last_status = HCA_SUCCESS;
    shared->gauges = (struct hca_qp_gauges){.has_queues = shared->gauges.has_queues,
                                            .send_cq = shared->gauges.send_cq,
                                            .receive_cq = shared->gauges.receive_cq,
                                            .srq = shared->gauges.srq,
                                            .send_depth = shared->gauges.send_depth,
                                            .receive_depth = shared->gauges.receive_depth};
}

int hca_qp_attach(struct hca *hca, struct hca_qp *qp, struct hca_qp_shared *shared)
{
    *qp = (struct hca_qp){
        .hca = hca,
        .face = hca->face,
        .keys = &hca->keys,
        .shared = shared,
        .route = &plain_route,
        .counters = &hca->counters[shared->attributes.port % HCA_MAX_PORTS],
        .type = shared->type,
    };
    list_init(&qp->runner.node);
    list_init(&qp->ack_node);
    list_init(&qp->timer_node);
    list_init(&qp->congestion_node);
    return timer_init(&hca->timers, &qp->timer);
}

int hca_qp_init(struct hca *hca, struct hca_qp *qp, const struct hca_qp_config *config)
{
    struct hca_qp_shared *shared = config->shared;

    atomic_store(&shared->state, HCA_RESET);
    begin_generation(shared);
    shared->gauges = (struct hca_qp_gauges){0};
    shared->type = config->type;
    shared->qpn = config->qpn;
    shared->pd = config->pd;
    shared->attributes = (struct hca_qp_attributes){.mtu = config->port_mtu, .port = config->port};

    int error = hca_qp_attach(hca, qp, shared);

    qp->uses_srq = config->uses_srq;
    return error;
}

static void stop_work(struct hca_qp *qp)
{
    congestion_leave(qp);
    list_remove(&qp->runner.node);
    list_remove(&qp->ack_node);
    list_remove(&qp->timer_node);
    timer_stop(&qp->hca->timers, &qp->timer);
}

static void reset(struct hca_qp *qp)
{
    struct hca_qp_attributes *attributes = &qp->shared->attributes;

    set_state(qp, HCA_RESET);
    revoke_direct_access(qp);
    replies_run(qp); /* a real adapter would have sent these answers by now */
    stop_work(qp);
    begin_generation(qp->shared);
    *attributes = (struct hca_qp_attributes){.mtu = attributes->mtu, .port = attributes->port};
    qp->requester = (struct hca_requester){0};
    qp->responder = (struct hca_responder){0};
    qp->route = &plain_route;
    qp->failing = false;
}

void hca_qp_detach(struct hca_qp *qp)
{
    stop_work(qp);
    hca_keys_forget_qp(qp);
    timer_destroy(&qp->hca->timers, &qp->timer);
}

int hca_make_room(struct hca *hca, uint32_t qp_count)
{
    return timers_reserve(&hca->timers, qp_count);
}

void hca_qp_move(struct hca_qp *qp, struct hca *hca)
{
    stop_work(qp);
    timer_destroy(&qp->hca->timers, &qp->timer);
    timer_init(&hca->timers, &qp->timer);
    qp->hca = hca;
    qp->face = hca->face;
    qp->keys = &hca->keys;
    qp->counters = &hca->counters[qp_attributes(qp)->port];
    qp_start_timer(qp, qp->requester.timer_kind);
    qp_schedule(qp);
}

void hca_qp_destroy(struct hca_qp *qp)
{
    reset(qp);
    hca_qp_detach(qp);
    assert(!list_is_linked(&qp->runner.node) && !list_is_linked(&qp->congestion_node));
    qp->shared->qpn = 0;
}

/* A QP with an SRQ raises "last WQE reached" on entering ERR, as in rdmavt's qp.c. */
void qp_enter_error(struct hca_qp *qp)
{
    bool was_in_error = hca_qp_state(qp) == HCA_ERR;

    set_state(qp, HCA_ERR);
    revoke_direct_access(qp);
    completer_flush(qp);
    responder_flush(qp);
    if (qp->uses_srq && !was_in_error)
        qp->face->event(qp, HCA_EVENT_LAST_RECEIVE);
}

/* X(bit, field, largest value) */
#define NUMERIC_ATTRIBUTES(X)                                                                      \
    X(HCA_ATTR_PORT, port, HCA_MAX_PORTS - 1)                                                      \
    X(HCA_ATTR_MTU, mtu, WIRE_MAX_MTU)                                                             \
    X(HCA_ATTR_TIMEOUT, timeout, 31)                                                               \
    X(HCA_ATTR_RETRY_COUNT, retry_count, 7)                                                        \
    X(HCA_ATTR_RNR_RETRY, rnr_retry, 7)                                                            \
    X(HCA_ATTR_RNR_TIMER, rnr_timer, 31)                                                           \
    X(HCA_ATTR_REQUESTER_DEPTH, requester_depth, HCA_MAX_REQUESTER_DEPTH)                          \
    X(HCA_ATTR_RESPONDER_DEPTH, responder_depth, HCA_MAX_RESPONDER_DEPTH)                          \
    X(HCA_ATTR_PEER_QPN, peer_qpn, WIRE_24_BITS)

static bool values_are_legal(const struct hca_qp_attributes *attributes, uint32_t mask)
{
    uint32_t too_large = 0;

#define X(bit, field, largest) too_large |= attributes->field > (largest) ? (bit) : 0;
    NUMERIC_ATTRIBUTES(X)
#undef X
    if (attributes->mtu < 256 || (attributes->mtu & (attributes->mtu - 1)))
        too_large |= HCA_ATTR_MTU;
    return !(too_large & mask);
}

static void set_attributes(struct hca_qp *qp, const struct hca_qp_attributes *from, uint32_t mask)
{
    struct hca_qp_attributes *to = &qp->shared->attributes;

#define X(bit, field, largest) to->field = mask & (bit) ? from->field : to->field;
    NUMERIC_ATTRIBUTES(X)
    X(HCA_ATTR_ACCESS, access, )
    X(HCA_ATTR_PKEY, pkey, )
    X(HCA_ATTR_PKEY, pkey_index, )
    X(HCA_ATTR_QKEY, qkey, )
    X(HCA_ATTR_PATH, path, )
#undef X
    qp->counters = &qp->hca->counters[to->port];

    if (mask & HCA_ATTR_RECEIVE_PSN) {
        to->receive_psn = from->receive_psn & WIRE_24_BITS;
        sequence_store(qp->shared, sequence_make(to->receive_psn, 0,
                                                 sequence_generation(sequence_load(qp->shared))));
    }
    if (mask & HCA_ATTR_SEND_PSN) {
        to->send_psn = from->send_psn & WIRE_24_BITS;
        requester_start(qp, to->send_psn);
    }
}

int hca_qp_modify(struct hca_qp *qp, enum hca_qp_state to,
                  const struct hca_qp_attributes *attributes, uint32_t mask)
{
    enum hca_qp_state from = hca_qp_state(qp);
    uint32_t required, optional;

    if (!hca_qp_transition(qp->type, from, to, &required, &optional) || (required & ~mask) ||
        (mask & ~(required | optional)) || (mask && !values_are_legal(attributes, mask)))
        return -EINVAL;

    if (to == HCA_RESET) {
        reset(qp);
        return 0;
    }
    if (to == HCA_ERR) {
        replies_finish(qp);
        qp_enter_error(qp);
        return 0;
    }
    if (mask)
        set_attributes(qp, attributes, mask);
    set_state(qp, to);
    if (hca_state_receives(from) && (mask & (HCA_ATTR_ACCESS | HCA_ATTR_PATH)))
        revoke_direct_access(qp);

    if (to == HCA_RTS) {
        qp->requester.draining = false;
        qp_schedule(qp);
    } else if (to == HCA_SQD && from == HCA_RTS) {
        qp->shared->attributes.notify_drained =
            (mask & HCA_ATTR_NOTIFY_DRAINED) && attributes->notify_drained;
        qp->requester.draining = true;
        completer_check_drained(qp);
    }
    return 0;
}

struct hca_qp_attributes hca_qp_query(const struct hca_qp *qp)
{
    struct hca_qp_attributes attributes = qp->shared->attributes;

    attributes.send_psn = qp->requester.fresh_psn;
    attributes.receive_psn = sequence_psn(sequence_load(qp->shared));
    return attributes;
}

void hca_qp_set_route(struct hca_qp *qp, struct hca_route *route)
{
    congestion_leave(qp);
    qp->route = route ? route : &plain_route;
    qp->shared->peer_is_local = qp->route->max_burst;
}

bool hca_qp_send_answers(struct hca_qp *qp)
{
    return !qp_owes_reply(qp) || replies_run(qp) != TURN_BLOCKED;
}

void hca_qp_hold_requests(struct hca_qp *qp, bool is_held)
{
    if (is_held) {
        qp->requester.timer_kind = HCA_TIMER_HELD;
    } else if (qp->requester.timer_kind == HCA_TIMER_HELD) {
        qp->requester.timer_kind = HCA_TIMER_OFF;
        qp_schedule(qp);
    }
}

void hca_qp_fail_soon(struct hca_qp *qp, enum hca_cause cause)
{
    if (hca_qp_state(qp) == HCA_ERR || hca_qp_state(qp) == HCA_RESET)
        return;
    hca_diagnose(qp_diagnosis(qp), cause, 0, 0, 0);
    qp->failing = true;
    qp_schedule(qp);
}
