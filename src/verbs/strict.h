/* --strict: as awkward as the specification allows, so that latent bugs show. */
#pragma once

#include "verbs/context.h"

#define SITE_FRAMES 10

/* Where the program made a call: return addresses, ours among them. */
struct site {
    void *frames[SITE_FRAMES];
};

static inline bool is_strict(void)
{
    return unlikely(process_settings()->strict);
}

/* strict.c: findings, and the objects that are alive. */

void site_take(struct site *site);

/* Prints a finding, and counts it for the exit status. */
void strict_report(const struct site *site, const char *format, ...) PRINTF_LIKE(2, 3);

/* These two do nothing without --strict. `kind` must be a constant string. Returns `object`. */
void *strict_made(const char *kind, void *object);
void strict_gone(const void *object);

/*
 * After an access to registered memory has failed, reports the regions that are partly unmapped.
 * `key` is 0, or names a region that is known to be so.
 */
void strict_report_unmapped(uint32_t key);

/* strict_queues.c: late sends, arming, and failed completions. */

struct qp;

/* A face that does what `plain` does, and holds sends back. */
const struct adapter_face *strict_face(const struct adapter_face *plain);
void strict_install_ops(struct verbs_context *verbs);

/* When a QP's queues are emptied. Needs the shard's lock. */
void strict_forget_qp(struct qp *qp);

/* With --strict, spoils the fields of a failed completion that the specification leaves open. */
void strict_scramble(struct ibv_wc *wc);
