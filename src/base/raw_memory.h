/*
 * Mapping memory without libc's wrappers. Middleware hooks those to learn that the program's memory
 * has changed, and may call verbs from there; the library's own stand-ins sit on them too.
 */
#pragma once

#include "base/util.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif

static inline uintptr_t page_down(uintptr_t address)
{
    return address & -(uintptr_t)getpagesize();
}

static inline uintptr_t page_up(uintptr_t address)
{
    return page_down(address + getpagesize() - 1);
}

/* These two return the address, or 0. */
static inline uintptr_t raw_map(uintptr_t address, size_t length, int protection, int flags, int fd,
                                uint64_t offset)
{
#ifdef __s390x__ /* there the arguments are in memory */
    long result = syscall(SYS_mmap, (uint64_t[]){address, length, protection, flags, fd, offset});
#else
    long result =
        syscall(SYS_mmap, address, length, (long)protection, (long)flags, (long)fd, offset);
#endif

    return result == -1 ? 0 : (uintptr_t)result;
}

static inline uintptr_t raw_remap(uintptr_t from, size_t length, size_t new_length, int flags,
                                  uintptr_t to)
{
    long result = syscall(SYS_mremap, from, length, new_length, (long)flags, to);

    return result == -1 ? 0 : (uintptr_t)result;
}

static inline void raw_unmap(uintptr_t address, size_t length)
{
    syscall(SYS_munmap, address, length);
}

static inline bool raw_protect(uintptr_t address, size_t length, int protection)
{
    return syscall(SYS_mprotect, address, length, (long)protection) == 0;
}

static inline bool raw_advise(uintptr_t address, size_t length, int advice)
{
    return syscall(SYS_madvise, address, length, (long)advice) == 0;
}

/*
 * Maps a file for reading and writing, or private zeroes if `fd` is -1. After mlockall() the kernel
 * fills each new mapping, and counts it against the limit. Growing the mapping from one unlocked
 * page avoids both.
 */
static inline uintptr_t raw_map_unlocked(size_t length, int fd, uint64_t offset)
{
    size_t page = getpagesize();
    uintptr_t seed = raw_map(0, page, PROT_READ | PROT_WRITE,
                             fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, fd, offset);

    if (!seed)
        return 0;
    syscall(SYS_munlock, seed, page);

    uintptr_t grown = raw_remap(seed, page, length, MREMAP_MAYMOVE, 0);

    if (!grown)
        raw_unmap(seed, page);
    return grown;
}
