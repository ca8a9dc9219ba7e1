/* The devices of this process and their addresses. Asking joins no fabric and starts no thread. */
#pragma once

#include "base/settings.h"
#include "port/port.h"

#include <net/if.h>

#define DEVICE_GIDS      16
#define DEVICE_IPV4_GIDS 2 /* where they start */

/*
 * Each has one port, whose index is the device's. Its GIDs are as on ConnectX: link-local for RoCE
 * v1 and v2, IPv4 for v1 and v2, then other addresses. On the network both entries of a pair are
 * v2.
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

bool device_is_on_network(const struct device *device);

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
