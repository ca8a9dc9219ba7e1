/* Keeping pages in a mapping of ours, while the program's own mapping of them goes. */
#pragma once

#include "base/util.h"

struct aside {
    uintptr_t address;
    bool has_moved, has_copied; /* true if it holds for any page */
};

/* Maps private zeroes far from the program's mappings, or returns 0. Needs the registry's lock. */
uintptr_t map_far_away(size_t length);

/*
 * Moves the pages if it may and the kernel can, and otherwise copies them; those that cannot be
 * read become zeroes. Their old addresses stay mapped. Returns false if there is no memory.
 */
bool aside_take(struct aside *aside, uintptr_t start, size_t length, bool may_move);

/* Undoes aside_take(), after the program's call has failed. */
void aside_put_back(const struct aside *aside, uintptr_t start, size_t length);

/*
 * Among pages that were copied a moment ago, finds those that have been unmapped or dropped since.
 * Moves `*start` to the first, and returns where that stretch ends; or returns 0.
 */
uintptr_t find_dropped(uintptr_t *start, uintptr_t end);
