/* Events, routes and QP attributes in the forms that librdmacm reads. */
#include "verbs/rdma_cm_commands.h"

#include <endian.h>
#include <errno.h>
#include <infiniband/ib.h>
#include <infiniband/sa.h>
#include <infiniband/verbs.h>

enum { PORT_NUMBER = 1 };

static enum ibv_mtu mtu_code(uint16_t bytes)
{
    return __builtin_ctz(bytes / 128);
}

static void describe_path(const struct wire_path *path, struct ib_uverbs_ah_attr *address)
{
    memcpy(address->grh.dgid, &path->remote, sizeof(path->remote));
    address->grh.flow_label = path->flow_label;
    address->grh.sgid_index = path->gid_index;
    address->grh.hop_limit = path->hop_limit;
    address->grh.traffic_class = path->traffic_class;
    address->sl = path->service_level;
    address->is_global = wire_path_has_grh(path);
    address->port_num = PORT_NUMBER;
    if (path->protocol != WIRE_INFINIBAND)
        return;
    address->dlid = path->remote_lid;
    address->src_path_bits = path->path_bits;
    address->static_rate = path->rate;
}

/* Copies the whole field of private data, because a message does not say how much of it is used. */
static uint8_t copy_private_data(const struct cm_notice *notice, uint8_t *to)
{
    const struct wire_cm *message = &notice->message;
    size_t header = wire_cm_is_request(message) ? cm_id_header_size(notice->id) : 0;
    size_t length = message->kind ? wire_cm_private_size(message->kind) - header : 0;

    memcpy(to, message->private_data + header, length);
    return length;
}

static void describe_datagram_notice(const struct cm_notice *notice, struct rdma_ucm_ud_param *ud)
{
    ud->private_data_len = copy_private_data(notice, ud->private_data);
    if (notice->group && notice->type == CM_GROUP_JOINED) {
        describe_path(&notice->group->path, &ud->ah_attr);
        ud->qp_num = WIRE_MULTICAST_QPN;
        ud->qkey = CM_QKEY;
    } else if (notice->type == CM_CONNECTED) {
        describe_path(&notice->id->path, &ud->ah_attr);
        ud->qp_num = notice->message.qpn;
        ud->qkey = notice->message.qkey;
    }
}

/*
 * A peer may ask to have more READs outstanding than we can answer. Servers often accept with the
 * event's own parameters, which librdmacm would then refuse. So the event reports a depth that we
 * can meet. Today's cards need no such care, since their two limits are equal. Under --profile the
 * event is left as that card would report it.
 */
static uint8_t depth_to_offer(uint8_t asked)
{
    return process_settings()->profile ? asked : MIN(asked, HCA_MAX_RESPONDER_DEPTH);
}

static void describe_connection_notice(const struct cm_notice *notice,
                                       struct rdma_ucm_conn_param *connection)
{
    const struct wire_cm *message = &notice->message;

    if (message->kind == WIRE_CM_REQ || message->kind == WIRE_CM_REP) {
        connection->qp_num = message->qpn ? message->qpn : message->xrc_qpn;
        connection->responder_resources = depth_to_offer(message->requester_depth);
        connection->initiator_depth = message->responder_depth;
        connection->retry_count = message->retry_count;
        connection->rnr_retry_count = message->rnr_retry;
        connection->flow_control = message->flow_control;
        connection->srq = message->uses_srq;
    } else if (message->kind != WIRE_CM_REJ) {
        return;
    }
    connection->private_data_len = copy_private_data(notice, connection->private_data);
}

void rdma_cm_describe_notice(const struct cm_notice *notice, struct rdma_ucm_event_resp *event)
{
    const struct cm_id *subject = notice->newcomer ? notice->newcomer : notice->id;

    event->uid = notice->group ? notice->group->user : notice->id->user;
    event->id = notice->group ? notice->group->handle : subject->handle;
    event->event = notice->type;
    event->status = notice->status;
    event->ece = (struct rdma_ucm_ece){notice->message.ece_vendor, notice->message.ece_options};
    if (notice->type >= CM_FROM_PROGRAM)
        memcpy(&event->param, &notice->argument, sizeof(notice->argument));
    else if (subject->type == HCA_UD)
        describe_datagram_notice(notice, &event->param.ud);
    else
        describe_connection_notice(notice, &event->param.conn);
}

