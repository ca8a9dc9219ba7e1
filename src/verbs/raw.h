/* Raw packet QPs: what the rest of the face calls in raw/. adapter/raw/raw.h has the design. */
#pragma once

#include "verbs/context.h"

struct qp;

/* Fill in the operations of flows, counters and work queues, and say what a device offers. */
void raw_install_ops(struct verbs_context *verbs);
uint32_t raw_capabilities(struct ibv_context *context);
void raw_describe(struct ibv_context *context, struct ibv_device_attr_ex *attr);

/* Returns 0 or -EOPNOTSUPP. */
int raw_require(struct ibv_context *context);

/* Checks and copies the parts of a request that only a raw QP has. */
int raw_read_request(struct ibv_context *context, const struct ibv_qp_init_attr_ex *given,
                     struct ibv_qp_init_attr_ex *init);

/* These are for a raw QP, and need all locks. `start_engine` makes the engine's QP. */
int raw_start_qp(struct qp *qp, const struct ibv_qp_init_attr_ex *init,
                 int (*start_engine)(struct qp *qp));
int raw_check_unused(const struct qp *qp); /* returns 0 or -EBUSY */
void raw_stop_qp(struct qp *qp);
void raw_abandon_qp(struct qp *qp); /* its context is being closed */

/* The work queue that a QP stands behind, or NULL; and the other way round. */
struct ibv_wq *raw_work_queue_of(const struct qp *qp);
struct qp *raw_qp_behind(struct ibv_wq *wq);

/* A rate of 0 is no limit. The last two are for a raw QP, and need the lock. */
int raw_check_rate(const struct qp *qp, uint32_t kilobits_per_second);
void raw_set_rate(struct qp *qp, uint32_t kilobits_per_second, uint32_t burst_bytes);
uint32_t raw_rate(const struct qp *qp);
