/*
 * The adapter's engine: RC, UC, UD and XRC over packets, and the queues of raw packet QPs.
 *
 * It makes no system call, reads no clock and takes no lock. Its owner serialises all calls, gives
 * it queues and memory (struct hca_face) and a link to send on (struct hca_link), and then:
 *
 *   - calls hca_qp_doorbell() after posting, and hca_receive() for each packet;
 *   - calls hca_run() until it returns false, and hca_send_acks() when ACKs should wait no longer;
 *   - calls hca_advance() with the time before it sleeps, and again by the deadline returned;
 *   - calls hca_unblock() when a link that refused a packet may have room.
 *
 * Callbacks must not call back into the engine, except where one says so.
 *
 * Invariants:
 *   - Sends complete in the order of posting, and each at most once.
 *   - A reliable responder executes each SEND, WRITE and atomic once, in the order of its PSNs. A
 *     duplicate is only answered again; a duplicate READ reads the memory again.
 *     A delegated request (delegation.h) is executed once too, by either side.
 *   - Every packet passes hca_accept(), and every access to registered memory passes the key check
 *     in keys.c. Direct copies and predicted packets use the same two rules.
 *   - A packet that the link refuses takes no PSN, and is built again later.
 *   - A QP does a bounded amount of work in one turn, so it cannot starve the others.
 *
 * The owner's lock is the shard's (adapter/adapter.h). Other processes use the records in
 * published.h without it, so a QP's state, its sequence word and a key's validity are atomic.
 *
 * The comments name Linux's software adapters, rxe and rdmavt (drivers/infiniband/sw, as of 6.12),
 * as sources. A number such as C9-88 or 10.8.3.3 is a compliance statement or a section of the
 * InfiniBand specification, volume 1, as the named Linux function cites it.
 */
#pragma once

#include "base/backoff.h"
#include "base/counters.h"
#include "base/list.h"
#include "base/timers.h"
#include "hca/keys.h"
#include "wire/packet.h"

#include <sys/uio.h>

#define HCA_MAX_PORTS 16

/* The most pieces in one payload: each SGE may cross a page, and pages may be small. */
#define HCA_MAX_PIECES (2 * HCA_MAX_SGES + 16)

/* See delegation.h. It outlasts a target's system call, but not the waking of its thread. */
#define DELEGATION_PATIENCE (14 * MICROSECOND)

#define HCA_MATCHED_BYTES 64

struct hca_qp_shared;
struct hca_congestion;

/* A pointer that a callback returns must stay good until the face is next called. */
struct hca_face {
    /* Request `index` of the send queue, or NULL if it is not posted yet. Counts up from 0. */
    const struct hca_send *(*send_at)(struct hca_qp *qp, uint32_t index);

    /* Takes the next receive from the QP's queue or SRQ; NULL if there is none. */
    const struct hca_receive *(*claim_receive)(struct hca_qp *qp, uint32_t srq_number);

    /* A receive that was claimed and has not completed; NULL if its SRQ is gone. */
    const struct hca_receive *(*receive_at)(struct hca_qp *qp, uint32_t srq_number, uint32_t index);

    /* Not called for a successful unsignaled request. May call hca_qp_fail_soon() and
     * hca_qp_wake(). */
    void (*complete)(struct hca_qp *qp, const struct hca_completion *completion);
    void (*event)(struct hca_qp *qp, enum hca_event event);

    /* The rest are needed only by a face that has the feature. */

    /* Finds the PD of an XRC SRQ in the QP's domain. */
    bool (*find_xrc_srq)(struct hca_qp *qp, uint32_t srq_number, uint32_t *pd);

    /*
     * Takes the place of `claim_receive` for a SEND, and chooses by its first bytes. `start` has up
     * to HCA_MATCHED_BYTES of the `length` in its first packet. The first `*skipped` of those are
     * not placed. It may add completions.
     */
    const struct hca_receive *(*match_receive)(struct hca_qp *qp, const uint8_t *start,
                                               uint32_t length, bool is_whole, uint8_t *skipped);

