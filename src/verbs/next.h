/* For the stand-ins for libc's functions: the way to the real ones. */
#pragma once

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
#define NEXT_OR(name, substitute)                                                                  \
    static __typeof__(name) *next_##name(void)                                                     \
    {                                                                                              \
        static void *_Atomic next;                                                                 \
                                                                                                   \
        if (unlikely(!next)) {                                                                     \
            void *found = dlsym(RTLD_NEXT, #name);                                                 \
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
