/*
 * The InfiniBand connection manager: the exchanges that connect two QPs (REQ, REP, RTU), part them
 * (DREQ, DREP), and look up a datagram service (SIDR), over a network that loses and repeats.
 *
 * It makes no system call, reads no clock and takes no lock. Its owner serialises all calls, gives
 * it each message that arrives, and calls cm_advance() after any other call and again by the
 * deadline returned. Callbacks must not call back in.
 *
 * The messages are in wire/mad.h. The source for what each one does is Linux's
 * drivers/infiniband/core/cm.c (as of 6.12), whose functions the comments name.
 */
#pragma once

#include "hca/qp.h"
#include "wire/mad.h"

/* Released connections are kept to answer duplicates. Beyond this many, the oldest is freed. */
#define CM_MAX_RELEASED 65536
#define CM_BUCKETS      4096

/* The order matters: setting up, connected, parting, lookups, and then over. */
enum cm_state {
    CM_REQ_SENT,
    CM_REQ_RECEIVED,
    CM_REP_SENT,
    CM_REP_RECEIVED,
    CM_ESTABLISHED,
    CM_DREQ_SENT,
    CM_DREQ_RECEIVED,
    CM_SIDR_SENT,
    CM_SIDR_RECEIVED,
    CM_TIMEWAIT,
    CM_CLOSED,
};

enum cm_event {
    CM_EVENT_REPLY,         /* a REP: ready the QP, then call cm_confirm() or cm_reject() */
    CM_EVENT_ESTABLISHED,   /* on the side that accepted */
    CM_EVENT_REJECTED,      /* a REJ */
    CM_EVENT_UNREACHABLE,   /* no answer came */
    CM_EVENT_DISCONNECTED,  /* once for each connection */
    CM_EVENT_TIMEWAIT_EXIT, /* some time after that: the QP may be used again */
    CM_EVENT_LOOKUP_REPLY,  /* a SIDR_REP, whatever its status */
};

/* Where the other end is. */
struct cm_route {
    struct wire_path path;
    uint64_t guid; /* of our adapter */
    uint64_t peer; /* the owner's name for it: see cm_peer_died() */
};

struct cm_data {
    const void *bytes;
    size_t length;
};

/* What one end tells the other. A lookup has only data; its answer adds the QP number and Q_Key. */
struct cm_offer {
    uint32_t qpn, qkey;
    uint8_t responder_depth, requester_depth;
    uint8_t rnr_retry; /* for the other end's QP */
    bool flow_control, uses_srq;
    uint32_t ece_vendor, ece_options;
    struct cm_data data;
};

/* What only the end that connects decides. */
struct cm_request {
    uint64_t service;
    enum hca_qp_type type; /* HCA_UD asks for a lookup */
    uint16_t mtu;
    uint8_t ack_timeout, retry_count;
    struct cm_offer offer;
};

enum cm_index { CM_BY_ID, CM_BY_REQUEST, CM_BY_PEER_QP, CM_INDEXES };

/* One end of a connection or a lookup. The owner sets `user`, and may read the rest. */
struct cm_connection {
    void *user;
    struct cm *cm;
    struct cm_route route;
    enum cm_state state;
    enum hca_qp_type type;
    uint32_t id, peer_id;
    uint32_t qpn;
    uint64_t service, peer_guid;
    uint64_t transaction; /* of the request */
    uint64_t dreq_transaction;
    struct hca_qp_attributes attributes; /* as agreed so far */
    bool is_passive, has_peer_qp, was_disconnected, is_released;
    bool has_given_up; /* on an answer, after the last retry */

    struct wire_cm last_sent; /* to be sent again */
    uint8_t retries, max_retries;
    uint16_t doubted_refusal; /* its reason, while a retry checks that nobody listens; or 0 */
    uint64_t wait, max_wait;  /* for an answer; it doubles with each retry */
    uint64_t grace;           /* time in which retries are not counted */
    struct timer timer;
    struct list index_nodes[CM_INDEXES], starting_node, released_node;
};

struct cm_owner {
    /* May lose the message. Must not deliver it to this manager before it returns. */
    void (*send)(struct cm *cm, const struct cm_route *route, const struct wire_cm *message);

    /*
     * Offers a new REQ or SIDR_REQ. Returns 0 to take the connection, which must then be released;
     * a wire_cm_reason to refuse it; or -EAGAIN to ignore it until the peer asks again.
     */
    int (*request)(struct cm_connection *connection, const struct wire_cm *message);

    /* `message` is what caused it, or NULL. Not called for a released connection. */
    void (*event)(struct cm_connection *connection, enum cm_event event,
                  const struct wire_cm *message);

    /* For ids and first PSNs, which others should be unable to guess. */
    uint64_t (*random)(struct cm *cm);

    /*
     * Whether a live peer has yet to take in what was sent. Then no retry is counted. May be NULL.
     */
    bool (*is_in_transit)(struct cm *cm, const struct cm_route *route);

    /* Before each try of a request: may set `route.peer`, or skip the try. May be NULL. */
    bool (*aim)(struct cm_connection *connection, const struct wire_cm *request);
};

/* The owner sets the first three fields, then calls cm_init(). */
struct cm {
    const struct cm_owner *owner;
    uint32_t id_base, id_mask; /* an id is the base, with random bits where the mask has ones */

    uint32_t count, released_count;
    struct list indexes[CM_INDEXES][CM_BUCKETS];
    struct list starting; /* connections whose timers start at the next cm_advance() */
    struct list released;
    struct timers timers;
};

void cm_init(struct cm *cm);

/* Frees every connection, and sends nothing. */
void cm_destroy(struct cm *cm);

/* Takes in a message. `route` leads back to its sender. */
void cm_receive(struct cm *cm, const struct cm_route *route, const struct wire_cm *message);

/* Starts and fires timers. Returns when it is next needed, or TIME_NEVER. */
uint64_t cm_advance(struct cm *cm, uint64_t now);

/* Ends every exchange with a peer as if that had released its ends. */
void cm_peer_died(struct cm *cm, uint64_t peer);

/* Rejects or disconnects all that we have with a peer, for an owner that is about to end. */
void cm_part_from(struct cm *cm, uint64_t peer);

/*
 * These return 0, or -EINVAL and change nothing if the state is wrong or the data too long.
 * cm_connect() may also return -ENOMEM.
 */
int cm_connect(struct cm *cm, const struct cm_route *route, const struct cm_request *request,
               struct cm_connection **connection);
int cm_accept(struct cm_connection *connection, const struct cm_offer *offer);
int cm_confirm(struct cm_connection *connection);
int cm_reject(struct cm_connection *connection, enum wire_cm_reason reason, struct cm_data data);

/*
 * Data came before the RTU, which establishes the connection too (Linux's cm_establish()). Returns
 * 0, -EISCONN or -EINVAL.
 */
int cm_data_arrived(struct cm_connection *connection);

/* Asks to disconnect, or agrees to. Does nothing in other states. */
void cm_disconnect(struct cm_connection *connection);

/* Rejects or disconnects, as the state requires. The caller must forget the connection. */
void cm_release(struct cm_connection *connection);

/*
 * The attributes that move the connection's QP to INIT, RTR or RTS. Returns 0, or -EINVAL if they
 * are not known. See Linux's cm_init_qp_init_attr(), cm_init_qp_rtr_attr() and
 * cm_init_qp_rts_attr().
 */
int cm_qp_attributes(const struct cm_connection *connection, enum hca_qp_state state,
                     struct hca_qp_attributes *attributes, uint32_t *mask);
