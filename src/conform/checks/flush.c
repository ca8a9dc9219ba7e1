/* In ERR, every request completes exactly once, in order, with its own wr_id. */
#include "conform/work.h"

#define GROUP     "flush"
#define STATE_OPS LINUX("sw/rdmavt/qp.c, ib_rvt_state_ops")
#define ERROR_QP  LINUX("sw/rdmavt/qp.c, rvt_error_qp")

/* Too wide for a provider that keeps only part of a wr_id. */
static const uint64_t first_id = 0xfedcba9800000001;

/* Every other request is unsignaled. */
static void post_sends(struct end *end, uint64_t first, int count)
{
    for (int i = 0; i < count; i++) {
        struct ibv_send_wr *wr = request(end, SEND, first + i, 0, 64);

        if (i % 2)
            wr->send_flags = 0;
        post(end, wr);
    }
}

static void post_receives(struct end *end, uint64_t first, int count)
{
    for (int i = 0; i < count; i++)
        post_recv(end, first + i, 0, 64);
}

static const struct origin {
    const char *name;
    enum ibv_qp_state state;
} origins[] = {{"init", IBV_QPS_INIT}, {"rtr", IBV_QPS_RTR}, {"rts", IBV_QPS_RTS}};

CHECK(receives, SOLO | RC | UC | UD,
      "A move to ERR flushes each posted receive once, in order, with its wr_id and QP number.",
      ERROR_QP "; " MAN("ibv_poll_cq"), ROWS(origins))
{
    struct end *end = OPEN();

    end_meet(end);
    climb_to(end, ((const struct origin *)self.row)->state);
    post_receives(end, first_id, 32);
    move_to(end, IBV_QPS_ERR);
    for (int i = 0; i < 32; i++)
        EXPECT_EQ(expect_completion(end->recv_cq, first_id + i, IBV_WC_WR_FLUSH_ERR).qp_num,
                  end->qp->qp_num);
    expect_silence(end);
}

CHECK(sends, PAIR | RC | XRC,
      "A move to ERR flushes each outstanding send, signaled or not, once and in order.", ERROR_QP)
{
    struct end *end = CONNECT();

    ON (A) {
        post_sends(end, first_id, 32);
        move_to(end, IBV_QPS_ERR);
        expect_flushed(end->send_cq, first_id, 32);
        expect_silence(end);
    }
}

CHECK(send_posted_in_err, SOLO | RC | UC | UD,
      "A send posted in ERR, signaled or not, is accepted and flushed.",
      STATE_OPS "; " LINUX("core/verbs.c, __ib_drain_sq"))
{
    struct end *end = CONNECT();

    move_to(end, IBV_QPS_ERR);
    for (int id = 0; id < 100; id += 4) {
        post_sends(end, id, 4);
        expect_flushed(end->send_cq, id, 4);
    }
    expect_silence(end);
}

CHECK(receive_posted_in_err, SOLO | RC | UC | UD,
      "A receive posted in ERR is accepted and flushed.",
      STATE_OPS "; " LINUX("core/verbs.c, __ib_drain_rq"))
{
    struct end *end = CONNECT();

    move_to(end, IBV_QPS_ERR);
    linger();
    for (int id = 0; id < 100; id += 4) {
        post_receives(end, id, 4);
        expect_flushed(end->recv_cq, id, 4);
    }
    expect_silence(end);
}

CHECK(finished_work_is_not_flushed, PAIR,
      "Requests that had completed, even unsignaled ones, do not complete again in a flush.",
      ERROR_QP)
{
    struct end *end = CONNECT();

    ON (B)
        post_receives(end, 0, 5);
    ON (A) {
        post_sends(end, 0, 5);
        for (int id = 0; id < 5; id += 2)
            expect_sent(end, id);
        post_sends(end, 5, 4);
        move_to(end, IBV_QPS_ERR);
        expect_flushed(end->send_cq, 5, 4);
    }
    ON (B) {
        move_to(end, IBV_QPS_ERR);
        for (int id = 0; id < 5; id++)
            expect_received(end, id, 64);
    }
    expect_silence(end);
}

CHECK(second_move_to_err, SOLO, "A second move to ERR flushes nothing twice.", ERROR_QP)
{
    struct end *end = CONNECT();

    post_receives(end, 0, 4);
    move_to(end, IBV_QPS_ERR);
    move_to(end, IBV_QPS_ERR);
    expect_flushed(end->recv_cq, 0, 4);
    move_to(end, IBV_QPS_ERR);
    expect_silence(end);
}

