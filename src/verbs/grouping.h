/*
 * Which shard the queues are on. QPs, CQs and SRQs that use each other form a *group*, and one lock
 * must cover a group. A queue that nothing uses can be on any shard, and is on the first at first.
 * Where a new QP joins the groups of two shards, the adapter's shards are united.
 *
 * These functions need all locks.
 */
#pragma once

#include "verbs/qp.h"

/* Sets the shard of a new QP, and brings its CQs and its SRQ under the same lock. */
void group_place_qp(struct qp *qp);

/* Brings a CQ under a shard's lock. */
void group_take_cq(struct shard *shard, struct cq *cq);
