/* Queue pairs, as the verbs face keeps them. */
#pragma once

#include "verbs/raw.h"
#include "verbs/srq.h"

/* The requests between ibv_wr_start and ibv_wr_complete. */
struct send_batch {
    struct lock lock; /* taken before the shard's */
    uint32_t first, count;
    int error;
    bool changes_keys;
};

/* For an XRC receive QP this is only one of its handles, and `engine` is unused. */
struct qp {
    union {
        struct ibv_qp ibv;
        struct ibv_qp_ex ex;
    };
    /* Later releases of verbs.h add operations here. */
    void *later_operations[4];

    struct shard *_Atomic shard;
    enum hca_qp_type type;
    bool is_extended;
    bool has_logged_error;
    bool has_explained_full;
    bool is_found; /* see grouping.c */
    struct send_queue sends;
    struct receive_queue receives; /* its own, if it has one */
    struct send_batch batch;
    struct shard_qp engine;

    struct handle handle;
    struct cq_user send_cq_use, receive_cq_use;
    struct list node;        /* among all of the process */
    struct tracker *tracker; /* see strict/inside.h */
    struct async_source events;
    struct xrcd *xrcd;
    struct xrc_handle xrc;
    struct exposed_qp *exposed; /* see mlx5/inside.h */
    struct dc *dc;              /* see mlx5/dc/dc.h */
    struct mlx5_batch *mlx5_batch;
    struct raw_part *raw;         /* see raw/inside.h */
    struct matching_qp *matching; /* see tags/face.c */
    uint16_t receives_completed;  /* counted only with --mlx5 */
};

#define qp_refuse(qp, error, format, ...)                                                          \
    refuse(error, "QP %#x: " format, (qp)->ibv.qp_num, ##__VA_ARGS__)

static inline struct qp *qp_of(struct ibv_qp *qp)
{
    return container_of(qp, struct qp, ibv);
}

static inline int qp_check(struct ibv_qp *qp)
{
    return handle_check(qp_of(qp)->handle, qp, "QP");
}

/* All of the process's, by their `node`. It needs the first shard's lock. */
extern struct list all_qps;

/* With the lock, which it may release for a while. NULL if an XRC QP's process does not answer. */
struct shard_qp *qp_engine(struct qp *qp);

/* With the lock: empties its queues and CQs, just before a reset or its destruction. */
void qp_empty(struct qp *qp);

/* Gives a new QP the ibv_wr_* calls, if it has a send queue. */
void qp_extend(struct qp *qp);

struct ibv_qp_cap qp_capacities(const struct qp *qp);

/* From the engine's terms to those of verbs.h. Returns the flags that stand for `mask`. */
unsigned qp_attributes_to_ibv(const struct hca_qp_attributes *values, uint32_t mask,
                              struct ibv_qp_attr *attr);

/* Checks a request for a QP, and copies it with zeroes for what its comp_mask leaves out. */
int qp_read_request(struct ibv_context *context, const struct ibv_qp_init_attr_ex *given,
                    struct ibv_qp_init_attr_ex *init, enum hca_qp_type *type);
