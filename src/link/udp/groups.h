/* The IP multicast groups that a process has joined. */
#pragma once

#include "base/list.h"
#include "link/udp/socket.h"

#define UDP_GROUP_BUCKETS 256

struct udp_groups {
    const struct udp_socket *listener;
    unsigned interface;
    unsigned count;
    struct list holders, full_holders, memberships[UDP_GROUP_BUCKETS];
};

/* `listener` will receive what is sent to the groups, and perhaps to those of other processes. */
void udp_groups_init(struct udp_groups *groups, const struct udp_socket *listener,
                     unsigned interface);
void udp_groups_destroy(struct udp_groups *groups);

/* Joins and leaves are counted. Returns 0 or a negative errno. */
int udp_groups_join(struct udp_groups *groups, const struct wire_gid *group);
void udp_groups_leave(struct udp_groups *groups, const struct wire_gid *group);
