/* One end of a connection, set up correctly unless a test changes its settings first. */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

enum {
    BUFFER_SIZE = 1 << 16,
    QUEUE_DEPTH = 8,
    GID_INDEX = 3,
    QKEY = 0x1111,
    ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                 IBV_ACCESS_REMOTE_ATOMIC,
};

/* What a peer needs to know. */
struct card {
    union ibv_gid gid;
    uint32_t qpn, rkey;
    uint64_t address;
    uint16_t lid;
};

struct end {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_srq *srq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    uint8_t *buffer;
    struct card card, peer;
    struct ibv_qp_attr attr; /* for join() */
};

static inline struct ibv_context *open_device(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);

    REQUIRE(devices);

    struct ibv_context *context = ibv_open_device(devices[0]);

    ibv_free_device_list(devices);
    return context;
}

static inline struct ibv_qp_init_attr qp_request(const struct end *end, enum ibv_qp_type type)
{
    return (struct ibv_qp_init_attr){.send_cq = end->cq,
                                     .recv_cq = end->cq,
                                     .srq = end->srq,
                                     .cap = {QUEUE_DEPTH, QUEUE_DEPTH, 1, 1, 0},
                                     .qp_type = type};
}

static inline void register_buffer(struct end *end, struct ibv_pd *pd, unsigned rights)
{
    REQUIRE((end->mr = ibv_reg_mr(pd, end->buffer, BUFFER_SIZE, rights)));
    end->card.rkey = end->mr->rkey;
}

/* On InfiniBand the address is a LID alone. */
static inline void find_address(struct end *end)
{
    struct ibv_port_attr port;

    REQUIRE(!ibv_query_port(end->context, 1, &port));
    if (port.link_layer == IBV_LINK_LAYER_INFINIBAND)
        end->attr.ah_attr.is_global = end->attr.ah_attr.grh.sgid_index = 0;
    REQUIRE(!ibv_query_gid(end->context, 1, end->attr.ah_attr.grh.sgid_index, &end->card.gid));
    end->card.lid = port.lid;
}

/* Leaves the QP in INIT. */
static inline void open_end(struct end *end, enum ibv_qp_type type, bool has_srq)
{
    *end = (struct end){
        .buffer =
            mmap(NULL, BUFFER_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
        .attr = {.qp_state = IBV_QPS_INIT,
                 .path_mtu = IBV_MTU_1024,
                 .qkey = QKEY,
                 .qp_access_flags = ALL_RIGHTS,
                 .ah_attr = {.grh = {.sgid_index = GID_INDEX, .hop_limit = 1},
                             .is_global = 1,
                             .port_num = 1},
                 .max_rd_atomic = 4,
                 .max_dest_rd_atomic = 4,
                 .min_rnr_timer = 14,
                 .port_num = 1,
                 .timeout = 10,
                 .retry_cnt = 7,
                 .rnr_retry = 7},
    };
    REQUIRE((end->context = open_device()));
    REQUIRE((end->pd = ibv_alloc_pd(end->context)));
    REQUIRE((end->channel = ibv_create_comp_channel(end->context)));
    REQUIRE((end->cq = ibv_create_cq(end->context, 2 * QUEUE_DEPTH, NULL, end->channel, 0)));
    if (has_srq)
        end->srq = ibv_create_srq(
            end->pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = QUEUE_DEPTH, .max_sge = 1}});

    struct ibv_qp_init_attr request = qp_request(end, type);

    REQUIRE((end->qp = ibv_create_qp(end->pd, &request)));
    REQUIRE(!ibv_modify_qp(end->qp, &end->attr,
                           IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                               (type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS)));
    find_address(end);
    register_buffer(end, end->pd, ALL_RIGHTS);
    end->card.qpn = end->qp->qp_num;
    end->card.address = (uintptr_t)end->buffer;
}

static inline void close_end(struct end *end)
{
    REQUIRE(!ibv_destroy_qp(end->qp) && (!end->srq || !ibv_destroy_srq(end->srq)));
    REQUIRE(!ibv_destroy_cq(end->cq) && !ibv_destroy_comp_channel(end->channel));
    REQUIRE(!ibv_dereg_mr(end->mr) && !ibv_dealloc_pd(end->pd) && !ibv_close_device(end->context));
}

static inline int move_to(struct end *end, enum ibv_qp_state state, int mask)
{
    end->attr.qp_state = state;
    return ibv_modify_qp(end->qp, &end->attr, IBV_QP_STATE | mask);
}

/* Takes the QP to RTS. Returns 0 or an errno. */
static inline int join(struct end *end, struct card peer)
{
    end->peer = peer;
    end->attr.dest_qp_num = peer.qpn;
    end->attr.ah_attr.grh.dgid = peer.gid;
    end->attr.ah_attr.dlid = peer.lid;
    if (end->qp->qp_type == IBV_QPT_UD)
        return move_to(end, IBV_QPS_RTR, 0) ?: move_to(end, IBV_QPS_RTS, IBV_QP_SQ_PSN);
    return move_to(end, IBV_QPS_RTR,
                   IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
               ?: move_to(end, IBV_QPS_RTS,
                          IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                              IBV_QP_MAX_QP_RD_ATOMIC);
}

static inline int post_receive(struct end *end, uint32_t length)
{
    struct ibv_sge sge = {(uintptr_t)end->buffer, length, end->mr->lkey};
    struct ibv_recv_wr wr = {.wr_id = 9, .sg_list = &sge, .num_sge = 1}, *bad;

    return end->srq ? ibv_post_srq_recv(end->srq, &wr, &bad) : ibv_post_recv(end->qp, &wr, &bad);
}

struct request {
    struct ibv_send_wr wr;
    struct ibv_sge sge;
};

static inline struct request make_request(const struct end *end, enum ibv_wr_opcode opcode,
                                          uint32_t length)
{
    struct request request = {
        .wr = {.wr_id = 7, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED},
        .sge = {(uintptr_t)end->buffer, length, end->mr->lkey},
    };

    request.wr.wr.rdma.remote_addr = end->peer.address;
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        request.wr.wr.atomic.rkey = end->peer.rkey;
    else
        request.wr.wr.rdma.rkey = end->peer.rkey;
    return request;
}

static inline int post(struct end *end, struct request request)
{
    struct ibv_send_wr *bad;

    request.wr.sg_list = &request.sge;
    return ibv_post_send(end->qp, &request.wr, &bad);
}

static inline struct ibv_wc await_completion(struct end *end)
{
    struct ibv_wc wc;
    int count;

    while ((count = ibv_poll_cq(end->cq, 1, &wc)) == 0)
        usleep(20);
    REQUIRE(count == 1);
    return wc;
}
