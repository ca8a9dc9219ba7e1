/* The progress thread, and the descriptors that it watches. */
#include "adapter/progress.h"
#include "adapter/thread_setup.h"
#include "base/clock.h"
#include "base/descriptor.h"
#include "base/portable.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#define STAND_BACK (100 * MICROSECOND)

/* Nothing tells of the end of the program's last thread, once that is not the main one. */
#define LAST_THREAD_CHECK (20 * MILLISECOND)

enum {
    /* Each look costs the poller a context switch, so they grow this much rarer while that is safe.
     */
    MAX_LEASE_STRETCH = 8,
    LEASES_FOR_FAVOUR = 100, /* before the lock's favour is worth setting up */
    MAX_EVENTS = 32,
};

int host_watch(struct shard *shard, struct host_watch *watch)
{
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = watch};

    return epoll_ctl(adapter_of(shard)->progress.epoll, EPOLL_CTL_ADD, watch->fd, &event) ? -errno
                                                                                          : 0;
}

void host_unwatch(struct shard *shard, struct host_watch *watch)
{
    struct progress *progress = &adapter_of(shard)->progress;

    epoll_ctl(progress->epoll, EPOLL_CTL_DEL, watch->fd, NULL);
    progress->unwatches++;
}

/* Events from before an unwatch may name freed memory. Those still true will come again. */
static void handle_events(struct adapter *adapter, const struct epoll_event *events, int count,
                          unsigned unwatches)
{
    for (int i = 0; i < count && adapter->progress.unwatches == unwatches; i++) {
        struct host_watch *watch = events[i].data.ptr;

        if (watch)
            watch->ready(&adapter->shard, watch);
    }
}

static int wait_for_events(int epoll, struct epoll_event *events, uint64_t timeout)
{
    static atomic_bool lacks_pwait2; /* before Linux 5.11, or under an old seccomp filter */
    struct timespec precise = {(time_t)(timeout / SECOND), (long)(timeout % SECOND)};

    if (!lacks_pwait2) {
        long count = syscall(SYS_epoll_pwait2, epoll, events, MAX_EVENTS,
                             timeout == TIME_NEVER ? NULL : &precise, NULL, 0);

        if (count >= 0 || (errno != ENOSYS && errno != EPERM))
            return (int)count;
        lacks_pwait2 = true;
    }

    uint64_t milliseconds = timeout / MILLISECOND + (timeout != 0);

    return epoll_wait(epoll, events, MAX_EVENTS, milliseconds > INT_MAX ? -1 : (int)milliseconds);
}

/* The thread's turn with the lock. Returns how long it may sleep. */
static uint64_t take_turn(struct adapter *adapter, bool lease_expired)
{
    struct progress *progress = &adapter->progress;
    struct hca *hca = &adapter->shard.hca;
    uint64_t now = clock_now();
    bool is_leased = !lease_expired && (progress->is_leased || lease_is_earned(adapter, 1));
    bool is_busy = false;

    if (is_leased != progress->is_leased || now - progress->lease_counted_since > LEASE_TIME) {
        lease_restart_count(adapter);
        progress->lease_counted_since = now;
    }
    atomic_store(&adapter->tables->needs_doorbell, false);
    if (is_leased)
        lease_set(adapter, true);
    if (now >= progress->second_look_at)
        progress->second_look_at = 0;
    if (lease_expired && adapter->net)
        net_lease_expired(adapter);
    is_busy = progress_work(adapter, THREAD_BUDGET);
    hca_send_acks(hca);
    if (!is_leased && (progress->is_leased || !(is_busy && hca_has_work(hca)))) {
        peers_flush(adapter);
        is_busy = lease_end(adapter);
        hca_send_acks(hca);
    }

    uint64_t deadline = progress_advance(adapter, now = clock_now());

    if (is_leased)
        deadline = now + LEASE_TIME;
    else if (is_busy || hca_has_work(hca) || (adapter->net && net_expects_more(adapter, now)))
        deadline = now;
    else if (progress->second_look_at)
        deadline = MIN(deadline, progress->second_look_at);
    peers_flush(adapter);
    progress->wakes_at = deadline;
    return deadline == TIME_NEVER ? TIME_NEVER : deadline - MIN(deadline, now);
}

static void show_life(struct tables *tables)
{
    pthread_mutexattr_t attributes;

    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&tables->life, &attributes);
    pthread_mutexattr_destroy(&attributes);
    pthread_mutex_lock(&tables->life);
}

/* A peer that polls rings when we stop. One that sleeps, or is on another host, waits for our look.
 */
static bool may_stretch_lease(struct adapter *adapter)
{
    return !atomic_exchange(&adapter->progress.has_served_sleeper, false) && !adapter->net;
}

static void *run_thread(void *argument)
{
    struct adapter *adapter = argument;
    struct progress *progress = &adapter->progress;
    struct epoll_event events[MAX_EVENTS];
    unsigned unwatches = 0, leased_for = 0, stretch = 1;

    pthread_setname_np(pthread_self(), "softhca");
    thread_ask_for_cpu();
    show_life(adapter->tables);
    sem_post(&progress->has_started);

    for (uint64_t timeout = 0, next_check = 0;;) {
        if (unlikely(thread_main_has_left())) {
            if (clock_now() >= next_check) {
                next_check = clock_now() + LAST_THREAD_CHECK;
                thread_exit_if_alone();
            }
            timeout = MIN(timeout, LAST_THREAD_CHECK);
        }

        int count = wait_for_events(progress->epoll, events, timeout);
        bool is_lease_check = count == 0 && progress->is_leased;

        if (count < 0 && errno != EINTR)
            break;
        if (is_lease_check && lease_is_earned(adapter, stretch)) {
            lease_restart_count(adapter); /* without the lock, so as not to disturb the poller */
            leased_for += stretch;
            if (leased_for >= LEASES_FOR_FAVOUR && !host_lock.is_enabled)
                favoured_lock_enable(&host_lock);
            stretch = may_stretch_lease(adapter) ? MIN(stretch + 1, MAX_LEASE_STRETCH) : 1;
            timeout = stretch * LEASE_TIME;
            continue;
        }
        stretch = 1;
        favoured_lock_acquire(&host_lock);
        handle_events(adapter, events, count, unwatches);
        timeout = take_turn(adapter, is_lease_check);
        /* The lock is not fair: between busy passes, stand back if the program wants it. */
        if (!timeout && favoured_lock_is_wanted(&host_lock))
            timeout = STAND_BACK;
        unwatches = progress->unwatches;
        favoured_lock_release(&host_lock);
    }
    log_error("the program closed the adapter's descriptors, and the adapter has stopped");
    return NULL;
}

int progress_init(struct adapter *adapter)
{
    struct progress *progress = &adapter->progress;
    /* Edge-triggered, so that the doorbell need never be read. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.ptr = NULL};

    if ((progress->epoll = descriptor_keep(epoll_create1(EPOLL_CLOEXEC))) < 0 ||
        (progress->doorbell = descriptor_keep(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))) < 0 ||
        epoll_ctl(progress->epoll, EPOLL_CTL_ADD, progress->doorbell, &event))
        return -errno;
    return 0;
}

int progress_start(struct adapter *adapter)
{
    if (is_known_single_threaded())
        favoured_lock_enable(&host_lock); /* now it is free; otherwise the thread does it */
    sem_init(&adapter->progress.has_started, 0, 0);

    int error = thread_start(run_thread, adapter);

    if (error)
        return error;

    /* A starting thread may hold a sanitizer's locks, which a fork now would leave locked. */
    while (sem_wait(&adapter->progress.has_started))
        continue;
    return 0;
}
