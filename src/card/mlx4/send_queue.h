/*
 * A send queue, and its WQEs. A WQE is copied when the card takes it, so that retries see the same
 * request whatever the guest does meanwhile.
 */
#pragma once

#include "card/mlx4/card.h"

enum wqe_opcode {
    WQE_NOP = 0x00,
    WQE_SEND_INVALIDATE = 0x01,
    WQE_WRITE = 0x08,
    WQE_WRITE_IMMEDIATE = 0x09,
    WQE_SEND = 0x0a,
    WQE_SEND_IMMEDIATE = 0x0b,
    WQE_LARGE_SEND = 0x0e, /* TCP, for the card to cut into segments */
    WQE_READ = 0x10,
    WQE_COMPARE_SWAP = 0x11,
    WQE_FETCH_ADD = 0x12,
    WQE_BIND = 0x18,
    WQE_FAST_REGISTER = 0x19,
    WQE_INVALIDATE = 0x1b,
};

/* The control segment, with which every WQE starts. */
enum {
    CONTROL_OWNER = 0,
    CONTROL_OPCODE = 3,
    CONTROL_VLAN_TAG = 4,
    CONTROL_INSERT_VLAN = 6,
    CONTROL_SIZE = 7, /* in units of 16 bytes, with CONTROL_FENCE */
    CONTROL_FLAG_WORD = 8,
    CONTROL_FLAGS = 11, /* its last byte */
    CONTROL_IMMEDIATE = 12,
    CONTROL_SEGMENT_SIZE = 16,
};

enum { CONTROL_OPCODE_MASK = 0x1f, CONTROL_SIZE_MASK = 0x3f, CONTROL_FENCE = 0x40 };
enum { CONTROL_INSERT_CUSTOMER_VLAN = 0x40, CONTROL_INSERT_SERVICE_VLAN = 0x80 };
enum { CONTROL_NO_ERROR_COMPLETION = 0x20 }; /* beside the ownership bit */

enum control_flag {
    WQE_FORCE_LOOPBACK = 1 << 0,
    WQE_SOLICITED = 1 << 1, /* on an MLX QP: the frame is not RoCE, and needs no ICRC */
    WQE_SIGNALED = 3 << 2,
    WQE_IP_CHECKSUM = 1 << 4,
    WQE_TRANSPORT_CHECKSUM = 1 << 5,
};

#define MIN_SEND_STRIDE 64

/* A copy of a WQE. It is contiguous even if the WQE wraps around the end of its queue. */
struct wqe {
    uint32_t counter; /* where it starts, in strides */
    uint32_t size;
    const char *defect; /* why it cannot be carried out, or NULL */
    uint8_t bytes[MAX_SEND_WQE_SIZE];
};

struct send_queue {
    struct guest_ring ring;
    uint8_t *copy;      /* of the ring's WQEs that are taken */
    uint32_t *counters; /* where each of them starts */
    uint32_t taken;     /* in WQEs */
    uint32_t counter;   /* the same in strides */
    uint32_t credit;    /* how many more may be taken without another doorbell */
};

/* `ring` must be set. Returns false if memory is short. */
bool send_queue_init(struct send_queue *queue);
void send_queue_destroy(struct send_queue *queue);

/*
 * Takes the next WQE if the card owns it. WQEs from `oldest` on are still in use. Returns 1, 0 if
 * there is none, or -1 after chassis_diagnose().
 */
int send_queue_take(struct card *card, struct send_queue *queue, uint32_t oldest);

/* Reads a WQE that was taken and is still in use. */
void send_queue_read(const struct send_queue *queue, uint32_t index, struct wqe *wqe);

static inline enum wqe_opcode wqe_opcode(const struct wqe *wqe)
{
    return wqe->bytes[CONTROL_OPCODE] & CONTROL_OPCODE_MASK;
}

/* A data segment: bytes in the WQE itself, or else an SGE. */
struct segment {
    const uint8_t *inline_data;
    struct hca_sge sge; /* the length is set in both cases */
};

/*
 * Reads the data segment at `offset`, and advances that. Returns false at the end of the WQE, or
 * after setting its defect.
 */
bool wqe_next_segment(struct wqe *wqe, uint32_t *offset, struct segment *segment);
