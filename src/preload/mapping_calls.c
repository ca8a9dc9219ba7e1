/*
 * Stand-ins for the libc functions that unmap, replace, move or protect memory, so that registered
 * memory stays the region's (memory/pins.h). With nothing registered they only pass the call on.
 */

/* These would rename the very functions that are defined here. */
#undef _FILE_OFFSET_BITS
#undef _TIME_BITS

#include "memory/changes.h"
#include "memory/disk_mappings.h"
#include "memory/mappings.h"
#include "preload/hooks.h"
#include "preload/preload.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <sys/shm.h>

#ifndef MADV_DONTNEED_LOCKED
#define MADV_DONTNEED_LOCKED 24
#endif
#ifndef MADV_GUARD_INSTALL
#define MADV_GUARD_INSTALL 102
#endif

/*
 * An allocator calls these as it starts, when dlsym() might call it back. So they are looked up
 * only at load time, and until then the calls go straight to the kernel.
 */
#define MAPPING_CALLS(X)                                                                           \
    X(mmap) X(munmap) X(mremap) X(madvise) X(mprotect) X(pkey_mprotect) X(shmat) X(shmdt)

#ifndef __GLIBC__
int pkey_mprotect(void *address, size_t length, int protection, int key);
#endif

#define X(name) static __typeof__(name) *next_##name;
MAPPING_CALLS(X)
#undef X

__attribute__((constructor)) static void find_next(void)
{
#define X(name) next_##name = dlsym(RTLD_NEXT, #name);
    MAPPING_CALLS(X)
#undef X
    dlerror(); /* or the program would see our error, if libc lacks one */
}

