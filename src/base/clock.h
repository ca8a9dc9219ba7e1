#pragma once

#include "base/util.h"

/* Nanoseconds of CLOCK_MONOTONIC. */
uint64_t clock_now(void);
