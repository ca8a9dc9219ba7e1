#pragma once

#include "base/util.h"

#include <malloc.h>

/* Not aligned_alloc(): UCX's own allocator takes over free() and memalign(), but not that. */
static inline void *allocate_lines(size_t size)
{
    return memalign(CACHE_LINE, size);
}
