#include "ethernet/offload.h"

#include "base/bytes.h"

#include <netinet/in.h>

enum { IPV4_CHECKSUM = 10, TCP_CHECKSUM = 16, UDP_CHECKSUM = 6, TCP_SIZE = 20, PORTS_SIZE = 4 };

static bool is_ip(const struct wire_frame *frame)
{
    return frame->payload && frame->ethertype != WIRE_ETHERTYPE_ROCE;
}

static bool is_ipv4(const struct wire_frame *frame)
{
    return frame->payload && frame->ethertype == WIRE_ETHERTYPE_IPV4;
}

unsigned offload_transport(const struct wire_frame *frame)
{
    if (!is_ip(frame) || frame->is_fragment)
        return 0;
    if ((frame->protocol == IPPROTO_TCP && frame->payload_size >= TCP_SIZE) ||
        (frame->protocol == IPPROTO_UDP && frame->payload_size >= WIRE_UDP_SIZE))
        return frame->protocol;
    return 0;
}

static uint16_t sum_of(const uint8_t *bytes, size_t size)
{
    return ~wire_ip_checksum(bytes, size);
}

void offload_fill_ip_checksum(const struct wire_frame *frame, uint8_t *bytes)
{
    uint8_t *ip = bytes + frame->network;

    if (is_ipv4(frame)) {
        store_be16(ip + IPV4_CHECKSUM, 0);
        store_be16(ip + IPV4_CHECKSUM, wire_ip_checksum(ip, frame->payload - frame->network));
    }
}

uint16_t offload_transport_sum(const struct wire_frame *frame, const uint8_t *bytes)
{
    const uint8_t *payload = bytes + frame->payload;
    size_t size = frame->payload_size;
    uint8_t parts[8];

    if (!offload_transport(frame))
        return 0;
    store_be16(parts, sum_of(bytes + frame->addresses, 2 * frame->address_size));
    store_be16(parts + 2, frame->protocol);
    store_be16(parts + 4, size);
    store_be16(parts + 6, sum_of(payload, size));
    return sum_of(parts, sizeof(parts));
}

bool offload_checksums_are_good(const struct wire_frame *frame, const uint8_t *bytes)
{
    if (!is_ipv4(frame) ||
        wire_ip_checksum(bytes + frame->network, frame->payload - frame->network))
        return false;
    if (offload_transport(frame) == IPPROTO_UDP &&
        !load_be16(bytes + frame->payload + UDP_CHECKSUM))
        return true;
    return offload_transport_sum(frame, bytes) == UINT16_MAX;
}

void offload_fill_transport_checksum(const struct wire_frame *frame, uint8_t *bytes)
{
    unsigned transport = offload_transport(frame);

    if (!transport)
        return;

    uint8_t *field =
        bytes + frame->payload + (transport == IPPROTO_TCP ? TCP_CHECKSUM : UDP_CHECKSUM);

    store_be16(field, 0);

    uint16_t checksum = ~offload_transport_sum(frame, bytes);

    /* In UDP, 0 means that there is no checksum. */
    store_be16(field, checksum || transport == IPPROTO_TCP ? checksum : UINT16_MAX);
}

bool offload_fit_headers(const struct tcp_segment *segment, uint8_t *bytes)
{
    enum {
        TCP_SEQUENCE = 4,
        TCP_FLAGS = 13,
        ONLY_LAST = 0x09 /* FIN, PSH */,
        ONLY_FIRST = 0x80 /* CWR */
    };
    size_t size = segment->header_size + segment->size;
    struct wire_frame frame;

    if (wire_frame_parse(&frame, bytes, size) < 0 ||
        frame.network + WIRE_IPV4_SIZE + TCP_SIZE > segment->header_size)
        return false;

    uint8_t *ip = bytes + frame.network;

    if (frame.ethertype == WIRE_ETHERTYPE_IPV4) {
        store_be16(ip + 2, size - frame.network);
        store_be16(ip + 4, load_be16(ip + 4) + segment->index);
    } else {
        store_be16(ip + 4, size - frame.network - WIRE_GRH_SIZE);
    }
    wire_frame_parse(&frame, bytes, size);
    if (offload_transport(&frame) != IPPROTO_TCP || frame.payload + TCP_SIZE > segment->header_size)
        return false;

    uint8_t *tcp = bytes + frame.payload;

    store_be32(tcp + TCP_SEQUENCE, load_be32(tcp + TCP_SEQUENCE) + segment->offset);
    tcp[TCP_FLAGS] &= ~((segment->is_last ? 0 : ONLY_LAST) | (segment->index ? ONLY_FIRST : 0));
    return true;
}

/* For each input bit that is set, XORs in the 32 bits of the key that start at the same bit. */
uint32_t rss_toeplitz(const uint8_t *key, const uint8_t *input, size_t size)
{
    uint32_t hash = 0;

    for (size_t i = 0; i < size; i++) {
        uint64_t window = (uint64_t)load_be32(key + i) << 8 | key[i + 4];

        for (unsigned bit = 0; bit < 8; bit++)
            hash ^= input[i] & 0x80 >> bit ? window >> (8 - bit) : 0;
    }
    return hash;
}

uint32_t rss_choose(const struct rss *rss, const struct wire_frame *frame, const uint8_t *bytes,
                    uint32_t *hash)
{
    unsigned transport = offload_transport(frame);
    unsigned by_addresses = is_ipv4(frame) ? HASH_IPV4 : is_ip(frame) ? HASH_IPV6 : 0;
    unsigned by_ports = transport == IPPROTO_TCP ? (is_ipv4(frame) ? HASH_TCP_IPV4 : HASH_TCP_IPV6)
                        : transport == IPPROTO_UDP
                            ? (is_ipv4(frame) ? HASH_UDP_IPV4 : HASH_UDP_IPV6)
                            : 0;
    uint8_t input[2 * sizeof(struct wire_gid) + PORTS_SIZE];
    size_t size = 2 * frame->address_size;
    uint32_t base = rss->base;

    *hash = 0;
    if (!(rss->kinds & (by_addresses | by_ports)))
        return rss->fallback;
    memcpy(input, bytes + frame->addresses, size);
    if (rss->kinds & by_ports) {
        memcpy(input + size, bytes + frame->payload, PORTS_SIZE);
        size += PORTS_SIZE;
        base = transport == IPPROTO_UDP ? rss->udp_base : base;
    }
    *hash = rss_toeplitz(rss->key, input, size);
    return base + *hash % rss->count;
}

size_t offload_copy_frame(uint8_t *copy, const uint8_t *bytes, size_t size, bool strips_vlan)
{
    enum { MACS_SIZE = 2 * WIRE_MAC_SIZE };
    size_t stripped = strips_vlan ? WIRE_VLAN_SIZE : 0;

    memcpy(copy, bytes, MACS_SIZE);
    memcpy(copy + MACS_SIZE, bytes + MACS_SIZE + stripped, size - stripped - MACS_SIZE);
    return size - stripped;
}
