/* An address vector: where a datagram, or a request of a DC initiator, goes. */
#pragma once

#include "wire/address.h"
#include "wire/mlx5/queues.h"

enum { MLX5_VECTOR_SIZE = 3 * MLX5_UNIT };

/* The vector's own fields. The card adds the local side of the path from its port's tables. */
struct mlx5_vector {
    struct wire_path path;
    uint32_t qpn, qkey;
    uint64_t dc_key;      /* it lies over the Q_Key */
    uint16_t source_port; /* on RoCE v2 */
    bool is_whole;        /* a compact vector is one unit, and has no GID */
};

/* How many bytes the vector takes that starts with this unit. */
size_t mlx5_vector_size(const uint8_t first[MLX5_UNIT]);

void mlx5_vector_decode(struct mlx5_vector *vector, const uint8_t *bytes, bool is_infiniband);

/* As for an address handle: the sender adds the QP's number and the Q_Key. */
void mlx5_vector_encode(uint8_t bytes[MLX5_VECTOR_SIZE], const struct wire_path *path);
