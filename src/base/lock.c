#include "base/lock.h"

#include "base/clock.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* The lock is mostly held for well under a microsecond. */
enum { SPINS = 200 };

/* Returns false if the deadline has passed. */
static bool futex(struct lock *lock, int operation, unsigned value, uint64_t deadline)
{
    int saved_errno = errno;
    struct timespec until = timespec_of(deadline);
    bool is_late =
        syscall(SYS_futex, &lock->state, operation, value, deadline == TIME_NEVER ? NULL : &until,
                NULL, FUTEX_BITSET_MATCH_ANY) < 0 &&
        errno == ETIMEDOUT;

    errno = saved_errno;
    return !is_late;
}

bool lock_wait_until(struct lock *lock, uint64_t deadline)
{
    bool taken = false;

    atomic_fetch_add(&lock->waiters, 1);
    for (int spin = 0; spin < SPINS && !taken; spin++) {
        cpu_relax();
        taken = !atomic_load_explicit(&lock->state, memory_order_relaxed) && lock_try(lock);
    }
    while (!taken && !(taken = !atomic_exchange(&lock->state, 2)) &&
           futex(lock, FUTEX_WAIT_BITSET_PRIVATE, 2, deadline))
        continue;
    atomic_fetch_sub(&lock->waiters, 1);
    return taken;
}

void lock_wake(struct lock *lock)
{
    futex(lock, FUTEX_WAKE_PRIVATE, 1, TIME_NEVER);
}

void nap(uint64_t time)
{
    int saved_errno = errno;
    struct timespec length = timespec_of(time);

    syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, &length, NULL);
    errno = saved_errno;
}
