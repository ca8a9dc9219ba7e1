/*
 * Stand-ins for the calls that read a file from its start, so that the view's live files are
 * fresh. read() also serves the devices. Any other descriptor costs them a few loads.
 */

/* These would rename the very functions that are defined here. */
#undef _FILE_OFFSET_BITS
#undef _FORTIFY_SOURCE
#undef _TIME_BITS

#include "preload/devices.h"
#include "preload/preload.h"
#include "preload/view_counters.h"

#include <stdio.h>
#include <sys/uio.h>
#include <unistd.h>

static bool is_at_start(int fd)
{
    int saved_errno = errno;
    off_t position = lseek(fd, 0, SEEK_CUR);

    errno = saved_errno;
    return position <= 0; /* on an error too, so that a stale mark is cleared */
}

static int descriptor_of(FILE *stream)
{
    int saved_errno = errno, fd = fileno(stream);

    errno = saved_errno;
    return fd;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): types and parameter lists can't be in parentheses */

/* If there is no room for a fresh file, the old number is better than none. */
#define FORWARD(type, name, parameters, fd, starts_over, ...)                                      \
    EXPORT type name parameters;                                                                   \
    NEXT(name)                                                                                     \
    type name parameters                                                                           \
    {                                                                                              \
        if (unlikely(view_may_be_live(fd)) && (starts_over))                                       \
            view_refresh(fd);                                                                      \
        return next_##name()(__VA_ARGS__);                                                         \
    }

#define FORWARD_READ(name, parameters, fits, ...)                                                  \
    EXPORT ssize_t name parameters;                                                                \
    NEXT(name)                                                                                     \
    ssize_t name parameters                                                                        \
    {                                                                                              \
        ssize_t result;                                                                            \
                                                                                                   \
        if (unlikely((fits) && device_reads(fd, out, length, &result)))                            \
            return result;                                                                         \
        if (unlikely(view_may_be_live(fd)) && is_at_start(fd))                                     \
            view_refresh(fd);                                                                      \
        return next_##name()(__VA_ARGS__);                                                         \
    }

#define FORWARD_WITH_SIZE(size)                                                                    \
    FORWARD(ssize_t, pread##size, (int fd, void *out, size_t length, off##size##_t at), fd,        \
            at == 0, fd, out, length, at)                                                          \
    FORWARD(ssize_t, preadv##size,                                                                 \
            (int fd, const struct iovec *pieces, int count, off##size##_t at), fd, at == 0, fd,    \
            pieces, count, at)                                                                     \
    FORWARD(int, fseeko##size, (FILE * stream, off##size##_t at, int whence),                      \
            descriptor_of(stream), at == 0 && whence == SEEK_SET, stream, at, whence)

/* NOLINTEND(bugprone-macro-parentheses) */

/* NOLINTBEGIN(readability-redundant-declaration): libc's headers declare only some of them */

FORWARD_READ(read, (int fd, void *out, size_t length), true, fd, out, length)
FORWARD(ssize_t, readv, (int fd, const struct iovec *pieces, int count), fd, is_at_start(fd), fd,
        pieces, count)

/* stdio's reads bypass our stand-ins, so a stream's file is refreshed when it seeks to 0. */
FORWARD(void, rewind, (FILE * stream), descriptor_of(stream), true, stream)
FORWARD(int, fseek, (FILE * stream, long at, int whence), descriptor_of(stream),
        at == 0 && whence == SEEK_SET, stream, at, whence)
FORWARD_WITH_SIZE()

#ifdef __GLIBC__
FORWARD_WITH_SIZE(64)
FORWARD(ssize_t, preadv64v2, (int fd, const struct iovec *pieces, int count, off64_t at, int flags),
        fd, at == 0, fd, pieces, count, at, flags)
FORWARD_READ(__read_chk, (int fd, void *out, size_t length, size_t room), length <= room, fd, out,
             length, room)
FORWARD(ssize_t, __pread_chk, (int fd, void *out, size_t length, off_t at, size_t room), fd,
        at == 0, fd, out, length, at, room)
FORWARD(ssize_t, __pread64_chk, (int fd, void *out, size_t length, off64_t at, size_t room), fd,
        at == 0, fd, out, length, at, room)
#endif

/* NOLINTEND(readability-redundant-declaration) */
