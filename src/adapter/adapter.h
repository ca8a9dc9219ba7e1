/*
 * The adapter puts the layers together for a *face*: the verbs library of a process, or a card.
 *
 * An adapter has what all of a face's objects share: its ports, its place in a fabric, the tables
 * that it publishes, and its keys. It has one or more *shards* (shard.h). A shard is one engine
 * with its links, its QPs, its progress thread and its lease, and is a member of the fabric by
 * itself. Each draws QP numbers from blocks of its own, so a number leads to a ring. What exists
 * once in an adapter runs on its first shard: QP1 with the connection manager, and the watch on the
 * interface.
 *
 * Invariants:
 *   - A packet is delivered only under its QP's lock, and never inside the call that sent it.
 *   - Nothing of an earlier life of a QP reaches a later one (qp_life.c).
 *   - When a key has been withdrawn, no peer can copy through it any more (adapter_revoke()).
 *
 * Each shard has a lock, which covers it and the face's queues that are on it. The program's
 * threads take it to post and poll (calls.c), and the progress thread when nobody polls (thread.c).
 * Whatever the shards have in common may be read under any one lock, and is changed under all: so
 * are keys, ports and numbers, and so objects are made and destroyed. locks.c has the order. A card
 * has one thread, and so no lock.
 *
 * Only process.c knows that a process has one adapter. The connection manager's ids (cm/) and the
 * pins of registered memory (regions.c) belong to that one.
 */
#pragma once

#include "adapter/shard.h"
#include "mad/gsi.h"
#include "memory/page_file.h"
#include "node/devices.h"

/* A face's hold on an XRC receive QP, which any process may have open, and so no face embeds. */
struct xrc_handle {
    struct xrc_entry *entry;
    struct list node;
};

struct adapter_face {
    struct hca_face hca;
    void (*port_changed)(struct adapter *adapter, const struct port *port);

    /* The rest are needed only by a face that has the feature. */

    void (*port_event)(struct adapter *adapter, const struct port *port, enum port_event event);
    void (*started)(struct shard *shard); /* the first, of a process */
    void (*posted)(struct shard_qp *qp);  /* runs at the start of shard_post() */
    void (*stale_region)(uint32_t key);   /* takes the place of the line in the log */
    void (*region_leaves)(const struct hca_key *region); /* just before its pages are taken */
    void (*xrc_event)(struct xrc_handle *handle, enum hca_event event);

    /*
     * A face that has these sees all data as single packets. The first returns false to keep one
     * from the QP. The second returns 0, -EAGAIN to refuse one, or -ECANCELED to lose it.
     */
    bool (*arriving)(struct shard_qp *qp, const struct wire_packet *packet);
    int (*departing)(struct shard_qp *qp, const struct wire_packet *packet);

    /* Gives back a receive that an XRC responder has claimed, and will not complete. */
    void (*abandon_receive)(struct hca_qp *qp, uint32_t srq_number, uint32_t index);

    /* An injected failure of a device, or its CQs or SRQs: all, or those that a QP uses. */
    void (*break_down)(struct shard *shard, unsigned fault_kind, unsigned device, uint32_t qpn);

    /* A card sends its QPs' packets as frames, and takes in frames. */
    link_send *transmit;
    void (*receive_frame)(struct adapter *adapter, const uint8_t *frame, size_t size);
};

/* What the face gives. All that it points to must outlive the adapter. */
struct adapter_config {
    const struct adapter_face *face;
    const struct settings *settings;
    const struct hca_memory *memory_kinds;
    struct port *ports[MAX_DEVICES];
    unsigned port_count;
    struct favoured_lock *locks; /* MAX_SHARDS; with NULL no thread is started: see shard_serve() */
    bool is_card;
    bool joins_fabric;
};

/* An earlier life of a QP number, whose last requests a member may yet answer. */
struct past_life {
    bool is_unanswered, may_hear_at_home;
    uint16_t member;
    uint8_t shard; /* whose ring `last_sent` is about */
    uint32_t peer_qpn, last_sent;
};

/* What has a *place*, which is an index into tables.qps. */
struct number_use {
    struct shard *shard; /* where the QP is, or last was */
    struct shard_qp *qp;
    void *srq;
    struct past_life past;
    uint32_t next_free;
};

/* What only this process needs to know of its tables' entries. Sparse, like the tables. */
struct private_tables {
    struct number_use numbers[TABLES_MAX_NUMBERS];
    uint8_t block_places[FABRIC_BLOCKS]; /* as in the tables */
    uint16_t blocks[TABLES_MAX_BLOCKS];
    struct shard *block_holders[TABLES_MAX_BLOCKS];
    union {
        void *object;
        uint32_t next_free; /* from 1 */
    } queues[TABLES_MAX_QUEUES];
};

