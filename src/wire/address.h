/* Where packets go: GIDs, paths, and the network header that a datagram's receiver sees. */
#pragma once

#include "base/util.h"

#include <string.h>

#define WIRE_MAC_SIZE      6
#define WIRE_GRH_SIZE      40
#define WIRE_IPV4_SIZE     20
#define WIRE_UDP_SIZE      8
#define WIRE_ROCE_UDP_PORT 4791
#define WIRE_GID_TEXT_SIZE 46

/* An IPv6 address, or an IPv4 address mapped into one. */
struct wire_gid {
    uint8_t bytes[16];
};

enum wire_roce_version { WIRE_ROCE_V1 = 1, WIRE_ROCE_V2 = 2 };

/* A path as one end sees it. On a received multicast packet, `local` is the group. */
struct wire_path {
    struct wire_gid local, remote;
    uint8_t local_mac[WIRE_MAC_SIZE], remote_mac[WIRE_MAC_SIZE];
    uint32_t flow_label;
    uint16_t vlan; /* the 12-bit id, if has_vlan */
    bool has_vlan;
    uint8_t roce_version;
    uint8_t hop_limit;
    uint8_t traffic_class;
    uint8_t service_level;
    uint8_t port;      /* which of the adapter's ports, from 0 */
    uint8_t gid_index; /* where `local` stands in that port's table */
    /* The member at the other end, from 1. It is 0 where the QP number identifies the member. */
    uint16_t member;
};

static inline bool wire_gid_equal(const struct wire_gid *a, const struct wire_gid *b)
{
    return memcmp(a, b, sizeof(*a)) == 0;
}

/* `ipv4` is four bytes in network order; in the GID they are the last four. */
struct wire_gid wire_gid_from_ipv4(const void *ipv4);
struct wire_gid wire_gid_link_local(const uint8_t mac[WIRE_MAC_SIZE]);

bool wire_gid_is_zero(const struct wire_gid *gid);
bool wire_gid_is_ipv4(const struct wire_gid *gid);
bool wire_gid_is_link_local(const struct wire_gid *gid);
bool wire_gid_is_multicast(const struct wire_gid *gid);
const char *wire_gid_format(const struct wire_gid *gid, char text[WIRE_GID_TEXT_SIZE]);

/* Whether packets on this path carry an IPv4 header. */
bool wire_path_is_ipv4(const struct wire_path *path);

/* The same path as the other end sees it. `port` and `gid_index` are the caller's to set. */
struct wire_path wire_path_reverse(const struct wire_path *path);

/* The Internet checksum of an even number of bytes; 0 over a header that holds the right one. */
uint16_t wire_ip_checksum(const uint8_t *bytes, size_t length);

/*
 * The 40 bytes that start the receive of a datagram that arrived on `path`: a GRH or IPv6 header,
 * or 20 zeroes and an IPv4 header, as in Linux's union rdma_network_hdr. `transport_size` counts
 * from the BTH through the ICRC.
 */
void wire_grh_encode(const struct wire_path *path, size_t transport_size,
                     uint8_t grh[WIRE_GRH_SIZE]);

/* The path on which such a datagram arrived, less what the header lacks. Returns 0 or -EBADMSG. */
int wire_grh_decode(struct wire_path *path, const uint8_t grh[WIRE_GRH_SIZE]);
