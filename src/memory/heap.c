#include "memory/heap.h"

#include <dlfcn.h>
#include <malloc.h>
#include <stdlib.h>

/* Above this size, a block of musl's or of a sanitizer's is a mapping of its own. */
#define OWN_MAPPING_SIZE (128U << 10)

static bool is_libcs;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
__attribute__((weak)) int __sanitizer_get_ownership(const volatile void *block);
__attribute__((weak)) size_t __sanitizer_get_allocated_size(const volatile void *block);
__attribute__((weak)) int
__sanitizer_install_malloc_and_free_hooks(void (*allocated)(const volatile void *, size_t),
                                          void (*freeing)(const volatile void *));
#ifdef __GLIBC__
extern void *__curbrk;
#endif
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* For a change that takes effect apart from any call of ours. */
static void announce(struct change change)
{
    changes_begin(&change, 1);
    changes_end(&change, 1, true);
}

static void ignore_allocation(const volatile void *block, size_t size)
{
    (void)block, (void)size;
}

/* A sanitizer unmaps a large block when its quarantine ends, and uses it for nothing until then. */
static void keep_from_sanitizer(const volatile void *block)
{
    uintptr_t start = (uintptr_t)block;

    if (!anything_is_pinned() || !__sanitizer_get_ownership(block))
        return;

    size_t size = __sanitizer_get_allocated_size(block);

    if (size > OWN_MAPPING_SIZE)
        announce(
            change_of(CHANGE_DISCARD, start, start + size, "free")); /* realloc may yet read it */
}

void heap_meet_allocator(void (*next_free)(void *))
{
    Dl_info allocator, libc;

    /* No allocator or sanitizer brings this function along. */
    is_libcs = dladdr((void *)next_free, &allocator) &&
               dladdr(dlsym(RTLD_NEXT, "__errno_location"), &libc) &&
               allocator.dli_fbase == libc.dli_fbase;
    if (__sanitizer_install_malloc_and_free_hooks)
        __sanitizer_install_malloc_and_free_hooks(ignore_allocation, keep_from_sanitizer);
}

/* A block that is a mapping grows or shrinks by mremap(), up to `kept` from its old place. */
static void *reallocate_mapping(void *block, size_t size, void *(*next)(void *, size_t),
                                uintptr_t start, uintptr_t kept, uintptr_t end)
{
    struct change changes[] = {
        change_of(CHANGE_MOVE, start, MIN(kept, end), "realloc"),
        change_of(CHANGE_DISCARD, page_up(kept), end, "realloc"),
    };
    uintptr_t offset = (uintptr_t)block - changes[0].start;

    changes_begin(changes, ARRAY_SIZE(changes));

    void *result = next(block, size);
    uintptr_t to = (uintptr_t)result - offset;

    /* If that call fails the allocator copies, and the pages are gone. */
    changes[0].to = to == page_down(to) ? to : 0;
    changes_end(changes, ARRAY_SIZE(changes), result);
    return result;
}

#ifdef __GLIBC__

/* The two words before a block. */
struct chunk {
    size_t before; /* the size of a free chunk before it; or how far into its mapping it lies */
    size_t size;   /* with these flags */
};

enum { BEFORE_IS_USED = 1, IS_MAPPED = 2, IS_IN_ARENA = 4, CHUNK_FLAGS = 7 };

/* Up to this size a chunk goes to a cache, and trims nothing. */
#define CACHED_SIZE 1040
/* Other threads' arenas lie in heaps of this size and alignment, whose third word is their use. */
#define ARENA_HEAP_SIZE (64UL << 20)

static const struct chunk *chunk_of(const void *block)
{
    return (const struct chunk *)block - 1;
}

static uintptr_t end_of(const struct chunk *chunk)
{
    return (uintptr_t)chunk + (__atomic_load_n(&chunk->size, __ATOMIC_RELAXED) & ~CHUNK_FLAGS);
}

uintptr_t heap_break(void)
{
    return (uintptr_t)__atomic_load_n(&__curbrk, __ATOMIC_RELAXED);
}

static uintptr_t heap_end_of(const struct chunk *chunk)
{
    const size_t *heap = (const size_t *)((uintptr_t)chunk & -ARENA_HEAP_SIZE);

    return chunk->size & IS_IN_ARENA ? (uintptr_t)heap + heap[2] : heap_break();
}

