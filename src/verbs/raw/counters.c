/* Flow counters. Flows add to one pair of counts, and each attached point shows one of the two. */
#include "verbs/raw/inside.h"

#include <stdlib.h>

struct counter_point {
    bool counts_bytes;
    uint32_t index;
    uint64_t start; /* the count when it was attached */
};

static uint64_t count_for(const struct counters *counters, bool counts_bytes)
{
    return counts_bytes ? counters->counts.bytes : counters->counts.frames;
}

static struct ibv_counters *create_counters(struct ibv_context *context,
                                            struct ibv_counters_init_attr *init)
{
    if (raw_require(context) || profile_require(FEATURE_FLOW_COUNTERS, "flow counters"))
        return fail_null(EOPNOTSUPP);
    if (init->comp_mask)
        return fail_null(
            -refuse(EINVAL, "comp_mask %#x of counters has unknown bits", init->comp_mask));

    struct counters *counters = calloc(1, sizeof(*counters));

    if (!counters)
        return NULL;
    counters->ibv.context = context;
    return strict_made("set of counters", &counters->ibv);
}

static int destroy_counters(struct ibv_counters *ibv)
{
    struct counters *counters = counters_of(ibv);

    if (counters->users)
        return verb_result(refuse(EBUSY, "a flow still uses the counters"));
    strict_gone(ibv);
    free(counters->points);
    free(counters);
    return 0;
}

static int add_point(struct counters *counters, const struct ibv_counter_attach_attr *attr)
{
    bool counts_bytes = attr->counter_desc == IBV_COUNTER_BYTES;

    if (counters->users)
        return refuse(EBUSY, "a flow uses the counters already");

    struct counter_point *points =
        realloc(counters->points, (counters->point_count + 1) * sizeof(*points));

    if (!points)
        return -ENOMEM;
    points[counters->point_count++] =
        (struct counter_point){counts_bytes, attr->index, count_for(counters, counts_bytes)};
    counters->points = points;
    return 0;
}

static int attach_point(struct ibv_counters *counters, struct ibv_counter_attach_attr *attr,
                        struct ibv_flow *flow)
{
    if (flow || attr->counter_desc > IBV_COUNTER_BYTES)
        return verb_result(
            refuse(EOPNOTSUPP, "a point counts packets or bytes, and is attached with no flow"));
    if (attr->comp_mask)
        return fail_with(EINVAL);

    struct shard *shard = verbs_shard_open();

    return shard ? verb_result(verb_leave(shard, add_point(counters_of(counters), attr))) : errno;
}

static int read_counters(struct ibv_counters *ibv, uint64_t *values, uint32_t count, uint32_t flags)
{
    const struct counters *counters = counters_of(ibv);

    if (flags & ~IBV_READ_COUNTERS_ATTR_PREFER_CACHED)
        return fail_with(EINVAL);

    struct shard *shard = verbs_shard_open();

    if (!shard)
        return errno;
    shard_take_in(shard);
    memset(values, 0, count * sizeof(*values));
    for (size_t i = 0; i < counters->point_count; i++) {
        const struct counter_point *point = &counters->points[i];

        if (point->index < count)
            values[point->index] += count_for(counters, point->counts_bytes) - point->start;
    }
    return verb_leave(shard, 0);
}

void counters_install_ops(struct verbs_context *verbs)
{
    verbs->create_counters = create_counters;
    verbs->destroy_counters = destroy_counters;
    verbs->attach_counters_point_flow = attach_point;
    verbs->read_counters = read_counters;
}
