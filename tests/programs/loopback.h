/* An RC QP connected to itself: the least that shows a client to be moving data. */
#pragma once

#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

/* A client that does not link to libibverbs has its own way to find a verb. */
#ifndef VERB
#define VERB(name) (name)
#endif

#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: %s (errno %d)\n", __FILE__, __LINE__, #condition, errno);      \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

enum { LOOPBACK_SIZE = 100000, WRITABLE = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };

struct loopback {
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr; /* a source and then a target, each of LOOPBACK_SIZE */
};

/* On the first device, in a context of its own. */
static inline struct ibv_pd *open_pd(void)
{
    struct ibv_device **devices = VERB(ibv_get_device_list)(NULL);

    REQUIRE(devices && devices[0]);
    struct ibv_context *context = VERB(ibv_open_device)(devices[0]);
    REQUIRE(context);
    VERB(ibv_free_device_list)(devices);
    struct ibv_pd *pd = VERB(ibv_alloc_pd)(context);
    REQUIRE(pd);
    return pd;
}

static inline void close_pd(struct ibv_pd *pd)
{
    struct ibv_context *context = pd->context;

    REQUIRE(VERB(ibv_dealloc_pd)(pd) == 0);
    REQUIRE(VERB(ibv_close_device)(context) == 0);
}

/* `attr` has the rights, depths and timers. */
static inline void connect_qp_with(struct ibv_qp *qp, uint32_t peer, struct ibv_qp_attr attr)
{
    static const int masks[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                        IBV_QP_MAX_QP_RD_ATOMIC,
    };

    attr.path_mtu = IBV_MTU_1024;
    attr.dest_qp_num = peer;
    attr.ah_attr = (struct ibv_ah_attr){.grh.hop_limit = 1, .is_global = 1, .port_num = 1};
    attr.port_num = 1;
    attr.retry_cnt = 7;
    REQUIRE(VERB(ibv_query_gid)(qp->context, 1, 0, &attr.ah_attr.grh.dgid) == 0);
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        REQUIRE(VERB(ibv_modify_qp)(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]) == 0);
}

static inline void connect_qp(struct ibv_qp *qp, uint32_t peer)
{
    connect_qp_with(qp, peer, (struct ibv_qp_attr){.qp_access_flags = WRITABLE, .timeout = 14});
}

/* Everything but the connection. */
static inline struct loopback loopback_create(struct ibv_pd *pd)
{
    struct loopback end = {.cq = VERB(ibv_create_cq)(pd->context, 4, NULL, NULL, 0)};
    struct ibv_qp_init_attr init = {
        .send_cq = end.cq, .recv_cq = end.cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    void *memory = calloc(2, LOOPBACK_SIZE);

    REQUIRE(end.cq && memory);
    end.qp = VERB(ibv_create_qp)(pd, &init);
    end.mr = VERB(ibv_reg_mr)(pd, memory, 2 * LOOPBACK_SIZE, WRITABLE);
    REQUIRE(end.qp && end.mr);
    return end;
}

static inline struct loopback loopback_open(struct ibv_pd *pd)
{
    struct loopback end = loopback_create(pd);

    connect_qp(end.qp, end.qp->qp_num);
    return end;
}

static inline void loopback_close(const struct loopback *end)
{
    void *memory = end->mr->addr;

    REQUIRE(VERB(ibv_destroy_qp)(end->qp) == 0);
    REQUIRE(VERB(ibv_destroy_cq)(end->cq) == 0);
    REQUIRE(VERB(ibv_dereg_mr)(end->mr) == 0);
    free(memory);
}

static inline uint8_t *loopback_target(const struct loopback *end)
{
    return (uint8_t *)end->mr->addr + LOOPBACK_SIZE;
}

/* Fills the source with a pattern, and writes it somewhere. */
static inline enum ibv_wc_status loopback_write(const struct loopback *end, unsigned seed,
                                                void *target, uint32_t rkey)
{
    uint8_t *source = end->mr->addr;
    struct ibv_sge sge = {(uintptr_t)source, LOOPBACK_SIZE, end->mr->lkey};
    struct ibv_send_wr *bad, request = {.sg_list = &sge,
                                        .num_sge = 1,
                                        .opcode = IBV_WR_RDMA_WRITE,
                                        .send_flags = IBV_SEND_SIGNALED,
                                        .wr.rdma = {(uintptr_t)target, rkey}};
    struct ibv_wc completion;
    int polled;

    for (size_t i = 0; i < LOOPBACK_SIZE; i++)
        source[i] = i % 251 + seed;
    REQUIRE(ibv_post_send(end->qp, &request, &bad) == 0);
    while ((polled = ibv_poll_cq(end->cq, 1, &completion)) == 0)
        continue;
    REQUIRE(polled == 1);
    return completion.status;
}

static inline void loopback_check(const struct loopback *end, unsigned seed)
{
    REQUIRE(loopback_write(end, seed, loopback_target(end), end->mr->rkey) == IBV_WC_SUCCESS);
    REQUIRE(memcmp(end->mr->addr, loopback_target(end), LOOPBACK_SIZE) == 0);
}
