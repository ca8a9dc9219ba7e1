/* Stand-ins for the libc functions that take a path. Only paths in the view are changed. */

/* These would rename the very functions that are defined here. */
#undef _FILE_OFFSET_BITS
#undef _FORTIFY_SOURCE
#undef _TIME_BITS

#include "base/descriptor.h"
#include "preload/devices.h"
#include "preload/entrances.h"
#include "preload/preload.h"
#include "preload/view.h"
#include "preload/view_counters.h"

#include <alloca.h>
#include <dirent.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <unistd.h>

/* Few paths get a buffer: the caller may be a signal handler with little stack. */
#define RESOLVE(at, path)                                                                          \
    if (unlikely(entrance_may_be_in(path)))                                                        \
    (path) = entrance_resolve(at, path, alloca(PATH_MAX))

#define LOCATE_OR_RETURN(path, failure)                                                            \
    if (unlikely(view_covers(path)) && !((path) = view_locate(path, alloca(PATH_MAX))))            \
    return failure

/* What a call's path is relative to: its first argument, if that is a descriptor. */
#define START_OF(first, ...) _Generic(first, int : (first), default : AT_FDCWD)

/*
 * Refreshes a live file. A relative path may lead to one, so only the last part is compared.
 */
static int opened(int fd, const char *path, int flags)
{
    if (fd < 0 || (flags & (O_ACCMODE | O_PATH | O_DIRECTORY)) != O_RDONLY ||
        !view_names_live_file(path))
        return fd;

    int error = view_refresh(fd);

    if (!is_shortage(-error))
        return fd;
    descriptor_discard(fd);
    return fail_minus_one(-error);
}

static FILE *opened_stream(FILE *stream, const char *path, const char *mode)
{
    int error =
        stream && *mode == 'r' && view_names_live_file(path) ? view_refresh(fileno(stream)) : 0;

    if (!is_shortage(-error))
        return stream;
    fclose(stream);
    return fail_null(-error);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): types and parameter lists can't be in parentheses */

#define STAND_IN(type, name, parameters, ...)                                                      \
    EXPORT type name parameters                                                                    \
    {                                                                                              \
        RESOLVE(START_OF(__VA_ARGS__), path);                                                      \
        LOCATE_OR_RETURN(path, _Generic((type)0, int : -1, ssize_t : -1, default : NULL));         \
        return next_##name()(__VA_ARGS__);                                                         \
    }

#define FORWARD(type, name, parameters, ...)                                                       \
    EXPORT type name parameters;                                                                   \
    NEXT(name)                                                                                     \
    STAND_IN(type, name, parameters, __VA_ARGS__)

#define FORWARD_STAT(name, old, parameters, ...)                                                   \
    NEXT_STAT(name, old, parameters, __VA_ARGS__)                                                  \
    STAND_IN(int, name, parameters, __VA_ARGS__)

