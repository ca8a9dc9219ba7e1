#include "wire/icrc.h"

#include "base/bytes.h"
#include "wire/crc.h"
#include "wire/packet.h"

#include <netinet/in.h>

enum {
    LRH_SIZE = 8, /* RoCE has no local route header; the ICRC covers ones in its place */
    MAX_PREFIX_SIZE = LRH_SIZE + WIRE_GRH_SIZE + WIRE_UDP_SIZE + WIRE_BTH_SIZE,
    IPV4_VERSION_AND_SIZE = 0x45,
    IPV4_ID_OFFSET = 4,
    IPV4_DONT_FRAGMENT = 0x4000,
};

/* CRC-32 works on polynomials with their bits reflected: the top bit is the constant term. */
#define POLYNOMIAL 0xedb88320U

/*
 * `prefix` holds room for the LRH, and then the headers through the BTH. Sets the fields that may
 * change in transit to ones, as rxe_icrc_hdr() does. Returns the CRC of the prefix and of the
 * `extra` bytes that follow it.
 */
static uint32_t mask_and_sum(uint8_t *prefix, bool is_ipv4, bool over_udp, size_t extra)
{
    uint8_t *at = prefix + LRH_SIZE;

    memset(prefix, 0xff, LRH_SIZE);
    if (is_ipv4) {
        at[1] = 0xff;                /* type of service */
        at[8] = 0xff;                /* time to live */
        store_be16(at + 10, 0xffff); /* checksum */
        at += WIRE_IPV4_SIZE;
    } else {
        store_be32(at, load_be32(at) | 0x0fffffff); /* traffic class and flow label */
        at[7] = 0xff;                               /* hop limit */
        at += WIRE_GRH_SIZE;
    }
    if (over_udp) {
        store_be16(at + 6, 0xffff); /* checksum */
        at += WIRE_UDP_SIZE;
    }
    at[4] = 0xff; /* congestion bits */
    at += WIRE_BTH_SIZE;
    return wire_icrc_add(0, prefix, at - prefix + extra, NULL);
}

uint32_t wire_icrc_add(uint32_t icrc, const uint8_t *bytes, size_t size, uint8_t *copy)
{
    return wire_crc(wire_crc_best_width(), icrc, bytes, size, copy);
}

uint32_t wire_icrc(enum wire_protocol version, const uint8_t *network, size_t size)
{
    bool over_udp = version == WIRE_ROCE_V2, is_ipv4 = over_udp && network[0] >> 4 == 4;
    size_t headers_size =
        (is_ipv4 ? WIRE_IPV4_SIZE : WIRE_GRH_SIZE) + (over_udp ? WIRE_UDP_SIZE : 0) + WIRE_BTH_SIZE;
    uint8_t prefix[MAX_PREFIX_SIZE];

    memcpy(prefix + LRH_SIZE, network, headers_size);
    return wire_icrc_add(mask_and_sum(prefix, is_ipv4, over_udp, 0), network + headers_size,
                         size - headers_size, NULL);
}

static uint32_t sum_prefix(const struct wire_envelope *envelope, const uint8_t *transport,
                           size_t size, size_t extra)
{
    bool is_ipv4 = wire_gid_is_ipv4(&envelope->source);
    size_t udp_size = WIRE_UDP_SIZE + size + WIRE_ICRC_SIZE;
    uint8_t prefix[MAX_PREFIX_SIZE + WIRE_ICRC_SHORT_PACKET], *ip = prefix + LRH_SIZE, *udp;

    if (is_ipv4) {
        ip[0] = IPV4_VERSION_AND_SIZE;
        store_be16(ip + 2, WIRE_IPV4_SIZE + udp_size);
        store_be16(ip + IPV4_ID_OFFSET, envelope->ipv4_id);
        store_be16(ip + 6, IPV4_DONT_FRAGMENT);
        ip[9] = IPPROTO_UDP;
        memcpy(ip + 12, envelope->source.bytes + 12, 4);
        memcpy(ip + 16, envelope->destination.bytes + 12, 4);
        udp = ip + WIRE_IPV4_SIZE;
    } else {
        store_be32(ip, 6U << 28);
        store_be16(ip + 4, udp_size);
        ip[6] = IPPROTO_UDP;
        memcpy(ip + 8, &envelope->source, sizeof(envelope->source));
        memcpy(ip + 24, &envelope->destination, sizeof(envelope->destination));
        udp = ip + WIRE_GRH_SIZE;
    }
    store_be16(udp, envelope->source_port);
    store_be16(udp + 2, WIRE_ROCE_UDP_PORT);
    store_be16(udp + 4, udp_size);
    memcpy(udp + WIRE_UDP_SIZE, transport, WIRE_BTH_SIZE + extra);
    return mask_and_sum(prefix, is_ipv4, true, extra);
}

uint32_t wire_icrc_begin(const struct wire_envelope *envelope, const uint8_t *transport,
                         size_t size)
{
    return sum_prefix(envelope, transport, size, 0);
}

uint32_t wire_icrc_in_envelope(const struct wire_envelope *envelope, const uint8_t *transport,
                               size_t size)
{
    if (size <= WIRE_ICRC_SHORT_PACKET)
        return sum_prefix(envelope, transport, size, size - WIRE_BTH_SIZE);
    return wire_icrc_add(wire_icrc_begin(envelope, transport, size), transport + WIRE_BTH_SIZE,
                         size - WIRE_BTH_SIZE, NULL);
}

static uint32_t multiply(uint32_t a, uint32_t b)
{
    uint32_t product = 0;

    for (int bit = 31; bit >= 0; bit--) {
        product ^= b & -(a >> bit & 1);
        b = b >> 1 ^ (POLYNOMIAL & -(b & 1));
    }
    return product;
}

/*
 * CRC is linear: changing one 32-bit word changes the sum by that change times x^32 for each word
 * from there to the end. This divides that factor out again.
 */
static uint32_t trace_back(uint32_t difference, size_t words)
{
    /* Entry k is the inverse of x^(32 * 2^k). */
    static const uint32_t inverses[] = {
        0x5b358fd3, 0x2e9bb40b, 0x12a59a49, 0x8df9403d, 0x5139de12, 0xba340226, 0x29c45641,
        0x12fbc105, 0xecd30c55, 0x3755ebd8, 0x24ee460c, 0x23783fcf, 0x479933fc, 0xa39442a5,
    };

    for (size_t k = 0; k < ARRAY_SIZE(inverses); k++)
        if (words >> k & 1)
            difference = multiply(difference, inverses[k]);
    return difference;
}

bool wire_icrc_check(struct wire_envelope *envelope, const uint8_t *transport, size_t size)
{
    uint32_t difference =
        wire_icrc_in_envelope(envelope, transport, size) ^ load_le32(transport + size);

    if (!difference)
        return true;
    if (!wire_gid_is_ipv4(&envelope->source))
        return false;

    /* The word that holds the id, and then the flags and fragment offset. */
    uint8_t change[4];

    store_le32(change, trace_back(difference,
                                  (WIRE_IPV4_SIZE - IPV4_ID_OFFSET + WIRE_UDP_SIZE + size) / 4));
    if (load_be16(change + 2))
        return false;
    envelope->ipv4_id ^= load_be16(change);
    return true;
}
