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
    return wire_gid_is_ipv4(ip) ? ip->bytes[IPV4_AT] == IN_LOOPBACKNET
                                : memcmp(ip, &in6addr_loopback, sizeof(*ip)) == 0;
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

    /* A link-local address needs a scope, as in Linux's cma_check_linklocal(). */
    if (wire_gid_is_link_local(ip) && !scope)
        return -EINVAL;
    if (owner && (port_find_gid(&owner->port, ip, WIRE_ROCE_V2) < 0 ||
                  (scope && scope != owner->interface_index)))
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

int cm_find_path(const struct device *device, const struct wire_gid *source,
                 const struct wire_gid *destination, struct wire_path *path)
{
    bool is_group = wire_gid_is_multicast(destination);
    const struct device *target = is_group ? NULL : cm_device_of(destination);
    bool is_same_family = wire_gid_is_ipv4(source) == wire_gid_is_ipv4(destination);
    bool is_card = !target && !is_group && process_sees_card(destination);
    bool is_remote = !target && !is_group && !is_card;

    if (is_remote && !*process_settings()->net)
        return unreachable(destination, "it is not on this host, so --net is needed");
    if (is_remote && device != cm_default_device())
        return unreachable(destination, "only the first device is on the network");
    *path = (struct wire_path){0};
    if (port_start_path(&device->port,
                        cm_gid_index_for(device, is_same_family ? source : destination), path) < 0)
        return unreachable(destination, "the device has no address");
    path->hop_limit = IP_ROUTE_HOP_LIMIT;
    path->remote = *destination;
    if (target) {
        path->remote = target->port.gids[cm_gid_index_for(target, destination)].gid;
        memcpy(path->remote_mac, target->port.mac, WIRE_MAC_SIZE);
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