#define FORWARD_OPEN(name, parameters, read_mode, ...)                                             \
    EXPORT int name parameters;                                                                    \
    NEXT(name)                                                                                     \
    int name parameters                                                                            \
    {                                                                                              \
        read_mode;                                                                                 \
        int fd;                                                                                    \
        RESOLVE(START_OF(__VA_ARGS__), path);                                                      \
        if (unlikely(device_opens(path, flags, &fd)))                                              \
            return fd;                                                                             \
        LOCATE_OR_RETURN(path, -1);                                                                \
        return opened(next_##name()(__VA_ARGS__), path, flags);                                    \
    }

#define FORWARD_FOPEN(name)                                                                        \
    NEXT(name)                                                                                     \
    EXPORT FILE *name(const char *path, const char *mode)                                          \
    {                                                                                              \
        RESOLVE(AT_FDCWD, path);                                                                   \
        LOCATE_OR_RETURN(path, NULL);                                                              \
        return opened_stream(next_##name()(path, mode), path, mode);                               \
    }

#define READ_MODE                                                                                  \
    mode_t mode = 0;                                                                               \
    if ((flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE) {                                   \
        va_list rest;                                                                              \
        va_start(rest, flags);                                                                     \
        mode = va_arg(rest, mode_t);                                                               \
        va_end(rest);                                                                              \
    }

/* Before glibc 2.33, stat() and its kin were inline calls of these. A sanitizer's still are. */
#define OLD_STAT(name, modern, parameters, ...)                                                    \
    EXPORT int name parameters                                                                     \
    {                                                                                              \
        (void)version;                                                                             \
        RESOLVE(START_OF(__VA_ARGS__), path);                                                      \
        LOCATE_OR_RETURN(path, -1);                                                                \
        return next_##modern()(__VA_ARGS__);                                                       \
    }

/* In glibc each of these has a twin for large files, whose name and structures end in 64. */
#define FORWARD_WITH_SIZE(size)                                                                    \
    FORWARD_OPEN(open##size, (const char *path, int flags, ...), READ_MODE, path, flags, mode)     \
    FORWARD_OPEN(openat##size, (int at, const char *path, int flags, ...), READ_MODE, at, path,    \
                 flags, mode)                                                                      \
    FORWARD_FOPEN(fopen##size)                                                                     \
    FORWARD_STAT(stat##size, __xstat##size, (const char *path, struct stat##size *out), path, out) \
    FORWARD_STAT(lstat##size, __lxstat##size, (const char *path, struct stat##size *out), path,    \
                 out)                                                                              \
    FORWARD_STAT(fstatat##size, __fxstatat##size,                                                  \
                 (int at, const char *path, struct stat##size *out, int flags), at, path, out,     \
                 flags)                                                                            \
    FORWARD(int, statfs##size, (const char *path, struct statfs##size *out), path, out)

#define FORWARD_GLIBC_WITH_SIZE(size)                                                              \
    FORWARD_OPEN(__open##size##_2, (const char *path, int flags), , path, flags)                   \
    FORWARD_OPEN(__openat##size##_2, (int at, const char *path, int flags), , at, path, flags)     \
    OLD_STAT(__xstat##size, stat##size, (int version, const char *path, struct stat##size *out),   \
             path, out)                                                                            \
    OLD_STAT(__lxstat##size, lstat##size, (int version, const char *path, struct stat##size *out), \
             path, out)                                                                            \
    OLD_STAT(__fxstatat##size, fstatat##size,                                                      \
             (int version, int at, const char *path, struct stat##size *out, int flags), at, path, \
             out, flags)

/* NOLINTEND(bugprone-macro-parentheses) */

/* NOLINTBEGIN(readability-redundant-declaration): libc's headers declare only some of them */

FORWARD_WITH_SIZE()

#ifdef __GLIBC__
FORWARD_WITH_SIZE(64)
FORWARD_GLIBC_WITH_SIZE()
FORWARD_GLIBC_WITH_SIZE(64)
FORWARD(ssize_t, __readlink_chk, (const char *path, char *out, size_t size, size_t room), path, out,
        size, room)
FORWARD(ssize_t, __readlinkat_chk, (int at, const char *path, char *out, size_t size, size_t room),
        at, path, out, size, room)
#endif

static int bare_statx(int at, const char *path, int flags, unsigned mask, struct statx *out)
{
    return syscall(SYS_statx, at, path, flags, mask, out);
}

NEXT_OR(statx, bare_statx)
STAND_IN(int, statx, (int at, const char *path, int flags, unsigned mask, struct statx *out), at,
         path, flags, mask, out)

FORWARD(int, access, (const char *path, int mode), path, mode)
FORWARD(int, eaccess, (const char *path, int mode), path, mode)
FORWARD(int, euidaccess, (const char *path, int mode), path, mode)
FORWARD(int, faccessat, (int at, const char *path, int mode, int flags), at, path, mode, flags)
FORWARD(int, chdir, (const char *path), path)
FORWARD(DIR *, opendir, (const char *path), path)
FORWARD(ssize_t, readlink, (const char *path, char *out, size_t size), path, out, size)
FORWARD(ssize_t, readlinkat, (int at, const char *path, char *out, size_t size), at, path, out,
        size)
FORWARD(ssize_t, getxattr, (const char *path, const char *name, void *out, size_t size), path, name,
        out, size)
FORWARD(ssize_t, lgetxattr, (const char *path, const char *name, void *out, size_t size), path,
        name, out, size)
FORWARD(ssize_t, listxattr, (const char *path, char *out, size_t size), path, out, size)
FORWARD(ssize_t, llistxattr, (const char *path, char *out, size_t size), path, out, size)

/* NOLINTEND(readability-redundant-declaration) */

NEXT(realpath)

/* A path in the view resolves to one in the view, as it would on a real /sys. */
static char *shown(char *resolved, const char *given)
{
    if (resolved && view_covers(given))
        view_hide_root(resolved);
    return resolved;
}

EXPORT char *realpath(const char *path, char *out)
{
#ifdef __GLIBC__
    if (!out) /* the oldest realpath() cannot allocate */
        return canonicalize_file_name(path);
#endif
    RESOLVE(AT_FDCWD, path);

    const char *located = path;

    LOCATE_OR_RETURN(located, NULL);
    return shown(next_realpath()(located, out), path);
}

#ifdef __GLIBC__
char *__realpath_chk(const char *path, char *out, size_t room);

NEXT(__realpath_chk)
NEXT(canonicalize_file_name)

EXPORT char *__realpath_chk(const char *path, char *out, size_t room)
{
    RESOLVE(AT_FDCWD, path);

    const char *located = path;

    LOCATE_OR_RETURN(located, NULL);
    return shown(next___realpath_chk()(located, out, room), path);
}

EXPORT char *canonicalize_file_name(const char *path)
{
    RESOLVE(AT_FDCWD, path);

    const char *located = path;

    LOCATE_OR_RETURN(located, NULL);
    return shown(next_canonicalize_file_name()(located), path);
}
#endif
