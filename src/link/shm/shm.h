/*
 * The link between the members of a fabric. Two members meet on a Unix socket, and pass each other
 * their tables and a *pair*: a ring (ring.h), a spill (spill.h) and a gate (gate.h) for each
 * direction. From then on a packet needs no system call, unless its receiver sleeps. The socket
 * stays open, and its hang-up tells of the peer's death. A member reaches itself as it does any
 * other.
 *
 * Beyond link.h, members can read each other's tables and copy each other's memory. Those services
 * are declared here.
 */
#pragma once

#include "base/lock.h"
#include "base/random.h"
#include "fabric/fabric.h"
#include "link/shm/gate.h"
#include "link/shm/spill.h"

/* Our end of a connection to a member. Two members that called at the same moment have two. */
struct shm_peer {
    struct link_peer base;
    struct list node, touched_node, polled_node;
    struct ring_consumer in;
    struct shard_status *status; /* in its tables, once it has said hello */
    bool has_news;               /* we sent it something since the last flush */
    bool may_be_waited;          /* we sent it something since the last nudge */
    bool owes_answer;            /* to the last packet that we sent */
    bool has_said_if_it_copies;
    unsigned heartbeat_seen, heartbeat_excused;
    bool is_marked; /* its ring is parked, or will be at the next review: see parking.c */
    uint32_t consumed_at_review;

    /* See adapter/moves.c. Counts of moves are those of its process. */
    bool is_paused;          /* nothing goes to QPs that have left it, until its ring has drained */
    unsigned moves_followed; /* datagrams for QPs that left it by then go where those are now */
    unsigned moves_at_pause;
    uint32_t sent_at_pause;

    struct watch socket;
    int doorbell;
    unsigned owed_greetings;      /* a bit for each kind that could not be sent yet */
    unsigned shard;               /* which one it is, in its tables */
    struct tables *peeked_tables; /* if we could not wait for its hello */
    struct pair *pair;
    struct gate *our_gate, *its_gate;
    struct spill *our_spill, *its_spill;
    struct peer_pages *pages; /* if it runs with --zero-copy */

    uint32_t stalled_at; /* how far it had consumed when its ring was found full */
    uint64_t stalled_since;
    struct ring_producer out;
};

/* The members that take the packets for a GID, as they were when the fabric's count was `changes`.
 */
struct audience {
    bool is_known;
    unsigned changes;
    struct wire_gid gid;
    uint64_t members[FABRIC_MAX_MEMBERS / 64];
};

#define AUDIENCES 16

/* What a member shows its peers. */
struct shm_identity {
    const struct member *member;
    struct tables *tables;
    unsigned shard;
    int tables_fd, pages_fd; /* the second is -1 without --zero-copy */
    uint64_t pid_namespace;  /* 0 if peers may not copy directly */
    struct lock *peers_lock; /* held round changes of `peers`, so that other shards may walk them */
};

struct shm_link {
    struct link link;
    struct list peers;
    struct list polled;       /* peers whose rings are not parked */
    atomic_bool *unpark_flag; /* ours */
    uint64_t next_review;
    struct list touched;            /* peers that may need a flush or a doorbell */
    struct list strangers;          /* connected, and yet to say hello */
    atomic_bool has_served_sleeper; /* the owner clears this */

    struct shm_identity self;
    bool needs_single_packets;
    uint64_t capture; /* the identity of our capture file, or 0 */

    struct watch listener;
    int spare_descriptor;          /* given up to turn a caller away, when there is no other */
    uint64_t listener_rests_until; /* it ran out of descriptors; otherwise 0 */
    unsigned calls_seen; /* the fabric's count of connections, when we last took up all ours */
    uint64_t congested_since, congested_until, congestion_delay; /* see shm_is_congested() */
    struct random random;

    struct audience audiences[AUDIENCES];
    struct shm_peer *peer_of_member[FABRIC_MAX_MEMBERS];
    struct shm_peer *peer_of_block[FABRIC_BLOCKS];
};

/* Every card is in this group, and so gets all multicast. */
extern const struct wire_gid shm_all_cards;

static inline struct shm_peer *shm_peer_of(const struct link_peer *peer)
{
    return container_of(peer, struct shm_peer, base);
}

static inline struct shm_link *shm_link_of(const struct shm_peer *peer)
{
    return container_of(peer->base.link, struct shm_link, link);
}

static inline struct shm_peer *shm_peer_at(const struct list *node)
{
    return container_of(node, struct shm_peer, node);
}

/* link.c */

/* Readies a zeroed link, which has no peers until it listens. */
void shm_init(struct shm_link *link, struct link_owner *owner);

/* Points a flow that has no path at a peer. */
void shm_connect(struct link_flow *flow, struct shm_peer *peer);

/* Whether a member has sent, or holds back, anything for a link that may be another shard's. */
bool shm_has_mail_from(struct shm_link *link, int member);

/* peers.c */

/* Returns 0 or a negative errno. */
int shm_listen(struct shm_link *link, const struct shm_identity *self, uint64_t seed);

/* These connect if need be. NULL if there is no such member, or while the link is congested. */
struct shm_peer *shm_peer_of_member(struct shm_link *link, int member);
struct shm_peer *shm_peer_of_number(struct shm_link *link, uint32_t number);

/* The member that holds a block of numbers, ourselves included; or -ENOENT. */
int shm_block_owner(const struct shm_link *link, uint32_t block);