/* As far as the id has come. Its `count` is 1 once it has a route. */
static struct wire_path_record record_of(const struct cm_id *id)
{
    const struct cm_connection *connection = id->type == HCA_UD ? NULL : id->connection;
    const struct wire_path *path = &id->path;
    struct wire_path_record record = {0};

    if (!id->device)
        return record;
    record.pkey = wire_path_pkey(path) ?: port_record(&id->device->port)->pkeys[0];
    record.sgid = path->local;
    if (id->state >= CM_ID_HAS_ADDRESS)
        record.dgid = path->remote;
    if (id->state < CM_ID_HAS_ROUTE)
        return record;
    record.count = record.is_reversible = 1;
    record.flow_label = path->flow_label;
    record.hop_limit = path->hop_limit;
    record.traffic_class = path->traffic_class;
    record.service_level = path->service_level;
    record.mtu = mtu_code(connection ? connection->attributes.mtu : id->mtu ?: id->device->port.mtu);
    record.lifetime = MAX(cm_id_ack_timeout(id), 1) - 1; /* half of the round trip */
    record.mtu_selector = record.lifetime_selector = WIRE_SA_EXACTLY;
    if (path->protocol == WIRE_INFINIBAND) {
        record.service = cm_id_remote_service(id);
        record.slid = path->local_lid;
        record.dlid = path->remote_lid;
        record.rate = path->rate;
        record.rate_selector = WIRE_SA_EXACTLY;
    }
    return record;
}

void rdma_cm_describe_route(const struct cm_id *id, struct rdma_ucm_query_route_resp *route)
{
    struct wire_path_record record = record_of(id);

    cm_address_to_socket(&id->local, &route->src_addr);
    cm_address_to_socket(&id->remote, &route->dst_addr);
    route->ibdev_index = -1; /* so that librdmacm goes by the GUID */
    route->node_guid = id->device ? htobe64(id->device->guid) : 0;
    route->port_num = id->device ? PORT_NUMBER : 0;
    route->num_paths = record.count;
    route->ib_route[0] = (struct ib_user_path_rec){
        .dlid = htobe16(record.dlid),
        .slid = htobe16(record.slid),
        .flow_label = htobe32(record.flow_label),
        .reversible = record.is_reversible,
        .mtu = record.mtu,
        .pkey = htobe16(record.pkey),
        .hop_limit = record.hop_limit,
        .traffic_class = record.traffic_class,
        .numb_path = record.count,
        .sl = record.service_level,
        .mtu_selector = record.mtu_selector,
        .rate_selector = record.rate_selector,
        .rate = record.rate,
        .packet_life_time_selector = record.lifetime_selector,
        .packet_life_time = record.lifetime,
    };
    memcpy(route->ib_route[0].sgid, &record.sgid, sizeof(record.sgid));
    memcpy(route->ib_route[0].dgid, &record.dgid, sizeof(record.dgid));
}

/* These two return the size of what they wrote. */
static uint16_t widen_gid(const struct wire_gid *gid, uint16_t pkey, uint64_t service,
                          struct __kernel_sockaddr_storage *to)
{
    struct sockaddr_ib address = {.sib_family = AF_IB,
                                  .sib_pkey = htobe16(pkey),
                                  .sib_sid = htobe64(service),
                                  .sib_sid_mask = UINT64_MAX};

    memcpy(&address.sib_addr, gid, sizeof(address.sib_addr));
    memcpy(to, &address, sizeof(address));
    return sizeof(address);
}

static uint16_t widen(const struct cm_address *address, uint64_t service,
                      struct __kernel_sockaddr_storage *to)
{
    struct sockaddr_in6 ip;

    if (address->family == AF_IB)
        return widen_gid(&address->ip, address->pkey, service, to);
    cm_address_to_socket(address, &ip);
    memcpy(to, &ip, sizeof(ip));
    if (ip.sin6_family == AF_UNSPEC)
        return 0;
    return ip.sin6_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(ip);
}

