/* A mutex that can tell whether anybody waits for it, so that a busy poller can stand back. */
#pragma once

#include "base/util.h"

#include <stdatomic.h>

/* All zeroes is unlocked. */
struct lock {
    atomic_uint state; /* 0 free, 1 held, 2 held and somebody may be asleep */
    atomic_uint waiters;
};

void lock_wait(struct lock *lock);
void lock_wake(struct lock *lock);

static inline bool lock_is_wanted(const struct lock *lock)
{
    return atomic_load_explicit(&lock->waiters, memory_order_relaxed);
}

static inline void lock_acquire(struct lock *lock)
{
    unsigned free = 0;

    if (unlikely(!atomic_compare_exchange_strong(&lock->state, &free, 1)))
        lock_wait(lock);
}

static inline void lock_release(struct lock *lock)
{
    if (unlikely(atomic_exchange(&lock->state, 0) == 2))
        lock_wake(lock);
}
