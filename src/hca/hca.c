/* The engine's entry points: which QP runs next, when timers fire, and where a packet goes. */
#include "base/log.h"
#include "hca/congestion.h"
#include "hca/delegation.h"
#include "hca/pacing.h"
#include "hca/predicted.h"

#define WAITLIST_TURNS 256 /* in one hca_run() */

void hca_init(struct hca *hca)
{
    list_init(&hca->runnable);
    list_init(&hca->blocked);
    list_init(&hca->owing_acks);
    list_init(&hca->starting_timers);
    hca->timers = (struct timers){0};
    hca->last_served = NULL;
    hca->lone_turns = 0;
}

void hca_destroy(struct hca *hca)
{
    timers_destroy(&hca->timers);
}

void qp_schedule(struct hca_qp *qp)
{
    if (!list_is_linked(&qp->runner.node))
        list_append(&qp->hca->runnable, &qp->runner.node);
}

void hca_waitlist_init(struct hca_waitlist *waitlist)
{
    waitlist->runner.is_waitlist = true;
    list_init(&waitlist->runner.node);
    list_init(&waitlist->qps);
}

void hca_waitlist_end(struct hca *hca, struct hca_waitlist *waitlist)
{
    list_remove(&waitlist->runner.node);
    list_splice(&hca->blocked, &waitlist->qps);
}

OUT_OF_LINE void qp_block(struct hca_qp *qp)
{
    struct hca *hca = qp->hca;
    struct hca_waitlist *waitlist = hca->link->waitlist_for ? hca->link->waitlist_for(qp) : NULL;

    list_append(waitlist ? &waitlist->qps : &hca->blocked, &qp->runner.node);
    if (waitlist && !list_is_linked(&waitlist->runner.node))
        list_append(&hca->blocked, &waitlist->runner.node);
}

static OUT_OF_LINE void take_turn(struct hca_qp *qp)
{
    enum turn replies = TURN_DONE, requests = TURN_DONE;

    qp_note_service(qp);

    if (unlikely(qp->failing)) {
        qp->failing = false;
        if (hca_qp_state(qp) != HCA_ERR) {
            qp->face->event(qp, HCA_EVENT_FATAL);
            qp_enter_error(qp);
        }
    }
    if (qp_owes_reply(qp))
        replies = replies_run(qp);

    enum hca_qp_state state = hca_qp_state(qp);

    if (likely(hca_state_sends(state)) && !qp->route->congestion) {
        requests = requester_run(qp);
    } else if (hca_state_sends(state)) {
        congestion_begin_turn(qp);
        requests = requester_run(qp);
        congestion_end_turn(qp);
    } else if (state >= HCA_SQE) {
        completer_flush(qp);
    }
    if (state == HCA_ERR)
        responder_flush(qp);

    if (replies == TURN_MORE || requests == TURN_MORE)
        qp_schedule(qp);
    else if ((replies == TURN_BLOCKED || requests == TURN_BLOCKED) &&
             !list_is_linked(&qp->runner.node))
        qp_block(qp);
}

void hca_qp_wake(struct hca_qp *qp)
{
    list_remove(&qp->runner.node);
    qp_schedule(qp);
}

void hca_qp_doorbell(struct hca_qp *qp)
{
    if (list_is_linked(&qp->runner.node))
        list_remove(&qp->runner.node);
    take_turn(qp);
}

ALWAYS_INLINE void hca_qp_post(struct hca_qp *qp, uint32_t index, const struct hca_send *send)
{
    if (unlikely(qp->hca->never_predicts || !predicted_turn(qp, index, send)))
        hca_qp_doorbell(qp);
}

/* Stops when the link refuses a QP again, since that puts the waitlist back on `blocked`. */
static void serve_waitlist(struct hca *hca, struct hca_waitlist *waitlist)
{
    for (int turns = 0; !list_is_linked(&waitlist->runner.node) && !list_is_empty(&waitlist->qps);
         turns++) {
        if (turns == WAITLIST_TURNS)
            list_append(&hca->runnable, &waitlist->runner.node);
        else
            take_turn(container_of(list_pop(&waitlist->qps), struct hca_qp, runner.node));
    }
}

OUT_OF_LINE bool hca_run(struct hca *hca)
{
    struct list round, *node;

    list_init(&round);
    list_splice(&round, &hca->runnable);
    while ((node = list_pop(&round))) {
        struct hca_runner *runner = container_of(node, struct hca_runner, node);

        if (unlikely(runner->is_waitlist))
            serve_waitlist(hca, container_of(runner, struct hca_waitlist, runner));
        else
            take_turn(container_of(runner, struct hca_qp, runner));
    }
    return hca_has_work(hca);
}

OUT_OF_LINE void hca_send_owed_acks(struct hca *hca)
{
    for (struct list *node; (node = list_pop(&hca->owing_acks));) {
        struct hca_qp *qp = container_of(node, struct hca_qp, ack_node);

        if (replies_run(qp) != TURN_DONE)
            qp_schedule(qp);
    }
}

/* The timer counts from the next hca_advance(), so that the data path needs no clock. */
void qp_start_timer(struct hca_qp *qp, enum hca_timer_kind kind)
{
    qp->requester.timer_kind = kind;
    if (!list_is_linked(&qp->timer_node))
        list_append(&qp->hca->starting_timers, &qp->timer_node);
}

static uint64_t scaled(const struct hca *hca, uint64_t time)
{
    return hca->time_scale ? (uint64_t)((double)time * hca->time_scale) + 1 : time;
}

