#include "memory/kinds.h"

#include "base/checkers.h"
#include "memory/guarded.h"
#include "memory/indirect.h"
#include "memory/pins.h"

static void *locate(const struct hca_memory *kind, const struct hca_key *key, uint64_t position,
                    uint32_t *length, bool writing)
{
    (void)kind, (void)writing;
    return pin_locate(key->handle, position, length);
}

static bool copy(void *to, const void *from, size_t length)
{
    return !length || pins_copy(to, from, length, guarded_copy);
}

/*
 * Not by memcpy(), which a sanitizer would check, and which a tripwire could not tell from the
 * program's. An aligned word is stored whole.
 */
static UNCHECKED bool copy_unseen(void *to, const void *from, size_t length)
{
    typedef uint64_t __attribute__((aligned(1), may_alias)) word;
    volatile uint8_t *out = to, *end = out + length;
    const uint8_t *in = from;

    valgrind_ask(VALGRIND_MUTE, 1, 0);
    for (; end - out >= (ptrdiff_t)sizeof(word); out += sizeof(word), in += sizeof(word))
        *(volatile word *)out = *(const word *)in;
    while (out < end)
        *out++ = *in++;
    atomic_thread_fence(memory_order_release);
    valgrind_ask(VALGRIND_MUTE, -1, 0);
    return true;
}

static bool is_always_writable(void *word)
{
    return word;
}

/* The blocks are large, so that the longest copy fits the pieces of a span. */
static void *locate_nothing(const struct hca_memory *kind, const struct hca_key *key,
                            uint64_t position, uint32_t *length, bool writing)
{
    static uint8_t zeroes[64 << 10], drain[sizeof(zeroes)];

    (void)kind, (void)key, (void)position;
    *length = MIN(*length, sizeof(zeroes));
    return writing ? drain : zeroes;
}

const struct hca_memory memory_kinds[HCA_MEMORY_KINDS] = {
    [MEMORY_ON_DEMAND] = {NULL, copy, guarded_is_writable},
    [MEMORY_MOVED] = {locate, NULL, NULL},
    [MEMORY_MOVED_GUARDED] = {locate, copy, guarded_is_writable},
    [MEMORY_WATCHED] = {NULL, copy_unseen, is_always_writable},
    [MEMORY_INDIRECT] = {indirect_locate, NULL, NULL},
    [MEMORY_NULL] = {locate_nothing, NULL, NULL},
    [MEMORY_INDIRECT_WATCHED] = {indirect_locate, copy_unseen, is_always_writable},
};
