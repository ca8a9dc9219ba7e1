/*
 * A bug is a property of a place in the code, so the first schedules each take one *group*: the
 * offers of one kind, from one call site, on one queue. The rest are random mixtures.
 */
#include "base/random.h"
#include "cli/explore/explore.h"

#include <stdlib.h>
#include <string.h>

/* Longer than the short timeouts of programs. */
#define LONG_WAIT (250 * MILLISECOND)

/* Each departure costs its wait, and a retransmission many. */
enum { MOST_OF_GROUP = 24, MOST_RETRANSMISSIONS = 2, MOST_MIXED = 8 };

struct group {
    const struct offer *first;
    size_t count;
    unsigned turn; /* how many of the same kind and site come before it */
};

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

static int compare_places(const struct offer *a, const struct offer *b)
{
    return ORDER(a->departure.kind, b->departure.kind) ?: ORDER(a->site, b->site);
}

static int compare_groups_of(const struct offer *a, const struct offer *b)
{
    return compare_places(a, b)
               ?: strcmp(a->departure.process, b->departure.process)
                      ?: strcmp(a->departure.queue, b->departure.queue);
}

static int compare_offers(const void *left, const void *right)
{
    const struct offer *a = left, *b = right;

    return compare_groups_of(a, b) ?: ORDER(a->departure.request, b->departure.request);
}

/* Every site has its turn before any has a second. */
static int compare_turns(const void *left, const void *right)
{
    const struct group *a = left, *b = right;

    return ORDER(a->turn, b->turn) ?: ORDER(a->first, b->first);
}

static size_t find_groups(struct exploration *exploration, struct group *groups)
{
    size_t count = 0;

    qsort(exploration->offers, exploration->offer_count, sizeof(struct offer), compare_offers);
    for (const struct offer *offer = exploration->offers;
         offer < exploration->offers + exploration->offer_count; offer++) {
        if (!count || compare_groups_of(offer - 1, offer)) {
            bool is_same_place = count && !compare_places(offer - 1, offer);

            groups[count] =
                (struct group){offer, 0, is_same_place ? groups[count - 1].turn + 1 : 0};
            count++;
        }
        groups[count - 1].count++;
    }
    qsort(groups, count, sizeof(*groups), compare_turns);
    return count;
}

static void add(struct schedule *schedule, const struct offer *offer)
{
    for (unsigned i = 0; i < schedule->count; i++)
        if (departures_are_equal(&schedule->departures[i], &offer->departure))
            return;
    if (schedule->count < MAX_DEPARTURES)
        schedule->departures[schedule->count++] = offer->departure;
}

/* Its first, its last, and evenly between. */
static void add_group(struct schedule *schedule, const struct group *group, size_t most)
{
    size_t count = MIN(group->count, group->first->departure.kind == DEPART_RETRANSMISSION
                                         ? MIN(most, MOST_RETRANSMISSIONS)
                                         : most);

    for (size_t i = 0; i < count; i++)
        add(schedule, &group->first[i * (group->count - 1) / MAX(count - 1, 1)]);
}

static bool has_runs_left(const struct exploration *exploration)
{
    return exploration->runs < exploration->most_runs;
}

/* With more groups than half the runs, a run takes several. */
static bool try_groups(struct exploration *exploration, const struct group *groups, size_t count)
{
    size_t runs = MIN(count, MAX(exploration->most_runs / 2, 1));
    size_t share = MAX(MOST_OF_GROUP * runs / count, 1);

    for (size_t run = 0; run < runs && has_runs_left(exploration); run++) {
        struct schedule schedule = {.wait = SCHEDULE_USUAL_WAIT};

        for (size_t i = run; i < count; i += runs)
            add_group(&schedule, &groups[i], share);
        if (trial_fails(exploration, &schedule))
            return true;
    }
    return false;
}

static bool try_long_waits(struct exploration *exploration, const struct group *groups,
                           size_t count)
{
    unsigned last_run = exploration->runs + exploration->most_runs / 10;

    for (const struct group *group = groups; group < groups + count; group++) {
        struct schedule schedule = {.wait = LONG_WAIT};
        enum departure_kind kind = group->first->departure.kind;

        if ((kind != DEPART_LATE_START && kind != DEPART_PAUSE_BEFORE_RECEIVE) ||
            exploration->runs == last_run || !has_runs_left(exploration))
            continue;
        add_group(&schedule, group, 1);
        if (trial_fails(exploration, &schedule))
            return true;
    }
    return false;
}

static bool try_mixtures(struct exploration *exploration, const struct group *groups, size_t count)
{
    struct random random = {exploration->seed};

    while (has_runs_left(exploration)) {
        struct schedule schedule = {.wait = SCHEDULE_USUAL_WAIT};

        for (unsigned left = 1 + random_below(&random, 1 + random_below(&random, MOST_MIXED));
             left--;) {
            const struct group *group = &groups[random_below(&random, count)];

            add(&schedule, &group->first[random_below(&random, group->count)]);
        }
        if (trial_fails(exploration, &schedule))
            return true;
    }
    return false;
}

bool search_finds_failure(struct exploration *exploration)
{
    struct group *groups = calloc(exploration->offer_count, sizeof(*groups));

    if (!groups)
        die(EXIT_FAILURE, "out of memory");

    size_t count = find_groups(exploration, groups);
    bool is_found = count && (try_groups(exploration, groups, count) ||
                              try_long_waits(exploration, groups, count) ||
                              try_mixtures(exploration, groups, count));

    free(groups);
    return is_found;
}
