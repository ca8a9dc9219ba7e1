/* UMR: an entry that changes a key. Fast registration, windows and invalidation all use it. */
#include "card/mlx5/keys.h"
#include "card/mlx5/qp.h"

#include <stdlib.h>

#define CHOICE(bit) (1ULL << (bit))

/* The parts of a key's context that an entry's mask can choose. */
static const struct part {
    uint64_t choice;
    unsigned field;
} parts[] = {
    {CHOICE(0), FW_KEY_LENGTH},
    {CHOICE(0), FW_KEY_IS_ENDLESS},
    {CHOICE(1), FW_KEY_LOG_PAGE_SIZE},
    {CHOICE(6), FW_KEY_START},
    {CHOICE(7), FW_KEY_PD},
    {CHOICE(8), FW_KEY_PEER_MAY_FREE},
    {CHOICE(13), FW_KEY_TAG},
    {CHOICE(14), FW_KEY_QPN},
    {CHOICE(17), FW_KEY_MAY_READ_LOCALLY},
    {CHOICE(18), FW_KEY_MAY_WRITE_LOCALLY},
    {CHOICE(19), FW_KEY_MAY_READ},
    {CHOICE(20), FW_KEY_MAY_WRITE},
    {CHOICE(21), FW_KEY_MAY_ATOMIC},
    {CHOICE(23), FW_FIELD(0x0f, 1)}, /* a fence on READ responses, which are in order anyway */
    {CHOICE(29), FW_KEY_IS_FREE},
};

/* Returns a defect, or NULL. */
static const char *check_right(const struct cx5_qp *qp, const struct cx5_key *key,
                               const struct mlx5_key_change *change)
{
    const struct hca_key *entry = cx5_key_entry(key);

    if (!fw_get(key->object.context, FW_KEY_MAY_CHANGE))
        return "its context does not enable UMR";
    if (qp->shape.service != FW_KEY_CHANGER && entry->pd != qp->engine.hca.shared->pd)
        return "it is in another PD than the QP";
    if (!qp->shape.may_register &&
        (fw_get(key->object.context, FW_KEY_MODE) != FW_PIECES || change->mask & CHOICE(7)))
        return "the QP's context does not enable fast registration";
    if (change->must_be_free && entry->valid)
        return "it must be free, and is in use";
    if (change->must_be_in_use && !entry->valid)
        return "it must be in use, and is free";
    if (change->must_be_bound_here && entry->valid && entry->qpn != qp->object.number)
        return "it is not bound to this QP";
    return NULL;
}

/* Returns a defect, or NULL. */
static const char *merge(const struct cx5_key *key, uint8_t *context, const struct mlx5_send *send,
                         const uint8_t *entry)
{
    const struct hca_key *old = cx5_key_entry(key);
    uint64_t mask = send->key_change.mask, unknown = mask;

    memcpy(context, key->object.context, FW_CONTEXT_SIZE);
    fw_put(context, FW_KEY_IS_FREE, !old->valid);
    for (const struct part *part = parts; part < parts + ARRAY_SIZE(parts); part++) {
        if (mask & part->choice)
            fw_copy(context, entry + MLX5_KEY_CONTEXT_AT, part->field);
        unknown &= ~part->choice;
    }
    if (unknown)
        return "umr.mkey_mask chooses a part that is not modelled";
    if (old->valid && fw_get(context, FW_KEY_IS_FREE) && old->key != send->immediate)
        return "its low byte is not that of the key in use";
    if (!range_fits(send->key_change.offset, send->length / MLX5_UNIT, key->units))
        return "the entry's list runs past the room that the key was made with";
    return cx5_check_key_context(key->object.card, context);
}

static enum hca_status fill_list(struct cx5_qp *qp, struct cx5_key *key,
                                 const struct mlx5_send *send, const uint8_t *entry)
{
    struct cx5 *card = qp->object.card;
    struct mlx5_piece from = send->pieces[0];
    uint8_t *copy = malloc(from.length);
    enum hca_status status = HCA_SUCCESS;

    if (!copy || !cx5_key_make_list(key)) {
        cx5_diagnose(card, "there is no memory for the key's list");
        status = HCA_BIND_ERROR;
    } else if (from.is_inline) {
        memcpy(copy, entry + from.address, from.length);
    } else if (!chassis_copy(&card->chassis, &(struct hca_sge){from.address, from.length, from.key},
                             qp->engine.hca.shared->pd, copy, false)) {
        status = HCA_LOCAL_PROTECTION_ERROR;
    }
    if (!status)
        memcpy(key->list + send->key_change.offset * MLX5_UNIT, copy, from.length);
    free(copy);
    return status;
}

enum hca_status cx5_change_key(struct cx5_qp *qp, const struct mlx5_send *send,
                               const uint8_t *entry)
{
    struct cx5 *card = qp->object.card;
    struct cx5_key *key = cx5_find(card, CX5_KEY, send->immediate >> 8);
    uint8_t context[FW_CONTEXT_SIZE];
    const char *defect =
        key ? check_right(qp, key, &send->key_change) ?: merge(key, context, send, entry)
            : "there is no such key";

    if (defect) {
        cx5_diagnose(card, "key %#x cannot be changed: %s", send->immediate, defect);
        return HCA_BIND_ERROR;
    }

    enum hca_status status = send->piece_count ? fill_list(qp, key, send, entry) : HCA_SUCCESS;

    if (status)
        return status;
    memcpy(key->object.context, context, sizeof(context));
    cx5_key_apply(key);
    return HCA_SUCCESS;
}
