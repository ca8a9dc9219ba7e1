/* The memory of a queue: from a parent domain's allocator if it has one, or else our own. */
#pragma once

#include "base/util.h"

#include <infiniband/verbs.h>

/* An allocator's `resource_type`. Its upper half names a kernel driver, and we have none. */
enum buffer_kind { BUFFER_SENDS = 1, BUFFER_RECEIVES, BUFFER_COMPLETIONS };

/* With --mlx5, each has a variable that may ask for huge pages. */
enum buffer_owner { BUFFER_OF_QP, BUFFER_OF_CQ, BUFFER_OF_SRQ };

struct buffer {
    uint8_t *bytes;           /* not cleared, so a large queue costs nothing until it is used */
    struct ibv_pd *allocator; /* the parent domain that allocated them, or NULL */
    enum buffer_kind kind;
    size_t mapped; /* their size, if they are huge pages */
    pid_t mapper;  /* and the process that has them */
};

/* Both may call the program back, so call them without any shard's lock. `pd` may be NULL. */
int buffer_allocate(struct buffer *buffer, struct ibv_pd *pd, enum buffer_owner owner,
                    enum buffer_kind kind, size_t size);
void buffer_free(struct buffer *buffer);
