/* The guest's memory, by bus address. It is the only memory that a guest's numbers can reach. */
#pragma once

#include "base/bytes.h"
#include "base/util.h"

#define DMA_MAX_REGIONS 256

struct dma_region {
    uint64_t address, size;
    uint8_t *bytes;
    bool writable;
};

/* All zeroes is no memory. */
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
 * Where the byte at an address is, or NULL. Lowers `length` to what is contiguous there. Pointers
 * into the guest are good only until the next dma_unmap(), so nothing keeps them.
 */
uint8_t *dma_span(const struct dma *dma, uint64_t address, uint32_t *length, bool writing);

/* The same for something that must be contiguous. */
uint8_t *dma_at(const struct dma *dma, uint64_t address, uint32_t size, bool writing);

/* Reads a big-endian word that the guest may be writing, before what it announces is read. */
static inline uint32_t dma_acquire_be32(const uint8_t *aligned)
{
    return be32toh(__atomic_load_n((const uint32_t *)aligned, __ATOMIC_ACQUIRE));
}
