/* A queue of Ethernet frames in a cable's format: each follows its big-endian 32-bit length. */
#pragma once

#include "base/util.h"

#define ETHER_MAX_FRAME_SIZE 16384

/* All zeroes is an empty queue. */
struct ether_queue {
    size_t start, end;
    uint8_t bytes[16 * ETHER_MAX_FRAME_SIZE];
};

static inline size_t ether_queue_size(const struct ether_queue *queue)
{
    return queue->end - queue->start;
}

/* Whether senders should wait. The rest of the queue is for frames that cannot be held back. */
static inline bool ether_queue_is_congested(const struct ether_queue *queue)
{
    return ether_queue_size(queue) >= sizeof(queue->bytes) / 4;
}

/* Appends a frame, and returns the place for its bytes; or NULL if there is no room. */
uint8_t *ether_queue_add(struct ether_queue *queue, size_t size);

/*
 * Finds the first frame and returns its size. Returns -EAGAIN if there is no whole frame, or
 * -EMSGSIZE if its length is absurd. The frame stays in place until the queue next grows.
 */
int ether_queue_peek(struct ether_queue *queue, uint8_t **frame);

/* Forgets the first frame, which must be whole. */
void ether_queue_pop(struct ether_queue *queue);

/* These move as much as a stream socket allows. They return 0, or a negative errno if it broke. */
int ether_queue_read(struct ether_queue *queue, int socket);
int ether_queue_write(struct ether_queue *queue, int socket);
