/* The engine's work on the program's own threads: entering and leaving, posting and polling. */
#include "adapter/progress.h"
#include "base/clock.h"

#include <errno.h>
#include <sched.h>

/* A poller that finds nothing for this long looks after its peers; and then lets others run. */
#define NUDGE_TIME (8 * MICROSECOND)
#define YIELD_TIME (200 * MICROSECOND)

#define POLLS_PER_CLOCK 16 /* how often a poller reads the clock */

void shard_enter(struct shard *shard)
{
    (void)shard;
    favoured_lock_acquire(&host_lock);
}

/* Nobody is sure to poll, so nothing may be left waiting for that. */
static void hand_over_to_thread(struct adapter *adapter)
{
    struct progress *progress = &adapter->progress;
    struct hca *hca = &adapter->shard.hca;
    uint64_t deadline = TIME_NEVER;

    hca_send_acks(hca);
    if (adapter->net)
        net_flush(adapter);
    if (progress->deadline_changed || !list_is_empty(&hca->starting_timers))
        deadline = progress_advance(adapter, clock_now());
    if (hca_has_work(hca) || deadline < progress->wakes_at)
        progress_kick(progress);
}

static bool holds_lease(const struct adapter *adapter)
{
    return atomic_load_explicit(&adapter->progress.is_leased, memory_order_relaxed);
}

static OUT_OF_LINE void send_what_is_queued(struct adapter *adapter)
{
    if (adapter->shard.is_inherited)
        return;
    if (!holds_lease(adapter)) {
        int saved_errno = errno;

        hand_over_to_thread(adapter);
        errno = saved_errno;
    } else if (adapter->net) {
        net_flush(adapter);
    }
    peers_flush(adapter);
}

void shard_leave(struct shard *shard)
{
    struct adapter *adapter = adapter_of(shard);

    if (unlikely(!holds_lease(adapter) || adapter->net || !list_is_empty(&adapter->touched)))
        send_what_is_queued(adapter);
    favoured_lock_release(&host_lock);
}

OUT_OF_LINE void shard_post(struct shard *shard, struct shard_qp *qp)
{
    if (unlikely(shard->face->posted))
        shard->face->posted(qp);
    hca_send_acks(&shard->hca); /* first, so that an ACK shares its slot with a reply */
    hca_qp_doorbell(&qp->hca);
}

void shard_expect_post(struct shard_qp *qp)
{
    if (likely(qp->peer))
        ring_expect_send(&qp->peer->out);
}

void shard_post_one(struct shard *shard, struct shard_qp *qp, uint32_t index,
                    const struct hca_send *send)
{
    if (unlikely(shard->face->posted)) {
        shard_post(shard, qp);
        return;
    }
    hca_send_acks(&shard->hca);
    hca_qp_post(&qp->hca, index, send);
}

unsigned shard_poll_count(struct shard *shard)
{
    return adapter_of(shard)->tables->heartbeat;
}

static void beat(struct tables *tables)
{
    unsigned heartbeat = atomic_load_explicit(&tables->heartbeat, memory_order_relaxed) + 1;

    atomic_store_explicit(&tables->heartbeat, heartbeat, memory_order_relaxed);
}

/* What a poller does now and then: timers, and the peers that it may be waiting for. */
static OUT_OF_LINE void look_up(struct adapter *adapter)
{
    struct progress *progress = &adapter->progress;
    uint64_t now = clock_now();

    progress->polls_since_clock = 0;
    /* A packet from the network that the poller takes first wakes no thread to grant the lease. */
    if ((progress_advance(adapter, now) < progress->wakes_at ||
         (adapter->net && lease_is_earned(adapter, 1))) &&
        !progress->is_leased)
        progress_kick(progress);
    if (progress->fruitless_polls < POLLS_PER_CLOCK) {
        progress->fruitless_since = progress->nudged_at = now;
        return;
    }
    if (now - progress->nudged_at < NUDGE_TIME && !progress->shares_cpu)
        return;

    int cpu = sched_getcpu();

    progress->nudged_at = now;
    atomic_store_explicit(&adapter->tables->cpu, cpu, memory_order_relaxed);
    progress->shares_cpu = peers_nudge(adapter, cpu);
    progress->should_yield = progress->shares_cpu || now - progress->fruitless_since > YIELD_TIME;
}

void shard_poll(struct shard *shard, unsigned missing)
{
    struct adapter *adapter = adapter_of(shard);
    /* A poll that has its completions may be followed by a reply, which would carry the ACK. */
    bool is_due = ++adapter->progress.polls_since_clock >= (missing ? 1 : 2) * POLLS_PER_CLOCK;

    beat(adapter->tables);
    /* Packets beyond what is asked for stay in the ring, and so do not use up the receives. */
    if (missing || is_due) {
        hca_send_acks(&shard->hca);
        if (progress_work(adapter, MAX(missing, 1)))
            adapter->progress.fruitless_polls = 0;
    }
    if (is_due)
        look_up(adapter);
    beat(adapter->tables);
}

bool shard_leave_poll(struct shard *shard, bool found_any)
{
    struct progress *progress = &adapter_of(shard)->progress;
    bool should_yield =
        !found_any && (progress->should_yield || favoured_lock_is_wanted(&host_lock));

    progress->fruitless_polls = found_any ? 0 : MIN(progress->fruitless_polls + 1, INT_MAX);
    progress->should_yield = false;
    shard_leave(shard);
    if (should_yield)
        sched_yield();
    return should_yield;
}

void shard_expect_sleep(struct shard *shard)
{
    struct adapter *adapter = adapter_of(shard);

    lease_restart_count(adapter);
    if (!adapter->progress.is_leased)
        return;
    adapter->progress.deadline_changed = true;
    if (lease_end(adapter))
        progress_kick(&adapter->progress);
}
