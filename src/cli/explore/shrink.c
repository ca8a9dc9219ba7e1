#include "cli/explore/explore.h"

/* On a busy machine, a short wait may pass before the thread that is to overtake has run. */
#define SAFE_WAIT (100 * MILLISECOND)

/* A run that hangs takes the whole limit. */
enum { CONFIRMATIONS = 5, CONFIRMATIONS_OF_HANG = 2, CONTROLS = 3, CONTROLS_IN_DOUBT = 10 };

/* Tries the failing schedule's departures from `first` up to `end`, or else all the others. */
static bool part_fails(struct exploration *exploration, unsigned first, unsigned end,
                       bool is_inside)
{
    const struct schedule *failing = &exploration->failing;
    struct schedule part = {.wait = failing->wait};

    for (unsigned i = 0; i < failing->count; i++)
        if ((i >= first && i < end) == is_inside)
            part.departures[part.count++] = failing->departures[i];
    return trial_fails(exploration, &part);
}

/* Those that the command never came to had no part in its failure. */
static void drop_unreached(struct exploration *exploration)
{
    struct schedule *failing = &exploration->failing;
    char **words = exploration->failure.words;
    unsigned kept = 0;

    for (unsigned i = 0; i < failing->count; i++) {
        char *said = words[i];

        words[i] = NULL;
        if (!said)
            continue;
        words[kept] = said;
        failing->departures[kept++] = failing->departures[i];
    }
    failing->count = kept;
}

static bool one_of_parts_fails(struct exploration *exploration, unsigned parts, bool is_inside)
{
    unsigned count = exploration->failing.count;

    for (unsigned part = 0; part < parts; part++)
        if (part_fails(exploration, part * count / parts, (part + 1) * count / parts, is_inside))
            return true;
    return false;
}

/* Delta debugging. A single departure is usually enough, so the first and last get a run alone. */
static void drop_needless(struct exploration *exploration)
{
    const struct schedule *failing = &exploration->failing;

    drop_unreached(exploration);
    if (failing->count > 2 && !part_fails(exploration, 0, 1, true))
        part_fails(exploration, failing->count - 1, failing->count, true);
    for (unsigned parts = 2; drop_unreached(exploration), failing->count > 1;) {
        parts = MIN(parts, failing->count);
        if (one_of_parts_fails(exploration, parts, true))
            parts = 2;
        else if (parts > 2 && one_of_parts_fails(exploration, parts, false))
            parts--;
        else if (parts == failing->count)
            break;
        else
            parts *= 2;
    }
}

/* A lost packet is also a late start, which says more about the bug. */
static void simplify(struct exploration *exploration)
{
    struct schedule schedule = exploration->failing;

    if (schedule.count != 1 || schedule.departures->kind != DEPART_RETRANSMISSION)
        return;
    schedule.departures->kind = DEPART_LATE_START;
    schedule.wait = SAFE_WAIT;
    trial_fails(exploration, &schedule);
}

static bool is_reliable(struct exploration *exploration, struct schedule *schedule, uint64_t wait)
{
    schedule->wait = wait;
    exploration->repeats = 0;
    for (unsigned i = 0; i < exploration->tries; i++)
        exploration->repeats += trial_fails(exploration, schedule);
    return exploration->repeats == exploration->tries;
}

static bool fails_without_departure(struct exploration *exploration)
{
    return trial_fails(exploration, &(struct schedule){.wait = SCHEDULE_USUAL_WAIT});
}

/* A command that fails by chance, or since its first run, must not have a departure blamed. */
static void confirm(struct exploration *exploration)
{
    struct schedule schedule = exploration->failing;
    uint64_t wait = schedule.wait;
    unsigned plain_failures = 0;

    exploration->tries = exploration->failure.has_hung ? CONFIRMATIONS_OF_HANG : CONFIRMATIONS;
    while (fails_without_departure(exploration))
        if (++plain_failures == CONTROLS)
            return;
    if ((wait < SAFE_WAIT && is_reliable(exploration, &schedule, SAFE_WAIT)) ||
        is_reliable(exploration, &schedule, wait))
        return;
    for (unsigned i = 0; i < CONTROLS_IN_DOUBT && !plain_failures; i++)
        plain_failures += fails_without_departure(exploration);
    if (plain_failures)
        exploration->failing.count = 0;
}

void shrink(struct exploration *exploration)
{
    exploration->phase = "shrinking";
    drop_needless(exploration);
    simplify(exploration);
    exploration->phase = "confirming";
    if (exploration->failing.count)
        confirm(exploration);
}
