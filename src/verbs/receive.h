/*
 * A receive queue: a QP's own, or an SRQ. An SRQ's receives complete in any order, so the slots
 * form chains and not a ring. A slot is posted, then claimed, and is free again once its completion
 * is polled.
 */
#pragma once

#include "hca/work.h"
#include "verbs/buffer.h"

#include <assert.h>

struct receive_slot {
    uint64_t id;
    uint32_t next; /* in the chain of posted slots, or of free ones */
    struct hca_receive receive;
    struct hca_sge sges[];
};

struct receive_queue {
    struct buffer buffer;
    uint32_t stride, depth, max_sges;
    uint32_t pd;
    uint32_t first_posted, last_posted, posted_count;
    uint32_t first_free, free_count;
    uint32_t touched;       /* slots from here on have never been used */
    bool is_observed;       /* see strict.h */
    uint64_t calls;         /* that posted to it; counted only under --replay */
    uint32_t *posted_gauge; /* where `softhca ps` reads `posted_count` */
};

static inline struct hca_sge sge_from_ibv(const struct ibv_sge *sge)
{
    return (struct hca_sge){sge->addr, sge->length, sge->lkey};
}

static inline struct receive_slot *receive_slot_at(const struct receive_queue *queue,
                                                   uint32_t index)
{
    return (struct receive_slot *)(queue->buffer.bytes + (size_t)index * queue->stride);
}

/* Takes the oldest posted receive, or returns NULL. */
static inline const struct hca_receive *receive_queue_claim(struct receive_queue *queue)
{
    if (!queue->posted_count)
        return NULL;

    struct receive_slot *slot = receive_slot_at(queue, queue->first_posted);

    queue->first_posted = slot->next;
    *queue->posted_gauge = --queue->posted_count;
    return &slot->receive;
}

static inline void receive_queue_release(struct receive_queue *queue, uint32_t index)
{
    assert(index < queue->depth);
    receive_slot_at(queue, index)->next = queue->first_free;
    queue->first_free = index;
    queue->free_count++;
}

static inline void receive_queue_clear(struct receive_queue *queue)
{
    queue->posted_count = queue->free_count = queue->touched = 0;
}

/* Returns 0 or -ENOMEM. Like buffer_allocate(), it is called without any shard's lock. */
int receive_queue_init(struct receive_queue *queue, struct ibv_pd *pd, enum buffer_owner owner,
                       uint32_t depth, uint32_t max_sges);

/*
 * Resizes a queue: it takes over the memory of `spare`, a new and empty queue, and leaves that the
 * old memory. Returns -EINVAL if `spare` is too small.
 */
int receive_queue_move(struct receive_queue *queue, struct receive_queue *spare);

/* Leaves `*wr` at the first request that was not posted. Returns 0, -EINVAL or -ENOMEM. */
int receive_queue_post(struct receive_queue *queue, struct ibv_recv_wr **wr);

int receive_post(struct ibv_qp *ibv_qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr);
