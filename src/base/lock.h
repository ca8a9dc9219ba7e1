/* A mutex that can tell whether anybody waits for it, so that a busy poller can stand back. */
#pragma once

#include "base/util.h"

#include <stdatomic.h>

/* All zeroes is unlocked. */
struct lock {
    atomic_uint state; /* 0 free, 1 held, 2 held and somebody may be asleep */
    atomic_uint waiters;
};

/* Returns false at the deadline, which is on CLOCK_MONOTONIC or TIME_NEVER. */
bool lock_wait_until(struct lock *lock, uint64_t deadline);
void lock_wake(struct lock *lock);

/* Sleeps, and is no cancellation point. Unlike a yield, it lets a thread of lower priority run. */
void nap(uint64_t time);

static inline bool lock_is_wanted(const struct lock *lock)
{
    return atomic_load_explicit(&lock->waiters, memory_order_relaxed);
}

static inline bool lock_is_held(const struct lock *lock)
{
    return atomic_load_explicit(&lock->state, memory_order_relaxed);
}

static inline void cpu_relax(void)
{
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#endif
}

static inline bool lock_try(struct lock *lock)
{
    unsigned unlocked = 0;

    return atomic_compare_exchange_strong(&lock->state, &unlocked, 1);
}

static inline void lock_acquire(struct lock *lock)
{
    if (unlikely(!lock_try(lock)))
        lock_wait_until(lock, TIME_NEVER);
}

static inline void lock_release(struct lock *lock)
{
    if (unlikely(atomic_exchange(&lock->state, 0) == 2))
        lock_wake(lock);
}
