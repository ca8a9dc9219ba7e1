/* sim [-v] FIRST_SEED [COUNT]: runs schedules, and stops at the first that breaks the model. */
#include "sim.h"

#include "base/log.h"

#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* From this many schedules on, each tally must have moved. */
#define ENOUGH_FOR_EVERYTHING 1000

struct sim sim;

void fail(const char *format, ...)
{
    va_list arguments;

    printf("seed %" PRIu64 " fails at %" PRIu64 " ns: ", sim.seed, sim.now);
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    printf("\nreplay it with: sim -v %" PRIu64 "\n", sim.seed);
    fflush(stdout);
    _Exit(1);
}

void trace(const char *format, ...)
{
    va_list arguments;

    if (!sim.is_verbose)
        return;
    printf("%12" PRIu64 " ", sim.now);
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
}

/* Printing is not safe here, so the handler runs only once. */
static void report_crash(int number)
{
    fail("signal %d", number);
}

static uint64_t play(uint64_t seed, bool never_predicts)
{
    sim.never_predicts = never_predicts;
    sim.digest = 0;
    sim.seed = seed;
    sim.random = (struct random){random_next(&(struct random){seed})};
    sim.now = 0;
    sim.end_count = 0;
    if (one_in(8))
        run_handshakes();
    else
        run_transfers();
    return sim.digest;
}

static void run_schedule(uint64_t seed)
{
    uint64_t digest = play(seed, false);
    struct tally tally = sim.tally;

    trace("once more, without header prediction");
    REQUIRE(play(seed, true) == digest, "header prediction changed what happened");
    sim.tally = tally;
}

static bool parse(const char *text, uint64_t *number)
{
    char *rest;

    *number = strtoull(text, &rest, 10);
    return rest != text && !*rest;
}

int main(int argc, char **argv)
{
    uint64_t first, count = 1;
    bool is_idle = false;
    struct sigaction on_crash = {.sa_handler = report_crash, .sa_flags = SA_RESETHAND};

    sim.is_verbose = argc > 1 && strcmp(argv[1], "-v") == 0;
    argc -= sim.is_verbose;
    argv += sim.is_verbose;
    if (argc < 2 || argc > 3 || !parse(argv[1], &first) || (argc == 3 && !parse(argv[2], &count))) {
        fputs("usage: sim [-v] FIRST_SEED [COUNT]\n", stderr);
        return 2;
    }
    sigaction(SIGSEGV, &on_crash, NULL);
    sigaction(SIGABRT, &on_crash, NULL);
    log_level = sim.is_verbose ? LOG_ERRORS : LOG_QUIET;
    buffers_start();
    for (uint64_t i = 0; i < count; i++)
        run_schedule(first + i);

    printf("%" PRIu64 " schedules passed\n", count);
#define X(name)                                                                                    \
    printf("%16" PRIu64 " %s\n", sim.tally.name, #name);                                           \
    is_idle |= !sim.tally.name;
    TALLIES(X)
#undef X
    return is_idle && count >= ENOUGH_FOR_EVERYTHING;
}
