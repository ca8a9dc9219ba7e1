/* What the card counts, and the commands that read it. */
#pragma once

#include "card/chassis/chassis.h"
#include "card/mlx4/command.h"
#include "hca/work.h"

/* Each QP's context names a set of counters. Drivers name the last set when they want none. */
#define COUNTER_SETS     128
#define DIAGNOSTICS_SIZE 512

enum direction { RECEIVED, SENT };

struct statistics {
    uint32_t missed_receives;
    struct traffic sets[COUNTER_SETS][SENT + 1];

    struct port_counters at_start;                           /* the engine's own, at INIT_HCA */
    uint32_t errors[SENT + 1][HCA_RNR_RETRIES_EXCEEDED + 1]; /* completions, by status */
    uint32_t invalid_requests, access_violations, cq_overflows;
};

void statistics_count_for_qp(struct statistics *statistics, unsigned set, enum direction direction,
                             struct traffic traffic);

command_handler statistics_dump_port, statistics_query_counter, statistics_report_diagnostics;
