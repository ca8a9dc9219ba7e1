/* Completion queues. Except where it says otherwise, a function needs the lock of the CQ's shard.
 */
#pragma once

#include "base/clock.h"
#include "verbs/receive.h"
#include "verbs/send.h"
#include "verbs/verb.h"

#include <assert.h>

struct cq_entry {
    struct ibv_wc wc;
    /* The slot that polling frees. The opcode tells which kind of queue it is in. */
    union {
        struct send_queue *sends;
        struct receive_queue *receives;
    };
    uint32_t index;
    uint32_t older; /* see cq_purge.c */
    uint64_t time;
    union {
        struct {
            uint32_t flow_tag;
            uint16_t vlan_tag;
        } frame;
        struct {
            uint64_t tag;
            uint32_t user_data;
        } match; /* with IBV_WC_TM_MATCH */
    };
};

/* A QP's use of a CQ. */
struct cq_user {
    struct list node;
    struct hca_qp *qp;
};

/* Who polls a CQ, as far as that has been seen on a contended shard: see grouping.c. */
struct polling {
    const void *thread;
    uint32_t clashes;
    uint64_t next_try, delay;
};

/* See strict/sleepers.c. */
struct waking {
    struct site *armed, *oldest; /* the last arming, and the request of the first entry */
    uint64_t armings;
    unsigned looks;                       /* in a row at which its entries were stranded */
    bool was_armed_late, has_had_receive; /* it had entries then */
};

/* See moderation.c. */
struct moderation {
    uint16_t count, period; /* `count` is 0 if events do not wait; `period` is in microseconds */
    uint16_t waiting;       /* completions that would have fired it */
    uint64_t due;
    struct shard_service timer; /* on the CQ's shard, while its `advance` is set */
};

struct cq {
    union {
        struct ibv_cq ibv;
        struct ibv_cq_ex ex;
    };
    struct shard *_Atomic shard;
    struct buffer buffer; /* a ring of ibv.cqe entries */
    uint32_t oldest, count;
    struct cq_chains *chains;    /* mostly NULL: see cq_purge.c */
    struct queue_gauges *gauges; /* for `softhca ps` */
    enum hca_arming arming;
    bool has_overrun;
    bool ignores_overrun;
    bool keeps_time;
    bool is_observed; /* see strict.h */

    atomic_uint users; /* QPs, and SRQs of XRC or with tags */
    struct list qps;
    struct ibv_pd *parent_domain;
    struct async_source events;

    struct polling polling;
    uint64_t found_by; /* see grouping.c */

    /* These are under its channel's lock. */
    struct list channel_node; /* linked while it has events waiting */
    uint32_t events_waiting, events_taken;

    struct lock batch_lock;  /* from ibv_start_poll to ibv_end_poll */
    struct cq_entry current; /* of that batch */
    struct handle handle;
    struct waking waking;
    struct moderation moderation;

    /* See mlx5/inside.h. */
    struct exposed_cq *exposed;
    bool is_extended, has_wide_entries;
};

static inline struct cq *cq_of(struct ibv_cq *cq)
{
    return container_of(cq, struct cq, ibv);
}

static inline struct cq_entry *cq_entry_at(const struct cq *cq, uint32_t age)
{
    uint32_t position = cq->oldest + age, size = cq->ibv.cqe;

    return (struct cq_entry *)cq->buffer.bytes + (position < size ? position : position - size);
}

static inline void cq_entry_free_slot(const struct cq_entry *entry)
{
    if (entry->wc.opcode & IBV_WC_RECV)
        receive_queue_release(entry->receives, entry->index);
    else
        send_queue_release(entry->sends, entry->index);
}

/* cq_purge.c: these drop the entries of a QP, or of an XRC SRQ, and free their slots. */
void cq_purge_qp(struct cq *cq, uint32_t qpn);
void cq_purge_srq(struct cq *cq, const struct receive_queue *receives);

