/* For the functions that a program calls in place of those of libc or libibverbs. */
#pragma once

#include <errno.h>
#include <stddef.h>

/* verbs/exports.map gives each such function its version. */
#define EXPORT __attribute__((visibility("default")))

/* Their three conventions for failing. Each takes a positive errno, and sets errno to it. */
static inline void *fail_null(int error)
{
    errno = error;
    return NULL;
}

static inline __attribute__((cold)) int fail_with(int error)
{
    errno = error;
    return error;
}

static inline int fail_minus_one(int error)
{
    errno = error;
    return -1;
}
