/*
 * A set of intervals, which may overlap. It is intrusive, so it never allocates; and a treap, so
 * each operation takes logarithmic time.
 */
#pragma once

#include "base/util.h"

struct interval {
    uint64_t start, end; /* the end is outside; neither changes while it is in a set */
    uint64_t reach;      /* the highest end here or below */
    struct interval *left, *right;
};

/* All zeroes is empty. */
struct intervals {
    struct interval *root;
};

void intervals_add(struct intervals *set, struct interval *interval);
void intervals_remove(struct intervals *set, struct interval *interval);

/* Of those that overlap [start, end), in order of their starts: the next after one, or NULL. */
struct interval *intervals_next(const struct intervals *set, const struct interval *after,
                                uint64_t start, uint64_t end);

static inline struct interval *intervals_first(const struct intervals *set, uint64_t start,
                                               uint64_t end)
{
    return intervals_next(set, NULL, start, end);
}

static inline struct interval *intervals_find(const struct intervals *set, uint64_t point)
{
    return intervals_first(set, point, point + 1);
}

/* Declares `each` and walks the overlapping ones with it. The body must leave the set alone. */
#define intervals_for_each(each, set, start, end)                                                  \
    for (struct interval * (each) = NULL; ((each) = intervals_next(set, each, start, end));)

/*
 * Moves `*start` to the first point before `end` that no interval covers, and returns where that
 * gap ends; or returns 0 if there is none.
 */
uint64_t intervals_find_gap(const struct intervals *set, uint64_t *start, uint64_t end);
