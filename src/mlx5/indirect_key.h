/* A key that CREATE_MKEY makes of pieces of other keys: of any sizes (KLM), or all of one (KSM). */
#pragma once

#include "mlx5/command.h"
#include "wire/mlx5/queues.h"

enum { FW_LOG_MAX_KEY_PIECES = 6 };

struct fw_indirect_key {
    uint64_t start, length; /* the pieces are at least that long together */
    uint32_t pd, count;
    uint8_t tag;
    uint8_t access; /* enum hca_access */
    bool peer_may_invalidate;
    struct mlx5_piece pieces[1 << FW_LOG_MAX_KEY_PIECES];
};

/* Returns false if it has refused the command, as it does for any other kind of key. */
bool fw_indirect_key_decode(struct fw_command *command, struct fw_indirect_key *key);
