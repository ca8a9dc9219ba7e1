/* What each message does in each state. Whatever is not named here is a duplicate, or late. */
#include "mad/cm_connection.h"

#include <errno.h>

/* The shortest wait, so that a peer cannot make us spin by asking for a tiny timeout. */
#define MIN_WAIT (10 * MILLISECOND)

/*
 * Answers a message that belongs to no connection of ours, or to one that is over. A DREQ still
 * gets its DREP, as in Linux's cm_dreq_handler(). A lookup of an unknown service is "unsupported",
 * as in cm_sidr_req_handler().
 */
static void refuse(struct cm *cm, const struct cm_route *route, const struct wire_cm *message,
                   enum wire_cm_reason reason)
{
    struct wire_cm answer = {
        .kind = WIRE_CM_REJ,
        .transaction = message->transaction,
        .sender_id = message->receiver_id,
        .receiver_id = message->sender_id,
        .subject = message->kind == WIRE_CM_REP ? WIRE_CM_ABOUT_REP : WIRE_CM_ABOUT_REQ,
        .reason = reason,
    };

    if (message->kind == WIRE_CM_DREQ) {
        answer.kind = WIRE_CM_DREP;
    } else if (message->kind == WIRE_CM_SIDR_REQ) {
        answer.kind = WIRE_CM_SIDR_REP;
        answer.service = message->service;
        answer.reason =
            reason == WIRE_REJ_INVALID_SERVICE ? WIRE_SIDR_UNSUPPORTED : WIRE_SIDR_REJECTED;
    }
    cm->owner->send(cm, route, &answer);
}

/*
 * Answers a repeated REQ or REP with an MRA, while our user has yet to decide. See Linux's
 * cm_dup_req_handler() and cm_dup_rep_handler().
 */
static void ask_for_time(struct cm_connection *connection, enum wire_cm_subject subject)
{
    struct wire_cm message = cm_message(connection, WIRE_CM_MRA);

    message.subject = subject;
    message.sender_timeout = CM_SERVICE_TIMEOUT;
    connection->cm->owner->send(connection->cm, &connection->route, &message);
}

/*
 * If a peer offers a QP that we still have a connection to, it has forgotten that connection. Ends
 * it and returns true. Linux's cm_match_req() and cm_rep_handler() do the same.
 */
static bool end_stale_connection(struct cm *cm, uint64_t guid, uint32_t qpn)
{
    struct cm_connection *stale = cm_find_peer_qp(cm, guid, qpn);

    if (stale)
        cm_disconnect(stale);
    return stale;
}

/* The peer's requester depth is our responder depth and the reverse, as in cm_req_handler(). */
static void take_offer(struct cm_connection *connection, const struct wire_cm *message,
                       uint32_t qpn)
{
    connection->peer_id = message->sender_id;
    connection->peer_guid = message->guid;
    connection->has_peer_qp = true;
    connection->attributes.peer_qpn = qpn;
    connection->attributes.send_psn = message->psn;
    connection->attributes.responder_depth = message->requester_depth;
    connection->attributes.requester_depth = message->responder_depth;
    connection->attributes.rnr_retry = message->rnr_retry;
}

static void take_req(struct cm_connection *connection, const struct wire_cm *req)
{
    struct wire_path *path = &connection->route.path;

    connection->type = req->transport == WIRE_CM_RC   ? HCA_RC
                       : req->transport == WIRE_CM_UC ? HCA_UC
                                                      : HCA_XRC_RECEIVE;
    connection->max_retries = req->max_cm_retries;
    connection->max_wait = MAX(wire_timeout(req->sender_timeout), MIN_WAIT);
    path->flow_label = req->flow_label;
    path->traffic_class = req->traffic_class;
    path->service_level = req->service_level;
    if (req->hop_limit)
        path->hop_limit = req->hop_limit;
    /* The datagram itself need not have had a GRH. */
    if (path->protocol == WIRE_INFINIBAND) {
        path->remote = req->sender_gid;
        path->rate = req->rate;
        path->hop_limit = req->hop_limit;
        path->has_grh = req->hop_limit > 1;
    }
    connection->attributes.path = *path;
    connection->attributes.mtu = 128 << req->mtu;
    connection->attributes.timeout = req->ack_timeout;
    connection->attributes.retry_count = req->retry_count;
    take_offer(connection, req, req->qpn);
}

