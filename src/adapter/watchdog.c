/*
 * A one-sided request must take effect even if neither program polls again. But in the ring of a
 * target that holds a lease it rings no doorbell. So its sender starts a timer, and keeps putting
 * that off while it polls. If the timer fires, the sender's thread wakes the targets' threads.
 *
 * The target cannot do this for itself: it would pay for the timer whenever it polls.
 */
#include "adapter/progress.h"
#include "base/clock.h"
#include "base/descriptor.h"

#include <errno.h>
#include <sys/timerfd.h>

#define WATCHDOG_TIME (100 * MICROSECOND)
#define MARGIN        (25 * MICROSECOND) /* it is put off this long before it would fire */

/* 0 stops it. */
static void set_timer(struct shard *shard, uint64_t fires_at)
{
    struct itimerspec setting = {
        .it_value = {(time_t)(fires_at / SECOND), (long)(fires_at % SECOND)}};
    int saved_errno = errno, timer = shard->watchdog.timer.fd;

    if (descriptor_is_kept(timer))
        timerfd_settime(timer, TFD_TIMER_ABSTIME, &setting, NULL);
    errno = saved_errno;
    shard->watchdog.fires_at = fires_at;
    shard->hca.has_sent_one_sided = false;
    if (!fires_at)
        shard->hca.delegations_left = 0;
}

static void fire(struct watch *timer)
{
    struct shard *shard = container_of(timer, struct shard, watchdog.timer);

    if (!shard->watchdog.fires_at || clock_now() < shard->watchdog.fires_at)
        return;
    shm_wake_laggards(&shard->shm);
    set_timer(shard, 0);
    backoff_fail(&shard->delegating.backoff);
    shard->watchdog.has_fired = true;
}

int watchdog_open(struct shard *shard)
{
    struct watch *timer = &shard->watchdog.timer;

    timer->ready = fire;
    timer->fd = descriptor_keep(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
    return timer->fd < 0 ? -errno : watch_add(&shard->owner.watches, timer);
}

void watchdog_keep(struct shard *shard, uint64_t now)
{
    if (now + MARGIN >= shard->watchdog.fires_at)
        set_timer(shard, now + WATCHDOG_TIME);
}

OUT_OF_LINE void watchdog_start_for(struct shard_qp *qp)
{
    struct shard *shard = shard_of_qp(qp);
    const struct shm_peer *target = route_member(qp);

    shard->hca.has_sent_one_sided = false;
    if (target && target->status->is_leased && shard->watchdog.timer.fd >= 0)
        watchdog_keep(shard, clock_now());
}

void watchdog_review(struct shard *shard, uint64_t now)
{
    if (!shard->watchdog.fires_at || now + MARGIN < shard->watchdog.fires_at)
        return;

    bool is_needed = shard->hca.has_sent_one_sided;

    shm_nudge(&shard->shm, -1);
    if (!is_needed)
        shm_wake_laggards(&shard->shm);
    set_timer(shard, is_needed ? now + WATCHDOG_TIME : 0);
}
