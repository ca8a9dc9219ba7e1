#include "memory/indirect.h"

#include "memory/kinds.h"

#include <stdlib.h>

struct indirect_key {
    const struct hca_key_table *table;
    uint64_t round_length;
    struct indirect_layout layout;
};

/* By the slot of their key, which is also its `handle`. */
static struct indirect_key **keys;

int indirect_start(const struct hca_key_table *table, struct hca_key *key, bool is_watched)
{
    if (!keys && !(keys = calloc(table->count, sizeof(struct indirect_key *))))
        return -ENOMEM;
    key->handle = key - table->entries;
    key->memory = is_watched ? MEMORY_INDIRECT_WATCHED : MEMORY_INDIRECT;
    if (!(keys[key->handle] = calloc(1, sizeof(struct indirect_key))))
        return -ENOMEM;
    keys[key->handle]->table = table;
    return 0;
}

void indirect_end(const struct hca_key *key)
{
    free(keys[key->handle]);
    keys[key->handle] = NULL;
}

void indirect_set_layout(struct hca_key *key, const struct indirect_layout *layout)
{
    struct indirect_key *indirect = keys[key->handle];

    indirect->layout = *layout;
    indirect->round_length = 0;
    for (uint32_t i = 0; i < layout->count; i++)
        indirect->round_length += layout->pieces[i].length;
    key->length = indirect->round_length * layout->rounds;
}

/* Memory that may fault cannot be reached by a pointer, and indirect keys do not nest. */
static void *locate_in_region(const struct hca_key_table *table, const struct hca_key_use *use,
                              uint32_t *length)
{
    struct hca_diagnosis ignored;
    const struct hca_key *region = hca_key_check(table, use, &ignored);

    if (!region || memory_is_indirect(region->memory) ||
        (hca_key_memory(table, region)->copy && region->memory != MEMORY_WATCHED))
        return NULL;

    const struct hca_memory *kind = hca_key_memory(table, region);
    uint64_t position = hca_key_position(region, use->address);

    return kind->locate ? kind->locate(kind, region, position, length, use->right)
                        : (void *)(uintptr_t)position;
}

void *indirect_locate(const struct hca_memory *kind, const struct hca_key *key, uint64_t position,
                      uint32_t *length, bool writing)
{
    const struct indirect_key *indirect = keys[key->handle];
    const struct indirect_piece *piece = indirect->layout.pieces;
    uint64_t round = position / indirect->round_length, offset = position % indirect->round_length;

    (void)kind;
    for (; offset >= piece->length; piece++)
        offset -= piece->length;
    *length = MIN(*length, piece->length - offset);

    struct hca_key_use use = {
        .key = piece->key,
        .pd = key->pd,
        .right = writing ? HCA_LOCAL_WRITE : 0,
        .address = piece->address + round * ((uint64_t)piece->length + piece->skip) + offset,
        .length = *length,
    };

    return locate_in_region(indirect->table, &use, length);
}
