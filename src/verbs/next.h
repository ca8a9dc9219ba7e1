/* For the stand-ins for libc's functions: the way to the real ones. */
#pragma once

#include "base/util.h"

#include <dlfcn.h>

/*
 * Defines next_NAME(), the function that ours hides. It is looked up at load time, because dlsym()
 * is not safe wherever open() is; or on first use, by a library that is initialised before this.
 */
#define NEXT(name)                                                                                 \
    static __typeof__(name) *next_##name(void)                                                     \
    {                                                                                              \
        static void *_Atomic next;                                                                 \
                                                                                                   \
        if (unlikely(!next))                                                                       \
            next = dlsym(RTLD_NEXT, #name);                                                        \
        return next;                                                                               \
    }                                                                                              \
    __attribute__((constructor)) static void find_##name(void)                                     \
    {                                                                                              \
        next_##name();                                                                             \
    }
