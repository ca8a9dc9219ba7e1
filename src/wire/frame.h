/* Whole Ethernet frames, without the FCS: their headers, and RoCE v1 and v2 packets inside them. */
#pragma once

#include "wire/address.h"
#include "wire/packet.h"

#include <sys/uio.h>

#define WIRE_ETHERNET_SIZE  14
#define WIRE_VLAN_SIZE      4
#define WIRE_FCS_SIZE       4
#define WIRE_MIN_FRAME_SIZE 60
#define WIRE_MAX_ROCE_FRAME_SIZE                                                                   \
    (WIRE_ETHERNET_SIZE + WIRE_VLAN_SIZE + WIRE_GRH_SIZE + WIRE_UDP_SIZE + WIRE_MAX_HEADERS_SIZE + \
     WIRE_MAX_MTU + WIRE_ICRC_SIZE)

enum wire_ethertype {
    WIRE_ETHERTYPE_IPV4 = 0x0800,
    WIRE_ETHERTYPE_VLAN = 0x8100,
    WIRE_ETHERTYPE_IPV6 = 0x86dd,
    WIRE_ETHERTYPE_ROCE = 0x8915,
};

/* A VLAN tag is a priority and an id. */
#define WIRE_VLAN_ID_MASK        0xfff
#define WIRE_VLAN_PRIORITY_SHIFT 13

/* Where the headers of a frame are. Every offset and size lies within the frame. */
struct wire_frame {
    bool has_vlan;
    uint16_t vlan_tag;
    uint16_t ethertype; /* the one after the tag */
    size_t network;     /* the offset of what the ethertype announces */

    /* For a whole IP packet, or one with a GRH; otherwise `payload` and the rest are 0. */
    size_t payload, payload_size;   /* Ethernet's padding is not counted */
    size_t addresses, address_size; /* the source; the destination follows it */
    uint8_t protocol;
    bool is_fragment; /* of an IPv4 packet */
};

/* Returns 0, or -EBADMSG if there is not even an Ethernet header. */
int wire_frame_parse(struct wire_frame *frame, const uint8_t *bytes, size_t size);

/* The version of RoCE that a frame carries, or 0. */
unsigned wire_frame_roce_version(const struct wire_frame *frame, const uint8_t *bytes);

/* The path on which a RoCE frame arrived. `port` and `gid_index` are the caller's to set. */
struct wire_path wire_frame_path(const struct wire_frame *frame, const uint8_t *bytes);

/* Reads a RoCE frame's packet. Returns 0, -EILSEQ for a wrong ICRC, or -EBADMSG. */
int wire_frame_decode(const struct wire_frame *frame, const uint8_t *bytes,
                      struct wire_packet *packet);

/* Fills in the ICRC of a RoCE frame. Returns 0, or -EBADMSG if it has no room for BTH and ICRC. */
int wire_frame_seal(const struct wire_frame *frame, uint8_t *bytes);

/*
 * Builds the frame that takes a packet from `path->local` to `path->remote`, and returns its size.
 * The pieces hold the payload, at most WIRE_MAX_MTU bytes. RoCE v1 ignores `source_port`.
 */
size_t wire_frame_encode(const struct wire_path *path, uint16_t source_port,
                         const struct wire_packet *packet, const struct iovec *pieces,
                         unsigned piece_count, uint8_t bytes[WIRE_MAX_ROCE_FRAME_SIZE]);

static inline bool wire_mac_is_multicast(const uint8_t mac[WIRE_MAC_SIZE])
{
    return mac[0] & 1;
}

static inline uint16_t wire_vlan_tag(const struct wire_path *path)
{
    return path->service_level << WIRE_VLAN_PRIORITY_SHIFT | path->vlan;
}
