/*
 * The kernel knows an object only by its context and its `handle`, so it refuses one in which the
 * program has overwritten either. To do the same, each object keeps a copy of the two.
 */
#pragma once

#include "base/log.h"

#include <errno.h>
#include <infiniband/verbs.h>

struct handle {
    struct ibv_context *context;
    uint32_t number;
};

/* `object` is any of verbs.h's. */
#define handle_seen_in(object) ((struct handle){(object)->context, (object)->handle})

/* Yields 0 or -ENOENT. */
#define handle_check(kept, object, kind) handle_compare(kept, handle_seen_in(object), kind)

static inline int handle_compare(struct handle kept, struct handle seen, const char *kind)
{
    if (seen.context == kept.context && seen.number == kept.number)
        return 0;
    log_call("refused: the handle or the context of this %s has been overwritten", kind);
    return -ENOENT;
}
