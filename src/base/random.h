/* A seeded generator (SplitMix64) for decisions that must repeat, and a hash (FNV-1a). */
#pragma once

#include "base/util.h"

struct random {
    uint64_t state;
};

static inline uint64_t random_next(struct random *random)
{
    uint64_t value = random->state += 0x9e3779b97f4a7c15;

    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

/* A number from 0 to limit - 1. */
static inline uint32_t random_below(struct random *random, uint32_t limit)
{
    return (random_next(random) >> 32) * limit >> 32;
}

static inline uint64_t hash_bytes(const void *data, size_t length)
{
    struct random hash = {0xcbf29ce484222325};

    for (size_t i = 0; i < length; i++)
        hash.state = (hash.state ^ ((const uint8_t *)data)[i]) * 0x100000001b3;
    return random_next(&hash); /* spreads the last bytes over every bit */
}

/* Unlike the hash of their bytes, it is the same on every machine. */
static inline uint64_t hash_numbers(const uint64_t *numbers, size_t count)
{
    uint64_t hash = 0;

    for (size_t i = 0; i < count; i++)
        hash = random_next(&(struct random){hash ^ numbers[i]});
    return hash;
}
