/* A queue pair: its attributes, its states, and what a face may do to it. */
#pragma once

#include "hca/hca.h"

/* READs and atomics that a responder can hold, and that a requester can have outstanding. */
#define HCA_MAX_RESPONDER_DEPTH 16
#define HCA_MAX_REQUESTER_DEPTH 128

#define HCA_RNR_RETRY_FOREVER 7

enum hca_attribute {
    HCA_ATTR_CURRENT_STATE = 1 << 0, /* has no field: the face compares it */
    HCA_ATTR_NOTIFY_DRAINED = 1 << 1,
    HCA_ATTR_ACCESS = 1 << 2,
    HCA_ATTR_PKEY = 1 << 3,
    HCA_ATTR_PORT = 1 << 4,
    HCA_ATTR_QKEY = 1 << 5,
    HCA_ATTR_PATH = 1 << 6,
    HCA_ATTR_MTU = 1 << 7,
    HCA_ATTR_TIMEOUT = 1 << 8,
    HCA_ATTR_RETRY_COUNT = 1 << 9,
    HCA_ATTR_RNR_RETRY = 1 << 10,
    HCA_ATTR_RECEIVE_PSN = 1 << 11,
    HCA_ATTR_REQUESTER_DEPTH = 1 << 12,
    HCA_ATTR_RNR_TIMER = 1 << 13,
    HCA_ATTR_SEND_PSN = 1 << 14,
    HCA_ATTR_RESPONDER_DEPTH = 1 << 15,
    HCA_ATTR_PEER_QPN = 1 << 16,
};

/* No request is sent during HCA_TIMER_RNR or HCA_TIMER_HELD. */
enum hca_timer_kind { HCA_TIMER_OFF, HCA_TIMER_ACK, HCA_TIMER_RNR, HCA_TIMER_HELD };

/* A congestion window, in packets, for lossy routes. */
struct hca_pacing {
    uint16_t window, threshold;
    uint32_t credit;     /* packets acknowledged since the window grew */
    uint32_t wary;       /* packets to acknowledge before the last loss is forgotten */
    uint32_t timed : 31; /* packets to acknowledge before the timed round trip ends */
    uint32_t is_timing : 1;
    uint64_t probe_delay; /* until a silent loss is assumed */
    uint64_t round_trip;  /* smoothed; 0 until one has been timed */
    uint64_t timed_since;
};

/* A shared congestion window: see congestion.h. */
struct hca_congestion {
    struct hca_pacing pacing;
    uint32_t in_flight;
    struct list waiting;
};

void hca_congestion_init(struct hca_congestion *congestion);

/* Requests keep no PSN of their own: it follows from the lengths of those before. */
struct hca_requester {
    uint32_t oldest, oldest_psn;   /* the first request not completed, and its first PSN */
    uint32_t current, current_psn; /* the request being sent, and its first PSN */
    uint32_t fresh;                /* the first request never started */
    uint32_t unacked_psn;          /* the first PSN not acknowledged */
    uint32_t next_psn;             /* the next to send; a retry moves it back */
    uint32_t fresh_psn;            /* the first never sent */
    uint32_t copied;               /* bytes of the current request copied directly, or segmented */
    uint8_t delegated;             /* so many of the oldest requests are: see delegation.h */
    uint8_t reads_in_flight;       /* READs and atomics */
    uint8_t unasked;               /* packets sent since one asked for an ACK */
    uint8_t timer_kind;
    uint8_t rnr_code;
    bool draining : 1;
    bool has_recalled : 1; /* delegated requests, whose packets the peer may not have passed yet */
    bool recovering : 1;   /* has gone back for a loss, and seen no progress since */
    bool plain_packets;    /* no direct copy or reference until the oldest request completes */

    /* For an owner that injects faults. */
    uint8_t injected_status; /* if not 0, the status of a malformed request */
    uint32_t examined;       /* one past the last request that it has seen */

    uint64_t expires; /* when the timer runs out; it may fire earlier, to probe */
    struct hca_pacing pacing;
};

/* A READ or atomic that the responder accepted, kept to be answered again. */
struct hca_response {
    uint32_t first_psn;      /* of the original request */
    uint32_t psn_count : 30; /* packed, since every QP has room for many responses */
    uint32_t is_atomic : 1;
    uint32_t has_begun : 1;
    uint32_t key, pd;
    uint32_t psn, length; /* of what has yet to be sent, as is a READ's address */
    uint64_t address;     /* or an atomic's result */
};

struct hca_responder {
    uint16_t message; /* WIRE_IS_SEND or WIRE_IS_WRITE while one is under way */
    bool has_receive; /* claimed and not completed */
    bool ack_owed;
    bool nak_given; /* so that a gap gets only one NAK */
    uint8_t nak_owed;
    uint16_t unanswered; /* a bit for each of `responses` with packets left to send */
    uint32_t receive_index, srq_number;
    uint32_t offset; /* bytes of the message so far */
    uint32_t write_key, write_length;
    uint16_t never_answered;
    uint8_t never_answered_count;
    uint8_t next_response; /* the oldest, and so the next to reuse */
    uint8_t skipped;       /* see hca_face.match_receive */
    uint64_t write_address;

    struct hca_response responses[HCA_MAX_RESPONDER_DEPTH];
};

