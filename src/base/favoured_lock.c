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

#define SHORTEST_PAUSE 250 /* nanoseconds */
#define BURST_TIME     (50 * MICROSECOND)

static atomic_bool are_enabled;

void favours_enable(void)
{
    are_enabled = syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0;
}

bool favours_are_enabled(void)
{
    return are_enabled;
}

static void run_barrier_everywhere(void)
{
    int saved_errno = errno;

    if (syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0)) {
        /*
         * A seccomp filter now forbids the barrier, so wait instead: no store stays in a CPU's
         * buffer for a millisecond.
         */
        are_enabled = false;
        for (uint64_t until = clock_now() + MILLISECOND; clock_now() < until;)
            sched_yield();
    }
    errno = saved_errno;
}

/* With the plain lock held. Returns false if the favourite is still inside at the deadline. */
static bool end_favour(struct favoured_lock *lock, struct favour_seat *seat, uint64_t deadline)
{
    atomic_store(&lock->favoured, NULL);
    run_barrier_everywhere();
    for (unsigned tries = 0; atomic_load(&seat->is_inside); tries++) {
        if (clock_now() > deadline) {
            atomic_store(&lock->favoured, seat);
            return false;
        }
        /* Yielding alone would never let a favourite of lower priority run and leave. */
        if (tries > 100)
            nap(20 * MICROSECOND);
    }
    return true;
}

/* The second half of taking the lock plainly. */
static bool get_past_favourite(struct favoured_lock *lock, uint64_t deadline)
{
    struct favour_seat *seat = atomic_load_explicit(&lock->favoured, memory_order_relaxed);

    atomic_store_explicit(&lock->holder, __builtin_thread_pointer(), memory_order_relaxed);
    if (seat && !seat_is_mine(seat) && !end_favour(lock, seat, deadline))
        return false;
    atomic_store_explicit(&lock->inside, NULL, memory_order_relaxed);
    return true;
}

static void favour_caller(struct favoured_lock *lock)
{
    for (struct favour_seat *seat = lock->seats; seat < lock->seats + FAVOUR_SEATS; seat++) {
        if (!seat->thread)
            seat->thread = __builtin_thread_pointer();
        if (seat_is_mine(seat)) {
            lock->favoured = seat;
            return;
        }
    }
}

/*
 * Each change of hands moves dozens of cache lines, and takes longer than many calls do. So a
 * waiter lets a holder that is getting work done go on for a while. It looks rarely, so as not to
 * slow that.
 */
static bool wait_for_pause(struct favoured_lock *lock)
{
    uint64_t start = clock_now();

    for (uint64_t gap = SHORTEST_PAUSE, now = start; now - start < BURST_TIME;
         gap = MIN(4 * gap, BURST_TIME / 4)) {
        unsigned work = atomic_load_explicit(&lock->work, memory_order_relaxed);

        for (uint64_t until = now + gap; (now = clock_now()) < until;)
            cpu_relax();
        if (atomic_load_explicit(&lock->work, memory_order_relaxed) == work)
            return lock_try(&lock->plain);
    }
    return false;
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
    if (likely(lock_try(&lock->plain)) || wait_for_pause(lock) ||
        lock_wait_until(&lock->plain, clock_now() + PATIENCE))
        return;
    lock_acquire(&lock->turnstile);
    lock_acquire(&lock->plain);
    lock_release(&lock->turnstile);
}

void favoured_lock_acquire_plain(struct favoured_lock *lock)
{
    const void *self = __builtin_thread_pointer();

    wait_in_turn(lock);
    get_past_favourite(lock, TIME_NEVER);
    lock->streak = lock->last_holder == self ? lock->streak + 1 : 1;
    lock->last_holder = self;
    if (lock->streak % STREAK_FOR_FAVOUR == 0 && are_enabled)
        favour_caller(lock);
}

bool favoured_lock_try_until(struct favoured_lock *lock, uint64_t deadline)
{
    if (!lock_try(&lock->plain) && !lock_wait_until(&lock->plain, deadline))
        return false;
    if (get_past_favourite(lock, deadline))
        return true;
    favoured_lock_release_plain(lock);
    return false;
}

bool favoured_lock_is_mine(const struct favoured_lock *lock)
{
    for (const struct favour_seat *seat = lock->seats; seat < lock->seats + FAVOUR_SEATS; seat++)
        if (seat_is_mine(seat) && seat->is_inside)
            return true;
    return lock->holder == __builtin_thread_pointer();
}
