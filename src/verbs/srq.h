/* Shared receive queues, plain, XRC, and those that match tags. */
#pragma once

#include "verbs/cq.h"
#include "verbs/tag_matching.h"

struct srq {
    struct ibv_srq ibv;
    struct shard *_Atomic shard;
    struct async_source events;
    struct receive_queue receives;
    uint32_t limit;    /* 0 when it is not armed */
    atomic_uint users; /* QPs */
    struct queue_gauges *gauges;
    struct handle handle;
    struct exposed_srq *exposed; /* see mlx5/inside.h */
    uint64_t found_by;           /* see grouping.c */

    struct tag_list *tags; /* see tags/inside.h */

    /* Only an XRC SRQ has these. */
    struct xrcd *xrcd;
    struct cq *cq;
    uint32_t number;
};

static inline struct srq *srq_of(struct ibv_srq *srq)
{
    return container_of(srq, struct srq, ibv);
}

static inline int srq_check(struct ibv_srq *srq)
{
    return handle_check(srq_of(srq)->handle, srq, "SRQ");
}

/* Takes the oldest receive, or NULL. May raise the limit event. Needs the SRQ's lock. */
const struct hca_receive *srq_claim(struct srq *srq);
