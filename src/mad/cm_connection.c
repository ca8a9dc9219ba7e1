#include "mad/cm_connection.h"

#include "base/random.h"

#include <stdlib.h>

/* Retries start well before the timeout, so that one lost message does not cost seconds. */
#define FIRST_WAIT (250 * MILLISECOND)
#define TIMEWAIT   SECOND

/* Two, because a new listener that is slow to accept answers only a repeated REQ, with an MRA. */
#define RETRIES_AFTER_REFUSAL 2

static struct list *bucket(struct cm *cm, enum cm_index index, uint32_t key)
{
    return &cm->indexes[index][random_next(&(struct random){key}) % CM_BUCKETS];
}

static struct cm_connection *connection_at(struct list *node, enum cm_index index)
{
    return container_of(node - index, struct cm_connection, index_nodes);
}

void cm_init(struct cm *cm)
{
    for (int index = 0; index < CM_INDEXES; index++)
        for (int i = 0; i < CM_BUCKETS; i++)
            list_init(&cm->indexes[index][i]);
    list_init(&cm->starting);
    list_init(&cm->released);
    cm->count = cm->released_count = 0;
    cm->timers = (struct timers){0};
}

void cm_destroy(struct cm *cm)
{
    for (int i = 0; i < CM_BUCKETS; i++)
        list_for_each (node, &cm->indexes[CM_BY_ID][i])
            cm_connection_free(connection_at(node, CM_BY_ID));
    timers_destroy(&cm->timers);
}

void cm_index(struct cm_connection *connection, enum cm_index index)
{
    uint32_t keys[CM_INDEXES] = {
        [CM_BY_ID] = connection->id,
        [CM_BY_REQUEST] = connection->peer_id,
        [CM_BY_PEER_QP] = connection->attributes.peer_qpn,
    };

    list_append(bucket(connection->cm, index, keys[index]), &connection->index_nodes[index]);
}

struct cm_connection *cm_find(struct cm *cm, uint32_t id)
{
    list_for_each (node, bucket(cm, CM_BY_ID, id))
        if (connection_at(node, CM_BY_ID)->id == id)
            return connection_at(node, CM_BY_ID);
    return NULL;
}

/* The transaction id distinguishes a repeated request from a new one that reuses an id. */
struct cm_connection *cm_find_request(struct cm *cm, const struct cm_route *route,
                                      const struct wire_cm *message)
{
    list_for_each (node, bucket(cm, CM_BY_REQUEST, message->sender_id)) {
        struct cm_connection *connection = connection_at(node, CM_BY_REQUEST);

        if (connection->peer_id == message->sender_id &&
            connection->transaction == message->transaction &&
            wire_paths_lead_together(&connection->route.path, &route->path))
            return connection;
    }
    return NULL;
}

struct cm_connection *cm_find_peer_qp(struct cm *cm, uint64_t guid, uint32_t qpn)
{
    list_for_each (node, bucket(cm, CM_BY_PEER_QP, qpn)) {
        struct cm_connection *connection = connection_at(node, CM_BY_PEER_QP);

        if (connection->peer_guid == guid && connection->attributes.peer_qpn == qpn)
            return connection;
    }
    return NULL;
}

struct cm_connection *cm_connection_new(struct cm *cm, const struct cm_route *route)
{
    /* At least half of the ids stay free, so that a random draw soon finds one. */
    struct cm_connection *connection =
        cm->count < cm->id_mask / 2 ? calloc(1, sizeof(*connection)) : NULL;

    if (!connection || timer_init(&cm->timers, &connection->timer) < 0) {
        free(connection);
        return NULL;
    }
    do
        connection->id = cm->id_base | (cm->owner->random(cm) & cm->id_mask);
    while (connection->id == 0 || cm_find(cm, connection->id));

