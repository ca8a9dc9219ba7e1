/* The kinds of findings, and the file that silences known ones. docs/races.md has its format.
 */
#pragma once

#include "base/lines.h"
#include "debug/symbols.h"

enum finding_kind {
    FINDING_MISSING_FENCE,
    FINDING_BUFFER_IN_USE,
    FINDING_STALE_REGION,
    FINDING_MIXED_ATOMICS,
    FINDING_LOST_WAKEUP,
    FINDING_UNORDERED_OVERLAP,
    FINDING_LEAK,
    FINDING_KINDS,
};

#define MAX_SUPPRESSIONS 512

struct suppressions {
    unsigned count;
    struct suppression {
        enum finding_kind kind; /* FINDING_KINDS for any */
        char pattern[256];
    } list[MAX_SUPPRESSIONS];
};

extern const struct line_format suppressions_format;

const char *finding_kind_name(enum finding_kind kind);

/* Whether a rule names the kind, and a function, a source file, a line or a module among these. */
bool suppressions_match(const struct suppressions *suppressions, enum finding_kind kind,
                        const struct places *places);
