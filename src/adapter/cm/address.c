#include "adapter/cm/address.h"

#include "adapter/adapter.h"
#include "base/descriptor.h"
#include "node/ip_route.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>

enum { IPV4_AT = 12 };

int cm_address_from_socket(struct cm_address *address, const struct sockaddr_in6 *socket)
{
    struct sockaddr_in ipv4;

    *address = (struct cm_address){.family = socket->sin6_family, .port = ntohs(socket->sin6_port)};
    switch (address->family) {
    case AF_INET:
        memcpy(&ipv4, socket, sizeof(ipv4));
        address->ip = wire_gid_from_ipv4(&ipv4.sin_addr);
        return 0;
    case AF_INET6:
        memcpy(&address->ip, &socket->sin6_addr, sizeof(address->ip));
        address->scope = socket->sin6_scope_id;
        return 0;
    default:
        return address->family == AF_UNSPEC ? 0 : -EAFNOSUPPORT;
    }
}

void cm_address_to_socket(const struct cm_address *address, struct sockaddr_in6 *socket)
{
    *socket =
        (struct sockaddr_in6){.sin6_family = address->family, .sin6_port = htons(address->port)};
    if (address->family == AF_INET) {
        memcpy((char *)socket + offsetof(struct sockaddr_in, sin_addr), address->ip.bytes + IPV4_AT,
               sizeof(struct in_addr));
    } else if (address->family == AF_INET6) {
        memcpy(&socket->sin6_addr, &address->ip, sizeof(address->ip));
        socket->sin6_scope_id = address->scope;
    }
}

struct wire_gid cm_any_ip(const struct wire_gid *like)
{
    return wire_gid_is_ipv4(like) ? wire_gid_from_ipv4((uint8_t[4]){0}) : (struct wire_gid){0};
}

struct wire_gid cm_loopback_ip(const struct wire_gid *like)
{
    return wire_gid_is_ipv4(like) ? wire_gid_from_ipv4((uint8_t[4]){IN_LOOPBACKNET, 0, 0, 1})
                                  : (struct wire_gid){{[15] = 1}};
}

bool cm_ip_is_any(const struct wire_gid *ip)
{
    struct wire_gid any = cm_any_ip(ip);

    return wire_gid_equal(ip, &any);
}

bool cm_ip_is_loopback(const struct wire_gid *ip)
{
    const struct node_table *table = process_nodes();
    unsigned device;

    if (!wire_gid_is_ipv4(ip))
        return memcmp(ip, &in6addr_loopback, sizeof(*ip)) == 0;
    return ip->bytes[IPV4_AT] == IN_LOOPBACKNET &&
           (!table || nodes_with_named_address(table, ip, &device) < 0);
}

bool cm_ip_names_later_device(const struct wire_gid *ip)
{
    const struct device *device = device_with_gid(ip);

    return device && device != cm_default_device();
}

/* Asked each time, since addresses come and go. A scope of 0 stands for any interface. */
static bool is_on_an_interface(const struct wire_gid *ip, uint32_t scope)
{
    struct ifaddrs *all;
    bool found = false;

    descriptors_lock(); /* libc asks the kernel through a socket */

    int failed = getifaddrs(&all);

    descriptors_unlock();
    if (failed)
        return false;
    for (const struct ifaddrs *one = all; one && !found; one = one->ifa_next) {
        struct cm_address address;

        found = one->ifa_addr && cm_address_from_socket(&address, (void *)one->ifa_addr) == 0 &&
                wire_gid_equal(&address.ip, ip) && (!scope || address.scope == scope);
    }
    freeifaddrs(all);
    return found;
}

const struct device *cm_default_device(void)
{
    unsigned count;

    return process_devices(&count);
}

const struct device *cm_device_of(const struct wire_gid *ip)
{
    const struct device *device = device_with_gid(ip);

    if (!device && (cm_ip_is_loopback(ip) || is_on_an_interface(ip, 0)))
        return cm_default_device();
    return device;
}

const struct device *cm_device_at(const struct wire_path *path)
{
    unsigned count;
    const struct device *devices = process_devices(&count);

    if (path->protocol != WIRE_INFINIBAND)
        return device_with_gid(&path->local);
    for (unsigned index = 0; index < count; index++)
        if (subnet_port_has_lid(port_record(&devices[index].port), path->local_lid))
            return &devices[index];
    return NULL;
}

unsigned cm_pkey_index(const struct port *port, uint16_t pkey)
{
    int index = port_match_pkey(port, pkey | WIRE_FULL_MEMBER);

    return MAX(index, 0);
}

static int find_device_with_port_gid(const struct wire_gid *gid, const struct device **device)
{
    unsigned count;
    const struct device *devices = process_devices(&count);

    *device = NULL;
    if (!devices->port.subnet)
        return -EAFNOSUPPORT;
    for (unsigned index = 0; index < count; index++)
        if (port_find_gid(&devices[index].port, gid, WIRE_INFINIBAND) >= 0)
            *device = &devices[index];
    return *device || cm_ip_is_any(gid) || cm_ip_is_loopback(gid) ? 0 : -ENODEV;
}

/*
 * Libraries advertise an address to their peers if a bind to it yields a device. So loopback yields
 * none, as in Linux's rdma_bind_addr_dst(), unless it is all that the device has. With --net the
 * same goes for the addresses of other interfaces, where no other host could reach the device.
 */
