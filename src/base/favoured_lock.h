/*
 * A lock that costs its one busy user no atomic operation. Such an operation waits for all earlier
 * stores, and so for the cache line of the packet just sent: it would halve the message rate.
 *
 * The first thread to take the lock many times in a row becomes its *favourite*, and from then on
 * only raises a flag. Any other thread takes the plain lock, ends the favour, and has the kernel
 * run a barrier on the favourite's CPU before it trusts that flag. The favour can be earned again.
 */
#pragma once

#include "base/lock.h"
#include "base/portable.h"

/* All zeroes is unlocked, and favours nobody until favoured_lock_enable(). */
struct favoured_lock {
    _Atomic(const void *) favourite; /* set once */
    atomic_bool is_favouring;
    atomic_bool favourite_is_inside;
    atomic_bool is_enabled;
    struct lock plain;
    struct lock turnstile;        /* held by a thread that has waited too long for `plain` */
    _Atomic(const void *) holder; /* of the plain lock */
    const void *last_holder;
    unsigned streak;
};

/* Takes milliseconds in a process that has several threads. */
void favoured_lock_enable(struct favoured_lock *lock);

OUT_OF_LINE void favoured_lock_acquire_plain(struct favoured_lock *lock);

/* Gives up at the deadline, which is on CLOCK_MONOTONIC. */
bool favoured_lock_try_until(struct favoured_lock *lock, uint64_t deadline);

static inline bool is_favourite(const struct favoured_lock *lock)
{
    return atomic_load_explicit(&lock->favourite, memory_order_relaxed) ==
           __builtin_thread_pointer();
}

static inline void favoured_lock_acquire(struct favoured_lock *lock)
{
    if (likely(is_favourite(lock))) {
        atomic_store_explicit(&lock->favourite_is_inside, true, memory_order_relaxed);
        atomic_signal_fence(memory_order_seq_cst);
        if (likely(atomic_load_explicit(&lock->is_favouring, memory_order_acquire)))
            return;
        atomic_store_explicit(&lock->favourite_is_inside, false, memory_order_release);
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
    if (likely(is_favourite(lock) &&
               atomic_load_explicit(&lock->favourite_is_inside, memory_order_relaxed)))
        atomic_store_explicit(&lock->favourite_is_inside, false, memory_order_release);
    else
        favoured_lock_release_plain(lock);
}

static inline bool favoured_lock_is_mine(const struct favoured_lock *lock)
{
    return (is_favourite(lock) && lock->favourite_is_inside) ||
           lock->holder == __builtin_thread_pointer();
}

static inline bool favoured_lock_is_wanted(const struct favoured_lock *lock)
{
    return lock_is_wanted(&lock->plain);
}
