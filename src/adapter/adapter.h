/* The inside of a host, shared by the files of this folder. */
#pragma once

#include "adapter/net.h"
#include "adapter/shard.h"
#include "base/favoured_lock.h"
#include "base/intervals.h"
#include "link/shm/gate.h"
#include "link/shm/spill.h"
#include "memory/page_file.h"

#include <pthread.h>
#include <semaphore.h>

#define MAX_HELD_BLOCKS (TABLES_MAX_NUMBERS >> FABRIC_BLOCK_BITS)
#define BLOCK_SIZE      (1U << FABRIC_BLOCK_BITS)

/* As a way's max_burst: no more than the smallest MTU, so that there are no runs. */
#define SINGLE_PACKETS 256

/* What a process publishes to its peers. Changing this or a ring means a new FABRIC_LAYOUT. */
struct tables {
    /* A robust mutex that the progress thread holds: the kernel marks it on death and on exec. */
    pthread_mutex_t life;
    _Alignas(16) uint64_t cookie; /* at one place, though a mutex's size differs by libc */
    struct hca_key_cipher cipher;
    atomic_uint revocations;

    _Alignas(2 * CACHE_LINE) atomic_bool needs_doorbell; /* nobody is polling */
    atomic_bool is_leased; /* if so, it looks at its rings again a while after the lease ends */
    _Alignas(2 * CACHE_LINE) atomic_uint heartbeat; /* counts polls twice: odd during one */
    atomic_int cpu;                                 /* where it last polled in vain */

    _Alignas(2 * CACHE_LINE) uint8_t block_places[FABRIC_BLOCKS]; /* in `qps`, from 1; or 0 */
    struct hca_qp_shared qps[TABLES_MAX_NUMBERS];
    struct hca_key keys[TABLES_MAX_KEYS];

    /* For `softhca ps`. */
    uint64_t number_uses; /* the address of numbers.uses */
    uint32_t keys_used;
    struct census census;
};

/* What two processes share. The one that connected sends in ring 0, and copies through gate 0. */
struct pair {
    struct gate gates[2];
    struct ring rings[2];
    atomic_bool is_tapped; /* by either side: see tap.h */
    uint64_t captures[2];  /* the identity of each side's capture, or 0 */
    struct spill spills[2];
};

/* Those that are owed leave in this order. */
enum greeting_kind {
    GREETING_HELLO = 1,
    GREETING_SHARES_PAGES, /* with the page file */
    GREETING_CAN_COPY,
    GREETING_CANNOT_COPY,
    GREETING_SPILLED,
    GREETING_XRC_CLOSED, /* the last handle to a QP of the receiver's */
    GREETING_XRC_EVENT,
};

/* Our end of a connection to a member, which may be ourselves. */
struct peer {
    struct hca_route route;
    struct adapter *adapter;
    struct list node, touched_node;
    struct ring_consumer in;
    bool has_news;      /* we sent it something since the last flush */
    bool may_be_waited; /* we sent it something since the last nudge */
    bool owes_answer;   /* to the last packet that we sent */
    unsigned heartbeat_seen;

    int member; /* -1 until it says */
    pid_t process;
    struct host_watch socket;
    int doorbell;
    bool has_said_if_it_copies;
    unsigned owed_greetings; /* a bit for each kind that could not be sent yet */
    struct pair *pair;
    struct tables *tables;        /* NULL until it says hello */
    struct tables *peeked_tables; /* the same, if we could not wait for that */
    struct hca_key_table keys;
    struct gate *our_gate, *its_gate;
    struct spill *our_spill, *its_spill;
    struct peer_pages *pages; /* if it runs with --zero-copy */
    struct list qps;          /* ours that are connected to it */
    struct hca_waitlist line; /* ours that wait for room in its ring */

    uint32_t stalled_at; /* how far it had consumed when its ring was found full */
    uint64_t stalled_since;
    struct ring_producer out;
};

/* An earlier life of a QP number, whose last requests a member may yet answer. */
struct past_life {
    bool is_unanswered;
    uint16_t member;
    uint32_t peer_qpn, last_sent;
};

