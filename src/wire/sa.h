/*
 * The subnet administrator's datagrams, and its records of paths and of multicast members. The
 * layouts are those of the specification's chapter 15, as Linux's sa_query.c gives them.
 */
#pragma once

#include "wire/address.h"
#include "wire/mad_header.h"

#define WIRE_SA_CLASS   0x03
#define WIRE_SA_VERSION 2

/* After the common header come RMPP's, then the administrator's own, and then the records. */
#define WIRE_SA_KEY_AT        36
#define WIRE_SA_STRIDE_AT     44 /* from one record to the next, in units of 8 bytes */
#define WIRE_SA_COMPONENTS_AT 48
#define WIRE_SA_DATA_AT       56

#define WIRE_PATH_RECORD_SIZE   64
#define WIRE_MEMBER_RECORD_SIZE 52

enum wire_sa_attribute {
    WIRE_SA_NODE = 0x11,
    WIRE_SA_PORT = 0x12,
    WIRE_SA_LANE_MAP = 0x13,
    WIRE_SA_SWITCH = 0x14,
    WIRE_SA_ROUTES = 0x15,
    WIRE_SA_MULTICAST_ROUTES = 0x17,
    WIRE_SA_MANAGER = 0x18,
    WIRE_SA_LINK = 0x20,
    WIRE_SA_GUIDS = 0x30,
    WIRE_SA_SERVICE = 0x31,
    WIRE_SA_PKEYS = 0x33,
    WIRE_SA_PATH = 0x35,
    WIRE_SA_ARBITRATION = 0x36,
    WIRE_SA_MEMBER = 0x38,
    WIRE_SA_SUBSCRIPTION = 0xf3,
};

enum wire_sa_status {
    WIRE_SA_NO_RESOURCES = 0x100,
    WIRE_SA_BAD_REQUEST = 0x200,
    WIRE_SA_NO_RECORDS = 0x300,
    WIRE_SA_TOO_MANY_RECORDS = 0x400,
    WIRE_SA_BAD_GID = 0x500,
    WIRE_SA_TOO_FEW_COMPONENTS = 0x600,
};

#define WIRE_LINK_LOCAL_SCOPE 2

/* Codes of rates, which are not in the order of their speeds. */
enum wire_rate { WIRE_RATE_10_GBPS = 3, WIRE_RATE_100_GBPS = 16 };

enum wire_sa_selector { WIRE_SA_GREATER, WIRE_SA_LESS, WIRE_SA_EXACTLY, WIRE_SA_BEST };

/* A query's mask has a bit for each *component* that it gives. These are the bits' numbers. */
enum wire_path_component {
    WIRE_PATH_SERVICE_HIGH,
    WIRE_PATH_SERVICE_LOW,
    WIRE_PATH_DGID,
    WIRE_PATH_SGID,
    WIRE_PATH_DLID,
    WIRE_PATH_SLID,
    WIRE_PATH_RAW,
    WIRE_PATH_FLOW_LABEL = 8,
    WIRE_PATH_HOP_LIMIT,
    WIRE_PATH_TRAFFIC_CLASS,
    WIRE_PATH_REVERSIBLE,
    WIRE_PATH_COUNT,
    WIRE_PATH_PKEY,
    WIRE_PATH_QOS_CLASS,
    WIRE_PATH_SERVICE_LEVEL,
    WIRE_PATH_MTU_SELECTOR,
    WIRE_PATH_MTU,
    WIRE_PATH_RATE_SELECTOR,
    WIRE_PATH_RATE,
    WIRE_PATH_LIFETIME_SELECTOR,
    WIRE_PATH_LIFETIME,
    WIRE_PATH_PREFERENCE,
};

struct wire_path_record {
    uint64_t service;
    struct wire_gid dgid, sgid;
    uint16_t dlid, slid;
    uint32_t flow_label;
    uint16_t pkey, qos_class;
    uint8_t is_raw, hop_limit, traffic_class, is_reversible, count, service_level;
    uint8_t mtu_selector, mtu; /* 1 to 5, for 256 to 4096 bytes */
    uint8_t rate_selector, rate;
    uint8_t lifetime_selector, lifetime; /* an exponent: see wire_timeout() */
    uint8_t preference;
};

enum wire_member_component {
    WIRE_MEMBER_MGID,
    WIRE_MEMBER_PORT_GID,
    WIRE_MEMBER_QKEY,
    WIRE_MEMBER_MLID,
    WIRE_MEMBER_MTU_SELECTOR,
    WIRE_MEMBER_MTU,
    WIRE_MEMBER_TRAFFIC_CLASS,
    WIRE_MEMBER_PKEY,
    WIRE_MEMBER_RATE_SELECTOR,
    WIRE_MEMBER_RATE,
    WIRE_MEMBER_LIFETIME_SELECTOR,
    WIRE_MEMBER_LIFETIME,
    WIRE_MEMBER_SERVICE_LEVEL,
    WIRE_MEMBER_FLOW_LABEL,
    WIRE_MEMBER_HOP_LIMIT,
    WIRE_MEMBER_SCOPE,
    WIRE_MEMBER_JOIN_STATE,
    WIRE_MEMBER_PROXY,
};

enum wire_join_state {
    WIRE_JOIN_FULL = 1 << 0,
    WIRE_JOIN_LISTENER = 1 << 1,
    WIRE_JOIN_SENDER = 1 << 2,
    WIRE_JOIN_FULL_SENDER = 1 << 3, /* only sends, but may make the group and keeps it alive */
};

struct wire_member_record {
    struct wire_gid mgid, port_gid;
    uint32_t qkey, flow_label;
    uint16_t mlid, pkey;
    uint8_t mtu_selector, mtu, rate_selector, rate, lifetime_selector, lifetime;
    uint8_t traffic_class, service_level, hop_limit, scope, join_state, is_proxy;
};

/* Encoding leaves the reserved bits as they are. */
void wire_path_record_encode(const struct wire_path_record *record,
                             uint8_t bytes[WIRE_PATH_RECORD_SIZE]);
struct wire_path_record wire_path_record_decode(const uint8_t bytes[WIRE_PATH_RECORD_SIZE]);

void wire_member_record_encode(const struct wire_member_record *record,
                               uint8_t bytes[WIRE_MEMBER_RECORD_SIZE]);
struct wire_member_record wire_member_record_decode(const uint8_t bytes[WIRE_MEMBER_RECORD_SIZE]);

/* The group that stands for IPv4's broadcast address in a partition: RFC 4391, section 4. */
struct wire_gid wire_broadcast_mgid(uint16_t pkey);
