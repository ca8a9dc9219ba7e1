/*
 * This folder has the formats in which an mlx5 card and its driver talk through memory, as pure
 * functions. All numbers are big-endian. The facts are those of rdma-core's mlx5dv.h.
 *
 * Invariants:
 *   - A decoder is given a private copy of an entry, since its writer may change it at any time.
 *   - A decoder reads nothing beyond the size that it is given, whatever the bytes say.
 *
 * This header has what all queues share, and the entries of receive queues.
 */
#pragma once

#include "base/bytes.h"
#include "base/util.h"

enum {
    MLX5_UNIT = 16,  /* entries are made of these */
    MLX5_BLOCK = 64, /* a send entry takes whole ones */
    MLX5_MAX_SEND_BLOCKS = 1 << 15,
};

/* The words of a doorbell record. Each holds a count, which wraps. */
enum {
    MLX5_RECORD_RECEIVES = 0, /* of a QP or an SRQ: entries posted, in 16 bits */
    MLX5_RECORD_SENDS = 1,    /* of a QP: blocks posted, in 16 bits */
    MLX5_RECORD_CONSUMED = 0, /* of a CQ: entries read, in 24 bits */
    MLX5_RECORD_ARMING = 1,   /* of a CQ: the first half of its latest doorbell */
    MLX5_RECORD_WORDS = 2,
};

/* The entries that a count covers can be read after this. */
static inline uint32_t mlx5_record_load(const uint32_t *record, unsigned word)
{
    return be32toh(__atomic_load_n(&record[word], __ATOMIC_ACQUIRE));
}

static inline void mlx5_record_store(uint32_t *record, unsigned word, uint32_t count)
{
    uint32_t *place = &record[word];

    __atomic_store_n(place, htobe32(count), __ATOMIC_RELEASE);
}

/* A data segment: registered memory, or in a send entry also bytes of the entry itself. */
struct mlx5_piece {
    uint64_t address; /* if it is inline, the offset in the entry */
    uint32_t length;
    uint32_t key;
    bool is_inline;
};

static inline struct mlx5_piece mlx5_pointer_decode(const uint8_t unit[MLX5_UNIT])
{
    return (struct mlx5_piece){load_be64(unit + 8), load_be32(unit), load_be32(unit + 4), false};
}

/* A receive that has fewer data segments than there is room for ends with this one. */
static inline bool mlx5_piece_ends_list(struct mlx5_piece piece)
{
    return piece.key == 0x100 && !piece.length;
}

static inline uint32_t mlx5_receive_stride(uint32_t pieces)
{
    return round_up_to_power_of_two(pieces * MLX5_UNIT);
}

/* An SRQ's entries form a list: each has a link in a unit before its data segments. */
static inline uint32_t mlx5_shared_receive_stride(uint32_t pieces)
{
    return mlx5_receive_stride(1 + pieces);
}

static inline uint16_t mlx5_link_decode(const uint8_t unit[MLX5_UNIT])
{
    return load_be16(unit + 2);
}

static inline void mlx5_link_encode(uint8_t unit[MLX5_UNIT], uint16_t next)
{
    store_be16(unit + 2, next);
}
