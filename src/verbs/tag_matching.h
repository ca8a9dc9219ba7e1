/*
 * SRQs that match tags, as Documentation/tag_matching.md of rdma-core describes them. Their QPs
 * have a face of their own, which chooses a receive by a message's header, and whose only requests
 * are the READ and the final message of each rendezvous. The first such SRQ unites the shards.
 */
#pragma once

#include "verbs/context.h"

struct qp;
struct srq;

void tag_matching_install_ops(struct verbs_context *verbs);
void tag_matching_describe(struct ibv_device_attr_ex *attr);

/* Returns 0 or a negative errno. */
int tag_matching_check_request(const struct ibv_srq_init_attr_ex *init);

/* These take the lock. Starting returns 0 or -ENOMEM. */
int tag_matching_start(struct srq *srq, const struct ibv_srq_init_attr_ex *init);
void tag_matching_stop(struct srq *srq);

/* These are for a QP on such an SRQ, and need the lock. */
int tag_matching_start_qp(struct qp *qp, int (*start_engine)(struct qp *qp));
void tag_matching_empty_qp(struct qp *qp);