struct adapter {
    struct adapter_config config;
    struct fabric fabric;
    struct tables *tables;
    struct private_tables *private;
    int tables_fd;
    uint64_t pid_namespace; /* 0 if peers may not copy directly */

    struct shard *shards[MAX_SHARDS];
    atomic_uint shard_count;
    bool is_full;           /* no more shards can be started */
    bool is_whole;          /* one thread holds all locks */
    bool is_united;         /* the shards have one lock between them, for good */
    struct lock peers_lock; /* for walking another shard's peers; no lock is taken after it */

    struct free_queue free_keys;        /* through hca_key.handle */
    uint32_t first_free_queue;          /* from 1 */
    unsigned max_groups, max_group_qps; /* of multicast; a face may lower them */

    struct page_file pages;                      /* for --zero-copy; otherwise its fd is -1 */
    struct intervals shared_pages, shared_slots; /* of the regions that are on it */

    unsigned subnet_changes; /* the subnet's count, when we last followed it */
    struct watch interface;  /* for the kernel's news of addresses */
    struct gsi gsi;
    struct shard_qp management_qps[MAX_DEVICES];
    struct management *management; /* NULL on RoCE */
    struct raw_segment *segment;   /* NULL while there is no raw packet QP */

    struct port_counters own_counters; /* of a card that is on no fabric */
    struct list node;                  /* for process.c */
};

#define ADAPTER_MAX_GROUPS    8192
#define ADAPTER_MAX_GROUP_QPS 248

/* Whether QP1 and the connection manager are on this shard. A card's are in its guest. */
static inline bool shard_has_management(const struct shard *shard)
{
    return shard == shard->adapter->shards[0] && !shard->adapter->config.is_card;
}

/* The first and the next of the shards that the holder of `shard` has. NULL after the last. */
static inline struct shard *first_held(struct shard *shard)
{
    return shard->is_wide ? shard->adapter->shards[0] : shard;
}

static inline struct shard *next_held(const struct shard *held)
{
    unsigned next = held->index + 1;

    return held->is_wide && next < held->adapter->shard_count ? held->adapter->shards[next] : NULL;
}

#define shards_held_for_each(held, any)                                                            \
    for (struct shard * (held) = first_held(any); (held); (held) = next_held(held))

/* adapter.c */

/* Starts an adapter with one shard. Returns 0 or a negative errno, and logs why. */
int adapter_create(const struct adapter_config *config, struct adapter **adapter);

/* For one that has no thread and no QPs. */
void adapter_destroy(struct adapter *adapter);

/* Starts one more shard, which the caller then holds. Returns 0 or a negative errno. After a
 * failure there can be no more. */
int adapter_add_shard(struct adapter *adapter, struct shard **shard);

/* Counts a change of a port's state, and tells the face. It may be news to every member alike. */
void adapter_port_changed(struct adapter *adapter, const struct port *port, bool is_news_to_all);

/* Walks the connections of all shards, from NULL to NULL. Needs all locks, or `peers_lock`. */
struct shm_peer *adapter_next_peer(struct adapter *adapter, const struct shm_peer *peer);

/* Returns once no peer can copy through a key, or through a QP; the other is 0. Any lock will do.
 */
void adapter_revoke(struct adapter *adapter, uint32_t key, uint32_t qpn);

/* locks.c */

/* For the holder of the first shard: takes the others. Pass the result to adapter_narrow(). */
bool adapter_widen(struct adapter *adapter);
void adapter_narrow(struct adapter *adapter, bool was_widened);

/*
 * For the holder of the first shard: from now on its lock covers all shards, and there will be no
 * more. This is for a feature that lets one shard's traffic change what another's uses.
 */
void adapter_unite(struct adapter *adapter);

/* placement.c */

/* The shard for a new QP of this thread or thread domain. It may start one. Needs all locks. */
struct shard *adapter_shard_for(struct adapter *adapter, const void *user);

/* `wanted`, unless that has no QP number left and another has. */
struct shard *adapter_shard_with_number(struct shard *wanted);

/* The shard to which a thread may move its QPs from a contended one, or NULL. */
struct shard *adapter_refuge_for(struct shard *contended, const void *user);

/* moves.c */

/*
 * Moves QPs of one shard to a later one, all or none. Returns 0; -EAGAIN if traffic or a meeting is
 * in the way just now; or another negative errno. Needs all locks.
 */
int shard_move_qps(struct shard *from, struct shard *to, struct shard_qp **qps, size_t count);

/* Whether a QP is of a kind that can move, and has not done so before. */
bool shard_qp_may_move(const struct shard_qp *qp);

