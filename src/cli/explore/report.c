#include "base/clock.h"
#include "cli/explore/explore.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define PROGRESS_INTERVAL (2 * SECOND)

enum { SHOWN_LINES = 12 };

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
    json_t *object = json_pack("{ss, si, so?, so?}", "result", result, "runs", exploration->runs,
                               "failure", has_failed ? failure_as_json(exploration) : NULL,
                               "replay", replay ? json_text(replay) : NULL);

    json_dumpf(object, stdout, JSON_INDENT(2));
    putchar('\n');
    json_decref(object);
}

void report(const struct exploration *exploration, bool has_failed, const char *replay,
            bool is_json)
{
    if (isatty(STDERR_FILENO))
        fputs("\033[K", stderr);
    if (is_json)
        print_json(exploration, has_failed, replay);
    else if (has_failed)
        print_failure(exploration, replay);
    else if (!exploration->offer_count)
        puts("The command passes, but posts no request, so there is nothing to explore.");
    else
        printf("The command passes under all of %u schedules.\n", exploration->runs);
}
