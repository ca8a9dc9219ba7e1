#pragma once

#include "base/util.h"

#include <time.h>

/* Nanoseconds of CLOCK_MONOTONIC. */
uint64_t clock_now(void);

static inline struct timespec timespec_of(uint64_t time)
{
    return (struct timespec){(time_t)(time / SECOND), (long)(time % SECOND)};
}
