/*
 * Who may use a fabric. It is private, unless it is named by a path and its owner has opened the
 * directory. Then whatever is made in it gets the directory's group and mode, whatever the umask.
 *
 * All calls here are bare, since libc's could cancel a thread that holds a lock.
 */
#pragma once

#include "base/util.h"

#include <sys/stat.h>

/* Returns 0, or logs and returns -EACCES. */
int fabric_check_access(const char *path, const struct stat *directory, bool may_be_shared);

static inline bool fabric_is_shared(const struct stat *directory)
{
    return directory->st_mode & S_IRWXG;
}

/* Gives an entry that nobody else uses yet those of the directory's rights that are in `most`. */
int fabric_share(int at, const char *path, const struct stat *directory, mode_t most);

/* Like openat(), for a file that is right in the fabric's directory. It follows no link. */
int fabric_open_file(int at, const char *path, int flags);

/* Makes a directory there unless it exists, with `mode` in a private fabric. 0 or -1 with errno. */
int fabric_make_directory(int at, const char *name, mode_t mode);
