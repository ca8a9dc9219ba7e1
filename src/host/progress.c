/*
 * Who runs the engine. A program that polls runs it itself, and holds a *lease*: peers then ring no
 * doorbell, and the progress thread only looks now and then whether the polling goes on.
 * Without a lease the thread does the work, and sleeps until a doorbell or a deadline.
 */
#include "base/descriptor.h"
#include "host/adapter.h"
#include "link/rendezvous.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/single_threaded.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LEASE_TIME MILLISECOND
/* Each look costs the poller a context switch, so they grow this much rarer while that is safe. */
#define MAX_LEASE_STRETCH 8
/* Peers send to a lease's holder without a barrier, so a packet may show just after the lease. */
#define SECOND_LOOK (500 * MICROSECOND)
/* A poller that finds nothing for this long looks after its peers; and then lets others run. */
#define NUDGE_TIME   (8 * MICROSECOND)
#define YIELD_TIME   (200 * MICROSECOND)
#define STAND_BACK   (100 * MICROSECOND)
#define THREAD_SLICE (100 * MICROSECOND)

enum {
    LEASE_POLLS = 4,         /* in LEASE_TIME, to earn a lease */
    POLLS_PER_CLOCK = 16,    /* how often a poller reads the clock */
    THREAD_BUDGET = 64,      /* packets from one peer in one pass */
    LEASES_FOR_FAVOUR = 100, /* before the lock's favour is worth setting up */
    MAX_EVENTS = 32,
};

static void kick(struct progress *progress)
{
    if (progress->wakes_at)
        doorbell_ring(progress->doorbell);
    progress->wakes_at = 0;
}

static bool has_work(const struct hca *hca)
{
    return !list_is_empty(&hca->runnable);
}

void host_deadline_changed(struct host *host)
{
    adapter_of(host)->progress.deadline_changed = true;
}

void progress_retry_at(struct adapter *adapter, uint64_t deadline)
{
    if (deadline >= adapter->retry_at)
        return;
    adapter->retry_at = deadline;
    adapter->progress.deadline_changed = true;
}

/* Fires what is due, and returns the next deadline. */
static uint64_t advance(struct adapter *adapter, uint64_t now)
{
    struct host *host = &adapter->host;
    uint64_t deadline = TIME_NEVER;

    if (adapter->retry_at <= now) {
        adapter->retry_at = TIME_NEVER;
        peers_resume_listening(adapter);
        xrc_release_held(adapter);
        hca_unblock(&host->hca);
    }
    list_for_each (node, &host->services) {
        struct host_service *service = container_of(node, struct host_service, node);
        uint64_t next = service->advance ? service->advance(service, now) : TIME_NEVER;

        deadline = MIN(deadline, next);
    }
    if (adapter->net)
        net_flush(adapter);
    adapter->progress.deadline_changed = false;

    uint64_t next = hca_advance(&host->hca, now);

    return MIN(MIN(deadline, next), adapter->retry_at);
}

/* One bounded pass of receiving and sending. Returns whether it found anything to do. */
static bool work(struct adapter *adapter, unsigned budget)
{
    struct hca *hca = &adapter->host.hca;
    bool from_network = adapter->net && net_receive(adapter, budget);
    bool received = peers_receive(adapter, budget) || from_network;
    bool had_work = has_work(hca);

    if (unlikely(!list_is_empty(&adapter->relays)))
        xrc_release_held(adapter);
    hca_unblock(hca);
    if (has_work(hca))
        hca_run(hca);
    return received || had_work;
}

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
        deadline = advance(adapter, host_now());
    if (has_work(hca) || deadline < progress->wakes_at)
        kick(progress);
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

static unsigned beat(struct tables *tables)
{
    unsigned heartbeat = atomic_load_explicit(&tables->heartbeat, memory_order_relaxed) + 1;

    atomic_store_explicit(&tables->heartbeat, heartbeat, memory_order_relaxed);
    return heartbeat;
}

static bool has_earned_lease(const struct adapter *adapter, unsigned stretch)
{
    return adapter->tables->heartbeat - adapter->progress.lease_heartbeat >=
           2 * LEASE_POLLS * stretch;
}

/* What a poller does now and then: timers, and the peers that it may be waiting for. */
static OUT_OF_LINE void look_up(struct adapter *adapter)
{
    struct progress *progress = &adapter->progress;
    uint64_t now = host_now();

    /* A packet from the network that the poller takes first wakes no thread to grant the lease. */
    if ((advance(adapter, now) < progress->wakes_at ||
         (adapter->net && has_earned_lease(adapter, 1))) &&
        !progress->is_leased)
        kick(progress);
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
    unsigned polls = beat(adapter->tables) / 2;
    bool is_due = polls % POLLS_PER_CLOCK == 0;

    /* Packets beyond what is asked for stay in the ring, and so do not use up the receives. */
    if (missing || is_due) {
        hca_send_acks(&host->hca);
        if (work(adapter, MAX(missing, 1)))
            adapter->progress.fruitless_polls = 0;
    }
    if (is_due)
        look_up(adapter);
    beat(adapter->tables);
}

void host_leave_poll(struct host *host, bool found_any)
{
    struct progress *progress = &adapter_of(host)->progress;
    bool should_yield =
        !found_any && (progress->should_yield || favoured_lock_is_wanted(&host_lock));

    progress->fruitless_polls = found_any ? 0 : MIN(progress->fruitless_polls + 1, INT_MAX);
    progress->should_yield = false;
    host_leave(host);
    if (should_yield)
        sched_yield();
}

