#include "hca/memory.h"

#include "base/last_word.h"
#include "hca/engine.h"

static bool append_piece(struct hca_qp *qp, struct span *span, void *bytes, uint32_t length)
{
    if (unlikely(!bytes || !length || span->count == HCA_MAX_PIECES))
        return hca_diagnose(qp_diagnosis(qp), HCA_CAUSE_UNMAPPED, 0, 0, 0);
    span->pieces[span->count++] = (struct iovec){bytes, length};
    return true;
}

static bool append_pages(struct hca_qp *qp, struct span *span, const struct hca_key *key,
                         uint64_t position, const struct hca_key_use *use)
{
    bool writing = use->right & ~HCA_REMOTE_READ;

    for (uint32_t left = use->length, length; left; left -= length, position += length) {
        length = left;

        void *bytes = qp->hca->face->translate(qp->hca, key, position, &length, writing);

        if (!append_piece(qp, span, bytes, length))
            return false;
    }
    return true;
}

static bool append(struct hca_qp *qp, struct span *span, const struct hca_key_use *use)
{
    struct hca *hca = qp->hca;
    const struct hca_key *key = hca_key_check(&hca->keys, use, qp_diagnosis(qp));

    if (!key)
        return false;

    uint64_t position = key->base + (use->address - key->iova);

    span->guarded |= key->backing & HCA_BACKING_GUARDED;
    if (unlikely(key->backing & HCA_BACKING_PAGED))
        return append_pages(qp, span, key, position, use);
    return append_piece(qp, span, (void *)(uintptr_t)position, use->length);
}

static void clear(struct span *span)
{
    span->count = 0;
    span->guarded = false;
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

static bool copy_guarded(struct hca_qp *qp, void *to, const void *from, size_t length)
{
    return qp->hca->face->copy_guarded(qp->hca, to, from, length) ||
           hca_diagnose(qp_diagnosis(qp), HCA_CAUSE_UNMAPPED, 0, 0, 0);
}

bool span_steady(struct hca_qp *qp, struct span *span)
{
    size_t length = 0;

    if (likely(!span->guarded))
        return true;
    for (unsigned i = 0; i < span->count; length += span->pieces[i++].iov_len)
        if (!copy_guarded(qp, qp->hca->bounce + length, span->pieces[i].iov_base,
                          span->pieces[i].iov_len))
            return false;
    clear(span);
    span->pieces[span->count++] = (struct iovec){qp->hca->bounce, length};
    return true;
}

bool span_fill(struct hca_qp *qp, const struct span *span, const uint8_t *from, bool ends_message)
{
    for (unsigned i = 0; i < span->count; from += span->pieces[i++].iov_len) {
        uint8_t *to = span->pieces[i].iov_base;
        size_t length = span->pieces[i].iov_len;
        bool is_last = ends_message && i + 1 == span->count;
        size_t body = length - (is_last ? last_word_size((uintptr_t)to, length) : 0);

        if (unlikely(span->guarded)) {
            if (!copy_guarded(qp, to, from, body) ||
                !copy_guarded(qp, to + body, from + body, length - body))
                return false;
        } else if (is_last) {
            copy_last_word_last(to, from, length);
        } else {
            memcpy(to, from, length);
        }
    }
    return true;
}
