#include "base/file_growth.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

static sigset_t set_of(int signal)
{
    sigset_t set;

    sigemptyset(&set);
    sigaddset(&set, signal);
    return set;
}

/* Returns false if the program has blocked it already. */
static bool block(int signal)
{
    sigset_t set = set_of(signal), before;

    pthread_sigmask(SIG_BLOCK, &set, &before);
    return !sigismember(&before, signal);
}

static void discard_and_unblock(int signal)
{
    int saved_errno = errno;
    sigset_t set = set_of(signal);

    /* Not through libc, whose wrapper could cancel a thread that holds a lock. */
    syscall(SYS_rt_sigtimedwait, &set, NULL, &(struct timespec){0}, _NSIG / 8);
    pthread_sigmask(SIG_UNBLOCK, &set, NULL);
    errno = saved_errno;
}

bool file_growth_begin(void)
{
    struct rlimit limit;

    return (getrlimit(RLIMIT_FSIZE, &limit) || limit.rlim_cur != RLIM_INFINITY) && block(SIGXFSZ);
}

void file_growth_end(bool has_blocked_signal)
{
    if (has_blocked_signal)
        discard_and_unblock(SIGXFSZ);
}

long write_without_signal(int fd, const void *bytes, unsigned long length)
{
    bool growth = file_growth_begin(), has_blocked_pipe = block(SIGPIPE);
    long written;

    while ((written = syscall(SYS_write, fd, bytes, length)) < 0 && errno == EINTR)
        continue;
    if (has_blocked_pipe)
        discard_and_unblock(SIGPIPE);
    file_growth_end(growth);
    return written;
}

int file_reserve(int fd, long offset, long size)
{
    bool growth = file_growth_begin();
    int error = posix_fallocate(fd, offset, size);

    file_growth_end(growth);
    return -error;
}
