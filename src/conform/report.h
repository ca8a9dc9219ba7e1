/* Results as text, JSON and JUnit XML. */
#pragma once

#include "conform/catalog.h"

#include <stdio.h>

struct report {
    const char *device; /* NULL for a list of checks that have not run */
    int port;
    int gid_index;
    const struct entry *entries;
    size_t count;
};

size_t report_count(const struct report *report, enum verdict verdict);

void report_text_entry(FILE *out, const struct entry *entry, bool verbose);
void report_text_summary(FILE *out, const struct report *report);
void report_text_list(FILE *out, const struct report *report, bool verbose);
/* Returns 0, or -1 if the report could not be made or written. */
int report_json(FILE *out, const struct report *report);
void report_junit(FILE *out, const struct report *report);
