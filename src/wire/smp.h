/* Subnet management packets (SMPs) and their attributes: chapter 14.2 of the specification. */
#pragma once

#include "wire/mad_header.h"

#define WIRE_SMP_VERSION   1
#define WIRE_SMP_KEY_AT    24
#define WIRE_SMP_DATA_AT   64
#define WIRE_SMP_DATA_SIZE 64
#define WIRE_SMP_RETURNING 0x8000 /* in the status of a directed one */
#define WIRE_SMP_MAX_HOPS  63

enum wire_smp_attribute {
    WIRE_SMP_NOTICE = 0x02,
    WIRE_SMP_DESCRIPTION = 0x10,
    WIRE_SMP_NODE = 0x11,
    WIRE_SMP_SWITCH = 0x12,
    WIRE_SMP_GUIDS = 0x14,
    WIRE_SMP_PORT = 0x15,
    WIRE_SMP_PKEYS = 0x16,
    WIRE_SMP_LANE_MAP = 0x17,
    WIRE_SMP_ROUTES = 0x19,
    WIRE_SMP_MULTICAST_ROUTES = 0x1b,
    WIRE_SMP_MANAGER = 0x20,
};

/* A directed route. It may start and end with a part that goes by LID. */
struct wire_directed_route {
    uint8_t is_returning, pointer, hops;
    uint16_t source_lid, target_lid;    /* permissive where there is no such part */
    uint8_t out[WIRE_SMP_MAX_HOPS + 1]; /* the port by which each hop leaves, from 1 */
    uint8_t back[WIRE_SMP_MAX_HOPS + 1];
};

enum wire_node_type { WIRE_NODE_ADAPTER = 1, WIRE_NODE_SWITCH };

struct wire_node_info {
    uint64_t system_guid, node_guid, port_guid;
    uint32_t revision, vendor;
    uint16_t pkey_count, device_id;
    uint8_t base_version, class_version, type, port_count, local_port;
};

struct wire_port_info {
    uint64_t key, gid_prefix;
    uint32_t capabilities;
    uint16_t lid, manager_lid, lease_seconds;
    uint16_t key_violations, pkey_violations, qkey_violations;
    uint8_t local_port, state, physical_state, down_state, key_protection, lmc;
    uint8_t widths_enabled, widths_supported, width;
    uint8_t speeds_enabled, speeds_supported, speed;
    uint8_t extended_speeds_enabled, extended_speeds_supported, extended_speed;
    uint8_t mtu, largest_mtu, manager_service_level;
    uint8_t lanes, most_lanes, high_limit, stall_count, queue_lifetime;
    uint8_t guid_count, reregister, subnet_timeout, response_time, error_thresholds;
};

struct wire_switch_info {
    uint16_t route_count, group_count, top_lid;
    uint8_t default_ports[3];
    uint8_t lifetime, has_port_state_change;
};

struct wire_manager_info {
    uint64_t guid, key;
    uint32_t activity;
    uint8_t priority, state;
};

enum wire_trap { WIRE_TRAP_LINK_STATE = 128, WIRE_TRAP_CAPABILITIES = 144 };

/* These take a whole packet. */
void wire_directed_route_encode(const struct wire_directed_route *route, uint8_t *mad);
struct wire_directed_route wire_directed_route_decode(const uint8_t *mad);

/* These take its data, and leave the bits that they do not know as they are. */
void wire_node_info_encode(const struct wire_node_info *info, uint8_t *data);
void wire_port_info_encode(const struct wire_port_info *info, uint8_t *data);
struct wire_port_info wire_port_info_decode(const uint8_t *data);
void wire_switch_info_encode(const struct wire_switch_info *info, uint8_t *data);
struct wire_switch_info wire_switch_info_decode(const uint8_t *data);
void wire_manager_info_encode(const struct wire_manager_info *info, uint8_t *data);
void wire_notice_encode(enum wire_trap trap, enum wire_node_type issuer, uint16_t lid,
                        uint32_t capabilities, uint8_t *data);
