/* The kinds of registered memory that a process has: see struct hca_memory. */
#pragma once

#include "hca/keys.h"

/*
 * Device memory counts as plain. So does memory on the page file, whose keys also have `is_shared`.
 * In the key of a moved region, `handle` is the number of its pin.
 */
enum memory_kind {
    MEMORY_PLAIN,
    MEMORY_ON_DEMAND,        /* whatever is mapped there now, if anything */
    MEMORY_MOVED,            /* some of its pages have left their address: see pins.h */
    MEMORY_MOVED_GUARDED,    /* and some may be unmapped or protected */
    MEMORY_WATCHED,          /* plain memory under --strict, which only our own code touches */
    MEMORY_INDIRECT,         /* pieces of other regions: see indirect.h */
    MEMORY_NULL,             /* reads as zeroes, and forgets what is written */
    MEMORY_INDIRECT_WATCHED, /* pieces of watched regions */
};

static inline bool memory_is_indirect(enum memory_kind kind)
{
    return kind == MEMORY_INDIRECT || kind == MEMORY_INDIRECT_WATCHED;
}

extern const struct hca_memory memory_kinds[HCA_MEMORY_KINDS];
