/* A small tree of files and links, described in memory and then written to disk all at once. */
#pragma once

#include "base/util.h"

#include <limits.h>
#include <stdio.h>

struct tree {
    bool has_gaps; /* open_memstream() does not report a lack of memory to ferror() */
    FILE *stream;
    char *records;
    size_t size;
    char directory[256];
};

/* Returns 0 or a negative errno. */
int tree_start(struct tree *tree);

/* Makes a directory, relative to the root, the place of the entries that follow. */
void tree_enter(struct tree *tree, const char *format, ...) PRINTF_LIKE(2, 3);

/* A read-only file of text, which gets a last newline; one of any bytes; and a link. */
void tree_file(struct tree *tree, const char *name, const char *format, ...) PRINTF_LIKE(3, 4);
void tree_bytes(struct tree *tree, const char *name, const void *bytes, size_t size);
void tree_link(struct tree *tree, const char *name, const char *format, ...) PRINTF_LIKE(3, 4);

/*
 * Ends the description, and makes sure that the tree exists in the fabric at `path`, to which it
 * appends the root's name. That is a hash of the content, so a tree never changes, and processes
 * that describe the same one share it. Returns 0 or a negative errno.
 */
int tree_publish(struct tree *tree, char path[PATH_MAX]);
