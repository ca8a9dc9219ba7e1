/*
 * libmlx5's direct verbs. mlx5dv_init_obj() *exposes* a queue: it gets a *ring* in the card's
 * format, which the program reads or writes with no call. The ordinary queue stays behind the ring,
 * so the engine, faults, capture and --strict see requests like any other.
 *
 *   - Send entries are copied, checked and put into the send queue when the *watcher* sees that a
 *     doorbell record has changed. It runs on the progress thread, and now and then in a poll.
 *   - Receive entries are put into the receive queue when a message needs one.
 *   - A completion passes through the CQ into its ring at once. That frees its slot.
 *
 * A queue that DEVX makes (devx/devx.h) is exposed from the start, in memory of the program's.
 *
 * Invariants:
 *   - The process has one shard, whose lock covers all of this.
 *   - Nothing in a ring or a record is trusted: it is read once, and each index is masked.
 */
#pragma once

#include "verbs/mlx5.h"
#include "verbs/qp.h"
#include "wire/mlx5/completion.h"
#include "wire/mlx5/send_entry.h"

#include <infiniband/mlx5dv.h>

enum { BLUEFLAME_AT = 0x800 }; /* in a page of doorbells */

struct entry_ring {
    uint8_t *bytes;
    uint32_t count, stride; /* powers of two, but an absent ring has no entries */
    struct buffer own;      /* nothing, in a given place */
};

/* Memory that the program has given for a queue's rings and its record. Zeroes if they are ours. */
struct given_place {
    uint8_t *bytes;
    uint32_t *record;
    const struct hca_key *bytes_key, *record_key; /* whose pins follow that memory */
    bool was_missed;
};

/* What a send slot does not say of its request. */
struct send_origin {
    uint16_t counter;
    uint8_t opcode;
    struct mlx5_flaw flaw;
};

struct exposed_qp {
    _Alignas(CACHE_LINE) uint32_t own_record[MLX5_RECORD_WORDS];
    _Alignas(CACHE_LINE) uint32_t *record;
    struct given_place given;
    struct qp *qp;
    struct list node; /* in the watcher */
    struct entry_ring sends, receives;
    uint16_t blocks_taken, receives_taken;
    uint32_t requests_counted; /* those before this one have their origins */
    struct send_origin *origins;

    /* The entries under way, each at the place of its first block, and in one piece. */
    uint8_t *copies;
    struct hca_sge *lists;
    struct hca_key *copies_key; /* for inline bytes that are only a part of a message */
};

struct exposed_srq {
    _Alignas(CACHE_LINE) uint32_t own_record[MLX5_RECORD_WORDS];
    _Alignas(CACHE_LINE) uint32_t *record;
    struct given_place given;
    struct entry_ring ring;
    uint16_t taken, next;
    bool is_cyclic; /* its entries are taken in turn, whatever their links say */
};

struct exposed_cq {
    _Alignas(CACHE_LINE) uint32_t own_record[MLX5_RECORD_WORDS];
    _Alignas(CACHE_LINE) uint64_t doorbells[CACHE_LINE / sizeof(uint64_t)];
    uint32_t *record;
    struct given_place given;
    struct cq *cq;
    struct list node; /* in the watcher, if anybody takes its events */
    struct entry_ring ring;
    uint32_t produced;
    uint32_t solicited_end;   /* one past the last entry that was solicited, or failed */
    struct cq_entry *entries; /* the ring's, for a portable poll; NULL in a given place */
};

static inline uint8_t *entry_ring_at(const struct entry_ring *ring, uint32_t counter)
{
    return ring->bytes + (size_t)(counter & (ring->count - 1)) * ring->stride;
}

/* ring.c. Both give zeroes. The first returns false for lack of memory; the second is for free().
 */
bool entry_ring_init(struct entry_ring *ring, enum buffer_owner owner, uint32_t count,
                     uint32_t stride);
void *exposed_allocate(size_t size);

/*
 * False once the program has unmapped, freed or protected the memory. A card would go on with pages
 * that nobody sees, so the queue then stands still. Needs the lock.
 */
bool place_is_there(struct given_place *place);

/* Each of these takes the lock, and returns 0 or a negative errno. Exposing twice is harmless. */
int qp_expose(struct qp *qp, struct mlx5dv_qp *out);
int srq_expose(struct srq *srq, struct mlx5dv_srq *out);
int cq_expose(struct cq *cq, struct mlx5dv_cq *out);

/* With all locks, for a new queue. A QP's receives come first. They return 0 or -ENOMEM. */
int qp_expose_at(struct qp *qp, const struct given_place *place, uint32_t send_blocks,
                 uint32_t receive_stride);
int srq_expose_at(struct srq *srq, const struct given_place *place, uint32_t count, uint32_t stride,
                  bool is_cyclic);
int cq_expose_at(struct cq *cq, const struct given_place *place, uint32_t count, uint32_t stride);

/* calls.c: returns 0 or -EOPNOTSUPP. */
int require_mlx5(void);

/* batch.c: for a QP that is being destroyed. */
void batch_free_calls(struct qp *qp);

/* The rest need the lock. */

/* sends.c */

/* Posts the entries that the record covers, as far as there is room. Returns whether it did any. */
bool sends_take(struct exposed_qp *exposed);

/* Gives each new portable request one block, and moves the record on as libmlx5 would. */
void sends_count_portable(struct exposed_qp *exposed);

struct send_origin send_origin_of(struct qp *qp, uint32_t index);

/* Carries out an entry that does nothing, or fails one that has a flaw. */
enum hca_status sends_execute(struct qp *qp, uint32_t index);

/* receives.c. The first returns whether it found any. */
bool receives_take(struct exposed_qp *exposed);
void shared_receives_take(struct srq *srq);

/* cq.c */

/* Moves the CQ's one entry into the ring. `origin` has the counter and the opcode. */
void cq_publish(struct cq *cq, const struct hca_completion *completion, struct send_origin origin,
                uint32_t srq_number); /* or the user index */

/* Arms the CQ if its doorbell has been rung. Returns whether it had. */
bool cq_take_doorbell(struct exposed_cq *exposed);

/* For a portable poll: the oldest entry that the program has not read, or NULL. */
const struct cq_entry *cq_consume(struct exposed_cq *exposed);

/* Hides the unread entries of a QP from portable polls. */
void cq_hide_entries(struct exposed_cq *exposed, uint32_t qpn);

/* portable.c: makes the ibv_start_poll() calls of an extended CQ read the ring. */
void cq_install_ring_polls(struct cq *cq);

/* watcher.c. The first two return 0 or -ENOMEM. To stop the watching, remove the `node`. */
int watcher_add_qp(struct shard *shard, struct exposed_qp *exposed);
int watcher_add_cq(struct shard *shard, struct exposed_cq *exposed);

/* Something has happened that the program may answer soon. */
void watcher_expect_doorbell(struct shard *shard);
