/*
 * Who runs a shard's engine. A program that polls runs it itself (calls.c), and so holds a *lease*.
 * Peers then ring no doorbell, and the progress thread (thread.c) only looks now and then whether
 * the polling goes on. Without a lease the thread does the work, and sleeps until a doorbell or a
 * deadline. tests/models/lease.pml checks that no packet is left waiting between the two.
 */
#pragma once

#include "adapter/route.h"

#define LEASE_TIME     MILLISECOND
#define WORTH_A_WAKING 256 /* so many delegated requests save more time than one costs */
#define THREAD_BUDGET  64  /* packets from one peer in one pass */

/* thread.c. Returns 0 or a negative errno. Without a lock, the caller is the shard's thread. */
int progress_start(struct shard *shard);

/* calls.c: shard_leave(), but for the lock. */
void shard_hand_over(struct shard *shard);

/* watchdog.c. Opening returns 0 or a negative errno. */
int watchdog_open(struct shard *shard);
void watchdog_close(struct shard *shard);
void watchdog_keep(struct shard *shard, uint64_t now);   /* starts it, or puts it off */
void watchdog_review(struct shard *shard, uint64_t now); /* for a poller, now and then */
void watchdog_start_for(struct shard_qp *qp);

static inline void watchdog_after_post(struct shard *shard, struct shard_qp *qp)
{
    if (unlikely(shard->hca.has_sent_one_sided && !shard->watchdog.fires_at))
        watchdog_start_for(qp);
}

/* Wakes the thread. */
void progress_kick(struct shard *shard);

/* Fires what is due, and returns the next deadline. */
uint64_t progress_advance(struct shard *shard, uint64_t now);

/* One bounded pass of receiving and sending. Returns whether it found anything to do. */
bool progress_work(struct shard *shard, unsigned budget);

/* Whether the program has polled enough since the count began, for so many times LEASE_TIME. */
bool lease_is_earned(const struct shard *shard, unsigned stretch);
void lease_restart_count(struct shard *shard);
void lease_credit_poll(struct shard *shard); /* for a call that did the same work */
void lease_set(struct shard *shard, bool is_leased);

/* Asks for doorbells. Returns whether a packet slipped in before, and so will ring none. */
bool lease_end(struct shard *shard);

static inline bool lease_is_held(const struct shard *shard)
{
    return atomic_load_explicit(&shard->owner.is_leased, memory_order_relaxed);
}

static inline void progress_flush_network(struct shard *shard)
{
    if (shard->network)
        shard->network->ops->flush(shard->network);
}
