/* Work requests and completions, as a face and the engine hand them to each other. */
#pragma once

#include "wire/address.h"

#define HCA_MAX_SGES      32
#define HCA_MAX_MESSAGE   (1U << 30)
#define HCA_MAX_FRAME     9216 /* of a raw QP, without the FCS */
#define HCA_MAX_SEGMENTED (256U << 10)

enum hca_operation {
    HCA_SEND,
    HCA_WRITE,
    HCA_READ,
    HCA_COMPARE_SWAP,
    HCA_FETCH_ADD,
    HCA_ATOMIC_WRITE,   /* its eight bytes are inline data */
    HCA_FLUSH,          /* its `length` is 0, since it moves no bytes */
    HCA_SEGMENTED_SEND, /* of a raw QP: a TCP payload that is cut into frames */
    /* These send nothing, and run once all earlier requests have completed. */
    HCA_INVALIDATE,
    HCA_BIND_WINDOW,
    HCA_FACE_OPERATION, /* carried out by the face: a fast registration, say */
    /* Only in completions. */
    HCA_RECEIVE,
    HCA_RECEIVE_WRITE, /* consumed by a WRITE with immediate */
    HCA_RECEIVE_FRAME,
};

enum hca_work_flag {
    HCA_SIGNALED = 1 << 0,
    HCA_SOLICITED = 1 << 1,
    HCA_FENCE = 1 << 2,
    HCA_WITH_IMMEDIATE = 1 << 3,
    HCA_WITH_INVALIDATE = 1 << 4, /* `immediate` holds the key */
    HCA_MALFORMED = 1 << 5,       /* the face could not make sense of the request */
    HCA_CHECKSUMS = 1 << 6,       /* of a frame: fill them in; or, they are good */
};

enum hca_status {
    HCA_SUCCESS,
    HCA_LOCAL_LENGTH_ERROR,
    HCA_LOCAL_OPERATION_ERROR,
    HCA_LOCAL_PROTECTION_ERROR,
    HCA_FLUSHED,
    HCA_BIND_ERROR,
    HCA_BAD_RESPONSE,
    HCA_LOCAL_ACCESS_ERROR,
    HCA_REMOTE_INVALID_REQUEST,
    HCA_REMOTE_ACCESS_ERROR,
    HCA_REMOTE_OPERATION_ERROR,
    HCA_RETRIES_EXCEEDED,
    HCA_RNR_RETRIES_EXCEEDED,
};

enum hca_event {
    HCA_EVENT_ESTABLISHED, /* the first packet reached a connected QP in RTR */
    HCA_EVENT_DRAINED,
    HCA_EVENT_LAST_RECEIVE, /* a QP in ERR will take nothing more from its SRQ */
    HCA_EVENT_INVALID_REQUEST,
    HCA_EVENT_ACCESS_VIOLATION,
    HCA_EVENT_FATAL,
};

struct hca_sge {
    uint64_t address;
    uint32_t length;
    uint32_t key;
};

struct hca_bind {
    uint32_t window_key; /* names the window; its low byte is ignored */
    uint32_t new_key;
    uint32_t region_key;
    uint32_t access;
    uint64_t address, length;
};

struct hca_send {
    uint8_t operation;
    uint8_t flags;
    uint8_t sge_count;
    uint32_t length;     /* of the whole message; UINT32_MAX if the sum overflows */
    uint32_t immediate;  /* in CPU byte order; or the key to invalidate, here or at the peer */
    uint32_t srq_number; /* XRC */
    const struct hca_sge *sges;
    const uint8_t *inline_data; /* if not NULL, the payload, and `sges` is unused */
    union {
        struct {
            uint64_t address;
            uint32_t key;
            uint8_t placement, selectivity; /* of a FLUSH */
            union {
                uint64_t swap_add;
                uint32_t flush_length;
            };
            uint64_t compare;
        } remote;
        struct {
            const struct wire_path *path;
            uint32_t qpn;
            uint32_t qkey;
        } datagram;
        struct {
            const uint8_t *header;      /* from Ethernet through TCP */
            uint16_t header_size, size; /* together at most HCA_MAX_FRAME; `size` is not 0 */
        } segments;
        struct hca_bind bind;
    };
};

struct hca_receive {
    uint32_t index; /* the face's name for it */
    uint32_t pd;    /* of the queue that it came from */
    uint32_t sge_count;
    const struct hca_sge *sges;
};

struct hca_completion {
    uint32_t index;
    uint8_t status;
    uint8_t operation;
    uint8_t flags; /* HCA_SOLICITED, HCA_WITH_IMMEDIATE, HCA_WITH_INVALIDATE */
    uint32_t length;
    uint32_t immediate;           /* for a frame, the tag of its flow */
    uint32_t srq_number;          /* XRC */
    uint32_t source_qpn;          /* of a received datagram; for a frame, its stripped VLAN tag */
    const struct wire_path *path; /* of a received datagram; otherwise NULL */
};

static inline bool hca_is_receive(const struct hca_completion *completion)
{
    return completion->operation >= HCA_RECEIVE;
}

enum hca_arming { HCA_UNARMED, HCA_ARMED_SOLICITED, HCA_ARMED };

/* Whether a completion fires an armed CQ. Any error counts as solicited: ibv_req_notify_cq(3). */
static inline bool hca_completion_fires(const struct hca_completion *completion,
                                        enum hca_arming arming)
{
    return arming == HCA_ARMED ||
           (arming == HCA_ARMED_SOLICITED &&
            (completion->status != HCA_SUCCESS || (completion->flags & HCA_SOLICITED)));
}
