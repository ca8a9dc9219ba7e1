/*
 * Where Linux shows RDMA devices in /sys and /dev. At each such place, a *graft*, a directory of
 * ours hangs from one of the machine's own. These functions make no system call.
 */
#pragma once

#include "base/util.h"

/* The devices have a PCI domain to themselves, one in each slot. */
#define PCI_BUS  "ffff:00"
#define PCI_ROOT "devices/pci" PCI_BUS

struct graft {
    const char *parent;
    const char *name; /* one that ends in a colon stands for all that start so */
    bool is_listed;   /* in its parent */
};

#define GRAFTS 8

/* Those of one parent follow each other. */
extern const struct graft grafts[GRAFTS];

/* Whether the path's first component is the graft's name. */
bool graft_is_named(const struct graft *graft, const char *path);

/* What follows that directory and its slashes in an absolute path; or NULL. */
const char *path_after(const char *path, const char *directory);

/* Whether an absolute path, as it is spelt, leads into a graft. */
bool path_is_grafted(const char *path);

/* Whether a directory, spelt without a last slash, is a graft's parent or above one. */
bool path_is_above_graft(const char *path);
