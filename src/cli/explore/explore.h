/*
 * softhca explore. Every run of the command is a replay (debug/schedule.h). The first has an empty
 * schedule, and its processes *offer* the departures that their requests allow. The search makes
 * schedules of those until one fails, and then shrinks that.
 *
 *   trial.c   one run: its files, its time limit, and the end of what it leaves behind
 *   search.c  which schedules to try
 *   shrink.c  from a failing schedule to a small one that fails reliably
 *   report.c  progress, and the result in words or as JSON
 *   main.c    options, and the replay file
 */
#pragma once

#include "cli/cli.h"
#include "debug/schedule.h"

#include <stdio.h>

struct offer {
    struct departure departure;
    uint64_t site;
};

struct outcome {
    bool has_hung;
    int status; /* as from wait() */
    uint64_t time, limit;
    char *words[MAX_DEPARTURES]; /* what happened at each departure; NULL if none was reached */
    char output[4096];           /* its end */
};

struct exploration {
    char **command;
    unsigned most_runs;
    uint64_t limit; /* of a run; 0 to go by the first */
    uint64_t seed;

    const char *phase;
    unsigned runs;
    uint64_t usual_time;
    struct offer *offers;
    size_t offer_count;

    /* The smallest so far that has failed, and how often it has of the last runs that tried it. */
    struct schedule failing;
    struct outcome failure;
    unsigned repeats, tries;
};

void trials_start(void);

/* Runs the command once. If it fails, that becomes the exploration's failure. */
bool trial_fails(struct exploration *exploration, const struct schedule *schedule);

/* `words` may be NULL. */
void schedule_write(FILE *file, const struct schedule *schedule, char *const *words);

bool search_finds_failure(struct exploration *exploration);

/* Leaves no departure if the command turns out to fail without any. */
void shrink(struct exploration *exploration);

void show_progress(const struct exploration *exploration);

/* `replay` is the file that has the failing schedule, or NULL. */
void report(const struct exploration *exploration, bool has_failed, const char *replay,
            bool is_json);
