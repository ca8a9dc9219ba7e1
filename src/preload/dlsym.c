/*
 * UCX, libfabric and Open MPI look up munmap() and its kin by name, and patch the code that they
 * find. They must find libc's code, as they would without us. free() calls only that code, and a
 * patch on our stand-in would disable the stand-in.
 */
#include "base/util.h"
#include "preload/hooks.h"

#include <dlfcn.h>
#include <link.h>

#ifdef DLSYM_VERSION

static __typeof__(dlsym) *_Atomic next_dlsym;

/* strcmp() cannot be used here: a sanitizer calls dlsym() to find that very function. */
static bool is_same(const char *a, const char *b)
{
    for (; *a && *a == *b; a++, b++)
        continue;
    return *a == *b;
}

static bool is_hooked(const char *name)
{
    static const char *const names[] = {"mmap",  "munmap", "mremap", "madvise",
                                        "shmat", "shmdt",  "brk",    "sbrk"};

    for (size_t i = 0; i < ARRAY_SIZE(names); i++)
        if (is_same(name, names[i]))
            return true;
    return false;
}

static const struct link_map *object_at(const void *address)
{
    struct link_map *object;

    return dladdr1(address, &(Dl_info){0}, (void **)&object, RTLD_DL_LINKMAP) ? object : NULL;
}

/*
 * Finds the function that ours hides, if the caller's search would have found ours; else returns
 * NULL. A wrapper in front of ours must still find ours.
 */
static OUT_OF_LINE void *find_behind_us(void *handle, const char *name, const void *caller)
{
    const struct link_map *asker = object_at(caller);
    bool is_program = asker && !asker->l_prev;

    if ((handle == RTLD_NEXT && !is_program) ||
        object_at(next_dlsym(RTLD_DEFAULT, name)) != object_at(&next_dlsym))
        return NULL;

    void *volatile found = next_dlsym(RTLD_NEXT, name); /* no tail call: search from us */

    return found;
}

__attribute__((visibility("default"))) void *dlsym(void *restrict handle, const char *restrict name)
{
    if (!next_dlsym)
        next_dlsym = dlvsym(RTLD_NEXT, "dlsym", DLSYM_VERSION);

    bool is_search = handle == RTLD_DEFAULT || handle == RTLD_NEXT;
    void *found = is_search && is_hooked(name)
                      ? find_behind_us(handle, name, __builtin_return_address(0))
                      : NULL;

    if (found)
        return found;
    return next_dlsym(handle, name); /* a tail call, since the answer depends on who asks */
}

#endif
