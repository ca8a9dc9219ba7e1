/* CREATE_MKEY: an indirect key that has its layout from the start. */
#include "verbs/mlx5/devx/devx.h"

#include "mlx5/indirect_key.h"
#include "verbs/mlx5/keys.h"

_Static_assert(1 << FW_LOG_MAX_KEY_PIECES <= INDIRECT_MAX_PIECES, "a layout has room for them");

/* The program chooses the low byte, which has no part in finding the entry. */
static void define(struct indirect_mkey *mkey, const struct fw_indirect_key *shape)
{
    struct indirect_layout layout = {.count = shape->count, .rounds = 1};
    struct hca_key *entry = mkey->entry;

    for (uint32_t i = 0; i < shape->count; i++)
        layout.pieces[i] = (struct indirect_piece){
            shape->pieces[i].address, shape->pieces[i].length, 0, shape->pieces[i].key};
    shard_enter_all(mkey->shard);
    indirect_set_layout(entry, &layout);
    entry->kind = shape->peer_may_invalidate ? HCA_KEY_FAST_REGION : HCA_KEY_REGION;
    entry->key = (entry->key & ~(uint32_t)UINT8_MAX) | shape->tag;
    entry->access = shape->access;
    entry->iova = shape->start;
    entry->length = shape->length;
    hca_key_publish(entry);
    mkey->handle = (struct mlx5dv_mkey){entry->key, entry->key};
    shard_leave(mkey->shard);
}

bool devx_create_key(struct fw_command *command)
{
    struct devx_object *object = devx_call_of(command)->object;
    struct mlx5dv_mkey_init_attr attr = {.create_flags = MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT};
    struct fw_indirect_key shape;

    if (!fw_indirect_key_decode(command, &shape) || !(attr.pd = devx_find_pd(command, shape.pd)))
        return false;
    object->kind = DEVX_KEY;
    if (!(object->key = mlx5dv_create_mkey(&attr)))
        return devx_refuse(command, "mlx5dv_create_mkey", errno);
    define(container_of(object->key, struct indirect_mkey, handle), &shape);
    return devx_accept(command, "key of index", object->key->lkey >> 8);
}
