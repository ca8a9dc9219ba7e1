/* From keys and addresses to bytes. A failed call leaves the reason in the QP's diagnosis. */
#pragma once

#include "hca/qp.h"

/* Registered memory that has passed its checks. Good until the engine next returns. */
struct span {
    unsigned count;
    const struct hca_memory *guard; /* the kind whose `copy` must be used, or NULL */
    struct iovec pieces[HCA_MAX_PIECES];
};

/* Maps what a use names. An empty use succeeds whatever its key (C9-88, in rxe's check_rkey()). */
bool span_of_use(struct hca_qp *qp, struct span *span, const struct hca_key_use *use);

/* Maps part of a gather or scatter list, which must be long enough. */
bool span_of_list(struct hca_qp *qp, struct span *span, const struct hca_receive *list,
                  uint64_t offset, uint32_t length, uint32_t right);

/* Maps part of a send request's own data, inline or not. */
bool span_of_send(struct hca_qp *qp, struct span *span, const struct hca_send *send,
                  uint32_t offset, uint32_t length, uint32_t right);

/* Makes a span of at most one MTU safe for a link to read: guarded memory is copied first. */
bool span_steady(struct hca_qp *qp, struct span *span);

/* Copies the whole of a span out. */
bool span_read(struct hca_qp *qp, const struct span *span, uint8_t *to);

/* Fills a span. If that ends a message, its last word is placed last: programs spin on it. */
bool span_fill(struct hca_qp *qp, const struct span *span, const uint8_t *from, bool ends_message);
