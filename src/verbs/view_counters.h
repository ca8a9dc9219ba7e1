/* A port's counters in the view: the only files there that change. They count a whole fabric. */
#pragma once

#include "verbs/tree.h"

/* Adds the files to a port's directory. */
void view_describe_counters(struct tree *tree, const char *port);

/* Before a path in the view is used: updates the counters that it names. Returns 0 or -errno. */
int view_refresh_counters(const char *root, const char *path);
