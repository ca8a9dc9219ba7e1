/* What flow steering looks at in a frame, and patterns over that. */
#pragma once

#include "wire/frame.h"

/* It is all bytes, in the wire's order, so that a mask applies to it as a whole. */
struct flow_fields {
    uint8_t destination_mac[WIRE_MAC_SIZE], source_mac[WIRE_MAC_SIZE];
    uint8_t ethertype[2]; /* the one after the tag */
    uint8_t has_vlan, vlan_tag[2];

    uint8_t ip_version;                  /* 0 unless the frame has an IP header */
    uint8_t source[16], destination[16]; /* an IPv4 address is the first four bytes */
    uint8_t protocol, traffic_class, hop_limit;
    uint8_t ipv4_flags, flow_label[4];

    uint8_t transport; /* IPPROTO_TCP or IPPROTO_UDP if it has ports; otherwise 0 */
    uint8_t source_port[2], destination_port[2];
};

struct flow_pattern {
    struct flow_fields value, mask;
};

struct flow_fields flow_fields_of(const struct wire_frame *frame, const uint8_t *bytes,
                                  size_t size);
bool flow_matches(const struct flow_pattern *pattern, const struct flow_fields *fields);

/* The fields to hash. The values are those of enum ibv_rx_hash_fields. */
enum {
    FLOW_HASH_SOURCE_IPV4 = 1 << 0,
    FLOW_HASH_DESTINATION_IPV4 = 1 << 1,
    FLOW_HASH_SOURCE_IPV6 = 1 << 2,
    FLOW_HASH_DESTINATION_IPV6 = 1 << 3,
    FLOW_HASH_SOURCE_TCP = 1 << 4,
    FLOW_HASH_DESTINATION_TCP = 1 << 5,
    FLOW_HASH_SOURCE_UDP = 1 << 6,
    FLOW_HASH_DESTINATION_UDP = 1 << 7,
    FLOW_HASH_ALL = (1 << 8) - 1,
};

#define FLOW_HASH_KEY_SIZE 40

/* The Toeplitz hash of those chosen fields that the frame has. It is 0 if it has none. */
uint32_t flow_hash(const struct flow_fields *fields, unsigned chosen,
                   const uint8_t key[FLOW_HASH_KEY_SIZE]);