static void start_timer(struct hca_qp *qp, uint64_t now)
{
    struct hca_requester *requester = &qp->requester;
    uint8_t timeout = qp_attributes(qp)->timeout;

    /* No round trip is timed during a retry, since the ACK could be for either sending. */
    if (qp->route->lossy)
        pacing_clock(&requester->pacing, now,
                     requester->next_psn == requester->fresh_psn
                         ? psn_distance(requester->unacked_psn, requester->next_psn)
                         : 0);
    if (requester->timer_kind == HCA_TIMER_RNR) {
        requester->expires = now + scaled(qp->hca, wire_rnr_delay(requester->rnr_code));
        timer_start(&qp->hca->timers, &qp->timer, requester->expires);
    } else if (requester->delegated) {
        timer_start(&qp->hca->timers, &qp->timer, now + DELEGATION_PATIENCE);
    } else if (requester->timer_kind == HCA_TIMER_ACK) {
        requester->expires =
            timeout ? now + MAX(scaled(qp->hca, wire_timeout(timeout)), qp->hca->least_timeout)
                    : TIME_NEVER;
        timer_start(&qp->hca->timers, &qp->timer,
                    pacing_next_probe(&requester->pacing, now, requester->expires));
    }
}

static void start_timers(struct hca *hca, uint64_t now)
{
    for (struct list *node; (node = list_pop(&hca->starting_timers));)
        start_timer(container_of(node, struct hca_qp, timer_node), now);
}

uint64_t hca_advance(struct hca *hca, uint64_t now)
{
    start_timers(hca, now);
    for (struct timer *timer; (timer = timers_pop_due(&hca->timers, now));)
        completer_expire(container_of(timer, struct hca_qp, timer), now);
    start_timers(hca, now);
    return timers_next_deadline(&hca->timers);
}

static RARE void log_traffic(const struct hca_qp *qp, const char *verb,
                             const struct wire_packet *packet)
{
    char text[200];

    log_line("QP %#x %s %s", qp->shared->qpn, verb, wire_describe(packet, text, sizeof(text)));
}

OUT_OF_LINE int qp_transmit(struct hca_qp *qp, const struct wire_path *path,
                            const struct wire_packet *packet, const struct iovec *pieces,
                            unsigned piece_count)
{
    int error = qp->hca->link->transmit(qp, path, packet, pieces, piece_count);

    if (error)
        return error;
    qp->counters->port_xmit_packets += packet_psn_count(packet);
    qp->counters->port_xmit_bytes += packet->length;
    if (log_enabled(LOG_PACKETS))
        log_traffic(qp, "sent", packet);
    return 0;
}

static RARE bool count_refusal(struct hca_qp *qp, enum hca_acceptance acceptance, uint16_t pkey)
{
    if (acceptance == HCA_WRONG_SOURCE) {
        qp->counters->wrong_source++;
        hca_diagnose(qp_diagnosis(qp), HCA_CAUSE_WRONG_SOURCE, 0, 0, 0);
    } else if (acceptance == HCA_WRONG_PKEY) {
        qp->counters->pkey_violations++;
        hca_diagnose(qp_diagnosis(qp), HCA_CAUSE_WRONG_PKEY, pkey, qp_attributes(qp)->pkey, 0);
        if (!hca_qp_is_reliable(qp)) /* a reliable sender will explain it */
            explain_dropped_message(qp);
    } else {
        qp->counters->no_receiver++;
    }
    return false;
}

static ALWAYS_INLINE struct hca_offer offer_of(const struct wire_packet *packet,
                                               const struct wire_path *path)
{
    return (struct hca_offer){packet->opcode & WIRE_TRANSPORT_MASK,
                              wire_traits[packet->opcode] & WIRE_IS_RESPONSE, packet->pkey,
                              path ? &path->remote : NULL, path ? path->remote_lid : 0};
}

ALWAYS_INLINE bool hca_admits(struct hca_qp *qp, const struct wire_packet *packet,
                              const struct wire_path *path)
{
    struct hca_offer offer = offer_of(packet, path);
    enum hca_acceptance acceptance = hca_accept(qp->shared, offer);

    if (unlikely(acceptance))
        return count_refusal(qp, acceptance, packet->pkey);
    return offer.transport != WIRE_UD || (path && !packet->reference && !packet->burst_mtu);
}

static ALWAYS_INLINE void count_arrival(struct hca_qp *qp, const struct wire_packet *packet)
{
    qp_note_service(qp);
    qp->counters->port_rcv_packets += packet_psn_count(packet);
    qp->counters->port_rcv_bytes += packet->length;
}

ALWAYS_INLINE bool hca_receive_predicted(struct hca_qp *qp, const struct wire_packet *packet)
{
    if (unlikely(log_enabled(LOG_PACKETS) || qp->failing || qp->hca->never_predicts ||
                 hca_accept(qp->shared, offer_of(packet, NULL)) || !predicted_packet(qp, packet)))
        return false;
    count_arrival(qp, packet);
    return true;
}

OUT_OF_LINE void hca_receive(struct hca_qp *qp, const struct wire_packet *packet,
                             const struct wire_path *path, struct hca_route *route)
{
    bool is_response = wire_traits[packet->opcode] & WIRE_IS_RESPONSE;

    if (log_enabled(LOG_PACKETS))
        log_traffic(qp, "received", packet);
    if (unlikely(qp->failing) || !hca_admits(qp, packet, path))
        return;
    count_arrival(qp, packet);
    if (likely(!qp->hca->never_predicts && predicted_packet(qp, packet)))
        return;
    if (is_response)
        completer_receive(qp, packet);
    else if (qp->type == HCA_UD)
        responder_receive_datagram(qp, packet, path);
    else
        responder_receive(qp, packet, route);
}
