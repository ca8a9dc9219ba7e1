/*
 * A small one-sided request must take effect even if neither program polls again. But in the ring
 * of a target whose program polls it rings no doorbell. So its sender starts a timer, and keeps
 * putting that off while it polls. If the timer fires, the sender's thread wakes the targets'
 * threads.
 *
 * The target cannot do this for itself: it would pay for the timer whenever it polls.
 */
#include "adapter/progress.h"
#include "base/clock.h"
#include "base/descriptor.h"

#include <errno.h>
#include <sys/timerfd.h>

#define WATCHDOG_TIME (80 * MICROSECOND)

/*
 * Putting it off so often can take a tenth of the time. So it gets longer in unbroken traffic,
 * unless it has been needed lately.
 */
#define STRETCHED_TIME (800 * MICROSECOND)
#define UNBROKEN_TIME  (5 * MILLISECOND)
#define WARY_TIME      SECOND

#define LONE_WAIT (3 * MICROSECOND)
#define LONE_GAP  (20 * MICROSECOND)
#define MARGIN    (15 * MICROSECOND) /* it is put off this long before it would fire */

static void set_one(const struct watchdog_timer *timer, uint64_t fires_at)
{
    struct itimerspec setting = {.it_value = timespec_of(fires_at)};
    int saved_errno = errno;

    if (descriptor_is_kept(timer->watch.fd))
        timerfd_settime(timer->watch.fd, TFD_TIMER_ABSTIME, &setting, NULL);
    errno = saved_errno;
}

/*
 * 0 stops it. The kernel programs the CPU's timer whenever its earliest deadline changes, which
 * takes microseconds in a virtual machine. Moving one timer would do that twice.
 */
static void set_timer(struct shard *shard, uint64_t fires_at)
{
    struct watchdog *watchdog = &shard->watchdog;
    const struct watchdog_timer *old = &watchdog->timers[watchdog->latest];

    if (fires_at)
        set_one(&watchdog->timers[watchdog->latest ^= 1], fires_at);
    if (watchdog->fires_at)
        set_one(old, 0);
    watchdog->fires_at = fires_at;
    shard->hca.has_sent_one_sided = false;
}

static void put_off(struct shard *shard, uint64_t now)
{
    struct watchdog *watchdog = &shard->watchdog;

    if (!watchdog->fires_at)
        watchdog->stretches_at = MAX(watchdog->stretches_at, now + UNBROKEN_TIME);
    set_timer(shard, now + (now < watchdog->stretches_at ? WATCHDOG_TIME : STRETCHED_TIME));
}

static void fire(struct watch *watch)
{
    struct shard *shard = container_of(watch, struct watchdog_timer, watch)->shard;

    if (!shard->watchdog.fires_at || clock_now() < shard->watchdog.fires_at)
        return;

    enum shm_lag lag = shm_wake_laggards(&shard->shm);

    if (lag == SHM_WOKEN)
        shard->watchdog.stretches_at = clock_now() + WARY_TIME;
    set_timer(shard, lag == SHM_IN_POLL ? clock_now() + WATCHDOG_TIME : 0);
    shard->hca.delegations_left = 0;
    backoff_fail(&shard->delegating.backoff, shard->hca.delegations, WORTH_A_WAKING);

    /* The timers of delegated requests start now. Sleeping for so short a time might take longer.
     */
    uint64_t due = clock_now() + DELEGATION_PATIENCE;

    if (hca_advance(&shard->hca, due - DELEGATION_PATIENCE) > due)
        return;
    while (clock_now() < due)
        cpu_relax();
    hca_advance(&shard->hca, due);
}

int watchdog_open(struct shard *shard)
{
    int error = 0;

    for (size_t i = 0; !error && i < ARRAY_SIZE(shard->watchdog.timers); i++) {
        struct watchdog_timer *timer = &shard->watchdog.timers[i];
        int fd = descriptor_keep(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));

        *timer = (struct watchdog_timer){{fd, fire}, shard};
        error = fd < 0 ? -errno : watch_add(&shard->owner.watches, &timer->watch);
    }
    return error;
}

void watchdog_close(struct shard *shard)
{
    for (size_t i = 0; i < ARRAY_SIZE(shard->watchdog.timers); i++)
        if (shard->watchdog.timers[i].shard)
            descriptor_close(shard->watchdog.timers[i].watch.fd);
}

void watchdog_keep(struct shard *shard, uint64_t now)
{
    if (now + MARGIN >= shard->watchdog.fires_at)
        put_off(shard, now);
}

/*
 * A lone request is seen to at once: that is cheaper than the timer, and wakes one thread less. The
 * target may be waiting here for us, so we poll meanwhile. That may part us from it.
 */
static void see_to_lone_request(struct shard *shard, struct shard_qp *qp, uint64_t now)
{
    for (uint64_t until = now + LONE_WAIT; now < until; now = clock_now()) {
        shm_flush(&shard->shm.link);
        if (!route_member(qp) || shm_has_taken(route_member(qp), qp->flow.last_sent))
            return;
        if (lease_is_held(shard) && !shard->injection)
            shard_poll(shard, 2);
    }
    if (shm_wake_laggards(&shard->shm) == SHM_IN_POLL)
        watchdog_keep(shard, now);
}

OUT_OF_LINE void watchdog_start_for(struct shard_qp *qp)
{
    struct shard *shard = shard_of_qp(qp);
    struct watchdog *watchdog = &shard->watchdog;
    struct shm_peer *target = route_member(qp);

    shard->hca.has_sent_one_sided = false;
    if (target && !target->status->is_leased && qp->hca.route->peer_polls)
        delegating_consider(qp->hca.route); /* atomics gain from an invitation too */
    if (!target || !shm_relies_on_program(target) || !watchdog->timers->shard)
        return;

    uint64_t now = clock_now();
    bool is_lone = now - watchdog->lone_at > LONE_GAP && !qp->hca.requester.delegated;

    watchdog->lone_at = now;
    if (is_lone)
        see_to_lone_request(shard, qp, now);
    else
        watchdog_keep(shard, now);
}

void watchdog_review(struct shard *shard, uint64_t now)
{
    if (!shard->watchdog.fires_at || now + MARGIN < shard->watchdog.fires_at)
        return;
    shm_nudge(&shard->shm, -1);
    if (shard->hca.has_sent_one_sided || shm_wake_laggards(&shard->shm) == SHM_IN_POLL) {
        put_off(shard, now);
        return;
    }
    shard->hca.delegations_left = 0;
    set_timer(shard, 0);
}
