/*
 * This folder turns bytes on the wire into structures, and back. This header has InfiniBand's
 * transport packets: the base header, the extended headers, and sequence numbers. The others have
 * addresses (address.h), Ethernet frames (frame.h), the invariant CRC (icrc.h), the connection
 * manager's messages (mad.h), and ARP and neighbour discovery (neighbour.h).
 *
 * Invariants:
 *   - Numbers in structures are in the CPU's byte order. Only this folder's encoders and decoders
 *     deal with the wire's.
 *   - A decoder trusts nothing in its input, and reads nothing beyond the size that it is given.
 *   - A decoder checks only the form. Whether a packet is acceptable is for the engine to say.
 *   - A decoded packet's payload points into the caller's buffer, and is good only as long as that.
 *
 * The folder keeps no state, allocates nothing and makes no system call, so it needs no lock.
 */
#pragma once

#include "base/util.h"

#include <sys/uio.h>

#define WIRE_BTH_SIZE         12
#define WIRE_MAX_HEADERS_SIZE 44 /* BTH, XRCETH and AtomicETH */
#define WIRE_MAX_MTU          4096
#define WIRE_ICRC_SIZE        4
#define WIRE_24_BITS          0xffffffU
#define WIRE_GSI_QPN          1
#define WIRE_GSI_QKEY         0x80010000U
#define WIRE_MULTICAST_QPN    0xffffffU
#define WIRE_FULL_MEMBER      0x8000 /* in a P_Key */
#define WIRE_DEFAULT_PKEY     0xffff

/* An opcode is a transport plus an operation. The values are those of Linux's ib_pack.h. */
enum wire_transport {
    WIRE_RC = 0x00,
    WIRE_UC = 0x20,
    WIRE_UD = 0x60,
    WIRE_XRC = 0xa0,
    WIRE_TRANSPORT_MASK = 0xe0,
};

enum wire_operation {
    WIRE_SEND_FIRST = 0x00,
    WIRE_SEND_MIDDLE,
    WIRE_SEND_LAST,
    WIRE_SEND_LAST_IMMEDIATE,
    WIRE_SEND_ONLY,
    WIRE_SEND_ONLY_IMMEDIATE,
    WIRE_WRITE_FIRST,
    WIRE_WRITE_MIDDLE,
    WIRE_WRITE_LAST,
    WIRE_WRITE_LAST_IMMEDIATE,
    WIRE_WRITE_ONLY,
    WIRE_WRITE_ONLY_IMMEDIATE,
    WIRE_READ_REQUEST,
    WIRE_READ_RESPONSE_FIRST,
    WIRE_READ_RESPONSE_MIDDLE,
    WIRE_READ_RESPONSE_LAST,
    WIRE_READ_RESPONSE_ONLY,
    WIRE_ACK,
    WIRE_ATOMIC_ACK,
    WIRE_COMPARE_SWAP,
    WIRE_FETCH_ADD,
    WIRE_SEND_LAST_INVALIDATE = 0x16,
    WIRE_SEND_ONLY_INVALIDATE,
    WIRE_FLUSH = 0x1c,
    WIRE_ATOMIC_WRITE,
    WIRE_OPERATION_MASK = 0x1f,
};

/* What an opcode implies. */
enum wire_trait {
    /* The headers after the BTH, in their order on the wire. */
    WIRE_HAS_DETH = 1 << 0,
    WIRE_HAS_XRCETH = 1 << 1,
    WIRE_HAS_RETH = 1 << 2,
    WIRE_HAS_ATOMIC_ETH = 1 << 3,
    WIRE_HAS_AETH = 1 << 4,
    WIRE_HAS_ATOMIC_ACK_ETH = 1 << 5,
    WIRE_HAS_IMMEDIATE = 1 << 6,
    WIRE_HAS_INVALIDATE = 1 << 7,
    WIRE_HAS_PAYLOAD = 1 << 8,

    WIRE_IS_FIRST = 1 << 9, /* of its message; an ONLY packet is first and last */
    WIRE_IS_LAST = 1 << 10,
    WIRE_IS_SEND = 1 << 11,
    WIRE_IS_WRITE = 1 << 12,
    WIRE_IS_RESPONSE = 1 << 13,
    WIRE_HAS_FETH = 1 << 14, /* just before the RETH */
};

/*
 * The AETH syndrome: a kind in the top three bits, and a detail in the low five. The values are
 * those of Linux's rxe_hdr.h.
 */
enum wire_syndrome {
    WIRE_SYNDROME_ACK = 0x00,
    WIRE_SYNDROME_RNR = 0x20, /* plus a timer code */
    WIRE_SYNDROME_NAK = 0x60,
    WIRE_SYNDROME_KIND = 0xe0,
    WIRE_SYNDROME_DETAIL = 0x1f,

    WIRE_ACK_NO_CREDITS = 0x1f, /* end-to-end credits are not in use */
    WIRE_NAK_SEQUENCE = 0x60,
    WIRE_NAK_INVALID_REQUEST = 0x61,
    WIRE_NAK_ACCESS = 0x62,
    WIRE_NAK_OPERATION = 0x63,
};

/* What a FLUSH asks for. The values are those of Linux's ib_verbs.h. */
enum { WIRE_FLUSH_GLOBAL = 1 << 0, WIRE_FLUSH_PERSISTENT = 1 << 1 };
enum { WIRE_FLUSH_RANGE, WIRE_FLUSH_REGION };

