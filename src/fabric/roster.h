/*
 * The roster: who in the fabric holds which port or XRC QP, or is in which multicast group. It has
 * rows of entries, which lapse when their writer dies. A claim for each would do the same, but the
 * kernel walks all of a file's locks whenever it is asked about one.
 *
 * Nobody waits for anybody. Those who must not both have a thing first add their entry and then
 * look at the others, so that of two who race at least one sees the other.
 */
#pragma once

#include "fabric/fabric.h"

/* A member's life, from a random number. */
uint64_t roster_life(uint64_t random);

/* Returns the entry's place in the row, or a negative errno. */
int roster_add(const struct member *member, uint32_t row, uint32_t value);
void roster_remove(const struct member *member, uint32_t row, int place);

/* A walk along a row. The caller sets `row`, and zeroes the rest. */
struct roster_walk {
    uint32_t row, value;
    int member;
    int next_place; /* -1 after the last */
};

/* Finds the next entry of a living member other than `self`, and sets `value` and `member`. */
bool roster_next(const struct fabric *fabric, const struct member *self, struct roster_walk *walk);

/*
 * A member that takes the packets for a GID has an entry for it: for a multicast group, or for a
 * card's own address. Should two GIDs have the same row and value, receivers tell them apart.
 */
struct roster_key {
    uint32_t row, value;
};

struct roster_key roster_key_of(const struct wire_gid *gid);
