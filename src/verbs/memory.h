/* Memory regions and windows, for the other kinds of memory that can be registered. */
#pragma once

#include "verbs/context.h"

/* The right to bind counts, because a window may then grant writing. */
#define MEMORY_WRITING_FLAGS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)

/* Only the program's own memory is checked, pinned, and counted as locked. */
enum source { SOURCE_PROGRAM, SOURCE_DEVICE, SOURCE_DMABUF, SOURCE_FILE, SOURCE_NOTHING };

/* What a region covers, and how. */
struct extent {
    uintptr_t start;
    size_t length;
    uint64_t iova;
    unsigned flags; /* IBV_ACCESS_* */
    enum source source;
};

/*
 * Registers memory. If it is an object's, `holder` is that object's count of users, and the region
 * is one of them. Returns NULL with errno on failure.
 */
struct ibv_mr *memory_register(struct ibv_pd *pd, struct extent extent, atomic_uint *holder);

/* dmabuf.c. The extent's start and source are left to it. Returns NULL with errno on failure. */
struct ibv_mr *dmabuf_register(struct ibv_pd *pd, int fd, uint64_t offset, struct extent extent);
void dmabuf_unmap(const struct extent *extent);

/* device_memory.c: where it really is. */
void *device_memory_bytes(struct ibv_dm *dm, size_t *length);

/* For a context that is closed with regions or windows left: nothing more lands through them. */
void memory_withdraw_all(struct context *context);
