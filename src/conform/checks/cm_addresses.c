/* The connection manager: addresses, ports and options. */
#include "conform/cm.h"

#include <ifaddrs.h>
#include <net/if.h>

#define GROUP "cm"
#define BIND  MAN("rdma_bind_addr")
#define PORTS LINUX("core/cma.c, cma_check_port")

static int try_bind_to(struct rdma_cm_id *id, union ip address)
{
    return IF_MINUS(rdma_bind_addr(id, &address.any));
}

static union ip address_of(struct rdma_cm_id *id)
{
    return (union ip){.storage = id->route.addr.src_storage};
}

/* Linux treats a loopback address like the wildcard. */
static int error_of_a_clash(union ip address)
{
    bool is_loopback = address.any.sa_family == AF_INET
                           ? ntohl(address.v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET
                           : IN6_IS_ADDR_LOOPBACK(&address.v6.sin6_addr);

    return is_loopback ? EADDRNOTAVAIL : EADDRINUSE;
}

static void set_option(struct rdma_cm_id *id, int name, int value)
{
    MUST_SYS(rdma_set_option(id, RDMA_OPTION_ID, name, &value, sizeof(value)));
}

CHECK(bind_picks_device_and_port, SOLO,
      "A bind to the device's address ties the id to the device; port 0 picks a free port.", BIND)
{
    struct rdma_event_channel *channel = make_cm_channel();
    struct rdma_cm_id *first = bound_id(channel, RDMA_PS_TCP, own_ip());
    struct rdma_cm_id *second = bound_id(channel, RDMA_PS_TCP, own_ip());

    EXPECT(first->verbs != NULL);
    EXPECT_EQ(ibv_get_device_guid(first->verbs->device), dev.attr.node_guid);
    EXPECT_EQ(first->port_num, target->port);
    EXPECT_NE(rdma_get_src_port(first), 0);
    EXPECT_NE(rdma_get_src_port(second), rdma_get_src_port(first));
    EXPECT_ERRNO(try_bind_to(first, own_ip()), EINVAL);
}

CHECK(bind_to_foreign_address, SOLO, "A bind to an address that the host does not have fails.",
      BIND)
{
    struct rdma_cm_id *id = make_id(make_cm_channel(), RDMA_PS_TCP);

    EXPECT_EITHER(try_bind_to(id, parse_ip("203.0.113.77")), ENODEV, EADDRNOTAVAIL);
    MUST(try_bind_to(id, own_ip()));
}

CHECK(port_in_use, PAIR,
      "A bound port is taken for every process, in its own port space only, until its id is "
      "destroyed.",
      PORTS)
{
    struct rdma_event_channel *channel = make_cm_channel();
    struct rdma_cm_id *holder = bound_id(channel, RDMA_PS_TCP, own_ip());
    union ip taken = address_of(holder), wildcard = {.storage.ss_family = taken.any.sa_family};

    SHARE(B, taken);
    set_port(&wildcard, taken.v4.sin_port);
    EXPECT_ERRNO(try_bind_to(make_id(channel, RDMA_PS_TCP), taken), error_of_a_clash(taken));
    EXPECT_EITHER(try_bind_to(make_id(channel, RDMA_PS_TCP), wildcard), EADDRNOTAVAIL, EADDRINUSE);
    ON (A)
        bound_id(channel, RDMA_PS_UDP, taken);
    ON (B)
        MUST_SYS(rdma_destroy_id(holder));
    ON (A)
        bound_id(channel, RDMA_PS_TCP, taken);
}

CHECK(client_port_is_released, PAIR,
      "The port that resolving an address picked is free for all, on every address, once its id is "
      "destroyed.",
      MAN("rdma_resolve_addr") "; " PORTS)
{
    struct rdma_event_channel *channel = make_cm_channel();
    union ip wildcard = {.storage.ss_family = own_ip().any.sa_family};

    ON (A) {
        struct rdma_cm_id *id = resolve(make_id(channel, RDMA_PS_TCP), own_ip());

        set_port(&wildcard, rdma_get_src_port(id));
        MUST_SYS(rdma_destroy_id(id));
    }
    SHARE(A, wildcard);
    ON (B)
        bound_id(channel, RDMA_PS_TCP, wildcard);
}

CHECK(reuse_address, PAIR,
      "Ids that all set REUSEADDR share a port, but none can then listen on it.",
      MAN("rdma_set_option") "; " PORTS)
{
    struct rdma_event_channel *channel = make_cm_channel();
    struct rdma_cm_id *id = make_id(channel, RDMA_PS_TCP);
    union ip address = own_ip();

    set_option(id, RDMA_OPTION_ID_REUSEADDR, 1);
    ON (B) {
        MUST(try_bind_to(id, address));
        address = address_of(id);
    }
    SHARE(B, address);
    ON (A) {
        EXPECT_ERRNO(try_bind_to(make_id(channel, RDMA_PS_TCP), address),
                     error_of_a_clash(address));
        MUST(try_bind_to(id, address));
        EXPECT_ERRNO(IF_MINUS(rdma_listen(id, 1)), error_of_a_clash(address));
    }
}

CHECK(family_only, SOLO, "With AFONLY, the IPv4 and IPv6 wildcards can have the same port.",
      MAN("rdma_set_option") "; " PORTS)
{
    struct rdma_event_channel *channel = make_cm_channel();
    struct rdma_cm_id *v4 = bound_id(channel, RDMA_PS_TCP, parse_ip("0.0.0.0"));
    union ip address = parse_ip("::");

    set_port(&address, rdma_get_src_port(v4));
    for (int only = 0; only < 2; only++) {
        struct rdma_cm_id *v6 = make_id(channel, RDMA_PS_TCP);

        set_option(v6, RDMA_OPTION_ID_AFONLY, only);
        EXPECT_EQ(try_bind_to(v6, address) == 0, only);
    }
}

CHECK(bad_option, SOLO, "An option that does not exist is ENOSYS; one of the wrong size, EINVAL.",
      MAN("rdma_set_option") "; " LINUX("core/ucma.c"))
{
    struct rdma_cm_id *id = make_id(make_cm_channel(), RDMA_PS_TCP);
    int value = 1;

    EXPECT_ERRNO(IF_MINUS(rdma_set_option(id, RDMA_OPTION_ID, 99, &value, 4)), ENOSYS);
    EXPECT_ERRNO(IF_MINUS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &value, 4)),
                 EINVAL);
}

