#include "mlx5/indirect_key.h"

#include "hca/published.h"
#include "mlx5/queues.h"

enum {
    MAY_ATOMIC = FW_FIELD(0x11, 1),
    MAY_WRITE = FW_FIELD(0x12, 1),
    MAY_READ = FW_FIELD(0x13, 1),
    MAY_WRITE_LOCALLY = FW_FIELD(0x14, 1),
    MAY_READ_LOCALLY = FW_FIELD(0x15, 1),
    MODE = FW_FIELD(0x16, 2),
    QPN = FW_FIELD(0x20, 24),
    TAG = FW_FIELD(0x38, 8),
    PEER_MAY_INVALIDATE = FW_FIELD(0x67, 1),
    PD = FW_FIELD(0x68, 24),
    START = FW_FIELD(0x80, 64),
    LENGTH = FW_FIELD(0xc0, 64),
    LOG_PIECE_SIZE = FW_FIELD(0x1db, 5),
};

enum { COUNT = FW_FIELD(0x300, 32) }; /* in the command */
enum { OF_ANY_SIZES = 2, OF_ONE_SIZE = 3 };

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

    if (fw_get(context, MODE) < OF_ANY_SIZES)
        return "only a KLM or KSM key is modelled here";
    if (fw_get(context, QPN) != 0xffffff)
        return "a key for one QP is not modelled, so its qpn must be 0xffffff";
    if (!fw_get(context, MAY_READ_LOCALLY))
        return "a key without local read access is not modelled";
    if (fw_get(context, LENGTH) > UINT64_MAX - fw_get(context, START))
        return "it ends beyond the last address";
    return fw_find_unmodelled(unmodelled, in);
}

bool fw_indirect_key_decode(struct fw_command *command, struct fw_indirect_key *key)
{
    const uint8_t *context = command->in + FW_CONTEXT_AT;
    uint64_t total = 0;

    *key = (struct fw_indirect_key){
        .start = fw_get(context, START),
        .length = fw_get(context, LENGTH),
        .pd = fw_get(context, PD),
        .count = fw_get(command->in, COUNT),
        .tag = fw_get(context, TAG),
        .access = (fw_get(context, MAY_WRITE_LOCALLY) ? HCA_LOCAL_WRITE : 0) |
                  (fw_get(context, MAY_WRITE) ? HCA_REMOTE_WRITE : 0) |
                  (fw_get(context, MAY_READ) ? HCA_REMOTE_READ : 0) |
                  (fw_get(context, MAY_ATOMIC) ? HCA_REMOTE_ATOMIC : 0),
        .peer_may_invalidate = fw_get(context, PEER_MAY_INVALIDATE),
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
        if (fw_get(context, MODE) == OF_ONE_SIZE)
            key->pieces[i].length = 1U << fw_get(context, LOG_PIECE_SIZE);
        total += key->pieces[i].length;
    }
    return fw_check(command, key->length > total ? "it is longer than its pieces" : NULL);
}
