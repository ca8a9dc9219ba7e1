/* Completion queues: polling, sharing, resizing and overrun. */
#include "conform/work.h"

#define GROUP "cq"
#define POLL  MAN("ibv_poll_cq")

/* A sure way to put entries in a CQ, with no traffic. */
static void add_flushes(struct end *end, uint64_t first, int count)
{
    move_to(end, IBV_QPS_RESET);
    climb_to(end, IBV_QPS_INIT);
    for (int i = 0; i < count; i++)
        post_recv(end, first + i, 0, 8);
    move_to(end, IBV_QPS_ERR);
}

/* Returns once `count` more receives have certainly completed at B, without polling for them. */
static void deliver(struct end *end, uint64_t first, int count)
{
    for (int i = 0; i < count; i++) {
        ON (B)
            post_recv(end, first + i, 0, 8);
        ON (A)
            perform_op(end, SEND, 0, 8);
    }
    ON (A)
        perform_op(end, READ, 0, 8);
}

CHECK(poll_takes_what_is_asked, PAIR, "A poll returns the oldest entries, and no more than asked.",
      POLL)
{
    struct end *end = CONNECT();
    struct ibv_wc wcs[8] = {[3].wr_id = 77};

    deliver(end, 0, 5);
    ON (B) {
        EXPECT_EQ(ibv_poll_cq(end->recv_cq, 0, wcs), 0);
        EXPECT_EQ(ibv_poll_cq(end->recv_cq, 3, wcs), 3);
        EXPECT_EQ(wcs[3].wr_id, 77);
        EXPECT_EQ(ibv_poll_cq(end->recv_cq, 5, wcs + 3), 2);
        EXPECT_EQ(ibv_poll_cq(end->recv_cq, 3, wcs + 5), 0);
        for (int i = 0; i < 5; i++)
            EXPECT_EQ(wcs[i].wr_id, i);
    }
}

CHECK(holds_its_size, PAIR, "A CQ holds as many entries as its cqe says, again and again.",
      MAN("ibv_create_cq"))
{
    struct ibv_cq *cq = make_cq(5);
    struct end *end = CONNECT(.recv_cq = cq);

    EXPECT_GE(cq->cqe, 5);
    for (int round = 0; round < 3; round++) {
        deliver(end, 0, cq->cqe);
        ON (B)
            for (int id = 0; id < cq->cqe; id++)
                expect_received(end, id, 8);
    }
    expect_no_event();
}

CHECK(shared_by_qps, PAIR, "QPs that share a CQ are told apart by qp_num.", POLL)
{
    struct ibv_cq *cq = make_cq(64);
    struct end *ends[3];

    for (size_t i = 0; i < COUNT(ends); i++)
        ends[i] = CONNECT(.send_cq = cq, .recv_cq = cq);
    for (size_t i = 0; i < 2 * COUNT(ends); i++)
        expect_traffic(ends[i % COUNT(ends)]);
}

CHECK(qp_destroyed_with_entries_unpolled, PAIR,
      "Destroying a QP whose completions are unpolled leaves those of the other QPs whole.",
      RDMA_CORE("providers/mlx4/cq.c, __mlx4_cq_clean"))
{
    enum { DOOMED = 1000, ROUNDS = 6 };
    struct ibv_cq *cq = make_cq(64);
    struct end *doomed = CONNECT(.send_cq = cq, .recv_cq = cq);
    struct end *end = CONNECT(.send_cq = cq, .recv_cq = cq);

    for (int round = 0; round < ROUNDS; round++) {
        ON (B) {
            post_recv(end, round, 0, 8);
            post_op(doomed, WRITE, DOOMED, 0, 8);
        }
        ON (A)
            perform_op(end, SEND, 0, 8);
    }
    ON (B) {
        linger();
        end_destroy_qp(doomed);
        /* It may take over the number or the memory of the old one. */
        OPEN(.send_cq = cq, .recv_cq = cq);
        for (int round = 0; round < ROUNDS;) {
            struct ibv_wc wc = next_completion(cq);

            if (wc.wr_id == DOOMED)
                continue;
            EXPECT_EQ(wc.wr_id, round++);
            EXPECT_EQ(wc.qp_num, end->qp->qp_num);
            expect_status(&wc, IBV_WC_SUCCESS, IBV_WC_SUCCESS);
        }
        for (struct ibv_wc wc; poll_once(cq, &wc);)
            EXPECT_EQ(wc.wr_id, DOOMED);
    }
    expect_traffic(end);
}