CHECK(options_reach_the_qp, PAIR,
      "The type of service and the ACK timeout show in the connected QP.", MAN("rdma_set_option"))
{
    struct link *link = link_listen(RDMA_PS_TCP, own_ip(), 1);
    uint8_t service = 0x20, timeout = 19;

    ON (A) {
        struct rdma_cm_id *id = link->id = make_id(link->channel, RDMA_PS_TCP);

        MUST_SYS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &service, 1));
        MUST_SYS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
        link->end = OPEN(.id = resolve(id, link->address));
        MUST_SYS(rdma_connect(id, parameters(0, BLANK)));
    }
    ON (B) {
        link_take_request(link);
        MUST_SYS(rdma_accept(link->id, NULL));
    }
    expect_cm_event(link->channel, RDMA_CM_EVENT_ESTABLISHED, 0);
    ON (A) {
        EXPECT_EQ(query_qp(link->end->qp).timeout, timeout);
        if (dev.port.link_layer == IBV_LINK_LAYER_ETHERNET)
            EXPECT_EQ(query_qp(link->end->qp).ah_attr.grh.traffic_class, service);
    }
}

CHECK(steps_out_of_order, SOLO,
      "A route before an address, or a connect before a route, is EINVAL.",
      MAN("rdma_resolve_addr") "; " MAN("rdma_connect"))
{
    struct rdma_cm_id *id = bound_id(make_cm_channel(), RDMA_PS_TCP, own_ip());

    EXPECT_ERRNO(IF_MINUS(rdma_resolve_route(id, 100)), EINVAL);
    EXPECT_ERRNO(IF_MINUS(rdma_connect(id, parameters(0, BLANK))), EINVAL);
    EXPECT_ERRNO(IF_MINUS(rdma_disconnect(id)), EINVAL);
    expect_no_cm_event(id->channel);
}

