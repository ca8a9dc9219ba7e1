/*
 * The programs' memory. Every buffer is used once, and blanked when its owner gets it back. So a
 * byte that lands late, twice or astray is still there at the end.
 */
#include "sim.h"

enum { ARENA_SIZE = 64 << 20, LONGEST = 1 << 19, PATTERNS = 1 << 16 };

static _Alignas(8) uint8_t arena[ARENA_SIZE];
static uint8_t noise[LONGEST + PATTERNS];
static size_t used, blanked;

void buffers_start(void)
{
    struct random random = {1};

    for (size_t i = 0; i < sizeof(noise); i++)
        noise[i] = random_below(&random, BLANK);
}

const uint8_t *pattern_bytes(uint64_t pattern)
{
    return noise + pattern % PATTERNS;
}

static uint8_t *bytes_of(const struct hca_sge *sge)
{
    return (uint8_t *)(uintptr_t)sge->address;
}

static bool is_blank(const uint8_t *bytes, size_t length)
{
    return !length || (bytes[0] == BLANK && memcmp(bytes, bytes + 1, length - 1) == 0);
}

struct buffer buffer_new(uint32_t length, unsigned pieces, uint32_t key)
{
    struct buffer buffer = {.count = pieces, .length = length};

    for (unsigned i = 0; i < pieces; i++) {
        uint32_t part = i + 1 == pieces ? length : below(length + 1);

        used = ALIGN_UP(used, 8) + 8 + (length == 8 ? 0 : below(8));
        buffer.sges[i] = (struct hca_sge){(uintptr_t)(arena + used), part, key};
        used += part;
        length -= part;
    }
    used += 8;
    REQUIRE(used <= ARENA_SIZE, "the simulator is out of memory");
    if (used > blanked) {
        memset(arena + blanked, BLANK, used - blanked);
        blanked = used;
    }
    return buffer;
}

void buffer_fill(const struct buffer *buffer, uint64_t pattern)
{
    const uint8_t *from = pattern_bytes(pattern);

    for (unsigned i = 0; i < buffer->count; from += buffer->sges[i++].length)
        memcpy(bytes_of(&buffer->sges[i]), from, buffer->sges[i].length);
}

void buffer_blank(const struct buffer *buffer)
{
    for (unsigned i = 0; i < buffer->count; i++)
        memset(bytes_of(&buffer->sges[i]), BLANK, buffer->sges[i].length);
}

bool buffer_holds(const struct buffer *buffer, uint32_t offset, uint32_t length, uint64_t pattern)
{
    const uint8_t *expected = pattern_bytes(pattern);

    for (unsigned i = 0; i < buffer->count; i++) {
        uint32_t skipped = MIN(offset, buffer->sges[i].length);
        uint32_t part = MIN(length, buffer->sges[i].length - skipped);

        if (memcmp(bytes_of(&buffer->sges[i]) + skipped, expected, part) != 0)
            return false;
        offset -= skipped;
        length -= part;
        expected += part;
    }
    return !length;
}

bool buffer_is_blank(const struct buffer *buffer)
{
    for (unsigned i = 0; i < buffer->count; i++)
        if (!is_blank(bytes_of(&buffer->sges[i]), buffer->sges[i].length))
            return false;
    return true;
}

bool buffer_holds_part(const struct buffer *buffer, uint64_t pattern)
{
    const uint8_t *expected = pattern_bytes(pattern);

    if (buffer_is_blank(buffer) || buffer_holds(buffer, 0, buffer->length, pattern))
        return true;
    for (unsigned i = 0; i < buffer->count; i++) {
        const uint8_t *bytes = bytes_of(&buffer->sges[i]);

        for (uint32_t at = 0; at < buffer->sges[i].length; at++, expected++)
            if (bytes[at] != BLANK && bytes[at] != *expected)
                return false;
    }
    return true;
}

void buffers_finish(void)
{
    REQUIRE(is_blank(arena, used), "a byte landed outside what was granted, or too late");
    used = 0;
}
