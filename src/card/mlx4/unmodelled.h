/*
 * Fields that the card does not honour. Each format has a list of them, and a driver that sets one
 * is told its name, rather than left to wonder why it has no effect.
 */
#pragma once

#include "base/bytes.h"

#include <stddef.h>

/* A list ends with an entry of zeroes. */
struct unmodelled {
    uint16_t offset; /* of a big-endian word */
    uint32_t mask;
    const char *sentence;
};

#define UNMODELLED(offset, mask, name)                                                             \
    {                                                                                              \
        offset, mask, name " is not modelled"                                                      \
    }

/* Returns a sentence about the first field that is not 0, or NULL. */
static inline const char *unmodelled_find(const struct unmodelled *list, const uint8_t *bytes)
{
    while (list->sentence && !(load_be32(bytes + list->offset) & list->mask))
        list++;
    return list->sentence;
}
