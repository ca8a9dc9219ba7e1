#include "debug/schedule.h"

#include "base/numbers.h"

#include <stdio.h>
#include <string.h>

enum { LONGEST_WAIT_MS = 10000 };

static const char *const names[DEPARTURE_KINDS] = {"late-start",
                                                   "late-completion",
                                                   "torn-write",
                                                   "late-read",
                                                   "retransmission",
                                                   "pause-after-send",
                                                   "pause-before-receive",
                                                   "pause-after-receive",
                                                   "late-receive-completion",
                                                   "pause-before-arming"};

const char *departure_kind_name(enum departure_kind kind)
{
    return names[kind];
}

static bool copy_word(char **line, char *to, size_t size)
{
    const char *word = line_word(line, "");

    return *word && (size_t)snprintf(to, size, "%s", word) < size;
}

static bool is_queue(const char *word)
{
    static const char *const kinds[] = {"qp", "srq", "cq"};
    uint64_t number;

    for (size_t i = 0; i < ARRAY_SIZE(kinds); i++)
        if (strncasecmp(word, kinds[i], strlen(kinds[i])) == 0)
            return parse_integer(word + strlen(kinds[i]), &number);
    return false;
}

const char *departure_parse(struct departure *departure, char *line)
{
    const char *name = line_word(&line, "");

    *departure = (struct departure){0};
    while (departure->kind < DEPARTURE_KINDS && strcasecmp(names[departure->kind], name) != 0)
        departure->kind++;
    if (departure->kind == DEPARTURE_KINDS)
        return "'wait', or a kind of departure such as late-start";
    if (!copy_word(&line, departure->process, sizeof(departure->process)) ||
        !copy_word(&line, departure->queue, sizeof(departure->queue)) ||
        !is_queue(departure->queue) || !parse_integer(line, &departure->request))
        return "a kind, a process, a queue such as qp0, and a request's number";
    return NULL;
}

const char *departure_format(const struct departure *departure, char *text, size_t size)
{
    snprintf(text, size, "%s %s %s %llu", names[departure->kind], departure->process,
             departure->queue, (unsigned long long)departure->request);
    return text;
}

bool departures_are_equal(const struct departure *a, const struct departure *b)
{
    return a->kind == b->kind && a->request == b->request && strcasecmp(a->queue, b->queue) == 0 &&
           strcasecmp(a->process, b->process) == 0;
}

static const char *take_line(void *into, char *line)
{
    struct schedule *schedule = into;
    double milliseconds;

    if (strncasecmp(line, "wait", 4) != 0) {
        if (schedule->count == MAX_DEPARTURES)
            return "at most 256 departures";

        const char *expected = departure_parse(&schedule->departures[schedule->count], line);

        schedule->count += !expected;
        return expected;
    }

    const char *unit = parse_decimal(line + 4 + strspn(line + 4, " \t"), &milliseconds);

    if (!unit || strcasecmp(unit + strspn(unit, " \t"), "ms") != 0 || milliseconds < 1 ||
        milliseconds > LONGEST_WAIT_MS)
        return "a wait from 1ms to 10000ms";
    schedule->wait = (uint64_t)(milliseconds * MILLISECOND);
    return NULL;
}

const struct line_format schedule_format = {"replay", 1, take_line};
