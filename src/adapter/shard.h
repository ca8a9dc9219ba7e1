/* A shard: one engine with its links, QPs, thread and lease. See adapter.h for the rules. */
#pragma once

#include "base/favoured_lock.h"
#include "base/intervals.h"
#include "base/lock.h"
#include "hca/qp.h"
#include "link/shm/shm.h"

#include <semaphore.h>

struct adapter;

/* Faces embed this. */
struct shard_qp {
    struct hca_qp hca;
    struct link_flow flow;
    struct list node;        /* among the QPs of its route */
    struct list held_node;   /* see qp_life.c */
    int place;               /* in the tables; or -1 */
    uint16_t local_hash;     /* of its path's GID or LID, as a peer's flow has it for a target */
    uint16_t generation;     /* when the peer was found */
    int awaited_member;      /* a peer that lives, but cannot be met just now; or -1 */
    pid_t ended_peer;        /* the process that its peer was in, once that has ended */
    uint32_t groups;         /* how many multicast groups it is attached to */
    bool is_proxy;           /* for an XRC receive QP of another member */
    bool has_explained_loss; /* of an unreliable message, on its way */
    bool may_hear_at_home;   /* it has moved, and its peer may not have followed: see moves.c */
    bool ignores_own_multicast;
    struct raw_qp *raw;      /* see raw/raw.h */
    struct xrc_relay *relay; /* see xrc/relay.c */
};

/* Something with timers that runs beside the engine: the connection manager, the injector. */
struct shard_service {
    struct list node;
    /* Each may be NULL. After making its next deadline earlier, call shard_deadline_changed(). */
    uint64_t (*advance)(struct shard_service *service, uint64_t now);
    /* A member that we had exchanged packets with is gone. All that it sent has been delivered. */
    void (*member_left)(struct shard_service *service, int member);
    void (*subnet_changed)(struct shard_service *service); /* after the ports' events */
    void (*exiting)(struct shard_service *service);
    bool (*look)(struct shard_service *service); /* see `doorbells`; true if it found work */
};

/* Free entries of a table, oldest first, so that an entry rests before it is used again. */
struct free_queue {
    uint32_t first, last, count;
};

/* See progress.h. */
struct progress {
    sem_t has_started;
    uint64_t wakes_at; /* the thread, at the latest; 0 once it has been kicked */
    atomic_uint lease_heartbeat;
    uint64_t lease_counted_since;
    uint64_t second_look_at; /* at the rings, after a lease; or 0 */
    unsigned polls_since_clock, fruitless_polls;
    uint64_t fruitless_since, nudged_at;
    uint64_t yielded_at, yield_gap;
    bool has_just_yielded;
    unsigned wakes_since_lingering, linger_pause;
    bool has_woken_program; /* during this turn of the thread */
    bool shares_cpu;        /* with a peer that polls */
    bool should_yield;
    bool is_invited; /* to linger in this turn, or the next; the thread's alone */
    uint64_t declines_until, decline_time; /* likewise */
};

/* See watchdog.c. */
struct watchdog {
    struct watchdog_timer {
        struct watch watch;
        struct shard *shard;
    } timers[2];
    bool latest;       /* which of them */
    uint64_t fires_at; /* 0 while it is off */
    uint64_t stretches_at;
    uint64_t lone_at; /* when a request last found it off */
};

/* See delegating.c. */
struct delegating {
    uint64_t asked_at; /* by the engine, last */
    uint32_t delegations_then;
    unsigned streak;
    struct backoff backoff; /* while the watchdog fires too often */
};

struct xrc_state {
    struct list relays; /* those that hold packets */
    struct list proxies, abandoned;
    struct intervals proxy_numbers, entries;
};

/* When a shard next looks for peers' QPs that have moved: see moves.c. */
struct following {
    uint64_t next_try; /* or TIME_NEVER */
    uint64_t delay;
    uint64_t pause_ends; /* 0 between tries */
    bool is_done;        /* this try will be the last */
};

#define GROUP_BUCKETS 256

struct shard {
    struct hca hca;
    struct adapter *adapter;
    struct favoured_lock *_Atomic lock;
    bool is_wide;                        /* whoever has its lock has all shards: see locks.c */
    unsigned index;                      /* among the adapter's */
    struct shard_status *status;         /* in the tables */
    struct private_tables *private;      /* the adapter's */
    void (*posted)(struct shard_qp *qp); /* the face's */
    const void *poller, *polled;         /* the face's: who polled here last, and what */
    struct hca_face engine_face;         /* the face's, but faults may replace a function */
    struct link_owner owner;
    struct progress progress;
    struct watchdog watchdog;
    struct delegating delegating;
    struct link *network;        /* NULL without --net */
    struct injection *injection; /* NULL without faults, capture and strict mode */
    struct list links, services;
    struct shard_service *doorbells; /* if the program posts by stores: each pass looks there */
    struct xrc_state xrc;
    /*
     * In a forked child, a shard of the parent's. Its shared memory is gone: nothing of the
     * engine's may be touched, and objects made on it can only be freed. Reading this needs no
     * lock.
     */
    bool is_inherited;

    bool has_subnet_news;
    struct member member;
    struct random random; /* seeded by the kernel */
    uint32_t home_block;  /* the first block that it held */
    struct free_queue free_places;
    uint32_t qp_count;
    const void *user; /* the thread, or thread domain, whose QPs go here */
    struct following following;
    struct list held_qps;
    struct list groups[GROUP_BUCKETS];
    uint32_t group_count;
    struct shm_link shm;
};

static inline struct shard *shard_of_qp(const struct shard_qp *qp)
{
    return container_of(qp->hca.hca, struct shard, hca);
}