    connection->cm = cm;
    connection->route = *route;
    connection->state = CM_CLOSED;
    connection->max_retries = CM_MAX_RETRIES;
    connection->max_wait = wire_timeout(CM_RESPONSE_TIMEOUT);
    connection->attributes = (struct hca_qp_attributes){
        .receive_psn = cm->owner->random(cm) & WIRE_24_BITS,
        .pkey = wire_path_pkey(&route->path),
        .port = route->path.port,
        .path = route->path,
    };
    for (int index = 0; index < CM_INDEXES; index++)
        list_init(&connection->index_nodes[index]);
    list_init(&connection->starting_node);
    list_init(&connection->released_node);
    cm_index(connection, CM_BY_ID);
    cm->count++;
    return connection;
}

void cm_connection_free(struct cm_connection *connection)
{
    struct cm *cm = connection->cm;

    for (int index = 0; index < CM_INDEXES; index++)
        list_remove(&connection->index_nodes[index]);
    list_remove(&connection->starting_node);
    list_remove(&connection->released_node);
    timer_destroy(&cm->timers, &connection->timer);
    cm->released_count -= connection->is_released;
    cm->count--;
    free(connection);
}

void cm_adopt(struct cm_connection *connection)
{
    struct cm *cm = connection->cm;

    if (connection->state == CM_CLOSED) {
        cm_connection_free(connection);
        return;
    }
    connection->is_released = true;
    list_append(&cm->released, &connection->released_node);
    if (++cm->released_count > CM_MAX_RELEASED)
        cm_connection_free(container_of(cm->released.next, struct cm_connection, released_node));
}

void cm_report(struct cm_connection *connection, enum cm_event event, const struct wire_cm *message)
{
    connection->was_disconnected |= event == CM_EVENT_DISCONNECTED;
    if (!connection->is_released)
        connection->cm->owner->event(connection, event, message);
}

struct wire_cm cm_message(const struct cm_connection *connection, enum wire_cm_kind kind)
{
    return (struct wire_cm){
        .kind = kind,
        .transaction = connection->transaction,
        .sender_id = connection->id,
        .receiver_id = connection->peer_id,
    };
}

static void stop_waiting(struct cm_connection *connection)
{
    timer_stop(&connection->cm->timers, &connection->timer);
    list_remove(&connection->starting_node);
}

static void wait_for(struct cm_connection *connection, uint64_t wait)
{
    stop_waiting(connection);
    connection->wait = wait;
    list_append(&connection->cm->starting, &connection->starting_node);
}

void cm_enter(struct cm_connection *connection, enum cm_state state)
{
    list_remove(&connection->index_nodes[CM_BY_PEER_QP]);
    if (state == CM_ESTABLISHED)
        cm_index(connection, CM_BY_PEER_QP);
    connection->state = state;
    connection->retries = 0;
    connection->grace = 0;
    connection->doubted_refusal = 0;
    if (state == CM_REQ_SENT || state == CM_REP_SENT || state == CM_DREQ_SENT ||
        state == CM_SIDR_SENT)
        /* If the peer allows fewer retries than we do, each must wait the whole timeout. */
        wait_for(connection, connection->max_retries == CM_MAX_RETRIES
                                 ? MIN(FIRST_WAIT, connection->max_wait)
                                 : connection->max_wait);
    else if (state == CM_TIMEWAIT)
        wait_for(connection, TIMEWAIT);
    else
        stop_waiting(connection);
}

void cm_send_again(struct cm_connection *connection)
{
    const struct cm_owner *owner = connection->cm->owner;
    const struct wire_cm *message = &connection->last_sent;

    if (!owner->aim || !wire_cm_is_request(message) || owner->aim(connection, message))
        owner->send(connection->cm, &connection->route, message);
}

void cm_send_and_enter(struct cm_connection *connection, const struct wire_cm *message,
                       enum cm_state state)
{
    connection->last_sent = *message;
    cm_enter(connection, state);
    cm_send_again(connection);
}

static void leave_timewait(struct cm_connection *connection)
{
    cm_enter(connection, CM_CLOSED);
    if (connection->is_released)
        cm_connection_free(connection);
    else if (connection->was_disconnected)
        cm_report(connection, CM_EVENT_TIMEWAIT_EXIT, NULL);
}

