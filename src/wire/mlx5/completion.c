#include "wire/mlx5/completion.h"

#include <netinet/in.h>

enum {
    HASH_AT = 12,
    HASH_KIND_AT = 16,
    PATH_BITS_AT = 17,
    CHECKSUM_AT = 20,
    SOURCE_LID_AT = 22,
    SOURCE_FLAGS_AT = 24,
    SOURCE_QPN_AT = 25,
    RIGHT_LAYERS_AT = 28,
    HEADER_KINDS_AT = 29,
    VLAN_AT = 30,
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
enum { HAS_VLAN = 1, DATA_IS_WITHIN = 0x4, DATA_IS_BEFORE = 0x8 };

void mlx5_completion_clear(uint8_t entry[MLX5_COMPLETION_SIZE])
{
    memset(entry, 0, MLX5_COMPLETION_SIZE);
    entry[OWNER_AT] = MLX5_NEVER_WRITTEN << KIND_SHIFT;
}

static void encode_frame(uint8_t *bytes, const struct mlx5_frame_facts *frame)
{
    bool is_tcp = frame->transport == IPPROTO_TCP, is_ipv4 = frame->ip_version == 4;
    unsigned transport = frame->transport ? 2 - is_tcp : 0;

    store_be32(bytes + HASH_AT, frame->hash);
    bytes[HASH_KIND_AT] = (frame->hashes_ports ? transport << 6 : 0) |
                          (frame->hashes_addresses ? (2 - is_ipv4) << 2 : 0);
    store_be16(bytes + CHECKSUM_AT, frame->checksum);
    bytes[RIGHT_LAYERS_AT] = 1 | frame->ip_is_right << 1 | frame->transport_is_right << 2;
    bytes[HEADER_KINDS_AT] |=
        frame->is_fragment << 7 | transport << 4 | (frame->ip_version ? (1 + is_ipv4) << 2 : 0);
}

void mlx5_completion_encode(uint8_t *entry, const struct mlx5_completion *completion, uint32_t lap)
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
        bytes[HEADER_KINDS_AT] = completion->has_vlan ? HAS_VLAN : 0;
        store_be16(bytes + VLAN_AT, completion->vlan_tag);
    }
    if (completion->frame.is_frame)
        encode_frame(bytes, &completion->frame);
    if (completion->data && completion->length <= MLX5_SHORT_DATA) {
        memcpy(bytes, completion->data, completion->length);
        last |= DATA_IS_WITHIN;
    } else if (completion->data) {
        memcpy(entry - MLX5_COMPLETION_SIZE, completion->data, completion->length);
        last |= DATA_IS_BEFORE;
    }
    memcpy(entry, bytes, OWNER_AT);
    __atomic_store_n(&entry[OWNER_AT], last, __ATOMIC_RELEASE);
}

struct mlx5_arming mlx5_arming_decode(const uint8_t doorbell[8])
{
    return (struct mlx5_arming){load_be24(doorbell + 1), doorbell[0] & 1};
}
