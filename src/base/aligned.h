#pragma once

#include "base/util.h"

#include <malloc.h>

/* Avoids aligned_alloc(): UCX's allocator replaces free() and memalign(), but not that function. */
static inline void *allocate_lines(size_t size)
{
    return memalign(CACHE_LINE, size);
}
