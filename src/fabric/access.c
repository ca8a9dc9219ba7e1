#include "fabric/access.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/export.h"
#include "base/log.h"
#include "base/portable.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef RENAME_NOREPLACE
#define RENAME_NOREPLACE 1
#endif

static bool is_in_group(gid_t group)
{
    int count = getgroups(0, NULL);
    gid_t *groups = count > 0 ? calloc(count, sizeof(*groups)) : NULL;
    bool is_in = getegid() == group;

    for (count = groups ? getgroups(count, groups) : 0; count > 0; count--)
        is_in |= groups[count - 1] == group;
    free(groups);
    return is_in;
}

/*
 * Members trust each other, so a stranger must not be able to lay a directory in our way. He cannot
 * give it a group of ours that he is not in. A sticky one would keep a dead member's socket. A
 * user's own directory that is open to all is more likely a mistake than a wish.
 */
int fabric_check_access(const char *path, const struct stat *directory, bool may_be_shared)
{
    mode_t rights = directory->st_mode & (S_IRWXG | S_IRWXO);
    bool is_ours = directory->st_uid == geteuid();
    bool can_be_shared = may_be_shared && !(directory->st_mode & S_ISVTX);

    if (S_ISDIR(directory->st_mode) &&
        ((!rights && is_ours) ||
         (can_be_shared && rights == S_IRWXG && (is_ours || is_in_group(directory->st_gid))) ||
         (can_be_shared && rights == (S_IRWXG | S_IRWXO) && !directory->st_uid)))
        return 0;
    log_error("the fabric %s must be a directory of user %u with mode 0700%s", path, geteuid(),
              may_be_shared ? "; or, to be shared, have mode 0770 and a group of that user's, or "
                              "be root's with mode 0777"
                            : "");
    return -EACCES;
}

int fabric_share(int at, const char *path, const struct stat *directory, mode_t most)
{
    if (!fabric_is_shared(directory))
        return 0;
    descriptors_lock();

    int fd = syscall(SYS_openat, at, path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
    bool needs_group = !(directory->st_mode & S_IRWXO);
    int error = fd < 0 || (needs_group && fchown(fd, -1, directory->st_gid)) ||
                        fchmod(fd, directory->st_mode & most)
                    ? -errno
                    : 0;

    if (fd >= 0)
        descriptor_discard(fd);
    descriptors_unlock();
    return error;
}

/* Under another name first, so that no other user finds it closed. Whoever renames first wins. */
static int make_shared(int at, const char *path, const struct stat *directory, bool is_directory)
{
    char draft[PATH_MAX + 64];

    snprintf(draft, sizeof(draft), "%s~%d.%" PRIx64, path, gettid(), clock_now());
    if (is_directory ? mkdirat(at, draft, 0700)
                     : syscall(SYS_mknodat, at, draft, S_IFREG | 0600, 0))
        return -1;

    int error = fabric_share(at, draft, directory, is_directory ? 0777 : 0666);

    if (!error && syscall(SYS_renameat2, at, draft, at, path, RENAME_NOREPLACE))
        error = -errno;
    if (error)
        unlinkat(at, draft, is_directory ? AT_REMOVEDIR : 0);
    return error && error != -EEXIST ? fail_minus_one(-error) : 0;
}

static bool is_missing_in_shared(int at, const char *path, struct stat *directory)
{
    const char *slash = strrchr(path, '/');
    char parent[PATH_MAX + 32];

    snprintf(parent, sizeof(parent), "%.*s.", slash ? (int)(slash + 1 - path) : 0, path);
    return syscall(SYS_faccessat, at, path, F_OK) && fstatat(at, parent, directory, 0) == 0 &&
           fabric_is_shared(directory);
}

int fabric_open_file(int at, const char *path, int flags)
{
    struct stat directory;

    if (flags & O_CREAT && is_missing_in_shared(at, path, &directory) &&
        make_shared(at, path, &directory, false))
        return -1;
    return syscall(SYS_openat, at, path, flags | O_NOFOLLOW, 0600);
}

int fabric_make_directory(int at, const char *name, mode_t mode)
{
    struct stat directory;

    if (is_missing_in_shared(at, name, &directory))
        return make_shared(at, name, &directory, true);
    if (mkdirat(at, name, mode))
        return errno == EEXIST ? 0 : -1;
    return fchmodat(at, name, mode, 0); /* whatever the umask */
}
