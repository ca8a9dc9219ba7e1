/* What the card counts, and the commands that read it. */
#pragma once

#include "base/counters.h"
#include "card/mlx4/command.h"
#include "hca/work.h"

/* Each QP's context names a set of counters. Drivers name the last set when they want none. */
#define COUNTER_SETS     128
#define DIAGNOSTICS_SIZE 512

enum direction { RECEIVED, SENT };

struct traffic {
    uint64_t frames, bytes;
};

struct wire_traffic {
    struct traffic all;
    uint64_t broadcasts, multicasts;
};

struct statistics {
    struct wire_traffic received, sent;
    uint32_t bad_lengths, missed_receives, dropped_sends;
    struct traffic sets[COUNTER_SETS][SENT + 1];

    struct port_counters at_start;                           /* the engine's own, at INIT_HCA */
    uint32_t errors[SENT + 1][HCA_RNR_RETRIES_EXCEEDED + 1]; /* completions, by status */
    uint32_t invalid_requests, access_violations, cq_overflows;
};

void statistics_count_frame(struct wire_traffic *traffic, const uint8_t *frame, size_t size);
void statistics_count_for_qp(struct statistics *statistics, unsigned set, enum direction direction,
                             size_t size);

command_handler statistics_dump_port, statistics_query_counter, statistics_report_diagnostics;
