/* Where middleware's hooks can be kept off our stand-ins: see dlsym.c. */
#pragma once

#include <features.h>

/* Each processor has its own first version of glibc. These two can make dlsym.c's tail call. */
#if defined(__GLIBC__) && defined(__x86_64__)
#define DLSYM_VERSION "GLIBC_2.2.5"
#elif defined(__GLIBC__) && defined(__aarch64__)
#define DLSYM_VERSION "GLIBC_2.17"
#endif

/* Elsewhere a stand-in would blind a registration cache, which is worse than having none. */
#if defined(DLSYM_VERSION) || !defined(__GLIBC__)
#define EXPORT_HOOKED __attribute__((visibility("default")))
#else
#define EXPORT_HOOKED __attribute__((visibility("hidden")))
#endif
