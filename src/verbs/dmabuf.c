/* Regions on a dmabuf, which the adapter reaches through a mapping of its own. */
#include "verbs/memory.h"
#include "verbs/verb.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define DMABUF_FILE_SYSTEM 0x444d4142 /* Linux's DMA_BUF_MAGIC */

struct ibv_mr *dmabuf_register(struct ibv_pd *pd, int fd, uint64_t offset, struct extent extent)
{
    size_t slack = offset % getpagesize();
    int protection = PROT_READ | (extent.flags & MEMORY_WRITING_FLAGS ? PROT_WRITE : 0);
    struct statfs system;
    struct stat file;

    if (profile_require(FEATURE_DMABUF, "dmabuf regions"))
        return fail_null(EOPNOTSUPP);
    /* UCX and NCCL pass -1, and take EBADF to mean that the device has such regions. */
    if (fstat(fd, &file) || fstatfs(fd, &system))
        return NULL;
    if (!extent.length || !range_fits(offset, extent.length, file.st_size))
        return fail_null(-refuse(EINVAL,
                                 "the region is empty, or ends past the buffer's %lld bytes",
                                 (long long)file.st_size));
    if ((extent.flags & (IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB)) ||
        (extent.iova - offset) % getpagesize() ||
        !range_fits(extent.iova, extent.length - 1, UINT64_MAX))
        return fail_null(-refuse(EINVAL, "a dmabuf is not paged on demand, and its iova must have "
                                         "the same offset in its page as the region"));

    void *pages =
        mmap(NULL, slack + extent.length, protection, MAP_SHARED, fd, (off_t)(offset - slack));

    if (pages == MAP_FAILED)
        return fail_null(-refuse(errno, "the buffer cannot be mapped"));
    extent.start = (uintptr_t)pages + slack;
    /* Any other file may be truncated, and touching the mapping would then raise SIGBUS. */
    extent.source = system.f_type == DMABUF_FILE_SYSTEM ? SOURCE_DMABUF : SOURCE_FILE;

    struct ibv_mr *mr = memory_register(pd, extent, NULL);
    int error = errno;

    if (!mr) {
        dmabuf_unmap(&extent);
        return fail_null(error);
    }
    mr->addr = (void *)(uintptr_t)offset; /* as in libibverbs */
    return mr;
}

void dmabuf_unmap(const struct extent *extent)
{
    size_t slack = extent->start % getpagesize();

    munmap((void *)(extent->start - slack), slack + extent->length);
}

EXPORT struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                        uint64_t iova, int fd, int access)
{
    return dmabuf_register(pd, fd, offset,
                           (struct extent){.length = length, .iova = iova, .flags = access});
}
