#include "base/clock.h"
#include "cli/explore/explore.h"

#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define FIRST_LIMIT (20 * SECOND)
#define SLACK       (2 * SECOND)

/* The longest that a QP which offers a retransmission waits for it. */
#define LONGEST_RETRANSMISSION (1100 * MILLISECOND)

enum { MOST_OFFERS = 1 << 16, SLOWDOWN = 4, WAITS_PER_DEPARTURE = 2 };

static struct {
    pid_t owner;
    char *directory, *fabric, *replay, *trace, *output;
    sigset_t awaited, usual;
} self;

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    remove(path);
    return 0;
}

static void remove_tree(const char *path)
{
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

static void remove_directory(void)
{
    if (getpid() == self.owner)
        remove_tree(self.directory);
}

void trials_start(void)
{
    self.owner = getpid();
    self.directory = format_text("%s/softhca-explore-XXXXXX", getenv("TMPDIR") ?: "/tmp");
    if (!mkdtemp(self.directory))
        die(EXIT_FAILURE, "cannot make %s: %s", self.directory, strerror(errno));
    atexit(remove_directory);
    self.fabric = format_text("%s/fabric", self.directory);
    self.replay = format_text("%s/replay", self.directory);
    self.trace = format_text("%s" TRACE_SUFFIX, self.replay);
    self.output = format_text("%s/output", self.directory);
    if (!*(getenv("SOFTHCA_FABRIC") ?: ""))
        set_variable("SOFTHCA_FABRIC", self.fabric);
    set_variable("SOFTHCA_REPLAY", self.replay);

    /* Processes that leave the command's group, as a launcher's do, then become ours to end. */
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    signal(SIGCHLD, SIG_DFL);
    sigemptyset(&self.awaited);
    for (const int *number = (const int[]){SIGCHLD, SIGINT, SIGTERM, SIGHUP, 0}; *number; number++)
        sigaddset(&self.awaited, *number);
    sigprocmask(SIG_BLOCK, &self.awaited, &self.usual);
}

static FILE *open_own(const char *path, const char *mode)
{
    FILE *file = fopen(path, mode);

    if (!file)
        die(EXIT_FAILURE, "cannot open %s: %s", path, strerror(errno));
    return file;
}

void schedule_write(FILE *file, const struct schedule *schedule, char *const *words)
{
    char text[200];

    fprintf(file, "softhca %s %u\nwait %llums\n", schedule_format.name, schedule_format.version,
            (unsigned long long)(schedule->wait / MILLISECOND));
    for (unsigned i = 0; i < schedule->count; i++) {
        if (words && words[i])
            fprintf(file, "\n# %s\n", words[i]);
        fprintf(file, "%s\n", departure_format(&schedule->departures[i], text, sizeof(text)));
    }
}

static pid_t start(char **command, const struct schedule *schedule)
{
    FILE *replay = open_own(self.replay, "we");

    schedule_write(replay, schedule, NULL);
    if (fclose(replay))
        die(EXIT_FAILURE, "cannot write %s: %s", self.replay, strerror(errno));
    fclose(open_own(self.trace, "we"));
    fclose(open_own(self.output, "we"));
    remove_tree(self.fabric);
    fflush(NULL);

    pid_t child = fork();

    if (child < 0)
        die(EXIT_FAILURE, "cannot start a process: %s", strerror(errno));
    setpgid(child, child);
    if (child)
        return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigprocmask(SIG_SETMASK, &self.usual, NULL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0}); /* it is meant to fail, many times */
    dup2(fileno(open_own("/dev/null", "re")), STDIN_FILENO);
    dup2(dup2(fileno(open_own(self.output, "ae")), STDOUT_FILENO), STDERR_FILENO);
    prepare_environment();
    execute(command[0], command);
}

static void end_descendants(pid_t group)
{
    char *path = format_text("/proc/self/task/%d/children", self.owner), *word = NULL;
    size_t size = 0;

    kill(-group, SIGKILL);
    for (bool has_any = true; has_any;) {
        FILE *children = fopen(path, "re");

        for (has_any = false; children && getdelim(&word, &size, ' ', children) > 1;) {
            pid_t child = (pid_t)strtol(word, NULL, 10);

            has_any |= child > 0 && kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child;
        }
        if (children)
            fclose(children);
    }
    free(word);
    free(path);
}

