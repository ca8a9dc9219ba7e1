/* This process's memory mappings, from /proc/self/maps. */
#pragma once

#include "base/util.h"

#include <sys/types.h>

enum mapping_kind {
    MAPPING_ANONYMOUS, /* private and of no file: the heap, mmap, zeroed static data */
    MAPPING_STACK,     /* the main thread's, or such memory right above a guard */
    MAPPING_OTHER,
};

struct mapping {
    uintptr_t start, end;
    uint64_t offset;
    dev_t device;
    ino_t inode;
    int protection;
    enum mapping_kind kind;
    bool is_shared;  /* the program mapped it with MAP_SHARED */
    bool is_segment; /* one of ours (base/segment.h), but not the page file */
};

/* In order of address. */
struct mappings {
    struct mapping *list;
    size_t count, capacity;
};

/*
 * Reads those in a range, and perhaps others. Returns false if they cannot be read; free them
 * either way. No call here uses malloc, so an allocator may be the caller.
 */
bool mappings_read_range(struct mappings *mappings, uintptr_t start, uintptr_t end);
void mappings_free(struct mappings *mappings);

static inline bool mappings_read(struct mappings *mappings, uintptr_t limit)
{
    return mappings_read_range(mappings, 0, limit);
}
