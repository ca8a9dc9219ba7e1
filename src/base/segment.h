/* Segments: sealed files in memory, which processes share by passing their descriptors. */
#pragma once

#include "base/util.h"

#include <sys/types.h>

/* Whether the limit on the size of files leaves room for such a segment. */
bool segment_is_allowed(size_t size);

/* A zeroed segment whose size cannot change, or a negative errno. Pages exist once touched. */
int segment_create(const char *name, size_t size);

/* Another process's segment, by its descriptor's number there; or -1. */
int segment_open_of(pid_t process, int number);

/* NULL if it is not such a segment of this size. A forked child does not inherit the mapping. */
void *segment_map(int segment, size_t size);
void *segment_map_part(int segment, uint64_t offset, size_t size); /* unchecked */
void segment_unmap(void *mapping, size_t size);                    /* ignores NULL */

/* The segment behind --zero-copy: sparse, and each page lies at the offset that is its address. */
#define PAGE_FILE_SIZE (1ULL << 48)
