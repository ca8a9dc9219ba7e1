/*
 * The guest's memory, by bus address. An address from the guest can lead to no other memory. Behind
 * an IOMMU the machine maps and unmaps single pages all the time, so each file is mapped only once.
 */
#pragma once

#include "base/bytes.h"
#include "base/intervals.h"

#include <sys/types.h>

#define DMA_MAX_REGIONS 65535 /* QEMU refuses a device that offers more */
#define DMA_MAX_FILES   256

/* A zeroed one has no regions. */
struct dma {
    unsigned count;
    struct intervals regions;
    struct dma_file {
        dev_t device;
        ino_t inode;
        bool writable;
        uint8_t *bytes;
        uint64_t size;
        unsigned regions; /* 0 in an unused entry */
    } files[DMA_MAX_FILES];
};

/* These put a part of a file, or the caller's memory, at a bus address. They return 0 or -errno. */
int dma_map(struct dma *dma, uint64_t address, uint64_t size, int fd, uint64_t offset,
            bool writable);
int dma_lend(struct dma *dma, uint64_t address, uint64_t size, uint8_t *bytes, bool writable);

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
