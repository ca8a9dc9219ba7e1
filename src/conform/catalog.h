/* The list of all checks, one entry for each transport and row. */
#pragma once

#include "conform/board.h"

struct entry {
    char name[96]; /* group/check[.transport][.row] */
    const struct check *check;
    unsigned transport;
    const void *row;

    enum verdict verdict;
    char detail[DETAIL_SIZE];
    double seconds;
};

/* Every entry, by group and then in source order. The caller frees the array; NULL if memory ran
 * out. */
struct entry *catalog_entries(size_t *count);

/* Whether `pattern`, a shell pattern, matches the name or a part of it that ends at '/' or '.'. */
bool entry_matches(const struct entry *entry, const char *pattern);
