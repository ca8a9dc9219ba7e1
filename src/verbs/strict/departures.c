/* Which of this process's requests a schedule names, and the trace that `softhca explore` reads. */
#include "base/descriptor.h"
#include "base/file_growth.h"
#include "verbs/strict/inside.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Of each call site, so many are offered, and then fewer and fewer. */
enum { MOST_OFFERS = 16, LETTERS = 26 };

static struct schedule schedule;
static char trace[PATH_MAX + sizeof(TRACE_SUFFIX)];

/* Which child of which child this process is, such as ".2.1"; and how often it has forked. */
static char lineage[32];
static atomic_uint forks;

/* That takes long, and in the midst of a request it would be a departure of its own. */
static void load_symbols(void)
{
    static struct frames frames;
    struct stack stack;

    stack_take(&stack);
    stack_to_frames(&stack, &frames);
    symbols_look_up(&frames, &(struct places){0});
}

int departures_start(const struct settings *settings)
{
    char problem[LINES_PROBLEM_SIZE];

    if (!*settings->replay || tracking.wait)
        return 0;
    schedule.count = 0;
    schedule.wait = SCHEDULE_USUAL_WAIT;
    if (!lines_read(&schedule_format, settings->replay, &schedule, problem)) {
        log_line("bad replay file %s: %s", settings->replay, problem);
        return -EINVAL;
    }
    snprintf(trace, sizeof(trace), "%s" TRACE_SUFFIX, settings->replay);
    if (access(trace, W_OK))
        *trace = '\0';
    tracking.wait = schedule.wait;
    if (schedule.count)
        load_symbols();
    return 0;
}

void departures_before_fork(void)
{
    forks++;
}

static char name[PROCESS_NAME_SIZE];

void departures_in_child(void)
{
    size_t length = strlen(lineage);

    snprintf(lineage + length, sizeof(lineage) - length, ".%u", forks);
    forks = 0;
    *name = '\0';
}

/* Paths, and numbers such as ports, may be others in the next run. */
static uint64_t hash_arguments(void)
{
    char text[4096] = "";
    uint64_t hash = 0;
    int fd = descriptor_keep(open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC));
    ssize_t size = fd < 0 ? 0 : pread(fd, text, sizeof(text) - 1, 0);

    descriptor_close(fd);
    for (const char *word = text + strlen(text) + 1; word < text + size; word += strlen(word) + 1) {
        bool is_steady = !strchr(word, '/');

        for (const char *at = word; *at; at++)
            is_steady &= strspn(at, "0123456789") < 3;
        hash = hash_numbers((uint64_t[]){hash, hash_bytes(word, is_steady ? strlen(word) : 0)}, 2);
    }
    return hash;
}

/* Tells this process from the others of a run, and is the same in the next. */
static const char *process_name(void)
{
    const char *rank = secure_getenv("PMIX_RANK") ?: secure_getenv("PMI_RANK") ?: "", *node = process_settings()->node;

    if (*name)
        return name;
    snprintf(name, sizeof(name), "%.24s-%04x%s%s%.8s%s%.20s", program_invocation_short_name,
             (unsigned)(hash_arguments() & 0xffff), lineage, *rank ? "-rank" : "", rank,
             *node ? "@" : "", node);
    for (char *at = name; *at; at++)
        if (*at <= ' ' || *at > '~' || *at == '#')
            *at = '_';
    return name;
}

static struct departure departure_at(const struct occasion *occasion, enum departure_kind kind)
{
    struct departure departure = {.kind = kind, .request = occasion->request};

    memcpy(departure.process, process_name(), sizeof(departure.process));
    snprintf(departure.queue, sizeof(departure.queue), "%s%u", occasion->queue_kind,
             occasion->queue);
    return departure;
}

/* At once, since the process may not live much longer. */
static void write_trace(const char *verb, const struct departure *departure, const char *rest)
{
    char line[1024], text[200];
    int length = snprintf(line, sizeof(line), "%s %s\t%.700s\n", verb,
                          departure_format(departure, text, sizeof(text)), rest);
    int fd = descriptor_keep(open(trace, O_WRONLY | O_APPEND | O_CLOEXEC));

    if (fd >= 0)
        write_without_signal(fd, line, length);
    descriptor_close(fd);
}

static const char *where(struct site *site, char text[300])
{
    struct places places = {0};

    if (site_frames(site))
        symbols_look_up(site_frames(site), &places);
    return places_format_briefly(&places, text, 300);
}