CHECK(after_failed_request, PAIR,
      "A failed request completes with its own error, even if unsignaled; the rest of both queues "
      "is flushed.",
      LINUX("sw/rdmavt/qp.c, rvt_ruc_loopback"))
{
    struct end *end = CONNECT();

    ON (A) {
        struct ibv_send_wr *good = request(end, WRITE, 0, 0, 64);
        struct ibv_send_wr *bad = request(end, WRITE, 1, 0, 64);

        post_receives(end, 100, 4);
        aim(bad, end->peer.addr, wrong_key(end->peer.rkey));
        bad->send_flags = 0;
        good->next = bad;
        bad->next = request(end, WRITE, 2, 0, 64);
        post(end, good);
        post_sends(end, 3, 4);
        expect_sent(end, 0);
        expect_completion(end->send_cq, 1, IBV_WC_REM_ACCESS_ERR);
        expect_flushed(end->send_cq, 2, 5);
        expect_flushed(end->recv_cq, 100, 4);
        expect_state(end, IBV_QPS_ERR);
        expect_silence(end);
    }
}

CHECK(both_queues_on_one_cq, PAIR, "On a shared CQ, each queue is flushed in its own order.",
      ERROR_QP)
{
    struct ibv_cq *cq = make_cq(64);
    struct end *end = CONNECT(.send_cq = cq, .recv_cq = cq);

    ON (A) {
        uint64_t next_send = 0, next_receive = 100;

        post_sends(end, next_send, 10);
        post_receives(end, next_receive, 10);
        move_to(end, IBV_QPS_ERR);
        for (int i = 0; i < 20; i++) {
            struct ibv_wc wc = next_completion(cq);

            expect_status(&wc, IBV_WC_WR_FLUSH_ERR, IBV_WC_WR_FLUSH_ERR);
            EXPECT_EQ(wc.wr_id, wc.wr_id < 100 ? next_send++ : next_receive++);
        }
        EXPECT_EQ(next_send, 10);
        expect_silence(end);
    }
}

/* Successes, and then flushes. */
static void expect_each_once(struct ibv_cq *cq, int count)
{
    bool failed = false;

    for (int id = 0; id < count; id++) {
        struct ibv_wc wc = next_completion(cq);

        EXPECT_EQ(wc.wr_id, id);
        expect_status(&wc, failed ? IBV_WC_WR_FLUSH_ERR : IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR);
        failed |= wc.status != IBV_WC_SUCCESS;
    }
    expect_empty(cq);
}

static const struct operation {
    const char *name;
    enum ibv_wr_opcode opcode;
} operations[] = {{"send", SEND}, {"write", WRITE}, {"read", READ}};

CHECK(amid_transfers, PAIR,
      "Whenever ERR strikes, each request completes once: successes first, then flushes.", ERROR_QP,
      ROWS(operations))
{
    enum { REQUESTS = 16, LENGTH = 100000 };
    enum ibv_wr_opcode opcode = ((const struct operation *)self.row)->opcode;
    struct end *end = OPEN(.size = LENGTH);

    for (int round = 0; round < 10; round++) {
        during("round %d", round);
        end_reconnect(end);
        ON (B)
            for (int id = 0; id < REQUESTS; id++)
                post_recv(end, id, 0, LENGTH);
        ON (A) {
            for (int id = 0; id < REQUESTS; id++)
                post_op(end, opcode, id, 0, LENGTH);
            for (uint64_t until_us = now_us() + 40 * round; now_us() < until_us;)
                continue;
            move_to(end, IBV_QPS_ERR);
        }
        if (self.side == B)
            move_to(end, IBV_QPS_ERR);
        expect_each_once(self.side == A ? end->send_cq : end->recv_cq, REQUESTS);
    }
}

CHECK(wakes_a_sleeper, SOLO, "A flush raises a completion event, even if armed for solicited only.",
      MAN("ibv_req_notify_cq"))
{
    struct end *end = CONNECT(.channel = true);

    post_recv(end, 1, 0, 64);
    MUST(ibv_req_notify_cq(end->recv_cq, 1));
    move_to(end, IBV_QPS_ERR);
    EXPECT(readable(end->channel->fd, self.patience_ms));
    expect_flushed(end->recv_cq, 1, 1);
}
