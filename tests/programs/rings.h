/* Reading and writing an end's queues by hand, with the structures of rdma-core's own header. */
#pragma once

#include "rig.h"

#include <infiniband/mlx5dv.h>
#include <sched.h>
#include <string.h>

struct direct {
    struct end end;
    struct mlx5dv_qp qp;
    struct mlx5dv_cq cq;
    struct mlx5dv_srq srq;
    uint16_t blocks, receives;
    uint32_t consumed;
};

/* An entry as it is being built, in one piece. */
struct entry {
    union {
        struct mlx5_wqe_ctrl_seg control;
        uint8_t bytes[1024];
    };
    size_t size;
};

static inline void expose(struct direct *direct)
{
    struct mlx5dv_obj objects = {.qp = {direct->end.qp, &direct->qp},
                                 .cq = {direct->end.cq, &direct->cq},
                                 .srq = {direct->end.srq, &direct->srq}};

    REQUIRE(!mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ |
                                           (direct->end.srq ? MLX5DV_OBJ_SRQ : 0)));
}

static inline void append(struct entry *entry, const void *bytes, size_t size)
{
    memcpy(entry->bytes + entry->size, bytes, size);
    entry->size += size;
}

static inline struct entry begin_entry(const struct direct *direct, uint8_t opcode, uint8_t flags)
{
    struct entry entry = {.size = sizeof(entry.control)};

    mlx5dv_set_ctrl_seg(&entry.control, direct->blocks, opcode, 0, direct->end.qp->qp_num, flags, 0,
                        0, 0);
    return entry;
}

static inline void add_remote(struct entry *entry, const struct direct *direct, size_t offset)
{
    struct mlx5_wqe_raddr_seg remote = {htobe64(direct->end.peer.address + offset),
                                        htobe32(direct->end.peer.rkey), 0};

    append(entry, &remote, sizeof(remote));
}

static inline struct mlx5_wqe_data_seg pointer_to(const struct direct *direct, size_t offset,
                                                  uint32_t length)
{
    struct mlx5_wqe_data_seg pointer;

    mlx5dv_set_data_seg(&pointer, length, direct->end.mr->lkey,
                        (uintptr_t)direct->end.buffer + offset);
    return pointer;
}

static inline void add_pointer(struct entry *entry, const struct direct *direct, size_t offset,
                               uint32_t length)
{
    struct mlx5_wqe_data_seg pointer = pointer_to(direct, offset, length);

    append(entry, &pointer, sizeof(pointer));
}

static inline void add_inline(struct entry *entry, const void *bytes, uint32_t length)
{
    append(entry, &(__be32){htobe32(length | MLX5_INLINE_SEG)}, sizeof(__be32));
    append(entry, bytes, length);
    entry->size = (entry->size + 15) / 16 * 16;
}

static inline struct mlx5_wqe_av vector_of_peer(struct direct *direct)
{
    struct ibv_ah *ah = ibv_create_ah(direct->end.pd, &direct->end.attr.ah_attr);
    struct mlx5dv_ah described = {0};

    REQUIRE(ah && !mlx5dv_init_obj(&(struct mlx5dv_obj){.ah = {ah, &described}}, MLX5DV_OBJ_AH));

    struct mlx5_wqe_av vector = *described.av;

    REQUIRE(!ibv_destroy_ah(ah));
    vector.key.qkey.qkey = htobe32(QKEY);
    vector.dqp_dct = htobe32(direct->end.peer.qpn | MLX5_EXTENDED_UD_AV);
    return vector;
}

static inline void set_units(struct entry *entry, uint8_t units)
{
    entry->control.qpn_ds = (entry->control.qpn_ds & ~htobe32(0xff)) | htobe32(units);
}

/* Posts it with the size that it has, whatever its control segment says. Returns its counter. */
static inline uint16_t ring_as_it_is(struct direct *direct, const struct entry *entry)
{
    uint16_t first = direct->blocks;

    for (size_t at = 0; at < entry->size; at += MLX5_SEND_WQE_BB)
        memcpy((uint8_t *)direct->qp.sq.buf +
                   (size_t)(direct->blocks++ % direct->qp.sq.wqe_cnt) * MLX5_SEND_WQE_BB,
               entry->bytes + at, MLX5_SEND_WQE_BB);
    __atomic_store_n(&direct->qp.dbrec[MLX5_SND_DBR], htobe32(direct->blocks), __ATOMIC_RELEASE);
    memcpy(direct->qp.bf.reg, entry->bytes, sizeof(uint64_t));
    return first;
}

static inline uint16_t ring(struct direct *direct, struct entry *entry)
{
    set_units(entry, entry->size / 16);
    return ring_as_it_is(direct, entry);
}

static inline void ring_receive(struct direct *direct, size_t offset, uint32_t length)
{
    struct mlx5_wqe_data_seg *entries = direct->qp.rq.buf;

    REQUIRE(direct->qp.rq.stride == sizeof(*entries));
    entries[direct->receives++ % direct->qp.rq.wqe_cnt] = pointer_to(direct, offset, length);
    __atomic_store_n(&direct->qp.dbrec[MLX5_RCV_DBR], htobe32(direct->receives), __ATOMIC_RELEASE);
}

static inline struct mlx5_wqe_srq_next_seg *shared_entry(const struct direct *direct, size_t index)
{
    return (void *)((uint8_t *)direct->srq.buf + index * direct->srq.stride);
}

static inline void ring_shared_receive(struct direct *direct, size_t index, size_t offset,
                                       uint32_t length)
{
    *(struct mlx5_wqe_data_seg *)(shared_entry(direct, index) + 1) =
        pointer_to(direct, offset, length);
    __atomic_store_n(direct->srq.dbrec, htobe32(++direct->receives), __ATOMIC_RELEASE);
}

static inline struct mlx5_cqe64 *peek(const struct direct *direct)
{
    const struct mlx5dv_cq *cq = &direct->cq;
    uint8_t *end = (uint8_t *)cq->buf + (size_t)(direct->consumed % cq->cqe_cnt + 1) * cq->cqe_size;
    struct mlx5_cqe64 *cqe = (struct mlx5_cqe64 *)end - 1;
    uint8_t last = __atomic_load_n(&cqe->op_own, __ATOMIC_ACQUIRE);
    bool is_ours = (last & MLX5_CQE_OWNER_MASK) == direct->consumed / cq->cqe_cnt % 2;

    return last >> 4 != MLX5_CQE_INVALID && is_ours ? cqe : NULL;
}

/* Spins for the next completion, with no call into the library. */
static inline struct mlx5_cqe64 spin(struct direct *direct, uint8_t kind, uint16_t counter)
{
    while (!peek(direct))
        sched_yield();

    struct mlx5_cqe64 cqe = *peek(direct);

    __atomic_store_n(direct->cq.dbrec, htobe32(++direct->consumed), __ATOMIC_RELEASE);
    REQUIRE(mlx5dv_get_cqe_opcode(&cqe) == kind && be16toh(cqe.wqe_counter) == counter);
    REQUIRE((be32toh(cqe.sop_drop_qpn) & 0xffffff) == direct->end.qp->qp_num);
    return cqe;
}

static inline uint8_t syndrome_of(struct mlx5_cqe64 cqe)
{
    struct mlx5_err_cqe error;

    memcpy(&error, &cqe, sizeof(error));
    return error.syndrome;
}
