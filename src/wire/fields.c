#include "wire/fields.h"

#include "base/bytes.h"

static unsigned byte_count(unsigned first, unsigned count)
{
    return (first % 8 + count + 7) / 8;
}

uint64_t wire_get_bits(const uint8_t *bytes, unsigned first, unsigned count)
{
    uint8_t word[8] = {0};

    memcpy(word, bytes + first / 8, byte_count(first, count));
    return load_be64(word) << first % 8 >> (64 - count);
}

void wire_put_bits(uint8_t *bytes, unsigned first, unsigned count, uint64_t value)
{
    uint64_t mask = UINT64_MAX << (64 - count) >> first % 8;
    uint8_t word[8] = {0};

    memcpy(word, bytes + first / 8, byte_count(first, count));
    store_be64(word, (load_be64(word) & ~mask) | value << (64 - count) >> first % 8);
    memcpy(bytes + first / 8, word, byte_count(first, count));
}

static void encode(const struct wire_field *field, const void *member, uint8_t *bytes)
{
    uint64_t value;

    switch (field->member_size) {
    case sizeof(uint8_t):
        value = *(const uint8_t *)member;
        break;
    case sizeof(uint16_t):
        value = *(const uint16_t *)member;
        break;
    case sizeof(uint32_t):
        value = *(const uint32_t *)member;
        break;
    case sizeof(uint64_t):
        value = *(const uint64_t *)member;
        break;
    default:
        memcpy(bytes + field->first_bit / 8, member, field->member_size);
        return;
    }
    wire_put_bits(bytes, field->first_bit, field->bits, value);
}

static void decode(const struct wire_field *field, void *member, const uint8_t *bytes)
{
    switch (field->member_size) {
    case sizeof(uint8_t):
        *(uint8_t *)member = wire_get_bits(bytes, field->first_bit, field->bits);
        break;
    case sizeof(uint16_t):
        *(uint16_t *)member = wire_get_bits(bytes, field->first_bit, field->bits);
        break;
    case sizeof(uint32_t):
        *(uint32_t *)member = wire_get_bits(bytes, field->first_bit, field->bits);
        break;
    case sizeof(uint64_t):
        *(uint64_t *)member = wire_get_bits(bytes, field->first_bit, field->bits);
        break;
    default:
        memcpy(member, bytes + field->first_bit / 8, field->member_size);
    }
}

void wire_fields_encode(const struct wire_field *fields, size_t count, const void *from,
                        uint8_t *bytes)
{
    for (size_t i = 0; i < count; i++)
        encode(&fields[i], (const char *)from + fields[i].member, bytes);
}

void wire_fields_decode(const struct wire_field *fields, size_t count, void *to,
                        const uint8_t *bytes)
{
    for (size_t i = 0; i < count; i++)
        decode(&fields[i], (char *)to + fields[i].member, bytes);
}
