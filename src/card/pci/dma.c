#include "card/pci/dma.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum { PAGE = 4096 };

int dma_map(struct dma *dma, uint64_t address, uint64_t size, int fd, uint64_t offset,
            bool writable)
{
    struct stat status;

    if (fstat(fd, &status) < 0)
        return -errno;
    /* Touching a mapping past the end of its file would raise SIGBUS. */
    if (address % PAGE || !range_fits(address, size, UINT64_MAX) ||
        !range_fits(offset, size, status.st_size))
        return -EINVAL;
    for (unsigned i = 0; i < dma->count; i++) {
        const struct dma_region *region = &dma->regions[i];

        if (address < region->address + region->size && region->address < address + size)
            return -EEXIST;
    }
    if (dma->count == DMA_MAX_REGIONS)
        return -ENOSPC;

    void *bytes = mmap(NULL, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, offset);

    if (bytes == MAP_FAILED)
        return -errno;
    dma->regions[dma->count++] = (struct dma_region){address, size, bytes, writable};
    return 0;
}

void dma_unmap(struct dma *dma, uint64_t address, uint64_t size)
{
    for (unsigned i = dma->count; i-- > 0;) {
        struct dma_region *region = &dma->regions[i];

        if (region->address >= address && region->address - address < size) {
            munmap(region->bytes, region->size);
            *region = dma->regions[--dma->count];
        }
    }
}

uint8_t *dma_span(const struct dma *dma, uint64_t address, uint32_t *length, bool writing)
{
    for (unsigned i = 0; i < dma->count; i++) {
        const struct dma_region *region = &dma->regions[i];
        uint64_t offset = address - region->address;

        if (offset < region->size && (region->writable || !writing)) {
            *length = MIN(*length, region->size - offset);
            return region->bytes + offset;
        }
    }
    return NULL;
}

uint8_t *dma_at(const struct dma *dma, uint64_t address, uint32_t size, bool writing)
{
    uint32_t length = size;
    uint8_t *bytes = dma_span(dma, address, &length, writing);

    return length == size ? bytes : NULL;
}
