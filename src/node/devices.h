/*
 * This folder is the host that a process is on: its devices, their addresses and its routes. Asking
 * makes no member and starts no thread. On InfiniBand, and with --node, it enters the node.
 */
#pragma once

#include "fabric/nodes.h"
#include "port/port.h"

#include <net/if.h>

#define DEVICE_GIDS      16
#define DEVICE_IPV4_GIDS 2 /* where they start */

/*
 * Each has one port, whose index is the device's. Its GIDs are as on ConnectX: link-local for RoCE
 * v1 and v2, IPv4 for v1 and v2, then other addresses. On the network both entries of a pair are
 * v2. On InfiniBand the port's GIDs are the subnet's, and these are only the device's addresses, as
 * those of an IPoIB interface would be.
 */
struct device {
    struct port port;
    char name[16];
    uint64_t guid;
    char interface[IF_NAMESIZE];
    unsigned interface_index;
    bool is_loopback;
};

/* As many as the settings ask for. NULL with errno on failure. Safe from any thread. */
struct device *process_devices(unsigned *count);

/* Once there are devices. Its table is NULL unless they depend on the fabric. */
const struct residence *process_residence(void);

bool device_is_on_network(const struct device *device);

/* The index in `port.gids` of an IP address, or -ENOENT. */
int device_find_address(const struct device *device, const struct wire_gid *ip);

/* Shows the other nodes the addresses of the first device, and of the namespace. */
void device_publish_addresses(const struct residence *residence);

/*
 * Brings the first device's GIDs up to date, and with --net its state and MTU. Returns whether the
 * GIDs changed. An address keeps its index. Needs all shards' locks, once there is an adapter.
 */
bool device_follow_interface(void);

/*
 * The device that has this GID or, off the network, had it lately; or NULL. It may be one that only
 * other processes asked for.
 */
const struct device *device_with_gid(const struct wire_gid *gid);
