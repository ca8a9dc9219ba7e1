#include "base/lock.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The lock is mostly held for well under a microsecond. */
enum { SPINS = 200 };

static void futex(struct lock *lock, int operation, unsigned value)
{
    int saved_errno = errno;

    syscall(SYS_futex, &lock->state, operation, value, NULL, NULL, 0);
    errno = saved_errno;
}

void lock_wait(struct lock *lock)
{
    bool taken = false;

    atomic_fetch_add(&lock->waiters, 1);
    for (int spin = 0; spin < SPINS && !taken; spin++) {
        cpu_relax();
        taken = !atomic_load_explicit(&lock->state, memory_order_relaxed) && lock_try(lock);
    }
    while (!taken && atomic_exchange(&lock->state, 2))
        futex(lock, FUTEX_WAIT_PRIVATE, 2);
    atomic_fetch_sub(&lock->waiters, 1);
}

void lock_wake(struct lock *lock)
{
    futex(lock, FUTEX_WAKE_PRIVATE, 1);
}
