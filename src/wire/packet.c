#include "wire/packet.h"

#include "base/bytes.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

enum {
    DETH_SIZE = 8,
    XRCETH_SIZE = 4,
    RETH_SIZE = 16,
    ATOMIC_ETH_SIZE = 28,
    AETH_SIZE = 4,
    ATOMIC_ACK_ETH_SIZE = 8,
    IMMEDIATE_SIZE = 4,
};

/* Bits of the BTH's first and third words. */
#define BTH_SOLICITED   (1U << 23)
#define BTH_MIGRATED    (1U << 22)
#define BTH_PAD_SHIFT   20
#define BTH_VERSION     (0xfU << 16)
#define BTH_ACK_REQUEST (1U << 31)

enum {
    EXTENDED_HEADERS = WIRE_HAS_PAYLOAD - 1,
    FIRST = WIRE_IS_FIRST,
    LAST = WIRE_IS_LAST,
    ONLY = FIRST | LAST,
    SEND = WIRE_IS_SEND | WIRE_HAS_PAYLOAD,
    WRITE = WIRE_IS_WRITE | WIRE_HAS_PAYLOAD,
    READ_RESPONSE = WIRE_IS_RESPONSE | WIRE_HAS_PAYLOAD,
    ACK = WIRE_IS_RESPONSE | WIRE_HAS_AETH | ONLY,
};

/* clang-format off */
#define SENDS_AND_WRITES(transport, more) \
    [(transport) | WIRE_SEND_FIRST]           = (more) | SEND | FIRST, \
    [(transport) | WIRE_SEND_MIDDLE]          = (more) | SEND, \
    [(transport) | WIRE_SEND_LAST]            = (more) | SEND | LAST, \
    [(transport) | WIRE_SEND_LAST_IMMEDIATE]  = (more) | SEND | LAST | WIRE_HAS_IMMEDIATE, \
    [(transport) | WIRE_SEND_ONLY]            = (more) | SEND | ONLY, \
    [(transport) | WIRE_SEND_ONLY_IMMEDIATE]  = (more) | SEND | ONLY | WIRE_HAS_IMMEDIATE, \
    [(transport) | WIRE_WRITE_FIRST]          = (more) | WRITE | FIRST | WIRE_HAS_RETH, \
    [(transport) | WIRE_WRITE_MIDDLE]         = (more) | WRITE, \
    [(transport) | WIRE_WRITE_LAST]           = (more) | WRITE | LAST, \
    [(transport) | WIRE_WRITE_LAST_IMMEDIATE] = (more) | WRITE | LAST | WIRE_HAS_IMMEDIATE, \
    [(transport) | WIRE_WRITE_ONLY]           = (more) | WRITE | ONLY | WIRE_HAS_RETH, \
    [(transport) | WIRE_WRITE_ONLY_IMMEDIATE] = (more) | WRITE | ONLY | WIRE_HAS_RETH | \
                                                WIRE_HAS_IMMEDIATE

#define RELIABLE_ONLY(transport, more) \
    [(transport) | WIRE_SEND_LAST_INVALIDATE] = (more) | SEND | LAST | WIRE_HAS_INVALIDATE, \
    [(transport) | WIRE_SEND_ONLY_INVALIDATE] = (more) | SEND | ONLY | WIRE_HAS_INVALIDATE, \
    [(transport) | WIRE_READ_REQUEST]         = (more) | ONLY | WIRE_HAS_RETH, \
    [(transport) | WIRE_COMPARE_SWAP]         = (more) | ONLY | WIRE_HAS_ATOMIC_ETH, \
    [(transport) | WIRE_FETCH_ADD]            = (more) | ONLY | WIRE_HAS_ATOMIC_ETH, \
    [(transport) | WIRE_ATOMIC_WRITE]         = (more) | ONLY | WIRE_HAS_RETH | WIRE_HAS_PAYLOAD, \
    [(transport) | WIRE_READ_RESPONSE_FIRST]  = READ_RESPONSE | FIRST | WIRE_HAS_AETH, \
    [(transport) | WIRE_READ_RESPONSE_MIDDLE] = READ_RESPONSE, \
    [(transport) | WIRE_READ_RESPONSE_LAST]   = READ_RESPONSE | LAST | WIRE_HAS_AETH, \
    [(transport) | WIRE_READ_RESPONSE_ONLY]   = READ_RESPONSE | ONLY | WIRE_HAS_AETH, \
    [(transport) | WIRE_ACK]                  = ACK, \
    [(transport) | WIRE_ATOMIC_ACK]           = ACK | WIRE_HAS_ATOMIC_ACK_ETH

const uint16_t wire_traits[256] = {
    SENDS_AND_WRITES(WIRE_RC, 0),
    RELIABLE_ONLY(WIRE_RC, 0),
    SENDS_AND_WRITES(WIRE_UC, 0),
    SENDS_AND_WRITES(WIRE_XRC, WIRE_HAS_XRCETH),
    RELIABLE_ONLY(WIRE_XRC, WIRE_HAS_XRCETH),
    [WIRE_UD | WIRE_SEND_ONLY]           = WIRE_HAS_DETH | SEND | ONLY,
    [WIRE_UD | WIRE_SEND_ONLY_IMMEDIATE] = WIRE_HAS_DETH | SEND | ONLY | WIRE_HAS_IMMEDIATE,
};
/* clang-format on */

