#include "verbs/buffer.h"

#include "base/aligned.h"
#include "verbs/mlx5.h"

#include <stdlib.h>

int buffer_allocate(struct buffer *buffer, struct ibv_pd *pd, enum buffer_owner owner,
                    enum buffer_kind kind, size_t size)
{
    const struct ibv_parent_domain_init_attr *parent = pd ? &pd_of(pd)->parent : NULL;
    void *bytes = IBV_ALLOCATOR_USE_DEFAULT;

    size = ALIGN_UP(size, CACHE_LINE);
    if (parent && parent->alloc)
        bytes = parent->alloc(pd, parent->pd_context, size, CACHE_LINE, kind);
    *buffer = (struct buffer){.kind = kind};
    if (bytes != IBV_ALLOCATOR_USE_DEFAULT) {
        buffer->bytes = bytes;
        buffer->allocator = pd;
    } else if (!is_mlx5() || !mlx5_allocate_as_asked(buffer, owner, size)) {
        buffer->bytes = allocate_lines(size);
    }
    return buffer->bytes ? 0 : -ENOMEM;
}

void buffer_free(struct buffer *buffer)
{
    if (buffer->mapped) {
        mlx5_unmap(buffer);
        return;
    }
    if (!buffer->allocator) {
        free(buffer->bytes);
        return;
    }

    const struct ibv_parent_domain_init_attr *parent = &pd_of(buffer->allocator)->parent;

    if (buffer->bytes && parent->free)
        parent->free(buffer->allocator, parent->pd_context, buffer->bytes, buffer->kind);
}
