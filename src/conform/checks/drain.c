/* The two states that halt only the send queue: SQD and SQE. */
#include "conform/work.h"

#define GROUP     "state-machine"
#define STATE_OPS LINUX("sw/rdmavt/qp.c, ib_rvt_state_ops")

static void drain_with_notice(struct end *end)
{
    end->attr.en_sqd_async_notify = 1;
    MUST(try_modify(end, IBV_QPS_SQD, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
}

static void drain(struct end *end)
{
    move_to(end, IBV_QPS_SQD);
    WAIT_UNTIL (!query_qp(end->qp).sq_draining) {
    }
}

CHECK(sqd_shows_in_query, SOLO | RC | UC | UD,
      "RTS to SQD with only the state in the mask shows as SQD, and raises no event.",
      MAN("ibv_modify_qp") "; " MAN("ibv_query_qp"))
{
    NEED_SQD();

    struct end *end = CONNECT();

    /* Outside the mask, this must be ignored. */
    end->attr.en_sqd_async_notify = 1;
    move_to(end, IBV_QPS_SQD);
    expect_state(end, IBV_QPS_SQD);
    expect_no_event();
}

CHECK(sqd_event_once, SOLO | RC | UC | UD,
      "IBV_EVENT_SQ_DRAINED comes once for each move to SQD that asks for it.",
      MAN("ibv_modify_qp") "; " MAN("ibv_get_async_event"))
{
    NEED_SQD();

    struct end *end = CONNECT();

    for (int round = 0; round < 2; round++) {
        drain_with_notice(end);
        expect_event(IBV_EVENT_SQ_DRAINED, end->qp);
        EXPECT_EQ(query_qp(end->qp).sq_draining, 0);
        move_to(end, IBV_QPS_RTS);
    }
    drain(end);
    expect_no_event();
}

CHECK(sqd_holds_then_releases, PAIR | RC | UC | UD,
      "Sends posted in SQD are held, and the return to RTS alone releases them, in order.",
      STATE_OPS)
{
    NEED_SQD();

    struct end *end = CONNECT();

    ON (B)
        for (int id = 0; id < 3; id++)
            post_recv(end, id, 64 * id, 64);
    ON (A) {
        drain(end);
        for (int id = 0; id < 3; id++) {
            fill(end->buffer + 64 * id, 64, id + 1);
            post_op(end, SEND, id, 64 * id, 64);
        }
    }
    expect_silence(end);
    ON (A)
        move_to(end, IBV_QPS_RTS);
    during("after the return to RTS");
    for (int id = 0; id < 3; id++) {
        if (self.side == A)
            expect_sent(end, id);
        else
            expect_received(end, id, 64);
        expect_bytes(end->buffer + 64 * id, 64, id + 1);
    }
}

CHECK(sqd_finishes_started_work, PAIR,
      "A message under way goes on in SQD; the queue is drained only when it has completed.",
      STATE_OPS "; " MAN("ibv_get_async_event"))
{
    NEED_SQD();

    struct end *end = CONNECT();

    ON (A) {
        /* With no receive for it, the SEND stays under way for as long as the check likes. */
        struct ibv_send_wr *first = request(end, WRITE, 1, 0, 8);

        first->next = request(end, SEND, 2, 0, 64);
        post(end, first);
        expect_sent(end, 1);
        linger();
        drain_with_notice(end);
        post_op(end, WRITE, 3, 0, 8);
        expect_no_event();
        EXPECT_EQ(query_qp(end->qp).sq_draining, 1);
    }
    ON (B)
        post_recv(end, 1, 0, 64);
    ON (A) {
        expect_event(IBV_EVENT_SQ_DRAINED, end->qp);
        expect_sent(end, 2);
        expect_silence(end);
        move_to(end, IBV_QPS_RTS);
        expect_sent(end, 3);
    }
}

CHECK(sqd_amid_transfers, PAIR, "Pausing a busy send queue in SQD loses and repeats nothing.",
      STATE_OPS)
{
    NEED_SQD();

    enum { MESSAGES = 8, LENGTH = 256 * 1024 };
    struct end *end = CONNECT(.size = MESSAGES * LENGTH);

    ON (A) {
        fill(end->buffer, end->size, 1);
        for (int id = 0; id < MESSAGES; id++)
            post_op(end, WRITE, id, id * LENGTH, LENGTH);
        drain(end);
        move_to(end, IBV_QPS_RTS);
        for (int id = 0; id < MESSAGES; id++)
            expect_sent(end, id);
        expect_empty(end->send_cq);
    }
    ON (B)
        expect_bytes(end->buffer, end->size, 1);
}

CHECK(sqd_still_responds, PAIR | RC | UC | UD, "A QP in SQD goes on receiving.", STATE_OPS)
{
    NEED_SQD();

    struct end *end = CONNECT();

    ON (B)
        drain(end);
    expect_traffic(end);
    if (self.transport == RC && self.side == A)
        perform_op(end, READ, 0, 4 * KIB);
}

CHECK(sqd_to_err_flushes, SOLO | RC | UC | UD, "Sends held in SQD are flushed by a move to ERR.",
      STATE_OPS)
{
    NEED_SQD();

    struct end *end = CONNECT();

    drain(end);
    for (int id = 0; id < 3; id++)
        post_op(end, SEND, id, 0, 64);
    move_to(end, IBV_QPS_ERR);
    expect_flushed(end->send_cq, 0, 3);
}

/* Returns the state in which a local error leaves the QP. */
static enum ibv_qp_state break_send_queue(struct end *end)
{
    struct ibv_send_wr *wr = request(end, SEND, 1, 0, 200);

    wr->sg_list->lkey = wrong_key(end->mr->lkey);
    wr->next = request(end, SEND, 2, 0, 64);
    post(end, wr);
    EXPECT_NE(next_completion(end->send_cq).status, IBV_WC_SUCCESS);
    expect_flushed(end->send_cq, 2, 1);
    return query_qp(end->qp).qp_state;
}

CHECK(send_error_halts_queue, SOLO | UC | UD,
      "A local send error puts a UC or UD QP in SQE (or ERR), where later sends are flushed.",
      STATE_OPS)
{
    struct end *end = CONNECT();
    enum ibv_qp_state state = break_send_queue(end);

    if (state != IBV_QPS_ERR)
        expect_state(end, IBV_QPS_SQE);
    note("%s", state_name(state));
    post_op(end, SEND, 3, 0, 64);
    expect_flushed(end->send_cq, 3, 1);
}

CHECK(sqe_receives_and_recovers, PAIR | UC | UD,
      "A QP in SQE goes on receiving, and sends again after a return to RTS.",
      STATE_OPS "; " LINUX("core/verbs.c, qp_state_table"))
{
    struct end *end = CONNECT();

    ON (A) {
        post_recv(end, 7, 0, 64);
        need(break_send_queue(end) == IBV_QPS_SQE, "SQE state");
    }
    ON (B)
        perform_op(end, SEND, 0, 64);
    ON (A) {
        expect_received(end, 7, 64);
        move_to(end, IBV_QPS_RTS);
    }
    expect_traffic(end);
}

CHECK(sqe_transitions, SOLO | UC | UD, "SQE leads only to RTS, ERR and RESET.",
      LINUX("core/verbs.c, qp_state_table"))
{
    struct end *end = OPEN();

    for (enum ibv_qp_state to = IBV_QPS_RESET; to <= IBV_QPS_ERR; to++) {
        bool legal = to == IBV_QPS_RESET || to == IBV_QPS_RTS || to == IBV_QPS_ERR;

        during("SQE to %s", state_name(to));
        end_reconnect(end);
        need(break_send_queue(end) == IBV_QPS_SQE, "SQE state");
        EXPECT_ERRNO(try_modify(end, to, IBV_QP_STATE), legal ? 0 : EINVAL);
        expect_state(end, legal ? to : IBV_QPS_SQE);
    }
}
