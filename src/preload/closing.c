/*
 * Stand-ins for the libc functions that close or replace a descriptor. They spare the library's
 * own, which the program knows nothing of. Until it has any, they only pass the call on.
 */

/* These would rename the very functions that are defined here. */
#undef _FILE_OFFSET_BITS
#undef _TIME_BITS

#include "base/descriptor.h"
#include "base/log.h"
#include "base/portable.h"
#include "preload/devices.h"
#include "preload/preload.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static int bare_close_range(unsigned first, unsigned last, int flags)
{
    return syscall(SYS_close_range, first, last, flags);
}

static void bare_closefrom(int first)
{
    if (bare_close_range(MAX(first, 0), UINT_MAX, 0))
        for (long fd = MAX(first, 0), limit = sysconf(_SC_OPEN_MAX); fd < limit; fd++)
            syscall(SYS_close, fd);
}

NEXT(close)
NEXT_OR(close_range, bare_close_range)
NEXT_OR(closefrom, bare_closefrom)
NEXT(dup2)
NEXT(dup3)
NEXT(freopen)

static bool must_take_care(void)
{
    return unlikely(descriptors_are_in_use()) && descriptors_are_of_this_process();
}

/*
 * Closing a kept descriptor does nothing, and succeeds. A program that found the number in
 * /proc/self/fd expects that, and one that closes every number ignores the result.
 */
EXPORT int close(int fd)
{
    if (fd < 0 || !must_take_care())
        return next_close()(fd);
    devices_close_range(fd, fd);
    descriptors_lock();
    descriptors_forget_exposed(fd, fd);

    /*
     * The real close() may block, so it runs without the lock. By then the library could have
     * opened a number that is free now, so such a number is not passed on.
     */
    bool is_kept = descriptor_first_kept(fd, fd) >= 0;
    bool is_free = !is_kept && fcntl(fd, F_GETFD) < 0;

    descriptors_unlock();
    return is_kept ? 0 : is_free ? -1 : next_close()(fd);
}

/* Calls `close_part` for each stretch between kept descriptors. */
static int close_around_ours(unsigned first, unsigned last, int flags,
                             int (*close_part)(unsigned first, unsigned last, int flags))
{
    int result = 0;

    devices_close_range(first, last);
    descriptors_lock();
    for (unsigned from = first; result == 0 && from <= last;) {
        int kept = descriptor_first_kept(from, last);

        if (kept < 0 || (unsigned)kept > from)
            result = close_part(from, kept < 0 ? last : kept - 1U, flags);
        if (kept < 0)
            break;
        from = kept + 1;
    }
    if (result == 0)
        descriptors_forget_exposed(first, last);
    descriptors_unlock();
    return result;
}

EXPORT int close_range(unsigned first, unsigned last, int flags)
{
    /* Any other flag closes nothing. */
    if (first > last || (flags & ~CLOSE_RANGE_UNSHARE) || !must_take_care())
        return next_close_range()(first, last, flags);
    return close_around_ours(first, last, flags, next_close_range());
}

/* Unlike close_range(), closefrom() works on any kernel. */
static int close_without_fail(unsigned first, unsigned last, int flags)
{
    if (last == UINT_MAX)
        next_closefrom()((int)first);
    else if (next_close_range()(first, last, flags))
        for (unsigned fd = first; fd <= last; fd++)
            syscall(SYS_close, fd);
    return 0;
}

EXPORT void closefrom(int first)
{
    if (must_take_care())
        close_around_ours(MAX(first, 0), UINT_MAX, 0, close_without_fail);
    else
        next_closefrom()(first);
}

static void note_replaced(int fd)
{
    if (fd == STDERR_FILENO && descriptors_are_of_this_process())
        log_follow_stderr();
}

/*
 * A kept descriptor cannot move to another number. Closing any descriptor of the fabric's file
 * would drop all our locks on that file.
 */
static int replace_with_care(int from, int to, int flags)
{
    if (fcntl(from, F_GETFD) >= 0 && !(flags & ~O_CLOEXEC))
        devices_close_range(to, to);
    descriptors_lock();

    bool is_kept = descriptor_first_kept(to, to) >= 0;
    int result = is_kept ? -1 : next_dup3()(from, to, flags);

    if (result >= 0)
        descriptors_forget_exposed(to, to);
    descriptors_unlock();
    if (is_kept) {
        log_error("descriptor %d is the adapter's, and cannot be replaced", to);
        errno = EBADF; /* as for a number beyond the limit; on EBUSY, callers try for ever */
    }
    return result;
}

EXPORT int dup2(int from, int to)
{
    int result =
        from != to && must_take_care() ? replace_with_care(from, to, 0) : next_dup2()(from, to);

    note_replaced(result);
    return result;
}

EXPORT int dup3(int from, int to, int flags)
{
    int result = from != to && must_take_care() ? replace_with_care(from, to, flags)
                                                : next_dup3()(from, to, flags);

    note_replaced(result);
    return result;
}

static FILE *note_reopened(FILE *stream)
{
    if (stream && stream == stderr)
        note_replaced(STDERR_FILENO);
    return stream;
}

EXPORT FILE *freopen(const char *path, const char *mode, FILE *stream)
{
    return note_reopened(next_freopen()(path, mode, stream));
}

#ifdef __GLIBC__
NEXT(freopen64)

EXPORT FILE *freopen64(const char *path, const char *mode, FILE *stream)
{
    return note_reopened(next_freopen64()(path, mode, stream));
}
#endif
