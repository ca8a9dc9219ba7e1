/* Shared receive queues. */
#include "conform/work.h"

#define GROUP  "srq"
#define MODIFY MAN("ibv_modify_srq")

static struct ibv_srq_attr query_srq(struct ibv_srq *srq)
{
    struct ibv_srq_attr attr;

    MUST(ibv_query_srq(srq, &attr));
    return attr;
}

static int set_limit(struct ibv_srq *srq, uint32_t limit)
{
    return ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = limit}, IBV_SRQ_LIMIT);
}

static void consume(struct end *end, uint64_t id)
{
    ON (A)
        perform_op(end, SEND, 0, 8);
    ON (B)
        expect_received(end, id, 8);
}

CHECK(as_asked, SOLO, "A new SRQ has at least the capacities asked for, and no limit armed.",
      MAN("ibv_create_srq"))
{
    struct ibv_srq_attr attr = query_srq(make_srq(37));

    EXPECT_GE(attr.max_wr, 37);
    EXPECT_GE(attr.max_sge, USUAL_SGES);
    EXPECT_EQ(attr.srq_limit, 0);
}

CHECK(serves_several_qps, PAIR | RC | UD,
      "QPs draw receives from the SRQ in turn; each completes on its own CQ, with its own number.",
      MAN("ibv_post_srq_recv"))
{
    struct ibv_srq *srq = make_srq(16);
    struct end *ends[3];

    for (size_t i = 0; i < COUNT(ends); i++)
        ends[i] = CONNECT(.srq = srq);
    ON (B)
        for (int id = 0; id < 9; id++)
            post_recv(ends[0], id, 256 * id, 256);
    for (int id = 0; id < 9; id++) {
        struct end *end = ends[id % COUNT(ends)];

        ON (A) {
            fill(end->buffer, 200, id + 1);
            perform_op(end, SEND, 0, 200);
        }
        ON (B) {
            expect_received(end, id, 200);
            expect_bytes(ends[0]->buffer + 256 * id, 200, id + 1);
        }
    }
}

CHECK(interleaved_long_messages, PAIR,
      "Long messages that arrive together each get a whole receive.", MAN("ibv_post_srq_recv"))
{
    enum { QPS = 4, LENGTH = 300000 };
    struct ibv_srq *srq = make_srq(QPS);
    struct end *ends[QPS];

    for (int i = 0; i < QPS; i++)
        ends[i] = CONNECT(.srq = srq, .size = LENGTH);
    ON (B)
        for (int i = 0; i < QPS; i++)
            post_recv(ends[i], i, 0, LENGTH);
    ON (A) {
        for (int i = 0; i < QPS; i++)
            fill(ends[i]->buffer, LENGTH, i + 1);
        for (int i = 0; i < QPS; i++)
            post_op(ends[i], SEND, i, 0, LENGTH);
    }
    ON (B) {
        for (int i = 0; i < QPS; i++) {
            struct ibv_wc wc = next_completion(ends[i]->recv_cq);

            expect_status(&wc, IBV_WC_SUCCESS, IBV_WC_SUCCESS);
            EXPECT_LE(wc.wr_id, QPS - 1);
            expect_bytes(ends[wc.wr_id]->buffer, LENGTH, i + 1);
        }
    }
}

CHECK(empty_is_not_ready, PAIR, "A SEND to an empty SRQ is tried again until a receive is there.",
      LINUX("sw/rxe/rxe_resp.c, get_srq_wqe"))
{
    struct end *end = CONNECT(.srq = make_srq(4));

    ON (A)
        post_op(end, SEND, 1, 0, 8);
    expect_silence(end);
    ON (B)
        post_recv(end, 2, 0, 8);
    ON (A)
        expect_sent(end, 1);
}

CHECK(full, SOLO, "An SRQ takes max_wr receives, and one more is ENOMEM.", MAN("ibv_post_srq_recv"))
{
    struct end *end = OPEN(.srq = make_srq(8));
    struct ibv_sge sge = sge_at(end, 0, 8);

    for (uint32_t id = query_srq(end->srq).max_wr; id > 0; id--)
        post_recv(end, id, 0, 8);
    EXPECT_ERRNO(try_post_recv(end, 99, &sge, 1), ENOMEM);
}

CHECK(qp_has_no_queue_of_its_own, SOLO, "ibv_post_recv on a QP that has an SRQ is refused.",
      MAN("ibv_post_recv"))
{
    struct end *end = CONNECT(.srq = make_srq(8));
    struct ibv_sge sge = sge_at(end, 0, 8);
    struct ibv_recv_wr wr = {1, NULL, &sge, 1}, *bad_wr = NULL;

    EXPECT_EITHER(ibv_post_recv(end->qp, &wr, &bad_wr), EINVAL, ENOMEM);
}

CHECK(limit_event, PAIR,
      "IBV_EVENT_SRQ_LIMIT_REACHED comes once, when the receives drop below the limit, which is "
      "then disarmed until set again.",
      MODIFY "; " LINUX("sw/rxe/rxe_resp.c, get_srq_wqe"))
{
    struct end *end = CONNECT(.srq = make_srq(16));

    for (int id = 0; id < 8; id++)
        post_recv(end, id, 0, 8);
    for (int round = 0; round < 2; round++) {
        uint32_t limit = 7 - 3 * round;

        MUST(set_limit(end->srq, limit));
        EXPECT_EQ(query_srq(end->srq).srq_limit, limit);
        consume(end, 3 * round);
        expect_no_event();
        consume(end, 3 * round + 1);
        ON (B) {
            expect_event(IBV_EVENT_SRQ_LIMIT_REACHED, end->srq);
            EXPECT_EQ(query_srq(end->srq).srq_limit, 0);
        }
        consume(end, 3 * round + 2);
    }
    expect_no_event();
}

CHECK(limit_too_high, SOLO, "A limit above the SRQ's size is EINVAL and changes nothing.", MODIFY)
{
    struct ibv_srq *srq = make_srq(8);

    EXPECT_ERRNO(set_limit(srq, 4 * query_srq(srq).max_wr), EINVAL);
    EXPECT_EQ(query_srq(srq).srq_limit, 0);
}

CHECK(resize, PAIR, "An SRQ that is made larger keeps its receives, and takes more.", MODIFY)
{
    need(device_has(IBV_DEVICE_SRQ_RESIZE), "SRQ resizing");
    struct end *end = CONNECT(.srq = make_srq(4));

    for (int i = 0; i < 3; i++)
        expect_traffic(end);
    for (int id = 0; id < 40; id++) {
        if (id == 4)
            MUST(ibv_modify_srq(end->srq, &(struct ibv_srq_attr){.max_wr = 40}, IBV_SRQ_MAX_WR));
        post_recv(end, id, 0, 8);
    }
    for (int id = 0; id < 40; id++)
        consume(end, id);
}

CHECK(keys_of_its_own_pd, PAIR, "An SRQ's receives are checked against its PD, not the QP's.",
      MAN("ibv_create_srq") "; " LINUX("sw/rdmavt/qp.c, init_sge"))
{
    struct end *end = CONNECT(.srq = make_srq(4), .pd = MADE(ibv_alloc_pd(dev.context)));

    ON (B) {
        struct ibv_sge sge = sge_at(end, 0, 8);

        sge.lkey = make_mr(end->srq->pd, end->buffer, 8, IBV_ACCESS_LOCAL_WRITE)->lkey;
        MUST(try_post_recv(end, 1, &sge, 1));
    }
    consume(end, 1);
}
