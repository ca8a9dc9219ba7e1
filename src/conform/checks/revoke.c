/* Once access is withdrawn, nothing more lands. */
#include "conform/window.h"

#define GROUP "revoke"
#define SOURCE                                                                                     \
    MAN("ibv_reg_mr") "; " MAN("ibv_alloc_mw") "; " LINUX("sw/rdmavt/qp.c, ib_rvt_state_ops")

enum { LENGTH = 2 * 1024 * 1024, IN_FLIGHT = 4 };

static const struct means {
    const char *name;
    enum { DEREGISTER, TO_ERR, TO_RESET, DESTROY, INVALIDATE } kind;
    enum ibv_wr_opcode opcode;
} means[] = {
    {"dereg", DEREGISTER, WRITE}, {"err", TO_ERR, WRITE},     {"reset", TO_RESET, WRITE},
    {"destroy", DESTROY, WRITE},  {"send-err", TO_ERR, SEND}, {"invalidate", INVALIDATE, WRITE},
};

/* Returns the key that A is to write with. */
static uint32_t grant(struct end *end, const struct means *how, struct ibv_mr *mr)
{
    struct ibv_mw_bind_info info = {mr, (uintptr_t)mr->addr, LENGTH, IBV_ACCESS_REMOTE_WRITE};

    return how->kind == INVALIDATE ? bind_window(end, make_window(IBV_MW_TYPE_2), info) : mr->rkey;
}

static void withdraw(struct end *end, const struct means *how, struct ibv_mr *mr, uint32_t rkey)
{
    if (how->kind == DEREGISTER) {
        MUST(ibv_dereg_mr(mr));
    } else if (how->kind == DESTROY) {
        end_destroy_qp(end);
    } else if (how->kind == INVALIDATE) {
        post(end, invalidation(end, IBV_WR_LOCAL_INV, rkey));
        /* The writer's next packet may break the QP before the invalidation has completed. */
        struct ibv_wc wc = next_completion(end->send_cq);
        expect_status(&wc, IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR);
    } else {
        move_to(end, how->kind == TO_ERR ? IBV_QPS_ERR : IBV_QPS_RESET);
    }
}

static void write_until_told(struct end *end, enum ibv_wr_opcode opcode)
{
    struct ibv_wc wc;

    for (int i = 0; i < IN_FLIGHT; i++)
        post_op(end, opcode, i, 0, LENGTH);
    WAIT_UNTIL (flag_raised())
        if (poll_once(end->send_cq, &wc) && wc.status == IBV_WC_SUCCESS)
            post_op(end, opcode, wc.wr_id, 0, LENGTH);
    move_to(end, IBV_QPS_ERR);
}

static void withdraw_amid_writes(bool stop_writer)
{
    const struct means *how = self.row;
    struct end *end = CONNECT(.size = LENGTH);
    int bind = how->kind == INVALIDATE ? IBV_ACCESS_MW_BIND : 0;
    struct ibv_mr *mr = make_mr(dev.pd, end->buffer, LENGTH, FULL_ACCESS | bind);
    uint32_t rkey = grant(end, how, mr);
    volatile uint8_t *middle = end->buffer + LENGTH / 2;

    if (self.side == A)
        fill(end->buffer, LENGTH, 1);
    for (int id = 0; id < 32; id++)
        post_recv(end, id, 0, LENGTH);
    offer(end, B, (uintptr_t)end->buffer, rkey);
    if (self.side == A) {
        write_until_told(end, how->opcode);
        return;
    }
    WAIT_UNTIL (*middle != 0) {
    }
    if (stop_writer)
        stop_process(A);
    withdraw(end, how, mr, rkey);
    memset(end->buffer, 0, LENGTH);
    if (stop_writer)
        continue_process(A);
    linger();
    raise_flag();
    expect_bytes(end->buffer, LENGTH, BLANK);
}

CHECK(under_fire, PAIR, "No byte lands after the call that withdraws access has returned.", SOURCE,
      ROWS(means))
{
    withdraw_amid_writes(false);
}

CHECK(
    writer_stopped, PAIR,
    "A writer under SIGSTOP does not hold up the withdrawal, and lands nothing when it continues.",
    SOURCE, ROWS(means))
{
    withdraw_amid_writes(true);
}

CHECK(read_target, PAIR, "No READ data lands after the requester's move to ERR has returned.",
      LINUX("sw/rdmavt/qp.c, ib_rvt_state_ops"))
{
    struct end *end = CONNECT(.size = LENGTH);
    volatile uint8_t *first = end->buffer;

    ON (B)
        fill(end->buffer, LENGTH, 1);
    ON (A) {
        for (int id = 0; id < 16; id++)
            post_op(end, READ, id, 0, LENGTH);
        WAIT_UNTIL (*first != 0) {
        }
        move_to(end, IBV_QPS_ERR);
        memset(end->buffer, 0, LENGTH);
        linger();
        expect_bytes(end->buffer, LENGTH, BLANK);
    }
}
