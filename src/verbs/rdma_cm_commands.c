#include "verbs/rdma_cm_commands.h"

#include "base/errno_names.h"
#include "base/log.h"

#include <endian.h>
#include <errno.h>
#include <infiniband/ib.h>
#include <infiniband/sa.h>
#include <infiniband/verbs.h>
#include <stdlib.h>

/* The newest commands, which the headers of many systems lack. */
struct resolve_service {
    uint32_t id;
};

struct write_event {
    uint32_t id, reserved, event, status;
    uint64_t argument;
};

union arguments {
    struct rdma_ucm_create_id create;
    struct rdma_ucm_destroy_id destroy;
    struct rdma_ucm_bind_ip bind;
    struct rdma_ucm_bind wide_bind;
    struct rdma_ucm_resolve_ip resolve;
    struct rdma_ucm_resolve_addr wide_resolve;
    struct rdma_ucm_resolve_route route;
    struct rdma_ucm_query query;
    struct rdma_ucm_connect connect;
    struct rdma_ucm_listen listen;
    struct rdma_ucm_accept accept;
    struct rdma_ucm_reject reject;
    struct rdma_ucm_init_qp_attr qp;
    struct rdma_ucm_set_option option;
    struct rdma_ucm_notify notify;
    struct rdma_ucm_join_ip_mcast join;
    struct rdma_ucm_join_mcast wide_join;
    struct rdma_ucm_migrate_id migrate;
    struct write_event event;
};

struct call {
    struct cm_channel *channel;
    struct cm_id *id;
    union arguments in;
    union {
        uint32_t number; /* a handle, or a count of events */
        struct rdma_ucm_event_resp event;
        struct rdma_ucm_query_route_resp route;
        union rdma_cm_answer query;
        struct ib_uverbs_qp_attr qp;
    } out;
};

static int type_in_ib_space(uint8_t qp_type)
{
    switch (qp_type) {
    case 0:
        return HCA_QP_TYPES;
    case IBV_QPT_RC:
        return HCA_RC;
    case IBV_QPT_UC:
        return HCA_UC;
    case IBV_QPT_UD:
        return HCA_UD;
    case IBV_QPT_XRC_SEND:
        return HCA_XRC_SEND;
    case IBV_QPT_XRC_RECV:
        return HCA_XRC_RECEIVE;
    default:
        return -EINVAL;
    }
}

static int create_id(struct call *call)
{
    uint16_t space = call->in.create.ps;
    int type = space == CM_SPACE_TCP                              ? HCA_RC
               : space == CM_SPACE_UDP || space == CM_SPACE_IPOIB ? HCA_UD
               : space == CM_SPACE_IB ? type_in_ib_space(call->in.create.qp_type)
                                      : -EINVAL;
    int error = type < 0 ? type : cm_id_create(call->channel, space, type, &call->id);

    if (error)
        return error;
    call->id->user = call->in.create.uid;
    call->out.number = call->id->handle;
    return 0;
}

static int destroy_id(struct call *call)
{
    call->out.number = call->id->reported;
    cm_id_destroy(call->id);
    call->id = NULL;
    return 0;
}

/*
 * The *wide* commands have room for AF_IB addresses. librdmacm tries such an address when it
 * starts, in ucma_set_af_ib_support(), and avoids these commands if that fails, as it does on RoCE.
 * But its other threads use them until it knows.
 */
static int read_address(struct cm_address *address, const void *socket, size_t size)
{
    struct sockaddr_in6 ip;
    struct sockaddr_ib ib;

    memcpy(&ip, socket, sizeof(ip));
    if (ip.sin6_family != AF_IB || size < sizeof(ib) || !cm_default_device()->port.subnet)
        return cm_address_from_socket(address, &ip);
    memcpy(&ib, socket, sizeof(ib));
    *address = (struct cm_address){.port = be64toh(ib.sib_sid & ib.sib_sid_mask),
                                   .family = AF_IB,
                                   .pkey = be16toh(ib.sib_pkey),
                                   .service = be64toh(ib.sib_sid),
                                   .service_mask = be64toh(ib.sib_sid_mask)};
    memcpy(&address->ip, &ib.sib_addr, sizeof(address->ip));
    return 0;
}

static int bind_to(struct call *call, const void *socket, size_t size)
{
    struct cm_address address;

    return read_address(&address, socket, size) ?: cm_id_bind(call->id, &address);
}

static int bind_ip(struct call *call)
{
    return bind_to(call, &call->in.bind.addr, sizeof(call->in.bind.addr));
}

static int bind_wide(struct call *call)
{
    return bind_to(call, &call->in.wide_bind.addr, sizeof(call->in.wide_bind.addr));
}

