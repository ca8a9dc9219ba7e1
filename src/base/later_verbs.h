/*
 * verbs.h, with what it gained after rdma-core 33. The library serves programs that were built with
 * later headers than its own. The preprocessor cannot test for an enumerator, so these macros hide
 * any that the header has.
 */
#pragma once

#include <infiniband/verbs.h>
#include <stddef.h>

#define IBV_WR_FLUSH                                           ((enum ibv_wr_opcode)14)
#define IBV_WR_ATOMIC_WRITE                                    ((enum ibv_wr_opcode)15)
#define IBV_WC_FLUSH                                           ((enum ibv_wc_opcode)8)
#define IBV_QP_EX_WITH_FLUSH                                   (1 << 11)
#define IBV_ACCESS_FLUSH_GLOBAL                                (1 << 8)
#define IBV_ACCESS_FLUSH_PERSISTENT                            (1 << 9)
#define IBV_FLUSH_GLOBAL                                       1
#define IBV_FLUSH_PERSISTENT                                   2
#define IBV_FLUSH_RANGE                                        0
#define IBV_FLUSH_MR                                           1
#define IBV_DM_MASK_HANDLE                                     1
#define IBV_WC_ATOMIC_WRITE                                    ((enum ibv_wc_opcode)9)
#define IBV_QP_EX_WITH_ATOMIC_WRITE                            (1 << 12)
#define IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC (1 << 2)
#define IBV_ODP_SUPPORT_FLUSH                                  (1 << 6)
#define IBV_ODP_SUPPORT_ATOMIC_WRITE                           (1 << 7)
#define IBV_EVENT_DEVICE_SPEED_CHANGE                          ((enum ibv_event_type)20)
#define IBV_RATE_800_GBPS                                      ((enum ibv_rate)23)
#define IBV_RATE_1200_GBPS                                     ((enum ibv_rate)24)

#ifdef RDMA_CORE_BEFORE_35
enum ibv_fork_status { IBV_FORK_DISABLED, IBV_FORK_ENABLED, IBV_FORK_UNNEEDED };
__attribute__((weak)) enum ibv_fork_status ibv_is_fork_initialized(void);
__attribute__((weak)) struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset,
                                                       size_t length, uint64_t iova, int fd,
                                                       int access);
__attribute__((weak)) struct ibv_dm *ibv_import_dm(struct ibv_context *context, uint32_t handle);
__attribute__((weak)) void ibv_unimport_dm(struct ibv_dm *dm);
#endif

typedef void atomic_write_operation(struct ibv_qp_ex *qp, uint32_t key, uint64_t address,
                                    const void *value);

/* wr_atomic_write follows wr_abort, which was the last operation of an ibv_qp_ex. */
static inline atomic_write_operation **atomic_write_of(struct ibv_qp_ex *qp)
{
    return (void *)((char *)qp + offsetof(struct ibv_qp_ex, wr_abort) + sizeof(qp->wr_abort));
}

typedef void flush_operation(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, size_t length,
                             uint8_t placement, uint8_t selectivity);

/* wr_flush comes next. */
static inline flush_operation **flush_of(struct ibv_qp_ex *qp)
{
    return (void *)(atomic_write_of(qp) + 1);
}

/* An ibv_dm's handle took the padding after its comp_mask. */
static inline uint32_t *dm_handle_of(struct ibv_dm *dm)
{
    return (void *)((char *)dm + offsetof(struct ibv_dm, comp_mask) + sizeof(dm->comp_mask));
}
