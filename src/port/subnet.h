/*
 * An InfiniBand subnet: one switch, with the ports of all nodes on it. The records hold no
 * pointers, since they lie in a file of the fabric (fabric/layout.h pins their size). Whoever sends
 * a subnet management packet executes it on them, so no process has to stay.
 *
 * Writers hold the fabric's lock, and announce their change afterwards: see fabric/nodes.h. Readers
 * take no lock, so they check every number that they use as an index.
 */
#pragma once

#include "wire/sa.h"

#include <stdatomic.h>

#define SUBNET_PORTS  254 /* of the switch, from 1. Its port 0 is for managing it */
#define SUBNET_PKEYS  128
#define SUBNET_GUIDS  8
#define SUBNET_GROUPS 1024
#define SUBNET_JOINS  4096

#define SUBNET_DEFAULT_PREFIX 0xfe80000000000000
#define SUBNET_TEXT_SIZE      64

/* Of the internal administrator's paths: 268 ms, which Linux takes for RoCE too. */
#define SUBNET_PACKET_LIFETIME 16

/* Numbered as in PortInfo, and so as in the verbs. */
enum port_state { PORT_DOWN = 1, PORT_INIT, PORT_ARMED, PORT_ACTIVE };
enum physical_state { PHYSICAL_POLLING = 2, PHYSICAL_DISABLED = 3, PHYSICAL_LINK_UP = 5 };

/* Bits of PortInfo's CapabilityMask. */
enum port_capability {
    PORT_IS_MANAGER = 1 << 1,
    PORT_SENDS_TRAPS = 1 << 3,
    PORT_HAS_SYSTEM_GUID = 1 << 11,
    PORT_HAS_EXTENDED_SPEEDS = 1 << 14,
    PORT_HAS_CM = 1 << 16,
    PORT_REPORTS_CAPABILITIES = 1 << 22,
    PORT_REREGISTERS = 1 << 25,
};

/* What the agents report of a port's counters. */
enum port_tally {
    TALLY_SENT_WORDS,
    TALLY_RECEIVED_WORDS,
    TALLY_SENT_PACKETS,
    TALLY_RECEIVED_PACKETS,
    TALLY_SENT_UNICAST,
    TALLY_RECEIVED_UNICAST,
    TALLY_SENT_MULTICAST,
    TALLY_RECEIVED_MULTICAST,
    TALLY_DOWNS,
    TALLY_RECEIVE_ERRORS,
    TALLY_DISCARDS,
    TALLY_CONSTRAINT_ERRORS,
    TALLY_PKEY_VIOLATIONS,
    TALLY_QKEY_VIOLATIONS,
    PORT_TALLIES,
};

/* What matters only to a port's agents. A zero among the choices stands for the default. */
struct subnet_port_notes {
    uint64_t baselines[PORT_TALLIES]; /* as they were at their last reset */
    uint64_t key, lease_ends;         /* the M_Key; the second is 0 unless the lease is running */
    uint16_t lease_seconds, key_violations;
    uint8_t key_protection;
    uint8_t widths, speeds, extended_speeds, down_state;
    uint8_t high_limit, stall_count, queue_lifetime, error_thresholds;
};

/* One end of a cable, or the switch's port 0. Only the last and an adapter's have addresses. */
struct subnet_port {
    uint64_t guids[SUBNET_GUIDS]; /* its own, and then those that a manager has assigned */
    uint64_t gid_prefix;
    uint32_t capabilities;
    uint32_t downs, reregistrations; /* counts, so that a reader who looks late misses no event */
    uint32_t capability_changes;     /* likewise */
    uint16_t lid, manager_lid;
    uint16_t mtu; /* in bytes */
    uint8_t lmc, manager_service_level;
    uint8_t state;
    uint8_t subnet_timeout;
    bool is_disabled;
    uint16_t pkeys[SUBNET_PKEYS];
    struct subnet_port_notes notes;
};

/* A port of the switch, and the adapter whose only port is cabled to it. */
struct subnet_link {
    uint64_t node_key; /* of the adapter's host; 0 if there is no cable */
    uint8_t node;
    uint8_t slot;  /* the adapter's, among that node's counters */
    uint16_t card; /* the member, from 1, that takes all its packets; 0 for a process's device */
    char description[SUBNET_TEXT_SIZE]; /* not terminated if it is full */
    struct subnet_port adapter, at_switch;
    uint32_t revision; /* these two are for NodeInfo. A card sets its own once it is plugged in */
    uint16_t device_id;
};

/* A set of the switch's ports. */
struct subnet_ports {
    uint64_t words[4];
};

/* A port's membership of a group, for as long as the process that asked for it lives. */
struct subnet_join {
    uint64_t life;  /* see fabric/roster.h */
    uint16_t group; /* its MLID, less the first */
    uint8_t port, guid_index;
    uint8_t state; /* enum wire_join_state; 0 if the entry is free */
};