/* Returns 0, or why a REQ cannot be served. */
static int check_req(struct cm *cm, const struct wire_path *path, const struct wire_cm *req)
{
    if (req->transport != WIRE_CM_RC && req->transport != WIRE_CM_UC &&
        req->transport != WIRE_CM_XRC)
        return WIRE_REJ_INVALID_TRANSPORT;
    if (req->mtu == 0 || 128 << req->mtu > WIRE_MAX_MTU)
        return WIRE_REJ_INVALID_MTU;
    if (path->protocol == WIRE_INFINIBAND &&
        (req->sender_lid != path->remote_lid || req->receiver_lid != path->local_lid))
        return WIRE_REJ_INVALID_LID;
    if (!wire_path_leads_to(path, &req->sender_gid, req->sender_lid) ||
        !wire_gid_equal(&req->receiver_gid, &path->local))
        return WIRE_REJ_INVALID_GID;
    return end_stale_connection(cm, req->guid, req->qpn) ? WIRE_REJ_STALE : 0;
}

/* Returns what the owner's request callback may. */
static int offer_request(struct cm *cm, const struct cm_route *route, const struct wire_cm *message)
{
    struct cm_connection *connection = cm_connection_new(cm, route);

    if (!connection)
        return WIRE_REJ_NO_RESOURCES;
    connection->is_passive = true;
    connection->peer_id = message->sender_id;
    connection->transaction = message->transaction;
    connection->service = message->service;
    cm_index(connection, CM_BY_REQUEST);
    if (message->kind == WIRE_CM_REQ) {
        take_req(connection, message);
        cm_enter(connection, CM_REQ_RECEIVED);
    } else {
        connection->type = HCA_UD;
        cm_enter(connection, CM_SIDR_RECEIVED);
    }

    int verdict = cm->owner->request(connection, message);

    if (verdict != 0)
        cm_connection_free(connection);
    return verdict;
}

static void receive_request_again(struct cm_connection *connection, const struct wire_cm *message)
{
    enum wire_cm_kind last = connection->last_sent.kind;

    if (connection->state == CM_REQ_RECEIVED)
        ask_for_time(connection, WIRE_CM_ABOUT_REQ);
    else if (connection->state == CM_REP_SENT || last == WIRE_CM_REJ || last == WIRE_CM_SIDR_REP)
        cm_send_again(connection);
    else if (connection->state >= CM_TIMEWAIT)
        refuse(connection->cm, &connection->route, message, WIRE_REJ_STALE);
}

static void receive_request(struct cm *cm, const struct cm_route *route,
                            const struct wire_cm *message)
{
    struct cm_connection *known = cm_find_request(cm, route, message);

    if (known) {
        receive_request_again(known, message);
        return;
    }

    int verdict = message->kind == WIRE_CM_REQ ? check_req(cm, &route->path, message) : 0;

    if (verdict == 0)
        verdict = offer_request(cm, route, message);
    if (verdict > 0)
        refuse(cm, route, message, verdict);
}

static void receive_first_rep(struct cm_connection *connection, const struct wire_cm *rep)
{
    uint32_t qpn = connection->type == HCA_XRC_SEND ? rep->xrc_qpn : rep->qpn;

    take_offer(connection, rep, qpn);
    cm_enter(connection, CM_REP_RECEIVED);
    if (end_stale_connection(connection->cm, rep->guid, qpn)) {
        cm_reject(connection, WIRE_REJ_STALE, (struct cm_data){0});
        cm_report(connection, CM_EVENT_REJECTED, &connection->last_sent);
    } else {
        cm_report(connection, CM_EVENT_REPLY, rep);
    }
}

static void receive_rep(struct cm_connection *connection, const struct wire_cm *rep)
{
    if (connection->is_passive || connection->type == HCA_UD)
        return;
    if (connection->state == CM_REQ_SENT)
        receive_first_rep(connection, rep);
    else if (connection->state == CM_REP_RECEIVED)
        ask_for_time(connection, WIRE_CM_ABOUT_REP);
    else if (connection->state == CM_ESTABLISHED ||
             (connection->last_sent.kind == WIRE_CM_REJ && connection->has_peer_qp))
        cm_send_again(connection);
    else if (connection->state >= CM_TIMEWAIT)
        refuse(connection->cm, &connection->route, rep, WIRE_REJ_STALE);
}

/*
 * An MRA asks for more time (Linux's cm_mra_handler()). We go on retrying, in case the answer gets
 * lost, but do not count those retries until the time is over.
 */
static void receive_mra(struct cm_connection *connection, const struct wire_cm *mra)
{
    if ((connection->state == CM_REQ_SENT && mra->subject == WIRE_CM_ABOUT_REQ) ||
        (connection->state == CM_REP_SENT && mra->subject == WIRE_CM_ABOUT_REP)) {
        connection->grace = wire_timeout(mra->sender_timeout);
        connection->doubted_refusal = 0;
    }
}

