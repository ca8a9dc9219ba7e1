/* Management datagrams as tables of fields, each a member of a structure and a run of bits. */
#pragma once

#include "base/util.h"

/*
 * Bit 0 is a byte's highest. A member of 1, 2, 4 or 8 bytes is a number. One of any other size is
 * copied as it is, and starts on a byte.
 */
struct wire_field {
    uint16_t member, member_size;
    uint16_t first_bit, bits;
};

#define WIRE_FIELD(type, name, byte, bit, bits)                                                    \
    {                                                                                              \
        offsetof(struct type, name), sizeof(((struct type *)0)->name), (byte)*8 + (bit), bits      \
    }

/* These touch only the bytes that hold the bits. A number of 64 bits starts on a byte. */
uint64_t wire_get_bits(const uint8_t *bytes, unsigned first, unsigned count);
void wire_put_bits(uint8_t *bytes, unsigned first, unsigned count, uint64_t value);

void wire_fields_encode(const struct wire_field *fields, size_t count, const void *from,
                        uint8_t *bytes);
void wire_fields_decode(const struct wire_field *fields, size_t count, void *to,
                        const uint8_t *bytes);
