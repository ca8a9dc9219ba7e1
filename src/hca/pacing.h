/*
 * How fast a reliable QP sends where packets get lost. The window grows with each ACK and halves
 * with each loss. After a loss the sender also probes: it sends again well before the QP's timeout,
 * because a lost NAK, or a lost last packet, is otherwise found only by that timeout. The first
 * probe comes after a few round trips. The delay then doubles with each probe, until a new round
 * trip is measured.
 */
#pragma once

#include "hca/qp.h"

/* A READ is asked for in parts of this many packets, since nothing else paces its responses. */
#define PACING_READ_PART 16

void pacing_start(struct hca_pacing *pacing);
void pacing_acknowledged(struct hca_pacing *pacing, uint32_t packets);

/* The first is for a loss that a NAK or a gap showed, the second for a timer that ran out. */
void pacing_lost(struct hca_pacing *pacing);
void pacing_silent(struct hca_pacing *pacing);

/* Times round trips. To be called soon after sending starts, and after each acknowledgement. */
void pacing_clock(struct hca_pacing *pacing, uint64_t now, uint32_t outstanding);

/* When to probe next, and at the latest `limit`. */
uint64_t pacing_next_probe(const struct hca_pacing *pacing, uint64_t now, uint64_t limit);
