/* The engine's work on the program's own threads: entering and leaving, posting and polling. */
#include "host/progress.h"

#include <errno.h>
#include <sched.h>

/* A poller that finds nothing for this long looks after its peers; and then lets others run. */
#define NUDGE_TIME (8 * MICROSECOND)
#define YIELD_TIME (200 * MICROSECOND)

#define POLLS_PER_CLOCK 16 /* how often a poller reads the clock */

void host_enter(struct host *host)
{
    (void)host;
    favoured_lock_acquire(&host_lock);
}

/* Nobody is sure to poll, so nothing may be left waiting for that. */
static void hand_over_to_thread(struct adapter *adapter)
{
    struct progress *progress = &adapter->progress;
    struct hca *hca = &adapter->host.hca;
    uint64_t deadline = TIME_NEVER;

    hca_send_acks(hca);
    if (adapter->net)
        net_flush(adapter);
    if (progress->deadline_changed || !list_is_empty(&hca->starting_timers))
        deadline = progress_advance(adapter, host_now());
    if (hca_has_work(hca) || deadline < progress->wakes_at)
        progress_kick(progress);
}

static bool holds_lease(const struct adapter *adapter)
{
    return atomic_load_explicit(&adapter->progress.is_leased, memory_order_relaxed);
}

static OUT_OF_LINE void send_what_is_queued(struct adapter *adapter)
{
    if (adapter->host.is_inherited)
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

void host_leave(struct host *host)
{
    struct adapter *adapter = adapter_of(host);

    if (unlikely(!holds_lease(adapter) || adapter->net || !list_is_empty(&adapter->touched)))
        send_what_is_queued(adapter);
    favoured_lock_release(&host_lock);
}

OUT_OF_LINE void host_post(struct host *host, struct host_qp *qp)
{
    if (unlikely(host->face->posted))
        host->face->posted(qp);
    hca_send_acks(&host->hca); /* first, so that an ACK shares its slot with a reply */
    hca_qp_doorbell(&qp->hca);
}

void host_expect_post(struct host_qp *qp)
{
    if (likely(qp->peer))
        ring_expect_send(&qp->peer->out);
}

void host_post_one(struct host *host, struct host_qp *qp, uint32_t index,
                   const struct hca_send *send)
{
    if (unlikely(host->face->posted)) {
        host_post(host, qp);
        return;
    }
    hca_send_acks(&host->hca);
    hca_qp_post(&qp->hca, index, send);
}

unsigned host_poll_count(struct host *host)
{
    return adapter_of(host)->tables->heartbeat;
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
    uint64_t now = host_now();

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

void host_poll(struct host *host, unsigned missing)
{
    struct adapter *adapter = adapter_of(host);
    /* A poll that has its completions may be followed by a reply, which would carry the ACK. */
    bool is_due = ++adapter->progress.polls_since_clock >= (missing ? 1 : 2) * POLLS_PER_CLOCK;

    beat(adapter->tables);
    /* Packets beyond what is asked for stay in the ring, and so do not use up the receives. */
    if (missing || is_due) {
        hca_send_acks(&host->hca);
        if (progress_work(adapter, MAX(missing, 1)))
            adapter->progress.fruitless_polls = 0;
    }
    if (is_due)
        look_up(adapter);
    beat(adapter->tables);
}

bool host_leave_poll(struct host *host, bool found_any)
{
    struct progress *progress = &adapter_of(host)->progress;
    bool should_yield =
        !found_any && (progress->should_yield || favoured_lock_is_wanted(&host_lock));

    progress->fruitless_polls = found_any ? 0 : MIN(progress->fruitless_polls + 1, INT_MAX);
    progress->should_yield = false;
    host_leave(host);
    if (should_yield)
        sched_yield();
    return should_yield;
}

void host_expect_sleep(struct host *host)
{
    struct adapter *adapter = adapter_of(host);

    lease_restart_count(adapter);
    if (!adapter->progress.is_leased)
        return;
    adapter->progress.deadline_changed = true;
    if (lease_end(adapter))
        progress_kick(&adapter->progress);
}
