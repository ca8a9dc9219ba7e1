/* How the engine reaches the verbs face's queues. */
#pragma once

#include "hca/qp.h"

/* Frees the slot of a receive that a QP claimed and will not complete. Needs the shard's lock. */
void face_abandon_receive(struct hca_qp *engine, uint32_t srq_number, uint32_t index);
