#include "mlx5/indirect_key.h"

#include "mlx5/key.h"
#include "mlx5/queues.h"

static const char *find_defect(const uint8_t *in)
{
    static const struct fw_unmodelled unmodelled[] = {
        FW_UNMODELLED(0x48, 24, "choosing a key's number"),
        FW_UNMODELLED(0x60, 1, "paging on demand"),
        FW_UNMODELLED(0x81, 1, "a key that starts free"),
        FW_UNMODELLED(0x83, 3, "a key for the card's own memory"),
        FW_UNMODELLED(0xe0, 1, "a key for all addresses"),
        FW_UNMODELLED(0xe1, 1, "a key with signatures"),
        {0},
    };
    const uint8_t *context = in + FW_CONTEXT_AT;

    if (fw_get(context, FW_KEY_MODE) < FW_PIECES)
        return "only a KLM or KSM key is modelled here";
    if (fw_get(context, FW_KEY_QPN) != 0xffffff)
        return "a key for one QP is not modelled, so its qpn must be 0xffffff";
    if (!fw_get(context, FW_KEY_MAY_READ_LOCALLY))
        return "a key without local read access is not modelled";
    if (fw_get(context, FW_KEY_LENGTH) > UINT64_MAX - fw_get(context, FW_KEY_START))
        return "it ends beyond the last address";
    return fw_find_unmodelled(unmodelled, in);
}

bool fw_indirect_key_decode(struct fw_command *command, struct fw_indirect_key *key)
{
    const uint8_t *context = command->in + FW_CONTEXT_AT;
    uint64_t total = 0;

    *key = (struct fw_indirect_key){
        .start = fw_get(context, FW_KEY_START),
        .length = fw_get(context, FW_KEY_LENGTH),
        .pd = fw_get(context, FW_KEY_PD),
        .count = fw_get(command->in, FW_KEY_UNITS_GIVEN),
        .tag = fw_get(context, FW_KEY_TAG),
        .access = fw_key_access(context),
        .peer_may_invalidate = fw_get(context, FW_KEY_PEER_MAY_FREE),
    };
    if (!fw_check(command, find_defect(command->in)))
        return false;
    if (key->count > ARRAY_SIZE(key->pieces))
        return fw_refuse(command, FW_EXCEEDS_LIMIT, "it has %u pieces, and a key up to %zu",
                         key->count, ARRAY_SIZE(key->pieces));
    if (!fw_check_list(command, FW_LIST_AT, key->count, MLX5_UNIT))
        return false;
    for (size_t i = 0; i < key->count; i++) {
        key->pieces[i] = mlx5_pointer_decode(command->in + FW_LIST_AT + i * MLX5_UNIT);
        if (fw_get(context, FW_KEY_MODE) == FW_PIECES_OF_ONE_SIZE)
            key->pieces[i].length = 1U << fw_get(context, FW_KEY_LOG_PAGE_SIZE);
        total += key->pieces[i].length;
    }
    return fw_check(command, key->length > total ? "it is longer than its pieces" : NULL);
}
