#include "link/udp/socket.h"

#include "base/descriptor.h"

#include <errno.h>

static unsigned doubts;

int udp_socket_open(struct udp_socket *udp, unsigned interface)
{
    int type = SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC;

    *udp = (struct udp_socket){descriptor_keep(socket(AF_INET6, type, 0)), AF_INET6, doubts};
    if (udp->fd < 0 && errno == EAFNOSUPPORT)
        *udp = (struct udp_socket){descriptor_keep(socket(AF_INET, type, 0)), AF_INET, doubts};
    if (udp->fd < 0)
        return -errno;

    int error = udp_socket_set(udp, SOL_SOCKET, SO_BINDTOIFINDEX, interface);

    if (!error)
        error = udp_socket_set(udp, IPPROTO_IPV6, IPV6_V6ONLY, false);
    if (error)
        udp_socket_close(udp);
    return error;
}

void udp_socket_close(struct udp_socket *udp)
{
    descriptor_close(udp->fd);
    udp->fd = -1;
}

bool udp_socket_is_ours(struct udp_socket *udp)
{
    if (udp->doubts_seen != doubts && descriptor_is_kept(udp->fd))
        udp->doubts_seen = doubts;
    return udp->doubts_seen == doubts;
}

void udp_sockets_doubt(void)
{
    doubts++;
}

int udp_socket_bind(const struct udp_socket *udp, uint16_t port)
{
    union udp_address address = {.ipv6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)}};

    if (udp->family == AF_INET)
        address.ipv4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port)};
    return bind(udp->fd, &address.any, sizeof(address)) ? -errno : 0;
}

int udp_socket_set(const struct udp_socket *udp, int level, int option, int value)
{
    if (udp->family == AF_INET && level == IPPROTO_IPV6)
        return 0;
    if (!descriptor_is_kept(udp->fd))
        return -EBADF;
    return setsockopt(udp->fd, level, option, &value, sizeof(value)) ? -errno : 0;
}

socklen_t udp_address_of(union udp_address *address, const struct wire_gid *gid)
{
    uint16_t port = htons(WIRE_ROCE_UDP_PORT);

    if (wire_gid_is_ipv4(gid)) {
        address->ipv4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = port};
        memcpy(&address->ipv4.sin_addr, gid->bytes + 12, 4);
        return sizeof(address->ipv4);
    }
    /* A link-local address needs no scope, since the socket is tied to an interface. */
    address->ipv6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = port};
    memcpy(&address->ipv6.sin6_addr, gid, sizeof(*gid));
    return sizeof(address->ipv6);
}

struct wire_gid udp_address_gid(const union udp_address *address, uint16_t *port)
{
    struct wire_gid gid;

    if (address->any.sa_family == AF_INET) {
        *port = ntohs(address->ipv4.sin_port);
        return wire_gid_from_ipv4(&address->ipv4.sin_addr);
    }
    *port = ntohs(address->ipv6.sin6_port);
    memcpy(&gid, &address->ipv6.sin6_addr, sizeof(gid));
    return gid;
}
