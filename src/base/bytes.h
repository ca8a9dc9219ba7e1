/* Loads and stores in a stated byte order, at any alignment. */
#pragma once

#include <endian.h>
#include <stdint.h>
#include <string.h>

#define DEFINE_BYTE_ORDER(order, bits)                                                             \
    static inline uint##bits##_t load_##order##bits(const void *from)                              \
    {                                                                                              \
        uint##bits##_t value;                                                                      \
        memcpy(&value, from, sizeof(value));                                                       \
        return order##bits##toh(value);                                                            \
    }                                                                                              \
    static inline void store_##order##bits(void *to, uint##bits##_t value)                         \
    {                                                                                              \
        value = hto##order##bits(value);                                                           \
        memcpy(to, &value, sizeof(value));                                                         \
    }

DEFINE_BYTE_ORDER(be, 16) /* load_be16, store_be16 */
DEFINE_BYTE_ORDER(be, 32) /* load_be32, store_be32 */
DEFINE_BYTE_ORDER(be, 64) /* load_be64, store_be64 */
DEFINE_BYTE_ORDER(le, 16) /* load_le16, store_le16 */
DEFINE_BYTE_ORDER(le, 32) /* load_le32, store_le32 */
DEFINE_BYTE_ORDER(le, 64) /* load_le64, store_le64 */

static inline uint32_t load_be24(const void *from)
{
    const uint8_t *bytes = from;

    return (uint32_t)bytes[0] << 16 | load_be16(bytes + 1);
}

static inline void store_be24(void *to, uint32_t value)
{
    uint8_t *bytes = to;

    bytes[0] = value >> 16;
    store_be16(bytes + 1, value);
}
