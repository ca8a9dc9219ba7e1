/*
 * A program that loads libibverbs by name, and asks that handle for symbols, would bypass a
 * preloaded library. So it gets a handle to this library instead. With --mlx5 that goes for
 * libmlx5.
 *
 * glibc looks at dlopen()'s return address to choose the RUNPATH and $ORIGIN. Ours must therefore
 * end in a jump, and meson.build compiles this file so that it does, whatever the build's options.
 */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

static void *(*_Atomic next_dlopen)(const char *, int);

static bool names_library(const char *path, const char *stem)
{
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;

    if (strncmp(name, stem, strlen(stem)) != 0)
        return false;

    const char *version = name + strlen(stem);
    return version[strspn(version, ".0123456789")] == '\0';
}

/* The settings are not loaded for this, since the program may have no use for RDMA. */
static bool is_ours(const char *path)
{
    return names_library(path, "libibverbs.so") ||
           (names_library(path, "libmlx5.so") && strcmp(getenv("SOFTHCA_MLX5") ?: "", "1") == 0);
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
