/* What the files of this folder share. */
#pragma once

#include "adapter/raw/raw.h"
#include "verbs/limits.h"
#include "verbs/qp.h"

struct indirection_table {
    struct ibv_rwq_ind_table ibv;
    struct shard *shard; /* tells of a fork */
    atomic_uint users;   /* QPs */
    uint32_t size;
    struct raw_qp *queues[];
};

/* What a raw QP has beyond a struct qp. */
struct raw_part {
    struct raw_qp adapter;
    struct indirection_table *table; /* of a QP that only spreads frames; otherwise NULL */
    struct ibv_wq *work_queue;       /* if the program knows it as that */
    atomic_uint users;               /* flows; or for a work queue, entries of tables */
};

struct counters {
    struct ibv_counters ibv;
    struct raw_counts counts;
    atomic_uint users; /* flows */
    struct counter_point *points;
    size_t point_count;
};

static inline struct indirection_table *table_of(struct ibv_rwq_ind_table *table)
{
    return container_of(table, struct indirection_table, ibv);
}

static inline struct counters *counters_of(struct ibv_counters *counters)
{
    return container_of(counters, struct counters, ibv);
}

void flow_install_ops(struct verbs_context *verbs);
void counters_install_ops(struct verbs_context *verbs);
void work_queue_install_ops(struct verbs_context *verbs);