static void restart_lease_count(struct adapter *adapter)
{
    atomic_store_explicit(&adapter->progress.lease_heartbeat,
                          atomic_load_explicit(&adapter->tables->heartbeat, memory_order_relaxed),
                          memory_order_relaxed);
}

static void set_leased(struct adapter *adapter, bool is_leased)
{
    if (adapter->progress.is_leased != is_leased)
        adapter->progress.is_leased = adapter->tables->is_leased = is_leased;
}

/* Asks for doorbells. Returns whether a packet slipped in before, and so will ring none. */
static bool end_lease(struct adapter *adapter)
{
    if (adapter->progress.is_leased)
        adapter->progress.second_look_at = host_now() + SECOND_LOOK;
    set_leased(adapter, false);
    atomic_store(&adapter->tables->needs_doorbell, true);
    atomic_thread_fence(memory_order_seq_cst);
    return work(adapter, THREAD_BUDGET);
}

void host_expect_sleep(struct host *host)
{
    struct adapter *adapter = adapter_of(host);

    restart_lease_count(adapter);
    if (!adapter->progress.is_leased)
        return;
    adapter->progress.deadline_changed = true;
    if (end_lease(adapter))
        kick(&adapter->progress);
}

int host_watch(struct host *host, struct host_watch *watch)
{
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = watch};

    return epoll_ctl(adapter_of(host)->progress.epoll, EPOLL_CTL_ADD, watch->fd, &event) ? -errno
                                                                                         : 0;
}

void host_unwatch(struct host *host, struct host_watch *watch)
{
    struct progress *progress = &adapter_of(host)->progress;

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
            watch->ready(&adapter->host, watch);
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

void progress_dispatch(struct adapter *adapter, uint64_t timeout)
{
    struct epoll_event events[MAX_EVENTS];
    int count = wait_for_events(adapter->progress.epoll, events, timeout);

    handle_events(adapter, events, count, adapter->progress.unwatches);
    doorbell_ring(adapter->progress.doorbell); /* we may have taken the thread's wake-up */
}

/* The thread's turn with the lock. Returns how long it may sleep. */
static uint64_t take_turn(struct adapter *adapter, bool lease_expired)
{
    struct progress *progress = &adapter->progress;
    struct hca *hca = &adapter->host.hca;
    uint64_t now = host_now();
    bool is_leased = !lease_expired && (progress->is_leased || has_earned_lease(adapter, 1));
    bool is_busy = false;

    if (is_leased != progress->is_leased || now - progress->lease_counted_since > LEASE_TIME) {
        restart_lease_count(adapter);
        progress->lease_counted_since = now;
    }
    atomic_store(&adapter->tables->needs_doorbell, false);
    if (is_leased)
        set_leased(adapter, true);
    if (now >= progress->second_look_at)
        progress->second_look_at = 0;
    if (lease_expired && adapter->net)
        net_lease_expired(adapter);
    is_busy = work(adapter, THREAD_BUDGET);
    hca_send_acks(hca);
    if (!is_leased && (progress->is_leased || !(is_busy && has_work(hca)))) {
        peers_flush(adapter);
        is_busy = end_lease(adapter);
        hca_send_acks(hca);
    }

    uint64_t deadline = advance(adapter, now = host_now());

    if (is_leased)
        deadline = now + LEASE_TIME;
    else if (is_busy || has_work(hca) || (adapter->net && net_expects_more(adapter, now)))
        deadline = now;
    else if (progress->second_look_at)
        deadline = MIN(deadline, progress->second_look_at);
    peers_flush(adapter);
    progress->wakes_at = deadline;
    return deadline == TIME_NEVER ? TIME_NEVER : deadline - MIN(deadline, now);
}

/* A short slice lets the thread preempt a program that spins on its memory (Linux 6.12 and up). */
static void ask_for_short_slices(void)
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } attributes = {0};

    if (syscall(SYS_sched_getattr, 0, &attributes, sizeof(attributes), 0) ||
        attributes.policy != SCHED_OTHER)
        return;
    attributes.runtime = THREAD_SLICE;
    syscall(SYS_sched_setattr, 0, &attributes, 0);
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
    ask_for_short_slices();
    show_life(adapter->tables);

    for (uint64_t timeout = 0;;) {
        int count = wait_for_events(progress->epoll, events, timeout);
        bool is_lease_check = count == 0 && progress->is_leased;

        if (count < 0 && errno != EINTR)
            break;
        if (is_lease_check && has_earned_lease(adapter, stretch)) {
            restart_lease_count(adapter); /* without the lock, so as not to disturb the poller */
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
    sigset_t all, saved;
    pthread_t thread;

    if (__libc_single_threaded)
        favoured_lock_enable(&host_lock); /* now it is free; otherwise the thread does it */

    /* The program's signals are not for us; a fault of ours still reaches its handler. */
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &saved);

    int error = pthread_create(&thread, NULL, run_thread, adapter);

    pthread_sigmask(SIG_SETMASK, &saved, NULL);
    if (!error)
        pthread_detach(thread);
    return error == EAGAIN ? -ENOMEM : -error; /* callers of verbs take EAGAIN as "at once" */
}
