#include "wire/packet.h"

#include "base/bytes.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

enum {
    DETH_SIZE = 8,
    XRCETH_SIZE = 4,
    FETH_SIZE = 4,
    RETH_SIZE = 16,
    ATOMIC_ETH_SIZE = 28,
    AETH_SIZE = 4,
    ATOMIC_ACK_ETH_SIZE = 8,
    IMMEDIATE_SIZE = 4,
    INVALIDATE_SIZE = 4,
};

/* Bits of the BTH's first and third words. The headers are laid out as in Linux's rxe_hdr.h. */
#define BTH_SOLICITED   (1U << 23)
#define BTH_MIGRATED    (1U << 22)
#define BTH_PAD_SHIFT   20
#define BTH_VERSION     (0xfU << 16)
#define BTH_ACK_REQUEST (1U << 31)

enum {
    EXTENDED_HEADERS = (WIRE_HAS_PAYLOAD - 1) | WIRE_HAS_FETH,
    FIRST = WIRE_IS_FIRST,
    LAST = WIRE_IS_LAST,
    ONLY = FIRST | LAST,
    SEND = WIRE_IS_SEND | WIRE_HAS_PAYLOAD,
    WRITE = WIRE_IS_WRITE | WIRE_HAS_PAYLOAD,
    READ_RESPONSE = WIRE_IS_RESPONSE | WIRE_HAS_PAYLOAD,
    ACK = WIRE_IS_RESPONSE | WIRE_HAS_AETH | ONLY,
};

/* clang-format off */
#define SENDS_AND_WRITES(X, transport, more) \
    X(transport, SEND_FIRST,           (more) | SEND | FIRST) \
    X(transport, SEND_MIDDLE,          (more) | SEND) \
    X(transport, SEND_LAST,            (more) | SEND | LAST) \
    X(transport, SEND_LAST_IMMEDIATE,  (more) | SEND | LAST | WIRE_HAS_IMMEDIATE) \
    X(transport, SEND_ONLY,            (more) | SEND | ONLY) \
    X(transport, SEND_ONLY_IMMEDIATE,  (more) | SEND | ONLY | WIRE_HAS_IMMEDIATE) \
    X(transport, WRITE_FIRST,          (more) | WRITE | FIRST | WIRE_HAS_RETH) \
    X(transport, WRITE_MIDDLE,         (more) | WRITE) \
    X(transport, WRITE_LAST,           (more) | WRITE | LAST) \
    X(transport, WRITE_LAST_IMMEDIATE, (more) | WRITE | LAST | WIRE_HAS_IMMEDIATE) \
    X(transport, WRITE_ONLY,           (more) | WRITE | ONLY | WIRE_HAS_RETH) \
    X(transport, WRITE_ONLY_IMMEDIATE, (more) | WRITE | ONLY | WIRE_HAS_RETH | WIRE_HAS_IMMEDIATE)

#define RELIABLE_ONLY(X, transport, more) \
    X(transport, SEND_LAST_INVALIDATE, (more) | SEND | LAST | WIRE_HAS_INVALIDATE) \
    X(transport, SEND_ONLY_INVALIDATE, (more) | SEND | ONLY | WIRE_HAS_INVALIDATE) \
    X(transport, READ_REQUEST,         (more) | ONLY | WIRE_HAS_RETH) \
    X(transport, COMPARE_SWAP,         (more) | ONLY | WIRE_HAS_ATOMIC_ETH) \
    X(transport, FETCH_ADD,            (more) | ONLY | WIRE_HAS_ATOMIC_ETH) \
    X(transport, FLUSH,                (more) | ONLY | WIRE_HAS_FETH | WIRE_HAS_RETH) \
    X(transport, ATOMIC_WRITE,         (more) | ONLY | WIRE_HAS_RETH | WIRE_HAS_PAYLOAD) \
    X(transport, READ_RESPONSE_FIRST,  READ_RESPONSE | FIRST | WIRE_HAS_AETH) \
    X(transport, READ_RESPONSE_MIDDLE, READ_RESPONSE) \
    X(transport, READ_RESPONSE_LAST,   READ_RESPONSE | LAST | WIRE_HAS_AETH) \
    X(transport, READ_RESPONSE_ONLY,   READ_RESPONSE | ONLY | WIRE_HAS_AETH) \
    X(transport, ACK,                  ACK) \
    X(transport, ATOMIC_ACK,           ACK | WIRE_HAS_ATOMIC_ACK_ETH)

#define OPCODES(X) \
    SENDS_AND_WRITES(X, WIRE_RC, 0) \
    RELIABLE_ONLY(X, WIRE_RC, 0) \
    SENDS_AND_WRITES(X, WIRE_UC, 0) \
    SENDS_AND_WRITES(X, WIRE_XRC, WIRE_HAS_XRCETH) \
    RELIABLE_ONLY(X, WIRE_XRC, WIRE_HAS_XRCETH) \
    X(WIRE_UD, SEND_ONLY,           WIRE_HAS_DETH | SEND | ONLY) \
    X(WIRE_UD, SEND_ONLY_IMMEDIATE, WIRE_HAS_DETH | SEND | ONLY | WIRE_HAS_IMMEDIATE)

