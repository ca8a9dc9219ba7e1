/*
 * This folder stands in for functions of libc, so that a program sees what it would see with a
 * card and the kernel's driver. A *stand-in* has the name of libc's function, and calls that one
 * for everything that does not concern the adapter.
 *
 *   paths.c, reading.c, view*.c   the devices' files in /sys and /dev
 *   directories.c, walks.c        the same in listings, glob() and nftw()
 *   devices.c, rdma_cm.c, umad.c  the descriptors of /dev/infiniband/rdma_cm, umadN and issmN
 *   sockets.c, netlink/           RDMA netlink
 *   closing.c                     keeps the library's own descriptors open
 *   mapping_calls.c, heap_calls.c keep registered pages for their regions
 *   process.c                     fork handlers, scheduling and mlockall()
 *   exec.c                        keeps the library in children
 *   dlopen.c, dlsym.c             lookups by name, which would bypass a preloaded library
 *
 * Invariants:
 *   - A stand-in may run before the library's constructors, inside an allocator, in a signal
 *     handler, or in a child of vfork().
 *   - Until the program uses RDMA, a stand-in starts no adapter and no thread.
 *   - A call that does not concern the adapter has libc's result and libc's errno.
 *
 * This folder has no lock of its own, not even for the view. devices.c takes the first shard's
 * lock, and closing.c the descriptors' lock. The memory calls leave locking to memory/changes.h.
 * The library's own calls of libc pass through the stand-ins too, perhaps with those locks held.
 */
#pragma once

#include "base/export.h"
#include "base/portable.h"
#include "base/util.h"

#include <dlfcn.h>

/*
 * Defines next_NAME(), the function that ours hides. It is looked up at load time, because dlsym()
 * is not safe wherever open() is; or on first use, by a library that is initialised before this.
 *
 * Before glibc 2.36 this finds the oldest version of a function that has several.
 */
#define NEXT(name) NEXT_OR(name, NULL)

/* For a function that some libc lacks. */
#define NEXT_OR(name, substitute) NEXT_FOUND(name, dlsym(RTLD_NEXT, #name), substitute)

/* For one that has several versions on the older processors. */
#define NEXT_AT(name, version)                                                                     \
    NEXT_FOUND(name, dlvsym(RTLD_NEXT, #name, version) ?: (dlerror(), dlsym(RTLD_NEXT, #name)),    \
               NULL)

#define NEXT_FOUND(name, search, substitute)                                                       \
    static __typeof__(name) *next_##name(void)                                                     \
    {                                                                                              \
        static void *_Atomic next;                                                                 \
                                                                                                   \
        if (unlikely(!next)) {                                                                     \
            void *found = (search);                                                                \
                                                                                                   \
            if (!found)                                                                            \
                dlerror(); /* or the program would find our error */                               \
            next = found ?: (void *)(substitute);                                                  \
        }                                                                                          \
        return next;                                                                               \
    }                                                                                              \
    __attribute__((constructor)) static void find_##name(void)                                     \
    {                                                                                              \
        next_##name();                                                                             \
    }

/* For stat() and its kin. Before glibc 2.33 there is only `old`, which takes a version first. */
#ifdef _STAT_VER
#define NEXT_STAT(name, old, parameters, ...)                                                      \
    NEXT(old)                                                                                      \
    static int name##_by_version parameters                                                        \
    {                                                                                              \
        return next_##old()(_STAT_VER, __VA_ARGS__);                                               \
    }                                                                                              \
    NEXT_OR(name, name##_by_version)
#else
#define NEXT_STAT(name, old, parameters, ...) NEXT(name)
#endif
