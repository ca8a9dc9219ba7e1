/* The keys of a process's regions follow their pins (memory/pins.h). */
#include "adapter/adapter.h"
#include "memory/guarded.h"
#include "memory/kinds.h"
#include "memory/pins.h"

static struct adapter *keeper;

static void set_memory(struct hca_key *key, enum memory_kind kind)
{
    __atomic_store_n(&key->memory, kind, __ATOMIC_RELAXED);
    if (!memory_kinds[kind].locate)
        return;
    /* Peers may no longer copy by address. Its shared pages are dealt with by unshare_pages(). */
    atomic_fetch_add(&keeper->tables->revocations, 1);
    for (struct shm_peer *peer = NULL; (peer = adapter_next_peer(keeper, peer));)
        gate_revoke(peer->its_gate, peer->base.process, key->key, 0);
}

static void set_access(uint32_t slot, enum pin_access access)
{
    struct hca_key *region = &keeper->tables->keys[slot], *window;
    enum memory_kind plain = keeper->config.settings->strict ? MEMORY_WATCHED : MEMORY_PLAIN;
    enum memory_kind kind = access == PIN_DIRECT ? plain
                            : access == PIN_ASK  ? MEMORY_MOVED
                                                 : MEMORY_MOVED_GUARDED;

    if (kind == region->memory)
        return;
    if (region->memory == plain && keeper->config.face->region_leaves)
        keeper->config.face->region_leaves(region);
    set_memory(region, kind);
    for (uint32_t cursor = 0; (window = key_next_window(keeper, region, &cursor));)
        set_memory(window, kind);
}

static void unshare_pages(uintptr_t start, uintptr_t end, bool as_one_mapping)
{
    zero_copy_withdraw(keeper, start, end, as_one_mapping);
}

static void report_stale(uint32_t slot, uintptr_t address, const char *cause)
{
    uint32_t key = keeper->tables->keys[slot].key;

    if (keeper->config.face->stale_region)
        keeper->config.face->stale_region(key);
    else
        log_error("MR %#x: is used after %s took its memory at %p away; as on a card, it keeps its "
                  "old pages, which are no longer at that address",
                  key, cause, (void *)address);
}

void regions_init(struct adapter *adapter)
{
    static const struct pin_keeper operations = {adapter_intrude, adapter_end_intrusion, set_access,
                                                 unshare_pages, report_stale};

    keeper = adapter;
    pins_set_keeper(&operations);
    if (adapter->config.settings->link == LINK_RING)
        guarded_use_pipes();
}

void shard_region_publish(struct shard *shard, struct hca_key *key, struct pin *pin,
                          bool is_writable)
{
    key->handle = key - shard->hca.keys.entries;
    if (shard->adapter->config.settings->zero_copy && key->memory != MEMORY_NULL)
        zero_copy_share(shard->adapter, key);
    if (pin)
        pin_start(pin, key->handle, key->base, key->length, is_writable, key->is_shared);
    hca_key_publish(key);
}
