#include "wire/smp.h"

#include "base/bytes.h"
#include "wire/fields.h"

#define ROUTE(...)   WIRE_FIELD(wire_directed_route, __VA_ARGS__)
#define NODE(...)    WIRE_FIELD(wire_node_info, __VA_ARGS__)
#define PORT(...)    WIRE_FIELD(wire_port_info, __VA_ARGS__)
#define SWITCH(...)  WIRE_FIELD(wire_switch_info, __VA_ARGS__)
#define MANAGER(...) WIRE_FIELD(wire_manager_info, __VA_ARGS__)

static const struct wire_field route_fields[] = {
    ROUTE(is_returning, 4, 0, 1), ROUTE(pointer, 6, 0, 8),      ROUTE(hops, 7, 0, 8),
    ROUTE(source_lid, 32, 0, 16), ROUTE(target_lid, 34, 0, 16), ROUTE(out, 128, 0, 512),
    ROUTE(back, 192, 0, 512),
};

static const struct wire_field node_fields[] = {
    NODE(base_version, 0, 0, 8), NODE(class_version, 1, 0, 8), NODE(type, 2, 0, 8),
    NODE(port_count, 3, 0, 8),   NODE(system_guid, 4, 0, 64),  NODE(node_guid, 12, 0, 64),
    NODE(port_guid, 20, 0, 64),  NODE(pkey_count, 28, 0, 16),  NODE(device_id, 30, 0, 16),
    NODE(revision, 32, 0, 32),   NODE(local_port, 36, 0, 8),   NODE(vendor, 37, 0, 24),
};

static const struct wire_field port_fields[] = {
    PORT(key, 0, 0, 64),
    PORT(gid_prefix, 8, 0, 64),
    PORT(lid, 16, 0, 16),
    PORT(manager_lid, 18, 0, 16),
    PORT(capabilities, 20, 0, 32),
    PORT(lease_seconds, 26, 0, 16),
    PORT(local_port, 28, 0, 8),
    PORT(widths_enabled, 29, 0, 8),
    PORT(widths_supported, 30, 0, 8),
    PORT(width, 31, 0, 8),
    PORT(speeds_supported, 32, 0, 4),
    PORT(state, 32, 4, 4),
    PORT(physical_state, 33, 0, 4),
    PORT(down_state, 33, 4, 4),
    PORT(key_protection, 34, 0, 2),
    PORT(lmc, 34, 5, 3),
    PORT(speed, 35, 0, 4),
    PORT(speeds_enabled, 35, 4, 4),
    PORT(mtu, 36, 0, 4),
    PORT(manager_service_level, 36, 4, 4),
    PORT(most_lanes, 37, 0, 4),
    PORT(high_limit, 38, 0, 8),
    PORT(largest_mtu, 41, 4, 4),
    PORT(stall_count, 42, 0, 3),
    PORT(queue_lifetime, 42, 3, 5),
    PORT(lanes, 43, 0, 4),
    PORT(key_violations, 44, 0, 16),
    PORT(pkey_violations, 46, 0, 16),
    PORT(qkey_violations, 48, 0, 16),
    PORT(guid_count, 50, 0, 8),
    PORT(reregister, 51, 0, 1),
    PORT(subnet_timeout, 51, 3, 5),
    PORT(response_time, 52, 3, 5),
    PORT(error_thresholds, 53, 0, 8),
    PORT(extended_speed, 62, 0, 4),
    PORT(extended_speeds_supported, 62, 4, 4),
    PORT(extended_speeds_enabled, 63, 3, 5),
};

static const struct wire_field switch_fields[] = {
    SWITCH(route_count, 0, 0, 16), SWITCH(group_count, 4, 0, 16),
    SWITCH(top_lid, 6, 0, 16),     SWITCH(default_ports, 8, 0, 24),
    SWITCH(lifetime, 11, 0, 5),    SWITCH(has_port_state_change, 11, 5, 1),
};

static const struct wire_field manager_fields[] = {
    MANAGER(guid, 0, 0, 64),     MANAGER(key, 8, 0, 64),   MANAGER(activity, 16, 0, 32),
    MANAGER(priority, 20, 0, 4), MANAGER(state, 20, 4, 4),
};

void wire_directed_route_encode(const struct wire_directed_route *route, uint8_t *mad)
{
    wire_fields_encode(route_fields, ARRAY_SIZE(route_fields), route, mad);
}

struct wire_directed_route wire_directed_route_decode(const uint8_t *mad)
{
    struct wire_directed_route route;

    wire_fields_decode(route_fields, ARRAY_SIZE(route_fields), &route, mad);
    return route;
}

void wire_node_info_encode(const struct wire_node_info *info, uint8_t *data)
{
    wire_fields_encode(node_fields, ARRAY_SIZE(node_fields), info, data);
}

void wire_port_info_encode(const struct wire_port_info *info, uint8_t *data)
{
    wire_fields_encode(port_fields, ARRAY_SIZE(port_fields), info, data);
}

struct wire_port_info wire_port_info_decode(const uint8_t *data)
{
    struct wire_port_info info;

    wire_fields_decode(port_fields, ARRAY_SIZE(port_fields), &info, data);
    return info;
}

void wire_switch_info_encode(const struct wire_switch_info *info, uint8_t *data)
{
    wire_fields_encode(switch_fields, ARRAY_SIZE(switch_fields), info, data);
}

struct wire_switch_info wire_switch_info_decode(const uint8_t *data)
{
    struct wire_switch_info info;

    wire_fields_decode(switch_fields, ARRAY_SIZE(switch_fields), &info, data);
    return info;
}

void wire_manager_info_encode(const struct wire_manager_info *info, uint8_t *data)
{
    wire_fields_encode(manager_fields, ARRAY_SIZE(manager_fields), info, data);
}

void wire_notice_encode(enum wire_trap trap, enum wire_node_type issuer, uint16_t lid,
                        uint32_t capabilities, uint8_t *data)
{
    enum { GENERIC = 0x80, URGENT = 1, INFORMATIONAL = 4, DETAILS_AT = 10 };

    data[0] = GENERIC | (trap == WIRE_TRAP_LINK_STATE ? URGENT : INFORMATIONAL);
    store_be24(data + 1, issuer);
    store_be16(data + 4, trap);
    store_be16(data + 6, lid);
    if (trap == WIRE_TRAP_LINK_STATE) {
        store_be16(data + DETAILS_AT, lid);
    } else {
        store_be16(data + DETAILS_AT + 2, lid);
        store_be32(data + DETAILS_AT + 6, capabilities);
    }
}
