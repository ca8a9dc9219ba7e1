/*
 * The ways into the view other than a plain absolute path: a relative one, one with dots or links,
 * and a listing. A graft's parent is known by its inode there. These keep errno.
 */
#pragma once

#include "base/util.h"

#include <limits.h>

struct stat;

/* Whether a path, which may be NULL, has a graft's name and is not covered. Makes no call. */
bool entrance_may_be_in(const char *path);

/* The covered path that this one, relative to `at`, stands for; or else the path itself. */
const char *entrance_resolve(int at, const char *path, char buffer[PATH_MAX]);

/* If this directory has grafts in its listing, its usual path; or else NULL. */
const char *entrance_at(int at, const char *path);
const char *entrance_with(const struct stat *status);

/* Whether a directory is such a one, or above one. */
bool entrance_is_below(const char *path);

/* Whether an entry of the view's copy of such a directory must be added to the real one's. */
bool entrance_lacks(const char *parent, const char *name);
