/*
 * A program that loads libibverbs by name, and asks that handle for symbols, would bypass a
 * preloaded library. So it gets a handle to this library instead. With --mlx5 that goes for
 * libmlx5.
 *
 * glibc looks at dlopen()'s return address to choose the RUNPATH and $ORIGIN. Ours must therefore
 * end in a jump, and meson.build compiles this file so that it does, whatever the build's options.
 */
#include "base/settings.h"

#include <dlfcn.h>
#include <string.h>

static void *(*_Atomic next_dlopen)(const char *, int);

/* A wheel's copy has a hash in its name, as in libibverbs-3f2a9c01.so.1.14, and may have two. */
static bool names_library(const char *path, const char *stem)
{
    const char *slash = strrchr(path, '/');
    const char *rest = slash ? slash + 1 : path;

    if (strncmp(rest, stem, strlen(stem)) != 0)
        return false;
    for (rest += strlen(stem); *rest == '-';)
        rest += 1 + strspn(rest + 1, "0123456789abcdef");
    return strncmp(rest, ".so", 3) == 0 && !rest[3 + strspn(rest + 3, ".0123456789")];
}

static bool is_ours(const char *path)
{
    return names_library(path, "libibverbs") ||
           (names_library(path, "libmlx5") && process_settings() && process_settings()->mlx5);
}

/* Not inline: a local whose address is taken would keep dlopen()'s frame alive. */
__attribute__((noinline)) static const char *substitute(const char *path)
{
    Dl_info self;

    return path && is_ours(path) && dladdr(&next_dlopen, &self) ? self.dli_fname : path;
}

__attribute__((visibility("default"))) void *dlopen(const char *path, int flags)
{
    if (!next_dlopen)
        next_dlopen = dlsym(RTLD_NEXT, "dlopen");
    return next_dlopen(substitute(path), flags);
}
