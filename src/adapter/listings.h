/*
 * Contexts, PDs and CM ids belong to no shard, and may be older than the adapter. A *listing* shows
 * such an object in the tables from when there are any, so that `rdma resource` finds it.
 *
 * Any thread may call these, with or without a shard's lock.
 */
#pragma once

#include "base/list.h"
#include "fabric/layout.h"

/* All zeroes is hidden. */
struct listing {
    struct list node;
    struct listed_object object;
    uint32_t place; /* in the tables, from 1; 0 if there are none, or if they were full */
};

/* Shows the object, or its new state. */
void listing_show(struct listing *listing, const struct listed_object *object);
void listing_hide(struct listing *listing);

/* Enters every listing in new tables. NULL in a forked child, which has lost its parent's. */
void listings_move_to(struct tables *tables);
