#include "base/file_growth.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

static sigset_t size_signal(void)
{
    sigset_t set;

    sigemptyset(&set);
    sigaddset(&set, SIGXFSZ);
    return set;
}

bool file_growth_begin(void)
{
    sigset_t set = size_signal(), before;
    struct rlimit limit;

    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur == RLIM_INFINITY)
        return false;
    pthread_sigmask(SIG_BLOCK, &set, &before);
    return !sigismember(&before, SIGXFSZ);
}

void file_growth_end(bool has_blocked_signal)
{
    if (!has_blocked_signal)
        return;

    int saved_errno = errno;
    sigset_t set = size_signal();

    /* Not through libc, whose wrapper could cancel a thread that holds a lock. */
    syscall(SYS_rt_sigtimedwait, &set, NULL, &(struct timespec){0}, _NSIG / 8);
    pthread_sigmask(SIG_UNBLOCK, &set, NULL);
    errno = saved_errno;
}

int file_reserve(int fd, long offset, long size)
{
    bool growth = file_growth_begin();
    int error = posix_fallocate(fd, offset, size);

    file_growth_end(growth);
    return -error;
}