static int resolve(struct call *call, const void *from, const void *to, size_t size)
{
    struct cm_address source, destination;

    if (read_address(&source, from, size) < 0 || read_address(&destination, to, size) < 0)
        return -EINVAL;
    return cm_id_resolve_address(call->id, &source, &destination);
}

static int resolve_ip(struct call *call)
{
    const struct rdma_ucm_resolve_ip *in = &call->in.resolve;

    return resolve(call, &in->src_addr, &in->dst_addr, sizeof(in->dst_addr));
}

static int resolve_wide(struct call *call)
{
    const struct rdma_ucm_resolve_addr *in = &call->in.wide_resolve;

    return resolve(call, &in->src_addr, &in->dst_addr, sizeof(in->dst_addr));
}

static int resolve_route(struct call *call)
{
    return cm_id_resolve_route(call->id, call->in.route.timeout_ms * MILLISECOND);
}

static int query_route(struct call *call)
{
    rdma_cm_describe_route(call->id, &call->out.route);
    return 0;
}

static struct cm_offer offer_from(const struct rdma_ucm_conn_param *parameters,
                                  const struct rdma_ucm_ece *ece)
{
    return (struct cm_offer){
        .qpn = parameters->qp_num,
        .qkey = CM_QKEY,
        .responder_depth = parameters->responder_resources,
        .requester_depth = parameters->initiator_depth,
        .rnr_retry = parameters->rnr_retry_count,
        .flow_control = parameters->flow_control,
        .uses_srq = parameters->srq,
        .ece_vendor = ece->vendor_id,
        .ece_options = ece->attr_mod,
        .data = {parameters->private_data, parameters->private_data_len},
    };
}

static int connect_id(struct call *call)
{
    const struct rdma_ucm_conn_param *parameters = &call->in.connect.conn_param;
    struct cm_offer offer = offer_from(parameters, &call->in.connect.ece);

    return parameters->valid ? cm_id_connect(call->id, &offer, parameters->retry_count) : -EINVAL;
}

static int listen_id(struct call *call)
{
    return cm_id_listen(call->id, call->in.listen.backlog);
}

/* Without parameters, it is the connecting side that accepts the reply. */
static int accept_id(struct call *call)
{
    struct cm_connection *connection = call->id->connection;
    struct cm_offer offer = offer_from(&call->in.accept.conn_param, &call->in.accept.ece);

    if (!connection)
        return -EINVAL;
    if (!call->in.accept.conn_param.valid)
        return cm_confirm(connection);

    int error = cm_accept(connection, &offer);

    if (error)
        cm_reject(connection, WIRE_REJ_CONSUMER, (struct cm_data){0});
    else
        call->id->user = call->in.accept.uid;
    return error;
}

static int reject_id(struct call *call)
{
    const struct rdma_ucm_reject *in = &call->in.reject;
    uint8_t reason = in->reason ? in->reason : WIRE_REJ_CONSUMER;

    if (!call->id->connection || (reason != WIRE_REJ_CONSUMER && reason != WIRE_REJ_VENDOR_OPTION))
        return -EINVAL;
    return cm_reject(call->id->connection, reason,
                     (struct cm_data){in->private_data, in->private_data_len});
}

static int disconnect_id(struct call *call)
{
    if (!call->id->connection)
        return -EINVAL;
    cm_disconnect(call->id->connection);
    return 0;
}

static int init_qp_attr(struct call *call)
{
    return rdma_cm_describe_qp(call->id, call->in.qp.qp_state, &call->out.qp);
}

static int get_event(struct call *call)
{
    struct cm_notice *notice = cm_id_take_notice(call->channel);

    if (!notice)
        return -EAGAIN;
    rdma_cm_describe_notice(notice, &call->out.event);
    free(notice);
    return 0;
}

/* Takes the first record that is for both directions, as Linux's ucma_set_ib_path() does. */
static int set_path(struct cm_id *id, const uint8_t *bytes, size_t size)
{
    struct ibv_path_data data;

    if (size % sizeof(data))
        return -EINVAL;
    for (size_t at = 0; bytes && at < size; at += sizeof(data)) {
        memcpy(&data, bytes + at, sizeof(data));

        struct wire_path_record record = wire_path_record_decode((const uint8_t *)&data.path);

        if (data.flags == RDMA_CM_PATH_FLAGS)
            return cm_id_set_route(id, &record);
    }
    return bytes ? -EINVAL : -EFAULT;
}

