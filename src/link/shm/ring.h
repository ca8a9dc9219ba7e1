/*
 * Packets from one process to another through shared memory: one producer, one consumer, no lock.
 *
 * A packet takes one slot of a cache line. A small one fits there whole, even with an ACK in front
 * of it; a larger one puts its payload in the data area. A slot's sequence number is written last,
 * so a producer that is killed or stopped at any instruction leaves only whole packets.
 */
#pragma once

#include "link/link.h"

#define RING_MAX_BURST (32U << 10) /* the largest payload */
#define RING_ACK_SIZE  16

struct ring_producer {
    struct ring *ring;
    atomic_bool *unpark_flag;    /* the consumer's; NULL until that is known */
    uint32_t produced, consumed; /* slots; `consumed` as last seen */
    uint32_t data_produced, data_consumed;
    bool holds_ack;
    uint16_t ack_target;
    uint8_t ack[RING_ACK_SIZE];
    uint32_t data_produced_by[RING_SLOTS];
};

struct ring_consumer {
    struct ring *ring;
    const struct ring_slot *next; /* so that an empty poll is two loads and a comparison */
    uint32_t consumed;
};

static inline struct ring_consumer ring_consumer_of(struct ring *ring)
{
    return (struct ring_consumer){.ring = ring, .next = ring->slots};
}

/* Whether a packet with this much payload fits. If not, the consumer learns that we wait. */
bool ring_has_room(struct ring_producer *producer, uint32_t length, bool is_urgent);

/* Returns 0 or -EAGAIN. An ACK is held back to share a slot, until ring_flush() at the latest. */
int ring_send(struct ring_producer *producer, const struct wire_packet *packet,
              const struct link_envelope *envelope, const struct iovec *pieces,
              unsigned piece_count);
void ring_flush(struct ring_producer *producer);

/* Prefetches the next slot's cache line, which the consumer spins on, while a packet is built. */
void ring_expect_send(struct ring_producer *producer);

/*
 * A faster ring_send() for a connected QP's packet that fits a slot. If it returns false, it has
 * done nothing.
 */
bool ring_send_small(struct ring_producer *producer, const struct wire_packet *packet,
                     uint16_t target, const void *payload);

/* Whether the consumer is done with all that was sent when `produced` had this value. */
bool ring_has_passed(struct ring_producer *producer, uint32_t produced);

/* For a third party: whether the ring is empty, and no ACK is held back for it. */
bool ring_is_quiet(const struct ring *ring);

/* Delivers up to `budget` slots, or fewer if they are bulky. Returns how many. `shortcut` may be
 * NULL. */
unsigned ring_receive(struct ring_consumer *consumer, unsigned budget, link_shortcut *shortcut,
                      link_deliver *deliver, void *context);

static inline bool ring_has_packet(const struct ring_consumer *consumer)
{
    return atomic_load_explicit(&consumer->next->sequence, memory_order_acquire) ==
           (uint16_t)(consumer->consumed + 1);
}
