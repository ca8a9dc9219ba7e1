/*
 * libdeflate does the work. But its release in Debian 12 multiplies only 128 bits at a time, which
 * took a quarter of a sender's time. So a wider processor first *folds* a long payload: it
 * multiplies each block by x to the power of a block's bits, and adds it to the next. That keeps
 * the CRC, and leaves one block for the library.
 */
#include "wire/crc.h"

#include <libdeflate.h>
#include <string.h>

#ifdef __x86_64__

#include <immintrin.h>

enum { VECTORS = 4, WORTH_FOLDING = 1024 };

/*
 * Takes in the whole blocks, and returns their size. For a block of B bits, `low` is x^(B + 31) and
 * `high` is x^(B - 33), modulo the polynomial and reflected. They multiply the halves of 128 bits.
 */
#define DEFINE_FOLDING(bits, features, low, high)                                                  \
    __attribute__((target(features))) static size_t fold_##bits(                                   \
        uint32_t *crc, const uint8_t *bytes, size_t size, uint8_t *copy)                           \
    {                                                                                              \
        __m##bits##i sums[VECTORS] = {0}, start = {~*crc}, factors = {0}, next;                    \
        size_t at = 0;                                                                             \
                                                                                                   \
        for (unsigned i = 0; i < (bits) / 64; i++)                                                 \
            factors[i] = i % 2 ? (high) : (low);                                                   \
        while (at + sizeof(sums) <= size) {                                                        \
            for (unsigned i = 0; i < VECTORS; i++, at += sizeof(next), start ^= start) {           \
                memcpy(&next, bytes + at, sizeof(next));                                           \
                __asm__("" : "+x"(next)); /* one load for both uses: the original may change */    \
                if (copy)                                                                          \
                    memcpy(copy + at, &next, sizeof(next));                                        \
                sums[i] = next ^ start ^ _mm##bits##_clmulepi64_epi128(sums[i], factors, 0x00) ^   \
                          _mm##bits##_clmulepi64_epi128(sums[i], factors, 0x11);                   \
            }                                                                                      \
        }                                                                                          \
                                                                                                   \
        __m##bits##i block[] = {sums[0], sums[1], sums[2], sums[3]};                               \
                                                                                                   \
        *crc = libdeflate_crc32(~0U, block, sizeof(block));                                        \
        return at;                                                                                 \
    }

DEFINE_FOLDING(256, "avx2,pclmul,vpclmulqdq", 0x33fff533, 0x910eeec1)
DEFINE_FOLDING(512, "avx512f,pclmul,vpclmulqdq", 0xce3371cb, 0xe95c1271)

#endif

enum wire_crc_width wire_crc_best_width(void)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("vpclmulqdq") && __builtin_cpu_supports("avx2"))
        return __builtin_cpu_supports("avx512f") ? WIRE_CRC_512_BITS : WIRE_CRC_256_BITS;
#endif
    return WIRE_CRC_LIBRARY;
}

uint32_t wire_crc(enum wire_crc_width width, uint32_t crc, const uint8_t *bytes, size_t size,
                  uint8_t *copy)
{
    size_t done = 0;

#ifdef __x86_64__
    if (size >= WORTH_FOLDING && width != WIRE_CRC_LIBRARY)
        done = (width == WIRE_CRC_512_BITS ? fold_512 : fold_256)(&crc, bytes, size, copy);
#else
    (void)width;
#endif
    if (done == size)
        return crc;
    /* The CRC is taken from the copy, in case the original is changing. */
    return libdeflate_crc32(
        crc, copy ? memcpy(copy + done, bytes + done, size - done) : bytes + done, size - done);
}
