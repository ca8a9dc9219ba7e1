/* ibv_reg_mr_ex() and ibv_alloc_buf(). They may be newer than the headers that we build with. */
#include "verbs/memory.h"

#include <stdlib.h>
#include <sys/mman.h>

struct ibv_mr_init_attr;

struct ibv_buf {
    struct ibv_pd *pd;
    void *start;
    size_t length;
};

/* Which fields of a registration are set. The other bit is for DMA handles. */
enum {
    HAS_IOVA = 1 << 0,
    HAS_ADDRESS = 1 << 1,
    HAS_FD = 1 << 2,
    HAS_FD_OFFSET = 1 << 3,
    HAS_BUFFER = 1 << 5
};

/* Laid out as struct ibv_mr_init_attr. */
struct registration {
    size_t length;
    int access;
    uint64_t comp_mask;
    uint64_t iova;
    void *address;
    int fd;
    uint64_t fd_offset;
    void *dma_handle;
    struct ibv_buf *buffer;
};

EXPORT void *ibv_alloc_buf(struct ibv_pd *pd, size_t length, struct ibv_buf **handle)
{
    struct ibv_buf *buffer = malloc(sizeof(*buffer));

    if (!buffer)
        return NULL;
    void *start = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) {
        free(buffer);
        return NULL;
    }
    *buffer = (struct ibv_buf){pd, start, length};
    *handle = buffer;
    return start;
}

EXPORT void ibv_free_buf(struct ibv_buf *buffer)
{
    munmap(buffer->start, buffer->length);
    free(buffer);
}

EXPORT int ibv_export_buf_dmabuf_fd(struct ibv_buf *buffer)
{
    (void)buffer;
    return fail_minus_one(ENODATA);
}

static struct ibv_mr *register_dmabuf(struct ibv_pd *pd, const struct registration *attr)
{
    if (attr->comp_mask != (HAS_FD | HAS_FD_OFFSET | HAS_IOVA))
        return fail_null(EINVAL);
    return dmabuf_register(
        pd, attr->fd, attr->fd_offset,
        (struct extent){.length = attr->length, .iova = attr->iova, .flags = attr->access});
}

static struct ibv_mr *register_as(struct ibv_pd *pd, const struct registration *attr)
{
    if (attr->comp_mask & ~(uint64_t)(HAS_IOVA | HAS_ADDRESS | HAS_FD | HAS_FD_OFFSET | HAS_BUFFER))
        return fail_null(EOPNOTSUPP);
    if (attr->comp_mask & (HAS_FD | HAS_FD_OFFSET))
        return register_dmabuf(pd, attr);
    if (!(attr->comp_mask & HAS_ADDRESS))
        return fail_null(EINVAL);

    uintptr_t start = (uintptr_t)attr->address;
    const struct ibv_buf *buffer = attr->comp_mask & HAS_BUFFER ? attr->buffer : NULL;
    if (buffer && (buffer->pd != pd ||
                   !range_fits(start - (uintptr_t)buffer->start, attr->length, buffer->length)))
        return fail_null(EINVAL);

    uint64_t iova = attr->comp_mask & HAS_IOVA ? attr->iova : start;
    return memory_register(
        pd, (struct extent){start, attr->length, iova, attr->access, SOURCE_PROGRAM}, NULL);
}

EXPORT struct ibv_mr *ibv_reg_mr_ex(struct ibv_pd *pd, struct ibv_mr_init_attr *attr)
{
    return register_as(pd, (const struct registration *)attr);
}

EXPORT struct ibv_mr *ibv_reg_buf_mr(struct ibv_pd *pd, struct ibv_buf *buffer, void *address,
                                     size_t length, int access)
{
    struct registration attr = {
        .length = length,
        .access = access,
        .comp_mask = HAS_ADDRESS | HAS_BUFFER,
        .address = address,
        .buffer = buffer,
    };

    return register_as(pd, &attr);
}
