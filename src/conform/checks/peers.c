/* A peer that dies, leaves or is stopped. */
#include "conform/work.h"

#define GROUP "peer"
#define TIMER LINUX("sw/rxe/rxe_comp.c")

enum { LENGTH = 1024 * 1024, IN_FLIGHT = 8, BEFORE_KILL = 3 };

static const struct operation {
    const char *name;
    enum ibv_wr_opcode opcode;
    size_t length;
} operations[] = {
    {"send", SEND, LENGTH},   {"write", WRITE, LENGTH}, {"read", READ, LENGTH},
    {"small-send", SEND, 64}, {"atomic", FETCH_ADD, 8},
};

static noreturn void serve_for_ever(struct end *end)
{
    for (;;) {
        next_completion(end->recv_cq);
        post_recv(end, 0, 0, LENGTH);
    }
}

static struct end *connect_for_streaming(uint8_t timeout, uint8_t retries)
{
    struct end *end = OPEN(.size = LENGTH);

    end->attr.timeout = timeout;
    end->attr.retry_cnt = retries;
    end_connect(end);
    for (int id = 0; id < 32; id++)
        post_recv(end, id, 0, LENGTH);
    return end;
}

/* Keeps the queue full, kills B, and returns the first completion that is not a success. Returns a
 * success instead if B's QP goes on answering. */
static struct ibv_wc kill_amid_transfers(struct end *end)
{
    const struct operation *operation = self.row;
    struct ibv_wc wc = {0};

    if (self.side == B)
        serve_for_ever(end);
    for (int id = 0; id < IN_FLIGHT; id++)
        post_op(end, operation->opcode, id, 0, operation->length);
    for (int id = 0; id < 3 * IN_FLIGHT; id++) {
        if (id == BEFORE_KILL)
            kill_process(B);
        wc = id < BEFORE_KILL ? expect_sent(end, id) : next_completion(end->send_cq);
        EXPECT_EQ(wc.wr_id, id);
        if (wc.status != IBV_WC_SUCCESS)
            break;
        post_op(end, operation->opcode, id + IN_FLIGHT, 0, operation->length);
    }
    return wc;
}

static void expect_breakdown(struct end *end, struct ibv_wc wc)
{
    /* While the kernel tears a process down, its QP may outlive its regions. */
    if (wc.status != IBV_WC_REM_ACCESS_ERR && wc.status != IBV_WC_REM_OP_ERR)
        expect_status(&wc, IBV_WC_RETRY_EXC_ERR, IBV_WC_RETRY_EXC_ERR);
    note("%s", ibv_wc_status_str(wc.status));
    expect_flushed(end->send_cq, wc.wr_id + 1, IN_FLIGHT - 1);
    expect_flushed(end->recv_cq, 0, 32);
    expect_state(end, IBV_QPS_ERR);
}

CHECK(killed, PAIR,
      "When the peer is killed in mid-transfer, a request fails with IBV_WC_RETRY_EXC_ERR and the "
      "rest are flushed.",
      TIMER, ROWS(operations))
{
    struct end *end = connect_for_streaming(14, 2); /* 67 ms */

    expect_breakdown(end, kill_amid_transfers(end));
}

CHECK(killed_with_living_child, PAIR,
      "A killed peer's QP either fails as usual, or is kept wholly alive by a forked child that "
      "holds "
      "the device open.",
      TIMER "; " MAN("ibv_fork_init"), FIRST_ROWS(operations, 3))
{
    struct end *end = connect_for_streaming(14, 2);

    ON (A)
        perform_op(end, WRITE, 0, LENGTH);
    ON (B)
        fork_bystander();

    struct ibv_wc wc = kill_amid_transfers(end);
    if (wc.status == IBV_WC_SUCCESS)
        note("kept alive");
    else
        expect_breakdown(end, wc);
}

