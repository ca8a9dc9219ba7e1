/* Handing out entries of the key table. */
#include "adapter/adapter.h"

/* A slot rests behind this many others, so that a stale key stays wrong for a long time. */
#define RESTING_SLOTS 1024

struct hca_key *shard_key_create(struct shard *shard, enum hca_key_kind kind)
{
    struct free_queue *slots = &shard->adapter->free_keys;
    uint32_t *used = &shard->adapter->tables->keys_used;
    struct hca_key_table *table = &shard->hca.keys;
    uint32_t slot, key;

    if (slots->count > (*used < TABLES_MAX_KEYS ? RESTING_SLOTS : 0)) {
        slot = slots->first;
        slots->first = table->entries[slot].handle;
        slots->count--;
    } else if (*used < TABLES_MAX_KEYS) {
        slot = (*used)++;
    } else {
        return NULL;
    }

    struct hca_key *entry = &table->entries[slot];

    /* The bits that the slot leaves over are random too. Programs take 0 and ~0 to mean no key. */
    do {
        uint64_t bits = random_next(&shard->random);

        key = hca_key_for_slot(table, slot | (bits & WIRE_24_BITS & -TABLES_MAX_KEYS), bits >> 32);
    } while (key == entry->key || key == 0 || key == UINT32_MAX);

    *entry = (struct hca_key){.kind = kind, .key = key};
    return entry;
}

void shard_key_destroy(struct shard *shard, struct hca_key *key)
{
    struct free_queue *slots = &shard->adapter->free_keys;
    struct hca_key *entries = shard->hca.keys.entries;
    uint32_t slot = key - entries;

    hca_key_withdraw(&shard->hca, key);
    key->kind = HCA_KEY_FREE;
    if (slots->count++)
        entries[slots->last].handle = slot;
    else
        slots->first = slot;
    slots->last = slot;
}

struct hca_key *key_next_window(struct adapter *adapter, const struct hca_key *region,
                                uint32_t *cursor)
{
    struct hca_key *keys = adapter->tables->keys;

    while (region->windows && *cursor < adapter->tables->keys_used) {
        struct hca_key *key = &keys[(*cursor)++];

        if (key->kind >= HCA_KEY_WINDOW_1 && key->valid && &keys[key->region] == region)
            return key;
    }
    return NULL;
}
