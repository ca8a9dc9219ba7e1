/* Indirect keys, and the requests that change them. */
#pragma once

#include "memory/indirect.h"
#include "verbs/mlx5/inside.h"

struct indirect_mkey {
    struct mlx5dv_mkey handle;
    struct ibv_pd *pd;
    struct shard *shard;
    struct hca_key *entry;
    uint16_t max_entries;
};

/* Such a request is an HCA_FACE_OPERATION with this as its inline data. */
struct key_change {
    uint32_t key;
    uint16_t max_entries;
    bool needs_free_key, has_access, has_layout;
    uint8_t access;
    struct indirect_layout layout;
};

/*
 * The opcode of its completion is MLX5DV_WC_UMR. In a CQ that would pass for a receive's, so there
 * it is this one, which no request has.
 */
#define KEY_CHANGE_IN_CQ IBV_WC_TSO

static inline enum ibv_wc_opcode opcode_for_program(enum ibv_wc_opcode in_cq)
{
    return in_cq == KEY_CHANGE_IN_CQ ? IBV_WC_DRIVER1 : in_cq;
}

static inline struct key_change *key_change_of(const struct hca_send *send)
{
    return send->operation == HCA_FACE_OPERATION ? (struct key_change *)send->inline_data : NULL;
}

/* Needs the lock. */
enum hca_status key_change_execute(struct qp *qp, const struct key_change *change);
