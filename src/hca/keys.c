#include "hca/keys.h"

#include "hca/engine.h"

/* A Feistel network over two halves of 12 bits. */
static uint32_t mix(uint32_t half, uint32_t round_key)
{
    return (half + 1) * round_key >> 20;
}

uint32_t hca_key_slot(const struct hca_key_table *table, uint32_t key)
{
    const uint32_t *rounds = table->cipher.rounds;
    uint32_t high = key >> 20, low = key >> 8 & 0xfff;

    high ^= mix(low, rounds[0]);
    low ^= mix(high, rounds[1]);
    high ^= mix(low, rounds[2]);
    low ^= mix(high, rounds[3]);
    return (high << 12 | low) & (table->count - 1);
}

uint32_t hca_key_for_slot(const struct hca_key_table *table, uint32_t slot, uint8_t tag)
{
    const uint32_t *rounds = table->cipher.rounds;
    uint32_t high = slot >> 12, low = slot & 0xfff;

    low ^= mix(high, rounds[3]);
    high ^= mix(low, rounds[2]);
    low ^= mix(high, rounds[1]);
    high ^= mix(low, rounds[0]);
    return high << 20 | low << 8 | tag;
}

static struct hca_key *entry_of(const struct hca_key_table *table, uint32_t key)
{
    return table->count ? &table->entries[hca_key_slot(table, key)] : NULL;
}

static bool is_valid(const struct hca_key *entry)
{
    return atomic_load_explicit(&entry->valid, memory_order_acquire);
}

static bool is_window(const struct hca_key *entry)
{
    return entry->kind >= HCA_KEY_WINDOW_1;
}

static uint32_t local_key(const struct hca_key *entry)
{
    return entry->key ^ entry->local_flip;
}

static ALWAYS_INLINE bool refuse_key(const struct hca_key *entry, const struct hca_key_use *use,
                                     struct hca_diagnosis *why)
{
    if (!entry || (entry->key != use->key && local_key(entry) != use->key))
        return hca_diagnose(why, HCA_CAUSE_UNKNOWN_KEY, use->key, 0, 0);
    if (entry->kind == HCA_KEY_FREE && entry->length)
        return hca_diagnose(why, HCA_CAUSE_DEREGISTERED, use->key, 0, 0);
    return hca_diagnose(why, is_valid(entry) ? HCA_CAUSE_OTHER_KEY : HCA_CAUSE_UNKNOWN_KEY,
                        use->key, use->right & HCA_PEER_ACCESS, 0);
}

static ALWAYS_INLINE bool permits(const struct hca_key *entry, const struct hca_key_use *use,
                                  struct hca_diagnosis *why)
{
    /* A window has no local key. The checks match rxe's lookup_mr() and rxe_lookup_mw(). */
    if (!entry || !is_valid(entry) ||
        (use->right & HCA_PEER_ACCESS ? entry->key != use->key
                                      : local_key(entry) != use->key || is_window(entry)))
        return refuse_key(entry, use, why);
    if (entry->pd != use->pd)
        return hca_diagnose(why, HCA_CAUSE_WRONG_PD, use->key, 0, 0);
    if (entry->kind == HCA_KEY_WINDOW_2 && entry->qpn != use->qpn)
        return hca_diagnose(why, HCA_CAUSE_WINDOW_ELSEWHERE, use->key, entry->qpn, 0);
    if (use->right & ~entry->access)
        return hca_diagnose(why, HCA_CAUSE_REGION_RIGHT, use->key, use->right & ~entry->access, 0);
    if (use->address < entry->iova)
        return hca_diagnose(why, HCA_CAUSE_BEFORE_REGION, use->key, entry->iova - use->address,
                            use->length);
    if (!range_fits(use->address - entry->iova, use->length, entry->length))
        return hca_diagnose(why, HCA_CAUSE_PAST_REGION, use->key,
                            use->address - entry->iova + use->length - entry->length, use->length);
    return true;
}

OUT_OF_LINE const struct hca_key *hca_key_check(const struct hca_key_table *table,
                                                const struct hca_key_use *use,
                                                struct hca_diagnosis *why)
{
    const struct hca_key *entry = entry_of(table, use->key);

    return permits(entry, use, why) ? entry : NULL;
}

/* A key's slot depends only on its top 24 bits. */
ALWAYS_INLINE const struct hca_key *hca_key_check_hinted(const struct hca_key_table *table,
                                                         const struct hca_key_use *use,
                                                         uint32_t *slot, struct hca_diagnosis *why)
{
    if (unlikely(*slot >= table->count || (table->entries[*slot].key ^ use->key) >> 8)) {
        if (!table->count) {
            refuse_key(NULL, use, why);
            return NULL;
        }
        *slot = hca_key_slot(table, use->key);
    }

    const struct hca_key *entry = &table->entries[*slot];

    return likely(permits(entry, use, why)) ? entry : NULL;
}