size_t wire_headers_size(uint8_t opcode)
{
    /* For each combination of the four low, and of the four high, header traits. */
#define SUMS(a, b, c, d)                                                                           \
    {                                                                                              \
        0, a, b, (a) + (b), c, (a) + (c), (b) + (c), (a) + (b) + (c), d, (a) + (d), (b) + (d),     \
            (a) + (b) + (d), (c) + (d), (a) + (c) + (d), (b) + (c) + (d), (a) + (b) + (c) + (d)    \
    }
    static const uint8_t low[] = SUMS(DETH_SIZE, XRCETH_SIZE, RETH_SIZE, ATOMIC_ETH_SIZE);
    static const uint8_t high[] =
        SUMS(AETH_SIZE, ATOMIC_ACK_ETH_SIZE, IMMEDIATE_SIZE, IMMEDIATE_SIZE);
#undef SUMS
    unsigned traits = wire_traits[opcode];

    return WIRE_BTH_SIZE + low[traits & 0xf] + high[traits >> 4 & 0xf];
}

size_t wire_encode(const struct wire_packet *packet, uint8_t *headers)
{
    unsigned traits = wire_traits[packet->opcode];
    uint8_t *at = headers + WIRE_BTH_SIZE;

    store_be32(headers, (uint32_t)packet->opcode << 24 | (packet->solicited ? BTH_SOLICITED : 0) |
                            BTH_MIGRATED | wire_padding(packet->length) << BTH_PAD_SHIFT |
                            packet->pkey);
    store_be32(headers + 4, packet->dest_qpn & WIRE_24_BITS);
    store_be32(headers + 8, (packet->ack_request ? BTH_ACK_REQUEST : 0) | packet->psn);
    if (likely(!(traits & EXTENDED_HEADERS)))
        return WIRE_BTH_SIZE;

    if (traits & WIRE_HAS_DETH) {
        store_be32(at, packet->qkey);
        store_be32(at + 4, packet->source_qpn);
        at += DETH_SIZE;
    }
    if (traits & WIRE_HAS_XRCETH) {
        store_be32(at, packet->srq_number & WIRE_24_BITS);
        at += XRCETH_SIZE;
    }
    if (traits & WIRE_HAS_RETH) {
        store_be64(at, packet->address);
        store_be32(at + 8, packet->rkey);
        store_be32(at + 12, packet->dma_length);
        at += RETH_SIZE;
    }
    if (traits & WIRE_HAS_ATOMIC_ETH) {
        store_be64(at, packet->address);
        store_be32(at + 8, packet->rkey);
        store_be64(at + 12, packet->swap_add);
        store_be64(at + 20, packet->compare);
        at += ATOMIC_ETH_SIZE;
    }
    if (traits & WIRE_HAS_AETH) {
        store_be32(at, (uint32_t)packet->syndrome << 24 | packet->msn);
        at += AETH_SIZE;
    }
    if (traits & WIRE_HAS_ATOMIC_ACK_ETH) {
        store_be64(at, packet->original);
        at += ATOMIC_ACK_ETH_SIZE;
    }
    if (traits & (WIRE_HAS_IMMEDIATE | WIRE_HAS_INVALIDATE)) {
        store_be32(at, packet->immediate);
        at += IMMEDIATE_SIZE;
    }
    return at - headers;
}

int wire_decode_headers(struct wire_packet *packet, const uint8_t *bytes, size_t size)
{
    if (size < WIRE_BTH_SIZE)
        return -EBADMSG;

    uint32_t first_word = load_be32(bytes), third_word = load_be32(bytes + 8);
    uint8_t opcode = first_word >> 24;
    unsigned traits = wire_traits[opcode];
    const uint8_t *at = bytes + WIRE_BTH_SIZE;

    if (!traits || (first_word & BTH_VERSION) || size < wire_headers_size(opcode))
        return -EBADMSG;

    packet->opcode = opcode;
    packet->solicited = first_word & BTH_SOLICITED;
    packet->pkey = first_word;
    packet->dest_qpn = load_be32(bytes + 4) & WIRE_24_BITS;
    packet->ack_request = third_word & BTH_ACK_REQUEST;
    packet->psn = third_word & WIRE_24_BITS;
    packet->srq_number = 0;
    packet->payload = NULL;
    packet->length = 0;
    packet->run_mtu = 0;
    packet->loan = NULL;
    if (likely(!(traits & EXTENDED_HEADERS)))
        return WIRE_BTH_SIZE;

    if (traits & WIRE_HAS_DETH) {
        packet->qkey = load_be32(at);
        packet->source_qpn = load_be32(at + 4) & WIRE_24_BITS;
        at += DETH_SIZE;
    }
    if (traits & WIRE_HAS_XRCETH) {
        packet->srq_number = load_be32(at) & WIRE_24_BITS;
        at += XRCETH_SIZE;
    }
    if (traits & WIRE_HAS_RETH) {
        packet->address = load_be64(at);
        packet->rkey = load_be32(at + 8);
        packet->dma_length = load_be32(at + 12);
        at += RETH_SIZE;
    }
    if (traits & WIRE_HAS_ATOMIC_ETH) {
        packet->address = load_be64(at);
        packet->rkey = load_be32(at + 8);
        packet->swap_add = load_be64(at + 12);
        packet->compare = load_be64(at + 20);
        at += ATOMIC_ETH_SIZE;
    }
    if (traits & WIRE_HAS_AETH) {
        uint32_t word = load_be32(at);

        packet->syndrome = word >> 24;
        packet->msn = word & WIRE_24_BITS;
        at += AETH_SIZE;
    }
    if (traits & WIRE_HAS_ATOMIC_ACK_ETH) {
        packet->original = load_be64(at);
        at += ATOMIC_ACK_ETH_SIZE;
    }
    if (traits & (WIRE_HAS_IMMEDIATE | WIRE_HAS_INVALIDATE)) {
        packet->immediate = load_be32(at);
        at += IMMEDIATE_SIZE;
    }
    return at - bytes;
}

