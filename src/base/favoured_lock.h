/*
 * A lock that costs its one busy user no atomic operation. Such an operation waits for all earlier
 * stores, and so for the cache line of the packet just sent: it would halve the message rate.
 *
 * A thread that takes the lock many times in a row becomes its *favourite*, and from then on only
 * raises a flag. Any other thread takes the plain lock, ends the favour, and has the kernel run a
 * barrier on the favourite's CPU before it trusts that flag. The favour can be earned again.
 *
 * A former favourite may still raise its flag once, at any later time. So each has a *seat* with a
 * flag of its own, and keeps it.
 */
#pragma once

#include "base/lock.h"
#include "base/portable.h"

#define FAVOUR_SEATS 16

struct favour_seat {
    _Atomic(const void *) thread; /* set once */
    atomic_bool is_inside;
};

/* All zeroes is unlocked. */
struct favoured_lock {
    _Alignas(2 * CACHE_LINE) struct favour_seat *_Atomic favoured; /* or NULL */
    struct favour_seat *_Atomic inside; /* how it was last taken: by this seat, or else plainly */
    struct lock plain;
    struct lock turnstile;        /* held by a thread that has waited too long for `plain` */
    _Atomic(const void *) holder; /* of the plain lock */
    const void *last_holder;
    unsigned streak;
    atomic_uint work;
    struct favour_seat seats[FAVOUR_SEATS];
};

/* No lock favours anybody before this. It takes milliseconds in a process with several threads. */
void favours_enable(void);
bool favours_are_enabled(void);

OUT_OF_LINE void favoured_lock_acquire_plain(struct favoured_lock *lock);

/* Gives up at the deadline, which is on CLOCK_MONOTONIC. */
bool favoured_lock_try_until(struct favoured_lock *lock, uint64_t deadline);

/* Also true in a signal handler that has interrupted the favourite on its way in or out. */
bool favoured_lock_is_mine(const struct favoured_lock *lock);

static inline bool seat_is_mine(const struct favour_seat *seat)
{
    return atomic_load_explicit(&seat->thread, memory_order_relaxed) == __builtin_thread_pointer();
}

static inline void favoured_lock_acquire(struct favoured_lock *lock)
{
    struct favour_seat *seat = atomic_load_explicit(&lock->favoured, memory_order_relaxed);

    if (likely(seat && seat_is_mine(seat))) {
        atomic_store_explicit(&seat->is_inside, true, memory_order_relaxed);
        atomic_signal_fence(memory_order_seq_cst);
        if (likely(atomic_load_explicit(&lock->favoured, memory_order_acquire) == seat)) {
            atomic_store_explicit(&lock->inside, seat, memory_order_relaxed);
            return;
        }
        atomic_store_explicit(&seat->is_inside, false, memory_order_release);
    }
    favoured_lock_acquire_plain(lock);
}

static inline void favoured_lock_release_plain(struct favoured_lock *lock)
{
    atomic_store_explicit(&lock->holder, NULL, memory_order_relaxed);
    lock_release(&lock->plain);
}

static inline void favoured_lock_release(struct favoured_lock *lock)
{
    struct favour_seat *seat = atomic_load_explicit(&lock->inside, memory_order_relaxed);

    if (likely(seat))
        atomic_store_explicit(&seat->is_inside, false, memory_order_release);
    else
        favoured_lock_release_plain(lock);
}

/* For the holder: it has not merely polled in vain, so waiters may let it go on. */
static inline void favoured_lock_note_work(struct favoured_lock *lock)
{
    atomic_store_explicit(&lock->work, atomic_load_explicit(&lock->work, memory_order_relaxed) + 1,
                          memory_order_relaxed);
}

static inline bool favoured_lock_is_wanted(const struct favoured_lock *lock)
{
    return lock_is_wanted(&lock->plain);
}