#define SIZE_IF(traits, header) ((traits) & WIRE_HAS_##header ? header##_SIZE : 0)
#define TRAITS(transport, operation, traits) [(transport) | WIRE_##operation] = (traits),
#define SIZE(transport, operation, traits) [(transport) | WIRE_##operation] = WIRE_BTH_SIZE + \
    SIZE_IF(traits, DETH) + SIZE_IF(traits, XRCETH) + SIZE_IF(traits, FETH) + SIZE_IF(traits, RETH) + \
    SIZE_IF(traits, ATOMIC_ETH) + SIZE_IF(traits, AETH) + SIZE_IF(traits, ATOMIC_ACK_ETH) + \
    SIZE_IF(traits, IMMEDIATE) + SIZE_IF(traits, INVALIDATE),
/* clang-format on */

const uint16_t wire_traits[256] = {OPCODES(TRAITS)};
static const uint8_t headers_sizes[256] = {OPCODES(SIZE)};

ALWAYS_INLINE size_t wire_headers_size(uint8_t opcode)
{
    return headers_sizes[opcode];
}

static void encode_aeth(const struct wire_packet *packet, uint8_t *at)
{
    store_be32(at, (uint32_t)packet->syndrome << 24 | packet->msn);
}

static ALWAYS_INLINE void encode_extended(const struct wire_packet *packet, unsigned traits,
                                          uint8_t *at)
{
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
        if (unlikely(traits & WIRE_HAS_FETH)) {
            store_be32(at, (packet->selectivity & 3) << 4 | (packet->placement & 0xf));
            at += FETH_SIZE;
        }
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
        encode_aeth(packet, at);
        at += AETH_SIZE;
    }
    if (traits & WIRE_HAS_ATOMIC_ACK_ETH) {
        store_be64(at, packet->original);
        at += ATOMIC_ACK_ETH_SIZE;
    }
    if (traits & (WIRE_HAS_IMMEDIATE | WIRE_HAS_INVALIDATE))
        store_be32(at, packet->immediate);
}

ALWAYS_INLINE size_t wire_encode_inline(const struct wire_packet *packet, uint8_t *headers)
{
    unsigned traits = wire_traits[packet->opcode] & EXTENDED_HEADERS;
    size_t size = wire_headers_size(packet->opcode);

    store_be32(headers, (uint32_t)packet->opcode << 24 | (packet->solicited ? BTH_SOLICITED : 0) |
                            BTH_MIGRATED | wire_padding(packet->length) << BTH_PAD_SHIFT |
                            packet->pkey);
    store_be32(headers + 4, packet->dest_qpn & WIRE_24_BITS);
    store_be32(headers + 8, (packet->ack_request ? BTH_ACK_REQUEST : 0) | packet->psn);
    if (traits)
        encode_extended(packet, traits, headers + WIRE_BTH_SIZE);
    return size;
}

OUT_OF_LINE size_t wire_encode(const struct wire_packet *packet, uint8_t *headers)
{
    return wire_encode_inline(packet, headers);
}

size_t wire_encode_whole(const struct wire_packet *packet, const struct iovec *pieces,
                         unsigned piece_count, uint8_t *bytes)
{
    unsigned padding = wire_padding(packet->length);
    uint8_t *end = bytes + wire_encode(packet, bytes);

    for (unsigned i = 0; i < piece_count; i++)
        end = mempcpy(end, pieces[i].iov_base, pieces[i].iov_len);
    memset(end, 0, padding);
    return end + padding - bytes;
}

static void decode_aeth(struct wire_packet *packet, const uint8_t *at)
{
    uint32_t word = load_be32(at);

    packet->syndrome = word >> 24;
    packet->msn = word & WIRE_24_BITS;
}

static ALWAYS_INLINE void decode_extended(struct wire_packet *packet, unsigned traits,
                                          const uint8_t *at)
{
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
        if (unlikely(traits & WIRE_HAS_FETH)) {
            uint32_t word = load_be32(at);

            packet->selectivity = word >> 4 & 3;
            packet->placement = word & 0xf;
            at += FETH_SIZE;
        }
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
        decode_aeth(packet, at);
        at += AETH_SIZE;
    }
    if (traits & WIRE_HAS_ATOMIC_ACK_ETH) {
        packet->original = load_be64(at);
        at += ATOMIC_ACK_ETH_SIZE;
    }
    if (traits & (WIRE_HAS_IMMEDIATE | WIRE_HAS_INVALIDATE))
        packet->immediate = load_be32(at);
}

ALWAYS_INLINE int wire_decode_as(struct wire_packet *packet, uint8_t opcode, const uint8_t *bytes,
                                 size_t size)
{
    unsigned traits = wire_traits[opcode];

    if (!traits || size < wire_headers_size(opcode))
        return -EBADMSG;

    uint32_t first_word = load_be32(bytes), third_word = load_be32(bytes + 8);

    if (first_word & BTH_VERSION)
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
    packet->burst_mtu = 0;
    packet->reference = NULL;
    if (traits & EXTENDED_HEADERS)
        decode_extended(packet, traits, bytes + WIRE_BTH_SIZE);
    return (int)wire_headers_size(opcode);
}

OUT_OF_LINE int wire_decode_headers(struct wire_packet *packet, const uint8_t *bytes, size_t size)
{
    return size ? wire_decode_as(packet, *(const volatile uint8_t *)bytes, bytes, size) : -EBADMSG;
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
    case WIRE_FLUSH:
        return "FLUSH";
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
