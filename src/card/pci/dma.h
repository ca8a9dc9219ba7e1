/* The guest's memory, by bus address. An address from the guest can lead to no other memory. */
#pragma once

#include "base/bytes.h"
#include "base/util.h"

#define DMA_MAX_REGIONS 256

struct dma_region {
    uint64_t address, size;
    uint8_t *bytes;
    bool writable;
};

/* A zeroed one has no regions. */
struct dma {
    unsigned count;
    struct dma_region regions[DMA_MAX_REGIONS];
};

/* Maps part of a file at a bus address. Returns 0 or a negative errno. */
int dma_map(struct dma *dma, uint64_t address, uint64_t size, int fd, uint64_t offset,
            bool writable);

/* Unmaps every region that starts within the range. */
void dma_unmap(struct dma *dma, uint64_t address, uint64_t size);

/*
 * Returns a pointer to the byte at an address, or NULL, and lowers `length` to the number of bytes
 * that are contiguous there. Do not keep the pointer, since dma_unmap() makes it invalid.
 */
uint8_t *dma_span(const struct dma *dma, uint64_t address, uint32_t *length, bool writing);

/* Like dma_span(), but returns NULL unless all `size` bytes are contiguous. */
uint8_t *dma_at(const struct dma *dma, uint64_t address, uint32_t size, bool writing);

/* Reads a big-endian word by which the guest announces data. Later reads will see that data. */
static inline uint32_t dma_acquire_be32(const uint8_t *aligned)
{
    return be32toh(__atomic_load_n((const uint32_t *)aligned, __ATOMIC_ACQUIRE));
}
