#include "wire/lrh.h"

#include "base/bytes.h"
#include "wire/icrc.h"

enum {
    MANAGEMENT_LANE = 15,
    NEXT_IS_BTH = 2,
    NEXT_IS_GRH = 3,
    VCRC_POLYNOMIAL = 0xd008, /* x^16 + x^12 + x^3 + x + 1, with its bits reflected */
};

/* Only a capture needs it, so it goes a bit at a time. */
static uint16_t variant_crc(const uint8_t *bytes, size_t size)
{
    unsigned crc = 0xffff;

    while (size--) {
        crc ^= *bytes++;
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? VCRC_POLYNOMIAL : 0);
    }
    return ~crc;
}

/* With a GRH the ICRC is RoCE v1's. Without one it covers the LRH too, less its lane. */
static uint32_t invariant_crc(const uint8_t *bytes, size_t size, bool has_grh)
{
    uint8_t masked[WIRE_LRH_SIZE + WIRE_BTH_SIZE];

    if (has_grh)
        return wire_icrc(WIRE_ROCE_V1, bytes + WIRE_LRH_SIZE, size - WIRE_LRH_SIZE);
    memcpy(masked, bytes, sizeof(masked));
    masked[0] |= 0xf0;
    masked[WIRE_LRH_SIZE + 4] = 0xff; /* congestion bits */
    return wire_icrc_add(wire_icrc_add(0, masked, sizeof(masked), NULL), bytes + sizeof(masked),
                         size - sizeof(masked), NULL);
}

size_t wire_infiniband_encode(const struct wire_path *path, const struct wire_packet *packet,
                              const struct iovec *pieces, unsigned piece_count,
                              uint8_t bytes[WIRE_MAX_INFINIBAND_SIZE])
{
    struct wire_path arrival = wire_path_reverse(path);
    size_t size = WIRE_LRH_SIZE;

    if (path->has_grh) {
        wire_grh_encode(&arrival, wire_transport_size(packet), bytes + size);
        size += WIRE_GRH_SIZE;
    }
    size += wire_encode_whole(packet, pieces, piece_count, bytes + size);
    bytes[0] = packet->dest_qpn ? 0 : MANAGEMENT_LANE << 4;
    bytes[1] = path->service_level << 4 | (path->has_grh ? NEXT_IS_GRH : NEXT_IS_BTH);
    store_be16(bytes + 2, path->remote_lid);
    store_be16(bytes + 4, (size + WIRE_ICRC_SIZE) / 4);
    store_be16(bytes + 6, path->local_lid);
    store_le32(bytes + size, invariant_crc(bytes, size, path->has_grh));
    size += WIRE_ICRC_SIZE;
    store_le16(bytes + size, variant_crc(bytes, size));
    return size + WIRE_VCRC_SIZE;
}

int wire_infiniband_decode(const uint8_t *bytes, size_t size, struct wire_path *path,
                           struct wire_packet *packet)
{
    unsigned next = size < WIRE_LRH_SIZE ? 0 : bytes[1] & 3;
    size_t start = WIRE_LRH_SIZE + (next == NEXT_IS_GRH ? WIRE_GRH_SIZE : 0);
    const uint8_t *grh = bytes + WIRE_LRH_SIZE;

    if (next < NEXT_IS_BTH || size < start + WIRE_ICRC_SIZE ||
        (load_be16(bytes + 4) & 0x7ffU) * 4 != size)
        return -EBADMSG;
    *path = (struct wire_path){.protocol = WIRE_INFINIBAND, .service_level = bytes[1] >> 4};
    path->remote_lid = load_be16(bytes + 2);
    path->local_lid = load_be16(bytes + 6);
    path->has_grh = next == NEXT_IS_GRH;
    if (path->has_grh) {
        path->traffic_class = load_be32(grh) >> 20;
        path->flow_label = load_be32(grh) & 0xfffff;
        path->hop_limit = grh[7];
        memcpy(&path->local, grh + 8, sizeof(path->local));
        memcpy(&path->remote, grh + 24, sizeof(path->remote));
    }
    return wire_decode(packet, bytes + start, size - start - WIRE_ICRC_SIZE);
}
