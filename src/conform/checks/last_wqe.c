/* A QP on an SRQ says when it has taken its last receive. */
#include "conform/work.h"

#define GROUP    "last-wqe"
#define TEARDOWN LINUX("ulp/ipoib/ipoib.h, quoting section 10.3.1 of the InfiniBand specification")
#define ERROR_QP LINUX("sw/rdmavt/qp.c, rvt_error_qp")

CHECK(raised_once, SOLO | RC | UD,
      "A QP on an SRQ that is moved to ERR raises IBV_EVENT_QP_LAST_WQE_REACHED, once.",
      TEARDOWN "; " ERROR_QP)
{
    struct end *end = CONNECT(.srq = make_srq(8));

    post_recv(end, 1, 0, 64);
    move_to(end, IBV_QPS_ERR);
    expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, end->qp);
    move_to(end, IBV_QPS_ERR);
    expect_no_event();
    expect_empty(end->recv_cq);
}

CHECK(raised_again_after_reset, SOLO, "Each passage into ERR raises the event anew.", ERROR_QP)
{
    struct end *end = OPEN(.srq = make_srq(8));

    for (int round = 0; round < 3; round++) {
        end_reconnect(end);
        move_to(end, IBV_QPS_ERR);
        expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, end->qp);
    }
    expect_no_event();
}

CHECK(raised_by_a_failure, PAIR, "The event also comes when a failed request puts the QP in ERR.",
      LINUX("sw/rdmavt/qp.c, rvt_ruc_loopback"))
{
    struct end *end = CONNECT(.srq = make_srq(8));

    ON (A) {
        end->peer.rkey = wrong_key(end->peer.rkey);
        post_op(end, WRITE, 1, 0, 64);
        expect_completion(end->send_cq, 1, IBV_WC_REM_ACCESS_ERR);
        expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, end->qp);
        expect_no_event();
    }
}

CHECK(not_without_an_srq, SOLO | RC | UD, "A QP with its own receive queue raises no such event.",
      MAN("ibv_get_async_event"))
{
    struct end *end = CONNECT();

    move_to(end, IBV_QPS_ERR);
    expect_no_event();
}

CHECK(follows_the_last_completion, PAIR,
      "By the time of the event, each receive that the QP took has its completion in the CQ; the "
      "others stay in the SRQ.",
      TEARDOWN)
{
    enum { MESSAGES = 16, LENGTH = 200000 };
    struct ibv_srq *srq = make_srq(2 * MESSAGES);
    struct end *end = CONNECT(.srq = srq, .size = LENGTH), *other = CONNECT(.srq = srq);
    struct ibv_wc wc;
    int taken = 1;

    ON (B)
        for (int id = 0; id <= MESSAGES; id++)
            post_recv(end, id, 0, LENGTH);
    if (self.side == A) {
        for (int id = 0; id < MESSAGES; id++)
            post_op(end, SEND, id, 0, LENGTH);
    } else {
        expect_received(end, 0, LENGTH);
        move_to(end, IBV_QPS_ERR);
        expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, end->qp);
        while (poll_once(end->recv_cq, &wc)) {
            EXPECT_EQ(wc.wr_id, taken++);
            expect_status(&wc, IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR);
        }
        expect_silence(end);
    }
    ON (A)
        perform_op(other, SEND, 0, 64);
    ON (B)
        expect_received(other, taken, 64);
}

CHECK(srq_serves_the_others, PAIR | RC | UD,
      "When one QP enters ERR the SRQ is not flushed, and goes on serving its other QPs.", ERROR_QP)
{
    struct ibv_srq *srq = make_srq(8);
    struct end *broken = CONNECT(.srq = srq), *end = CONNECT(.srq = srq);

    ON (B) {
        for (int id = 0; id < 4; id++)
            post_recv(end, id, 0, 64);
        move_to(broken, IBV_QPS_ERR);
        expect_silence(broken);
        end_destroy_qp(broken);
    }
    for (int id = 0; id < 4; id++) {
        ON (A)
            perform_op(end, SEND, 0, 64);
        ON (B)
            expect_received(end, id, 64);
    }
}
