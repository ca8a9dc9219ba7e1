/*
 * The roster: who in the fabric holds which port or XRC QP, or is in which multicast group. It has
 * rows of entries, which lapse when their writer dies. A claim for each would do the same, but the
 * kernel walks all of a file's locks whenever it is asked about one.
 *
 * Nobody waits for anybody. Those who must not both have a thing first add their entry and then
 * look at the others, so that of two who race at least one sees the other.
 */
#pragma once

#include "adapter/shard.h"

enum {
    ROSTER_FIRST_PORT_ROW = 0,
    ROSTER_FIRST_GROUP_ROW = 4 << 16,
    ROSTER_FIRST_XRC_ROW = 5 << 16,
    ROSTER_ROWS = 6 << 16,
};

/* Returns the entry's place in the row, or a negative errno. */
int roster_add(struct shard *shard, uint32_t row, uint32_t value);
void roster_remove(struct shard *shard, uint32_t row, int place);

/* A walk along a row. The caller sets `row`, and zeroes the rest. */
struct roster_walk {
    uint32_t row, value;
    int member;
    int next_place; /* -1 after the last */
};

/* Finds the next entry of another living member, and sets `value` and `member`. */
bool roster_next(struct shard *shard, struct roster_walk *walk);
