/*
 * The shards' locks. They are taken in the order of the shards, so the holder of one may also take
 * a later one, and the holder of the first may take them all. The adapter is then *whole*.
 *
 * Shards that are *united* all use the first one's lock. A shard is *wide* in either case: its
 * holder may have touched the others, and so hands them over too when it leaves.
 */
#include "adapter/progress.h"

ALWAYS_INLINE struct shard *shard_enter_at(struct shard *_Atomic const *place)
{
    for (;;) {
        struct shard *shard = atomic_load_explicit(place, memory_order_acquire);
        struct favoured_lock *lock = shard_lock(shard);

        favoured_lock_acquire(lock);
        if (likely(shard == atomic_load_explicit(place, memory_order_relaxed) &&
                   lock == shard_lock(shard)))
            return shard;
        favoured_lock_release(lock);
    }
}

void shard_enter(struct shard *shard)
{
    struct shard *_Atomic place = shard;

    shard_enter_at(&place);
}

static void set_wide(struct adapter *adapter, bool is_wide)
{
    for (unsigned i = 0; i < adapter->shard_count; i++)
        adapter->shards[i]->is_wide = is_wide;
}

static void release_later_locks(struct adapter *adapter)
{
    adapter->is_whole = false;
    for (unsigned i = adapter->shard_count - 1; i > 0; i--)
        favoured_lock_release(&adapter->config.locks[i]);
}

bool adapter_widen(struct adapter *adapter)
{
    if (adapter->is_whole || adapter->is_united || !adapter->config.locks)
        return false;
    for (unsigned i = 1; i < adapter->shard_count; i++)
        favoured_lock_acquire(&adapter->config.locks[i]);
    adapter->is_whole = true;
    set_wide(adapter, true);
    return true;
}

void adapter_narrow(struct adapter *adapter, bool was_widened)
{
    if (!was_widened || !adapter->is_whole)
        return;
    for (unsigned i = 1; i < adapter->shard_count; i++)
        shard_hand_over(adapter->shards[i]);
    set_wide(adapter, false);
    release_later_locks(adapter);
}

void adapter_unite(struct adapter *adapter)
{
    adapter_widen(adapter);
    if (!adapter->is_whole)
        return;
    if (adapter->shard_count > 1)
        log_call("the %u shards are united: threads now take turns", adapter->shard_count);
    for (unsigned i = 1; i < adapter->shard_count; i++)
        adapter->shards[i]->lock = adapter->config.locks;
    adapter->is_united = true;
    set_wide(adapter, adapter->shard_count > 1);
    release_later_locks(adapter);
}

void shard_enter_all(struct shard *shard)
{
    shard_enter(shard->adapter->shards[0]);
    adapter_widen(shard->adapter);
}

static OUT_OF_LINE void leave_wide(struct adapter *adapter)
{
    adapter_narrow(adapter, true);
    for (unsigned i = 0; i < (adapter->is_united ? adapter->shard_count : 1); i++)
        shard_hand_over(adapter->shards[i]);
    favoured_lock_release(adapter->config.locks);
}

ALWAYS_INLINE void shard_leave(struct shard *shard)
{
    if (unlikely(shard->is_wide)) {
        leave_wide(shard->adapter);
        return;
    }
    if (unlikely(!lease_is_held(shard) || shard->network || !list_is_empty(&shard->shm.touched)))
        shard_hand_over(shard);
    favoured_lock_release(shard_lock(shard));
}
