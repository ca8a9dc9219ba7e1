/*
 * A responder's place in its stream: the PSN that it expects, its message count, and how often the
 * QP was reset. They share a word so that a peer's direct copy can advance them in one step, which
 * fails if the QP was reset meanwhile.
 */
#pragma once

#include "hca/qp.h"

/* The top bits are for delegation.h. The functions that make a word leave them out. */
#define SEQUENCE_BUSY     (1ULL << 61)
#define SEQUENCE_DOUBTED  (1ULL << 62)
#define SEQUENCE_RECALLED (1ULL << 63)
#define SEQUENCE_FLAGS    (SEQUENCE_BUSY | SEQUENCE_DOUBTED | SEQUENCE_RECALLED)

static inline uint64_t sequence_make(uint32_t psn, uint32_t msn, uint16_t generation)
{
    return ((uint64_t)generation << 48 & ~SEQUENCE_FLAGS) | (uint64_t)(msn & WIRE_24_BITS) << 24 |
           (psn & WIRE_24_BITS);
}

static inline uint32_t sequence_psn(uint64_t sequence)
{
    return sequence & WIRE_24_BITS;
}

/* Whether a packet with this PSN is next, and no flag is in its way. */
static inline bool sequence_expects(uint64_t sequence, uint32_t psn)
{
    return (sequence & (SEQUENCE_FLAGS | WIRE_24_BITS)) == psn;
}

static inline uint32_t sequence_msn(uint64_t sequence)
{
    return sequence >> 24 & WIRE_24_BITS;
}

static inline uint16_t sequence_generation(uint64_t sequence)
{
    return (sequence & ~SEQUENCE_FLAGS) >> 48;
}

static inline uint64_t sequence_after(uint64_t sequence, uint32_t packets, bool ends_message)
{
    return sequence_make(sequence_psn(sequence) + packets, sequence_msn(sequence) + ends_message,
                         sequence_generation(sequence));
}

static inline uint64_t sequence_load(const struct hca_qp_shared *shared)
{
    return atomic_load_explicit(&shared->sequence, memory_order_acquire);
}

static inline void sequence_store(struct hca_qp_shared *shared, uint64_t sequence)
{
    atomic_store_explicit(&shared->sequence, sequence, memory_order_release);
}
