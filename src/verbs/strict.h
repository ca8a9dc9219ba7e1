/*
 * --strict, --replay and ThreadSanitizer all *observe* the program's calls. The files in strict/ do
 * that, and this is what the rest of the face calls in them. strict/inside.h has the design.
 */
#pragma once

#include "base/checkers.h"
#include "verbs/context.h"

struct cq;
struct cq_entry;
struct qp;
struct receive_queue;
struct receive_slot;

static inline bool is_strict(void)
{
    return unlikely(process_settings()->strict);
}

/* Whether each request gets a note. The process then has one shard. */
static inline bool is_tracking(void)
{
    return is_strict() || unlikely(*process_settings()->replay);
}

static inline bool is_observed(void)
{
    return is_tracking() || has_race_checker();
}

/* objects.c. These two do nothing without --strict. `kind` must be a constant. Returns `object`. */
void *strict_made(const char *kind, void *object);
void strict_gone(const void *object);

/* face.c: reads the files of the settings, and gives a face that does what `plain` does, and more.
 */
const struct adapter_face *strict_face(const struct adapter_face *plain);

/* calls.c */
void strict_install_ops(struct verbs_context *verbs);
void strict_install_batch_ops(struct ibv_qp_ex *ex);

/* With --strict, spoils the fields of a failed completion that the specification leaves open. */
void strict_scramble(struct ibv_wc *wc);

/* The rest need the shard's lock. */

/* Returns 0 or -ENOMEM. Emptying comes before the QP's CQs are purged. */
int strict_start_qp(struct qp *qp);
void strict_before_destroy(struct qp *qp);
void strict_empty_qp(struct qp *qp);
void strict_channel_ends(struct hca_qp *engine); /* one of a DC QP's */

/* What a slot of an observed receive queue has at its end. */
size_t strict_receive_room(void);
void strict_receive_posted(struct receive_queue *queue, struct receive_slot *slot);
void strict_empty_receives(struct receive_queue *queue);

/* For an observed CQ: the program has polled the entry. */
void strict_entry_taken(struct cq *cq, const struct cq_entry *entry);

/* The adapter can no longer write through a key. */
void strict_key_ends(const struct hca_key *key);