static int set_option(struct call *call)
{
    static const struct {
        enum cm_option option;
        uint8_t size;
    } options[] = {
        [RDMA_OPTION_ID_TOS] = {CM_TYPE_OF_SERVICE, sizeof(uint8_t)},
        [RDMA_OPTION_ID_REUSEADDR] = {CM_REUSE_ADDRESS, sizeof(int)},
        [RDMA_OPTION_ID_AFONLY] = {CM_FAMILY_ONLY, sizeof(int)},
        [RDMA_OPTION_ID_ACK_TIMEOUT] = {CM_ACK_TIMEOUT, sizeof(uint8_t)},
    };
    const struct rdma_ucm_set_option *in = &call->in.option;
    const uint8_t *bytes = (const void *)(uintptr_t)in->optval;

    if (in->level == RDMA_OPTION_IB && in->optname == RDMA_OPTION_IB_PATH &&
        cm_default_device()->port.subnet)
        return set_path(call->id, bytes, in->optlen);
    if (in->level != RDMA_OPTION_ID || in->optname >= ARRAY_SIZE(options))
        return -ENOSYS;
    if (in->optlen != options[in->optname].size)
        return -EINVAL;
    if (!bytes)
        return -EFAULT;

    int value = *bytes;

    if (in->optlen == sizeof(value))
        memcpy(&value, bytes, sizeof(value));
    return cm_id_set_option(call->id, options[in->optname].option, value);
}

static int notify(struct call *call)
{
    if (!call->id->connection || call->in.notify.event != IBV_EVENT_COMM_EST)
        return -EINVAL;
    return cm_data_arrived(call->id->connection);
}

static int join(struct call *call, const void *socket, size_t size, uint64_t user, bool only_sends)
{
    struct cm_address address;
    struct cm_group *group;

    if (read_address(&address, socket, size) < 0 || address.family == AF_UNSPEC)
        return -EINVAL;

    int error = cm_id_join(call->id, &address, only_sends, &group);

    if (error)
        return error;
    group->user = user;
    call->out.number = group->handle;
    return 0;
}

static int join_group(struct call *call)
{
    return join(call, &call->in.join.addr, sizeof(call->in.join.addr), call->in.join.uid, false);
}

static int join_wide(struct call *call)
{
    const struct rdma_ucm_join_mcast *in = &call->in.wide_join;

    if (in->join_flags >= RDMA_MC_JOIN_FLAG_RESERVED)
        return -EINVAL;
    return join(call, &in->addr, sizeof(in->addr), in->uid,
                in->join_flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER);
}

static int leave_group(struct call *call)
{
    struct cm_group *group = cm_group_find(call->in.destroy.id);

    if (!group)
        return -ENOENT;
    if (group->id->channel != call->channel)
        return -EINVAL;
    call->out.number = group->reported;
    cm_group_leave(group);
    return 0;
}

/* This one is written to the channel that the id moves to. */
static int migrate_id(struct call *call)
{
    struct cm_id *id = cm_id_find(call->in.migrate.id);

    if (!id || !id->channel)
        return -ENOENT;
    if (id->channel->queue.fd != (int)call->in.migrate.fd)
        return -EINVAL;
    call->out.number = id->reported;
    cm_id_migrate(id, call->channel);
    return 0;
}

static int query_wide(struct call *call)
{
    return rdma_cm_describe_part(call->id, call->in.query.option, &call->out.query);
}

/* Looking a service up by name, in the administrator's records, is not offered. */
static int resolve_service(struct call *call)
{
    return call->id->device && call->id->state == CM_ID_BOUND ? -EOPNOTSUPP : -EINVAL;
}

/* rdma_resolve_addrinfo() asks the resolver itself, and reports the result with this command. */
static int write_event(struct call *call)
{
    const struct write_event *in = &call->in.event;

    return cm_id_write_notice(call->id, in->event, (int)in->status, in->argument);
}

enum { NOWHERE = -1 };

struct command {
    const char *name;
    int (*run)(struct call *call);
    uint16_t min_in; /* older releases of librdmacm lack the last fields */
    int16_t id_at;
    int16_t response_at;
    uint16_t min_out, max_out;
};

#define SIZE(type)         sizeof(struct rdma_ucm_##type)
#define AT(type, field)    offsetof(struct rdma_ucm_##type, field)
#define ON_ID(type)        SIZE(type), AT(type, id)
#define ON_CHANNEL(type)   SIZE(type), NOWHERE
#define GIVES(type, size)  AT(type, response), size, size
#define GIVES_NUMBER(type) GIVES(type, sizeof(uint32_t))
#define GIVES_NOTHING      NOWHERE, 0, 0

#define COMMAND(name, ...) [RDMA_USER_CM_CMD_##name] = {#name, __VA_ARGS__}

