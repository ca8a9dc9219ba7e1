/* Copies to and from a peer's memory: by the kernel, or by memcpy where it shares its pages. */
#include "base/descriptor.h"
#include "base/segment.h"
#include "link/shm/inside.h"

#include <stdlib.h>

/* A peer's file is mapped in views that overlap, so that each copy lies within one. */
#define VIEW_STEP (64U << 20)
#define VIEW_SIZE (VIEW_STEP + (1U << 20))
#define VIEWS     64

/* A shorter stretch is not worth parting from the edges around it. */
#define MIN_SPLIT (16U << 10)

struct peer_pages {
    int fd;
    struct view {
        uint64_t offset;
        uint8_t *bytes;
    } views[VIEWS];
};

void peer_pages_open(struct shm_peer *peer, int fd)
{
    if (!peer->pages && (peer->pages = calloc(1, sizeof(*peer->pages))))
        peer->pages->fd = fd;
    else
        descriptor_close(fd);
}

void peer_pages_close(struct shm_peer *peer)
{
    if (!peer->pages)
        return;
    for (int i = 0; i < VIEWS; i++)
        segment_unmap(peer->pages->views[i].bytes, VIEW_SIZE);
    descriptor_close(peer->pages->fd);
    free(peer->pages);
}

/* Where a peer's shared bytes are in this process, or NULL. */
static uint8_t *find_view(struct shm_peer *peer, uint64_t address, uint32_t length)
{
    struct peer_pages *pages = peer->pages;
    uint64_t offset = address - address % VIEW_STEP;
    struct view *view = &pages->views[address / VIEW_STEP % VIEWS];

    /* A view of our own file would be taken for registered memory that has moved. */
    if (peer->base.tables->cookie == shm_link_of(peer)->self.tables->cookie)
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
static int copy_part(struct shm_peer *peer, struct gate_copy copy, uint32_t from, uint32_t to,
                     uint8_t *mapped)
{
    struct iovec pieces[copy.local_count];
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

static int copy_by_parts(struct shm_peer *peer, struct gate_copy *copy, uint64_t start,
                         uint64_t end)
{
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

    return error ?: (int)(to - from);
}

int shm_copy(struct shm_peer *peer, struct gate_copy *copy, uint64_t shared_start,
             uint64_t shared_end)
{
    if (shm_peer_has_died(peer))
        return -ESRCH; /* its pid may be another's by now */
    copy->owner = peer->base.process;
    copy->revocations = &peer->base.tables->revocations;

    int result = shared_start < shared_end && peer->pages
                     ? copy_by_parts(peer, copy, MAX(shared_start, copy->address),
                                     MIN(shared_end, copy->address + copy->length))
                     : gate_copy(peer->our_gate, copy);

    /* Since we met, one of us has dropped privileges, or its main thread has left. */
    if (result == -EPERM || result == -ENOSYS || result == -ESRCH)
        peer_stop_copying(peer);
    return result;
}
