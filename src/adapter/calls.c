/* The engine's work on the program's own threads: posting and polling. */
#include "adapter/progress.h"
#include "base/clock.h"

#include <errno.h>
#include <sched.h>

/* After the first time without work a poller nudges its peers; after the second it yields. */
#define NUDGE_TIME (8 * MICROSECOND)
#define YIELD_TIME (200 * MICROSECOND)

#define USEFUL_YIELD      (50 * MICROSECOND)
#define LONGEST_YIELD_GAP (20 * MILLISECOND)

#define POLLS_PER_CLOCK 16 /* how often a poller reads the clock */
#define LONG_COPY       (32U << 10)

/* Without a lease nobody may poll again, so finish the work or give it to the thread. */
static void hand_over_to_thread(struct shard *shard)
{
    struct progress *progress = &shard->progress;
    struct hca *hca = &shard->hca;
    uint64_t deadline = TIME_NEVER;

    hca_send_acks(hca);
    progress_flush_network(shard);
    if (shard->owner.deadline_changed || !list_is_empty(&hca->starting_timers))
        deadline = progress_advance(shard, clock_now());
    if (hca_has_work(hca) || deadline < progress->wakes_at)
        progress_kick(shard);
}

OUT_OF_LINE void shard_hand_over(struct shard *shard)
{
    if (shard->is_inherited)
        return;
    if (!lease_is_held(shard)) {
        int saved_errno = errno;

        hand_over_to_thread(shard);
        errno = saved_errno;
    } else {
        progress_flush_network(shard);
    }
    shm_flush(&shard->shm.link);
}

/*
 * A program that posts long copies does not poll for milliseconds, and leaves the lock no gap for
 * the thread. So such a post does a poll's work too, and keeps the lease.
 */
static OUT_OF_LINE void poll_after_copy(struct shard *shard)
{
    if (!lease_is_held(shard))
        return;
    lease_credit_poll(shard);
    progress_work(shard, THREAD_BUDGET);
    hca_send_acks(&shard->hca);
    if (++shard->progress.polls_since_clock >= POLLS_PER_CLOCK) {
        shard->progress.polls_since_clock = 0;
        progress_advance(shard, clock_now());
    }
}

OUT_OF_LINE void shard_post(struct shard *shard, struct shard_qp *qp)
{
    const struct port_counters *counters = qp->hca.counters;
    uint64_t copied = counters->direct_bytes;

    if (unlikely(shard->posted))
        shard->posted(qp);
    hca_send_acks(&shard->hca); /* first, so that an ACK shares its slot with a reply */
    hca_qp_doorbell(&qp->hca);
    watchdog_after_post(shard, qp);
    if (unlikely(counters->direct_bytes - copied >= LONG_COPY))
        poll_after_copy(shard);
}

void shard_expect_post(struct shard_qp *qp)
{
    if (likely(qp->flow.ring))
        ring_expect_send(qp->flow.ring);
    favoured_lock_note_work(shard_lock(shard_of_qp(qp)));
}

ALWAYS_INLINE void shard_post_one(struct shard *shard, struct shard_qp *qp, uint32_t index,
                                  const struct hca_send *send)
{
    if (unlikely(shard->posted || send->length >= LONG_COPY)) {
        shard_post(shard, qp);
        return;
    }
    hca_send_acks(&shard->hca);
    hca_qp_post(&qp->hca, index, send);
    watchdog_after_post(shard, qp);
}

unsigned shard_poll_count(struct shard *shard)
{
    return shard->status->heartbeat;
}

static void beat(struct shard_status *status)
{
    unsigned heartbeat = atomic_load_explicit(&status->heartbeat, memory_order_relaxed) + 1;

    atomic_store_explicit(&status->heartbeat, heartbeat, memory_order_relaxed);
}

/*
 * If nobody took the CPU, yields get rarer. After one, Linux often lets a waking thread wait for
 * the next tick, and that thread may be ours.
 */
