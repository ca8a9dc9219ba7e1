#include "card/pci/dma.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum { PAGE = 4096 };

struct region {
    struct interval addresses;
    uint8_t *bytes;
    bool writable;
    struct dma_file *file; /* NULL if it is lent */
};

static struct region *region_of(struct interval *addresses)
{
    return addresses ? container_of(addresses, struct region, addresses) : NULL;
}

static int add_region(struct dma *dma, uint64_t address, uint64_t size, struct region wanted)
{
    if (address % PAGE || !size || !range_fits(address, size, UINT64_MAX))
        return -EINVAL;
    if (intervals_first(&dma->regions, address, address + size))
        return -EEXIST;
    if (dma->count == DMA_MAX_REGIONS)
        return -ENOSPC;

    struct region *region = malloc(sizeof(*region));

    if (!region)
        return -ENOMEM;
    *region = wanted;
    region->addresses = (struct interval){.start = address, .end = address + size};
    intervals_add(&dma->regions, &region->addresses);
    dma->count++;
    return 0;
}

/* Returns NULL with errno. */
static struct dma_file *hold_file(struct dma *dma, int fd, const struct stat *status, bool writable)
{
    struct dma_file *unused = NULL;

    for (struct dma_file *file = dma->files; file < dma->files + DMA_MAX_FILES; file++) {
        if (!file->regions) {
            unused = unused ?: file;
        } else if (file->device == status->st_dev && file->inode == status->st_ino &&
                   file->size == (uint64_t)status->st_size && file->writable >= writable) {
            file->regions++;
            return file;
        }
    }
    errno = ENOSPC;

    void *bytes = unused ? mmap(NULL, status->st_size, PROT_READ | (writable ? PROT_WRITE : 0),
                                MAP_SHARED, fd, 0)
                         : MAP_FAILED;

    if (bytes == MAP_FAILED)
        return NULL;
    *unused =
        (struct dma_file){status->st_dev, status->st_ino, writable, bytes, status->st_size, 1};
    return unused;
}

static void release_file(struct dma_file *file)
{
    if (file && !--file->regions)
        munmap(file->bytes, file->size);
}

int dma_map(struct dma *dma, uint64_t address, uint64_t size, int fd, uint64_t offset,
            bool writable)
{
    struct stat status;

    if (fstat(fd, &status) < 0)
        return -errno;
    /* Touching a mapping past the end of its file would raise SIGBUS. */
    if (offset % PAGE || !range_fits(offset, size, status.st_size))
        return -EINVAL;

    struct dma_file *file = hold_file(dma, fd, &status, writable);

    if (!file)
        return -errno;

    int error = add_region(
        dma, address, size,
        (struct region){.bytes = file->bytes + offset, .writable = writable, .file = file});

    if (error)
        release_file(file);
    return error;
}

int dma_lend(struct dma *dma, uint64_t address, uint64_t size, uint8_t *bytes, bool writable)
{
    return add_region(dma, address, size, (struct region){.bytes = bytes, .writable = writable});
}

void dma_unmap(struct dma *dma, uint64_t address, uint64_t size)
{
    uint64_t end = address + MIN(size, UINT64_MAX - address);
    struct region *region;

    while (address < end && (region = region_of(intervals_first(&dma->regions, address, end)))) {
        bool starts_within = region->addresses.start >= address;

        address = region->addresses.end;
        if (!starts_within)
            continue;
        intervals_remove(&dma->regions, &region->addresses);
        release_file(region->file);
        free(region);
        dma->count--;
    }
}

uint8_t *dma_span(const struct dma *dma, uint64_t address, uint32_t *length, bool writing)
{
    const struct region *region =
        address < UINT64_MAX ? region_of(intervals_find(&dma->regions, address)) : NULL;

    if (!region || (writing && !region->writable))
        return NULL;
    *length = MIN(*length, region->addresses.end - address);
    return region->bytes + (address - region->addresses.start);
}

uint8_t *dma_at(const struct dma *dma, uint64_t address, uint32_t size, bool writing)
{
    uint32_t length = size;
    uint8_t *bytes = dma_span(dma, address, &length, writing);

    return length == size ? bytes : NULL;
}
