/*
 * What the UDP link's sockets have in common: one serves IPv4 and IPv6, on one interface. The link
 * sends and receives through syscall(), since libc's wrappers let a thread be cancelled there.
 */
#pragma once

#include "wire/address.h"

#include <netinet/in.h>

#ifndef IPV6_FLOWINFO
#define IPV6_FLOWINFO 11 /* only in a kernel header that clashes with libc's */
#endif

#define UDP_FLOW_LABEL_MASK 0xfffffU

struct udp_socket {
    int fd;     /* -1 when closed */
    int family; /* AF_INET6, or AF_INET where the kernel has no IPv6 */
    unsigned doubts_seen;
};

union udp_address {
    struct sockaddr any;
    struct sockaddr_in ipv4;
    struct sockaddr_in6 ipv6;
};

/* Opens a non-blocking socket that is tied to an interface. Returns 0 or a negative errno. */
int udp_socket_open(struct udp_socket *udp, unsigned interface);
void udp_socket_close(struct udp_socket *udp);

/*
 * Whether the descriptor is still our socket: the program may have closed it and reused the number.
 * Checking takes a system call, so a yes holds until the next udp_sockets_doubt().
 */
bool udp_socket_is_ours(struct udp_socket *udp);
void udp_sockets_doubt(void);

/* These return 0 or a negative errno. The address is the wildcard. */
int udp_socket_bind(const struct udp_socket *udp, uint16_t port);
int udp_socket_set(const struct udp_socket *udp, int level, int option, int value);

/* The RoCE port at `gid`. Returns the size of the address. */
socklen_t udp_address_of(union udp_address *address, const struct wire_gid *gid);

/* The GID and port of a socket address. */
struct wire_gid udp_address_gid(const union udp_address *address, uint16_t *port);