CHECK(sender_killed, TRIO, "A responder whose requester is killed in mid-message goes on serving.",
      LINUX("sw/rxe/rxe_resp.c"))
{
    struct end *end = OPEN(.size = LENGTH), *datagrams = CONNECT(.transport = UD);

    end_meet(end);
    if (self.side != C)
        climb_to(end, IBV_QPS_RTS);
    post_recv(datagrams, 1, 0, 64);
    for (int id = 0; self.side == A && id < 32; id++)
        post_recv(end, id, 0, LENGTH);
    barrier();
    if (self.side == B) {
        fill(end->buffer, LENGTH, 1);
        for (int id = 0; id < 32; id++)
            post_op(end, SEND, id, 0, LENGTH);
        serve_for_ever(end);
    }
    if (self.side == C) {
        await_departure();
        perform_op(datagrams, SEND, 0, 64);
        return;
    }
    expect_received(end, 0, LENGTH);
    kill_process(B);
    expect_received(datagrams, 1, 64);
    move_to(end, IBV_QPS_ERR);
    for (int id = 1; id < 32; id++) {
        struct ibv_wc wc = next_completion(end->recv_cq);

        EXPECT_EQ(wc.wr_id, id);
        expect_status(&wc, IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR);
    }
    expect_bytes(end->buffer, LENGTH, 1);
}

CHECK(death_goes_unnoticed_when_idle, PAIR | RC | UC | UD,
      "A QP with nothing outstanding learns nothing of its peer's death; unreliable sends to the "
      "dead succeed.",
      TIMER)
{
    struct end *end = CONNECT();

    post_recv(end, 1, 0, 64);
    expect_traffic(CONNECT());
    if (self.side == B)
        leave();
    await_departure();
    for (int i = 0; self.transport != RC && i < 100; i++)
        perform_op(end, SEND, 0, 64);
    expect_silence(end);
    expect_state(end, IBV_QPS_RTS);
}

static const struct farewell {
    const char *name;
    bool destroys;
} farewells[] = {{"exit", false}, {"destroy", true}};

CHECK(last_message_is_acknowledged, PAIR,
      "A SEND succeeds if the peer has seen its completion, though the peer then leaves at once.",
      LINUX("sw/rxe/rxe_resp.c, do_complete"), ROWS(farewells))
{
    struct end *end = CONNECT();

    post_recv(end, 1, 0, 64);
    barrier();
    if (self.side == B) {
        expect_received(end, 1, 64);
        if (((const struct farewell *)self.row)->destroys)
            end_destroy_qp(end);
        leave();
    }
    perform_op(end, SEND, 0, 64);
    await_departure();
}

CHECK(stopped_and_continued, PAIR,
      "A peer that is stopped for longer than all retries, and then continued, causes no error.",
      MAN("ibv_post_send") ": the device does the work, not the process", ROWS(operations))
{
    const struct operation *operation = self.row;
    struct end *end = connect_for_streaming(13, 2); /* 34 ms */

    fill(end->buffer, LENGTH, self.side == (operation->opcode == READ ? B : A) ? 1 : BLANK);
    ON (A) {
        perform_op(end, operation->opcode, 0, operation->length);
        stop_process(B);
        for (int id = 0; id < IN_FLIGHT; id++)
            post_op(end, operation->opcode, id, 0, operation->length);
        for (int waited_ms = 0; waited_ms < 150; waited_ms += LINGER_MS)
            linger();
        continue_process(B);
        for (int id = 0; id < IN_FLIGHT; id++)
            expect_sent(end, id);
    }
    if (operation->opcode == FETCH_ADD)
        EXPECT_EQ(*word_at(end, 0), IN_FLIGHT + self.side);
    else
        expect_bytes(end->buffer, operation->length, 1);
}

CHECK(stopped_peer_holds_up_no_datagram, PAIR | UD,
      "Datagrams to a stopped process complete at the sender, however many there are.",
      LINUX("hw/hfi1/ud.c"))
{
    struct end *end = CONNECT(), *marker = CONNECT(.transport = RC);

    expect_traffic(end);
    ON (A) {
        stop_process(B);
        for (int i = 0; i < 3000; i++)
            perform_op(end, SEND, 0, dev.mtu);
        continue_process(B);
    }
    expect_traffic(marker);
}
