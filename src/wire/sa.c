#include "wire/sa.h"

#include "wire/fields.h"
#include "wire/packet.h"

#define PATH(...)   WIRE_FIELD(wire_path_record, __VA_ARGS__)
#define MEMBER(...) WIRE_FIELD(wire_member_record, __VA_ARGS__)

static const struct wire_field path_fields[] = {
    PATH(service, 0, 0, 64),
    PATH(dgid, 8, 0, 128),
    PATH(sgid, 24, 0, 128),
    PATH(dlid, 40, 0, 16),
    PATH(slid, 42, 0, 16),
    PATH(is_raw, 44, 0, 1),
    PATH(flow_label, 44, 4, 20),
    PATH(hop_limit, 47, 0, 8),
    PATH(traffic_class, 48, 0, 8),
    PATH(is_reversible, 49, 0, 1),
    PATH(count, 49, 1, 7),
    PATH(pkey, 50, 0, 16),
    PATH(qos_class, 52, 0, 12),
    PATH(service_level, 53, 4, 4),
    PATH(mtu_selector, 54, 0, 2),
    PATH(mtu, 54, 2, 6),
    PATH(rate_selector, 55, 0, 2),
    PATH(rate, 55, 2, 6),
    PATH(lifetime_selector, 56, 0, 2),
    PATH(lifetime, 56, 2, 6),
    PATH(preference, 57, 0, 8),
};

static const struct wire_field member_fields[] = {
    MEMBER(mgid, 0, 0, 128),
    MEMBER(port_gid, 16, 0, 128),
    MEMBER(qkey, 32, 0, 32),
    MEMBER(mlid, 36, 0, 16),
    MEMBER(mtu_selector, 38, 0, 2),
    MEMBER(mtu, 38, 2, 6),
    MEMBER(traffic_class, 39, 0, 8),
    MEMBER(pkey, 40, 0, 16),
    MEMBER(rate_selector, 42, 0, 2),
    MEMBER(rate, 42, 2, 6),
    MEMBER(lifetime_selector, 43, 0, 2),
    MEMBER(lifetime, 43, 2, 6),
    MEMBER(service_level, 44, 0, 4),
    MEMBER(flow_label, 44, 4, 20),
    MEMBER(hop_limit, 47, 0, 8),
    MEMBER(scope, 48, 0, 4),
    MEMBER(join_state, 48, 4, 4),
    MEMBER(is_proxy, 49, 0, 1),
};

void wire_path_record_encode(const struct wire_path_record *record,
                             uint8_t bytes[WIRE_PATH_RECORD_SIZE])
{
    wire_fields_encode(path_fields, ARRAY_SIZE(path_fields), record, bytes);
}

struct wire_path_record wire_path_record_decode(const uint8_t bytes[WIRE_PATH_RECORD_SIZE])
{
    struct wire_path_record record;

    wire_fields_decode(path_fields, ARRAY_SIZE(path_fields), &record, bytes);
    return record;
}

void wire_member_record_encode(const struct wire_member_record *record,
                               uint8_t bytes[WIRE_MEMBER_RECORD_SIZE])
{
    wire_fields_encode(member_fields, ARRAY_SIZE(member_fields), record, bytes);
}

struct wire_member_record wire_member_record_decode(const uint8_t bytes[WIRE_MEMBER_RECORD_SIZE])
{
    struct wire_member_record record;

    wire_fields_decode(member_fields, ARRAY_SIZE(member_fields), &record, bytes);
    return record;
}

struct wire_gid wire_broadcast_mgid(uint16_t pkey)
{
    pkey |= WIRE_FULL_MEMBER;
    return (struct wire_gid){
        {0xff, 0x12, 0x40, 0x1b, pkey >> 8, pkey & 0xff, [12] = 0xff, 0xff, 0xff, 0xff}};
}
