/* The memory that the program is given. */
#include "verbs/mlx5/inside.h"

#include "memory/kinds.h"

#include <stdlib.h>
#include <unistd.h>

static void *allocate_zeroes(size_t alignment, size_t size)
{
    void *bytes;

    return posix_memalign(&bytes, alignment, size) ? NULL : memset(bytes, 0, size);
}

void *exposed_allocate(size_t size)
{
    return allocate_zeroes(CACHE_LINE, size);
}

/* In whole pages, since programs map their rings into a GPU. */
bool entry_ring_init(struct entry_ring *ring, uint32_t count, uint32_t stride)
{
    size_t page = getpagesize(), size = ALIGN_UP((size_t)MAX(count, 1) * stride, page);

    *ring = (struct entry_ring){allocate_zeroes(page, size), count, stride};
    return ring->bytes;
}

bool place_is_there(struct given_place *place)
{
    if (!place->record || !(memory_kinds[place->bytes_key->memory].locate ||
                            memory_kinds[place->record_key->memory].locate))
        return true;
    if (!place->was_missed)
        log_error("the umem of the DEVX queue at %p was unmapped, freed or protected, so the queue "
                  "stands still: destroy it first",
                  (void *)place->bytes);
    place->was_missed = true;
    return false;
}
