/*
 * The engine's records that other processes read: a QP's state, and a key. They hold no pointers.
 * They are a part of the fabric's shared formats, so fabric/layout.h pins their sizes.
 */
#pragma once

#include "wire/address.h"

#include <stdatomic.h>

enum hca_qp_type { HCA_RC, HCA_UC, HCA_UD, HCA_XRC_SEND, HCA_XRC_RECEIVE, HCA_RAW, HCA_QP_TYPES };

enum hca_qp_state { HCA_RESET, HCA_INIT, HCA_RTR, HCA_RTS, HCA_SQD, HCA_SQE, HCA_ERR, HCA_STATES };

struct hca_qp_attributes {
    uint32_t peer_qpn;
    uint32_t qkey;
    uint32_t send_psn, receive_psn; /* as given; hca_qp_query() has the live ones */
    uint16_t mtu;                   /* in bytes; for UD, the port's, set at creation */
    uint16_t pkey;
    uint8_t pkey_index; /* where the port has that; the owner keeps the two in step */
    uint8_t port;       /* from 0 */
    uint8_t access;
    uint8_t timeout;
    uint8_t retry_count;
    uint8_t rnr_retry;
    uint8_t rnr_timer;
    uint8_t requester_depth; /* max_rd_atomic */
    uint8_t responder_depth; /* max_dest_rd_atomic */
    bool notify_drained;
    struct wire_path path;
};

/* Why a request failed: an enum hca_cause, and the numbers that go with it. */
struct hca_diagnosis {
    uint32_t cause;
    uint64_t numbers[3];
};

/* How full a QP's queues are, and how its retries stand. Sends are counted from 0 after RESET. */
struct hca_qp_gauges {
    uint32_t sends_completed;
    uint32_t rnr_naks;            /* since the last progress, if `rnr_retries` is not 0 */
    uint8_t retries, rnr_retries; /* used since the last progress */

    /* The face keeps these, if it sets `has_queues`. */
    bool has_queues;
    uint32_t sends_posted, sends_freed, send_depth;
    uint32_t receives_posted, receive_depth;
    uint32_t send_cq, receive_cq, srq; /* their numbers, or 0 */
};

/* The part of a QP that other processes may see. The engine's owner provides the memory. */
struct hca_qp_shared {
    /* The expected PSN and more: see sequence.h. A peer's direct copy advances it too. */
    _Alignas(CACHE_LINE) _Atomic uint64_t sequence;
    atomic_bool owes_reply; /* it has taken in a request whose answer has not left */
    /* See delegation.h. The peer writes the last two. */
    _Atomic int32_t placing_thread; /* or 0 if nobody can tell how far it is */
    _Atomic uint32_t recalled_until;
    _Atomic uint32_t last_reread; /* a PSN plus one; or 0 */

    _Alignas(CACHE_LINE) _Atomic uint8_t state;
    uint8_t type;
    bool established;   /* a packet has arrived */
    bool peer_is_local; /* its answers reach a process on this host */
    uint32_t qpn;
    uint32_t pd;
    atomic_bool is_abandoned; /* XRC: only other processes still have it open */
    struct hca_qp_attributes attributes;
    uint8_t last_status;            /* of the latest completion that failed, flushes aside */
    struct hca_diagnosis diagnosis; /* the latest */

    /* They change with every request, so they are past the cache lines that peers keep reading. */
    struct hca_qp_gauges gauges;
};

enum hca_access {
    HCA_LOCAL_WRITE = 1 << 0,
    HCA_REMOTE_WRITE = 1 << 1,
    HCA_REMOTE_READ = 1 << 2,
    HCA_REMOTE_ATOMIC = 1 << 3,
    HCA_MAY_BIND = 1 << 4,
    HCA_ZERO_BASED = 1 << 5, /* in a bind: the window's addresses start at 0 */
    HCA_FLUSH_GLOBAL = 1 << 6,
    HCA_FLUSH_PERSISTENT = 1 << 7,
    HCA_REMOTE_ACCESS = HCA_REMOTE_WRITE | HCA_REMOTE_READ | HCA_REMOTE_ATOMIC,
    HCA_PEER_ACCESS = HCA_REMOTE_ACCESS | HCA_FLUSH_GLOBAL | HCA_FLUSH_PERSISTENT,
};

enum hca_key_kind {
    HCA_KEY_FREE,
    HCA_KEY_REGION,
    HCA_KEY_FAST_REGION, /* a region that work requests may invalidate */
    HCA_KEY_WINDOW_1,
    HCA_KEY_WINDOW_2,
};

struct hca_key {
    atomic_bool valid;
    uint8_t kind;
    uint8_t memory; /* see struct hca_memory */
    uint8_t access;
    atomic_bool is_shared; /* peers can map its whole pages; a window inherits this */
    bool is_on_demand;     /* the face's */
    uint32_t key;
    uint32_t pd;
    uint32_t handle;     /* the face's; a window inherits its region's */
    uint32_t qpn;        /* a type 2 window: the QP that bound it */
    uint32_t region;     /* a window: the slot of its region */
    uint32_t windows;    /* a region: how many are bound to it */
    uint32_t local_flip; /* the bits of the low byte in which its lkey differs from `key` */
    uint64_t iova, length;
    uint64_t base; /* the position of `iova` in the key's memory */
};

/* Scrambles a slot number into a key's top 24 bits. With all zeroes, those bits are the slot. */
struct hca_key_cipher {
    uint32_t rounds[4];
};
