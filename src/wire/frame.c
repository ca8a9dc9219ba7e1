#include "wire/frame.h"

#include "base/bytes.h"
#include "wire/icrc.h"

#include <errno.h>
#include <netinet/in.h>

enum { ETHERTYPE_AT = 2 * WIRE_MAC_SIZE, IPV4_FRAGMENT_BITS = 0x3fff, NEXT_HEADER_BTH = 0x1b };

static void parse_ipv4(struct wire_frame *frame, const uint8_t *ip, size_t size)
{
    if (size < WIRE_IPV4_SIZE || ip[0] >> 4 != 4)
        return;

    size_t header_size = (ip[0] & 0xf) * 4, total_size = load_be16(ip + 2);

    if (header_size < WIRE_IPV4_SIZE || total_size < header_size || total_size > size)
        return;
    frame->payload = frame->network + header_size;
    frame->payload_size = total_size - header_size;
    frame->addresses = frame->network + 12;
    frame->address_size = 4;
    frame->protocol = ip[9];
    frame->is_fragment = load_be16(ip + 6) & IPV4_FRAGMENT_BITS;
}

/* A GRH has the form of an IPv6 header. */
static void parse_ipv6(struct wire_frame *frame, const uint8_t *ip, size_t size)
{
    if (size < WIRE_GRH_SIZE || ip[0] >> 4 != 6 || load_be16(ip + 4) > size - WIRE_GRH_SIZE)
        return;
    frame->payload = frame->network + WIRE_GRH_SIZE;
    frame->payload_size = load_be16(ip + 4);
    frame->addresses = frame->network + 8;
    frame->address_size = sizeof(struct wire_gid);
    frame->protocol = ip[6];
}

int wire_frame_parse(struct wire_frame *frame, const uint8_t *bytes, size_t size)
{
    if (size < WIRE_ETHERNET_SIZE)
        return -EBADMSG;
    *frame = (struct wire_frame){
        .ethertype = load_be16(bytes + ETHERTYPE_AT),
        .network = WIRE_ETHERNET_SIZE,
    };
    if (frame->ethertype == WIRE_ETHERTYPE_VLAN) {
        frame->network += WIRE_VLAN_SIZE;
        if (size < frame->network)
            return -EBADMSG;
        frame->has_vlan = true;
        frame->vlan_tag = load_be16(bytes + WIRE_ETHERNET_SIZE);
        frame->ethertype = load_be16(bytes + ETHERTYPE_AT + WIRE_VLAN_SIZE);
    }
    if (frame->ethertype == WIRE_ETHERTYPE_IPV4)
        parse_ipv4(frame, bytes + frame->network, size - frame->network);
    else if (frame->ethertype == WIRE_ETHERTYPE_IPV6 || frame->ethertype == WIRE_ETHERTYPE_ROCE)
        parse_ipv6(frame, bytes + frame->network, size - frame->network);
    return 0;
}

unsigned wire_frame_roce_version(const struct wire_frame *frame, const uint8_t *bytes)
{
    if (frame->ethertype == WIRE_ETHERTYPE_ROCE)
        return frame->protocol == NEXT_HEADER_BTH ? WIRE_ROCE_V1 : 0;

    bool has_options = frame->address_size == 4 && frame->payload > frame->network + WIRE_IPV4_SIZE;

    if (frame->protocol != IPPROTO_UDP || frame->is_fragment || has_options ||
        frame->payload_size < WIRE_UDP_SIZE)
        return 0;
    return load_be16(bytes + frame->payload + 2) == WIRE_ROCE_UDP_PORT ? WIRE_ROCE_V2 : 0;
}

struct wire_path wire_frame_path(const struct wire_frame *frame, const uint8_t *bytes)
{
    size_t header_size = frame->payload - frame->network;
    uint8_t grh[WIRE_GRH_SIZE] = {0};
    struct wire_path path;

    memcpy(grh + WIRE_GRH_SIZE - header_size, bytes + frame->network, header_size);
    wire_grh_decode(&path, grh);
    memcpy(path.local_mac, bytes, WIRE_MAC_SIZE);
    memcpy(path.remote_mac, bytes + WIRE_MAC_SIZE, WIRE_MAC_SIZE);
    path.has_vlan = frame->has_vlan;
    path.vlan = frame->vlan_tag & WIRE_VLAN_ID_MASK;
    path.service_level = frame->vlan_tag >> WIRE_VLAN_PRIORITY_SHIFT;
    return path;
}

