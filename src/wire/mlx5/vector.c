#include "wire/mlx5/vector.h"

enum {
    QKEY_AT = 0,
    WHOLE_AT = 8,
    QPN_AT = 9,
    LEVEL_AT = 12,
    PATH_BITS_AT = 13,
    LID_AT = 14, /* on RoCE v2, the UDP source port */
    MAC_AT = 20,
    CLASS_AT = 26,
    HOP_LIMIT_AT = 27,
    FLOW_AT = 28,
    GID_AT = 32,
};

enum {
    IS_WHOLE = 0x80,
    HAS_GRH = 1 << 30,
    GID_INDEX_SHIFT = 20,
    FLOW_LABEL_MASK = (1 << GID_INDEX_SHIFT) - 1,
    PATH_BITS_MASK = 0x7f,
    LOWEST_SOURCE_PORT = 0xc000,
};

size_t mlx5_vector_size(const uint8_t first[MLX5_UNIT])
{
    return first[WHOLE_AT] & IS_WHOLE ? MLX5_VECTOR_SIZE : MLX5_UNIT;
}

void mlx5_vector_decode(struct mlx5_vector *vector, const uint8_t *bytes, bool is_infiniband)
{
    struct wire_path *path = &vector->path;

    *vector = (struct mlx5_vector){.qpn = load_be24(bytes + QPN_AT),
                                   .qkey = load_be32(bytes + QKEY_AT),
                                   .dc_key = load_be64(bytes + QKEY_AT),
                                   .is_whole = bytes[WHOLE_AT] & IS_WHOLE};

    uint32_t flow = vector->is_whole ? load_be32(bytes + FLOW_AT) : 0;

    /* Ethernet has three bits of priority, which stand one place higher. */
    path->service_level = (bytes[LEVEL_AT] & 0xf) >> !is_infiniband;
    if (is_infiniband) {
        path->remote_lid = load_be16(bytes + LID_AT);
        path->path_bits = bytes[PATH_BITS_AT] & PATH_BITS_MASK;
        path->has_grh = flow & HAS_GRH;
    }
    if (is_infiniband ? !path->has_grh : !vector->is_whole)
        return;
    if (!is_infiniband) {
        memcpy(path->remote_mac, bytes + MAC_AT, WIRE_MAC_SIZE);
        vector->source_port = load_be16(bytes + LID_AT);
    }
    path->traffic_class = bytes[CLASS_AT];
    path->hop_limit = bytes[HOP_LIMIT_AT];
    path->gid_index = flow >> GID_INDEX_SHIFT & UINT8_MAX;
    path->flow_label = flow & FLOW_LABEL_MASK;
    memcpy(path->remote.bytes, bytes + GID_AT, sizeof(path->remote.bytes));
}

void mlx5_vector_encode(uint8_t bytes[MLX5_VECTOR_SIZE], const struct wire_path *path)
{
    bool is_infiniband = path->protocol == WIRE_INFINIBAND;

    memset(bytes, 0, MLX5_VECTOR_SIZE);
    bytes[LEVEL_AT] = path->service_level << !is_infiniband & 0xf;
    if (is_infiniband) {
        store_be16(bytes + LID_AT, path->remote_lid);
        bytes[PATH_BITS_AT] = path->path_bits;
        if (!path->has_grh)
            return;
    } else {
        store_be16(bytes + LID_AT, path->protocol == WIRE_ROCE_V2 ? LOWEST_SOURCE_PORT : 0);
        memcpy(bytes + MAC_AT, path->remote_mac, WIRE_MAC_SIZE);
    }
    bytes[CLASS_AT] = path->traffic_class;
    bytes[HOP_LIMIT_AT] = path->hop_limit;
    store_be32(bytes + FLOW_AT, (is_infiniband ? HAS_GRH : 0) | path->gid_index << GID_INDEX_SHIFT |
                                    path->flow_label);
    memcpy(bytes + GID_AT, path->remote.bytes, sizeof(path->remote.bytes));
}
