#include "adapter/interface.h"

#include "adapter/adapter.h"
#include "base/descriptor.h"

#include <errno.h>
#include <linux/rtnetlink.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The fabric's counters are sums, so only its first member counts what all of them see. */
static bool is_first_member(const struct fabric *fabric)
{
    return fabric->member == 0 || fabric_owner(fabric, CLAIM_MEMBER, 0, fabric->member - 1) < 0;
}

void host_announce_port(struct shard *shard, const struct device *device, bool is_news_to_all)
{
    if (!device->is_up && (!is_news_to_all || is_first_member(&shard->fabric)))
        shard->hca.counters[device->index].link_downed++;
    shard->face->port_changed(device->index, device->is_up);
}

void host_follow_interface(struct shard *shard)
{
    const struct device *device = process_devices(NULL);
    bool was_up = device->is_up;

    if (device_follow_interface()) {
        if (adapter_of(shard)->net)
            net_addresses_changed(adapter_of(shard));
        shard->face->gids_changed(device->index);
    }
    if (device->is_up != was_up)
        host_announce_port(shard, device, true);
}

/* What the notices say does not matter: we look at the interface again. */
static void take_notices(struct shard *shard, struct host_watch *watch)
{
    char notice;

    while (descriptor_is_kept(watch->fd) &&
           (syscall(SYS_read, watch->fd, &notice, sizeof(notice)) > 0 || errno == ENOBUFS))
        continue;
    host_follow_interface(shard);
}

int interface_watch(struct shard *shard)
{
    static struct host_watch watch = {-1, take_notices};
    static pid_t opened_in;
    struct sockaddr_nl notices = {.nl_family = AF_NETLINK,
                                  .nl_groups =
                                      RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR};

    /* A host that failed to start has left its socket; a fork has closed the parent's. */
    if (opened_in == getpid())
        descriptor_close(watch.fd);
    opened_in = getpid();
    watch.fd =
        descriptor_keep(socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE));
    if (watch.fd < 0 || bind(watch.fd, (struct sockaddr *)&notices, sizeof(notices)))
        return -errno;
    device_follow_interface();
    return host_watch(shard, &watch);
}
