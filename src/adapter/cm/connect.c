/* From an address to a connection: binding, resolving, connecting, and taking requests. */
#include "adapter/cm/id.h"

#include "adapter/cm/ports.h"
#include "adapter/cm/service.h"
#include "adapter/cm/subnet.h"
#include "base/clock.h"
#include "base/random.h"

#include <errno.h>

/*
 * Some servers bind, announce their port, and only then listen. Between hosts they are listening
 * before the client's request arrives. Here the announcement often wakes the client on the server's
 * own core, so a request for a port that was bound this recently is left to be retried.
 */
#define TIME_TO_LISTEN (500 * MILLISECOND)

enum {
    ROCE_PACKET_LIFETIME = 16, /* 0.27 s: Linux's CMA_IBOE_PACKET_LIFETIME */
    MAX_BACKLOG = 1024,
    FLOW_LABEL_MASK = 0xfffff,
};

/* The service id of an AF_IB address picks the port space, as in Linux's cma_select_ib_ps(). */
static int choose_space(struct cm_id *id, const struct cm_address *address)
{
    static const enum cm_space spaces[] = {CM_SPACE_IB, CM_SPACE_TCP, CM_SPACE_UDP};

    for (size_t i = 0; i < ARRAY_SIZE(spaces); i++) {
        uint64_t difference = address->service ^ wire_cm_service(spaces[i], 0);

        if ((id->space == spaces[i] || id->space == CM_SPACE_IB) &&
            !((difference & address->service_mask) >> 16)) {
            id->space = spaces[i];
            return 0;
        }
    }
    return -EPROTONOSUPPORT;
}

int cm_id_bind(struct cm_id *id, const struct cm_address *address)
{
    if (id->state != CM_ID_IDLE || address->family == AF_UNSPEC)
        return -EINVAL;

    const struct device *device;
    int error = cm_device_to_bind(address, &device);

    if (error || (address->family == AF_IB && (error = choose_space(id, address))))
        return error;
    if (device && device->port.is_removed)
        return -ENODEV;
    id->local = *address;
    error = cm_port_bind(id);
    if (error) {
        id->local = (struct cm_address){0};
        return error;
    }
    id->device = device;
    id->state = CM_ID_BOUND;
    id->bound_at = clock_now();
    return device ? cm_start_path(device, address, &id->path) : 0;
}

/*
 * An unbound id is bound to the IPv4 wildcard, as in Linux's rdma_listen(). The backlog is limited
 * as in ucma_listen().
 */
int cm_id_listen(struct cm_id *id, uint32_t backlog)
{
    struct cm_address any = {.ip = wire_gid_from_ipv4(&(in_addr_t){0}), .family = AF_INET};
    int error = id->state == CM_ID_IDLE ? cm_id_bind(id, &any) : 0;

    if (error)
        return error;
    if (id->state != CM_ID_BOUND)
        return -EINVAL;
    error = cm_port_listen(id);
    if (error)
        return error;
    id->backlog = backlog && backlog < MAX_BACKLOG ? backlog : MAX_BACKLOG;
    id->state = CM_ID_LISTENING;
    shard_offer_service(cm_service_shard(), wire_cm_service(id->space, id->local.port), true);
    return 0;
}

static uint64_t service_at_address(const struct cm_id *id, const struct cm_address *address)
{
    return address->family == AF_IB ? address->service : wire_cm_service(id->space, address->port);
}

uint64_t cm_id_remote_service(const struct cm_id *id)
{
    return service_at_address(id, &id->remote);
}

/* Gives a bound id its device, its path, and in place of a wildcard its source address. */
static int aim(struct cm_id *id, struct cm_address remote)
{
    const struct device *device = id->device ? id->device : cm_default_device();
    bool has_source = !cm_ip_is_any(&id->local.ip);

    if (device->port.is_removed)
        return -ENODEV;
    if (cm_ip_is_any(&remote.ip))
        remote.ip = has_source ? id->local.ip : cm_loopback_ip(&remote.ip);
    if (has_source && wire_gid_is_ipv4(&id->local.ip) != wire_gid_is_ipv4(&remote.ip))
        return -ENETUNREACH;

    struct cm_site site = remote.family == AF_IB || wire_gid_is_multicast(&remote.ip)
                              ? (struct cm_site){.node = -1}
                              : cm_site_of(&remote.ip, service_at_address(id, &remote));
    int error = cm_find_path(device, has_source ? &id->local : &remote, &remote, site, &id->path);

    if (error)
        return error;
    if (remote.family == AF_IB) {
        id->local.ip = id->path.local;
        id->local.pkey = remote.pkey;
        remote.ip = id->path.remote;
    } else if (!has_source) {
        bool is_own = site.is_ours && site.device == device->port.index;

        id->local.ip =
            is_own ? remote.ip : device->port.gids[cm_gid_index_for(device, &remote.ip)].gid;
        id->local.scope = remote.scope;
    }
    id->remote = remote;
    id->remote_node = site.node;
    id->device = device;
    id->state = CM_ID_HAS_ADDRESS;
    return 0;
}

