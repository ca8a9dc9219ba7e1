/* The counters of the fabric, for a program that must know what the adapter has done so far. */
#pragma once

#include "fabric/layout.h"
#include "rig.h"

#include <fcntl.h>
#include <limits.h>

/* The sum over a fabric of one node, as `softhca counters` finds it. */
static inline long read_counter(size_t offset)
{
    char path[PATH_MAX];
    uint64_t sum = 0, count;

    snprintf(path, sizeof(path), "%s/" FABRIC_RECORDS_FILE, getenv("SOFTHCA_FABRIC"), 0U);

    int fd = open(path, O_RDONLY);

    for (off_t at = (off_t)offset; pread(fd, &count, sizeof(count), at) > 0; at += RECORD_SIZE)
        sum += count;
    REQUIRE(!close(fd));
    return (long)sum;
}

#define counter(name) read_counter(offsetof(struct port_counters, name))
