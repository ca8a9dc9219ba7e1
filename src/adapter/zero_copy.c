/*
 * --zero-copy: the whole pages of a region move onto a file that peers map, so that they copy with
 * memcpy. A key's `is_shared` says that all its whole pages are there.
 *
 * A stopped peer's memcpy cannot be called back. Instead the pages that it is writing are made
 * private again, so that when it continues it writes to a part of the file that nobody maps.
 */
#include "adapter/adapter.h"
#include "memory/kinds.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

struct shared_region {
    struct interval pages, slot;
    struct hca_key *key;
};

struct range zero_copy_pages_of(const struct hca_key *key)
{
    static uintptr_t page_mask;

    if (unlikely(!page_mask))
        page_mask = getpagesize() - 1;
    return (struct range){(key->base + page_mask) & ~page_mask,
                          (key->base + key->length) & ~page_mask};
}

static bool overlap(struct range a, struct range b)
{
    return MAX(a.start, b.start) < MIN(a.end, b.end);
}

/* No peer may write to pages while they move. */
static void close_gates(struct adapter *adapter)
{
    atomic_fetch_add(&adapter->tables->revocations, 1);
    for (struct shm_peer *peer = NULL; (peer = adapter_next_peer(adapter, peer));)
        gate_close(peer->its_gate, peer->base.process);
}

static void open_gates(struct adapter *adapter)
{
    for (struct shm_peer *peer = NULL; (peer = adapter_next_peer(adapter, peer));)
        gate_open(peer->its_gate);
}

/* What a stopped peer will go on to copy, if the gates are closed. */
static struct range stopped_copy(const struct gate *gate)
{
    uintptr_t start = (uintptr_t)gate->remote[0].iov_base;

    return (struct range){start, start + gate_mapped_length(gate)};
}

/* Gives back the pages of a range that no region holds. */
static void release(struct adapter *adapter, struct range range)
{
    for (uint64_t from = range.start, to;
         (to = intervals_find_gap(&adapter->shared_pages, &from, range.end)); from = to)
        if (!page_file_give_back(&adapter->pages, from, to))
            log_error("the pages at %p stay shared: out of memory", (void *)(uintptr_t)from);
}

static void drop(struct adapter *adapter, struct shared_region *region)
{
    struct range pages = {region->pages.start, region->pages.end};

    atomic_store(&region->key->is_shared, false);
    intervals_remove(&adapter->shared_pages, &region->pages);
    intervals_remove(&adapter->shared_slots, &region->slot);
    free(region);
    for (struct shm_peer *peer = NULL; (peer = adapter_next_peer(adapter, peer));)
        if (overlap(stopped_copy(peer->its_gate), pages))
            gate_cut(peer->its_gate); /* so that it copies again, by other means */
    release(adapter, pages);
}

static void hide_from_peers(struct adapter *adapter, struct hca_key *region)
{
    struct hca_key *window;

    atomic_store(&region->is_shared, false);
    for (uint32_t cursor = 0; (window = key_next_window(adapter, region, &cursor));)
        atomic_store(&window->is_shared, false);
}

/* Ends zero copy for every region that touches a range, and for their windows. */
static void drop_all_in(struct adapter *adapter, struct range range)
{
    for (struct interval *pages;
         (pages = intervals_first(&adapter->shared_pages, range.start, range.end));) {
        struct shared_region *region = container_of(pages, struct shared_region, pages);

        hide_from_peers(adapter, region->key);
        log_call("MR %#x: no more zero copy, since a stopped peer was copying", region->key->key);
        drop(adapter, region);
    }
}

void zero_copy_revoke(struct adapter *adapter, uint32_t key, bool a_copy_is_stopped)
{
    uint32_t slot = hca_key_slot(&adapter->shards[0]->hca.keys, key);

    if (!(key && intervals_find(&adapter->shared_slots, slot)) && !a_copy_is_stopped)
        return;

    int saved_errno = errno;

    close_gates(adapter);
    for (struct shm_peer *peer = NULL; (peer = adapter_next_peer(adapter, peer));)
        if (gate_is_cut(peer->its_gate))
            drop_all_in(adapter, stopped_copy(peer->its_gate));

    struct interval *ending = key ? intervals_find(&adapter->shared_slots, slot) : NULL;

    if (ending)
        drop(adapter, container_of(ending, struct shared_region, slot));
    open_gates(adapter);
    errno = saved_errno;
}

/* Only the range leaves the file. Other threads may be storing to the regions' other pages. */
void zero_copy_withdraw(struct adapter *adapter, uintptr_t start, uintptr_t end,
                        bool as_one_mapping)
{
    if (!intervals_first(&adapter->shared_pages, start, end))
        return;
    intervals_for_each (pages, &adapter->shared_pages, start, end)
        hide_from_peers(adapter, container_of(pages, struct shared_region, pages)->key);
    page_file_give_back(&adapter->pages, start, end);
    if (as_one_mapping)
        page_file_rejoin(start, end);
}

static const char *take_pages(struct adapter *adapter, struct range pages)
{
    for (struct shm_peer *peer = NULL; (peer = adapter_next_peer(adapter, peer));)
        if (gate_is_cut(peer->its_gate) && overlap(stopped_copy(peer->its_gate), pages))
            return "a stopped peer has yet to finish a copy there";

    const char *obstacle = page_file_take(&adapter->pages, pages.start, pages.end);

    if (obstacle)
        release(adapter, pages);
    return obstacle;
}

static const char *share(struct adapter *adapter, struct hca_key *key)
{
    struct range pages = zero_copy_pages_of(key);

    if (key->memory != MEMORY_PLAIN)
        return "its pages come on demand";
    if (pages.start >= pages.end)
        return "it has no whole page";
    if (adapter->pages.fd < 0)
        return "direct copies are off";

    struct shared_region *region = malloc(sizeof(*region));

    if (!region)
        return "out of memory";
    close_gates(adapter);

    const char *obstacle = take_pages(adapter, pages);

    open_gates(adapter);
    if (obstacle) {
        free(region);
        return obstacle;
    }
    *region = (struct shared_region){.pages = {.start = pages.start, .end = pages.end},
                                     .slot = {.start = key->handle, .end = key->handle + 1ULL},
                                     .key = key};
    intervals_add(&adapter->shared_pages, &region->pages);
    intervals_add(&adapter->shared_slots, &region->slot);
    return NULL;
}

void zero_copy_share(struct adapter *adapter, struct hca_key *key)
{
    int saved_errno = errno;
    const char *obstacle = share(adapter, key);

    if (obstacle)
        log_call("MR %#x: no zero copy: %s", key->key, obstacle);
    atomic_store(&key->is_shared, !obstacle);
    errno = saved_errno;
}