static void await(pid_t child, struct outcome *outcome)
{
    uint64_t started = clock_now();

    for (pid_t ended; (ended = waitpid(-1, &outcome->status, WNOHANG)) != child;) {
        uint64_t left = outcome->limit - MIN(clock_now() - started, outcome->limit);
        struct timespec patience = {(time_t)(left / SECOND), (long)(left % SECOND)};

        if (ended > 0)
            continue;
        if ((outcome->has_hung = !left))
            break;

        int number = sigtimedwait(&self.awaited, NULL, &patience);

        if (number > 0 && number != SIGCHLD) {
            end_descendants(child);
            die(128 + number, "explore: interrupted");
        }
    }
    outcome->time = clock_now() - started;
    end_descendants(child);
}

static uint64_t limit_for(const struct exploration *exploration, const struct schedule *schedule)
{
    uint64_t limit = exploration->limit        ? exploration->limit
                     : exploration->usual_time ? SLACK + SLOWDOWN * exploration->usual_time
                                               : FIRST_LIMIT;

    /* The time that we take from the command is not its own. */
    for (unsigned i = 0; i < schedule->count; i++)
        limit += schedule->departures[i].kind == DEPART_RETRANSMISSION
                     ? MAX(LONGEST_RETRANSMISSION, WAITS_PER_TIMEOUT * schedule->wait)
                     : WAITS_PER_DEPARTURE * schedule->wait;
    return limit;
}

static void take_offer(struct exploration *exploration, const struct departure *departure,
                       const char *site)
{
    if (!exploration->offers && !(exploration->offers = calloc(MOST_OFFERS, sizeof(struct offer))))
        die(EXIT_FAILURE, "out of memory");
    if (exploration->offer_count < MOST_OFFERS)
        exploration->offers[exploration->offer_count++] =
            (struct offer){*departure, strtoull(site, NULL, 10)};
}

/* A later line about the same departure knows more. */
static void take_words(const struct schedule *schedule, const struct departure *departure,
                       const char *words, struct outcome *outcome)
{
    for (unsigned i = 0; i < schedule->count; i++) {
        if (!departures_are_equal(departure, &schedule->departures[i]))
            continue;
        free(outcome->words[i]);
        outcome->words[i] = format_text("%.*s", (int)strcspn(words, "\n"), words);
    }
}

static void read_trace(struct exploration *exploration, const struct schedule *schedule,
                       struct outcome *outcome)
{
    FILE *trace = open_own(self.trace, "re");
    struct departure departure;
    char *line = NULL;

    for (size_t size = 0; getline(&line, &size, trace) > 0;) {
        char *rest = line, *head = strsep(&rest, "\t"), *verb = line_word(&head, "");

        if (!rest || departure_parse(&departure, head))
            continue;
        if (strcmp(verb, TRACE_TAKEN) == 0)
            take_words(schedule, &departure, rest, outcome);
        else if (exploration->runs == 1)
            take_offer(exploration, &departure, rest);
    }
    free(line);
    fclose(trace);
}

static void read_output(struct outcome *outcome)
{
    FILE *file = open_own(self.output, "re");

    if (fseek(file, 1 - (long)sizeof(outcome->output), SEEK_END) == 0)
        for (int byte = 0; byte != '\n' && byte != EOF;)
            byte = getc(file);
    outcome->output[fread(outcome->output, 1, sizeof(outcome->output) - 1, file)] = '\0';
    fclose(file);
}

static void forget_words(struct outcome *outcome)
{
    for (unsigned i = 0; i < MAX_DEPARTURES; i++)
        free(outcome->words[i]);
}

bool trial_fails(struct exploration *exploration, const struct schedule *schedule)
{
    struct outcome outcome = {.limit = limit_for(exploration, schedule)};

    exploration->runs++;
    show_progress(exploration);
    await(start(exploration->command, schedule), &outcome);
    read_trace(exploration, schedule, &outcome);
    if (exploration->runs == 1)
        exploration->usual_time = outcome.time;
    if (!outcome.has_hung && !outcome.status) {
        forget_words(&outcome);
        return false;
    }
    read_output(&outcome);
    forget_words(&exploration->failure);
    exploration->failure = outcome;
    memmove(&exploration->failing, schedule, sizeof(*schedule));
    return true;
}
