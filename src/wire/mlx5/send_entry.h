/* An entry of a send queue: checking it, and saying what is wrong with it. */
#pragma once

#include "wire/mlx5/vector.h"

enum {
    MLX5_MAX_ENTRY_SIZE = 16 * MLX5_BLOCK,
    MLX5_MAX_PIECES = 32,
};

/* Those that softhca carries out. */
enum mlx5_opcode {
    MLX5_DO_NOTHING = 0x00,
    MLX5_DO_SEND_INVALIDATE = 0x01,
    MLX5_DO_WRITE = 0x08,
    MLX5_DO_WRITE_IMMEDIATE = 0x09,
    MLX5_DO_SEND = 0x0a,
    MLX5_DO_SEND_IMMEDIATE = 0x0b,
    MLX5_DO_LARGE_SEND = 0x0e,
    MLX5_DO_READ = 0x10,
    MLX5_DO_COMPARE_SWAP = 0x11,
    MLX5_DO_FETCH_ADD = 0x12,
    MLX5_DO_CHANGE_KEY = 0x25, /* UMR */
};

enum mlx5_transport {
    MLX5_ON_RC,
    MLX5_ON_UC,
    MLX5_ON_UD,
    MLX5_ON_DC,
    MLX5_ON_XRC,
    MLX5_ON_ETHERNET,
    MLX5_ON_NOTHING, /* a QP that only changes keys */
    MLX5_TRANSPORTS,
};

static inline bool mlx5_is_local(uint8_t opcode)
{
    return opcode == MLX5_DO_NOTHING || opcode == MLX5_DO_CHANGE_KEY;
}

static inline bool mlx5_has_vector(enum mlx5_transport transport, uint8_t opcode)
{
    return (transport == MLX5_ON_UD || transport == MLX5_ON_DC) && !mlx5_is_local(opcode);
}

/* The comments name the numbers that go with a flaw. */
enum mlx5_flaw_kind {
    MLX5_FLAWLESS,
    MLX5_FLAW_RECORD,         /* blocks posted, blocks in the queue */
    MLX5_FLAW_NOT_POSTED,     /* ds, blocks posted */
    MLX5_FLAW_INDEX,          /* seen, expected */
    MLX5_FLAW_QPN,            /* seen, expected */
    MLX5_FLAW_OPCODE,         /* opcode */
    MLX5_FLAW_TRANSPORT,      /* opcode */
    MLX5_FLAW_MODIFIER,       /* opmod */
    MLX5_FLAW_SHORT,          /* ds, the least that would do */
    MLX5_FLAW_INLINE_LENGTH,  /* bytes, room */
    MLX5_FLAW_INLINE_FETCH,   /* which data segment */
    MLX5_FLAW_EMPTY_POINTER,  /* which data segment */
    MLX5_FLAW_PIECES,         /* the limit */
    MLX5_FLAW_HEADER_LENGTH,  /* bytes, room */
    MLX5_FLAW_LIST_LENGTH,    /* units, room */
    MLX5_FLAW_COMPACT_VECTOR, /* none */
    MLX5_FLAW_GID_INDEX,      /* index; it and the next are found by whoever has the port */
    MLX5_FLAW_GID_FAMILY,     /* index */
};

struct mlx5_flaw {
    uint32_t kind, seen, bound;
};

/* What the queue's owner knows of the entry that comes next. */
struct mlx5_send_place {
    enum mlx5_transport transport;
    bool is_infiniband, changes_keys;
    uint32_t qpn;
    uint16_t counter; /* of its first block */
    uint32_t posted;  /* blocks from there on; at least 1 */
};

enum { MLX5_KEY_CONTEXT_AT = MLX5_BLOCK }; /* in an entry that changes a key */

/* The key is the entry's immediate. Its one piece, if it has any, is a part of the key's list. */
struct mlx5_key_change {
    uint64_t mask;   /* which parts of the context to take */
    uint64_t offset; /* in the list, in units */
    bool must_be_free, must_be_in_use, must_be_bound_here;
};

/* What to do to a frame. The headers that the entry holds are its first piece. */
struct mlx5_offloads {
    uint16_t header_size, segment_size;
    uint16_t vlan_tag;
    bool inserts_vlan, fills_ip_checksum, fills_transport_checksum;
    bool wants_more; /* tunnels, service VLANs or trailers */
};

struct mlx5_send {
    uint8_t opcode;
    bool is_signaled, is_solicited, is_fenced;
    uint32_t immediate; /* or the key to invalidate */
    uint64_t remote_address, swap_add, compare;
    uint32_t remote_key, srq_number;
    union {
        struct mlx5_vector vector;
        struct mlx5_key_change key_change;
        struct mlx5_offloads offloads;
    };
    uint64_t length;
    unsigned piece_count;
    struct mlx5_piece pieces[MLX5_MAX_PIECES];
};

/* How many blocks to take from the queue for the entry that starts with this one. */
uint32_t mlx5_send_blocks(const uint8_t first[MLX5_BLOCK], const struct mlx5_send_place *place);

/* `entry` has that many blocks, in one piece. After a flaw only `send->opcode` is good. */
struct mlx5_flaw mlx5_send_decode(struct mlx5_send *send, const uint8_t *entry,
                                  const struct mlx5_send_place *place);

const char *mlx5_opcode_name(uint8_t opcode);

/* Names the field as mlx5dv.h does, and says what is wrong with it. Returns `text`. */
const char *mlx5_explain(struct mlx5_flaw flaw, char *text, size_t size);

/* The size of a send queue with room for so many requests of any kind, as libmlx5 reckons it. */
uint32_t mlx5_send_queue_blocks(enum mlx5_transport transport, uint32_t requests, uint32_t pieces,
                                uint32_t inline_bytes);
