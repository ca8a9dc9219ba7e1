/*
 * A *schedule* is a list of *departures*: things that an adapter or the kernel may do, but seldom
 * does. Each names a request by who posted it, on which queue, and as the how-manieth, so it does
 * not depend on timing. A replay file holds one. docs/races.md has its format.
 */
#pragma once

#include "base/lines.h"

#define MAX_DEPARTURES    256
#define PROCESS_NAME_SIZE 96

/* Beside the replay file that `softhca explore` gives a run. Processes add lines if it is there. */
#define TRACE_SUFFIX ".trace"
#define TRACE_OFFER  "offer" /* then a departure, a tab, and a number that similar ones share */
#define TRACE_TAKEN  "taken" /* then a departure, a tab, and what happened in words */

enum departure_kind {
    /* Of a send request. */
    DEPART_LATE_START,
    DEPART_LATE_COMPLETION,
    DEPART_TORN_WRITE,
    DEPART_LATE_READ,
    DEPART_RETRANSMISSION,
    DEPART_PAUSE_AFTER_SEND,
    /* Of a receive. */
    DEPART_PAUSE_BEFORE_RECEIVE,
    DEPART_PAUSE_AFTER_RECEIVE,
    DEPART_LATE_RECEIVE_COMPLETION,
    /* Of a call of ibv_req_notify_cq(). */
    DEPART_PAUSE_BEFORE_ARMING,
    DEPARTURE_KINDS,
};

struct departure {
    enum departure_kind kind;
    char process[PROCESS_NAME_SIZE];
    char queue[16];   /* such as qp0, srq1 or cq2 */
    uint64_t request; /* from 0 */
};

struct schedule {
    uint64_t wait; /* how long "late" is */
    unsigned count;
    struct departure departures[MAX_DEPARTURES];
};

#define SCHEDULE_USUAL_WAIT (20 * MILLISECOND)

/* So many times the schedule's wait pass before a QP takes a late answer for a lost one. */
#define WAITS_PER_TIMEOUT 8

/* It fills a struct schedule whose `wait` is set. */
extern const struct line_format schedule_format;

/* Parsing returns NULL, or what the line should have been. Formatting returns `text`. */
const char *departure_parse(struct departure *departure, char *line);
const char *departure_format(const struct departure *departure, char *text, size_t size);
const char *departure_kind_name(enum departure_kind kind);

bool departures_are_equal(const struct departure *a, const struct departure *b);
