/* Takes an end through the QP states, and introduces it to its peer. */
#include "conform/end.h"

struct end_address end_address(const struct end *end)
{
    struct end_address address = {
        .send_qpn = end->qp->qp_num,
        .recv_qpn = (end->xrc_recv_qp ? end->xrc_recv_qp : end->qp)->qp_num,
        .psn = end->attr.sq_psn,
        .addr = (uintptr_t)end->buffer,
        .rkey = end->mr->rkey,
    };

    if (end->transport == XRC)
        MUST(ibv_get_srq_num(end->srq, &address.srqn));
    return address;
}

void end_meet(struct end *end)
{
    struct end_address of_a = end_address(end), of_b = of_a;

    if (self.processes > 1) {
        SHARE(A, of_a);
        SHARE(B, of_b);
    }
    end->peer = self.side == A ? of_b : of_a;
    if (end->transport == UD && !end->ah)
        end->ah = MADE(ibv_create_ah(end->pd, &end->attr.ah_attr));
}

struct end *end_connect(struct end *end)
{
    end_meet(end);
    climb_to(end, IBV_QPS_RTS);
    barrier();
    return end;
}

void end_reconnect(struct end *end)
{
    barrier();
    move_to(end, IBV_QPS_RESET);
    /* Far from the old numbers, so that a packet still under way is not taken for a new one. */
    end->attr.sq_psn = (end->attr.sq_psn + 0x123456) & 0xffffff;
    end_connect(end);
}

void offer(struct end *end, enum side owner, uint64_t addr, uint32_t rkey)
{
    SHARE(owner, addr);
    SHARE(owner, rkey);
    if (self.side != owner) {
        end->peer.addr = addr;
        end->peer.rkey = rkey;
    }
}

int required_mask(enum ibv_qp_type type, enum ibv_qp_state state)
{
    bool requests = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;
    bool responds = type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV;
    int mask = IBV_QP_STATE;

    if (state == IBV_QPS_INIT)
        mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                (type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    if (state == IBV_QPS_RTR && type != IBV_QPT_UD)
        mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    if (state == IBV_QPS_RTR && responds)
        mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    if (state == IBV_QPS_RTS)
        mask |= IBV_QP_SQ_PSN | (responds ? IBV_QP_TIMEOUT : 0);
    if (state == IBV_QPS_RTS && requests)
        mask |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    return mask;
}

static int modify(struct end *end, struct ibv_qp *qp, enum ibv_qp_state state, int mask)
{
    struct ibv_qp_attr attr = end->attr;

    attr.qp_state = state;
    attr.rq_psn = end->peer.psn;
    attr.dest_qp_num = qp == end->xrc_recv_qp ? end->peer.send_qpn : end->peer.recv_qpn;
    return ibv_modify_qp(qp, &attr, mask);
}

int try_modify(struct end *end, enum ibv_qp_state state, int mask)
{
    return modify(end, end->qp, state, mask);
}

static void insist(int error, enum ibv_qp_state state)
{
    if (error)
        fail("ibv_modify_qp to %s: expected success, seen %s", state_name(state),
             errno_name(error));
}

void move_to(struct end *end, enum ibv_qp_state state)
{
    insist(try_modify(end, state, IBV_QP_STATE), state);
    if (end->xrc_recv_qp)
        insist(modify(end, end->xrc_recv_qp, state, IBV_QP_STATE), state);
}

bool device_drains(void)
{
    struct end *end = OPEN(.transport = UD, .size = 64);

    climb_to(end, IBV_QPS_RTS);

    int error = try_modify(end, IBV_QPS_SQD, IBV_QP_STATE);

    end_close(end);
    return error != EINVAL;
}

void climb_to(struct end *end, enum ibv_qp_state state)
{
    for (enum ibv_qp_state next = query_qp(end->qp).qp_state + 1; next <= state; next++) {
        insist(try_modify(end, next, required_mask(end->qp->qp_type, next)), next);
        if (end->xrc_recv_qp)
            insist(modify(end, end->xrc_recv_qp, next, required_mask(IBV_QPT_XRC_RECV, next)),
                   next);
    }
}

struct ibv_qp_attr query_qp(struct ibv_qp *qp)
{
    const int up_to_dest_qpn = (IBV_QP_DEST_QPN << 1) - 1;
    struct ibv_qp_attr attr = {0};
    struct ibv_qp_init_attr init;

    MUST(ibv_query_qp(qp, &attr, up_to_dest_qpn, &init));
    return attr;
}

const char *state_name(enum ibv_qp_state state)
{
    static const char *const names[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};

    return state < COUNT(names) ? names[state] : "an unknown state";
}

void expect_state(struct end *end, enum ibv_qp_state state)
{
    enum ibv_qp_state seen = query_qp(end->qp).qp_state;

    if (seen != state)
        fail("QP state: expected %s, seen %s", state_name(state), state_name(seen));
}

void await_state(struct end *end, enum ibv_qp_state state)
{
    uint64_t since_us = now_us(), limit_us = (uint64_t)self.patience_ms * 900;

    while (query_qp(end->qp).qp_state != state && now_us() - since_us < limit_us)
        keep_waiting(since_us, state_name(state));
    expect_state(end, state);
}