/*
 * Linux limits the descriptors that a user has on their way between processes, and a large job
 * reaches that limit as it starts. No new peer can be met then, until the link next advances.
 */
static inline bool shm_is_congested(const struct shm_link *link)
{
    return link->congested_until;
}

/* Takes up the callers that the owner's thread has yet to accept. */
void shm_accept_callers(struct shm_link *link);

bool shm_peer_has_died(const struct shm_peer *peer);

/* The published state of one of its QPs, or NULL. A card's QP numbers lead to none. */
struct hca_qp_shared *shm_peer_qp(const struct shm_peer *peer, uint32_t qpn);

/* Where one of its process's QPs is, or last was. The count is 0 if the QP has not moved. */
struct qp_move shm_peer_move(const struct shm_peer *peer, uint32_t qpn);

/* The member that sends the packets of one of its process's QPs. */
static inline int shm_sender_of(const struct shm_peer *peer, uint32_t qpn)
{
    struct qp_move move = shm_peer_move(peer, qpn);

    return move.count ? (int)move.member : peer->base.member;
}

/* Maps its tables through /proc if it can, since a stopped process says no hello. */
void shm_peek_at_tables(struct shm_peer *peer);

static inline struct tables *shm_peer_tables(const struct shm_peer *peer)
{
    return peer->base.tables ?: peer->peeked_tables;
}

/* greetings.c */

/* Sends a message about XRC now, or returns false. Without a QP it goes as soon as it can. */
bool shm_say_about_qp(struct shm_peer *peer, enum greeting_kind kind, uint32_t qpn, unsigned event);
void shm_say(struct shm_peer *peer, enum greeting_kind kind);

/* Whether both sides have all the other's greetings, so that no packet or copy waits for one. */
static inline bool shm_is_acquainted(const struct shm_peer *peer)
{
    return peer->base.tables && peer->has_said_if_it_copies && !peer->owed_greetings;
}

/* Reads its hello if that has come. A poller can see its packets first. */
void shm_catch_hello(struct shm_peer *peer);

/* From now on, all packets to and from us are single and carry their payload. */
void shm_need_single_packets(struct shm_link *link, uint64_t capture);

/* Whether it writes to the same capture file as we do. */
bool shm_shares_capture(const struct shm_peer *peer);

/* traffic.c */

/* Returns 0 or -EAGAIN. */
int shm_send(struct shm_peer *peer, const struct wire_packet *packet,
             const struct link_envelope *envelope, const struct iovec *pieces, unsigned count);

/*
 * The link's `receive` and `flush`, and a flow's `send`, for an owner that wants them inlined. Its
 * receiver calls shm_receive_from(). Sending does nothing, and is false, unless the packet fits a
 * slot.
 */
typedef void shm_receiver(struct shm_peer *peer, unsigned budget);
bool shm_receive(struct shm_link *link, unsigned budget, shm_receiver *receive);
void shm_receive_from(struct shm_peer *peer, unsigned budget, link_shortcut *shortcut,
                      link_deliver *deliver);
bool shm_send_small(struct link_flow *flow, const struct wire_packet *packet, const void *payload);
void shm_flush(struct link *link);

/* Delivers the answers in its spill whose turn has come. */
void shm_receive_spill(struct shm_peer *peer);

/* Whether a member is done with all that we had sent at `mark`, or with all of it. */
bool shm_has_taken(struct shm_peer *peer, uint32_t mark);

static inline bool shm_has_taken_all(struct shm_peer *peer)
{
    return shm_has_taken(peer, peer->out.produced);
}

/* Sends what is held back, and spins until all has been delivered. False if not by the deadline. */
bool shm_drain(struct shm_peer *peer, uint64_t deadline);

/* Whether a member holds back an ACK for us, to send it with its next packet. */
bool shm_holds_back_ack(const struct shm_link *link, int member);

/* For a poller that finds nothing. Returns whether a peer polls on this CPU, and so cannot answer.
 */
bool shm_nudge(struct shm_link *link, int cpu);

/* Whether it hears no doorbell because its program polls. That may stop at any moment. */
static inline bool shm_relies_on_program(const struct shm_peer *peer)
{
    return atomic_load_explicit(&peer->status->is_leased, memory_order_relaxed) &&
           !atomic_load_explicit(&peer->status->thread_polls, memory_order_relaxed);
}

/*
 * Wakes the threads of the peers that hold a lease, and have yet to take in what we sent. One that
 * is inside a poll is left alone. It is reported once for that poll, so that the caller looks
 * again.
 */
enum shm_lag { SHM_NO_LAG, SHM_WOKEN, SHM_IN_POLL };
enum shm_lag shm_wake_laggards(struct shm_link *link);

/* Asks a peer's thread to poll for a while. */
void shm_invite(struct shm_peer *peer);

/* audience.c */

/* The card that has this GID, or -ENOENT. */
int shm_card_at(struct shm_link *link, const struct wire_gid *gid);
bool shm_is_card(struct shm_link *link, int member);

/* copy.c */

/*
 * Copies to or from a peer's memory, as gate_copy() does. Bytes from `shared_start` to `shared_end`
 * are on its page file. Returns how many bytes needed no system call, or a negative errno.
 */
int shm_copy(struct shm_peer *peer, struct gate_copy *copy, uint64_t shared_start,
             uint64_t shared_end);
