/* A send queue: a ring of requests, kept in the form that the engine reads. */
#pragma once

#include "hca/published.h"
#include "hca/work.h"
#include "verbs/buffer.h"

#include <stdatomic.h>

struct qp;

/* After it come its SGEs or inline data, and last a datagram's path or a segmented send's header.
 */
struct send_slot {
    uint64_t id;
    struct hca_send send;
    struct hca_sge sges[];
};

/* Requests are numbered from 0, as the engine counts them. */
struct send_queue {
    struct buffer buffer;
    uint32_t stride, mask;
    uint32_t depth, max_sges, max_inline;
    uint32_t posted;
    _Atomic uint32_t freed;       /* a batch reads it without the shard's lock */
    struct hca_qp_gauges *gauges; /* for `softhca ps` */
    uint8_t common_flags;
    uint8_t safe_sges;           /* a count that every operation allows */
    uint16_t lacking_operations; /* by the profile or the type; a bit for each */
    uint16_t max_header;         /* of a segmented send */
};

static inline struct send_slot *send_slot_at(const struct send_queue *queue, uint32_t index)
{
    return (struct send_slot *)(queue->buffer.bytes +
                                (size_t)(index & queue->mask) * queue->stride);
}

static inline bool send_queue_has_room(const struct send_queue *queue, uint32_t index)
{
    return index - atomic_load_explicit(&queue->freed, memory_order_acquire) < queue->depth;
}

/* A polled completion frees its own slot, and those of the unsignaled requests before it. */
static inline void send_queue_release(struct send_queue *queue, uint32_t index)
{
    atomic_store_explicit(&queue->freed, index + 1, memory_order_release);
    queue->gauges->sends_freed = index + 1;
}

/* Takes its sizes from the QP's attributes, and may round them up. Returns 0 or -ENOMEM. */
int send_queue_init(struct send_queue *queue, const struct ibv_qp_init_attr_ex *init);

/* Whether the QP's state lets it take sends. Needs the shard's lock. Returns 0 or -EINVAL. */
int send_check_state(const struct qp *qp);

int send_post(struct ibv_qp *ibv_qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr);
int send_bind_window(struct ibv_qp *ibv_qp, struct ibv_mw *window, struct ibv_mw_bind *bind);

/* Fills in the ibv_wr_* calls of an extended QP. */
void send_batch_install_ops(struct ibv_qp_ex *ex);