    /* Carries out an HCA_FACE_OPERATION. May publish and withdraw keys. */
    enum hca_status (*execute)(struct hca_qp *qp, uint32_t index);
};

/* What the route to a peer can do. The owner keeps it, and may change it between calls. */
struct hca_route {
    bool lossy;         /* packets get lost: keep to a window, and ask for READs in parts */
    uint32_t max_burst; /* bytes in a burst, a multiple of the largest MTU; 0 for no bursts */
    struct hca_congestion *congestion; /* the shared congestion window; may be NULL */

    /* Set where hca_link.copy works: the peer's keys, and the count of its revocations. */
    const struct hca_key_table *peer_keys;
    const atomic_uint *peer_revocations;
    struct port_counters *peer_counters; /* for each of its ports: what we copy there counts */
    bool peer_fetches; /* the peer can copy from us, so payloads may go by reference */
    /* Set where requests may be delegated: whether the peer is watching for packets just now. */
    const atomic_bool *peer_polls;
    struct backoff delegating;
    uint32_t delegations; /* so far */
};

/* A copy between our memory and a peer's, which the engine has checked. */
struct hca_copy {
    bool to_peer;
    bool ends_message; /* place the last word last */
    const struct iovec *pieces;
    unsigned piece_count;
    uint64_t peer_address;
    uint32_t length;
    uint32_t key, qpn;    /* the peer's: what it may revoke */
    unsigned revocations; /* the peer's count before the check */
    struct port_counters *counters;
    const struct hca_key *shared_key; /* the peer's entry, if memcpy may be used */
};

/* What waits for a turn: a QP, or a waitlist of QPs. */
struct hca_runner {
    struct list node;
    bool is_waitlist;
};

/*
 * QPs that wait for room in one place. They take their turns in order until one is refused again,
 * so that the cost of trying does not grow with their number.
 */
struct hca_waitlist {
    struct hca_runner runner;
    struct list qps;
};

void hca_waitlist_init(struct hca_waitlist *waitlist);

/* Before it is freed. Its QPs try again after the next hca_unblock(). */
void hca_waitlist_end(struct hca *hca, struct hca_waitlist *waitlist);

struct hca_link {
    bool is_usual; /* see usual.h */

    /*
     * Sends a packet whose payload is in `pieces`, or goes by reference. Returns 0, also if the
     * packet is lost, or -EAGAIN to hold the QP back until hca_unblock(). It must not deliver the
     * packet to this engine before it returns.
     */
    int (*transmit)(struct hca_qp *qp, const struct wire_path *path,
                    const struct wire_packet *packet, const struct iovec *pieces,
                    unsigned piece_count);

    /*
     * For a raw QP. `frame` holds the request's bytes from `offset` on, after its header if it is
     * segmented, and has room for HCA_MAX_FRAME. Returns 0, -EAGAIN, or -EBADMSG to fail the
     * request.
     */
    int (*transmit_frame)(struct hca_qp *qp, const struct hca_send *send, uint32_t offset,
                          uint8_t *frame, size_t size);

    /* The rest are for peers on this host, and may be NULL. */

    /* Where a QP that was just refused waits; with NULL it tries at every hca_unblock(). */
    struct hca_waitlist *(*waitlist_for)(struct hca_qp *qp);

    /* Whether a live peer has yet to take in what the QP sent, or we to take in its answer. */
    bool (*is_in_transit)(struct hca_qp *qp);

    /* The published state of a peer's QP, or NULL. */
    struct hca_qp_shared *(*peer_qp)(struct hca_route *route, uint32_t qpn);

    /* Returns 0, -EAGAIN if the peer revoked something since the check, or another error. */
    int (*copy)(struct hca_route *route, const struct hca_copy *copy);

    /* Returns once no peer can copy through this key, or this QP; the other is 0. */
    void (*revoke)(struct hca *hca, uint32_t key, uint32_t qpn);

