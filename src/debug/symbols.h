/* From frames to functions, files and lines. Nothing here uses malloc(). */
#pragma once

#include "base/frames.h"
#include "base/util.h"

#define MAX_PLACES 10

/* What a program has no symbols for is empty, or 0. The strings last as long as the process. */
struct place {
    const char *function, *file;
    int line;
    const struct frame *frame;
};

/*
 * Innermost first, with an entry for each inlined call too. The wrappers in rdma-core's headers,
 * a sanitizer's frames and the callers of main() are left out.
 */
struct places {
    unsigned count;
    struct place list[MAX_PLACES];
};

void symbols_look_up(const struct frames *frames, struct places *places);

/* The first with a line that is not the system's; else the first; or NULL. */
const struct place *places_choose(const struct places *places);

/* These return `text`: such as "x.c:40 < x.c:80", and "put (x.c:40) < main (x.c:80)". */
const char *places_format_briefly(const struct places *places, char *text, size_t size);
const char *places_format(const struct places *places, char *text, size_t size);

static inline const char *base_name(const char *path)
{
    const char *slash = __builtin_strrchr(path, '/');

    return slash ? slash + 1 : path;
}
