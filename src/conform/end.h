/* One end of a connection: a QP with its CQs and a registered buffer. */
#pragma once

#include "conform/device.h"

#include <rdma/rdma_cma.h>

enum {
    REMOTE_ACCESS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
    FULL_ACCESS = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS,
    QKEY = 0x1badcafe,
    GRH_SIZE = 40,
    USUAL_SGES = 4,
};

/* Zero means the usual value. */
struct end_options {
    unsigned transport; /* the check's */
    size_t size;        /* 64 KiB */
    uint32_t depth;     /* 32, for each queue */
    uint32_t sges;      /* USUAL_SGES */
    uint32_t inline_size;
    int extra_access;
    bool signal_all;
    bool channel;
    uint32_t create_flags;
    uint64_t send_ops; /* for the ibv_wr_* calls */
    struct ibv_pd *pd;
    struct ibv_cq *send_cq;
    struct ibv_cq *recv_cq;
    struct ibv_srq *srq;
    struct ibv_xrcd *xrcd;
    struct rdma_cm_id *id; /* makes the QP with rdma_create_qp */
};

/* What a peer must know of an end. */
struct end_address {
    uint32_t send_qpn;
    uint32_t recv_qpn;
    uint32_t srqn;
    uint32_t psn;
    uint64_t addr;
    uint32_t rkey;
};

struct end {
    unsigned transport;
    struct ibv_pd *pd;
    struct ibv_qp *qp;
    struct ibv_qp *xrc_recv_qp;
    struct ibv_xrcd *xrcd;
    struct ibv_srq *srq;
    struct ibv_cq *send_cq;
    struct ibv_cq *recv_cq;
    struct ibv_comp_channel *channel;
    struct ibv_ah *ah;
    struct rdma_cm_id *id;
    struct ibv_qp_cap cap;
    /* Zeroed at first. A UD end has room for a GRH after `size` bytes. */
    uint8_t *buffer;
    size_t size;
    struct ibv_mr *mr;
    /* What the state changes use. A check may alter it before it connects. */
    struct ibv_qp_attr attr;
    struct end_address peer;
    struct end *next;
};

/* An end in RESET. Skips the check if the device lacks the transport or an option. */
#define OPEN(...) end_open((struct end_options){__VA_ARGS__})
struct end *end_open(struct end_options options);
/* Releases an end that was opened with no objects of the caller's, insisting that all goes well. */
void end_close(struct end *end);
void end_destroy_qp(struct end *end);
void end_destroy_all_qps(void);

struct end_address end_address(const struct end *end);
/* Learns the address of the matching end: A's peer is B and everyone else's is A. With one
 * process, the end is its own peer. All processes call this together. */
void end_meet(struct end *end);
/* Meets, moves to RTS and waits for the others to do so. */
struct end *end_connect(struct end *end);
#define CONNECT(...) end_connect(OPEN(__VA_ARGS__))
/* Takes both ends through RESET to RTS again. */
void end_reconnect(struct end *end);

/* The attributes that the step up to INIT, RTR or RTS requires, with IBV_QP_STATE. */
int required_mask(enum ibv_qp_type type, enum ibv_qp_state state);
int try_modify(struct end *end, enum ibv_qp_state state, int mask);
/* Whether a QP can be moved to SQD. No flag tells, and Linux's mlx5 driver has no such move. */
bool device_drains(void);
#define NEED_SQD() need(device_drains(), "SQD state")
/* One change, with only the state in the mask. */
void move_to(struct end *end, enum ibv_qp_state state);
/* Each step from the present state up to INIT, RTR or RTS. */
void climb_to(struct end *end, enum ibv_qp_state state);
struct ibv_qp_attr query_qp(struct ibv_qp *qp);
const char *state_name(enum ibv_qp_state state);
void expect_state(struct end *end, enum ibv_qp_state state);
void await_state(struct end *end, enum ibv_qp_state state);

struct ibv_cq *make_cq(int entries);
/* These skip the check if the device has no such object. */
struct ibv_srq *make_srq(uint32_t depth);
struct ibv_xrcd *make_xrcd(int fd);
struct ibv_srq *make_xrc_srq(struct ibv_xrcd *xrcd, struct ibv_pd *pd, struct ibv_cq *cq,
                             uint32_t depth);
/* Skips the check if the limit on locked memory is too low. */
struct ibv_mr *make_mr(struct ibv_pd *pd, void *memory, size_t size, int access);
/* Tells the other processes to use this address and key, which only `owner` need give. */
void offer(struct end *end, enum side owner, uint64_t addr, uint32_t rkey);
