/* Memory regions and windows, for the other kinds of memory that can be registered. */
#pragma once

#include "verbs/context.h"

/* What a region covers, and how. */
struct extent {
    uintptr_t start;
    size_t length;
    uint64_t iova;
    unsigned flags; /* IBV_ACCESS_* */
};

/*
 * Registers memory. If it is an object's, `holder` is that object's count of users, and the region
 * is one of them. Returns NULL with errno on failure.
 */
struct ibv_mr *memory_register(struct ibv_pd *pd, struct extent extent, atomic_uint *holder);

/* device_memory.c: where it really is. */
void *device_memory_bytes(struct ibv_dm *dm, size_t *length);

/* For a context that is closed with regions or windows left: nothing more lands through them. */
void memory_withdraw_all(struct context *context);