/* Finds the offsets of a RoCE frame's BTH and ICRC, and what the ICRC should be. */
static bool locate_transport(const struct wire_frame *frame, const uint8_t *bytes, size_t *start,
                             size_t *end, uint32_t *icrc)
{
    unsigned version = wire_frame_roce_version(frame, bytes);
    size_t udp_size = version == WIRE_ROCE_V2 ? WIRE_UDP_SIZE : 0;

    if (!version || frame->payload_size < udp_size + WIRE_BTH_SIZE + WIRE_ICRC_SIZE)
        return false;
    *start = frame->payload + udp_size;
    *end = frame->payload + frame->payload_size - WIRE_ICRC_SIZE;
    *icrc = wire_icrc(version, bytes + frame->network, *end - frame->network);
    return true;
}

int wire_frame_decode(const struct wire_frame *frame, const uint8_t *bytes,
                      struct wire_packet *packet)
{
    size_t start, end;
    uint32_t icrc;

    if (!locate_transport(frame, bytes, &start, &end, &icrc))
        return -EBADMSG;
    if (icrc != load_le32(bytes + end))
        return -EILSEQ;
    return wire_decode(packet, bytes + start, end - start);
}

int wire_frame_seal(const struct wire_frame *frame, uint8_t *bytes)
{
    size_t start, end;
    uint32_t icrc;

    if (!locate_transport(frame, bytes, &start, &end, &icrc))
        return -EBADMSG;
    store_le32(bytes + end, icrc);
    return 0;
}

static uint8_t *encode_ethernet(const struct wire_path *path, uint8_t *bytes)
{
    uint16_t ethertype = path->protocol == WIRE_ROCE_V1 ? WIRE_ETHERTYPE_ROCE
                         : wire_path_is_ipv4(path)      ? WIRE_ETHERTYPE_IPV4
                                                        : WIRE_ETHERTYPE_IPV6;

    bytes = mempcpy(bytes, path->remote_mac, WIRE_MAC_SIZE);
    bytes = mempcpy(bytes, path->local_mac, WIRE_MAC_SIZE);
    if (path->has_vlan) {
        store_be16(bytes, WIRE_ETHERTYPE_VLAN);
        store_be16(bytes + 2, wire_vlan_tag(path));
        bytes += WIRE_VLAN_SIZE;
    }
    store_be16(bytes, ethertype);
    return bytes + sizeof(ethertype);
}

static uint8_t *encode_network(const struct wire_path *path, uint16_t source_port,
                               size_t transport_size, uint8_t *bytes)
{
    struct wire_path arriving = wire_path_reverse(path);
    size_t header_size = wire_path_is_ipv4(path) ? WIRE_IPV4_SIZE : WIRE_GRH_SIZE;
    uint8_t grh[WIRE_GRH_SIZE];

    wire_grh_encode(&arriving, transport_size, grh);
    bytes = mempcpy(bytes, grh + WIRE_GRH_SIZE - header_size, header_size);
    if (path->protocol == WIRE_ROCE_V1)
        return bytes;
    store_be16(bytes, source_port);
    store_be16(bytes + 2, WIRE_ROCE_UDP_PORT);
    store_be16(bytes + 4, WIRE_UDP_SIZE + transport_size);
    store_be16(bytes + 6, 0); /* no checksum, as in rxe: the ICRC covers the packet */
    return bytes + WIRE_UDP_SIZE;
}

size_t wire_frame_encode(const struct wire_path *path, uint16_t source_port,
                         const struct wire_packet *packet, const struct iovec *pieces,
                         unsigned piece_count, uint8_t bytes[WIRE_MAX_ROCE_FRAME_SIZE])
{
    size_t transport_size = wire_headers_size(packet->opcode) + packet->length +
                            wire_padding(packet->length) + WIRE_ICRC_SIZE;
    uint8_t *network = encode_ethernet(path, bytes);
    uint8_t *end = encode_network(path, source_port, transport_size, network);

    end += wire_encode_whole(packet, pieces, piece_count, end);
    store_le32(end, wire_icrc(path->protocol, network, end - network));
    return end + WIRE_ICRC_SIZE - bytes;
}
