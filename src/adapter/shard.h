/*
 * The adapter that lives in this process: one engine for all its devices, the links, and the thread
 * that keeps it going. One lock covers all of it and the face's objects; every function that takes
 * a host needs that lock, except where it says otherwise.
 */
#pragma once

#include "adapter/census.h"
#include "adapter/devices.h"
#include "base/lock.h"
#include "base/random.h"
#include "fabric/fabric.h"
#include "hca/qp.h"

/* Numbers are claimed in blocks, so the top bits of one lead to its process. */
#define FABRIC_BLOCK_BITS  10
#define FABRIC_BLOCKS      (1U << (24 - FABRIC_BLOCK_BITS))
#define TABLES_MAX_NUMBERS (192U << FABRIC_BLOCK_BITS) /* QPs and XRC SRQs together */
#define TABLES_MAX_KEYS    (1U << 20)                  /* regions and windows together */

struct shard;
struct peer;
struct pin;

/* Faces embed this. */
struct shard_qp {
    struct hca_qp hca;
    struct peer *peer;                /* of a connected QP, if it is on this host */
    uint16_t local_hash, remote_hash; /* of its path's GIDs */
    uint16_t generation;              /* when the peer was found */
    struct net_peer *net_peer;        /* or if it is on the network */
    uint32_t last_sent;               /* its place in the ring to that peer */
    bool has_sent;                    /* a request to it, in this life */
    bool lacks_connection;            /* that peer lives, but cannot be met just now */
    uint16_t awaited_member;          /* if so */
    struct peer *spills_to;           /* stands for `peer` while the last answers go to its spill */
    struct list held_node;            /* see qp_life.c */
    uint32_t excused_for, excused_until; /* how long unread packets may excuse a timeout */
    pid_t ended_peer;                    /* the process that its peer was in, once that has ended */
    bool has_lost_peer;                  /* so a greeting may never come */
    uint32_t groups;                     /* how many multicast groups it is attached to */
    struct list node;                    /* among the QPs of its peer */
    struct xrc_relay *relay;             /* see xrc_relay.c */
    bool is_proxy;                       /* for an XRC receive QP of another process */
};

/* A face's hold on an XRC receive QP, which any process may have open, and so no face embeds. */
struct xrc_handle {
    struct xrc_entry *entry;
    struct list node;
};

/* Something that rides along with the engine: the connection manager, the network. */
struct shard_service {
    struct list node;
    /* Each may be NULL. They run with the lock held, on any thread. */
    void (*receive_gsi)(struct shard_service *service, const struct wire_packet *packet,
                        const struct wire_path *path, int member /* -1: from the network */);
    /* Returns its next deadline. After making that earlier, call shard_deadline_changed(). */
    uint64_t (*advance)(struct shard_service *service, uint64_t now);
    /* A member that we had exchanged packets with is gone; all that it sent has been delivered. */
    void (*member_left)(struct shard_service *service, int member);
    void (*exiting)(struct shard_service *service);
};

/* A descriptor for the progress thread to watch. */
struct host_watch {
    int fd;
    void (*ready)(struct shard *shard, struct host_watch *watch);
};

/* What a face gives the host. */
struct adapter_face {
    struct hca_face hca; /* the host supplies translate, copy_guarded and is_writable */
    void (*port_changed)(unsigned device, bool is_up);
    void (*posted)(struct shard_qp *qp); /* may be NULL; runs at the start of shard_post() */
    void (*gids_changed)(unsigned device);
    void (*stale_region)(uint32_t key); /* may be NULL; takes the place of the line in the log */
    void (*xrc_event)(struct xrc_handle *handle, enum hca_event event);
    /* Gives back a receive that an XRC responder has claimed, and will not complete. */
    void (*abandon_receive)(struct hca_qp *qp, uint32_t srq_number, uint32_t index);
    /* An injected failure of a device, or its CQs or SRQs: all, or those that a QP uses. */
    void (*break_down)(struct shard *shard, unsigned fault_kind, unsigned device, uint32_t qpn);
};

struct shard {
    struct hca hca;
    const struct adapter_face *face;
    const struct settings *settings;
    struct fabric fabric;
    struct census *census;
    unsigned max_groups, max_group_qps; /* a face may lower them */
    struct random random;               /* seeded by the kernel */
    uint32_t home_block;                /* a block that it holds as long as it lives */
    /*
     * In a forked child, the parent's host. Its shared memory is gone: nothing of the engine's may
     * be touched, and objects made on it can only be freed. Reading this needs no lock.
     */
    bool is_inherited;
    struct list services;
};

/*
 * Takes the lock and returns this process's host. Starts one if there is none: that joins the
 * fabric and starts the thread. On failure returns NULL with errno, unlocked.
 */
