#include "conform/cm.h"

#include <arpa/inet.h>
#include <unistd.h>

union ip own_ip(void)
{
    need(target->address.ss_family != AF_UNSPEC, "IP address; give --address");
    return (union ip){.storage = target->address};
}

union ip parse_ip(const char *text)
{
    union ip address = {.storage.ss_family = strchr(text, ':') ? AF_INET6 : AF_INET};
    bool v6 = address.any.sa_family == AF_INET6;

    EXPECT_EQ(inet_pton(address.any.sa_family, text,
                        v6 ? (void *)&address.v6.sin6_addr : (void *)&address.v4.sin_addr),
              1);
    return address;
}

const char *ip_text(const struct sockaddr *address)
{
    static char text[INET6_ADDRSTRLEN];
    const union ip *ip = (const void *)address;
    const void *bytes = &ip->v4.sin_addr;

    if (address->sa_family == AF_INET6)
        bytes = &ip->v6.sin6_addr;
    return inet_ntop(address->sa_family, bytes, text, sizeof(text)) ? text : "no address";
}

void set_port(union ip *address, in_port_t port)
{
    if (address->any.sa_family == AF_INET6)
        address->v6.sin6_port = port;
    else
        address->v4.sin_port = port;
}

union ip multicast_group(int which)
{
    union ip group = parse_ip("239.255.0.0");
    pid_t run = getpid();

    need(own_ip().any.sa_family == AF_INET, "IPv4 address");
    SHARE(A, run);
    group.v4.sin_addr.s_addr |= htonl((run & 0x3fff) << 1 | which);
    return group;
}

struct rdma_event_channel *make_cm_channel(void)
{
    struct rdma_event_channel *channel = rdma_create_event_channel();

    need(channel || (errno != ENODEV && errno != ENOENT), "connection manager");
    return expect_object("rdma_create_event_channel", channel, false);
}

struct rdma_cm_id *make_id(struct rdma_event_channel *channel, enum rdma_port_space space)
{
    struct rdma_cm_id *id;

    MUST_SYS(rdma_create_id(channel, &id, NULL, space));
    return id;
}

struct rdma_cm_id *bound_id(struct rdma_event_channel *channel, enum rdma_port_space space,
                            union ip address)
{
    struct rdma_cm_id *id = make_id(channel, space);

    MUST_SYS(rdma_bind_addr(id, &address.any));
    return id;
}

struct rdma_cm_id *resolve(struct rdma_cm_id *id, union ip address)
{
    MUST_SYS(rdma_resolve_addr(id, NULL, &address.any, self.patience_ms));
    expect_cm_event(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
    MUST_SYS(rdma_resolve_route(id, self.patience_ms));
    expect_cm_event(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
    return id;
}

bool next_cm_event(struct rdma_event_channel *channel, struct cm_event *copy, int timeout_ms)
{
    struct rdma_cm_event *event;

    while (readable(channel->fd, timeout_ms)) {
        MUST_SYS(rdma_get_cm_event(channel, &event));
        *copy = (struct cm_event){.event = *event};
        if (event->param.conn.private_data_len)
            memcpy(copy->data, event->param.conn.private_data, event->param.conn.private_data_len);
        MUST_SYS(rdma_ack_cm_event(event));
        if (copy->event.event != RDMA_CM_EVENT_TIMEWAIT_EXIT)
            return true;
    }
    return false;
}

struct cm_event expect_cm_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type,
                                int status)
{
    struct cm_event copy;

    if (!next_cm_event(channel, &copy, self.patience_ms))
        fail("expected %s, seen none in %d ms", rdma_event_str(type), self.patience_ms);
    if (copy.event.event != type || copy.event.status != status)
        fail("expected %s with status %d, seen %s with status %d", rdma_event_str(type), status,
             rdma_event_str(copy.event.event), copy.event.status);
    return copy;
}

void expect_no_cm_event(struct rdma_event_channel *channel)
{
    struct cm_event copy;

    if (next_cm_event(channel, &copy, LINGER_MS))
        fail("expected no event, seen %s with status %d", rdma_event_str(copy.event.event),
             copy.event.status);
}

void expect_private_data(const struct cm_event *copy, size_t length, uint32_t seed)
{
    EXPECT_GE(copy->event.param.conn.private_data_len, length);
    expect_bytes(copy->data, length, seed);
    expect_bytes(copy->data + length, sizeof(copy->data) - length, BLANK);
}

struct rdma_conn_param *parameters(size_t length, uint32_t seed)
{
    static struct rdma_conn_param param;
    static uint8_t data[256];

    fill(data, length, seed);
    param = (struct rdma_conn_param){
        .private_data = length ? data : NULL,
        .private_data_len = length,
        .responder_resources = 2,
        .initiator_depth = 2,
        .retry_count = 7,
        .rnr_retry_count = 7,
    };
    return &param;
}

struct link *link_listen(enum rdma_port_space space, union ip address, int backlog)
{
    struct link *link = allocate(sizeof(*link));

    *link = (struct link){.channel = make_cm_channel(), .address = address, .space = space};
    ON (B) {
        link->listener = bound_id(link->channel, space, address);
        MUST_SYS(rdma_listen(link->listener, backlog));
        set_port(&link->address, rdma_get_src_port(link->listener));
    }
    SHARE(B, link->address);
    return link;
}

static void give_qp(struct link *link)
{
    link->end = OPEN(.id = link->id, .transport = link->space == RDMA_PS_UDP ? UD : RC);
}

void link_prepare(struct link *link)
{
    link->id = resolve(make_id(link->channel, link->space), link->address);
    give_qp(link);
}

struct cm_event link_take_request(struct link *link)
{
    struct cm_event request = expect_cm_event(link->channel, RDMA_CM_EVENT_CONNECT_REQUEST, 0);

    EXPECT(request.event.listen_id == link->listener && request.event.id != link->listener);
    link->id = request.event.id;
    give_qp(link);
    return request;
}

struct link *link_establish(struct link *link)
{
    if (self.side == A) {
        link_prepare(link);
        MUST_SYS(rdma_connect(link->id, parameters(0, BLANK)));
    } else {
        link_take_request(link);
        MUST_SYS(rdma_accept(link->id, parameters(0, BLANK)));
    }
    EXPECT(expect_cm_event(link->channel, RDMA_CM_EVENT_ESTABLISHED, 0).event.id == link->id);
    end_meet(link->end);
    return link;
}

void link_release(struct link *link)
{
    end_close(link->end);
    MUST_SYS(rdma_destroy_id(link->id));
    link->end = NULL;
    link->id = NULL;
}
