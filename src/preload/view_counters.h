/*
 * The *live* files of the view: the counters, and those of view_port.h. sysfs makes up a file's
 * text whenever it is read from its start. Here the descriptor gets a fresh file in memory instead,
 * when it is opened and before each such read.
 */
#pragma once

#include "preload/tree.h"

#include <stdatomic.h>

struct stat;

/* Higher descriptors share the last mark. */
#define VIEW_MARKS 65536

/* A bit for each descriptor that was a live file's when we last looked. */
extern _Atomic uint64_t view_live_marks[VIEW_MARKS / 64];

static inline bool view_may_be_live(int fd)
{
    unsigned mark = MIN((unsigned)fd, VIEW_MARKS - 1);

    return atomic_load_explicit(&view_live_marks[mark / 64], memory_order_relaxed) >> mark % 64 & 1;
}

void view_describe_counters(struct tree *tree, const char *port);

/* Whether a path, absolute or relative, ends in a live file's name. Makes no system call. */
bool view_names_live_file(const char *path);

/* Does nothing to any other file. Returns 0 or a negative errno, and keeps errno. */
int view_refresh(int fd);

/* The status of the file that a live file's descriptor stands for; false for any other. */
bool view_stat_live_file(int fd, struct stat *status);
