#include "link/udp/groups.h"

#include "base/portable.h"

#include "base/descriptor.h"
#include "base/random.h"

#include <errno.h>
#include <stdlib.h>

/* A socket may join only 20 IPv4 groups, so memberships are held by as many as it takes. */
struct holder {
    struct list node;
    struct udp_socket socket;
};

struct membership {
    struct list node;
    struct wire_gid group;
    unsigned joins;
    struct holder *holder;
};

/* A process that is in no group should not be woken by the groups of others. */
static void tune_listener(const struct udp_groups *groups)
{
    bool wanted = groups->count;

    udp_socket_set(groups->listener, IPPROTO_IP, IP_MULTICAST_ALL, wanted);
    udp_socket_set(groups->listener, IPPROTO_IPV6, IPV6_MULTICAST_ALL, wanted);
}

void udp_groups_init(struct udp_groups *groups, const struct udp_socket *listener,
                     unsigned interface)
{
    groups->listener = listener;
    groups->interface = interface;
    list_init(&groups->holders);
    groups->count = 0;
    list_init(&groups->full_holders);
    for (size_t i = 0; i < UDP_GROUP_BUCKETS; i++)
        list_init(&groups->memberships[i]);
    tune_listener(groups);
}

void udp_groups_destroy(struct udp_groups *groups)
{
    for (size_t i = 0; i < UDP_GROUP_BUCKETS; i++)
        list_for_each (node, &groups->memberships[i])
            free(container_of(node, struct membership, node));
    list_splice(&groups->holders, &groups->full_holders);
    list_for_each (node, &groups->holders) {
        struct holder *holder = container_of(node, struct holder, node);

        udp_socket_close(&holder->socket);
        free(holder);
    }
}

static int change(const struct udp_groups *groups, const struct holder *holder,
                  const struct wire_gid *group, int option)
{
    struct group_req request = {.gr_interface = groups->interface};
    union udp_address address;
    socklen_t size = udp_address_of(&address, group);
    int level = wire_gid_is_ipv4(group) ? IPPROTO_IP : IPPROTO_IPV6;

    if (!descriptor_is_kept(holder->socket.fd))
        return -EBADF;
    memcpy(&request.gr_group, &address, size);
    return setsockopt(holder->socket.fd, level, option, &request, sizeof(request)) ? -errno : 0;
}

static int hold(struct udp_groups *groups, struct membership *membership)
{
    list_for_each (node, &groups->holders) {
        membership->holder = container_of(node, struct holder, node);

        int error = change(groups, membership->holder, &membership->group, MCAST_JOIN_GROUP);

        if (error != -ENOBUFS && error != -ENOMEM)
            return error;
        list_remove(node);
        list_append(&groups->full_holders, node);
    }

    struct holder *holder = malloc(sizeof(*holder));

    if (!holder)
        return -ENOMEM;

    int error = udp_socket_open(&holder->socket, groups->interface);

    if (!error)
        error = change(groups, holder, &membership->group, MCAST_JOIN_GROUP);
    if (error) {
        udp_socket_close(&holder->socket);
        free(holder);
        return error;
    }
    list_append(&groups->holders, &holder->node);
    membership->holder = holder;
    return 0;
}

static struct list *bucket_of(struct udp_groups *groups, const struct wire_gid *group)
{
    return &groups->memberships[hash_bytes(group, sizeof(*group)) % UDP_GROUP_BUCKETS];
}

static struct membership *find(struct udp_groups *groups, const struct wire_gid *group)
{
    list_for_each (node, bucket_of(groups, group)) {
        struct membership *membership = container_of(node, struct membership, node);

        if (wire_gid_equal(&membership->group, group))
            return membership;
    }
    return NULL;
}

int udp_groups_join(struct udp_groups *groups, const struct wire_gid *group)
{
    struct membership *membership = find(groups, group);

    if (membership) {
        membership->joins++;
        return 0;
    }
    membership = malloc(sizeof(*membership));
    if (!membership)
        return -ENOMEM;
    *membership = (struct membership){.group = *group, .joins = 1};

    int error = hold(groups, membership);

    if (error) {
        free(membership);
        return error;
    }
    list_append(bucket_of(groups, group), &membership->node);
    groups->count++;
    tune_listener(groups);
    return 0;
}

void udp_groups_leave(struct udp_groups *groups, const struct wire_gid *group)
{
    struct membership *membership = find(groups, group);

    if (!membership || --membership->joins)
        return;
    change(groups, membership->holder, group, MCAST_LEAVE_GROUP);
    list_remove(&membership->holder->node);
    list_append(&groups->holders, &membership->holder->node);
    list_remove(&membership->node);
    groups->count--;
    free(membership);
    tune_listener(groups);
}
