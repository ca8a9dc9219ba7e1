/* The host's side of registered memory: keys follow their pins (memory/pins.h). */
#include "adapter/regions.h"

#include "adapter/zero_copy.h"
#include "memory/guarded.h"
#include "memory/pins.h"

static struct adapter *keeper;

static void revoke_copies(const struct hca_key *key)
{
    atomic_fetch_add(&keeper->tables->revocations, 1);
    list_for_each (node, &keeper->peers) {
        struct peer *peer = container_of(node, struct peer, node);

        gate_revoke(peer->its_gate, peer->process, key->key, 0);
    }
}

static void set_backing(struct hca_key *key, uint8_t backing)
{
    __atomic_store_n(&key->backing, backing, __ATOMIC_RELAXED);
    if (backing & HCA_BACKING_PAGED)
        revoke_copies(key);
}

static void set_access(uint32_t slot, enum pin_access access)
{
    struct hca_key *region = &keeper->tables->keys[slot], *window;
    bool is_guarded = access == PIN_ASK_GUARDED || keeper->shard.settings->strict;
    uint8_t backing =
        (access == PIN_DIRECT ? 0 : HCA_BACKING_PAGED) | (is_guarded ? HCA_BACKING_GUARDED : 0);

    if (backing == region->backing)
        return;
    set_backing(region, backing);
    for (uint32_t cursor = 0; (window = key_next_window(keeper, region, &cursor));)
        set_backing(window, backing);
}

static void unshare_pages(uintptr_t start, uintptr_t end, bool as_one_mapping)
{
    zero_copy_withdraw(keeper, start, end, as_one_mapping);
}

static void report_stale(uint32_t slot, uintptr_t address, const char *cause)
{
    uint32_t key = keeper->tables->keys[slot].key;

    if (keeper->shard.face->stale_region)
        keeper->shard.face->stale_region(key);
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
    if (adapter->shard.settings->link == LINK_RING)
        guarded_use_pipes();
}

void shard_region_publish(struct shard *shard, struct hca_key *key, struct pin *pin,
                          bool is_writable)
{
    key->handle = key - shard->hca.keys.entries;
    if (shard->settings->zero_copy)
        zero_copy_share(adapter_of(shard), key);
    if (pin)
        pin_start(pin, key->handle, key->base, key->length, is_writable, key->is_shared);
    hca_key_publish(key);
}

void *region_translate(struct hca *hca, const struct hca_key *key, uint64_t position,
                       uint32_t *length, bool writing)
{
    (void)hca, (void)writing;
    return pin_locate(key->handle, position, length);
}

bool region_copy_guarded(struct hca *hca, void *to, const void *from, size_t length)
{
    (void)hca;
    return !length || pins_copy(to, from, length, guarded_copy);
}

bool region_is_writable(struct hca *hca, void *address, size_t length)
{
    (void)hca, (void)length; /* an aligned word lies within one page */
    return guarded_is_writable(address);
}
