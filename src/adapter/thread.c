/* A shard's progress thread. */
#include "adapter/progress.h"
#include "adapter/thread_setup.h"
#include "base/clock.h"
#include "base/portable.h"
#include "link/udp/link.h"

#include <errno.h>
#include <sched.h>

#define STAND_BACK (100 * MICROSECOND)

/* Once the main thread has left, only polling shows when the program's last thread ends. */
#define LAST_THREAD_CHECK (20 * MILLISECOND)

/* The thread lingers for the next packet for the first time, and for the second in all. */
#define LINGER_GAP  (20 * MICROSECOND)
#define LINGER_TIME MILLISECOND

/* A peer that has invited it is not given up for one interrupt, or a few direct copies. */
#define INVITED_GAP (60 * MICROSECOND)

/* It declines invitations for longer each time that it finds its CPU wanted, up to this. */
#define LONGEST_DECLINE (200 * MILLISECOND)

enum {
    LINGER_POLLS_PER_CLOCK = 16,
    MAX_LINGER_PAUSE = 255, /* wake-ups without lingering, while that does not pay */
    /*
     * Each check of the lease costs the poller a context switch, so checks get up to this much
     * rarer where that is safe.
     */
    MAX_LEASE_STRETCH = 8,
    LEASES_FOR_FAVOUR = 100, /* before the lock's favour is worth setting up */
    WAKINGS_PER_MOVE = 64,
};

enum lingering { IN_VAIN, WORTHWHILE, STILL_BUSY };

static bool work(struct shard *shard)
{
    bool was_rung = unlikely(shard->doorbells) && shard->doorbells->look(shard->doorbells);

    return progress_work(shard, THREAD_BUDGET) || was_rung;
}

/* Polls while packets keep coming. It is in vain too if somebody else wanted the CPU. */
static enum lingering poll_while_traffic_flows(struct shard *shard)
{
    uint64_t start = clock_now(), now = start, last_work = start;
    uint64_t gap = shard->progress.is_invited ? INVITED_GAP : LINGER_GAP;

    /* A requester on the same CPU then yields it, and does not spin for our answer. */
    atomic_store_explicit(&shard->status->cpu, sched_getcpu(), memory_order_relaxed);
    while (now - last_work < gap && now - start < LINGER_TIME) {
        uint64_t before = now;
        bool has_worked = false;

        for (int i = 0; i < LINGER_POLLS_PER_CLOCK; i++) {
            if (favoured_lock_is_wanted(shard_lock(shard)) || shard->progress.has_woken_program ||
                hca_has_work(&shard->hca))
                return IN_VAIN;
            shm_flush(&shard->shm.link);
            has_worked |= work(shard);
            hca_send_acks(&shard->hca);
        }
        now = clock_now();
        if (now - before > LINGER_TIME / 2)
            return IN_VAIN;
        if (has_worked)
            last_work = now;
    }
    return last_work == start ? IN_VAIN : now - last_work < gap ? STILL_BUSY : WORTHWHILE;
}

/*
 * Waking takes many times as long as an atomic does, so the thread stays for the next request. That
 * is in vain if the request needs this CPU first, and then the thread tries it less and less often.
 */
static bool linger(struct shard *shard)
{
    struct progress *progress = &shard->progress;

    /* Peers then treat the thread as they do a program that polls. */
    if (progress->is_invited)
        shard->status->is_leased = shard->status->thread_polls = true;
    else if (progress->wakes_since_lingering++ < progress->linger_pause)
        return false;

    enum lingering result = poll_while_traffic_flows(shard);

    progress->wakes_since_lingering = 0;
    progress->linger_pause = result ? 0 : MIN(2 * progress->linger_pause + 1, MAX_LINGER_PAUSE);
    return result == STILL_BUSY;
}

/* Whether to poll in the next turn. That must not take the CPU from a thread that has use for it.
 */
static bool accepts_invitation(struct shard *shard)
{
    int inviter = shard->status->inviter ? atomic_exchange(&shard->status->inviter, 0) : 0;

    if (!inviter && !shard->progress.is_invited)
        return false;

    struct progress *progress = &shard->progress;

    /* A real-time thread would keep the CPU whoever wanted it. */
    if (shard->network || lease_is_held(shard) || clock_now() < progress->declines_until ||
        thread_is_real_time() || (inviter && !thread_keep_off(inviter - 1)))
        return false;

    uint64_t before = clock_now();

    sched_yield();

    uint64_t now = clock_now();

    if (now - before < LINGER_GAP) {
        if (progress->is_invited)
            progress->decline_time /= 2;
        return true;
    }
    progress->decline_time = MIN(2 * progress->decline_time + LINGER_TIME, LONGEST_DECLINE);
    progress->declines_until = now + progress->decline_time;
    return false;
}

