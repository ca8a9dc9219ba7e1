/* The devices of this process and their addresses. Asking joins no fabric and starts no thread. */
#pragma once

#include "base/settings.h"
#include "wire/address.h"

#include <net/if.h>

#define DEVICE_GIDS      16
#define DEVICE_IPV4_GIDS 2 /* where they start */

struct device_gid {
    struct wire_gid gid; /* zero in an unused entry */
    uint8_t roce_version;
};

/* Each has one port. The engine's port number is the device's index. */
struct device {
    char name[16];
    uint8_t index;
    uint64_t guid;
    uint8_t mac[WIRE_MAC_SIZE];
    char interface[IF_NAMESIZE];
    unsigned interface_index;
    bool is_loopback;
    _Atomic uint16_t mtu; /* the active one, in bytes */
    _Atomic bool is_up;
    /*
     * As on ConnectX: link-local for RoCE v1 and v2, IPv4 for v1 and v2, then other addresses. On
     * the network, both entries of each pair are v2.
     */
    struct device_gid gids[DEVICE_GIDS];
};

/* The settings, read once. NULL, after one line on standard error, if one is bad. */
const struct settings *process_settings(void);

/* As many as the settings ask for. NULL with errno on failure. Safe from any thread. */
struct device *process_devices(unsigned *count);

bool device_is_on_network(const struct device *device);

/*
 * Brings the first device's GIDs up to date, and with --net its state and MTU. Returns whether the
 * GIDs changed. An address keeps its index. Needs the host's lock, once there is a host.
 */
bool device_follow_interface(void);

/*
 * The device that has this GID or, off the network, had it lately; or NULL. It may be one that only
 * other processes asked for.
 */
const struct device *device_with_gid(const struct wire_gid *gid);

/* The index of a GID in a device's table, or -ENOENT. */
int device_find_gid(const struct device *device, const struct wire_gid *gid, uint8_t roce_version);

/* Fills in a path's local side from a GID table entry. Returns 0, or -EINVAL if it is unused. */
int device_start_path(const struct device *device, unsigned gid_index, struct wire_path *path);
