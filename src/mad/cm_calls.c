/* What the user of a connection can do. */
#include "mad/cm_connection.h"

#include <errno.h>

enum {
    ACK_DELAY = 15,
    MAX_RETRY_COUNT = 7,
};

static bool put_data(struct wire_cm *message, struct cm_data data)
{
    if (data.length > wire_cm_private_size(message->kind))
        return false;
    if (data.length)
        memcpy(message->private_data, data.bytes, data.length);
    return true;
}

static void put_offer(struct wire_cm *message, struct cm_connection *connection,
                      const struct cm_offer *offer)
{
    connection->qpn = offer->qpn & WIRE_24_BITS;
    connection->attributes.responder_depth = offer->responder_depth;
    connection->attributes.requester_depth = offer->requester_depth;

    message->guid = connection->route.guid;
    message->qpn = connection->qpn;
    message->psn = connection->attributes.receive_psn;
    message->responder_depth = offer->responder_depth;
    message->requester_depth = offer->requester_depth;
    message->rnr_retry = MIN(offer->rnr_retry, MAX_RETRY_COUNT);
    message->flow_control = offer->flow_control;
    message->uses_srq = offer->uses_srq;
    message->ece_vendor = offer->ece_vendor & WIRE_24_BITS;
    message->ece_options = offer->ece_options;
}

/* Fills in a REQ. Linux's cm_format_req() also gives an XRC sender no responder resources. */
static void put_request(struct wire_cm *message, struct cm_connection *connection,
                        const struct cm_request *request)
{
    const struct wire_path *path = &connection->route.path;

    put_offer(message, connection, &request->offer);
    connection->attributes.mtu = request->mtu;
    connection->attributes.timeout = request->ack_timeout;
    connection->attributes.retry_count = MIN(request->retry_count, MAX_RETRY_COUNT);

    message->transport = request->type == HCA_RC   ? WIRE_CM_RC
                         : request->type == HCA_UC ? WIRE_CM_UC
                                                   : WIRE_CM_XRC;
    message->mtu = __builtin_ctz(request->mtu / 128);
    message->ack_timeout = request->ack_timeout;
    message->retry_count = connection->attributes.retry_count;
    message->sender_timeout = message->receiver_timeout = CM_RESPONSE_TIMEOUT;
    message->max_cm_retries = CM_MAX_RETRIES;
    message->sender_lid = message->receiver_lid = WIRE_PERMISSIVE_LID; /* RoCE has no LIDs */
    if (path->protocol == WIRE_INFINIBAND) {
        message->sender_lid = path->local_lid;
        message->receiver_lid = path->remote_lid;
        message->rate = path->rate;
        message->is_subnet_local = !path->has_grh;
    }
    message->sender_gid = path->local;
    message->receiver_gid = path->remote;
    message->flow_label = path->flow_label;
    message->traffic_class = path->traffic_class;
    message->hop_limit = path->hop_limit;
    message->service_level = path->service_level;
    if (request->type == HCA_XRC_SEND)
        message->responder_depth = 0;
}

int cm_connect(struct cm *cm, const struct cm_route *route, const struct cm_request *request,
               struct cm_connection **result)
{
    bool is_lookup = request->type == HCA_UD;
    struct wire_cm message = {
        .kind = is_lookup ? WIRE_CM_SIDR_REQ : WIRE_CM_REQ,
        .service = request->service,
        .pkey = wire_path_pkey(&route->path),
    };

    if (request->type == HCA_XRC_RECEIVE || !put_data(&message, request->offer.data))
        return -EINVAL;

    struct cm_connection *connection = cm_connection_new(cm, route);

    if (!connection)
        return -ENOMEM;
    connection->type = request->type;
    connection->service = request->service;
    message.transaction = connection->transaction = cm->owner->random(cm);
    message.sender_id = connection->id;
    if (!is_lookup)
        put_request(&message, connection, request);
    cm_send_and_enter(connection, &message, is_lookup ? CM_SIDR_SENT : CM_REQ_SENT);
    *result = connection;
    return 0;
}

static int answer_lookup(struct cm_connection *connection, enum wire_sidr_status status,
                         const struct cm_offer *offer)
{
    struct wire_cm message = cm_message(connection, WIRE_CM_SIDR_REP);

    if (!put_data(&message, offer->data))
        return -EINVAL;
    message.service = connection->service;
    message.reason = status;
    message.qpn = offer->qpn;
    message.qkey = offer->qkey;
    cm_send_and_enter(connection, &message, CM_TIMEWAIT);
    return 0;
}

int cm_accept(struct cm_connection *connection, const struct cm_offer *offer)
{
    struct wire_cm message = cm_message(connection, WIRE_CM_REP);

    if (connection->state == CM_SIDR_RECEIVED)
        return answer_lookup(connection, WIRE_SIDR_VALID, offer);
    if (connection->state != CM_REQ_RECEIVED || !put_data(&message, offer->data))
        return -EINVAL;
    put_offer(&message, connection, offer);
    message.ack_timeout = ACK_DELAY;
    /* As in Linux's cm_format_rep(), an XRC receiver's number goes in the EE context field. */
    if (connection->type == HCA_XRC_RECEIVE) {
        message.xrc_qpn = message.qpn;
        message.qpn = message.requester_depth = 0;
        message.uses_srq = true;
    }
    cm_send_and_enter(connection, &message, CM_REP_SENT);
    return 0;
}

