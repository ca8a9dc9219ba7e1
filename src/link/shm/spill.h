/*
 * Room beside a ring, for the answers that a QP still owes when it ends and the ring is full. They
 * cannot wait in the sender, which may exit next. Each keeps its place in the ring's order.
 * One producer, one consumer, no lock; pages are touched only when it is used.
 */
#pragma once

#include "link/shm/ring.h"

/* Puts a packet after all that the ring has now. Returns 0 or -EAGAIN. */
int spill_send(struct spill *spill, struct ring_producer *ring, const struct wire_packet *packet,
               uint16_t target, const struct iovec *pieces, unsigned piece_count);

/* Delivers those whose turn has come. */
void spill_receive(struct spill *spill, const struct ring_consumer *ring, link_deliver *deliver,
                   void *context);

static inline bool spill_is_empty(const struct spill *spill)
{
    uint64_t extent = atomic_load(&spill->extent);

    return extent >> 32 == (uint32_t)extent;
}
