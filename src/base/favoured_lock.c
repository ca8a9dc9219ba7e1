#include "base/favoured_lock.h"

#include "base/clock.h"

#include <errno.h>
#include <linux/membarrier.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Ending a favour costs some microseconds. A streak this long has saved more than that. */
enum { STREAK_FOR_FAVOUR = 8192 };

/* A waiter may be overtaken for this long. Handing over at once would make every thread sleep. */
#define PATIENCE (200 * MICROSECOND)

void favoured_lock_enable(struct favoured_lock *lock)
{
    lock->is_enabled =
        syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0;
}

/* With the plain lock held. Returns false if the favourite is still inside at the deadline. */
static bool end_favour(struct favoured_lock *lock, uint64_t deadline)
{
    int saved_errno = errno;

    atomic_store(&lock->is_favouring, false);
    if (syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0)) {
        /*
         * A seccomp filter now forbids the barrier, so wait instead: no store stays in a CPU's
         * buffer for a millisecond.
         */
        lock->is_enabled = false;
        for (uint64_t until = clock_now() + MILLISECOND; clock_now() < until;)
            sched_yield();
    }
    errno = saved_errno;
    for (unsigned tries = 0; atomic_load(&lock->favourite_is_inside); tries++) {
        if (clock_now() > deadline) {
            atomic_store(&lock->is_favouring, true);
            return false;
        }
        /* Yielding alone would never let a favourite of lower priority run and leave. */
        if (tries > 100)
            nap(20 * MICROSECOND);
    }
    return true;
}

/*
 * A thread that posts one long copy after another has the lock again before a waiter has woken. So
 * a waiter that is out of patience shuts the turnstile, and newcomers stay behind it.
 */
static void wait_in_turn(struct favoured_lock *lock)
{
    if (unlikely(lock_is_held(&lock->turnstile))) {
        lock_acquire(&lock->turnstile);
        lock_release(&lock->turnstile);
    }
    if (likely(lock_try(&lock->plain)) || lock_wait_until(&lock->plain, clock_now() + PATIENCE))
        return;
    lock_acquire(&lock->turnstile);
    lock_acquire(&lock->plain);
    lock_release(&lock->turnstile);
}

void favoured_lock_acquire_plain(struct favoured_lock *lock)
{
    const void *self = __builtin_thread_pointer();

    wait_in_turn(lock);
    atomic_store_explicit(&lock->holder, self, memory_order_relaxed);
    if (atomic_load_explicit(&lock->is_favouring, memory_order_relaxed))
        end_favour(lock, TIME_NEVER);
    lock->streak = lock->last_holder == self ? lock->streak + 1 : 0;
    lock->last_holder = self;
    if (lock->streak >= STREAK_FOR_FAVOUR && lock->is_enabled &&
        (!lock->favourite || is_favourite(lock))) {
        lock->favourite = self;
        lock->is_favouring = true;
    }
}

bool favoured_lock_try_until(struct favoured_lock *lock, uint64_t deadline)
{
    if (!lock_try(&lock->plain) && !lock_wait_until(&lock->plain, deadline))
        return false;
    atomic_store_explicit(&lock->holder, __builtin_thread_pointer(), memory_order_relaxed);
    if (!lock->is_favouring || is_favourite(lock) || end_favour(lock, deadline))
        return true;
    favoured_lock_release_plain(lock);
    return false;
}