/* A payload that goes by reference: the receiver copies it from the sender's registered memory. */
struct wire_reference {
    uint64_t address;
    uint32_t key;
    uint32_t qpn;
    uint16_t generation; /* of that QP */
};

/* A packet in CPU byte order. Fields of headers that the opcode lacks are undefined. */
struct wire_packet {
    uint8_t opcode;
    bool solicited;
    bool ack_request;
    uint8_t syndrome; /* AETH */
    uint16_t pkey;
    uint8_t placement, selectivity; /* FETH */
    uint32_t dest_qpn;
    uint32_t psn;
    uint32_t msn;        /* AETH */
    uint32_t qkey;       /* DETH */
    uint32_t source_qpn; /* DETH */
    uint32_t srq_number; /* XRCETH */
    uint32_t immediate;  /* ImmDt, or the key of an IETH */
    uint32_t rkey;       /* RETH, AtomicETH */
    uint32_t dma_length; /* RETH */
    uint64_t address;    /* RETH, AtomicETH */
    uint64_t swap_add;   /* AtomicETH */
    uint64_t compare;    /* AtomicETH */
    uint64_t original;   /* AtomicAckETH */

    const uint8_t *payload; /* of a received packet */
    uint32_t length;        /* of the payload, without padding */

    /*
     * Only on one host; zero otherwise. A *burst* is consecutive packets of one message joined into
     * one: it stands for as many PSNs as its payload fills packets of `burst_mtu` bytes.
     */
    uint16_t burst_mtu;
    const struct wire_reference *reference;
};

/* The traits of an opcode; 0 if it is not one that we know. */
extern const uint16_t wire_traits[256];

static inline bool wire_is_reliable_request(uint8_t opcode)
{
    uint8_t transport = opcode & WIRE_TRANSPORT_MASK;

    return transport != WIRE_UC && transport != WIRE_UD &&
           !(wire_traits[opcode] & WIRE_IS_RESPONSE);
}

/* The size of the BTH and the extended headers of a known opcode. */
size_t wire_headers_size(uint8_t opcode);

/* Writes the headers, whose pad count assumes that wire_padding() bytes follow the payload. */
size_t wire_encode(const struct wire_packet *packet, uint8_t *headers);

/* Writes the headers, the payload and its padding: all but the ICRC. Returns their size. */
size_t wire_encode_whole(const struct wire_packet *packet, const struct iovec *pieces,
                         unsigned piece_count, uint8_t *bytes);

/*
 * Reads the headers at the start of `size` bytes, and returns their size or -EBADMSG. Each byte is
 * read once, so it is safe in memory that the sender can still write. The payload is the caller's
 * to set.
 */
int wire_decode_headers(struct wire_packet *packet, const uint8_t *bytes, size_t size);

/* The same two, to be inlined where the opcode is a constant. The second takes it on trust. */
size_t wire_encode_inline(const struct wire_packet *packet, uint8_t *headers);
int wire_decode_as(struct wire_packet *packet, uint8_t opcode, const uint8_t *bytes, size_t size);

/* Reads headers, payload and padding, without the ICRC. Returns 0 or -EBADMSG. */
int wire_decode(struct wire_packet *packet, const uint8_t *bytes, size_t size);

/* One line for a person, such as "RC WRITE first QP 0x41 PSN 7 ...". Returns `text`. */
const char *wire_describe(const struct wire_packet *packet, char *text, size_t size);

/* The wait that an RNR NAK's timer code asks for, in nanoseconds. See rxe's rnrnak_usec table. */
uint64_t wire_rnr_delay(uint8_t code);

/*
 * A timeout in the 5-bit form that QPs and the connection manager use, in nanoseconds. It is 4.096
 * us times 2 to the exponent, as in rxe_qp.c.
 */
static inline uint64_t wire_timeout(uint8_t exponent)
{
    return 4096ULL << exponent;
}

static inline unsigned wire_padding(uint32_t length)
{
    return -length & 3;
}

/* From the BTH through the ICRC. */
static inline size_t wire_transport_size(const struct wire_packet *packet)
{
    return wire_headers_size(packet->opcode) + packet->length + wire_padding(packet->length) +
           WIRE_ICRC_SIZE;
}

static inline uint32_t psn_add(uint32_t psn, uint32_t count)
{
    return (psn + count) & WIRE_24_BITS;
}

/* How many steps forward lead from one PSN to another. */
static inline uint32_t psn_distance(uint32_t from, uint32_t to)
{
    return (to - from) & WIRE_24_BITS;
}

/*
 * Whether `psn` lies in the half of the sequence space before `other`, as in rxe's psn_compare().
 */
static inline bool psn_is_before(uint32_t psn, uint32_t other)
{
    return psn_distance(other, psn) > WIRE_24_BITS / 2;
}

/* The packets that `length` bytes need; an empty message takes one. `mtu` is a power of two. */
static inline uint32_t wire_packet_count(uint32_t length, uint32_t mtu)
{
    return length <= mtu ? 1 : 1 + ((length - 1) >> __builtin_ctz(mtu));
}

/* As in rxe's pkey_match(): the same partition, and at least one side a full member. */
static inline bool wire_pkeys_match(uint16_t a, uint16_t b)
{
    return likely((a & b) == WIRE_DEFAULT_PKEY) ||
           ((a & 0x7fff) && (a & 0x7fff) == (b & 0x7fff) && ((a | b) & WIRE_FULL_MEMBER));
}