/* The heap shrinks by a free that reaches its top: the last chunk, which is always free. */
static struct change foresee_trim(const struct chunk *chunk, const char *cause)
{
    uintptr_t start = (uintptr_t)chunk - (chunk->size & BEFORE_IS_USED ? 0 : chunk->before);
    uintptr_t end = end_of(chunk);

    if (end - start <= CACHED_SIZE)
        return (struct change){0};
    /* Pages that peers map would outlast a trim. Only now is nobody storing to them. */
    if (range_note_freed((uintptr_t)chunk, end))
        announce(change_of(CHANGE_UNSHARE, page_up((uintptr_t)(chunk + 1)), page_down(end), cause));

    uintptr_t heap_end = heap_end_of(chunk);
    bool reaches_top = end_of((const struct chunk *)end) == heap_end;

    return change_of(CHANGE_MAY_DROP, start, reaches_top ? heap_end : 0, cause);
}

/* It also shrinks when cached chunks are merged. That shows only afterwards, with the contents
 * gone. */
static void notice_trim(uintptr_t old_end)
{
    if (unlikely(heap_break() < old_end))
        announce(change_of(CHANGE_MAY_DROP, page_up(heap_break()), old_end, "free"));
}

static OUT_OF_LINE void free_with_care(void *block, void (*next)(void *))
{
    const struct chunk *chunk = chunk_of(block);
    struct change changes[2] = {0};
    uintptr_t header_end = page_up((uintptr_t)block);

    if (chunk->size & IS_MAPPED) {
        /* free() has yet to read the header, so that page cannot be moved. */
        changes[0] =
            change_of(CHANGE_DISCARD, (uintptr_t)chunk - chunk->before, header_end, "free");
        changes[1] = change_of(CHANGE_UNMAP, header_end, end_of(chunk), "free");
    } else {
        changes[0] = foresee_trim(chunk, "free");
    }
    changes_begin(changes, ARRAY_SIZE(changes));
    next(block);
    changes_end(changes, ARRAY_SIZE(changes), true);
}

void heap_free(void *block, void (*next)(void *))
{
    uintptr_t heap_end = heap_break();

    if (!is_libcs ||
        (chunk_of(block)->size < CACHED_SIZE && (chunk_of(block)->size & BEFORE_IS_USED)))
        next(block);
    else
        free_with_care(block, next);
    notice_trim(heap_end);
}

void *heap_reallocate(void *block, size_t size, void *(*next)(void *, size_t))
{
    if (!is_libcs || size > PTRDIFF_MAX)
        return next(block, size);
    if (!size) {
        free(block);
        return NULL;
    }

    const struct chunk *chunk = chunk_of(block);
    uintptr_t heap_end = heap_break();

    if (chunk->size & IS_MAPPED) {
        size_t needed = ALIGN_UP(size + sizeof(size_t), sizeof(*chunk)) + sizeof(size_t);

        return reallocate_mapping(block, size, next, (uintptr_t)chunk - chunk->before,
                                  (uintptr_t)chunk + needed, end_of(chunk));
    }

    struct change change = foresee_trim(chunk, "realloc");

    changes_begin(&change, 1);

    void *result = next(block, size);

    changes_end(&change, 1, true);
    notice_trim(heap_end);
    return result;
}

#else

static struct change foresee_free(void *block, const char *cause)
{
    size_t size = is_libcs ? malloc_usable_size(block) : 0;

    return change_of(size > OWN_MAPPING_SIZE ? CHANGE_DISCARD : CHANGE_MAY_DROP, (uintptr_t)block,
                     (uintptr_t)block + size, cause);
}

void heap_free(void *block, void (*next)(void *))
{
    struct change change = foresee_free(block, "free");

    changes_begin(&change, 1);
    next(block);
    changes_end(&change, 1, true);
}

void *heap_reallocate(void *block, size_t size, void *(*next)(void *, size_t))
{
    struct change change = foresee_free(block, "realloc");

    if (change.kind == CHANGE_DISCARD && size > OWN_MAPPING_SIZE && size <= PTRDIFF_MAX)
        return reallocate_mapping(block, size, next, change.start, (uintptr_t)block + size,
                                  change.end);
    changes_begin(&change, 1);

    void *result = next(block, size);

    changes_end(&change, 1, result);
    return result;
}

#endif
