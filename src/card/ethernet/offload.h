/* What the card does for an Ethernet driver: checksums, segmentation, and receive-side scaling. */
#pragma once

#include "wire/frame.h"

enum { LOG_MAX_RSS_QPS = 7 };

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

/* Fits a copy of the large send's headers to the segment. Returns false if they are not TCP's. */
bool offload_fit_headers(const struct tcp_segment *segment, uint8_t *bytes);

/* What a CQE says of a frame's IP headers. */
uint16_t offload_ip_status(const struct wire_frame *frame, const uint8_t *bytes);

/* The sum of a TCP or UDP packet and its pseudo-header: 0xffff if it is right, 0 if it is neither.
 */
uint16_t offload_transport_sum(const struct wire_frame *frame, const uint8_t *bytes);

struct rss {
    uint32_t base, count; /* the QPs to spread over */
    uint32_t udp_base;
    uint32_t fallback; /* the QP for frames that are not hashed */
    uint8_t kinds;     /* of traffic to hash */
    uint8_t key[40];
};

/* Reads the RSS part of a QP's context. Returns what is wrong with it, or NULL. */
const char *rss_read(struct rss *rss, const uint8_t *context);

/* The QP for a frame. Sets `hash`, to 0 if there is none. */
uint32_t rss_choose(const struct rss *rss, const struct wire_frame *frame, const uint8_t *bytes,
                    uint32_t *hash);