static bool is_time_to_yield(struct progress *progress, uint64_t now)
{
    if (progress->has_just_yielded)
        progress->yield_gap = now - progress->yielded_at > USEFUL_YIELD
                                  ? 0
                                  : MIN(2 * progress->yield_gap + NUDGE_TIME, LONGEST_YIELD_GAP);
    progress->has_just_yielded = now - progress->fruitless_since > YIELD_TIME &&
                                 now - progress->yielded_at >= progress->yield_gap;
    if (progress->has_just_yielded)
        progress->yielded_at = now;
    return progress->has_just_yielded;
}

/* What a poller does now and then: timers, and the peers that it may be waiting for. */
static OUT_OF_LINE void look_around(struct shard *shard)
{
    struct progress *progress = &shard->progress;
    uint64_t now = clock_now();

    progress->polls_since_clock = 0;
    watchdog_review(shard, now);
    /*
     * The thread grants the lease. If the poller takes every packet from the network first, nothing
     * else wakes the thread to do so.
     */
    if ((progress_advance(shard, now) < progress->wakes_at ||
         (shard->network && lease_is_earned(shard, 1))) &&
        !lease_is_held(shard))
        progress_kick(shard);
    if (progress->fruitless_polls < POLLS_PER_CLOCK) {
        progress->fruitless_since = progress->nudged_at = now;
        progress->has_just_yielded = false;
        return;
    }
    if (now - progress->nudged_at < NUDGE_TIME && !progress->shares_cpu)
        return;

    int cpu = sched_getcpu();

    progress->nudged_at = now;
    atomic_store_explicit(&shard->status->cpu, cpu, memory_order_relaxed);
    progress->shares_cpu = shm_nudge(&shard->shm, cpu);
    progress->should_yield = progress->shares_cpu || is_time_to_yield(progress, now);
}

static ALWAYS_INLINE void poll_shard(struct shard *shard, unsigned missing)
{
    /* A poll that has its completions may be followed by a reply, which would carry the ACK. */
    bool is_due = ++shard->progress.polls_since_clock >= (missing ? 1 : 2) * POLLS_PER_CLOCK;

    beat(shard->status);
    /* Packets beyond what is asked for stay in the ring, and so do not use up the receives. */
    if (missing || is_due) {
        hca_send_acks(&shard->hca);
        if (progress_work(shard, MAX(missing, 1)))
            shard->progress.fruitless_polls = 0;
    }
    if (is_due)
        look_around(shard);
    beat(shard->status);
}

/* A CQ may serve the QPs of any of them. */
static OUT_OF_LINE void poll_united(struct adapter *adapter, unsigned missing)
{
    for (unsigned i = 0; i < adapter->shard_count; i++)
        poll_shard(adapter->shards[i], missing);
}

ALWAYS_INLINE void shard_poll(struct shard *shard, unsigned missing)
{
    if (unlikely(shard->is_wide))
        poll_united(shard->adapter, missing);
    else
        poll_shard(shard, missing);
}

bool shard_leave_poll(struct shard *shard, bool found_any)
{
    struct progress *progress = &shard->progress;
    bool should_yield =
        !found_any && (progress->should_yield || favoured_lock_is_wanted(shard_lock(shard)));

    progress->fruitless_polls = found_any ? 0 : MIN(progress->fruitless_polls + 1, INT_MAX);
    progress->should_yield = false;
    if (found_any)
        favoured_lock_note_work(shard_lock(shard));
    shard_leave(shard);
    if (should_yield)
        sched_yield();
    return should_yield;
}

static void give_up_lease(struct shard *shard)
{
    lease_restart_count(shard);
    if (!lease_is_held(shard))
        return;
    shard->hca.delegations_left = 0;
    shard_deadline_changed(shard);
    if (lease_end(shard))
        progress_kick(shard);
}

void shard_expect_sleep(struct shard *shard)
{
    shards_held_for_each (held, shard)
        give_up_lease(held);
}