#define CALL_NEXT(type, name, ...)                                                                 \
    (likely(next_##name) ? next_##name(__VA_ARGS__) : (type)syscall(SYS_##name, __VA_ARGS__))

/* The change is empty if nothing is pinned, or if the kernel will refuse the range. */
static struct change change_at(enum change_kind kind, const void *address, size_t length,
                               const char *cause)
{
    uintptr_t start = (uintptr_t)address;
    bool is_legal = start == page_down(start) && range_fits(start, length, PTRDIFF_MAX);

    return change_of(kind, start, is_legal && anything_is_pinned() ? start + length : 0, cause);
}

EXPORT_HOOKED int munmap(void *address, size_t length)
{
    struct change change = change_at(CHANGE_UNMAP, address, length, "munmap");

    changes_begin(&change, 1);

    int result = CALL_NEXT(int, munmap, address, length);

    changes_end(&change, 1, !result);
    return result;
}

EXPORT_HOOKED void *mmap(void *address, size_t length, int protection, int flags, int fd,
                         off_t offset)
{
    bool replaces = (flags & MAP_FIXED) && !(flags & MAP_FIXED_NOREPLACE);
    struct change change = change_at(CHANGE_UNMAP, address, replaces ? length : 0, "mmap");

    changes_begin(&change, 1);

    void *result = CALL_NEXT(void *, mmap, address, length, protection, flags, fd, offset);

    changes_end(&change, 1, result != MAP_FAILED);
    if ((flags & MAP_SHARED) && !(flags & MAP_ANONYMOUS) && result != MAP_FAILED)
        disk_mappings_note(fd, (uintptr_t)result, length);
    return result;
}

#ifdef __GLIBC__
EXPORT_HOOKED void *mmap64(void *address, size_t length, int protection, int flags, int fd,
                           off64_t offset) __attribute__((alias("mmap")));
#endif

EXPORT_HOOKED void *mremap(void *address, size_t length, size_t new_length, int flags, ...)
{
    va_list arguments;

    va_start(arguments, flags);

    void *target = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) ? va_arg(arguments, void *) : NULL;
    size_t kept = MIN(page_up(length), page_up(new_length));
    struct change changes[] = {
        change_at(CHANGE_UNMAP, target, flags & MREMAP_FIXED ? new_length : 0, "mremap"),
        change_at(CHANGE_UNMAP, (char *)address + kept, page_up(length) - kept, "mremap"),
        change_at(CHANGE_MOVE, address, kept, "mremap"),
    };

    va_end(arguments);
    changes_begin(changes, ARRAY_SIZE(changes));

    void *result = CALL_NEXT(void *, mremap, address, length, new_length, flags, target);

    changes[2].to = (uintptr_t)result;
    changes_end(changes, ARRAY_SIZE(changes), result != MAP_FAILED);
    if (result != MAP_FAILED)
        disk_mappings_follow((uintptr_t)address, (uintptr_t)result, new_length);
    return result;
}

/* A shared mapping gets the same pages back after MADV_DONTNEED. */
static bool is_all_shared(uintptr_t start, uintptr_t end)
{
    int saved_errno = errno;
    struct mappings mappings;
    bool is_shared = mappings_read(&mappings, end);

    for (size_t i = 0; i < mappings.count; i++)
        if (mappings.list[i].end > start && mappings.list[i].start < end)
            is_shared &= mappings.list[i].is_shared;
    mappings_free(&mappings);
    errno = saved_errno;
    return is_shared;
}

/* MADV_FREE is not among these: the kernel never takes a pinned page for it. */
EXPORT_HOOKED int madvise(void *address, size_t length, int advice)
{
    struct change change = change_at(advice == MADV_REMOVE ? CHANGE_DISCARD : CHANGE_UNMAP, address,
                                     length, "madvise");
    bool drops = advice == MADV_DONTNEED || advice == MADV_DONTNEED_LOCKED;

    if (drops
            ? !range_is_pinned(change.start, change.end) || is_all_shared(change.start, change.end)
            : advice != MADV_REMOVE && advice != MADV_GUARD_INSTALL)
        return CALL_NEXT(int, madvise, address, length, advice);
    changes_begin(&change, 1);

    int result = CALL_NEXT(int, madvise, address, length, advice);

    /* With a hole in the range it fails, but has done the rest. */
    changes_end(&change, 1, !result || errno == ENOMEM);
    return result;
}

static void begin_protecting(struct change *change, void *address, size_t length, int protection)
{
    *change = change_at(CHANGE_PROTECT, address, length, "mprotect");
    change->protection = protection & (PROT_READ | PROT_WRITE | PROT_EXEC);
    changes_begin(change, 1);
}

EXPORT int mprotect(void *address, size_t length, int protection)
{
    struct change change;

    begin_protecting(&change, address, length, protection);

    int result = CALL_NEXT(int, mprotect, address, length, protection);

    changes_end(&change, 1, !result);
    return result;
}

EXPORT int pkey_mprotect(void *address, size_t length, int protection, int key)
{
    struct change change;

    begin_protecting(&change, address, length, protection);

    int result = CALL_NEXT(int, pkey_mprotect, address, length, protection, key);

    changes_end(&change, 1, !result);
    return result;
}

EXPORT_HOOKED void *shmat(int segment, const void *address, int flags)
{
    struct shmid_ds status = {0};

    if ((flags & SHM_REMAP) && anything_is_pinned())
        shmctl(segment, IPC_STAT, &status);

    struct change change =
        change_at(CHANGE_UNMAP, flags & SHM_RND ? (void *)page_down((uintptr_t)address) : address,
                  status.shm_segsz, "shmat");

    changes_begin(&change, 1);

    void *result = CALL_NEXT(void *, shmat, segment, address, flags);

    changes_end(&change, 1, result != (void *)-1);
    return result;
}

/* The length of an attached segment, which mprotect() may have split into several mappings. */
static size_t attached_length(uintptr_t address)
{
    int saved_errno = errno;
    struct mappings mappings;
    const struct mapping *first = NULL;
    size_t length = 0;

    mappings_read(&mappings, UINTPTR_MAX);
    for (const struct mapping *at = mappings.list; at < mappings.list + mappings.count; at++) {
        if (at->start != address + length || at->offset != length || !at->is_shared)
            continue;
        first = first ?: at;
        if (at->inode == first->inode && at->device == first->device)
            length = at->end - address;
    }
    mappings_free(&mappings);
    errno = saved_errno;
    return length;
}

EXPORT_HOOKED int shmdt(const void *address)
{
    struct change change =
        change_at(CHANGE_UNMAP, address,
                  anything_is_pinned() ? attached_length((uintptr_t)address) : 0, "shmdt");

    changes_begin(&change, 1);

    int result = CALL_NEXT(int, shmdt, address);

    changes_end(&change, 1, !result);
    return result;
}
