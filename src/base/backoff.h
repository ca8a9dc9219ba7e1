/* For a shortcut that may not pay: after each failure it is left alone for twice as many uses. */
#pragma once

#include "base/util.h"

/* All zeroes lets it be tried. */
struct backoff {
    uint32_t left; /* uses until the next try */
    uint32_t length;
    uint32_t successes; /* as they stood at the last failure */
};

enum { BACKOFF_SHORTEST = 16, BACKOFF_LONGEST = 16384 };

/* Counts one use. Returns whether the shortcut is still left alone. */
static inline bool backoff_holds(struct backoff *backoff)
{
    if (!backoff->left)
        return false;
    backoff->left--;
    return true;
}

/* `successes` only counts up. With `enough` more than last time, earlier failures are forgotten. */
static inline void backoff_fail(struct backoff *backoff, uint32_t successes, uint32_t enough)
{
    if (backoff->left)
        return;
    if (successes - backoff->successes >= enough)
        backoff->length = 0;
    backoff->left = backoff->length =
        MIN(MAX(2 * backoff->length, BACKOFF_SHORTEST), BACKOFF_LONGEST);
    backoff->successes = successes;
}
