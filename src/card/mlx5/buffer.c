#include "card/mlx5/inside.h"

#include <assert.h>
#include <stdlib.h>

bool cx5_buffer_init(struct cx5_buffer *buffer, const struct fw_placement *placement,
                     const struct fw_command *command)
{
    uint64_t *pages = calloc(MAX(placement->page_count, 1), sizeof(*pages));

    for (uint32_t i = 0; pages && i < placement->page_count; i++)
        pages[i] = load_be64(command->in + FW_LIST_AT + i * sizeof(*pages)) >> FW_LOG_PAGE
                                                                                   << FW_LOG_PAGE;
    *buffer = (struct cx5_buffer){*placement, pages};
    return pages;
}

uint8_t *cx5_dma_at(struct cx5 *card, uint64_t address, uint32_t size, bool writing)
{
    uint32_t length = size;
    uint8_t *bytes = chassis_span(&card->chassis, address, &length, writing);

    if (!bytes || length == size)
        return bytes;
    cx5_diagnose(card, "the guest's memory ends within %u bytes at %#" PRIx64, size, address);
    return NULL;
}

uint8_t *cx5_buffer_at(struct cx5 *card, const struct cx5_buffer *buffer, uint64_t position,
                       uint32_t size, bool writing)
{
    unsigned log_page = buffer->placement.log_page_size;
    uint64_t at = buffer->placement.offset + position;

    assert(position + size <= buffer->placement.size);
    return cx5_dma_at(card, buffer->pages[at >> log_page] + at % (1ULL << log_page), size, writing);
}

bool cx5_buffer_read(struct cx5 *card, const struct cx5_buffer *buffer, uint64_t position,
                     uint8_t *to, uint32_t size)
{
    for (uint32_t done = 0, step; done < size; done += step) {
        step = MIN(size - done, MLX5_BLOCK - (position + done) % MLX5_BLOCK);

        const uint8_t *from = cx5_buffer_at(card, buffer, position + done, step, false);

        if (!from)
            return false;
        memcpy(to + done, from, step);
    }
    return true;
}

bool cx5_read_record(struct cx5 *card, const struct cx5_buffer *buffer, unsigned word,
                     uint32_t *value)
{
    const uint8_t *bytes =
        cx5_dma_at(card, buffer->placement.record + word * sizeof(*value), sizeof(*value), false);

    *value = bytes ? dma_acquire_be32(bytes) : 0;
    return bytes;
}

bool cx5_fetch_entry(struct cx5 *card, const struct cx5_buffer *buffer, uint64_t start,
                     uint32_t count, const struct mlx5_send_place *place, uint8_t *entry)
{
    char text[128];

    if (place->posted > count)
        return cx5_diagnose(card, "%s",
                            mlx5_explain((struct mlx5_flaw){MLX5_FLAW_RECORD, place->posted, count},
                                         text, sizeof(text)));
    for (uint32_t block = 0; !block || block < mlx5_send_blocks(entry, place); block++)
        if (!cx5_buffer_read(card, buffer, start + (place->counter + block) % count * MLX5_BLOCK,
                             entry + block * MLX5_BLOCK, MLX5_BLOCK))
            return false;
    return true;
}
