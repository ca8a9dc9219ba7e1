/*
 * A responder's place in its stream: the PSN that it expects, its message count, and how often the
 * QP was reset. They share a word so that a peer's direct copy can advance them in one step, which
 * fails if the QP was reset meanwhile.
 */
#pragma once

#include "hca/qp.h"

static inline uint64_t sequence_make(uint32_t psn, uint32_t msn, uint16_t generation)
{
    return (uint64_t)generation << 48 | (uint64_t)(msn & WIRE_24_BITS) << 24 | (psn & WIRE_24_BITS);
}

static inline uint32_t sequence_psn(uint64_t sequence)
{
    return sequence & WIRE_24_BITS;
}

static inline uint32_t sequence_msn(uint64_t sequence)
{
    return sequence >> 24 & WIRE_24_BITS;
}

static inline uint16_t sequence_generation(uint64_t sequence)
{
    return sequence >> 48;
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
