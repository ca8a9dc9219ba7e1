/*
 * A port: the addresses at which packets arrive, and whether they can. A process's devices and the
 * cards use the same type.
 *
 * Only a port turns a GID index into the local side of a path, and says whether an arriving packet
 * is addressed to it. Its owner fills the GID table: devices.c from a network interface, a card
 * from its driver's commands. When a function here reports a change of state, the owner passes that
 * to adapter_port_changed(), which counts it and raises the event.
 *
 * Changes need the locks of all shards. The state and the MTU may be read without it.
 */
#pragma once

#include "wire/address.h"

#define PORT_MAX_GIDS 128

struct port_gid {
    struct wire_gid gid;
    uint8_t roce_version; /* 0 in an unused entry */
};

struct port {
    uint8_t index; /* among the adapter's ports */
    uint8_t mac[WIRE_MAC_SIZE];
    _Atomic uint16_t mtu; /* the active one, in bytes of payload */
    _Atomic bool is_up;   /* it has a carrier, and is not disabled */
    bool has_carrier;
    bool is_disabled;   /* by a fault rule */
    unsigned gid_count; /* the size of the table */
    struct port_gid gids[PORT_MAX_GIDS];
};

/* These return whether the port has gone up or down. */
bool port_set_carrier(struct port *port, bool has_carrier);
bool port_set_disabled(struct port *port, bool is_disabled);

/* The index of a GID in the table, or -ENOENT. */
int port_find_gid(const struct port *port, const struct wire_gid *gid, uint8_t roce_version);

/* Fills in a path's local side from a GID table entry. Returns 0, or -EINVAL if it is unused. */
int port_start_path(const struct port *port, unsigned gid_index, struct wire_path *path);