void hca_key_withdraw(struct hca *hca, struct hca_key *entry)
{
    if (!is_valid(entry))
        return;
    atomic_store(&entry->valid, false);
    if (is_window(entry) && entry->region < hca->keys.count) {
        assert(hca->keys.entries[entry->region].windows);
        hca->keys.entries[entry->region].windows--;
    }
    if (hca->link->revoke)
        hca->link->revoke(hca, entry->key, 0);
}

void hca_keys_forget_qp(struct hca_qp *qp)
{
    const struct hca_key_table *table = qp->keys;

    for (uint32_t slot = qp->first_window; slot < qp->windows_end; slot++) {
        struct hca_key *entry = &table->entries[slot];

        if (entry->kind == HCA_KEY_WINDOW_2 && entry->qpn == qp->shared->qpn)
            hca_key_withdraw(qp->hca, entry);
    }
    qp->windows_end = 0;
}

/*
 * Only a fast region without windows, or a type 2 window, can be invalidated. See
 * rxe_invalidate_mr(), and o10-37.2.26 in rxe_check_invalidate_mw().
 */
bool hca_key_invalidate(struct hca_qp *qp, uint32_t pd, uint32_t key)
{
    struct hca_key *entry = entry_of(qp->keys, key);
    struct hca_diagnosis *why = qp_diagnosis(qp);

    if (!entry || entry->kind == HCA_KEY_FREE || (is_valid(entry) && entry->key != key))
        return hca_diagnose(why, HCA_CAUSE_UNKNOWN_KEY, key, 0, 0);
    if (entry->pd != pd)
        return hca_diagnose(why, HCA_CAUSE_WRONG_PD, key, 0, 0);
    if ((entry->kind != HCA_KEY_FAST_REGION && entry->kind != HCA_KEY_WINDOW_2) || entry->windows)
        return hca_diagnose(why, HCA_CAUSE_NOT_INVALIDATABLE, key, 0, 0);
    if (entry->kind == HCA_KEY_WINDOW_2 && is_valid(entry) && entry->qpn != qp->shared->qpn)
        return hca_diagnose(why, HCA_CAUSE_WINDOW_ELSEWHERE, key, entry->qpn, 0);
    hca_key_withdraw(qp->hca, entry);
    return true;
}

/*
 * The window must be in the QP's PD (C10-72). Type 1 cannot be zero-based (o10-36.2.2). Type 2 must
 * be unbound (o10-37.2.30), and its new range not empty (o10-37.2.40). See rxe_check_bind_mw().
 */
static bool may_bind(struct hca_qp *qp, const struct hca_key *window, const struct hca_bind *bind)
{
    if (!window || !is_window(window) || bind->new_key >> 8 != window->key >> 8)
        return hca_diagnose(qp_diagnosis(qp), HCA_CAUSE_UNKNOWN_KEY, bind->new_key, 0, 0);
    if (window->pd != qp->shared->pd)
        return hca_diagnose(qp_diagnosis(qp), HCA_CAUSE_WRONG_PD, bind->window_key, 0, 0);
    if (window->kind == HCA_KEY_WINDOW_2 ? is_valid(window) || !bind->length
                                         : bind->access & HCA_ZERO_BASED)
        return hca_diagnose(qp_diagnosis(qp), HCA_CAUSE_BAD_BIND, bind->window_key, 0, 0);
    return true;
}

/*
 * The region must allow binding (C10-73), allow local writes if the window allows remote ones
 * (C10-74), and contain the window (C10-75). See rxe_check_bind_mw().
 */
bool hca_key_bind(struct hca_qp *qp, const struct hca_bind *bind)
{
    struct hca_key_table *table = qp->keys;
    struct hca_key *window = entry_of(table, bind->window_key);
    bool grants_writing = bind->access & (HCA_REMOTE_WRITE | HCA_REMOTE_ATOMIC);
    struct hca_key_use use = {
        .key = bind->region_key,
        .pd = qp->shared->pd,
        .right = HCA_MAY_BIND | (grants_writing ? HCA_LOCAL_WRITE : 0),
        .address = bind->address,
        .length = bind->length,
    };
    struct hca_key *region = entry_of(table, bind->region_key);

    if (!may_bind(qp, window, bind) || (bind->length && !permits(region, &use, qp_diagnosis(qp))))
        return false;

    hca_key_withdraw(qp->hca, window);
    window->key = bind->new_key;
    if (!bind->length)
        return true; /* how a type 1 window is unbound */

    window->memory = region->memory;
    window->is_shared = region->is_shared;
    window->handle = region->handle;
    window->access = bind->access & HCA_REMOTE_ACCESS;
    window->qpn = qp->shared->qpn;
    window->region = region - table->entries;
    window->iova = bind->access & HCA_ZERO_BASED ? 0 : bind->address;
    window->length = bind->length;
    window->base = hca_key_position(region, bind->address);
    region->windows++;
    if (window->kind == HCA_KEY_WINDOW_2) {
        uint32_t slot = window - table->entries;

        qp->first_window = qp->windows_end ? MIN(qp->first_window, slot) : slot;
        qp->windows_end = MAX(qp->windows_end, slot + 1);
    }
    hca_key_publish(window);
    return true;
}
