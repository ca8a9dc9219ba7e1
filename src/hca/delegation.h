/*
 * A direct copy is a system call, and takes many times as long as a packet does. So while the
 * target polls, a WRITE or READ of one packet is *delegated*: sent as that packet, although it
 * could be copied. If the target then does not execute it soon, the requester *recalls* all that is
 * outstanding, and starts again with direct copies. So a target that is stopped still serves them.
 *
 * The two sides settle who executes a request by atomic changes of the target's sequence word:
 *
 *   BUSY       The target is executing the request. The requester cannot just recall it.
 *   DOUBTED    With BUSY: the requester is finding out how far the target has come. If that has
 *              stopped, the requester finishes for it. If it runs, it removes the flag.
 *   RECALLED   The target drops all requests, and removes the flag at the last recalled packet.
 *
 * tests/models/delegation.pml checks that each WRITE lands once, and in order.
 */
#pragma once

#include "hca/engine.h"

/* Whether the target executes a request of this kind only after an atomic change of the word. */
static inline bool is_delegable(const struct hca_qp *qp, bool is_write_or_read, uint32_t length)
{
    return is_write_or_read && qp->type == HCA_RC && fills_one_packet(qp, length);
}

/* The requester's side. These are for a request that may be copied directly, and is next. */

/* Whether to delegate it. The quick form is false if the owner would have to be asked. */
bool delegation_is_granted(const struct hca_qp *qp, const struct hca_send *send);
bool delegation_is_chosen(struct hca_qp *qp, const struct hca_send *send);
void delegation_note_sent(struct hca_qp *qp);

/* Completes what the target has executed, and recalls the rest. False if it is in the way. */
bool delegation_recall(struct hca_qp *qp);

/* After DELEGATION_PATIENCE without an answer. */
void delegation_expire(struct hca_qp *qp, uint64_t now);

/* The target's side. */

/*
 * Loads the sequence word, before the general code takes a request in. Returns false if the request
 * has been recalled. A request that may have been delegated is BUSY until the word is next stored.
 */
bool delegation_admits(struct hca_qp *qp, const struct wire_packet *packet, uint64_t *sequence);

/* Each moves the word on past a request that has passed its checks, or returns false. */
bool delegation_take_write(struct hca_qp *qp, uint64_t sequence, uint8_t *to, const uint8_t *from,
                           uint32_t length);
bool delegation_take_read(struct hca_qp *qp, uint64_t sequence);

/* Drops the responses to READs that the requester has read again, and so no longer waits for. */
void delegation_drop_reread(struct hca_qp *qp);

static inline void delegation_forget_answered(struct hca_qp *qp)
{
    if (unlikely(atomic_load_explicit(&qp->shared->last_reread, memory_order_relaxed)))
        delegation_drop_reread(qp);
}