/*
 * Some servers, such as perftest's, start to listen while the client dials, and count on being in
 * time. So if the first try finds nobody, the retry decides.
 */
static bool doubt_refusal(struct cm_connection *connection, const struct wire_cm *answer)
{
    bool found_nobody =
        answer->kind == WIRE_CM_REJ
            ? connection->state == CM_REQ_SENT && answer->reason == WIRE_REJ_INVALID_SERVICE
            : answer->kind == WIRE_CM_SIDR_REP && connection->state == CM_SIDR_SENT &&
                  answer->reason == WIRE_SIDR_UNSUPPORTED;

    if (!found_nobody || connection->retries || connection->doubted_refusal)
        return false;
    connection->doubted_refusal = answer->reason;
    return true;
}

static void receive_rej(struct cm_connection *connection, const struct wire_cm *rej)
{
    enum cm_state state = connection->state;

    if (state > CM_DREQ_SENT)
        return;
    cm_enter(connection, CM_TIMEWAIT);
    if (state == CM_DREQ_SENT)
        cm_report(connection, CM_EVENT_DISCONNECTED, NULL);
    else
        cm_report(connection, CM_EVENT_REJECTED, rej);
}

/* As in Linux's cm_dreq_handler(), a DREQ that names another QP is ignored. */
static void receive_dreq(struct cm_connection *connection, const struct wire_cm *dreq)
{
    enum cm_state state = connection->state;

    if (state >= CM_TIMEWAIT || !connection->has_peer_qp) {
        refuse(connection->cm, &connection->route, dreq, WIRE_REJ_STALE);
        return;
    }
    if (state == CM_REQ_RECEIVED || state == CM_DREQ_RECEIVED || dreq->qpn != connection->qpn)
        return;
    connection->dreq_transaction = dreq->transaction;
    cm_enter(connection, CM_DREQ_RECEIVED);
    if (state == CM_DREQ_SENT) /* both ends sent a DREQ, so our user has agreed already */
        cm_disconnect(connection);
    cm_report(connection, CM_EVENT_DISCONNECTED, dreq);
}

/* Takes an answer that only one state awaits. */
static void receive_answer(struct cm_connection *connection, const struct wire_cm *message,
                           enum cm_state from, enum cm_state to, enum cm_event event)
{
    if (connection->state != from)
        return;
    cm_enter(connection, to);
    cm_report(connection, event, message);
}

/* The connection that a message is for, if it comes from that connection's peer. */
static struct cm_connection *addressee(struct cm *cm, const struct cm_route *route,
                                       const struct wire_cm *message)
{
    if (message->kind == WIRE_CM_REJ && message->receiver_id == 0)
        return cm_find_request(cm, route, message);

    struct cm_connection *connection = cm_find(cm, message->receiver_id);

    if (!connection || !wire_paths_lead_together(&connection->route.path, &route->path))
        return NULL;
    if (connection->has_peer_qp)
        return connection->peer_id == message->sender_id ? connection : NULL;
    /* The answer may be to an earlier request, which had drawn the same id. */
    return connection->transaction == message->transaction ? connection : NULL;
}

void cm_receive(struct cm *cm, const struct cm_route *route, const struct wire_cm *message)
{
    if (wire_cm_is_request(message)) {
        receive_request(cm, route, message);
        return;
    }

    struct cm_connection *connection = addressee(cm, route, message);

    if (!connection) {
        if (message->kind == WIRE_CM_REP || message->kind == WIRE_CM_DREQ)
            refuse(cm, route, message, WIRE_REJ_INVALID_ID);
        return;
    }
    if (doubt_refusal(connection, message))
        return;
    switch (message->kind) {
    case WIRE_CM_MRA:
        receive_mra(connection, message);
        break;
    case WIRE_CM_REJ:
        receive_rej(connection, message);
        break;
    case WIRE_CM_REP:
        receive_rep(connection, message);
        break;
    case WIRE_CM_RTU:
        receive_answer(connection, message, CM_REP_SENT, CM_ESTABLISHED, CM_EVENT_ESTABLISHED);
        break;
    case WIRE_CM_DREQ:
        receive_dreq(connection, message);
        break;
    case WIRE_CM_DREP:
        receive_answer(connection, message, CM_DREQ_SENT, CM_TIMEWAIT, CM_EVENT_DISCONNECTED);
        break;
    case WIRE_CM_SIDR_REP:
        receive_answer(connection, message, CM_SIDR_SENT, CM_TIMEWAIT, CM_EVENT_LOOKUP_REPLY);
        break;
    }
}
