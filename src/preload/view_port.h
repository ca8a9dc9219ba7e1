/*
 * The view's files of a port's state and addresses. On InfiniBand a manager may change them at any
 * time, so there they are made afresh for each reader, as the counters are (view_counters.h).
 */
#pragma once

#include "node/devices.h"
#include "preload/tree.h"

#define VIEW_TEXT_SIZE 48

void view_describe_port(struct tree *tree, const char *port, const struct device *device);

/* Groups of four digits, as sysfs writes GUIDs and GIDs. Returns `text`. */
const char *view_format_hex(const void *bytes, size_t size, char text[VIEW_TEXT_SIZE]);

/* Whether a path, absolute or relative, may lead to one of these files. Makes no system call. */
bool view_names_port_file(const char *path);

/* What such a file says now, and what it says in the tree. False if it is not live. */
bool view_read_port_file(const struct device *device, const char *path, char text[VIEW_TEXT_SIZE],
                         char in_tree[VIEW_TEXT_SIZE]);
