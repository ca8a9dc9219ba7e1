#include "memory/aside.h"

#include "base/raw_memory.h"
#include "memory/guarded.h"

enum { PAGES_AT_ONCE = 512 };

#define COPY_STEP (1U << 20)

#define FAR_DISTANCE (64UL << 30)
#define FAR_ATTEMPTS 16

/*
 * The kernel often picks a hole that the program has just made, and is about to map or unmap again.
 * So this cycles through a range far below the libraries, where the kernel rarely puts anything.
 */
uintptr_t map_far_away(size_t length)
{
    static size_t offset;
    uintptr_t library = page_down((uintptr_t)&offset);
    size_t page = getpagesize();

    for (int i = 0; i < FAR_ATTEMPTS && library > 4 * FAR_DISTANCE; i++) {
        uintptr_t wish = library - 2 * FAR_DISTANCE + offset;
        uintptr_t seed =
            raw_map(wish, page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

        offset = (offset + length + i * (FAR_DISTANCE / 256)) % FAR_DISTANCE;
        if (!seed)
            break;
        syscall(SYS_munlock, seed, page); /* see raw_map_unlocked() */
        if (seed == wish && raw_remap(seed, page, length, 0, 0))
            return seed;
        raw_unmap(seed, page);
    }
    return raw_map_unlocked(length, -1, 0);
}

static void copy_pages(uintptr_t to, uintptr_t from, size_t length)
{
    size_t page = getpagesize();

    for (size_t done = 0, part; done < length; done += part) {
        part = MIN(length - done, COPY_STEP);
        if (guarded_copy((void *)(to + done), (void *)(from + done), part))
            continue;
        for (size_t at = done; at < done + part; at += page)
            guarded_copy((void *)(to + at), (void *)(from + at), page);
    }
}

/*
 * Returns false if any page had to be copied. mremap() moves only what lies in one mapping, so a
 * range that spans several is halved until it works.
 */
static bool move_pages(uintptr_t to, uintptr_t from, size_t length, bool *has_moved)
{
    /* The old addresses stay taken, or another thread's new mapping might get them too soon. */
    if (raw_remap(from, length, length, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, to))
        return *has_moved = true;

    size_t half = page_down(length / 2);

    if (errno == EFAULT && half) {
        bool is_first_moved = move_pages(to, from, half, has_moved);

        return move_pages(to + half, from + half, length - half, has_moved) && is_first_moved;
    }
    /*
     * The failed mremap() may have unmapped its target, so map that again. If it is still there,
     * the new mapping lands elsewhere and is dropped.
     */
    uintptr_t again =
        raw_map(to, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (again && again != to)
        raw_unmap(again, length);
    copy_pages(to, from, length);
    return false;
}

bool aside_take(struct aside *aside, uintptr_t start, size_t length, bool may_move)
{
    *aside = (struct aside){.address = map_far_away(length), .has_copied = true};
    if (!aside->address)
        return false;
    if (may_move)
        aside->has_copied = !move_pages(aside->address, start, length, &aside->has_moved);
    else
        copy_pages(aside->address, start, length);
    raw_advise(aside->address, length, MADV_DONTFORK);
    return true;
}

void aside_put_back(const struct aside *aside, uintptr_t start, size_t length)
{
    if (!aside->has_copied) {
        raw_advise(aside->address, length, MADV_DOFORK);
        move_pages(start, aside->address, length, &(bool){false});
    } else if (aside->has_moved) {
        copy_pages(start, aside->address, length);
    }
    raw_unmap(aside->address, length);
}

/*
 * Skips the pages whose presence in memory equals `present`, and returns the first other address.
 */
static uintptr_t skip(uintptr_t start, uintptr_t end, bool present)
{
    size_t page = getpagesize();
    uint8_t states[PAGES_AT_ONCE];

    while (start < end) {
        size_t count = MIN((end - start) / page, PAGES_AT_ONCE);

        /* It fails if any of them is unmapped. */
        while (count && syscall(SYS_mincore, start, count * page, states))
            count /= 2;
        if (!count)
            states[count++] = errno != ENOMEM;
        for (size_t i = 0; i < count; i++, start += page)
            if ((states[i] & 1) != present)
                return start;
    }
    return end;
}

uintptr_t find_dropped(uintptr_t *start, uintptr_t end)
{
    *start = skip(*start, end, true);
    return *start < end ? skip(*start, end, false) : 0;
}
