/*
 * Which shard a QP goes to. Each thread that makes QPs gets one to itself, and so does each thread
 * domain. A program with one thread therefore has one shard.
 */
#include "adapter/route.h"

#include <errno.h>
#include <sys/resource.h>

#define DESCRIPTORS_PER_PEER 2

/* Every shard may come to meet every member. That must leave the program half its descriptors. */
static bool can_afford_shard(const struct adapter *adapter)
{
    uint64_t shards = adapter->shard_count + 1, members = shards;
    struct rlimit limit = {0};

    getrlimit(RLIMIT_NOFILE, &limit);
    for (int member = -1; (member = fabric_next_member(&adapter->fabric, member, NULL)) >= 0;)
        members++;
    return shards * members * DESCRIPTORS_PER_PEER <= limit.rlim_cur / 2;
}

/*
 * Faults, capture and strict mode keep one order for the whole process. With zero copy a QP that
 * fails may move pages, to which no other shard may be writing just then. With --mlx5 one
 * thread watches all doorbells.
 */
static bool may_use_several(const struct adapter *adapter)
{
    const struct shard *first = adapter->shards[0];

    return !adapter->is_united && !first->injection && !first->network && adapter->pages.fd < 0 &&
           !adapter->config.settings->mlx5;
}

static struct shard *start_shard(struct adapter *adapter)
{
    int saved_errno = errno, cancel_state;
    struct shard *shard;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    if (adapter->is_full || !can_afford_shard(adapter) || adapter_add_shard(adapter, &shard)) {
        adapter->is_full = true;
        shard = NULL;
    } else {
        log_call("shard %u is member %d of the fabric", shard->index, shard->member.number);
    }
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
    return shard;
}

/* The user's own shard from `first` on, which may be an unused or a new one; or NULL. */
static struct shard *own_shard(struct adapter *adapter, const void *user, unsigned first)
{
    struct shard *shard = NULL;

    for (unsigned i = adapter->shard_count; i-- > first;) {
        if (adapter->shards[i]->user == user)
            return adapter->shards[i];
        if (!adapter->shards[i]->qp_count)
            shard = adapter->shards[i];
    }
    if (shard || (shard = start_shard(adapter)))
        shard->user = user;
    return shard;
}

static struct shard *emptiest_shard(const struct adapter *adapter)
{
    struct shard *shard = adapter->shards[0];

    for (unsigned i = 1; i < adapter->shard_count; i++)
        if (adapter->shards[i]->qp_count < shard->qp_count)
            shard = adapter->shards[i];
    return shard;
}

struct shard *adapter_shard_for(struct adapter *adapter, const void *user)
{
    if (!may_use_several(adapter))
        return adapter->shards[0];
    return own_shard(adapter, user, 0) ?: emptiest_shard(adapter);
}

struct shard *adapter_shard_with_number(struct shard *wanted)
{
    if (numbers_are_left(wanted))
        return wanted;
    shards_held_for_each (shard, wanted)
        if (shard->free_places.count)
            return shard;
    return wanted;
}

struct shard *adapter_refuge_for(struct shard *contended, const void *user)
{
    if (!may_use_several(contended->adapter))
        return NULL;
    return own_shard(contended->adapter, user, contended->index + 1);
}