/* QP and SRQ numbers. A *place* is an index into tables.qps. */
struct numbers {
    struct number_use {
        struct shard_qp *qp;
        void *srq;
        struct past_life past;
    } * uses;
    uint32_t *free_places; /* a queue, so that a number rests before it is used again */
    uint32_t free_first, free_count;
    uint32_t block_count;
    uint16_t blocks[MAX_HELD_BLOCKS];
};

struct key_slots {
    uint32_t used;                              /* slots ever handed out */
    uint32_t free_first, free_last, free_count; /* a queue through hca_key.handle */
};

struct progress {
    int epoll, doorbell;
    sem_t has_started;
    unsigned unwatches;
    bool deadline_changed;
    uint64_t wakes_at;     /* the thread, at the latest; 0 once it has been kicked */
    atomic_bool is_leased; /* the program polls, and the thread only checks that it still does */
    atomic_uint lease_heartbeat;
    atomic_bool has_served_sleeper; /* since the thread last looked */
    uint64_t lease_counted_since;
    uint64_t second_look_at; /* at the rings, after a lease; or 0 */
    unsigned polls_since_clock, fruitless_polls;
    uint64_t fruitless_since, nudged_at;
    bool shares_cpu; /* with a peer that polls */
    bool should_yield;
};

/* The members of a multicast group that we sent to lately. */
struct audience {
    bool is_known;
    unsigned changes; /* the fabric's count when they were listed */
    uint64_t first_cell;
    uint64_t members[FABRIC_MAX_MEMBERS / 64];
};

struct xrc_state {
    struct list relays; /* those that hold packets */
    struct list proxies, abandoned;
    struct intervals proxy_numbers, entries;
};

#define GROUP_BUCKETS 256
#define AUDIENCES     16

struct adapter {
    struct shard shard;
    struct hca_face engine_face;
    struct tables *tables;
    int tables_fd;
    uint64_t pid_namespace; /* 0 if peers may not copy directly */
    struct progress progress;
    struct numbers numbers;
    struct key_slots key_slots;
    struct page_file pages;                      /* for --zero-copy; otherwise its fd is -1 */
    struct intervals shared_pages, shared_slots; /* of the regions that are on it */
    struct net *net;                             /* NULL without --net */
    struct tap *tap;                             /* NULL without faults, capture and strict mode */

    struct host_watch listener;
    int spare_descriptor; /* given up to turn a caller away, when there is no other */
    bool listener_rests;  /* it ran out of descriptors */
    struct list peers;
    struct list strangers; /* connected, and yet to say hello */
    struct list touched;   /* peers that may need a flush or a doorbell */
    uint64_t retry_at;     /* when something that was held back should be tried again */
    uint64_t congested_since, congested_until, congestion_delay; /* see peers_are_congested() */
    unsigned calls_seen;   /* the fabric's count of connections, when we last took up all ours */
    struct peer *refusing; /* whose ring has just refused a datagram */
    struct list held_qps;
    struct xrc_state xrc;
    struct list groups[GROUP_BUCKETS];
    uint32_t group_count;
    struct audience audiences[AUDIENCES];
    struct peer *peer_of_member[FABRIC_MAX_MEMBERS];
    struct peer *peer_of_block[FABRIC_BLOCKS];
};

extern struct favoured_lock host_lock;

static inline struct adapter *adapter_of(struct shard *shard)
{
    return container_of(shard, struct adapter, shard);
}

static inline struct adapter *adapter_of_qp(const struct shard_qp *qp)
{
    return container_of(qp->hca.hca, struct adapter, shard.hca);
}

/* Where a number's entry is among a process's, or -1. */
static inline int place_of_number(const struct tables *tables, uint32_t number)
{
    unsigned place = tables->block_places[(number & WIRE_24_BITS) >> FABRIC_BLOCK_BITS];

    return place - 1 < MAX_HELD_BLOCKS ? (int)((place - 1) * BLOCK_SIZE + number % BLOCK_SIZE) : -1;
}

/* numbers.c */
int numbers_init(struct adapter *adapter);
void numbers_destroy(struct adapter *adapter);
void numbers_release(struct adapter *adapter, uint32_t number);
void shard_qp_prepare(struct shard_qp *qp); /* all but its engine */

