/* Why a request failed or a packet was dropped. */
#pragma once

#include "hca/published.h"
#include "hca/work.h"

/* The comments name the numbers that go with a cause. */
enum hca_cause {
    HCA_CAUSE_NONE,
    HCA_CAUSE_UNKNOWN_KEY,      /* key */
    HCA_CAUSE_WRONG_PD,         /* key */
    HCA_CAUSE_WINDOW_ELSEWHERE, /* key, the QP that it is bound to */
    HCA_CAUSE_REGION_RIGHT,     /* key, the missing right */
    HCA_CAUSE_BEFORE_REGION,    /* key, by how many bytes, length */
    HCA_CAUSE_PAST_REGION,      /* key, by how many bytes, length */
    HCA_CAUSE_UNMAPPED,
    HCA_CAUSE_NOT_INVALIDATABLE, /* key */
    HCA_CAUSE_BAD_BIND,          /* key */
    HCA_CAUSE_QP_RIGHT,          /* the missing right */
    HCA_CAUSE_UNALIGNED,         /* address */
    HCA_CAUSE_READ_DEPTH,        /* the responder's depth */
    HCA_CAUSE_OPCODE_ORDER,      /* opcode */
    HCA_CAUSE_PACKET_SIZE,       /* payload, the MTU here */
    HCA_CAUSE_MESSAGE_SIZE,      /* length, limit */
    HCA_CAUSE_RECEIVE_TOO_SMALL, /* length, room */
    HCA_CAUSE_NO_RECEIVE,
    HCA_CAUSE_UNKNOWN_SRQ, /* number */
    HCA_CAUSE_WRONG_PKEY,  /* seen, ours */
    HCA_CAUSE_WRONG_QKEY,  /* seen, expected */
    HCA_CAUSE_WRONG_PSN,   /* seen, expected */
    HCA_CAUSE_WRONG_SOURCE,
    HCA_CAUSE_MALFORMED,
    HCA_CAUSE_COMPLETION_LOST,
    HCA_CAUSE_INJECTED,
    HCA_CAUSE_DEREGISTERED,       /* key */
    HCA_CAUSE_OTHER_KEY,          /* key, whether the use was remote */
    HCA_CAUSE_DATAGRAM_TOO_LARGE, /* payload, room */
    HCA_CAUSE_FRAME_HEADERS,
};

/* Puts a diagnosis into words, such as "key 0x9c01 names no region". Returns `text`. */
const char *hca_explain(const struct hca_diagnosis *diagnosis, char *text, size_t size);

const char *hca_status_name(enum hca_status status);
const char *hca_operation_name(enum hca_operation operation);
const char *hca_event_name(enum hca_event event);

/* Records a diagnosis. Returns false, so that a check can end with it. */
static inline bool hca_diagnose(struct hca_diagnosis *diagnosis, enum hca_cause cause, uint64_t a,
                                uint64_t b, uint64_t c)
{
    *diagnosis = (struct hca_diagnosis){cause, {a, b, c}};
    return false;
}