    /* These three are for delegation.h. The first may raise hca.delegations_left. */
    void (*consider_delegating)(struct hca_route *route);
    /*
     * Changes the QP's sequence word from `before` to that with SEQUENCE_BUSY, copies, and changes
     * it to `after`. Returns 1 if it has copied, 0 if the peer has changed the word first, or
     * -ENOSYS.
     */
    int (*place)(struct hca_qp_shared *qp, uint64_t before, uint64_t after, uint8_t *to,
                 const uint8_t *from, size_t length);
    /* For a peer's QP that is in `place`: 1 if it has copied, 0 if it will look first, or -EBUSY.
     */
    int (*has_placed)(struct hca_route *route, const struct hca_qp_shared *peer);
};

/* The owner sets the first four fields, then calls hca_init(). */
struct hca {
    const struct hca_face *face;
    const struct hca_link *link;
    struct hca_key_table keys;
    struct port_counters *counters; /* one for each port */
    double time_scale;              /* multiplies retry timers, unless it is 0 */
    uint64_t least_timeout;         /* no ACK timer is shorter */
    bool never_predicts;            /* see predicted.h */
    uint32_t delegations;           /* so far */
    uint32_t delegations_left;      /* how many requests the owner allows to be delegated */
    bool has_sent_one_sided; /* a small request that the target's program need not poll for */

    struct list runnable;        /* QPs with something to send */
    struct list blocked;         /* QPs that a link held back, and their waitlists */
    struct list owing_acks;      /* QPs with nothing to send but an ACK */
    struct list starting_timers; /* QPs whose timers start at the next hca_advance() */
    struct timers timers;
    const struct hca_qp *last_served;
    uint64_t lone_turns;          /* turns and packets that it has had since any other QP had one */
    uint8_t bounce[WIRE_MAX_MTU]; /* a payload read from guarded memory */
};

void hca_init(struct hca *hca);
void hca_destroy(struct hca *hca);

/*
 * Takes in a packet for a QP, which the owner found by number or multicast group. `path` is the one
 * it arrived on; for a connected QP it may be NULL, if the link vouches for the source. `route` is
 * needed only to copy a payload that comes by reference.
 */
void hca_receive(struct hca_qp *qp, const struct wire_packet *packet, const struct wire_path *path,
                 struct hca_route *route);

/*
 * A shortcut for hca_receive() without a path, which is meant to be inlined for one opcode. If it
 * returns false, the packet still has to go there.
 */
bool hca_receive_predicted(struct hca_qp *qp, const struct wire_packet *packet);

/* A frame as its receive is to hold it, and what the completion says about it. */
struct hca_frame {
    struct iovec pieces[3];
    uint32_t flow_tag;
    uint16_t vlan_tag;
    bool has_good_checksums;
};

/* Takes in a frame for a raw QP. */
void hca_receive_frame(struct hca_qp *qp, const struct hca_frame *frame);

/* Whether hca_receive() would take the packet in. A refusal is counted. */
bool hca_admits(struct hca_qp *qp, const struct wire_packet *packet, const struct wire_path *path);

/* Gives each runnable QP one bounded turn. Returns whether any is still runnable. */
bool hca_run(struct hca *hca);

/* ACKs wait for this call, so that one covers many packets and can travel with a reply. */
void hca_send_owed_acks(struct hca *hca);

static inline void hca_send_acks(struct hca *hca)
{
    if (!list_is_empty(&hca->owing_acks))
        hca_send_owed_acks(hca);
}

/*
 * Starts and fires timers. Returns when it is next needed, or TIME_NEVER. Call hca_run() after it.
 */
uint64_t hca_advance(struct hca *hca, uint64_t now);

static inline bool hca_has_work(const struct hca *hca)
{
    return !list_is_empty(&hca->runnable);
}

static inline void hca_unblock(struct hca *hca)
{
    list_splice(&hca->runnable, &hca->blocked);
}
