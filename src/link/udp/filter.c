#include "link/udp/filter.h"

#include "link/udp/sender.h"
#include "wire/mad.h"

/* Offsets from the BTH. Most are in a datagram for the connection manager. */
enum {
    DEST_QPN_WORD = 4,
    ATTRIBUTE = 36,
    FIRST_ID = 44,  /* the sender's communication id; the request id of a SIDR reply */
    SECOND_ID = 48, /* the receiver's communication id */
    SERVICE_ID_LOW = 56,
    ID_BLOCK_SHIFT = 18,
};

/* Any index past the last socket makes the kernel choose by a hash of the flow. */
#define BY_FLOW UINT32_MAX

#define LOAD(size, offset)     BPF_STMT(BPF_LD | (size) | BPF_ABS, offset)
#define COMPUTE(operation, k)  BPF_STMT(BPF_ALU | (operation) | BPF_K, k)
#define IF_EQUAL(k, yes, no)   BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, k, yes, no)
#define SKIP(count)            BPF_STMT(BPF_JMP | BPF_JA, count)
#define RETURN(k)              BPF_STMT(BPF_RET | BPF_K, k)
#define RETURN_WHAT_WAS_LOADED BPF_STMT(BPF_RET | BPF_A, 0)

static void append(struct udp_filter *filter, const struct sock_filter *code, size_t length)
{
    memcpy(filter->code + filter->length, code, length * sizeof(*code));
    filter->length += length;
}

void udp_filter_begin(struct udp_filter *filter)
{
    /* Jumps count the instructions to skip. Every branch but a probe's leaves the key loaded. */
    const struct sock_filter find_key[] = {
        LOAD(BPF_B, 0),
        IF_EQUAL(UDP_PROBE_OPCODE, 0, 2),
        LOAD(BPF_W, UDP_PROBE_INDEX_OFFSET),
        RETURN_WHAT_WAS_LOADED,

        LOAD(BPF_W, DEST_QPN_WORD),
        COMPUTE(BPF_AND, WIRE_24_BITS),
        IF_EQUAL(WIRE_GSI_QPN, 2, 0),
        COMPUTE(BPF_RSH, FABRIC_BLOCK_BITS),
        SKIP(12),

        LOAD(BPF_H, ATTRIBUTE),
        IF_EQUAL(WIRE_CM_REQ, 7, 0),
        IF_EQUAL(WIRE_CM_SIDR_REQ, 6, 0),
        IF_EQUAL(WIRE_CM_SIDR_REP, 0, 2),
        LOAD(BPF_W, FIRST_ID),
        SKIP(1),
        LOAD(BPF_W, SECOND_ID),
        COMPUTE(BPF_RSH, ID_BLOCK_SHIFT),
        SKIP(3),

        LOAD(BPF_W, SERVICE_ID_LOW),
        COMPUTE(BPF_AND, udp_service_key(UINT64_MAX)),
        COMPUTE(BPF_OR, udp_service_key(0)),
    };

    filter->length = filter->keys = 0;
    append(filter, find_key, ARRAY_SIZE(find_key));
}

void udp_filter_add(struct udp_filter *filter, uint32_t key, uint32_t socket_index)
{
    const struct sock_filter match[] = {IF_EQUAL(key, 0, 1), RETURN(socket_index)};

    if (filter->keys++ < UDP_FILTER_MAX_KEYS)
        append(filter, match, ARRAY_SIZE(match));
}

void udp_filter_end(struct udp_filter *filter, unsigned socket_count)
{
    /*
     * With no match, a QP's packets keep to one socket and so stay in order. A datagram for QP1
     * goes anywhere, so that a retry gets past a process that is stopped.
     */
    const struct sock_filter no_match[] = {
        LOAD(BPF_W, DEST_QPN_WORD),
        COMPUTE(BPF_AND, WIRE_24_BITS),
        IF_EQUAL(WIRE_GSI_QPN, 1, 0),
        RETURN(BY_FLOW),
        LOAD(BPF_W, SKF_AD_OFF + SKF_AD_RANDOM),
        COMPUTE(BPF_MOD, MAX(socket_count, 1)),
        RETURN_WHAT_WAS_LOADED,
    };

    append(filter, no_match, ARRAY_SIZE(no_match));
}
