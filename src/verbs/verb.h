/* What every verb on a queue does: enter the shard, count objects, and report a refusal. */
#pragma once

#include "base/log.h"
#include "verbs/advice.h"
#include "verbs/context.h"
#include "verbs/faults.h"
#include "verbs/mlx5.h"
#include "verbs/profile.h"
#include "verbs/strict.h"

/* Gives the reason at --log calls, and yields the negative errno. */
#define refuse(error, ...) (log_call("refused: " __VA_ARGS__), -(error))

static inline int verb_check_fork(const struct shard *shard)
{
    if (unlikely(shard->is_inherited))
        return refuse(EIO, "this object was made before a fork, and belongs to the parent");
    return 0;
}

/* Enters an object's shard and returns 0; or returns -EIO in a forked child, for its parent's. */
static inline int verb_enter(struct shard *_Atomic const *shard)
{
    int error = verb_check_fork(*shard);

    if (!error)
        shard_enter_at(shard);
    return error;
}

/* The same with all shards. */
static inline int verb_enter_all(struct shard *shard)
{
    int error = verb_check_fork(shard);

    if (!error)
        shard_enter_all(shard);
    return error;
}

/* Leaves, and passes `result` through. */
static inline int verb_leave(struct shard *shard, int result)
{
    shard_leave(shard);
    return result;
}

/* Like verbs_shard_open(), but enters all shards. */
static inline struct shard *verb_open_all(void)
{
    struct shard *shard = verbs_shard_open();

    if (shard)
        adapter_widen(shard->adapter);
    return shard;
}

/* For verbs that return a positive errno. */
static inline int verb_result(int error)
{
    return unlikely(error) ? fail_with(-error) : 0;
}

/* Like verbs_shard_open(), but returns without the lock. */
static inline struct shard *verb_shard(void)
{
    struct shard *shard = verbs_shard_open();

    if (shard)
        shard_leave(shard);
    return shard;
}

/* Counts one more object of a kind. Returns 0 or -ENOMEM. */
static inline int quota_take(atomic_uint *count, unsigned limit, const char *kind)
{
    if (atomic_fetch_add(count, 1) < limit)
        return 0;
    atomic_fetch_sub(count, 1);
    return refuse(ENOMEM, "a process can have %u %s", limit, kind);
}