int cm_device_to_bind(const struct cm_address *address, const struct device **device)
{
    const struct wire_gid *ip = &address->ip;
    const struct device *owner = device_with_gid(ip), *first = cm_default_device();
    uint32_t scope = wire_gid_is_link_local(ip) ? address->scope : 0;

    if (address->family == AF_IB)
        return find_device_with_port_gid(ip, device);
    /* A link-local address needs a scope, as in Linux's cma_check_linklocal(). */
    if (wire_gid_is_link_local(ip) && !scope)
        return -EINVAL;
    if (owner && (device_find_address(owner, ip) < 0 || (scope && scope != owner->interface_index)))
        owner = NULL;
    *device = owner;
    if (owner || cm_ip_is_any(ip) || cm_ip_is_loopback(ip))
        return 0;
    if (!is_on_an_interface(ip, scope))
        return scope ? -ENODEV : -EADDRNOTAVAIL;
    *device = device_is_on_network(first) ? NULL : first;
    return 0;
}

/* How well a GID can stand for an address: 0 if not at all. */
static int likeness(const struct port_gid *entry, const struct wire_gid *ip)
{
    if (entry->protocol != WIRE_ROCE_V2 || wire_gid_is_zero(&entry->gid))
        return 0;
    if (wire_gid_equal(&entry->gid, ip))
        return 4;
    if (wire_gid_is_ipv4(&entry->gid) != wire_gid_is_ipv4(ip))
        return 1;
    return wire_gid_is_link_local(&entry->gid) == wire_gid_is_link_local(ip) ? 3 : 2;
}

unsigned cm_gid_index_for(const struct device *device, const struct wire_gid *ip)
{
    unsigned best = 0;

    for (unsigned index = 1; index < DEVICE_GIDS; index++)
        if (likeness(&device->port.gids[index], ip) > likeness(&device->port.gids[best], ip))
            best = index;
    return best;
}

static int unreachable(const struct wire_gid *ip, const char *why)
{
    char text[INET6_ADDRSTRLEN];
    bool is_ipv4 = wire_gid_is_ipv4(ip);

    log_error("cannot reach %s: %s",
              inet_ntop(is_ipv4 ? AF_INET : AF_INET6, ip->bytes + (is_ipv4 ? IPV4_AT : 0), text,
                        sizeof(text)),
              why);
    return -ENETUNREACH;
}

/* The address of a device of another node that is most like `ip`. */
static struct wire_gid address_at(struct cm_site site, const struct wire_gid *ip)
{
    const struct node *node = &process_nodes()->nodes[site.node];
    struct port_gid best = {0};

    if (site.device)
        return *ip;
    for (unsigned index = 0; index < NODE_GIDS; index++) {
        struct port_gid entry = {node->gids[index], WIRE_ROCE_V2};

        if (likeness(&entry, ip) > likeness(&best, ip))
            best = entry;
    }
    return best.gid;
}

static int find_roce_path(const struct device *device, const struct wire_gid *source,
                          const struct wire_gid *destination, struct cm_site site,
                          struct wire_path *path)
{
    bool is_group = wire_gid_is_multicast(destination);
    bool is_same_family = wire_gid_is_ipv4(source) == wire_gid_is_ipv4(destination);
    bool is_remote = site.node < 0 && !is_group && !process_sees_card(destination);

    if (is_remote && !*process_settings()->net)
        return unreachable(destination, "it is not on this host, so --net is needed");
    if (is_remote && device != cm_default_device())
        return unreachable(destination, "only the first device is on the network");
    if (port_start_path(&device->port,
                        cm_gid_index_for(device, is_same_family ? source : destination), path) < 0)
        return unreachable(destination, "the device has no address");
    path->hop_limit = IP_ROUTE_HOP_LIMIT;
    path->remote = *destination;
    if (site.is_ours) {
        const struct device *target = cm_default_device() + site.device;

        path->remote = target->port.gids[cm_gid_index_for(target, destination)].gid;
        memcpy(path->remote_mac, target->port.mac, WIRE_MAC_SIZE);
    } else if (site.node >= 0) {
        path->remote = address_at(site, destination);
    } else if (!is_group && !wire_gid_equal(source, destination) &&
               !wire_gid_equal(source, &path->local)) {
        return unreachable(destination, "the source address is not one of the device's");
    }
    if (wire_gid_is_ipv4(&path->local) != wire_gid_is_ipv4(&path->remote))
        return unreachable(destination, "the device has no address of that family");
    if (is_remote && ip_route_is_missing(device, path))
        return unreachable(destination, "the interface has no route to it");
    return 0;
}

int cm_start_path(const struct device *device, const struct cm_address *source,
                  struct wire_path *path)
{
    struct cm_site here = {.device = device->port.index, .is_ours = true};

    *path = (struct wire_path){0};
    if (!device->port.subnet)
        return find_roce_path(device, &source->ip, &source->ip, here, path);

    int gid_index = port_find_gid(&device->port, &source->ip, WIRE_INFINIBAND);

    path->pkey = source->pkey;
    return port_start_path(&device->port, MAX(gid_index, 0), path);
}

int cm_find_path(const struct device *device, const struct cm_address *source,
                 const struct cm_address *destination, struct cm_site site, struct wire_path *path)
{
    const struct subnet *subnet = device->port.subnet;
    const struct wire_gid *ip = &destination->ip;

    *path = (struct wire_path){0};
    if (!subnet)
        return find_roce_path(device, &source->ip, ip, site, path);
    cm_start_path(device, source, path);
    path->pkey = destination->pkey;
    if (destination->family == AF_IB || wire_gid_is_multicast(ip)) {
        path->remote = cm_ip_is_loopback(ip) ? path->local : *ip;
        return 0;
    }

    const struct subnet_link *link =
        site.node < 0 ? NULL : subnet_link_of(subnet, site.node, site.device);

    if (!link)
        return unreachable(ip, "no node of this fabric has an InfiniBand device with that address");
    path->remote = subnet_gid(&link->adapter, 0);
    return 0;
}
