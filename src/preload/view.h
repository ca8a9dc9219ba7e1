/*
 * The view: a generated tree that stands in for the parts of /sys and /dev where the kernel shows
 * RDMA devices. It lies in the fabric's directory, and is made when it is first looked at.
 */
#pragma once

#include "base/util.h"

#include <limits.h>

/* The character devices are links to /dev/null, so these are its numbers. */
enum { VIEW_NODE_MAJOR = 1, VIEW_NODE_MINOR = 3 };

/* That of a device's provider, which no stock library is. */
enum { VIEW_UVERBS_ABI = 1 };

/*
 * libc declares paths non-null, so the compiler would drop a plain test from our stand-ins. Yet
 * programs pass NULL, to probe for a system call.
 */
static inline bool path_is_null(const char *volatile path)
{
    return !path;
}

/* Whether a path, which may be NULL, is in those parts. Makes no call, and needs no set-up. */
bool view_covers(const char *path);

/* Likewise: what follows /dev/infiniband/ in a path, or NULL. */
const char *view_device_name(const char *path);

/*
 * Where a covered path really is; the path itself if there can be no view. Keeps errno, unless a
 * shortage makes it return NULL.
 */
const char *view_locate(const char *path, char buffer[PATH_MAX]);

/* Where any absolute path would be in the view. NULL with errno if there can be no view. */
const char *view_locate_copy(const char *path, char buffer[PATH_MAX]);

/* The reverse, in place, for a canonical path. Leaves one outside the view alone. */
void view_hide_root(char *path);
