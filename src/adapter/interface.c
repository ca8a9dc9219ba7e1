/* Keeps the first device in step with the host's interface, and raises the events for that. */
#include "adapter/adapter.h"
#include "base/descriptor.h"
#include "link/udp/link.h"

#include <linux/rtnetlink.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

void interface_tell_network(struct shard *shard)
{
    const struct port *port = shard->adapter->config.ports[0];
    struct wire_gid address = {0};

    /* A link-local address may be unusable for a second after it appears, so it comes last. */
    for (int i = 0; i < DEVICE_GIDS && wire_gid_is_zero(&address); i++)
        address = port->gids[(DEVICE_IPV4_GIDS + i) % DEVICE_GIDS].gid;
    if (shard->network)
        udp_link_set_address(shard->network, &address);
}

void interface_follow(struct adapter *adapter)
{
    const struct port *port = adapter->config.ports[0];
    bool was_widened = adapter_widen(adapter), was_up = port->is_up;

    if (device_follow_interface()) {
        for (unsigned i = 0; i < adapter->shard_count; i++)
            interface_tell_network(adapter->shards[i]);
        if (!port->subnet)
            adapter->config.face->port_event(adapter, port, PORT_GIDS_CHANGED);
    }
    device_publish_addresses(&adapter->fabric.residence);
    if (port->is_up != was_up)
        adapter_port_changed(adapter, port, true);
    adapter_narrow(adapter, was_widened);
}

/* What the notices say does not matter: we look at the interface again. */
static void take_notices(struct watch *watch)
{
    char notice;

    while (descriptor_is_kept(watch->fd) &&
           (syscall(SYS_read, watch->fd, &notice, sizeof(notice)) > 0 || errno == ENOBUFS))
        continue;
    interface_follow(container_of(watch, struct adapter, interface));
}

int interface_watch(struct adapter *adapter)
{
    struct sockaddr_nl notices = {.nl_family = AF_NETLINK,
                                  .nl_groups =
                                      RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR};
    int fd =
        descriptor_keep(socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE));

    device_publish_addresses(&adapter->fabric.residence);
    adapter->interface = (struct watch){fd, take_notices};
    if (fd < 0 || bind(fd, (struct sockaddr *)&notices, sizeof(notices)))
        return -errno;
    device_follow_interface();
    device_publish_addresses(&adapter->fabric.residence);
    return watch_add(&adapter->shards[0]->owner.watches, &adapter->interface);
}
