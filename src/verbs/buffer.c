#include "verbs/buffer.h"

#include "base/aligned.h"
#include "verbs/context.h"

#include <stdlib.h>

int buffer_allocate(struct buffer *buffer, struct ibv_pd *pd, enum buffer_kind kind, size_t size)
{
    const struct ibv_parent_domain_init_attr *parent = pd ? &pd_of(pd)->parent : NULL;
    void *bytes = IBV_ALLOCATOR_USE_DEFAULT;

    size = ALIGN_UP(size, CACHE_LINE);
    if (parent && parent->alloc)
        bytes = parent->alloc(pd, parent->pd_context, size, CACHE_LINE, kind);
    if (bytes == IBV_ALLOCATOR_USE_DEFAULT)
        *buffer = (struct buffer){allocate_lines(size), NULL, kind};
    else
        *buffer = (struct buffer){bytes, pd, kind};
    return buffer->bytes ? 0 : -ENOMEM;
}

void buffer_free(struct buffer *buffer)
{
    if (!buffer->allocator) {
        free(buffer->bytes);
        return;
    }

    const struct ibv_parent_domain_init_attr *parent = &pd_of(buffer->allocator)->parent;

    if (buffer->bytes && parent->free)
        parent->free(buffer->allocator, parent->pd_context, buffer->bytes, buffer->kind);
}
