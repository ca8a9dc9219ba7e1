#include "memory/heap.h"

#include "memory/guarded.h"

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

/* For a change that does not happen inside a call that we wrap. */
static void announce(struct change change)
{
    changes_begin(&change, 1);
    changes_end(&change, 1, true);
}

static void ignore_allocation(const volatile void *block, size_t size)
{
    (void)block, (void)size;
}

/* A sanitizer unmaps a freed large block later, when its quarantine ends. So save its pages now. */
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

    /* Only libc itself defines __ctype_b_loc: no allocator, sanitizer or old libpthread does. */
    is_libcs = dladdr((void *)next_free, &allocator) &&
               dladdr(dlsym(RTLD_NEXT, "__ctype_b_loc"), &libc) &&
               allocator.dli_fbase == libc.dli_fbase;
    if (__sanitizer_install_malloc_and_free_hooks)
        __sanitizer_install_malloc_and_free_hooks(ignore_allocation, keep_from_sanitizer);
}

/*
 * A block that is a mapping of its own is resized by mremap(). Its pages below `kept` may move, and
 * the rest are dropped.
 */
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

    /* If mremap() fails, the allocator copies the block, and the old pages are gone. */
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

/* Up to this size a chunk goes to a cache if there is room, and then trims nothing. */
#define CACHED_SIZE 1040
/* Other threads' arenas lie in heaps of this size and alignment. */
#define ARENA_HEAP_SIZE (64UL << 20)

struct arena_heap {
    const void *arena;
    const struct arena_heap *before;
    size_t size; /* in use */
};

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

static const struct arena_heap *arena_heap_of(const struct chunk *chunk)
{
    return chunk->size & IS_IN_ARENA ? (void *)((uintptr_t)chunk & -ARENA_HEAP_SIZE) : NULL;
}

/*
 * glibc *trims* a heap, giving pages back to the kernel, when a freed chunk merges with the *top*.
 * That is the last chunk, which is always free.
 */
struct trim {
    const struct arena_heap *heap; /* or NULL, for the main one */
    uintptr_t top, end;            /* the top after the free; or 0 */
    struct change changes[2];      /* at the top, and in earlier heaps */
};

/*
 * glibc trims only a top above some threshold, which it raises by itself but never lowers. So a top
 * no larger than one that it has kept before is safe.
 */
static atomic_size_t largest_top_kept;

void heap_forget_tuning(void)
{
    largest_top_kept = 0;
}

/* A change must copy the pinned pages at the top, so one is begun only if a trim is likely. */
static void begin_trim(struct trim *trim, const struct chunk *chunk, const char *cause)
{
    uintptr_t start = (uintptr_t)chunk - (chunk->size & BEFORE_IS_USED ? 0 : chunk->before);
    uintptr_t end = end_of(chunk);
    const struct arena_heap *heap = arena_heap_of(chunk);

    *trim = (struct trim){.heap = heap};
    if (end - start <= CACHED_SIZE)
        return;
    /*
     * A trim would not drop pages that peers map, so make them private. This is the one moment when
     * no thread is storing to them.
     */
    if (range_note_freed((uintptr_t)chunk, end))
        announce(change_of(CHANGE_UNSHARE, page_up((uintptr_t)(chunk + 1)), page_down(end), cause));

    uintptr_t heap_end = heap ? (uintptr_t)heap + heap->size : heap_break();

    if (end_of((const struct chunk *)end) != heap_end)
        return;

    /* glibc unmaps an arena's later heap once it is empty, and may then trim the one before. */
    bool empties_heap = heap && heap->before && page_down(start) == (uintptr_t)heap;

    if (empties_heap)
        trim->changes[1] = change_of(CHANGE_MAY_DROP_FREED, 0, PTRDIFF_MAX, cause);
    else if (range_is_pinned(start, heap_end))
        *trim = (struct trim){.heap = heap, .top = start, .end = heap_end};
    if (empties_heap ||
        (trim->end - trim->top > largest_top_kept && end - (uintptr_t)chunk > CACHED_SIZE))
        trim->changes[0] = change_of(CHANGE_MAY_DROP, start, heap_end, cause);
    changes_begin(trim->changes, ARRAY_SIZE(trim->changes));
}

/* Reads a word that another thread may have unmapped by now. Returns 0 in that case. */
static size_t peek(const size_t *word)
{
    size_t value;

    return guarded_copy(&value, word, sizeof(value)) ? value : 0;
}

/* A trim that we did not foresee shows only afterwards, when the contents are already lost. */
static void notice_trim(uintptr_t new_end, uintptr_t old_end)
{
    if (unlikely(new_end < old_end))
        announce(change_of(CHANGE_MAY_DROP, page_up(new_end), old_end, "free"));
}

static void end_trim(struct trim *trim)
{
    size_t size = trim->end - trim->top;

    changes_end(trim->changes, ARRAY_SIZE(trim->changes), true);
    if (size && trim->changes[0].is_active) {
        if ((peek(&((const struct chunk *)trim->top)->size) & ~CHUNK_FLAGS) == size)
            largest_top_kept = size;
    } else if (size && trim->heap) {
        notice_trim((uintptr_t)trim->heap + peek(&trim->heap->size), trim->end);
    }
}

static OUT_OF_LINE void free_mapping(void *block, void (*next)(void *))
{
    const struct chunk *chunk = chunk_of(block);
    uintptr_t header_end = page_up((uintptr_t)block);
    /* free() has yet to read the header, so that page cannot be moved. */
    struct change changes[] = {
        change_of(CHANGE_DISCARD, (uintptr_t)chunk - chunk->before, header_end, "free"),
        change_of(CHANGE_UNMAP, header_end, end_of(chunk), "free"),
    };

    changes_begin(changes, ARRAY_SIZE(changes));
    next(block);
    changes_end(changes, ARRAY_SIZE(changes), true);
}

static OUT_OF_LINE void free_on_heap(void *block, void (*next)(void *))
{
    struct trim trim;

    begin_trim(&trim, chunk_of(block), "free");
    next(block);
    end_trim(&trim);
}

void heap_free(void *block, void (*next)(void *))
{
    uintptr_t heap_end = heap_break();

    if (!is_libcs ||
        (chunk_of(block)->size < CACHED_SIZE && (chunk_of(block)->size & BEFORE_IS_USED)))
        next(block);
    else if (chunk_of(block)->size & IS_MAPPED)
        free_mapping(block, next);
    else
        free_on_heap(block, next);
    notice_trim(heap_break(), heap_end); /* merging cached chunks may also trim */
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

    struct trim trim;

    begin_trim(&trim, chunk, "realloc");

    void *result = next(block, size);

    end_trim(&trim);
    notice_trim(heap_break(), heap_end);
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