static const char *queue_name(const struct occasion *occasion, char text[24])
{
    if (strcmp(occasion->queue_kind, "qp") != 0)
        snprintf(text, 24, "%s %u", *occasion->queue_kind == 's' ? "SRQ" : "CQ", occasion->queue);
    else if (occasion->queue < LETTERS)
        snprintf(text, 24, "QP %c", 'A' + occasion->queue);
    else
        snprintf(text, 24, "QP %c%u", 'A' + occasion->queue % LETTERS, occasion->queue / LETTERS);
    return text;
}

static void tell(const struct occasion *occasion, enum departure_kind kind, const char *happened)
{
    struct departure departure = departure_at(occasion, kind);
    char words[800], queue[24], place[300];

    if (!*trace && !log_enabled(LOG_ERRORS))
        return;
    snprintf(words, sizeof(words), "the %s on %s, %s at %s, %s", occasion->what,
             queue_name(occasion, queue), kind == DEPART_PAUSE_BEFORE_ARMING ? "called" : "posted",
             where(occasion->site, place), happened);
    if (*trace)
        write_trace(TRACE_TAKEN, &departure, words);
    else
        log_line("replay: %s", words);
}

void departures_overtaken(const struct occasion *late, const struct occasion *early)
{
    char happened[400], queue[24], place[300];

    snprintf(happened, sizeof(happened), "landed after the later %s on %s, at %s", early->what,
             queue_name(early, queue), where(early->site, place));
    tell(late, DEPART_LATE_START, happened);
}

static void offer(const struct occasion *occasion, const struct departure *departure)
{
    const struct frames *frames = site_frames(occasion->site);
    uint64_t calls = occasion->site->calls;
    char group[24];

    if (!frames || (calls > MOST_OFFERS && (calls & (calls - 1))))
        return;
    snprintf(group, sizeof(group), "%llu", (unsigned long long)hash_bytes(frames, sizeof(*frames)));
    write_trace(TRACE_OFFER, departure, group);
}

static bool is_scheduled(const struct occasion *occasion, enum departure_kind kind)
{
    for (const struct departure *entry = schedule.departures;
         entry < schedule.departures + schedule.count; entry++) {
        if (entry->kind != kind || entry->request != occasion->request)
            continue;

        struct departure ours = departure_at(occasion, kind);

        if (departures_are_equal(entry, &ours))
            return true;
    }
    return false;
}

unsigned departures_choose(const struct occasion *occasion, unsigned kinds)
{
    static const char *const happenings[DEPARTURE_KINDS] = {
        [DEPART_LATE_START] = "started late: its buffer was read, and its data placed, only then",
        [DEPART_LATE_COMPLETION] = "took effect at once, but its completion came late",
        [DEPART_TORN_WRITE] = "had its last bytes land before the others",
        [DEPART_LATE_READ] = "read the peer's memory late, after later requests had been executed",
        [DEPART_RETRANSMISSION] = "lost its first packet, and was sent again from its buffer",
        [DEPART_PAUSE_AFTER_SEND] = "was carried out before the thread went on from posting it",
        [DEPART_PAUSE_BEFORE_RECEIVE] =
            "was posted late, so a message for it found the receiver not ready",
        [DEPART_PAUSE_AFTER_RECEIVE] = "was filled before the thread went on from posting it",
        [DEPART_LATE_RECEIVE_COMPLETION] = "was filled at once, but its completion came late",
        [DEPART_PAUSE_BEFORE_ARMING] = "came after the completions that it was meant for",
    };
    int saved_errno = errno, cancel_state;
    unsigned chosen = 0;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    for (enum departure_kind kind = 0; kind < DEPARTURE_KINDS; kind++) {
        if (!(kinds >> kind & 1))
            continue;
        if (*trace && !schedule.count) {
            struct departure departure = departure_at(occasion, kind);

            offer(occasion, &departure);
        } else if (is_scheduled(occasion, kind)) {
            chosen |= 1U << kind;
            tell(occasion, kind, happenings[kind]);
        }
    }
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
    return chosen;
}

struct occasion departures_occasion(const struct tracker *tracker, uint32_t index)
{
    const struct send_note *note = note_at(tracker, index);

    return (struct occasion){"qp", tracker->ordinal, note->number,
                             hca_operation_name(slot_at(tracker, index)->send.operation),
                             note->site};
}