int cm_id_resolve_address(struct cm_id *id, const struct cm_address *source,
                          const struct cm_address *destination)
{
    struct cm_address any = {.ip = cm_any_ip(&destination->ip), .family = destination->family};
    const struct cm_address *local = id->state != CM_ID_IDLE       ? &id->local
                                     : source->family != AF_UNSPEC ? source
                                                                   : &any;

    if (id->state > CM_ID_BOUND || destination->family == AF_UNSPEC ||
        destination->family != local->family)
        return -EINVAL;

    int error = id->state == CM_ID_IDLE ? cm_id_bind(id, local) : 0;

    if (error || (error = cm_id_reserve_notices(id, 1)))
        return error;
    error = aim(id, *destination);
    cm_id_notify(id, error ? CM_ADDRESS_ERROR : CM_ADDRESS_RESOLVED, error);
    return 0;
}

static int prepare_route(struct cm_id *id)
{
    return id->state != CM_ID_HAS_ADDRESS || id->query ? -EINVAL : cm_id_reserve_notices(id, 1);
}

int cm_id_set_route(struct cm_id *id, const struct wire_path_record *record)
{
    int error = id->device && id->device->port.subnet ? prepare_route(id) : -EINVAL;

    if (!error)
        cm_subnet_take_path(id, record);
    return error;
}

int cm_id_resolve_route(struct cm_id *id, uint64_t patience)
{
    uint32_t ports = (uint32_t)id->local.port << 16 | id->remote.port;
    int error = prepare_route(id);

    if (error)
        return error;
    if (id->device->port.subnet)
        return cm_subnet_resolve(id, patience);
    cm_id_notify(id, CM_ROUTE_RESOLVED, 0);
    id->mtu = id->device->port.mtu;
    id->packet_lifetime = ROCE_PACKET_LIFETIME;
    id->path.traffic_class = id->type_of_service;
    id->path.flow_label = random_next(&(struct random){ports}) & FLOW_LABEL_MASK;
    id->state = CM_ID_HAS_ROUTE;
    return 0;
}

uint8_t cm_id_ack_timeout(const struct cm_id *id)
{
    if (id->ack_timeout >= 0)
        return id->ack_timeout;
    return id->connection ? id->connection->attributes.timeout : id->packet_lifetime + 1;
}

int cm_id_connect(struct cm_id *id, const struct cm_offer *offer, uint8_t retry_count)
{
    uint8_t data[WIRE_CM_MAX_PRIVATE];
    struct wire_cm_ip ip = {id->local.ip, id->remote.ip, id->local.port};
    size_t header_size = cm_id_header_size(id);

    if (id->state != CM_ID_HAS_ROUTE || id->type == HCA_QP_TYPES || id->type == HCA_XRC_RECEIVE ||
        wire_gid_is_multicast(&id->path.remote) || offer->data.length > sizeof(data) - header_size)
        return -EINVAL;
    wire_cm_ip_encode(&ip, data);
    memcpy(data + header_size, offer->data.bytes, offer->data.length);

    struct cm_request request = {
        .service = cm_id_remote_service(id),
        .type = id->type,
        .mtu = MIN(id->mtu, id->device->port.mtu),
        .ack_timeout = cm_id_ack_timeout(id),
        .retry_count = retry_count,
        .offer = *offer,
    };

    request.offer.data = (struct cm_data){data, header_size + offer->data.length};

    int error =
        cm_id_reserve_notices(id, CM_CONNECTION_NOTICES) ?: cm_service_connect(id, &request);

    if (error)
        return error;
    id->connection->user = id;
    id->state = CM_ID_HAS_CONNECTION;
    return 0;
}

int cm_id_qp_attributes(struct cm_id *id, enum hca_qp_state state,
                        struct hca_qp_attributes *attributes, uint32_t *mask)
{
    if (!id->device)
        return -EINVAL;

    unsigned pkey_index = cm_pkey_index(&id->device->port, wire_path_pkey(&id->path));

    /* Without a peer, every state gets INIT's attributes, as in Linux's rdma_init_qp_attr(). */
    if (!id->connection || id->type == HCA_UD) {
        *attributes = (struct hca_qp_attributes){.qkey = CM_QKEY, .pkey_index = pkey_index};
        *mask =
            HCA_ATTR_PKEY | HCA_ATTR_PORT | (id->type == HCA_UD ? HCA_ATTR_QKEY : HCA_ATTR_ACCESS);
        return 0;
    }

    int error = cm_qp_attributes(id->connection, state, attributes, mask);

    attributes->pkey_index = pkey_index;
    attributes->timeout = cm_id_ack_timeout(id);
    return error;
}

static struct cm_address address_for(const struct cm_id *listener, const struct device *device,
                                     struct wire_gid ip, uint16_t port)
{
    bool is_ipv4 = wire_gid_is_ipv4(&ip);
    uint32_t scope = listener->local.scope ?: device->interface_index;

    return (struct cm_address){
        .ip = ip,
        .scope = wire_gid_is_link_local(&ip) ? scope : 0,
        .port = port,
        .family = is_ipv4 ? AF_INET : AF_INET6,
    };
}