/* The same route, a part at a time. */
int rdma_cm_describe_part(const struct cm_id *id, uint32_t part, union rdma_cm_answer *answer)
{
    struct wire_path_record record = record_of(id);
    struct rdma_ucm_query_addr_resp *ends = &answer->ends;
    uint64_t ours = wire_cm_service(id->space, id->local.port), theirs = cm_id_remote_service(id);

    switch (part) {
    case RDMA_USER_CM_QUERY_PATH:
        answer->paths.count = record.count;
        answer->paths.first.flags = RDMA_CM_PATH_FLAGS;
        wire_path_record_encode(&record, (uint8_t *)answer->paths.first.path_rec);
        return 0;
    case RDMA_USER_CM_QUERY_ADDR:
        ends->src_size = widen(&id->local, ours, &ends->src_addr);
        ends->dst_size = widen(&id->remote, theirs, &ends->dst_addr);
        break;
    case RDMA_USER_CM_QUERY_GID:
        ends->src_size = widen_gid(&record.sgid, record.pkey, ours, &ends->src_addr);
        ends->dst_size = widen_gid(&record.dgid, record.pkey, theirs, &ends->dst_addr);
        break;
    default:
        return -ENOSYS;
    }
    ends->node_guid = id->device ? htobe64(id->device->guid) : 0;
    ends->port_num = id->device ? PORT_NUMBER : 0;
    ends->pkey = htobe16(record.pkey);
    ends->ibdev_index = -1;
    return 0;
}

static uint32_t verbs_mask(uint32_t mask)
{
    static const struct {
        uint32_t ours, theirs;
    } bits[] = {
        {HCA_ATTR_ACCESS, IBV_QP_ACCESS_FLAGS},
        {HCA_ATTR_PKEY, IBV_QP_PKEY_INDEX},
        {HCA_ATTR_PORT, IBV_QP_PORT},
        {HCA_ATTR_QKEY, IBV_QP_QKEY},
        {HCA_ATTR_PATH, IBV_QP_AV},
        {HCA_ATTR_MTU, IBV_QP_PATH_MTU},
        {HCA_ATTR_TIMEOUT, IBV_QP_TIMEOUT},
        {HCA_ATTR_RETRY_COUNT, IBV_QP_RETRY_CNT},
        {HCA_ATTR_RNR_RETRY, IBV_QP_RNR_RETRY},
        {HCA_ATTR_RECEIVE_PSN, IBV_QP_RQ_PSN},
        {HCA_ATTR_REQUESTER_DEPTH, IBV_QP_MAX_QP_RD_ATOMIC},
        {HCA_ATTR_RNR_TIMER, IBV_QP_MIN_RNR_TIMER},
        {HCA_ATTR_SEND_PSN, IBV_QP_SQ_PSN},
        {HCA_ATTR_RESPONDER_DEPTH, IBV_QP_MAX_DEST_RD_ATOMIC},
        {HCA_ATTR_PEER_QPN, IBV_QP_DEST_QPN},
    };
    uint32_t result = IBV_QP_STATE;

    for (size_t i = 0; i < ARRAY_SIZE(bits); i++)
        if (mask & bits[i].ours)
            result |= bits[i].theirs;
    return result;
}

int rdma_cm_describe_qp(struct cm_id *id, uint32_t state, struct ib_uverbs_qp_attr *qp)
{
    struct hca_qp_attributes attributes;
    uint32_t mask;

    /* The engine numbers states and access rights as the verbs do. */
    int error = state < HCA_STATES ? cm_id_qp_attributes(id, state, &attributes, &mask) : -EINVAL;

    if (error)
        return error;
    qp->qp_attr_mask = verbs_mask(mask);
    qp->qp_state = state;
    qp->qp_access_flags = attributes.access;
    qp->port_num = PORT_NUMBER;
    qp->pkey_index = attributes.pkey_index;
    qp->qkey = attributes.qkey;
    qp->rq_psn = attributes.receive_psn;
    qp->sq_psn = attributes.send_psn;
    qp->dest_qp_num = attributes.peer_qpn;
    qp->max_rd_atomic = attributes.requester_depth;
    qp->max_dest_rd_atomic = attributes.responder_depth;
    qp->min_rnr_timer = attributes.rnr_timer;
    qp->timeout = attributes.timeout;
    qp->retry_cnt = attributes.retry_count;
    qp->rnr_retry = attributes.rnr_retry;
    if (mask & HCA_ATTR_PATH) {
        describe_path(&attributes.path, &qp->ah_attr);
        qp->path_mtu = mtu_code(attributes.mtu);
    }
    return 0;
}
