/*
 * The view: a generated tree that stands in for the parts of /sys and /dev where the kernel shows
 * RDMA devices. It lies in the fabric's directory, and is made when it is first looked at.
 */
#pragma once

#include "base/util.h"

#include <limits.h>

/* Whether a path, which may be NULL, is in those parts. Makes no call, and needs no set-up. */
bool view_covers(const char *path);
bool view_is_rdma_cm(const char *path);

/*
 * Where a covered path really is; the path itself if there can be no view. Keeps errno, unless a
 * shortage makes it return NULL.
 */
const char *view_locate(const char *path, char buffer[PATH_MAX]);

/* The reverse, in place, for a canonical path. Leaves one outside the view alone. */
void view_hide_root(char *path);
