/*
 * What the program is about to do to its mappings. A stand-in describes its call, and makes it
 * between changes_begin() and changes_end(). No lock is held during the call, because middleware
 * hooks it and may call verbs from there. An access to the pages concerned waits meanwhile.
 */
#pragma once

#include "base/list.h"
#include "base/raw_memory.h"

#include <stdatomic.h>

enum change_kind {
    CHANGE_UNMAP,    /* the pages leave: they are moved aside */
    CHANGE_DISCARD,  /* the same, but they cannot be moved: they are copied aside */
    CHANGE_MAY_DROP, /* an allocator may drop some: they are copied, and looked for afterwards */
    CHANGE_MAY_DROP_FREED, /* the same, but only pages that the program has freed */
    CHANGE_MOVE,
    CHANGE_PROTECT,
    CHANGE_UNSHARE, /* the pages stay, but peers may no longer map them */
};

struct change {
    enum change_kind kind;
    uintptr_t start, end; /* whole pages */
    const char *cause;    /* the name of the call */
    int protection;       /* the new one */
    uintptr_t to;         /* where a move has taken `start`, or 0 if unknown; set before the end */

    /* The rest is for changes.c. */
    bool is_active;
    const void *thread;
    struct list pieces, saved;
};

static inline struct change change_of(enum change_kind kind, uintptr_t start, uintptr_t end,
                                      const char *cause)
{
    return (struct change){.kind = kind,
                           .start = page_down(start),
                           .end = start < end ? page_up(end) : 0,
                           .cause = cause};
}

extern atomic_uint pin_count;

static inline bool anything_is_pinned(void)
{
    return unlikely(atomic_load_explicit(&pin_count, memory_order_relaxed));
}

/* Whether any page of a range is pinned. */
bool range_is_pinned(uintptr_t start, uintptr_t end);

/* Notes that the program has freed these bytes. Returns whether any is pinned. */
bool range_note_freed(uintptr_t start, uintptr_t end);

/* For the changes of one call. Both keep errno. If the call failed, all is as it was. */
void changes_begin(struct change *changes, unsigned count);
void changes_end(struct change *changes, unsigned count, bool has_succeeded);

/*
 * Waits a moment for another thread's change, with the registry's lock released. Returns false if
 * the change is this thread's own, or has taken too long. `*since` starts as 0.
 */
bool change_await(const struct change *change, uint64_t *since);
