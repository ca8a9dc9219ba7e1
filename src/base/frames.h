/* A call stack in a form that means the same in another process: files, and offsets in them. */
#pragma once

#include <stdint.h>

#define MAX_FRAMES 6

/* Innermost first. It ends at the first frame without an offset. */
struct frames {
    struct frame {
        uint64_t offset; /* within the call's instruction */
        char module[248];
    } list[MAX_FRAMES];
};