/* Another host reaches only the device's address. Neither it nor another node reaches loopback. */
static bool may_reach(const struct cm_route *route, const struct wire_gid *destination,
                      const struct cm_id *listener)
{
    const struct wire_gid *ip = &listener->local.ip;
    int peer = (int)route->peer;

    if (peer >= 0 && peer < FABRIC_MAX_MEMBERS &&
        !residence_has_member(&cm_service_shard()->adapter->fabric.residence, peer))
        return !cm_ip_is_loopback(ip);
    if (peer >= 0 || device_with_gid(&route->path.remote))
        return true;
    return wire_gid_equal(destination, &route->path.local) && !cm_ip_is_loopback(ip);
}

/* An AF_IB listener takes a request whatever its private data, in which others need an IP header.
 */
static struct cm_id *find_listener(const struct wire_cm *message, const struct wire_path *path,
                                   struct wire_cm_ip *ip)
{
    struct cm_id *listener = wire_cm_ip_decode(ip, message->private_data) == 0
                                 ? cm_port_find(message->service, &ip->destination)
                                 : NULL;

    if (listener || path->protocol != WIRE_INFINIBAND)
        return listener;
    listener = cm_port_find(message->service, &path->local);
    return listener && listener->local.family == AF_IB ? listener : NULL;
}

static struct cm_address address_on_subnet(struct wire_gid gid, uint16_t pkey, uint64_t service)
{
    return (struct cm_address){
        .ip = gid, .port = service, .family = AF_IB, .pkey = pkey, .service = service};
}

int cm_id_take_request(struct cm_connection *connection, const struct wire_cm *message)
{
    const struct wire_path *path = &connection->route.path;
    const struct device *device = cm_device_at(path);
    struct wire_cm_ip ip = {0};
    struct cm_id *listener = device ? find_listener(message, path, &ip) : NULL, *id;

    if (!listener || !may_reach(&connection->route, &ip.destination, listener))
        return WIRE_REJ_INVALID_SERVICE;
    if (listener->state != CM_ID_LISTENING)
        return clock_now() - listener->bound_at < TIME_TO_LISTEN ? -EAGAIN
                                                                 : WIRE_REJ_INVALID_SERVICE;
    if (listener->type != connection->type && listener->type != HCA_QP_TYPES)
        return WIRE_REJ_INVALID_TRANSPORT;
    /*
     * With a full backlog the request gets no REJ, so that the peer retries. See Linux's
     * ucma_connect_event_handler() and cm_destroy_id().
     */
    if (listener->backlog == 0 || cm_id_create(NULL, listener->space, connection->type, &id) < 0)
        return -EAGAIN;
    if (cm_id_reserve_notices(id, CM_CONNECTION_NOTICES) < 0 ||
        cm_id_reserve_notices(listener, 1) < 0) {
        cm_id_destroy(id);
        return -EAGAIN;
    }

    struct cm_notice *notice = cm_id_notify(listener, CM_CONNECT_REQUEST, 0);

    listener->backlog--;
    notice->newcomer = id;
    notice->message = *message;
    connection->user = id;
    id->connection = connection;
    id->state = CM_ID_HAS_CONNECTION;
    id->device = device;
    id->path = *path;
    if (listener->local.family == AF_IB) {
        id->local = address_on_subnet(path->local, path->pkey, message->service);
        id->remote = address_on_subnet(path->remote, path->pkey, 0);
    } else {
        id->local = address_for(listener, device, ip.destination, listener->local.port);
        id->remote = address_for(listener, device, ip.source, ip.source_port);
    }
    cm_id_show(id);
    return 0;
}

/* The events and their statuses follow Linux's cma_ib_handler() and cma_sidr_rep_handler(). */
void cm_id_take_event(struct cm_connection *connection, enum cm_event event,
                      const struct wire_cm *message)
{
    static const enum cm_notice_type types[] = {
        [CM_EVENT_REPLY] = CM_CONNECT_RESPONSE,    [CM_EVENT_ESTABLISHED] = CM_CONNECTED,
        [CM_EVENT_REJECTED] = CM_REJECTED,         [CM_EVENT_UNREACHABLE] = CM_UNREACHABLE,
        [CM_EVENT_DISCONNECTED] = CM_DISCONNECTED, [CM_EVENT_TIMEWAIT_EXIT] = CM_TIMEWAIT_EXIT,
        [CM_EVENT_LOOKUP_REPLY] = CM_CONNECTED,
    };
    enum cm_notice_type type = types[event];
    struct cm_id *id = connection->user;
    bool has_timed_out = connection->has_given_up && event != CM_EVENT_TIMEWAIT_EXIT;
    int status = has_timed_out ? -ETIMEDOUT : message ? message->reason : 0;

    /* As in Linux's ucma_event_handler(), a request has no events until it is accepted. */
    if (!id->user)
        return;
    if (event == CM_EVENT_LOOKUP_REPLY && status != WIRE_SIDR_VALID)
        type = CM_UNREACHABLE;

    struct cm_notice *notice = cm_id_notify(id, type, status);

    if (message)
        notice->message = *message;
}