struct shard *shard_open(const struct adapter_face *face);

/* Leaving sends what is queued, and wakes whoever must carry on. Both keep errno. */
void shard_enter(struct shard *shard);
void shard_leave(struct shard *shard);

/*
 * Takes the lock for a call that the program may make anywhere: fork(), exit(), munmap(). Returns
 * false if this thread holds it already, or if its holder is stuck: that one then waits for a lock
 * of the caller's allocator. Either way the engine stands still until the intrusion ends.
 */
bool adapter_intrude(void);
void adapter_end_intrusion(bool has_lock);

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
 * returns true: that may have taken long, so the caller must look again, and then not yield.
 */
bool shard_leave_poll(struct shard *shard, bool found_any);

/* Changes whenever the program polls. */
unsigned shard_poll_count(struct shard *shard);

/* A CQ was armed: the program may stop polling and sleep. */
void shard_expect_sleep(struct shard *shard);

/*
 * Takes in all that has been sent to this process so far. A face calls it before it changes or
 * destroys a QP or a key: on a card those packets would have arrived before the change.
 */
void shard_take_in(struct shard *shard);

/* QPs. The host picks `config.qpn`, `shared` and `port_mtu`. An XRC receive QP's `pd` is its
 * domain. */
int shard_qp_create(struct shard *shard, struct shard_qp *qp, struct hca_qp_config config);
void shard_qp_destroy(struct shard *shard, struct shard_qp *qp);
struct shard_qp *shard_qp_find(struct shard *shard, uint32_t qpn);

/* Walks all QPs, from a cursor of 0. NULL after the last. */
struct shard_qp *shard_qp_next(struct shard *shard, uint32_t *cursor);

/* hca_qp_modify(), and then finds the way to the peer. */
int shard_qp_modify(struct shard *shard, struct shard_qp *qp, enum hca_qp_state to,
                    const struct hca_qp_attributes *attributes, uint32_t mask);

/*
 * After a change to RTR, while a large job starts: waits a little for the way to the peer, without
 * the lock. Once all the job's processes poll, it would take far longer to come.
 */
void shard_qp_await_peer(struct shard *shard, struct shard_qp *qp);

/* Why a request failed with this status, as far as this host can see. Returns `text`. */
const char *shard_explain_failure(struct shard *shard, struct shard_qp *qp, enum hca_status status,
                                  char *text, size_t size);

/* XRC. An SRQ's number leads to its process, as a QP's does. */
int shard_srq_add(struct shard *shard, void *srq, uint32_t *number);
void shard_srq_remove(struct shard *shard, uint32_t number);
void *shard_srq_find(struct shard *shard, uint32_t number);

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

/* A key entry, not yet valid, with `kind` and a fresh `key`; NULL if there is none left. */
struct hca_key *shard_key_create(struct shard *shard, enum hca_key_kind kind);
void shard_key_destroy(struct shard *shard, struct hca_key *key); /* withdraws it first */

/* Makes a filled region valid, and starts its pin if it has one. End that once it is withdrawn. */
void shard_region_publish(struct shard *shard, struct hca_key *key, struct pin *pin,
                          bool is_writable);

/* Multicast. Attaching twice is harmless. Return 0 or -errno: -EINVAL if not attached. */
#define ADAPTER_MAX_GROUPS    8192
#define ADAPTER_MAX_GROUP_QPS 248
int multicast_attach(struct shard *shard, struct shard_qp *qp, const struct wire_gid *group);
int multicast_detach(struct shard *shard, struct shard_qp *qp, const struct wire_gid *group);

/* Services. */
void shard_add_service(struct shard *shard, struct shard_service *service);
void shard_deadline_changed(struct shard *shard);
int host_watch(struct shard *shard, struct host_watch *watch);
void host_unwatch(struct shard *shard, struct host_watch *watch);

/* The member that holds a block of numbers, ourselves included; or -ENOENT. */
int host_block_owner(struct shard *shard, uint32_t block);

/* Whether packets on a path go by the network. To a group they may go by shared memory as well. */
bool host_sends_by_network(const struct shard *shard, const struct wire_path *path);

/* Whether another member has --net. What comes from the network is not for any other. */
bool host_member_is_on_network(const struct shard *shard, int member);

/* Has the network's requests for a service steered to this process, or no longer. Calls count. */
void host_offer_service(struct shard *shard, uint64_t service, bool is_offered);

/*
 * Sends a datagram from QP1 to QP1: to a member, ourselves included, or with -1 to the network. It
 * is delivered later, never during the call. Returns 0, -EHOSTUNREACH if nobody is there, or
 * -EAGAIN if the member's ring is full for now.
 */
int host_send_gsi(struct shard *shard, int member, const struct wire_path *path,
                  const void *payload, size_t length);
