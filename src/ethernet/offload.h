/*
 * This folder does the work on Ethernet frames that a driver or a program hands over to its card:
 * checksums, TCP segmentation, and receive-side scaling (RSS). It knows nothing of WQEs, CQEs or
 * contexts, so that each face can use it.
 *
 * A frame may hold anything, since it comes from a guest or a link. These functions rely only on
 * the offsets and sizes that wire_frame_parse() has checked, and touch nothing outside the frame.
 * They have no state and need no lock, but the bytes must be a copy that the guest cannot change.
 */
#pragma once

#include "wire/frame.h"

/* Returns IPPROTO_TCP or IPPROTO_UDP if the frame holds a whole such packet, and otherwise 0. */
unsigned offload_transport(const struct wire_frame *frame);

/* Fill in the IPv4 header's checksum, and that of TCP or UDP, where the frame has one. */
void offload_fill_ip_checksum(const struct wire_frame *frame, uint8_t *bytes);
void offload_fill_transport_checksum(const struct wire_frame *frame, uint8_t *bytes);

/* One of the TCP segments into which a large send is cut. */
struct tcp_segment {
    size_t header_size;  /* from Ethernet through TCP */
    size_t offset, size; /* of its part of the payload */
    unsigned index;
    bool is_last;
};

/* Adjusts a copy of a large send's headers for one segment. Returns false if it is not TCP. */
bool offload_fit_headers(const struct tcp_segment *segment, uint8_t *bytes);

/*
 * Returns the ones' complement sum of a TCP or UDP packet and its pseudo-header. That is 0xffff if
 * the checksum is right, and 0 if the frame has no such packet.
 */
uint16_t offload_transport_sum(const struct wire_frame *frame, const uint8_t *bytes);

/* Whether it is TCP or UDP over IPv4, and no checksum is wrong: what IBV_WC_IP_CSUM_OK says. */
bool offload_checksums_are_good(const struct wire_frame *frame, const uint8_t *bytes);

/* Copies a frame, without its VLAN tag if `strips_vlan`. Returns the size of the copy. */
size_t offload_copy_frame(uint8_t *copy, const uint8_t *bytes, size_t size, bool strips_vlan);

/* The key must be four bytes longer than the input. */
uint32_t rss_toeplitz(const uint8_t *key, const uint8_t *input, size_t size);

/* The kinds of traffic to hash. The values are those of a ConnectX-3's QP context. */
enum {
    HASH_UDP_IPV6 = 1 << 0,
    HASH_UDP_IPV4 = 1 << 1,
    HASH_TCP_IPV6 = 1 << 2,
    HASH_IPV6 = 1 << 3,
    HASH_TCP_IPV4 = 1 << 4,
    HASH_IPV4 = 1 << 5,
};

struct rss {
    uint32_t base, count; /* the QPs to spread over */
    uint32_t udp_base;
    uint32_t fallback; /* the QP for frames that are not hashed */
    uint8_t kinds;     /* of traffic to hash */
    uint8_t key[40];
};

/* Returns the QP for a frame, and sets `hash`. That is 0 for a frame that is not hashed. */
uint32_t rss_choose(const struct rss *rss, const struct wire_frame *frame, const uint8_t *bytes,
                    uint32_t *hash);
