#include "card/mlx4/send_queue.h"

#include "card/mlx4/srq.h"

#include <stdlib.h>

enum { INLINE_HEADER_SIZE = 4, INLINE_BOUNDARY = 64, TOP_BIT = 0x80 };

/*
 * When a WQE has finished, drivers write this at the start of each of its 64-byte blocks except the
 * first, so that the block does not look like a new WQE.
 */
#define STAMP UINT32_MAX

bool send_queue_init(struct send_queue *queue)
{
    queue->copy = calloc(queue->ring.size, queue->ring.stride);
    queue->counters = calloc(queue->ring.size, sizeof(*queue->counters));
    return queue->copy && queue->counters;
}

void send_queue_destroy(struct send_queue *queue)
{
    free(queue->copy);
    free(queue->counters);
}

static uint8_t *copy_at(const struct send_queue *queue, uint32_t counter)
{
    return queue->copy + counter % queue->ring.size * queue->ring.stride;
}

static uint32_t size_of(const uint8_t *control)
{
    return (control[CONTROL_SIZE] & CONTROL_SIZE_MASK) * SEGMENT_SIZE;
}

int send_queue_take(struct card *card, struct send_queue *queue, uint32_t oldest)
{
    const struct guest_ring *ring = &queue->ring;

    if (!queue->credit)
        return 0;

    uint32_t credit = queue->credit;
    const uint8_t *first = guest_ring_entry(card, ring, queue->counter, false);

    queue->credit = 0;
    if (!first)
        return -1;
    if (dma_acquire_be32(first) >> 31 != !!(queue->counter & ring->size))
        return 0;

    uint8_t control[CONTROL_SEGMENT_SIZE];

    memcpy(control, first, sizeof(control));

    uint32_t size = MAX(size_of(control), sizeof(control));
    uint32_t strides = ALIGN_UP(size, ring->stride) / ring->stride;
    uint32_t used =
        oldest == queue->taken ? 0 : queue->counter - queue->counters[oldest % ring->size];

    if (used + strides > ring->size) {
        chassis_diagnose(&card->chassis,
                         "send WQE %u overruns the queue, where %u of %u places are in use",
                         queue->counter, used, ring->size);
        return -1;
    }
    for (uint32_t i = 0; i < strides; i++) {
        const uint8_t *part = guest_ring_entry(card, ring, queue->counter + i, false);

        if (!part)
            return -1;
        memcpy(copy_at(queue, queue->counter + i), part,
               MIN(ring->stride, size - i * ring->stride));
    }
    memcpy(copy_at(queue, queue->counter), control, sizeof(control));
    queue->counters[queue->taken++ % ring->size] = queue->counter;
    queue->counter += strides;
    queue->credit = credit - 1;
    return 1;
}

void send_queue_read(const struct send_queue *queue, uint32_t index, struct wqe *wqe)
{
    uint32_t stride = queue->ring.stride;

    wqe->counter = queue->counters[index % queue->ring.size];
    wqe->size = size_of(copy_at(queue, wqe->counter));
    wqe->defect = wqe->size ? NULL : "its control segment gives a size of 0";
    wqe->size = MAX(wqe->size, CONTROL_SEGMENT_SIZE);
    for (uint32_t done = 0; done < wqe->size; done += stride)
        memcpy(wqe->bytes + done, copy_at(queue, wqe->counter + done / stride),
               MIN(stride, wqe->size - done));
}

bool wqe_next_segment(struct wqe *wqe, uint32_t *offset, struct segment *segment)
{
    if (wqe->defect || *offset >= wqe->size)
        return false;

    const uint8_t *bytes = wqe->bytes + *offset;

    *segment = (struct segment){.sge = segment_read(bytes)};
    if (!(bytes[0] & TOP_BIT)) {
        *offset += SEGMENT_SIZE;
        return true;
    }

    uint32_t size = INLINE_HEADER_SIZE + segment->sge.length;

    if (load_be32(bytes) == STAMP)
        wqe->defect = "a segment still holds the stamp 0xffffffff, so it was not written";
    else if (*offset % INLINE_BOUNDARY + size > INLINE_BOUNDARY)
        wqe->defect = "an inline segment crosses a 64-byte boundary";
    else if (*offset + size > wqe->size)
        wqe->defect = "an inline segment runs past the size in the control segment";
    segment->inline_data = bytes + INLINE_HEADER_SIZE;
    *offset += ALIGN_UP(size, SEGMENT_SIZE);
    return !wqe->defect;
}