/* Reports a refusal in the peer's name, for a connection that has just left `state`. */
static void report_refusal(struct cm_connection *connection, enum cm_state state, uint16_t reason)
{
    if (state == CM_SIDR_SENT)
        cm_report(
            connection, CM_EVENT_LOOKUP_REPLY,
            &(struct wire_cm){.kind = WIRE_CM_SIDR_REP, .reason = reason ?: WIRE_SIDR_REJECTED});
    else
        cm_report(connection, CM_EVENT_REJECTED,
                  &(struct wire_cm){.kind = WIRE_CM_REJ, .reason = reason ?: WIRE_REJ_CONSUMER});
}

static void give_up(struct cm_connection *connection)
{
    enum cm_state state = connection->state;
    uint16_t refusal = connection->doubted_refusal;

    connection->has_given_up = !refusal;
    /* The peer may have had our messages and still be waiting, so it gets a REJ. */
    if (cm_reject(connection, WIRE_REJ_TIMEOUT, (struct cm_data){0}) < 0)
        cm_enter(connection, CM_TIMEWAIT);
    if (refusal)
        report_refusal(connection, state, refusal);
    else
        cm_report(connection, state == CM_DREQ_SENT ? CM_EVENT_DISCONNECTED : CM_EVENT_UNREACHABLE,
                  NULL);
}

static void expire(struct cm_connection *connection)
{
    unsigned max_retries =
        connection->doubted_refusal ? RETRIES_AFTER_REFUSAL : connection->max_retries;

    if (connection->state == CM_TIMEWAIT) {
        leave_timewait(connection);
    } else if (connection->grace || connection->retries++ < max_retries) {
        connection->grace -= MIN(connection->grace, connection->wait);
        wait_for(connection, MIN(2 * connection->wait, connection->max_wait));
        cm_send_again(connection);
    } else {
        give_up(connection);
    }
}

uint64_t cm_advance(struct cm *cm, uint64_t now)
{
    struct list due;

    /*
     * Ask is_in_transit() for every due connection before any retries. Otherwise one connection's
     * retry would be in transit, and would excuse the timeout of the next.
     */
    list_init(&due);
    for (struct timer *timer; (timer = timers_pop_due(&cm->timers, now));) {
        struct cm_connection *connection = container_of(timer, struct cm_connection, timer);

        if (cm->owner->is_in_transit && cm->owner->is_in_transit(cm, &connection->route))
            connection->grace += connection->wait;
        list_append(&due, &connection->starting_node);
    }
    for (struct list *node; (node = list_pop(&due));)
        expire(container_of(node, struct cm_connection, starting_node));

    for (struct list *node; (node = list_pop(&cm->starting));) {
        struct cm_connection *connection = container_of(node, struct cm_connection, starting_node);

        timer_start(&cm->timers, &connection->timer, now + connection->wait);
    }
    return timers_next_deadline(&cm->timers);
}

static void lose_peer(struct cm_connection *connection)
{
    enum cm_state state = connection->state;
    uint16_t refusal = connection->doubted_refusal;

    if (state == CM_TIMEWAIT || state == CM_CLOSED)
        return;
    cm_enter(connection, CM_TIMEWAIT);
    if (state == CM_ESTABLISHED || state == CM_DREQ_SENT)
        cm_report(connection, CM_EVENT_DISCONNECTED, NULL);
    else if (state != CM_SIDR_RECEIVED && state != CM_DREQ_RECEIVED)
        report_refusal(connection, state, refusal);
}

void cm_visit_peer(struct cm *cm, uint64_t peer, void (*visit)(struct cm_connection *connection))
{
    for (int i = 0; i < CM_BUCKETS; i++)
        list_for_each (node, &cm->indexes[CM_BY_ID][i])
            if (connection_at(node, CM_BY_ID)->route.peer == peer)
                visit(connection_at(node, CM_BY_ID));
}

void cm_peer_died(struct cm *cm, uint64_t peer)
{
    cm_visit_peer(cm, peer, lose_peer);
}