/* Faces embed this. */
struct hca_qp {
    struct hca *hca;
    const struct hca_face *face; /* the engine's, unless the owner gives the QP its own */
    struct hca_key_table *keys;  /* likewise */
    struct hca_qp_shared *shared;
    struct hca_route *route;
    struct port_counters *counters;
    uint8_t type;
    bool uses_srq;
    bool failing;                       /* hca_qp_fail_soon() was called */
    bool is_first_for_window;           /* during this turn */
    bool has_explained_drop;            /* of an unreliable message */
    uint32_t first_window, windows_end; /* the slots of all type 2 windows that it bound lie here */
    uint32_t packets_in_window;         /* packets */
    uint32_t send_key_slot, receive_key_slot, peer_key_slot; /* of the keys last used; only hints */
    struct hca_runner runner;
    struct list ack_node, timer_node, congestion_node;
    struct timer timer;
    struct hca_requester requester;
    struct hca_responder responder;
};

struct hca_qp_config {
    struct hca_qp_shared *shared;
    enum hca_qp_type type;
    uint32_t qpn, pd;
    uint16_t port_mtu;
    uint8_t port;
    bool uses_srq;
};

/* Makes a QP in RESET. Returns 0 or -ENOMEM. */
int hca_qp_init(struct hca *hca, struct hca_qp *qp, const struct hca_qp_config *config);

/* Sends the answers that it owes, and drops all other work without completions. */
void hca_qp_destroy(struct hca_qp *qp);

/*
 * A second responder for a QP that another process made, sharing its state. XRC needs one where
 * the SRQ is. The owner must see to it that only one of them takes in packets at a time.
 */
int hca_qp_attach(struct hca *hca, struct hca_qp *qp, struct hca_qp_shared *shared);
void hca_qp_detach(struct hca_qp *qp);

/*
 * Hands a QP on to another engine, whose key table must have the same entries. The first call
 * reserves what that needs, and returns 0 or -ENOMEM. A running timer starts again.
 */
int hca_make_room(struct hca *hca, uint32_t qp_count);
void hca_qp_move(struct hca_qp *qp, struct hca *hca);

/* A row of the state table. Returns false if the transition is illegal. */
bool hca_qp_transition(enum hca_qp_type type, enum hca_qp_state from, enum hca_qp_state to,
                       uint32_t *required, uint32_t *optional);

/*
 * Moves to a state, and sets the attributes in `mask`. Returns 0, or -EINVAL and changes nothing.
 * After RESET, send indices count from 0 again and a claimed receive is forgotten.
 */
int hca_qp_modify(struct hca_qp *qp, enum hca_qp_state to,
                  const struct hca_qp_attributes *attributes, uint32_t mask);

/* The attributes, with the PSNs as they are now. */
struct hca_qp_attributes hca_qp_query(const struct hca_qp *qp);

/* Says how the peer is reached. NULL, as at first, means single packets that are not lost. */
void hca_qp_set_route(struct hca_qp *qp, struct hca_route *route);

/* Gives it a turn at the next hca_run(), even if it was waiting for room. */
void hca_qp_wake(struct hca_qp *qp);

/* Gives the QP a turn now. In ERR and SQE that flushes what was posted since, receives too. */
void hca_qp_doorbell(struct hca_qp *qp);

/* The same, and faster, when request `index` is the only one posted since the last doorbell. */
void hca_qp_post(struct hca_qp *qp, uint32_t index, const struct hca_send *send);

/* Moves to ERR with a fatal event, at the next hca_run(). For a face whose CQ overran. */
void hca_qp_fail_soon(struct hca_qp *qp, enum hca_cause cause);

/*
 * Completes the requests that the peer's published state shows it has executed, without waiting for
 * their ACK. It acts only if the peer still owes that ACK, or if the caller says with
 * `is_held_back` that the peer's link holds it. This is for a QP that cannot wait, because the peer
 * has died or a flush is next.
 */
void hca_qp_salvage_acks(struct hca_qp *qp, bool is_held_back);

/* For a QP that is about to end: copies what it has delegated, which then cannot land later. */
void hca_qp_finish_delegated(struct hca_qp *qp);

/* Sends the answers that it owes, as far as one turn goes. Returns false if the link refused one.
 */
bool hca_qp_send_answers(struct hca_qp *qp);

/* Keeps a QP that has just reached RTS from sending, or lets it go. A flush ends that too. */
void hca_qp_hold_requests(struct hca_qp *qp, bool is_held);

const char *hca_qp_state_name(enum hca_qp_state state);
const char *hca_qp_type_name(enum hca_qp_type type);

static inline enum hca_qp_state hca_qp_state(const struct hca_qp *qp)
{
    return atomic_load_explicit(&qp->shared->state, memory_order_relaxed);
}

static inline bool hca_qp_is_reliable(const struct hca_qp *qp)
{
    return (1U << HCA_RC | 1U << HCA_XRC_SEND | 1U << HCA_XRC_RECEIVE) >> qp->type & 1;
}

/*
 * Whether a type of QP can carry out a request. The engine fails one that it cannot. The man page
 * ibv_post_send(3) has the table. Keeping segmented sends from RC and XRC is left to the face.
 */
static inline bool hca_qp_supports(enum hca_qp_type type, enum hca_operation operation,
                                   unsigned flags)
{
    if (type == HCA_RC || type == HCA_XRC_SEND)
        return true;
    if (type == HCA_RAW)
        return (operation == HCA_SEND || operation == HCA_SEGMENTED_SEND) &&
               !(flags & (HCA_WITH_IMMEDIATE | HCA_WITH_INVALIDATE));
    if (type == HCA_XRC_RECEIVE || (flags & HCA_WITH_INVALIDATE))
        return false;
    if (operation == HCA_SEND || operation == HCA_FACE_OPERATION)
        return true;
    return type == HCA_UC &&
           (operation == HCA_WRITE || operation == HCA_INVALIDATE || operation == HCA_BIND_WINDOW);
}
