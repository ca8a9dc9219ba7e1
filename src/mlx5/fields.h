/* The fields of commands and contexts. A place is counted in bits, from a first byte's highest. */
#pragma once

#include "wire/fields.h"

#define FW_FIELD(place, width) ((place) << 8 | (width))
#define FW_BYTE(place)         ((place) / 8)

static inline uint64_t fw_get(const uint8_t *bytes, unsigned field)
{
    return wire_get_bits(bytes, field >> 8, field & UINT8_MAX);
}

static inline void fw_put(uint8_t *bytes, unsigned field, uint64_t value)
{
    wire_put_bits(bytes, field >> 8, field & UINT8_MAX, value);
}

static inline void fw_copy(uint8_t *to, const uint8_t *from, unsigned field)
{
    fw_put(to, field, fw_get(from, field));
}

/*
 * Fields that are not honoured. A driver that sets one is told its name, rather than left to wonder
 * why it has no effect. A list ends with an entry of zeroes.
 */
struct fw_unmodelled {
    unsigned field;
    const char *sentence;
};

#define FW_UNMODELLED(place, width, name)                                                          \
    {                                                                                              \
        FW_FIELD(place, width), name " is not modelled"                                            \
    }

/* Returns a sentence about the first field that is not 0, or NULL. */
static inline const char *fw_find_unmodelled(const struct fw_unmodelled *list, const uint8_t *bytes)
{
    while (list->sentence && !fw_get(bytes, list->field))
        list++;
    return list->sentence;
}