/* interface.c: keeps the first device in step with the host's interface. */
int interface_watch(struct adapter *adapter);
void interface_follow(struct adapter *adapter); /* looks at it now */
void interface_tell_network(struct shard *shard);

/* subnet.c: for InfiniBand. */

/* Takes in the subnet's changes, if there are any, and raises their events. Needs the first shard.
 */
void adapter_follow_subnet(struct adapter *adapter);

/* That does this for all QPs whose numbers the adapter has picked. */
void shard_qp_follow_subnet(struct shard_qp *qp);

/* The port that a unicast packet is for, or NULL: see port_takes(). */
const struct port *adapter_port_taking(const struct adapter *adapter, struct wire_path *arrival);

/* key_slots.c */

/* A key entry, not yet valid, with `kind` and a fresh `key`; NULL if there is none left. */
struct hca_key *shard_key_create(struct shard *shard, enum hca_key_kind kind);
void shard_key_destroy(struct shard *shard, struct hca_key *key); /* withdraws it first */

/* Walks a region's windows, from a cursor of 0. NULL after the last. */
struct hca_key *key_next_window(struct adapter *adapter, const struct hca_key *region,
                                uint32_t *cursor);

/* queues.c: CQs and SRQs, for `softhca ps` and fault rules. These need the first shard alone. */

/* The gauges' `number` is a new one, from 1. The face's limits must keep to TABLES_MAX_QUEUES. */
struct queue_gauges *adapter_add_queue(struct adapter *adapter, enum queue_kind kind, unsigned port,
                                       void *object);
void adapter_remove_queue(struct adapter *adapter, struct queue_gauges *gauges);

/* The object with this number, or NULL. */
void *adapter_find_queue(struct adapter *adapter, enum queue_kind kind, uint32_t number);

/* Walks the objects of a kind on a port, from a cursor of 0. NULL after the last. */
void *adapter_next_queue(struct adapter *adapter, enum queue_kind kind, unsigned port,
                         uint32_t *cursor);

/* regions.c */

struct pin;

void regions_init(struct adapter *adapter);

/* Makes a filled region valid, and starts its pin if it has one. End that once it is withdrawn. */
void shard_region_publish(struct shard *shard, struct hca_key *key, struct pin *pin,
                          bool is_writable);

/* zero_copy.c */

/* Moves a filled region's whole pages onto the page file, if they can go there. */
void zero_copy_share(struct adapter *adapter, struct hca_key *key);

/* After the gates have revoked `key`, or with 0 a QP. Makes private what must be. */
void zero_copy_revoke(struct adapter *adapter, uint32_t key, bool a_copy_is_stopped);

/* Makes pages private that the program is about to unmap or move. No peer may be copying there. */
void zero_copy_withdraw(struct adapter *adapter, uintptr_t start, uintptr_t end,
                        bool as_one_mapping);

struct range {
    uintptr_t start, end;
};

/* The whole pages of a region, ours or a peer's. */
struct range zero_copy_pages_of(const struct hca_key *key);

/* process.c */

/*
 * Enters the first shard of this process's adapter, and returns it. Starts the adapter if there is
 * none. On failure returns NULL with errno, unlocked.
 */
struct shard *process_open_shard(const struct adapter_face *face);

/*
 * Takes all locks for a call that the program may make anywhere: fork(), exit(), munmap(). Returns
 * a bit for each that it took. It skips one that this thread holds already, or whose holder is
 * stuck: that one then waits for a lock of the caller's allocator. Either way the engines stand
 * still until the intrusion ends.
 */
uint32_t adapter_intrude(void);
void adapter_end_intrusion(uint32_t taken);

/* Whether a card of this process's fabric has the address. Needs no lock. */
bool process_sees_card(const struct wire_gid *gid);

/* NULL while it has no adapter. */
const struct node_table *process_nodes(void);

/* Whether a node of this process's fabric has shown the address. Needs no lock. */
bool process_sees_node(const struct wire_gid *gid);

/* xrc/: an SRQ's number leads to its shard, as a QP's does. */

/* Creating returns the QP's number. Opening returns 0, or -EINVAL if the domain has no such QP. */
int xrc_create(struct shard *shard, struct xrc_handle *handle, struct hca_qp_config config);
int xrc_open(struct shard *shard, struct xrc_handle *handle, uint32_t qpn, uint32_t domain);
void xrc_close(struct shard *shard, struct xrc_handle *handle);

/*
 * Finds the QP, or a proxy that can be queried and modified until the lock is released. This and
 * opening return -EAGAIN while its process has yet to answer: release the lock, and ask again.
 */
int xrc_find(struct shard *shard, const struct xrc_handle *handle, struct shard_qp **qp);

/* Passes an engine's event to every handle of the QP, in whichever process. */
void xrc_raise(struct shard_qp *qp, enum hca_event event);
