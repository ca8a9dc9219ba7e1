/* The memory that the program is given. */
#include "verbs/mlx5/inside.h"

#include "memory/kinds.h"

#include <stdlib.h>
#include <strings.h>
#include <sys/mman.h>
#include <unistd.h>

/* Its size is named, since the default one differs between machines. */
enum { LOG_HUGE_PAGE = 21 };

static void *allocate_zeroes(size_t alignment, size_t size)
{
    void *bytes;

    return posix_memalign(&bytes, alignment, size) ? NULL : memset(bytes, 0, size);
}

void *exposed_allocate(size_t size)
{
    return allocate_zeroes(CACHE_LINE, size);
}

/* CONTIG asks for a kind of memory that Linux's own driver does not give, so there too it fails. */
bool mlx5_allocate_as_asked(struct buffer *buffer, enum buffer_owner owner, size_t size)
{
    static const char *const variables[] = {[BUFFER_OF_QP] = "MLX_QP_ALLOC_TYPE",
                                            [BUFFER_OF_CQ] = "MLX_CQ_ALLOC_TYPE",
                                            [BUFFER_OF_SRQ] = "MLX_SRQ_ALLOC_TYPE"};
    const char *type = secure_getenv(variables[owner]) ?: "";
    bool demands_huge = strcasecmp(type, "HUGE") == 0;

    if (demands_huge || strcasecmp(type, "PREFER_HUGE") == 0 || strcasecmp(type, "ALL") == 0) {
        size_t mapped = ALIGN_UP(size, (size_t)1 << LOG_HUGE_PAGE);
        void *bytes = mmap(
            NULL, mapped, PROT_READ | PROT_WRITE,
            MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB | LOG_HUGE_PAGE << MAP_HUGE_SHIFT, -1, 0);

        if (bytes != MAP_FAILED) {
            /* After a fork, a write could otherwise need a second huge page. */
            madvise(bytes, mapped, MADV_DONTFORK);
            buffer->bytes = bytes;
            buffer->mapped = mapped;
            buffer->mapper = getpid();
            return true;
        }
    }
    if (!demands_huge && strcasecmp(type, "CONTIG") != 0)
        return false;
    log_error("%s is %s, and there are no such pages for a queue", variables[owner], type);
    return true;
}

void mlx5_unmap(const struct buffer *buffer)
{
    if (buffer->mapper == getpid())
        munmap(buffer->bytes, buffer->mapped);
}

/* In whole pages, since programs map their rings into a GPU. */
bool entry_ring_init(struct entry_ring *ring, enum buffer_owner owner, uint32_t count,
                     uint32_t stride)
{
    size_t page = getpagesize(), size = ALIGN_UP((size_t)MAX(count, 1) * stride, page);

    *ring = (struct entry_ring){.count = count, .stride = stride};
    if (!mlx5_allocate_as_asked(&ring->own, owner, size))
        ring->own.bytes = allocate_zeroes(page, size);
    ring->bytes = ring->own.bytes;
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