int wire_decode(struct wire_packet *packet, const uint8_t *bytes, size_t size)
{
    int headers_size = wire_decode_headers(packet, bytes, size);

    if (headers_size < 0)
        return headers_size;

    size_t padded = size - headers_size;
    size_t padding = load_be32(bytes) >> BTH_PAD_SHIFT & 3;
    size_t limit = wire_traits[packet->opcode] & WIRE_HAS_PAYLOAD ? WIRE_MAX_MTU : 0;

    if (padded % 4 || padded < padding || padded > limit)
        return -EBADMSG;
    packet->payload = bytes + headers_size;
    packet->length = padded - padding;
    return 0;
}

uint64_t wire_rnr_delay(uint8_t code)
{
    /* 0.01 ms, then 0.02, 0.03, 0.04, 0.06, 0.08, 0.12 and so on. Code 0 is the longest. */
    unsigned step = code ? code : 32;
    uint64_t units = step == 1 ? 1 : (2ULL + step % 2) << (step / 2 - 1);

    return units * 10 * MICROSECOND;
}

static const char *transport_name(uint8_t opcode)
{
    switch (opcode & WIRE_TRANSPORT_MASK) {
    case WIRE_RC:
        return "RC";
    case WIRE_UC:
        return "UC";
    case WIRE_UD:
        return "UD";
    default:
        return "XRC";
    }
}

static const char *operation_name(const struct wire_packet *packet)
{
    unsigned traits = wire_traits[packet->opcode];

    switch (packet->opcode & WIRE_OPERATION_MASK) {
    case WIRE_READ_REQUEST:
        return "READ";
    case WIRE_COMPARE_SWAP:
        return "compare-and-swap";
    case WIRE_FETCH_ADD:
        return "fetch-and-add";
    case WIRE_ATOMIC_WRITE:
        return "atomic write";
    case WIRE_ATOMIC_ACK:
        return "atomic ACK";
    case WIRE_ACK:
        if ((packet->syndrome & WIRE_SYNDROME_KIND) == WIRE_SYNDROME_ACK)
            return "ACK";
        return (packet->syndrome & WIRE_SYNDROME_KIND) == WIRE_SYNDROME_RNR ? "RNR NAK" : "NAK";
    default:
        return traits & WIRE_IS_SEND ? "SEND" : traits & WIRE_IS_WRITE ? "WRITE" : "READ response";
    }
}

const char *wire_describe(const struct wire_packet *packet, char *text, size_t size)
{
    unsigned traits = wire_traits[packet->opcode], place = traits & ONLY;
    char target[80] = "", extra[32] = "";

    if (traits & WIRE_HAS_DETH)
        snprintf(target, sizeof(target), ", from QP %#x, Q_Key %#x", packet->source_qpn,
                 packet->qkey);
    else if (traits & (WIRE_HAS_RETH | WIRE_HAS_ATOMIC_ETH))
        snprintf(target, sizeof(target), ", %u bytes at %#" PRIx64 ", rkey %#x",
                 traits & WIRE_HAS_RETH ? packet->dma_length : 8, packet->address, packet->rkey);
    else if (traits & WIRE_HAS_AETH)
        snprintf(target, sizeof(target), ", syndrome %#x", packet->syndrome);

    if (traits & (WIRE_HAS_IMMEDIATE | WIRE_HAS_INVALIDATE))
        snprintf(extra, sizeof(extra), ", %s %#x",
                 traits & WIRE_HAS_IMMEDIATE ? "immediate" : "invalidate", packet->immediate);

    snprintf(text, size, "%s %s%s to QP %#x, PSN %#x%s%s, payload %u",
             transport_name(packet->opcode), operation_name(packet),
             place == ONLY    ? ""
             : place == FIRST ? " first"
             : place == LAST  ? " last"
                              : " middle",
             packet->dest_qpn, packet->psn, target, extra, packet->length);
    return text;
}