static void resize(struct ibv_cq *cq, int entries)
{
    int error = ibv_resize_cq(cq, entries);

    need(error != EOPNOTSUPP, "ibv_resize_cq");
    MUST(error);
    EXPECT_GE(cq->cqe, entries);
}

CHECK(resize_keeps_entries, PAIR, "A resize, up or down, keeps the unpolled entries in order.",
      MAN("ibv_resize_cq"))
{
    struct end *end = CONNECT(.recv_cq = make_cq(7));

    /* The entries then straddle the end of the ring. */
    for (int i = 0; i < 5; i++)
        expect_traffic(end);
    deliver(end, 0, 6);
    resize(end->recv_cq, 100);
    deliver(end, 6, 20);
    resize(end->recv_cq, 30);
    deliver(end, 26, 4);
    ON (B)
        for (int id = 0; id < 30; id++)
            expect_received(end, id, 8);
}

CHECK(resize_refused, PAIR, "A size below the unpolled entries or above max_cqe is EINVAL.",
      MAN("ibv_resize_cq") "; " RDMA_CORE("tests/test_cq.py"))
{
    struct end *end = CONNECT();

    resize(end->recv_cq, 15);
    deliver(end, 0, 12);
    ON (B) {
        EXPECT_ERRNO(ibv_resize_cq(end->recv_cq, 2), EINVAL);
        EXPECT_ERRNO(ibv_resize_cq(end->recv_cq, dev.attr.max_cqe + 1), EINVAL);
        for (int id = 0; id < 12; id++)
            expect_received(end, id, 8);
    }
}

static struct end *overrun(void)
{
    struct ibv_cq *cq = make_cq(4);
    struct end *end = OPEN(.recv_cq = cq, .depth = 2 * cq->cqe + 2);

    add_flushes(end, 0, 2 * cq->cqe + 2);
    return end;
}

CHECK(overrun, SOLO, "More completions than a CQ holds raise IBV_EVENT_CQ_ERR.", POLL)
{
    expect_event(IBV_EVENT_CQ_ERR, overrun()->recv_cq);
}

CHECK(overrun_spares_other_cqs, PAIR, "An overrun leaves QPs that do not use that CQ at work.",
      POLL)
{
    struct end *end = CONNECT();

    expect_event(IBV_EVENT_CQ_ERR, overrun()->recv_cq);
    expect_traffic(end);
}

CHECK(overrun_breaks_the_qp, PAIR,
      "A QP whose completion finds the CQ full goes to ERR with IBV_EVENT_QP_FATAL.",
      MAN("ibv_get_async_event") "; " LINUX("sw/rxe/rxe_resp.c, RESPST_ERR_CQ_OVERFLOW"))
{
    struct ibv_cq *cq = make_cq(4);
    int too_many = 2 * cq->cqe + 2;
    struct end *end = CONNECT(.recv_cq = cq, .depth = too_many);
    struct ibv_async_event event;

    ON (B)
        for (int id = 0; id < too_many; id++)
            post_recv(end, id, 0, 8);
    ON (A)
        for (int id = 0; id < too_many; id++)
            post_op(end, SEND, id, 0, 8);
    ON (B) {
        await_state(end, IBV_QPS_ERR);
        do {
            if (!next_event(&event, self.patience_ms))
                fail("expected IBV_EVENT_QP_FATAL, seen none in %d ms", self.patience_ms);
        } while (event.event_type == IBV_EVENT_CQ_ERR);
        EXPECT_EQ(event.event_type, IBV_EVENT_QP_FATAL);
        EXPECT(event.element.qp == end->qp);
    }
}
