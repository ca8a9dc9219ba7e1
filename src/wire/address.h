/* Where packets go: GIDs, LIDs, paths, and the network header that a datagram's receiver sees. */
#pragma once

#include "base/util.h"

#include <string.h>

#define WIRE_MAC_SIZE      6
#define WIRE_GRH_SIZE      40
#define WIRE_IPV4_SIZE     20
#define WIRE_UDP_SIZE      8
#define WIRE_ROCE_UDP_PORT 4791
#define WIRE_GID_TEXT_SIZE 46

#define WIRE_FIRST_MLID     0xc000
#define WIRE_PERMISSIVE_LID 0xffff

/* An IPv6 address, or an IPv4 address mapped into one. */
struct wire_gid {
    uint8_t bytes[16];
};

enum wire_protocol { WIRE_ROCE_V1 = 1, WIRE_ROCE_V2, WIRE_INFINIBAND };

/* A path as one end sees it. On a received multicast packet, `local` is the group. */
struct wire_path {
    struct wire_gid local, remote;
    union {
        struct { /* RoCE */
            uint8_t local_mac[WIRE_MAC_SIZE], remote_mac[WIRE_MAC_SIZE];
        };
        struct { /* InfiniBand */
            uint16_t local_lid, remote_lid;
            uint16_t pkey;     /* only for management datagrams: any other QP has its own */
            uint8_t path_bits; /* the low bits of `local_lid`, as far as the port's LMC goes */
            uint8_t rate;      /* only reported */
            bool has_grh;      /* without one, no packet carries the GIDs */
        };
    };
    uint32_t flow_label;
    uint16_t vlan; /* the 12-bit id, if has_vlan */
    bool has_vlan;
    uint8_t protocol;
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

static inline bool wire_lid_is_multicast(uint16_t lid)
{
    return lid >= WIRE_FIRST_MLID && lid != WIRE_PERMISSIVE_LID;
}

static inline bool wire_path_has_grh(const struct wire_path *path)
{
    return path->protocol != WIRE_INFINIBAND || path->has_grh;
}

/* For management datagrams. RoCE has only the default partition. */
uint16_t wire_path_pkey(const struct wire_path *path);

/* Whether a path leads to a group, and whether an arriving packet was sent to one. */
bool wire_path_is_to_group(const struct wire_path *path);
bool wire_path_arrives_at_group(const struct wire_path *arrival);

/* Whether a path leads to the end that has these addresses. Only the link layer's own counts. */
static inline bool wire_path_leads_to(const struct wire_path *path, const struct wire_gid *gid,
                                      uint16_t lid)
{
    return path->protocol == WIRE_INFINIBAND ? path->remote_lid == lid
                                             : wire_gid_equal(&path->remote, gid);
}

static inline bool wire_paths_lead_together(const struct wire_path *a, const struct wire_path *b)
{
    return wire_path_leads_to(a, &b->remote, b->remote_lid);
}

/* A path's remote end for a person: its GID, or on InfiniBand such as "LID 5". Returns `text`. */
const char *wire_path_format(const struct wire_path *path, char text[WIRE_GID_TEXT_SIZE]);

/* Whether packets on this path carry an IPv4 header. */
bool wire_path_is_ipv4(const struct wire_path *path);

/* The same path as the other end sees it. `port` and `gid_index` are the caller's to set. */
struct wire_path wire_path_reverse(const struct wire_path *path);

/* The Internet checksum. It is 0 over a header that holds the right one. */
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