int cm_confirm(struct cm_connection *connection)
{
    struct wire_cm message = cm_message(connection, WIRE_CM_RTU);

    if (connection->state != CM_REP_RECEIVED)
        return -EINVAL;
    cm_send_and_enter(connection, &message, CM_ESTABLISHED);
    return 0;
}

int cm_reject(struct cm_connection *connection, enum wire_cm_reason reason, struct cm_data data)
{
    struct wire_cm message = cm_message(connection, WIRE_CM_REJ);

    switch (connection->state) {
    case CM_SIDR_RECEIVED:
        return answer_lookup(connection, WIRE_SIDR_REJECTED, &(struct cm_offer){.data = data});
    case CM_REQ_RECEIVED:
        message.subject = WIRE_CM_ABOUT_REQ;
        break;
    case CM_REP_RECEIVED:
        message.subject = WIRE_CM_ABOUT_REP;
        break;
    case CM_REQ_SENT:
    case CM_REP_SENT:
        message.subject = WIRE_CM_ABOUT_OTHER;
        break;
    default:
        return -EINVAL;
    }
    if (!put_data(&message, data))
        return -EINVAL;
    message.reason = reason;
    if (reason == WIRE_REJ_TIMEOUT) {
        /*
         * We may not know the peer's id yet. It then finds the connection by our id and GUID: see
         * Linux's cm_acquire_rejected_id().
         */
        message.guid = connection->route.guid;
        message.info_length = sizeof(message.guid);
    }
    cm_send_and_enter(connection, &message, CM_TIMEWAIT);
    return 0;
}

int cm_data_arrived(struct cm_connection *connection)
{
    if (connection->state != CM_REP_SENT)
        return connection->state == CM_ESTABLISHED ? -EISCONN : -EINVAL;
    cm_enter(connection, CM_ESTABLISHED);
    cm_report(connection, CM_EVENT_ESTABLISHED, NULL);
    return 0;
}

void cm_disconnect(struct cm_connection *connection)
{
    struct wire_cm message = cm_message(connection, WIRE_CM_DREQ);

    /* In REP_SENT the peer may be connected already, with its RTU lost. */
    if (connection->state == CM_ESTABLISHED || connection->state == CM_REP_SENT) {
        message.transaction = connection->cm->owner->random(connection->cm);
        message.qpn = connection->attributes.peer_qpn;
        cm_send_and_enter(connection, &message, CM_DREQ_SENT);
    } else if (connection->state == CM_DREQ_RECEIVED) {
        message.kind = WIRE_CM_DREP;
        message.transaction = connection->dreq_transaction;
        cm_send_and_enter(connection, &message, CM_TIMEWAIT);
    }
}

/* Ends an exchange in any state. The reasons for rejecting are those of Linux's cm_destroy_id(). */
static void part(struct cm_connection *connection)
{
    enum cm_state state = connection->state;

    if (state == CM_SIDR_SENT)
        cm_enter(connection, CM_CLOSED);
    else if (cm_reject(connection, state == CM_REQ_SENT ? WIRE_REJ_TIMEOUT : WIRE_REJ_CONSUMER,
                       (struct cm_data){0}) < 0)
        cm_disconnect(connection);
}

void cm_release(struct cm_connection *connection)
{
    part(connection);
    cm_adopt(connection);
}

void cm_part_from(struct cm *cm, uint64_t peer)
{
    cm_visit_peer(cm, peer, part);
}

int cm_qp_attributes(const struct cm_connection *connection, enum hca_qp_state state,
                     struct hca_qp_attributes *attributes, uint32_t *mask)
{
    enum hca_qp_type type = connection->type;

    if (type == HCA_UD || connection->state >= CM_DREQ_SENT ||
        (state != HCA_INIT && !connection->has_peer_qp))
        return -EINVAL;
    *attributes = connection->attributes;
    attributes->access = HCA_REMOTE_WRITE;
    if (attributes->responder_depth)
        attributes->access |= HCA_REMOTE_READ | HCA_REMOTE_ATOMIC;

    switch (state) {
    case HCA_INIT:
        *mask = HCA_ATTR_ACCESS | HCA_ATTR_PKEY | HCA_ATTR_PORT;
        return 0;
    case HCA_RTR:
        *mask = HCA_ATTR_PATH | HCA_ATTR_MTU | HCA_ATTR_PEER_QPN | HCA_ATTR_RECEIVE_PSN;
        if (type == HCA_RC || type == HCA_XRC_RECEIVE)
            *mask |= HCA_ATTR_RESPONDER_DEPTH | HCA_ATTR_RNR_TIMER;
        return 0;
    case HCA_RTS:
        *mask = HCA_ATTR_SEND_PSN | (type == HCA_UC ? 0 : HCA_ATTR_TIMEOUT);
        if (type == HCA_RC || type == HCA_XRC_SEND)
            *mask |= HCA_ATTR_RETRY_COUNT | HCA_ATTR_RNR_RETRY | HCA_ATTR_REQUESTER_DEPTH;
        return 0;
    default:
        return -EINVAL;
    }
}
