/* Stand-ins for the functions that give heap memory back: see memory/heap.h. */
#include "memory/heap.h"
#include "preload/hooks.h"
#include "preload/preload.h"

#include <malloc.h>
#include <stdlib.h>

NEXT(realloc)

static void find_free_and_call(void *block);

static void (*_Atomic next_free)(void *) = find_free_and_call;

/* dlsym() may call free() on the text of an earlier error. That call returns at once, and leaks. */
static void find_free_and_call(void *block)
{
    static __thread volatile bool is_finding __attribute__((tls_model("initial-exec")));

    if (is_finding)
        return;
    is_finding = true;
    next_free = dlsym(RTLD_NEXT, "free");
    is_finding = false;
    next_free(block);
}

__attribute__((constructor)) static void meet_allocator(void)
{
    find_free_and_call(NULL);
    heap_meet_allocator(next_free);
}

EXPORT void free(void *block)
{
    void (*next)(void *) = atomic_load_explicit(&next_free, memory_order_relaxed);

    if (anything_is_pinned() && block)
        heap_free(block, next);
    else
        next(block);
}

EXPORT void *realloc(void *block, size_t size)
{
    return anything_is_pinned() && block ? heap_reallocate(block, size, next_realloc())
                                         : next_realloc()(block, size);
}

#ifdef __GLIBC__

NEXT(malloc_trim)
NEXT(mallopt)
NEXT(brk)

EXPORT int mallopt(int parameter, int value)
{
    int result = next_mallopt()(parameter, value);

    heap_forget_tuning();
    return result;
}

EXPORT int malloc_trim(size_t pad)
{
    struct change change =
        change_of(CHANGE_MAY_DROP_FREED, 0, anything_is_pinned() ? PTRDIFF_MAX : 0, "malloc_trim");

    changes_begin(&change, 1);

    int result = next_malloc_trim()(pad);

    changes_end(&change, 1, true);
    return result;
}

/* An allocator calls sbrk() as it starts, when dlsym() might call it back. */
void *
__sbrk(intptr_t increment); /* NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static struct change lowering_break(uintptr_t to, const char *cause)
{
    return change_of(CHANGE_MAY_DROP, page_up(to), anything_is_pinned() ? heap_break() : 0, cause);
}

EXPORT_HOOKED void *sbrk(intptr_t increment)
{
    struct change change = lowering_break(heap_break() + MIN(increment, 0), "sbrk");

    changes_begin(&change, 1);

    void *result = __sbrk(increment);

    changes_end(&change, 1, true);
    return result;
}

EXPORT_HOOKED int brk(void *address)
{
    struct change change = lowering_break((uintptr_t)address ?: heap_break(), "brk");

    changes_begin(&change, 1);

    int result = next_brk()(address);

    changes_end(&change, 1, true);
    return result;
}

#endif