static void expect_address(const struct sockaddr *seen, const union ip *expected)
{
    char text[INET6_ADDRSTRLEN];

    memcpy(text, ip_text(&expected->any), sizeof(text));
    if (strcmp(ip_text(seen), text) != 0)
        fail("address: expected %s, seen %s", text, ip_text(seen));
    EXPECT_EQ(ntohs(((const union ip *)seen)->v4.sin_port), ntohs(expected->v4.sin_port));
}

static void connect_by_way_of(union ip listened, union ip dialled)
{
    struct link *link = link_listen(RDMA_PS_TCP, listened, 1);

    set_port(&dialled, link->address.v4.sin_port);
    link->address = dialled;
    during("%s", ip_text(&dialled.any));
    expect_traffic(link_establish(link)->end);

    union ip of_a = address_of(link->id);
    SHARE(A, of_a);
    expect_address(self.side == A ? rdma_get_peer_addr(link->id) : rdma_get_local_addr(link->id),
                   &dialled);
    if (self.side == B)
        expect_address(rdma_get_peer_addr(link->id), &of_a);
}

CHECK(own_address, PAIR, "Each end of a connection knows the other's address and port.",
      MAN("rdma_resolve_addr") "; " MAN("rdma_listen"))
{
    connect_by_way_of(own_ip(), own_ip());
}

CHECK(wildcard_listener, PAIR,
      "A listener on the wildcard address takes requests for the device's.", MAN("rdma_listen"))
{
    connect_by_way_of((union ip){.storage.ss_family = own_ip().any.sa_family}, own_ip());
}

/* Whether the connection manager finds a route to the address, through the device under test. */
static bool is_served(union ip address)
{
    struct rdma_cm_id *id;

    make_cm_channel();
    id = make_id(NULL, RDMA_PS_TCP);
    return rdma_resolve_addr(id, NULL, &address.any, self.patience_ms) == 0 &&
           ibv_get_device_guid(id->verbs->device) == dev.attr.node_guid &&
           rdma_resolve_route(id, self.patience_ms) == 0;
}

static const struct loopback {
    const char *name;
    const char *listened, *dialled;
} loopbacks[] = {
    {"ipv4", "127.0.0.1", "127.0.0.1"},
    {"ipv4-wildcard", "0.0.0.0", "127.0.0.1"},
    {"ipv6", "::1", "::1"},
    {"ipv6-wildcard", "::", "::1"},
};

CHECK(loopback, PAIR, "Where a loopback address resolves to the device, a connection to it works.",
      LINUX("core/cma.c, cma_resolve_loopback"), ROWS(loopbacks))
{
    const struct loopback *loopback = self.row;

    need(is_served(parse_ip(loopback->dialled)), "route to this loopback address");
    connect_by_way_of(parse_ip(loopback->listened), parse_ip(loopback->dialled));
}

CHECK(every_local_address, PAIR,
      "Each address of the host that resolves to the device can be reached.",
      MAN("rdma_resolve_addr"))
{
    struct ifaddrs *all;
    int served = 0, others = 0;

    MUST_SYS(getifaddrs(&all));
    for (const struct ifaddrs *one = all; one; one = one->ifa_next) {
        int family = one->ifa_addr ? one->ifa_addr->sa_family : AF_UNSPEC;
        union ip address = {0};

        if ((family != AF_INET && family != AF_INET6) || !(one->ifa_flags & IFF_UP) ||
            one->ifa_flags & IFF_LOOPBACK)
            continue;
        memcpy(&address, one->ifa_addr,
               family == AF_INET ? sizeof(address.v4) : sizeof(address.v6));
        if (is_served(address)) {
            connect_by_way_of(address, address);
            served++;
        } else {
            others++;
        }
    }
    freeifaddrs(all);
    need(served > 0, "address besides loopback");
    ON (A)
        note("%s", others ? "some addresses" : "all addresses");
}
