/*
 * Who runs the engine. A program that polls runs it itself (visits.c), and holds a *lease*: peers
 * then ring no doorbell, and the progress thread (thread.c) only looks now and then whether the
 * polling goes on. Without a lease the thread does the work, and sleeps until a doorbell or a
 * deadline. This is what the two share.
 */
#pragma once

#include "adapter/adapter.h"

#define LEASE_TIME    MILLISECOND
#define THREAD_BUDGET 64 /* packets from one peer in one pass */

/* Wakes the thread. */
void progress_kick(struct progress *progress);

/* Fires what is due, and returns the next deadline. */
uint64_t progress_advance(struct adapter *adapter, uint64_t now);

/* One bounded pass of receiving and sending. Returns whether it found anything to do. */
bool progress_work(struct adapter *adapter, unsigned budget);

/* Whether the program has polled enough since the count began, for so many times LEASE_TIME. */
bool lease_is_earned(const struct adapter *adapter, unsigned stretch);
void lease_restart_count(struct adapter *adapter);
void lease_set(struct adapter *adapter, bool is_leased);

/* Asks for doorbells. Returns whether a packet slipped in before, and so will ring none. */
bool lease_end(struct adapter *adapter);