static const struct command commands[] = {
    COMMAND(CREATE_ID, create_id, ON_CHANNEL(create_id), GIVES_NUMBER(create_id)),
    COMMAND(DESTROY_ID, destroy_id, ON_ID(destroy_id), GIVES_NUMBER(destroy_id)),
    COMMAND(BIND_IP, bind_ip, ON_ID(bind_ip), GIVES_NOTHING),
    COMMAND(RESOLVE_IP, resolve_ip, ON_ID(resolve_ip), GIVES_NOTHING),
    COMMAND(RESOLVE_ROUTE, resolve_route, ON_ID(resolve_route), GIVES_NOTHING),
    COMMAND(QUERY_ROUTE, query_route, ON_ID(query), AT(query, response),
            AT(query_route_resp, ibdev_index), SIZE(query_route_resp)),
    COMMAND(CONNECT, connect_id, AT(connect, ece), AT(connect, id), GIVES_NOTHING),
    COMMAND(LISTEN, listen_id, ON_ID(listen), GIVES_NOTHING),
    COMMAND(ACCEPT, accept_id, AT(accept, ece), AT(accept, id), GIVES_NOTHING),
    COMMAND(REJECT, reject_id, ON_ID(reject), GIVES_NOTHING),
    COMMAND(DISCONNECT, disconnect_id, ON_ID(disconnect), GIVES_NOTHING),
    COMMAND(INIT_QP_ATTR, init_qp_attr, ON_ID(init_qp_attr),
            GIVES(init_qp_attr, sizeof(struct ib_uverbs_qp_attr))),
    COMMAND(GET_EVENT, get_event, ON_CHANNEL(get_event), AT(get_event, response),
            AT(event_resp, reserved), SIZE(event_resp)),
    COMMAND(SET_OPTION, set_option, ON_ID(set_option), GIVES_NOTHING),
    COMMAND(NOTIFY, notify, ON_ID(notify), GIVES_NOTHING),
    COMMAND(JOIN_IP_MCAST, join_group, ON_ID(join_ip_mcast), GIVES_NUMBER(join_ip_mcast)),
    COMMAND(LEAVE_MCAST, leave_group, ON_CHANNEL(destroy_id), GIVES_NUMBER(destroy_id)),
    COMMAND(MIGRATE_ID, migrate_id, ON_CHANNEL(migrate_id), GIVES_NUMBER(migrate_id)),
    COMMAND(QUERY, query_wide, ON_ID(query), AT(query, response), AT(query_addr_resp, ibdev_index),
            SIZE(query_addr_resp)),
    COMMAND(BIND, bind_wide, ON_ID(bind), GIVES_NOTHING),
    COMMAND(RESOLVE_ADDR, resolve_wide, ON_ID(resolve_addr), GIVES_NOTHING),
    COMMAND(JOIN_MCAST, join_wide, ON_ID(join_mcast), GIVES_NUMBER(join_mcast)),
    [RDMA_CM_RESOLVE_SERVICE] = {"RESOLVE_IB_SERVICE", resolve_service,
                                 sizeof(struct resolve_service), 0, GIVES_NOTHING},
    [RDMA_CM_WRITE_EVENT] = {"WRITE_CM_EVENT", write_event, sizeof(struct write_event), 0,
                             GIVES_NOTHING},
};

static int find_id(const struct command *command, struct call *call)
{
    uint32_t handle;

    memcpy(&handle, (const char *)&call->in + command->id_at, sizeof(handle));
    call->id = cm_id_find(handle);
    if (!call->id)
        return -ENOENT;
    if (call->id->channel != call->channel)
        return -EINVAL;
    if (call->id->state < CM_ID_INHERITED || command->run == destroy_id)
        return 0;
    return call->id->state == CM_ID_INHERITED ? -EACCES : -EIO;
}

static int run(const struct command *command, struct call *call, size_t room)
{
    uint64_t response = 0;

    if (command->response_at != NOWHERE) {
        memcpy(&response, (const char *)&call->in + command->response_at, sizeof(response));
        if (room < command->min_out)
            return -ENOSPC;
        if (!response)
            return -EFAULT;
    }

    int error = command->id_at == NOWHERE ? 0 : find_id(command, call);

    if (!error)
        error = command->run(call);
    if (call->id)
        cm_id_show(call->id);
    if (!error && response)
        memcpy((void *)(uintptr_t)response, &call->out, MIN(room, command->max_out));
    return error;
}

int rdma_cm_execute(struct cm_channel *channel, const void *bytes, size_t size)
{
    struct rdma_ucm_cmd_hdr header;
    struct call call;

    if (size < sizeof(header))
        return -EINVAL;
    memcpy(&header, bytes, sizeof(header));
    if (header.cmd >= ARRAY_SIZE(commands))
        return -EINVAL;
    if (!commands[header.cmd].run)
        return -ENOSYS;

    const struct command *command = &commands[header.cmd];

    if (header.in > size - sizeof(header) || header.in < command->min_in)
        return -EINVAL;
    memset(&call, 0, sizeof(call));
    memcpy(&call.in, (const char *)bytes + sizeof(header), MIN(header.in, sizeof(call.in)));
    call.channel = channel;

    int error = run(command, &call, header.out);

    if (error != -EAGAIN)
        log_call("rdma_cm %s: %s", command->name, error ? errno_symbol(-error) : "ok");
    return error;
}