/* The internal administrator's. A group's record has no MLID while it is free. */
struct subnet_groups {
    uint32_t joins_used; /* at one time or another */
    uint32_t names_given;
    uint8_t records[SUBNET_GROUPS][WIRE_MEMBER_RECORD_SIZE];
    struct subnet_join joins[SUBNET_JOINS];
};

/* What a manager sets in SwitchInfo, and the switch only remembers. */
struct subnet_switch_notes {
    uint8_t default_ports[3];
    uint8_t lifetime;
};

struct subnet {
    atomic_uint changes;      /* of anything here */
    atomic_uint link_changes; /* a link has gone up or down */
    bool is_started;
    bool has_external_manager;
    bool has_port_state_change;                 /* as in SwitchInfo: a manager clears it */
    uint16_t top_lid;                           /* the switch forwards no higher unicast LID */
    struct subnet_link links[1 + SUBNET_PORTS]; /* of the first, only `at_switch` is used */
    uint8_t routes[WIRE_FIRST_MLID];            /* from a LID to a port */
    struct subnet_ports multicast[SUBNET_GROUPS];

    struct subnet_switch_notes switch_notes;
    uint32_t state_change_clears;
    atomic_uint manager_activity;
    struct subnet_groups groups;
};

static inline bool subnet_ports_have(const struct subnet_ports *ports, uint8_t number)
{
    return ports->words[number / 64] >> number % 64 & 1;
}

static inline uint8_t subnet_path_bits_mask(const struct subnet_port *port)
{
    return (1U << port->lmc % 8) - 1;
}

static inline bool subnet_port_has_lid(const struct subnet_port *port, uint16_t lid)
{
    return port->lid && !((lid ^ port->lid) & ~subnet_path_bits_mask(port));
}

/* The port with addresses that a port of the switch leads to. */
static inline const struct subnet_port *subnet_end(const struct subnet *subnet, unsigned number)
{
    return number ? &subnet->links[number].adapter : &subnet->links[0].at_switch;
}

/* Whether there is such an end, and a link to it. */
static inline bool subnet_end_is_up(const struct subnet *subnet, unsigned number)
{
    return subnet->links[number].at_switch.state > PORT_DOWN;
}

/* All zeroes if the port has no GUID at that index. */
struct wire_gid subnet_gid(const struct subnet_port *port, unsigned index);

/* The index of a GID, with the subnet's prefix or the default one; or -ENOENT. */
int subnet_find_gid(const struct subnet_port *port, const struct wire_gid *gid);

/* See port_match_pkey(). */
int subnet_match_pkey(const struct subnet_port *port, uint16_t pkey);

/* Of `port`, which is either end of the link. */
enum physical_state subnet_physical_state(const struct subnet_link *link,
                                          const struct subnet_port *port);

/* The number of the switch's port that leads to an address, whatever its tables say; or -ENOENT. */
int subnet_port_with_lid(const struct subnet *subnet, uint16_t lid);
int subnet_port_with_gid(const struct subnet *subnet, const struct wire_gid *gid);

/* The link of a node's adapter, or NULL. */
const struct subnet_link *subnet_link_of(const struct subnet *subnet, unsigned node, unsigned slot);

enum subnet_verdict {
    SUBNET_ARRIVES,
    SUBNET_SOURCE_INACTIVE,
    SUBNET_NO_SUCH_LID,
    SUBNET_NOT_FORWARDED, /* a port has the LID, but the switch's table does not lead there */
    SUBNET_TARGET_INACTIVE,
    SUBNET_WRONG_GID,
};

/*
 * The one rule for where a unicast packet goes, from the end behind port `from`. Every port on the
 * way must be in state `least` or later. Sets `to`, unless the verdict is one of the first three
 * failures.
 */
enum subnet_verdict subnet_trace(const struct subnet *subnet, unsigned from,
                                 const struct wire_path *path, enum port_state least, unsigned *to);

/* Whether the switch passes a packet for an MLID out of a port. */
bool subnet_forwards_group(const struct subnet *subnet, uint16_t mlid, unsigned number);
bool subnet_group_reaches_node(const struct subnet *subnet, uint16_t mlid, unsigned node);

/* The rest are for writers. */

/* Switches everything off and on. The cables stay. */
void subnet_start(struct subnet *subnet, bool has_external_manager);

/*
 * Cables an adapter to the switch, unless its GUID is there already. `adapter` gives the link's
 * first five fields. Returns the switch's port, or -ENOSPC.
 */
int subnet_plug(struct subnet *subnet, const struct subnet_link *adapter, uint64_t guid);
void subnet_unplug(struct subnet *subnet, unsigned number);

/* Takes a link down. It comes up again in INIT, unless an end is disabled. */
void subnet_retrain(struct subnet *subnet, unsigned number);

/* Does a manager's work, unless the subnet has an external one: LIDs, routes and states. */
void subnet_manage(struct subnet *subnet);