/* Take over a dead member's block, and then a QP in it. Each returns 0 or a negative errno. */
int numbers_adopt_block(struct adapter *adapter, uint32_t block);
int numbers_adopt_qp(struct adapter *adapter, struct shard_qp *qp, struct hca_qp_shared *old);

/* qp_life.c */
void qp_send_last_answers(struct shard_qp *qp);
void qp_salvage_acks(struct shard_qp *qp); /* one that has a peer */
void qps_release_held(struct adapter *adapter);

/* thread.c */
int progress_init(struct adapter *adapter);
int progress_start(struct adapter *adapter);

/* progress.c */
void progress_retry_at(struct adapter *adapter, uint64_t deadline);

/* peers.c */
int peers_listen(struct adapter *adapter);
void peers_catch_up(struct adapter *adapter); /* with callers that the thread has yet to accept */
struct peer *peer_of_member(struct adapter *adapter, int member);
struct peer *peer_of_number(struct adapter *adapter, uint32_t number);
int peer_admit(struct peer *stranger, int member, int pair_fd);
bool peer_may_be_knocking(const struct peer *peer);
bool peer_has_died(const struct peer *peer);
struct hca_qp_shared *peer_find_qp(const struct peer *peer, uint32_t qpn);

/* Maps its tables through /proc if it can, since a stopped process says no hello. */
void peer_peek_at_tables(struct peer *peer);

static inline struct tables *peer_tables(const struct peer *peer)
{
    return peer->tables ?: peer->peeked_tables;
}

/*
 * Linux limits the descriptors that a user has on their way between processes, and a large job
 * reaches that limit as it starts. Until the next peers_retry(), no new peer is found then.
 */
static inline bool peers_are_congested(const struct adapter *adapter)
{
    return adapter->congested_until;
}

void peers_retry_later(struct adapter *adapter);
void peers_retry(struct adapter *adapter, uint64_t now);

/* greetings.c */
int peer_say_hello_first(struct peer *peer, int pair_fd);
void peer_say(struct peer *peer, enum greeting_kind kind); /* now, or as soon as it can */
void peer_say_what_is_owed(struct peer *peer);
bool peer_say_about_qp(struct peer *peer, enum greeting_kind kind, uint32_t qpn,
                       unsigned event);    /* now, or false */
int peer_read_greeting(struct peer *peer); /* -EAGAIN if there is none */
void peer_catch_hello(struct peer *peer);  /* a poller can see its packets before that is read */
void peer_stop_copying(struct peer *peer);

/* traffic.c */
int peer_send(struct peer *peer, const struct wire_packet *packet,
              const struct ring_envelope *envelope, const struct iovec *pieces, unsigned count);
void peer_note_sent(struct peer *peer, const struct wire_packet *packet); /* as that does */
bool peer_is_worth_waiting_for(struct peer *peer);
unsigned peer_receive(struct peer *peer, unsigned budget);
void peer_receive_all(struct peer *peer); /* that it has sent so far, the spill included */
bool peers_receive(struct adapter *adapter, unsigned budget);
void peers_flush(struct adapter *adapter);
bool peers_nudge(struct adapter *adapter, int cpu);

/* route.c */
extern const struct hca_link host_link;
void route_qp(struct shard_qp *qp);
void route_forget(struct shard_qp *qp);
ring_deliver route_from_peer;

/* Hands a packet that came with its path, from a member or (-1) the network, to whom it is for. */
void route_inbound(struct adapter *adapter, const struct wire_packet *packet,
                   const struct wire_path *path, int member);

/* multicast.c */
void multicast_init(struct adapter *adapter);
int multicast_send(struct adapter *adapter, const struct wire_path *path,
                   const struct wire_packet *packet, const struct iovec *pieces, unsigned count);
void multicast_deliver(struct adapter *adapter, const struct wire_packet *packet,
                       const struct wire_path *path);
void multicast_forget_members(struct adapter *adapter);

/* key_slots.c: walks a region's windows, from a cursor of 0. NULL after the last. */
struct hca_key *key_next_window(struct adapter *adapter, const struct hca_key *region,
                                uint32_t *cursor);
