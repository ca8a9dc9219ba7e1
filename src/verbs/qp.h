/* Queue pairs, as the verbs face keeps them. */
#pragma once

#include "verbs/srq.h"

/* The requests between ibv_wr_start and ibv_wr_complete. */
struct send_batch {
    struct lock lock; /* taken before the host's */
    uint32_t first, count;
    int error;
};

/*
 * What a program holds is a handle. Most QPs have one, the struct that embeds `engine`. An XRC
 * receive QP gets more from ibv_open_qp, and lives until the last in its own process is destroyed.
 */
struct qp {
    union {
        struct ibv_qp ibv;
        struct ibv_qp_ex ex;
    };
    /* Later releases of verbs.h add operations here. */
    void *later_operations[8];

    struct host *host;
    enum hca_qp_type type;
    bool is_extended;
    bool has_logged_error;
    bool has_explained_full;
    bool lacks_atomics; /* by the profile */
    struct send_queue sends;
    struct receive_queue receives; /* its own, if it has one */
    struct send_batch batch;
    struct host_qp engine;

    struct cq_user send_cq_use, receive_cq_use;
    struct list node;        /* among all handles of the process */
    struct late_sends *late; /* see strict_queues.c */
    struct async_source events;
    struct xrcd *xrcd;
    struct qp *owner;    /* the handle that embeds the QP; NULL if another process has it */
    struct list handles; /* of an owner: those not destroyed, itself among them */
    struct list handle_node;
    atomic_uint
        references; /* to an owner: a handle lets go only once its events are acknowledged */
};

#define qp_refuse(qp, error, format, ...)                                                          \
    refuse(error, "QP %#x: " format, (qp)->ibv.qp_num, ##__VA_ARGS__)

static inline struct qp *qp_of(struct ibv_qp *qp)
{
    return container_of(qp, struct qp, ibv);
}

/* With the lock: the QP behind a handle, or NULL if it has ended with another process. */
struct host_qp *qp_engine(const struct qp *qp);

/* With the lock: empties an owner's queues and CQs, just before a reset or its destruction. */
void qp_empty(struct qp *qp);

struct ibv_qp_cap qp_capacities(const struct qp *qp);

/* Checks a request for a QP, and copies it with zeroes for what its comp_mask leaves out. */
int qp_read_request(const struct host *host, struct ibv_context *context,
                    const struct ibv_qp_init_attr_ex *given, struct ibv_qp_init_attr_ex *init,
                    enum hca_qp_type *type);
