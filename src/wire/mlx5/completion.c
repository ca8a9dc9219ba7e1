#include "wire/mlx5/completion.h"

enum {
    PATH_BITS_AT = 17,
    SOURCE_LID_AT = 22,
    SOURCE_FLAGS_AT = 24,
    SOURCE_QPN_AT = 25,
    SRQ_AT = 32,
    IMMEDIATE_AT = 36,
    LENGTH_AT = 44,
    TIME_AT = 48,
    SYNDROME_AT = 55,
    OPCODE_AT = 56,
    QPN_AT = 57,
    COUNTER_AT = 60,
    OWNER_AT = 63,
};

enum { GRH_IS_IN_DATA = 0x10, KIND_SHIFT = 4, SOLICITED_SHIFT = 1 };

void mlx5_completion_clear(uint8_t entry[MLX5_COMPLETION_SIZE])
{
    memset(entry, 0, MLX5_COMPLETION_SIZE);
    entry[OWNER_AT] = MLX5_NEVER_WRITTEN << KIND_SHIFT;
}

void mlx5_completion_encode(uint8_t entry[MLX5_COMPLETION_SIZE],
                            const struct mlx5_completion *completion, uint32_t lap)
{
    uint8_t bytes[MLX5_COMPLETION_SIZE] = {[OPCODE_AT] = completion->opcode};
    uint8_t last =
        completion->kind << KIND_SHIFT | completion->is_solicited << SOLICITED_SHIFT | (lap & 1);

    store_be32(bytes + SRQ_AT, completion->srq_number);
    store_be24(bytes + QPN_AT, completion->qpn);
    store_be16(bytes + COUNTER_AT, completion->counter);
    if (completion->syndrome) {
        bytes[SYNDROME_AT] = completion->syndrome;
    } else {
        bytes[PATH_BITS_AT] = completion->path_bits;
        store_be16(bytes + SOURCE_LID_AT, completion->source_lid);
        bytes[SOURCE_FLAGS_AT] =
            (completion->has_grh ? GRH_IS_IN_DATA : 0) | (completion->service_level & 0xf);
        store_be24(bytes + SOURCE_QPN_AT, completion->source_qpn);
        store_be32(bytes + IMMEDIATE_AT, completion->immediate);
        store_be32(bytes + LENGTH_AT, completion->length);
        store_be64(bytes + TIME_AT, completion->time);
    }
    memcpy(entry, bytes, OWNER_AT);
    __atomic_store_n(&entry[OWNER_AT], last, __ATOMIC_RELEASE);
}

struct mlx5_arming mlx5_arming_decode(const uint8_t doorbell[8])
{
    return (struct mlx5_arming){load_be24(doorbell + 1), doorbell[0] & 1};
}
