/* The memory stand-ins are exported only where dlsym.c can keep middleware from patching them. */
#pragma once

#include <features.h>

/* dlsym()'s symbol version differs by processor. On these two, dlsym.c's tail call works. */
#if defined(__GLIBC__) && defined(__x86_64__)
#define DLSYM_VERSION "GLIBC_2.2.5"
#elif defined(__GLIBC__) && defined(__aarch64__)
#define DLSYM_VERSION "GLIBC_2.17"
#endif

/* Elsewhere a stand-in would hide unmapping from a registration cache, which is the worse harm. */
#if defined(DLSYM_VERSION) || !defined(__GLIBC__)
#define EXPORT_HOOKED __attribute__((visibility("default")))
#else
#define EXPORT_HOOKED __attribute__((visibility("hidden")))
#endif
