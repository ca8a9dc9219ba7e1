/*
 * Programs spin on the end of a message, so it must land after the rest. Some spin on a byte and
 * some on a 64-bit flag, so the end is all of the message that lies in its last aligned word.
 */
#pragma once

#include "base/util.h"

#include <string.h>

/* `length` is not 0. */
static inline size_t last_word_size(uint64_t address, size_t length)
{
    size_t size = ((address + length - 1) & 7) + 1;

    return MIN(size, length);
}

static inline void last_word_store(uint8_t *to, const uint8_t *from, size_t size)
{
    uint64_t word;

    if (size == sizeof(word)) {
        memcpy(&word, from, sizeof(word));
        __atomic_store_n((uint64_t *)to, word, __ATOMIC_RELEASE);
        return;
    }
    for (size_t i = 0; i < size; i++)
        __atomic_store_n(to + i, from[i], __ATOMIC_RELEASE);
}

/* A call would cost more than the copy of one or two words does. */
static inline void copy_mostly_short(uint8_t *to, const uint8_t *from, size_t length)
{
    const size_t word = sizeof(uint64_t);

    if (length - word <= word) {
        memcpy(to, from, word);
        memcpy(to + length - word, from + length - word, word);
    } else if (length) {
        memcpy(to, from, length);
    }
}

static inline void copy_last_word_last(uint8_t *to, const uint8_t *from, size_t length)
{
    size_t body = length - last_word_size((uintptr_t)to, length);

    copy_mostly_short(to, from, body);
    last_word_store(to + body, from + body, length - body);
}
