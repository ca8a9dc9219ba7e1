#include "base/numbers.h"
#include "cli/explore/explore.h"

#include <libgen.h>
#include <unistd.h>

enum { USUAL_RUNS = 100, MOST_RUNS = 1000000, LONGEST_LIMIT = 86400 };
enum { EXIT_FOUND = 1, EXIT_NOT_EXPLORED = 3 };

static const char help[] =
    "Usage: softhca explore [OPTION...] [--] COMMAND [ARGUMENT...]\n"
    "Run COMMAND under many legal schedules. If one makes it fail or hang, find the fewest\n"
    "departures that do, and write them for 'softhca run --replay FILE'.\n"
    "\n"
    "  --runs N\n"
    "      give up the search after N runs (100)\n"
    "  --timeout SECONDS\n"
    "      a longer run hangs (20 for the first; then 2 more than 4 times what that took)\n"
    "  --output FILE\n"
    "      the replay file (explore.replay, or explore-2.replay if that exists, and so on)\n"
    "  --json\n"
    "      print the result as an object\n"
    "\n"
    "The options of 'softhca run' work too. The status is 0 if every run passes, 1 if a\n"
    "schedule fails, and 3 if COMMAND fails with no departure at all or posts no request.\n";

struct options {
    const char *output;
    bool is_json;
};

/* Returns the value if argv[*at] is this option, and moves on to its last argument. */
static const char *value_of(const char *name, char **argv, int *at)
{
    size_t length = strlen(name);
    const char *argument = argv[*at];

    if (strncmp(argument, name, length) != 0 || (argument[length] && argument[length] != '='))
        return NULL;

    const char *value = argument[length] ? argument + length + 1 : argv[++*at];

    if (!value || !*value)
        die(EXIT_USAGE, "%s needs a value", name);
    return value;
}

static unsigned parse_runs(const char *value)
{
    uint64_t runs;

    if (!parse_integer(value, &runs) || runs < 2 || runs > MOST_RUNS)
        die(EXIT_USAGE, "--runs is '%.80s': expected a number from 2 to %d", value, MOST_RUNS);
    return runs;
}

static uint64_t parse_limit(const char *value)
{
    double seconds;
    const char *unit = parse_decimal(value, &seconds);

    if (!unit || (*unit && strcmp(unit, "s") != 0) || seconds < 0.01 || seconds > LONGEST_LIMIT)
        die(EXIT_USAGE, "--timeout is '%.80s': expected seconds, from 0.01 to %d", value,
            LONGEST_LIMIT);
    return (uint64_t)(seconds * SECOND);
}

static char **take_options(char **argv, struct exploration *exploration, struct options *options)
{
    int at = 1;

    for (const char *value; argv[at] && argv[at][0] == '-'; at++) {
        const struct setting *setting = find_option(argv[at]);

        if (strcmp(argv[at], "--") == 0)
            return argv + at + 1;
        if (is_help(argv[at]))
            exit(fputs(help, stdout) < 0);
        if (strcmp(argv[at], "--json") == 0)
            options->is_json = true;
        else if ((value = value_of("--runs", argv, &at)))
            exploration->most_runs = parse_runs(value);
        else if ((value = value_of("--timeout", argv, &at)))
            exploration->limit = parse_limit(value);
        else if ((value = value_of("--output", argv, &at)))
            options->output = value;
        else if (setting && strcmp(setting->option, "replay") != 0)
            at = take_option(setting, argv, at) - 1;
        else
            refuse_argument(argv[0], argv[at]);
    }
    return argv + at;
}

/* Now, and not when there is something to lose. */
static void check_output(const char *output)
{
    char *copy = format_text("%s", output ?: "explore.replay");

    if (output && !access(output, F_OK) ? access(output, W_OK) : access(dirname(copy), W_OK | X_OK))
        die(EXIT_USAGE, "cannot write the replay file %s: %s", output ?: "here (see --output)",
            strerror(errno));
    free(copy);
}

static char *write_replay(const struct exploration *exploration, const char *output)
{
    char *path = format_text("%s", output ?: "explore.replay");
    FILE *file;

    for (unsigned number = 2; !(file = fopen(path, output ? "we" : "wxe")) && errno == EEXIST;
         number++) {
        free(path);
        path = format_text("explore-%u.replay", number);
    }
    if (file)
        schedule_write(file, &exploration->failing, exploration->failure.words);
    if (file && fclose(file) == 0)
        return path;
    schedule_write(stderr, &exploration->failing, exploration->failure.words);
    die(EXIT_FOUND, "cannot write the failing schedule above to %s: %s", path, strerror(errno));
}

static bool explore(struct exploration *exploration)
{
    trials_start();
    exploration->phase = "with no departure";
    if (trial_fails(exploration, &(struct schedule){.wait = SCHEDULE_USUAL_WAIT}))
        return true;
    exploration->phase = "searching";
    if (!exploration->offer_count || !search_finds_failure(exploration))
        return false;
    shrink(exploration);
    return true;
}

int explore_main(int argc, char **argv)
{
    static struct exploration exploration = {.most_runs = USUAL_RUNS};
    struct options options = {0};
    struct settings settings;

    (void)argc;
    if (!*(exploration.command = take_options(argv, &exploration, &options)))
        die(EXIT_USAGE, "no command to run; see 'softhca explore --help'");
    unsetenv("SOFTHCA_REPLAY");
    load_settings(&settings);
    prepare_findings(&settings);
    check_output(options.output);
    if (settings.strict && !settings.strict_exit)
        set_variable("SOFTHCA_STRICT_EXIT", "9"); /* a finding is a failure */
    exploration.seed = settings.seed;

    bool has_failed = explore(&exploration);
    char *replay = exploration.failing.count ? write_replay(&exploration, options.output) : NULL;
    int status = replay                                   ? EXIT_FOUND
                 : has_failed || !exploration.offer_count ? EXIT_NOT_EXPLORED
                                                          : 0;

    report(&exploration, has_failed, replay, options.is_json);
    free(replay);
    return status;
}
