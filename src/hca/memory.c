#include "hca/memory.h"

#include "base/last_word.h"
#include "hca/engine.h"

/* This many bytes fit the pieces of one span, even with the smallest pages. */
#define COPY_STEP (128U << 10)

static bool append_piece(struct span *span, void *bytes, uint32_t length, struct hca_diagnosis *why)
{
    if (unlikely(!bytes || !length || span->count == HCA_MAX_PIECES))
        return hca_diagnose(why, HCA_CAUSE_UNMAPPED, 0, 0, 0);
    span->pieces[span->count++] = (struct iovec){bytes, length};
    return true;
}

static bool is_writing(const struct hca_key_use *use)
{
    return use->right & ~HCA_REMOTE_READ;
}

/* Checks a use, and appends its bytes to a span. */
static ALWAYS_INLINE bool append_from(const struct hca_key_table *table, struct span *span,
                                      const struct hca_key_use *use, uint32_t *slot_hint,
                                      struct hca_diagnosis *why)
{
    const struct hca_key *key = hca_key_check_hinted(table, use, slot_hint, why);

    if (!key)
        return false;

    const struct hca_memory *kind = hca_key_memory(table, key);
    uint64_t position = hca_key_position(key, use->address);

    if (unlikely(kind->copy))
        span->guard = kind;
    if (likely(!kind->locate))
        return append_piece(span, (void *)(uintptr_t)position, use->length, why);
    for (uint32_t left = use->length, length; left; left -= length, position += length) {
        length = left;

        void *bytes = kind->locate(kind, key, position, &length, is_writing(use));

        if (!append_piece(span, bytes, length, why))
            return false;
    }
    return true;
}

static bool append(struct hca_qp *qp, struct span *span, const struct hca_key_use *use)
{
    return append_from(qp->keys, span, use, use->right ? &qp->receive_key_slot : &qp->send_key_slot,
                       qp_diagnosis(qp));
}

static void clear(struct span *span)
{
    span->count = 0;
    span->guard = NULL;
}

bool span_of_use(struct hca_qp *qp, struct span *span, const struct hca_key_use *use)
{
    clear(span);
    return !use->length || append(qp, span, use);
}

bool span_of_list(struct hca_qp *qp, struct span *span, const struct hca_receive *list,
                  uint64_t offset, uint32_t length, uint32_t right)
{
    clear(span);
    if (likely(length && list->sge_count && offset + length <= list->sges->length))
        return append(qp, span,
                      &(struct hca_key_use){list->sges->key, list->pd, 0, right,
                                            list->sges->address + offset, length});
    for (unsigned i = 0; length && i < list->sge_count; i++) {
        const struct hca_sge *sge = &list->sges[i];

        if (offset >= sge->length) {
            offset -= sge->length;
            continue;
        }

        struct hca_key_use use = {
            .key = sge->key,
            .pd = list->pd,
            .right = right,
            .address = sge->address + offset,
            .length = MIN(sge->length - offset, length),
        };

        if (!append(qp, span, &use))
            return false;
        length -= use.length;
        offset = 0;
    }
    /* Only a guest that rewrites a request under way can get here with bytes left. */
    return !length || hca_diagnose(qp_diagnosis(qp), HCA_CAUSE_MALFORMED, 0, 0, 0);
}

bool span_of_send(struct hca_qp *qp, struct span *span, const struct hca_send *send,
                  uint32_t offset, uint32_t length, uint32_t right)
{
    if (!range_fits(offset, length, send->length) || (send->inline_data && right))
        return hca_diagnose(qp_diagnosis(qp), HCA_CAUSE_MALFORMED, 0, 0, 0);

    if (send->inline_data) {
        clear(span);
        span->pieces[span->count++] = (struct iovec){(void *)(send->inline_data + offset), length};
        return true;
    }

    struct hca_receive list = {
        .pd = qp->shared->pd, .sge_count = send->sge_count, .sges = send->sges};

    return span_of_list(qp, span, &list, offset, length, right);
}

static bool copy(const struct span *span, void *to, const void *from, size_t length,
                 struct hca_diagnosis *why)
{
    if (span->guard)
        return span->guard->copy(to, from, length) ||
               hca_diagnose(why, HCA_CAUSE_UNMAPPED, 0, 0, 0);
    memcpy(to, from, length);
    return true;
}

/* Copies between the whole of a span and a buffer. Returns the buffer's end, or NULL. */
static uint8_t *copy_all(const struct span *span, uint8_t *buffer, bool to_span,
                         struct hca_diagnosis *why)
{
    for (unsigned i = 0; i < span->count; buffer += span->pieces[i++].iov_len) {
        void *bytes = span->pieces[i].iov_base;

        if (!copy(span, to_span ? bytes : buffer, to_span ? buffer : bytes, span->pieces[i].iov_len,
                  why))
            return NULL;
    }
    return buffer;
}

bool hca_key_copy(const struct hca_key_table *table, struct hca_key_use use, void *buffer,
                  struct hca_diagnosis *why)
{
    uint64_t left = use.length;
    uint32_t slot_hint = 0;
    struct span span;

    if (left && !hca_key_check(table, &use, why))
        return false;
    for (; left && buffer; left -= use.length, use.address += use.length) {
        use.length = MIN(left, COPY_STEP);
        clear(&span);
        buffer = append_from(table, &span, &use, &slot_hint, why)
                     ? copy_all(&span, buffer, is_writing(&use), why)
                     : NULL;
    }
    return buffer;
}

bool span_steady(struct hca_qp *qp, struct span *span)
{
    if (likely(!span->guard))
        return true;

    uint8_t *bounce = qp->hca->bounce, *end = copy_all(span, bounce, false, qp_diagnosis(qp));

    if (!end)
        return false;
    assert(end - bounce <= WIRE_MAX_MTU);
    clear(span);
    span->pieces[span->count++] = (struct iovec){bounce, end - bounce};
    return true;
}

bool span_read(struct hca_qp *qp, const struct span *span, uint8_t *to)
{
    return copy_all(span, to, false, qp_diagnosis(qp));
}

bool span_fill(struct hca_qp *qp, const struct span *span, const uint8_t *from, bool ends_message)
{
    for (unsigned i = 0; i < span->count; from += span->pieces[i++].iov_len) {
        uint8_t *to = span->pieces[i].iov_base;
        size_t length = span->pieces[i].iov_len;
        bool is_last = ends_message && i + 1 == span->count;
        size_t body = length - (is_last ? last_word_size((uintptr_t)to, length) : 0);

        if (unlikely(span->guard)) {
            if (!copy(span, to, from, body, qp_diagnosis(qp)) ||
                !copy(span, to + body, from + body, length - body, qp_diagnosis(qp)))
                return false;
        } else if (is_last) {
            copy_last_word_last(to, from, length);
        } else {
            memcpy(to, from, length);
        }
    }
    return true;
}
