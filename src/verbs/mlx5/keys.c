#include "verbs/mlx5/keys.h"

#include <stdlib.h>

enum { MAY_INVALIDATE_REMOTELY = 1 << 4 }; /* older headers lack it */

static int check_request(const struct mlx5dv_mkey_init_attr *attr)
{
    if (require_mlx5())
        return -EOPNOTSUPP;
    if ((attr->create_flags & ~MAY_INVALIDATE_REMOTELY) != MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT)
        return refuse(EOPNOTSUPP, "a key is indirect, with no signature, encryption or tag");
    if (attr->max_entries > INDIRECT_MAX_PIECES)
        return refuse(EOPNOTSUPP, "an indirect key has up to %d entries", INDIRECT_MAX_PIECES);
    return pd_check(attr->pd) ? -EINVAL : 0;
}

static int take_entry(struct indirect_mkey *mkey)
{
    struct hca_key *entry = mkey->entry = shard_key_create(mkey->shard, HCA_KEY_FAST_REGION);

    if (!entry)
        return -ENOMEM;
    if (indirect_start(&mkey->shard->hca.keys, entry, is_strict())) {
        shard_key_destroy(mkey->shard, entry);
        return -ENOMEM;
    }
    entry->pd = pd_of(mkey->pd)->number;
    mkey->handle = (struct mlx5dv_mkey){entry->key, entry->key};
    pd_of(mkey->pd)->users++;
    return 0;
}

EXPORT struct mlx5dv_mkey *mlx5dv_create_mkey(struct mlx5dv_mkey_init_attr *attr)
{
    int error = check_request(attr);
    struct indirect_mkey *mkey = error ? fail_null(-error) : calloc(1, sizeof(*mkey));

    if (!mkey)
        return NULL;
    mkey->pd = attr->pd;
    mkey->max_entries = ALIGN_UP(attr->max_entries, MLX5_BLOCK / MLX5_UNIT);
    mkey->shard = verb_open_all();
    error = mkey->shard ? verb_leave(mkey->shard, take_entry(mkey)) : -errno;
    if (error) {
        free(mkey);
        return fail_null(-error);
    }
    attr->max_entries = mkey->max_entries;
    return &mkey->handle;
}

EXPORT int mlx5dv_destroy_mkey(struct mlx5dv_mkey *handle)
{
    struct indirect_mkey *mkey = container_of(handle, struct indirect_mkey, handle);

    if (!mkey->shard->is_inherited) {
        shard_enter_all(mkey->shard);
        shard_take_in(mkey->shard);
        indirect_end(mkey->entry);
        shard_key_destroy(mkey->shard, mkey->entry);
        shard_leave(mkey->shard);
    }
    pd_of(mkey->pd)->users--;
    free(mkey);
    return 0;
}

/* The stock function would read our key as one of its own. */
EXPORT int check_signature(void) __asm__("_mlx5dv_mkey_check");

int check_signature(void)
{
    return verb_result(refuse(EINVAL, "the key has no signature to check"));
}

enum hca_status key_change_execute(struct qp *qp, const struct key_change *change)
{
    struct hca *hca = &qp->shard->hca;
    struct hca_key *entry = &hca->keys.entries[hca_key_slot(&hca->keys, change->key)];
    struct hca_diagnosis *why = &qp->engine.hca.shared->diagnosis;

    if (entry->kind != HCA_KEY_FAST_REGION || entry->key != change->key) {
        hca_diagnose(why, HCA_CAUSE_UNKNOWN_KEY, change->key, 0, 0);
    } else if (entry->pd != qp->engine.hca.shared->pd) {
        hca_diagnose(why, HCA_CAUSE_WRONG_PD, change->key, 0, 0);
    } else if (change->needs_free_key && entry->valid) {
        hca_diagnose(why, HCA_CAUSE_BAD_BIND, change->key, 0, 0);
        log_error("QP %#x: key %#x has a layout already: invalidate it first", qp->ibv.qp_num,
                  change->key);
        qp->has_logged_error = true;
    } else {
        strict_key_ends(entry);
        hca_key_withdraw(hca, entry);
        if (change->has_access)
            entry->access = change->access;
        if (change->has_layout)
            indirect_set_layout(entry, &change->layout);
        hca_key_publish(entry);
        return HCA_SUCCESS;
    }
    return HCA_BIND_ERROR;
}
