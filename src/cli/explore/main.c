#include "base/clock.h"
#include "base/numbers.h"
#include "cli/explore/explore.h"

#include <fcntl.h>
#include <jansson.h>
#include <libgen.h>
#include <sys/wait.h>
#include <unistd.h>

#define PROGRESS_INTERVAL (2 * SECOND)

enum { USUAL_RUNS = 100, MOST_RUNS = 1000000, LONGEST_LIMIT = 86400, SHOWN_LINES = 12 };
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

void show_progress(const struct exploration *exploration)
{
    static const char *shown_phase;
    static uint64_t shown_at;
    bool is_terminal = isatty(STDERR_FILENO);

    if (!is_terminal && shown_phase == exploration->phase &&
        clock_now() < shown_at + PROGRESS_INTERVAL)
        return;
    shown_phase = exploration->phase;
    shown_at = clock_now();
    fprintf(stderr, "softhca: explore: run %u", exploration->runs);
    if (!exploration->failing.count)
        fprintf(stderr, " of %u", exploration->most_runs);
    fprintf(stderr, ", %s%s", exploration->phase, is_terminal ? "\033[K\r" : "\n");
}

static char *describe_failure(const struct outcome *failure)
{
    if (failure->has_hung)
        return format_text("hangs (it was ended after %.1f s; see --timeout)",
                           (double)failure->limit / SECOND);
    if (WIFSIGNALED(failure->status))
        return format_text("is killed by signal %d (%s)", WTERMSIG(failure->status),
                           strsignal(WTERMSIG(failure->status)));
    return format_text("exits with %d", WEXITSTATUS(failure->status));
}

static void print_output(const char *output)
{
    const char *first = output + strlen(output);

    for (int lines = 0; first > output && (first[-1] != '\n' || lines++ < SHOWN_LINES);)
        first--;
    if (*first)
        puts("Its output ends:");
    for (size_t length; *first; first += length + (first[length] == '\n')) {
        length = strcspn(first, "\n");
        printf("  | %.*s\n", (int)length, first);
    }
}

static void print_command(char **command)
{
    for (; *command; command++) {
        bool is_plain = **command && !strpbrk(*command, " \t\n\"'\\$`&|;<>()*?[]{}#~!");

        printf(is_plain ? " " : " '");
        for (const char *at = *command; *at; at++)
            printf(*at == '\'' ? "'\\'%c" : "%c", *at);
        printf("%s", is_plain ? "" : "'");
    }
    putchar('\n');
}

static const char *words_of(const struct exploration *exploration, unsigned index)
{
    return exploration->failure.words[index]
               ?: departure_kind_name(exploration->failing.departures[index].kind);
}

static void print_failure(const struct exploration *exploration, const char *replay)
{
    const struct schedule *schedule = &exploration->failing;
    char *failure = describe_failure(&exploration->failure);

    if (schedule->count)
        printf("The command %s under a legal schedule with %u departure%s of %llu ms:\n", failure,
               schedule->count, schedule->count == 1 ? "" : "s",
               (unsigned long long)(schedule->wait / MILLISECOND));
    else
        printf("The command %s with no departure at all%s.\n", failure,
               exploration->runs > 1 ? ", though not every time" : "");
    for (unsigned i = 0; i < schedule->count; i++)
        printf("  %s (in %s)\n", words_of(exploration, i), schedule->departures[i].process);
    print_output(exploration->failure.output);
    if (replay) {
        printf("It failed in %u of %u replays. To repeat it:\n  softhca run --replay %s --",
               exploration->repeats, exploration->tries, replay);
        print_command(exploration->command);
    }
    free(failure);
}

/* JSON is UTF-8, and a command may print anything. */
static json_t *json_text(const char *text)
{
    json_t *string = json_string(text);
    char *plain = format_text("%s", text);

    for (char *at = plain; *at; at++)
        *at = *at & 0x80 ? '?' : *at;
    string = string ?: json_string(plain);
    free(plain);
    return string;
}

static json_t *failure_as_json(const struct exploration *exploration)
{
    const struct outcome *failure = &exploration->failure;
    json_t *departures = json_array();
    bool has_exited = !failure->has_hung && WIFEXITED(failure->status);

    for (unsigned i = 0; i < exploration->failing.count; i++) {
        const struct departure *departure = &exploration->failing.departures[i];

        json_array_append_new(departures, json_pack("{ss, ss, ss, sI, so}", "kind",
                                                    departure_kind_name(departure->kind), "process",
                                                    departure->process, "queue", departure->queue,
                                                    "request", (json_int_t)departure->request,
                                                    "words", json_text(words_of(exploration, i))));
    }
    return json_pack("{sb, so?, so?, so, so, si, si}", "hung", failure->has_hung, "status",
                     has_exited ? json_integer(WEXITSTATUS(failure->status)) : NULL, "signal",
                     has_exited || failure->has_hung ? NULL
                                                     : json_integer(WTERMSIG(failure->status)),
                     "output", json_text(failure->output), "departures", departures, "replays",
                     exploration->tries, "failed_replays", exploration->repeats);
}

static void print_json(const struct exploration *exploration, bool has_failed, const char *replay)
{
    const char *result = replay                     ? "found"
                         : has_failed               ? "fails-without-departure"
                         : exploration->offer_count ? "passed"
                                                    : "no-requests";
    json_t *report = json_pack("{ss, si, so?, so?}", "result", result, "runs", exploration->runs,
                               "failure", has_failed ? failure_as_json(exploration) : NULL,
                               "replay", replay ? json_text(replay) : NULL);

    json_dumpf(report, stdout, JSON_INDENT(2));
    putchar('\n');
    json_decref(report);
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

    if (isatty(STDERR_FILENO))
        fputs("\033[K", stderr);
    if (options.is_json)
        print_json(&exploration, has_failed, replay);
    else if (has_failed)
        print_failure(&exploration, replay);
    else if (status)
        puts("The command passes, but posts no request, so there is nothing to explore.");
    else
        printf("The command passes under all of %u schedules.\n", exploration.runs);
    free(replay);
    return status;
}
