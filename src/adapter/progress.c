#include "adapter/progress.h"

#include "adapter/xrc/xrc.h"
#include "base/clock.h"
#include "base/watch.h"

#define LEASE_POLLS 4 /* in LEASE_TIME, to earn a lease */
/* Peers send to a lease's holder without a barrier, so a packet may show just after the lease. */
#define SECOND_LOOK (500 * MICROSECOND)

void progress_kick(struct progress *progress)
{
    if (progress->wakes_at)
        doorbell_ring(progress->doorbell);
    progress->wakes_at = 0;
}

void shard_deadline_changed(struct shard *shard)
{
    adapter_of(shard)->progress.deadline_changed = true;
}

void progress_retry_at(struct adapter *adapter, uint64_t deadline)
{
    if (deadline >= adapter->retry_at)
        return;
    adapter->retry_at = deadline;
    adapter->progress.deadline_changed = true;
}

uint64_t progress_advance(struct adapter *adapter, uint64_t now)
{
    struct shard *shard = &adapter->shard;
    uint64_t deadline = TIME_NEVER;

    if (adapter->retry_at <= now) {
        adapter->retry_at = TIME_NEVER;
        peers_retry(adapter, now);
        qps_release_held(adapter);
        xrc_release_held(adapter);
        hca_unblock(&shard->hca);
    }
    list_for_each (node, &shard->services) {
        struct shard_service *service = container_of(node, struct shard_service, node);
        uint64_t next = service->advance ? service->advance(service, now) : TIME_NEVER;

        deadline = MIN(deadline, next);
    }
    if (adapter->net)
        net_flush(adapter);
    adapter->progress.deadline_changed = false;

    uint64_t next = hca_advance(&shard->hca, now);

    return MIN(MIN(deadline, next), adapter->retry_at);
}

ALWAYS_INLINE bool progress_work(struct adapter *adapter, unsigned budget)
{
    struct hca *hca = &adapter->shard.hca;
    bool from_network = adapter->net && net_receive(adapter, budget);
    bool received = peers_receive(adapter, budget) || from_network;
    bool had_work = hca_has_work(hca);

    if (unlikely(!list_is_empty(&adapter->xrc.relays)))
        xrc_release_held(adapter);
    hca_unblock(hca);
    if (hca_has_work(hca))
        hca_run(hca);
    return received || had_work;
}

bool lease_is_earned(const struct adapter *adapter, unsigned stretch)
{
    return adapter->tables->heartbeat - adapter->progress.lease_heartbeat >=
           2 * LEASE_POLLS * stretch;
}

void lease_restart_count(struct adapter *adapter)
{
    atomic_store_explicit(&adapter->progress.lease_heartbeat,
                          atomic_load_explicit(&adapter->tables->heartbeat, memory_order_relaxed),
                          memory_order_relaxed);
}

void lease_set(struct adapter *adapter, bool is_leased)
{
    if (adapter->progress.is_leased != is_leased)
        adapter->progress.is_leased = adapter->tables->is_leased = is_leased;
}

bool lease_end(struct adapter *adapter)
{
    if (adapter->progress.is_leased)
        adapter->progress.second_look_at = clock_now() + SECOND_LOOK;
    lease_set(adapter, false);
    atomic_store(&adapter->tables->needs_doorbell, true);
    atomic_thread_fence(memory_order_seq_cst);
    return progress_work(adapter, THREAD_BUDGET);
}
