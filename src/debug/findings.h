/* Reporting what --strict has found: as text, as JSON, and as an annotation for a CI service. */
#pragma once

#include "base/settings.h"
#include "debug/suppressions.h"

#define MAX_SIDES 3

/* A call that has a part in a finding. One without frames is left out. */
struct side {
    const char *role; /* such as "posted"; "at" follows */
    const struct frames *frames;
};

struct sides {
    struct side list[MAX_SIDES];
};

/* Reads the suppressions. Returns 0, or logs and returns -EINVAL. */
int findings_start(const struct settings *settings);

/*
 * Reports each kind once for the same calls, unless it is suppressed. It does not use malloc(), and
 * holds its lock only inside, so a handler of a synchronous signal may call it. Keeps errno.
 */
void finding_report(enum finding_kind kind, struct sides sides, const char *format, ...)
    PRINTF_LIKE(3, 4);

unsigned findings_count(void);
void findings_after_fork(void);
