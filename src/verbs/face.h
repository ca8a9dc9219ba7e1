/* How the engine reaches the verbs face's queues. */
#pragma once

#include "hca/qp.h"

struct cq;

/* Adds a completion. Returns the entry, whose queue the caller sets; or NULL, if it is lost. */
struct cq_entry *face_deliver(struct cq *cq, struct hca_qp *engine, uint64_t id,
                              const struct hca_completion *completion);

/* Frees the slot of a receive that a QP claimed and will not complete. Needs the shard's lock. */
void face_abandon_receive(struct hca_qp *engine, uint32_t srq_number, uint32_t index);