/* The thread's turn with the lock. Returns how long it may sleep. */
static uint64_t take_turn(struct shard *shard, bool lease_expired)
{
    struct progress *progress = &shard->progress;
    struct hca *hca = &shard->hca;
    uint64_t now = clock_now();
    bool is_leased = !lease_expired && (lease_is_held(shard) || lease_is_earned(shard, 1));
    bool is_busy = false;

    if (is_leased != lease_is_held(shard) || now - progress->lease_counted_since > LEASE_TIME) {
        lease_restart_count(shard);
        progress->lease_counted_since = now;
    }
    atomic_store(&shard->status->needs_doorbell, false);
    if (is_leased)
        lease_set(shard, true);
    if (now >= progress->second_look_at)
        progress->second_look_at = 0;
    if (lease_expired && shard->network)
        udp_link_lease_expired(shard->network);
    progress->has_woken_program = false;
    is_busy = work(shard);
    hca_send_acks(hca);
    progress->is_invited = (is_busy || progress->is_invited) && !is_leased &&
                           !lease_is_held(shard) && !shard->network && linger(shard);
    if (!is_leased && !progress->is_invited &&
        (lease_is_held(shard) || !(is_busy && hca_has_work(hca)))) {
        shm_flush(&shard->shm.link);
        is_busy = lease_end(shard);
        hca_send_acks(hca);
    }

    uint64_t deadline = progress_advance(shard, now = clock_now());

    if (is_leased)
        deadline = now + LEASE_TIME;
    else if (is_busy || progress->is_invited || hca_has_work(hca) ||
             (shard->network && udp_link_expects_more(shard->network, now)))
        deadline = now;
    else if (progress->second_look_at)
        deadline = MIN(deadline, progress->second_look_at);
    shm_flush(&shard->shm.link);
    progress->wakes_at = deadline;
    return deadline == TIME_NEVER ? TIME_NEVER : deadline - MIN(deadline, now);
}

static void show_life(struct shard_status *status)
{
    pthread_mutexattr_t attributes;

    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&status->life, &attributes);
    pthread_mutexattr_destroy(&attributes);
    pthread_mutex_lock(&status->life);
}

/*
 * A peer that polls notices when our program stops polling. One that sleeps, or is on another host,
 * does not, and would wait for the longer lease to end.
 */
static bool may_stretch_lease(struct shard *shard)
{
    return !atomic_exchange(&shard->shm.has_served_sleeper, false) && !shard->network;
}

static void *run_thread(void *argument)
{
    struct shard *shard = argument;
    struct progress *progress = &shard->progress;
    struct watch_set *watches = &shard->owner.watches;
    struct watch_batch batch = {0};
    unsigned leased_for = 0, stretch = 1, wakings = 0;

    pthread_setname_np(pthread_self(), "softhca");

    int program_cpu = thread_ask_for_cpu();

    if (shard->adapter->config.settings->mlx5)
        thread_prepare_to_watch();
    show_life(shard->status);
    sem_post(&progress->has_started);

    for (uint64_t timeout = 0, next_check = 0;;) {
        if (unlikely(thread_main_has_left()) && shard == shard->adapter->shards[0]) {
            if (clock_now() >= next_check) {
                next_check = clock_now() + LAST_THREAD_CHECK;
                thread_exit_if_alone();
            }
            timeout = MIN(timeout, LAST_THREAD_CHECK);
        }

        int count = watch_wait(watches, &batch, timeout);
        bool is_lease_check = count == 0 && lease_is_held(shard);

        if (count < 0 && errno != EINTR)
            break;
        if (is_lease_check && lease_is_earned(shard, stretch)) {
            lease_restart_count(shard); /* without the lock, so as not to disturb the poller */
            leased_for += stretch;
            if (leased_for >= LEASES_FOR_FAVOUR && !favours_are_enabled())
                favours_enable();
            stretch = may_stretch_lease(shard) ? MIN(stretch + 1, MAX_LEASE_STRETCH) : 1;
            timeout = stretch * LEASE_TIME;
            continue;
        }
        stretch = 1;
        progress->is_invited = accepts_invitation(shard);
        shard_enter(shard);
        watch_dispatch(watches, &batch);
        timeout = take_turn(shard, is_lease_check);
        /* Between busy passes, stand back if the program wants the lock. */
        if (!timeout && favoured_lock_is_wanted(shard_lock(shard)))
            timeout = STAND_BACK;
        batch.removals = watches->removals;

        bool has_woken_program = progress->has_woken_program;

        shards_held_for_each (held, shard)
            if (held != shard)
                shard_hand_over(held);
        favoured_lock_release(shard_lock(shard));
        /* A pinned program that sleeps on events is woken soonest from its own CPU. */
        if (has_woken_program && program_cpu >= 0 && ++wakings % WAKINGS_PER_MOVE == 0)
            thread_move_to(program_cpu);
    }
    log_error("the program closed the adapter's descriptors, and the adapter has stopped");
    return NULL;
}

int progress_start(struct shard *shard)
{
    if (!shard->lock) {
        show_life(shard->status);
        return 0;
    }
    if (is_known_single_threaded())
        favours_enable(); /* cheap now; otherwise the thread does it */
    sem_init(&shard->progress.has_started, 0, 0);

    int error = watchdog_open(shard) ?: thread_start(run_thread, shard);

    if (error)
        return error;

    /* A starting thread may hold a sanitizer's locks, which a fork now would leave locked. */
    while (sem_wait(&shard->progress.has_started))
        continue;
    return 0;
}
