#include "adapter/progress.h"

#include "adapter/xrc/xrc.h"
#include "base/clock.h"

#define LEASE_POLLS 4 /* in LEASE_TIME, to earn a lease */
/* Peers send to a lease's holder without a barrier, so a packet may show just after the lease. */
#define SECOND_LOOK (500 * MICROSECOND)

void progress_kick(struct shard *shard)
{
    if (shard->progress.wakes_at)
        doorbell_ring(shard->owner.watches.doorbell);
    shard->progress.wakes_at = 0;
}

uint64_t progress_advance(struct shard *shard, uint64_t now)
{
    bool must_retry = shard->owner.retry_at <= now;
    uint64_t deadline = TIME_NEVER, next;

    if (unlikely(shard->has_subnet_news)) {
        shard->has_subnet_news = false;
        adapter_follow_subnet(shard->adapter);
    }
    if (must_retry)
        shard->owner.retry_at = TIME_NEVER;
    list_for_each (node, &shard->links)
        if (link_at(node)->ops->advance &&
            (next = link_at(node)->ops->advance(link_at(node), now)) < deadline)
            deadline = next;
    if (must_retry) {
        qps_release_held(shard);
        xrc_release_held(shard);
        hca_unblock(&shard->hca);
    }
    list_for_each (node, &shard->services)
        if (service_at(node)->advance &&
            (next = service_at(node)->advance(service_at(node), now)) < deadline)
            deadline = next;
    if (shard_has_management(shard) && shard->adapter->gsi.waiting &&
        (next = gsi_advance(&shard->adapter->gsi, now)) < deadline)
        deadline = next;
    if (unlikely(shard->following.next_try != TIME_NEVER) &&
        (next = moves_follow(shard, now)) < deadline)
        deadline = next;
    progress_flush_network(shard);
    shard->owner.deadline_changed = false;
    if (unlikely(shard->has_subnet_news))
        deadline = now;
    next = hca_advance(&shard->hca, now);
    return MIN(MIN(deadline, next), shard->owner.retry_at);
}

ALWAYS_INLINE bool progress_work(struct shard *shard, unsigned budget)
{
    struct hca *hca = &shard->hca;
    bool from_network = shard->network && shard->network->ops->receive(shard->network, budget);
    bool received = shm_receive(&shard->shm, budget, route_receive) || from_network;
    bool had_work = hca_has_work(hca);

    if (unlikely(!list_is_empty(&shard->xrc.relays)))
        xrc_release_held(shard);
    hca_unblock(hca);
    if (hca_has_work(hca))
        hca_run(hca);
    return received || had_work;
}

bool lease_is_earned(const struct shard *shard, unsigned stretch)
{
    return shard->status->heartbeat - shard->progress.lease_heartbeat >= 2 * LEASE_POLLS * stretch;
}

void lease_restart_count(struct shard *shard)
{
    atomic_store_explicit(&shard->progress.lease_heartbeat,
                          atomic_load_explicit(&shard->status->heartbeat, memory_order_relaxed),
                          memory_order_relaxed);
}

void lease_credit_poll(struct shard *shard)
{
    atomic_fetch_sub_explicit(&shard->progress.lease_heartbeat, 2, memory_order_relaxed);
}

void lease_set(struct shard *shard, bool is_leased)
{
    if (shard->owner.is_leased == is_leased && !shard->status->thread_polls)
        return;
    shard->status->thread_polls = false;
    shard->owner.is_leased = shard->status->is_leased = is_leased;
}

static void ask_for_doorbells(struct shard *shard)
{
    atomic_store(&shard->status->needs_doorbell, true);
    atomic_thread_fence(memory_order_seq_cst);
}

bool lease_end(struct shard *shard)
{
    if (shard->status->is_leased) {
        lease_set(shard, false);
        shard->progress.second_look_at = clock_now() + SECOND_LOOK; /* counted from the end */
    }
    ask_for_doorbells(shard);
    return progress_work(shard, THREAD_BUDGET);
}

void shard_serve(struct shard *shard)
{
    struct watch_batch batch = {.removals = shard->owner.watches.removals};

    watch_wait(&shard->owner.watches, &batch, 0);
    watch_dispatch(&shard->owner.watches, &batch);
}

bool shard_receive(struct shard *shard)
{
    bool has_received = false;

    ask_for_doorbells(shard);
    list_for_each (node, &shard->links)
        if (link_at(node)->ops->receive)
            has_received |= link_at(node)->ops->receive(link_at(node), THREAD_BUDGET);
    return has_received;
}

/* The last link first, since it may send through an earlier one. */
void shard_flush(struct shard *shard)
{
    for (struct list *node = shard->links.previous; node != &shard->links; node = node->previous)
        if (link_at(node)->ops->flush)
            link_at(node)->ops->flush(link_at(node));
}

uint64_t shard_settle(struct shard *shard, uint64_t now)
{
    uint64_t deadline = progress_advance(shard, now);

    shard_flush(shard);
    return MIN(deadline, shard->owner.retry_at);
}
