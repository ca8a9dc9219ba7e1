/*
 * A port: the addresses at which packets arrive, and whether they can. A process's devices and the
 * cards use the same type. It is RoCE, or else InfiniBand once it is attached to a subnet.
 *
 * Only a port turns a GID index or path bits into the local side of a path, and says whether an
 * arriving packet is addressed to it. On RoCE its owner fills the GID table: node/devices.c from a
 * network interface, a card from its driver's commands. On InfiniBand a manager sets everything, in
 * the subnet's records (subnet.h).
 *
 * When a function here reports a change of state, the owner passes that to adapter_port_changed(),
 * which counts it and raises the event.
 *
 * Changes need the locks of all shards. The state, the MTU and the subnet may be read without them.
 */
#pragma once

#include "port/subnet.h"

#define PORT_MAX_GIDS 128

struct port_gid {
    struct wire_gid gid;
    uint8_t protocol; /* 0 in an unused entry */
};

/* Changes other than going up or down. Each is a bit in the result of port_follow_subnet(). */
enum port_event {
    PORT_GIDS_CHANGED,
    PORT_LID_CHANGED,
    PORT_PKEYS_CHANGED,
    PORT_MANAGER_CHANGED,
    PORT_REREGISTER,
    PORT_EVENTS,
};

struct port {
    uint8_t index; /* among the adapter's ports */
    uint8_t mac[WIRE_MAC_SIZE];
    _Atomic uint16_t mtu;    /* the active one, in bytes of payload */
    _Atomic bool is_up;      /* it has a carrier, and is not disabled */
    bool has_carrier;        /* on InfiniBand: it is ACTIVE */
    bool is_disabled;        /* by a fault rule */
    _Atomic bool is_removed; /* with its device, by a fault rule; it is then disabled too */
    atomic_uint removals;
    unsigned gid_count; /* the size of the table */
    struct port_gid gids[PORT_MAX_GIDS];

    const struct subnet *subnet; /* NULL on RoCE */
    uint8_t switch_port;
    struct subnet_port seen; /* its record, as events have reported it */
};

/* These return whether the port has gone up or down. */
bool port_set_carrier(struct port *port, bool has_carrier);
bool port_set_disabled(struct port *port, bool is_disabled);

void port_attach(struct port *port, const struct subnet *subnet, unsigned switch_port);

/* Its record as it is now. On RoCE that has a P_Key, and no LID. */
const struct subnet_port *port_record(const struct port *port);

/* Whether its link has gone down since it last followed the subnet, however briefly. */
static inline bool port_has_bounced(const struct port *port)
{
    return port_record(port)->downs != port->seen.downs;
}

/* Takes in what a manager has set, and returns the events that are due. `is_up` may change. */
unsigned port_follow_subnet(struct port *port);

enum port_state port_state(const struct port *port);
enum physical_state port_physical_state(const struct port *port);

/* All zeroes in an unused entry. */
struct port_gid port_gid(const struct port *port, unsigned index);

/* The index of a GID in the table, or -ENOENT. */
int port_find_gid(const struct port *port, const struct wire_gid *gid, uint8_t protocol);

unsigned port_pkey_count(const struct port *port);

/* The index of an entry that accepts packets with this P_Key, a full member's first; or -ENOENT. */
int port_match_pkey(const struct port *port, uint16_t pkey);

/*
 * Fills in a path's local side from a GID table entry, and on InfiniBand from its `path_bits`.
 * Returns 0, or -EINVAL if the entry is unused.
 */
int port_start_path(const struct port *port, unsigned gid_index, struct wire_path *path);

/* The rest are for InfiniBand. */

/* The source LID for these path bits. It changes when a manager gives the port another LID. */
static inline uint16_t port_source_lid(const struct port *port, uint8_t path_bits)
{
    const struct subnet_port *record = subnet_end(port->subnet, port->switch_port);
    uint8_t mask = subnet_path_bits_mask(record);

    return (record->lid & ~mask) | (path_bits & mask);
}

/* Whether a unicast packet is for this port. If so, fills in the rest of the path's local side. */
bool port_takes(const struct port *port, struct wire_path *arrival);

/* Whether a multicast packet gets here: through the switch, or because the port itself sent it. */
bool port_hears_group(const struct port *port, const struct wire_path *arrival);

/* Where data on a unicast path goes. */
enum subnet_verdict port_trace(const struct port *port, const struct wire_path *path, unsigned *to);
