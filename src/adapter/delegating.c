/*
 * When small WRITEs and READs are delegated (hca/delegation.h). That pays only if they come in
 * quick succession and both sides poll. A target that sleeps is *invited*: its thread then polls
 * while they keep coming, if it has a CPU to itself.
 */
#include "adapter/progress.h"
#include "base/clock.h"
#include "base/task_stat.h"
#include "hca/sequence.h"
#include "link/shm/placing.h"

#include <errno.h>

#define STREAK_GAP (10 * MICROSECOND)

/* Starting the watchdog costs a few copies. The clock is read again after each grant. */
enum { STREAK = 8, GRANT = 64 };

static bool is_in_streak(struct shard *shard, uint64_t now)
{
    struct delegating *delegating = &shard->delegating;
    uint64_t requests = 1 + (uint64_t)(shard->hca.delegations - delegating->delegations_then);

    delegating->streak = now - delegating->asked_at < requests * STREAK_GAP
                             ? MIN(delegating->streak + 1, STREAK)
                             : 0;
    delegating->asked_at = now;
    delegating->delegations_then = shard->hca.delegations;
    return delegating->streak == STREAK;
}

static void invite(struct route *route)
{
    if (backoff_holds(&route->inviting))
        return;
    shm_invite(member_of_route(&route->engine));
    backoff_fail(&route->inviting, route->engine.delegations, WORTH_A_WAKING);
}

void delegating_consider(struct hca_route *engine_route)
{
    struct route *route = container_of(engine_route, struct route, engine);
    struct shard *shard = route->shard;

    if (backoff_holds(&shard->delegating.backoff))
        return;

    uint64_t now = clock_now();

    if (!is_in_streak(shard, now))
        return;
    /* Without a lease each answer would wake our thread, which also grants it. */
    if (!lease_is_held(shard)) {
        if (lease_is_earned(shard, 1))
            progress_kick(shard);
    } else if (!*engine_route->peer_polls) {
        invite(route);
    } else {
        if (shm_relies_on_program(member_of_route(engine_route)))
            watchdog_keep(shard, now);
        shard->hca.delegations_left = GRANT;
    }
}

int delegating_place(struct hca_qp_shared *qp, uint64_t before, uint64_t after, uint8_t *to,
                     const uint8_t *from, size_t length)
{
    if (unlikely(!placing_is_possible()))
        return -ENOSYS;
    atomic_store_explicit(&qp->placing_thread, task_self(), memory_order_relaxed);
    return placing_copy(&qp->sequence, before, before | SEQUENCE_BUSY, after, to, from, length);
}

int delegating_has_placed(struct hca_route *route, const struct hca_qp_shared *peer)
{
    const struct link_peer *member = &member_of_route(route)->base;
    pid_t thread = peer->placing_thread;

    return thread ? placing_has_copied(member->tables->placing, member->process, thread) : -EBUSY;
}