void cq_close_holes(struct cq *cq);
void cq_chained_entry_taken(struct cq *cq);

void cq_note_taken(struct cq *cq, const struct cq_entry *entry);

static inline void cq_drop_oldest(struct cq *cq)
{
    /* Starting over when empty keeps a large CQ in a few cache lines. */
    if (--cq->count == 0 || ++cq->oldest == (uint32_t)cq->ibv.cqe)
        cq->oldest = 0;
    cq->gauges->entries = cq->count;
}

/* Takes the oldest entry of a CQ that has one. It stays good while the lock is held. */
static inline const struct cq_entry *cq_take(struct cq *cq)
{
    const struct cq_entry *entry = cq_entry_at(cq, 0);

    assert(cq->count > 0);
    cq_drop_oldest(cq);
    if (unlikely((uintptr_t)cq->chains | cq->is_observed))
        cq_note_taken(cq, entry);
    cq_entry_free_slot(entry); /* last, since a batch may then fill the slot without our lock */
    return entry;
}

/* Raises the CQ's fatal event, and fails its QPs. It takes no more entries. */
void cq_fail(struct cq *cq, enum hca_cause cause);

/* Deals with a full CQ. Returns whether there is room now. */
bool cq_overrun(struct cq *cq);

/* A new entry for the caller to fill; or NULL, if the CQ is overrun. */
static inline struct cq_entry *cq_add(struct cq *cq)
{
    if (unlikely(cq->count == (uint32_t)cq->ibv.cqe || cq->has_overrun) && !cq_overrun(cq))
        return NULL;

    struct cq_entry *entry = cq_entry_at(cq, cq->count++);

    cq->gauges->entries = cq->count;
    if (unlikely(cq->keeps_time))
        entry->time = clock_now();
    return entry;
}

static inline int cq_check(struct ibv_cq *cq)
{
    return handle_check(cq_of(cq)->handle, cq, "CQ");
}

/* grouping.c: for a poll on a shard that another thread polled last. Returns the CQ's shard now. */
struct shard *cq_note_clash(struct cq *cq);

/* Enters the CQ's shard for a poll, and returns it. */
static ALWAYS_INLINE struct shard *cq_enter(struct cq *cq)
{
    struct shard *shard = shard_enter_at(&cq->shard);

    if (unlikely(shard->poller != __builtin_thread_pointer()))
        shard = cq_note_clash(cq);
    shard->polled = cq;
    return shard;
}

/* Runs the engine for a poll that wants this many entries. */
static ALWAYS_INLINE void cq_gather(struct cq *cq, struct shard *shard, uint32_t wanted)
{
    shard_poll(shard, wanted > cq->count ? wanted - cq->count : 0);
}

/* Leaves the shard after a poll's second look, without yielding again. Returns `taken`. */
static inline int cq_leave_second_look(struct cq *cq, int taken)
{
    if (taken)
        shard_leave_poll(cq->shard, true);
    else
        shard_leave(cq->shard);
    return taken;
}

/* Makes a CQ of either kind. Needs no lock. NULL with errno on failure. */
struct cq *cq_create(struct ibv_context *context, const struct ibv_cq_init_attr_ex *init);
struct ibv_cq_ex *cq_create_extended(struct ibv_context *context, struct ibv_cq_init_attr_ex *init);

/* moderation.c. The first is ibv_modify_cq, and takes the lock. */
int moderation_modify(struct ibv_cq *cq, struct ibv_modify_cq_attr *attr);
bool moderation_holds_event(struct cq *cq); /* for a completion that fires a moderated CQ */
void moderation_end_wait(struct cq *cq);    /* gives a held event now, as before the CQ moves */
void moderation_forget(struct cq *cq);

/* Whether a new QP or SRQ of this device may use the CQ. Returns 0, -EINVAL or -EIO. */
int cq_check_usable(struct ibv_cq *cq, struct ibv_context *context);