static inline struct favoured_lock *shard_lock(const struct shard *shard)
{
    return atomic_load_explicit(&shard->lock, memory_order_relaxed);
}

static inline struct shard *shard_of_owner(const struct link_owner *owner)
{
    return container_of(owner, struct shard, owner);
}

static inline struct link *link_at(const struct list *node)
{
    return container_of(node, struct link, node);
}

static inline struct shard_service *service_at(const struct list *node)
{
    return container_of(node, struct shard_service, node);
}

static inline void shard_deadline_changed(struct shard *shard)
{
    shard->owner.deadline_changed = true;
}

/* shard.c */

/* Starts a zeroed shard, as the adapter's next. Stop it after a failure too. */
int shard_start(struct shard *shard, struct adapter *adapter, uint64_t seed);
void shard_stop(struct shard *shard);

/* The shard closes the link when it stops. */
void shard_add_link(struct shard *shard, struct link *link);
void shard_add_service(struct shard *shard, struct shard_service *service);

/*
 * Takes in all that has been sent so far to the shards that the caller holds. A face calls it
 * before it changes or destroys a QP or a key: on a card those packets would have arrived before
 * that.
 */
void shard_take_in(struct shard *shard);
void shard_catch_up(struct shard *shard); /* the same for this shard alone */

/* Sends what must not be lost when the process exits. */
void shard_prepare_exit(struct shard *shard);

/* Has the network's requests for a service steered to this shard, or no longer. Calls count. */
void shard_offer_service(struct shard *shard, uint64_t service, bool is_offered);

/* locks.c. All of these keep errno. */

/* Takes the shard's lock. */
void shard_enter(struct shard *shard);

/* The same for an object that may move to another shard. Returns the one that it is on. */
struct shard *shard_enter_at(struct shard *_Atomic const *place);

/* Takes the locks of all the adapter's shards. */
void shard_enter_all(struct shard *shard);

/* Sends what is queued, wakes whoever must carry on, and releases what any of those has taken. */
void shard_leave(struct shard *shard);

/* calls.c */

/* A hint, before posting sends. */
void shard_expect_post(struct shard_qp *qp);

/* After posting sends, or receives to a QP in ERR. */
void shard_post(struct shard *shard, struct shard_qp *qp);

/* The same, after posting just one send: see hca_qp_post(). */
void shard_post_one(struct shard *shard, struct shard_qp *qp, uint32_t index,
                    const struct hca_send *send);

/* For a poll that wants `missing` more completions than it has, which may be 0. */
void shard_poll(struct shard *shard, unsigned missing);

/*
 * shard_leave() after a poll. One that found nothing now and then lets another thread run, and
 * returns true. That may have taken long, so the caller must look again, and then not yield.
 */
bool shard_leave_poll(struct shard *shard, bool found_any);

/* Changes whenever the program polls. */
unsigned shard_poll_count(struct shard *shard);

/* A CQ was armed: the program may stop polling and sleep. */
void shard_expect_sleep(struct shard *shard);

/* An armed CQ has fired: the program will want the lock, and perhaps the thread's CPU. */
static inline void shard_expect_waking(struct shard *shard)
{
    shard->progress.has_woken_program = true;
}

/*
 * progress.c, for a face that runs a shard without a thread. When `owner.watches.epoll` is readable
 * it calls shard_serve(). Each turn starts with shard_receive(), which returns whether more may be
 * waiting, and ends with shard_settle(), which fires timers, flushes, and returns the next
 * deadline.
 */
void shard_serve(struct shard *shard);
bool shard_receive(struct shard *shard);
uint64_t shard_settle(struct shard *shard, uint64_t now);
void shard_flush(struct shard *shard);

/* numbers.c */

/*
 * Makes a QP, and picks its number unless `config` has one. A face that gives a number also gives
 * `config.shared`, which is used if the tables are full. An XRC receive QP's `pd` is its domain.
 */
int shard_qp_create(struct shard *shard, struct shard_qp *qp, struct hca_qp_config config);

/* Finds a QP of this shard whose number the adapter has picked. */
struct shard_qp *shard_qp_find(struct shard *shard, uint32_t qpn);

/* Walks the shard's QPs, from a cursor of 0. NULL after the last. */
struct shard_qp *shard_qp_next(struct shard *shard, uint32_t *cursor);

int shard_srq_add(struct shard *shard, void *srq, uint32_t *number);
void shard_srq_remove(struct shard *shard, uint32_t number);
void *shard_srq_find(struct shard *shard, uint32_t number);

/* qp_life.c */

/* hca_qp_modify(), which also finds the route to the peer. */
int shard_qp_modify(struct shard *shard, struct shard_qp *qp, enum hca_qp_state to,
                    const struct hca_qp_attributes *attributes, uint32_t mask);
void shard_qp_destroy(struct shard *shard, struct shard_qp *qp);

/* route.c */

/*
 * After a change to RTR, while a large job starts: waits a little to meet the peer, without the
 * lock. Once all the job's processes poll, meeting it would take far longer.
 */
void shard_qp_await_peer(struct shard *shard, struct shard_qp *qp);

/* Why a request failed with this status, as far as this process can see. Returns `text`. */
const char *shard_explain_failure(struct shard *shard, struct shard_qp *qp, enum hca_status status,
                                  char *text, size_t size);

/*
 * multicast.c. Attaching twice is harmless. They return 0 or -errno: -EINVAL if not attached. The
 * MLID is 0 on RoCE.
 */
int multicast_attach(struct shard *shard, struct shard_qp *qp, const struct wire_gid *group,
                     uint16_t mlid);
int multicast_detach(struct shard *shard, struct shard_qp *qp, const struct wire_gid *group,
                     uint16_t mlid);
