/*
 * --zero-copy: the whole pages of a region move onto a file that peers map, so that they copy with
 * memcpy. A key's `is_shared` says that all its whole pages are there.
 *
 * A stopped peer's memcpy cannot be called back. Instead the pages that it is writing are made
 * private again, so that when it continues it writes to a part of the file that nobody maps.
 */
#include "adapter/zero_copy.h"

#include "base/descriptor.h"
#include "base/segment.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

/* A peer's file is mapped in views that overlap, so that each copy lies within one. */
#define VIEW_STEP (64U << 20)
#define VIEW_SIZE (VIEW_STEP + (1U << 20))
#define VIEWS     64

/* A shorter stretch is not worth parting from the edges around it. */
#define MIN_SPLIT (16U << 10)

struct range {
    uintptr_t start, end;
};

struct shared_region {
    struct interval pages, slot;
    struct hca_key *key;
};

struct peer_pages {
    int fd;
    struct view {
        uint64_t offset;
        uint8_t *bytes;
    } views[VIEWS];
};

static struct range whole_pages(uint64_t address, uint64_t length)
{
    static uintptr_t page_mask;

    if (unlikely(!page_mask))
        page_mask = getpagesize() - 1;
    return (struct range){(address + page_mask) & ~page_mask, (address + length) & ~page_mask};
}

static struct range pages_of(const struct hca_key *key)
{
    return whole_pages(key->base, key->length);
}

static bool overlap(struct range a, struct range b)
{
    return MAX(a.start, b.start) < MIN(a.end, b.end);
}

static struct gate *gate_of(struct list *node)
{
    return container_of(node, struct peer, node)->its_gate;
}

/* No peer may write to pages while they move. */
static void close_gates(struct adapter *adapter)
{
    atomic_fetch_add(&adapter->tables->revocations, 1);
    list_for_each (node, &adapter->peers)
        gate_close(gate_of(node), container_of(node, struct peer, node)->process);
}

static void open_gates(struct adapter *adapter)
{
    list_for_each (node, &adapter->peers)
        gate_open(gate_of(node));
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
    list_for_each (node, &adapter->peers)
        if (overlap(stopped_copy(gate_of(node)), pages))
            gate_cut(gate_of(node)); /* so that it copies again, by other means */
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
    uint32_t slot = hca_key_slot(&adapter->shard.hca.keys, key);

    if (!(key && intervals_find(&adapter->shared_slots, slot)) && !a_copy_is_stopped)
        return;

    int saved_errno = errno;

    close_gates(adapter);
    list_for_each (node, &adapter->peers)
        if (gate_is_cut(gate_of(node)))
            drop_all_in(adapter, stopped_copy(gate_of(node)));

    struct interval *ending = key ? intervals_find(&adapter->shared_slots, slot) : NULL;

    if (ending)
        drop(adapter, container_of(ending, struct shared_region, slot));
    open_gates(adapter);
    errno = saved_errno;
}

/* Their other pages stay on the file, since other threads may be storing to them. */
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
    list_for_each (node, &adapter->peers)
        if (gate_is_cut(gate_of(node)) && overlap(stopped_copy(gate_of(node)), pages))
            return "a stopped peer has yet to finish a copy there";

    const char *obstacle = page_file_take(&adapter->pages, pages.start, pages.end);

    if (obstacle)
        release(adapter, pages);
    return obstacle;
}

static const char *share(struct adapter *adapter, struct hca_key *key)
{
    struct range pages = pages_of(key);

    if (key->backing != HCA_BACKING_LINEAR)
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

void zero_copy_meet(struct peer *peer, int fd)
{
    if (!peer->pages && (peer->pages = calloc(1, sizeof(*peer->pages))))
        peer->pages->fd = fd;
    else
        descriptor_close(fd);
}

void zero_copy_part(struct peer *peer)
{
    if (!peer->pages)
        return;
    for (int i = 0; i < VIEWS; i++)
        segment_unmap(peer->pages->views[i].bytes, VIEW_SIZE);
    descriptor_close(peer->pages->fd);
    free(peer->pages);
}

/* Where a peer's shared bytes are in this process, or NULL. */
static uint8_t *find_view(struct peer *peer, uint64_t address, uint32_t length)
{
    struct peer_pages *pages = peer->pages;
    uint64_t offset = address - address % VIEW_STEP;
    struct view *view = &pages->views[address / VIEW_STEP % VIEWS];

    /* A view of our own file would be taken for registered memory that has moved. */
    if (peer->member == peer->adapter->shard.fabric.member)
        return (uint8_t *)(uintptr_t)address;
    if (address + length > MIN(offset + VIEW_SIZE, PAGE_FILE_SIZE))
        return NULL;
    if (unlikely(!view->bytes || view->offset != offset)) {
        void *bytes = segment_map_part(pages->fd, offset, VIEW_SIZE);

        if (!bytes)
            return NULL;
        segment_unmap(view->bytes, VIEW_SIZE);
        *view = (struct view){offset, bytes};
    }
    return view->bytes + (address - offset);
}

/* Copies bytes `from` to `to` of a whole copy. */
static int copy_part(struct peer *peer, struct gate_copy copy, uint32_t from, uint32_t to,
                     uint8_t *mapped)
{
    struct iovec pieces[HCA_MAX_PIECES];
    unsigned count = 0;

    if (from == to)
        return 0;
    for (size_t i = 0, at = 0; i < copy.local_count; at += copy.local[i++].iov_len) {
        size_t start = MAX(at, from), end = MIN(at + copy.local[i].iov_len, to);

        if (start < end)
            pieces[count++] =
                (struct iovec){(char *)copy.local[i].iov_base + (start - at), end - start};
    }
    copy.last_word_last &= to == copy.length;
    copy.local = pieces;
    copy.local_count = count;
    copy.address += from;
    copy.length = to - from;
    copy.mapped = mapped;
    return gate_copy(peer->our_gate, &copy);
}

int zero_copy(struct peer *peer, struct gate_copy *copy, const struct hca_copy *request)
{
    struct range pages = pages_of(request->shared_key);
    uint64_t start = MAX(pages.start, copy->address),
             end = MIN(pages.end, copy->address + copy->length);
    bool is_whole = start + copy->length == end;
    uint8_t *mapped =
        is_whole || start + MIN_SPLIT <= end ? find_view(peer, start, end - start) : NULL;
    uint32_t from = start - copy->address, to = end - copy->address;

    if (!mapped)
        return gate_copy(peer->our_gate, copy);
    copy->mapped = mapped;

    int error = is_whole ? gate_copy(peer->our_gate, copy)
                         : copy_part(peer, *copy, 0, from, NULL)
                               ?: copy_part(peer, *copy, from, to, mapped)
                                  ?: copy_part(peer, *copy, to, copy->length, NULL);

    request->counters->zero_copy_bytes += error ? 0 : to - from;
    return error;
}
