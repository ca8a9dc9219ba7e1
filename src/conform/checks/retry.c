/* Receiver not ready, and the transport timer. Times are only ever held to a lower bound. */
#include "conform/work.h"

#define GROUP "retry"
#define RNR   LINUX("sw/rdmavt/qp.c, rvt_ruc_loopback and ib_rvt_rnr_table")
#define TIMER MAN("rdma_set_option") "; " LINUX("sw/rxe/rxe_comp.c")

static const struct operation {
    const char *name;
    enum ibv_wr_opcode opcode;
    size_t length;
} needing_receive[] = {
    {"send", SEND, 64},
    {"long-send", SEND, 60000},
    {"write-imm", WRITE_IMM, 64},
    {"long-write-imm", WRITE_IMM, 60000},
};

CHECK(rnr_waits_for_receive, PAIR | RC | XRC,
      "With rnr_retry 7 a message waits as long as it takes, and then arrives once; later requests "
      "wait behind it.",
      RNR, ROWS(needing_receive))
{
    const struct operation *operation = self.row;
    struct end *end = OPEN();

    end->attr.min_rnr_timer = 6; /* 0.08 ms, so that lingering outlasts seven retries */
    end->attr.retry_cnt = 1;
    end_connect(end);
    ON (A) {
        fill(end->buffer, end->size, 1);
        post_op(end, operation->opcode, 1, 0, operation->length);
        post_op(end, WRITE, 2, end->size - 8, 8);
    }
    expect_silence(end);
    ON (B) {
        EXPECT_EQ(*word_at(end, end->size - 8), 0);
        post_recv(end, 1, 0, operation->length);
        post_recv(end, 2, 0, operation->length);
        expect_received(end, 1, operation->length);
        expect_bytes(end->buffer, operation->length, 1);
    }
    ON (A) {
        expect_sent(end, 1);
        expect_sent(end, 2);
    }
    expect_empty(end->recv_cq);
}

static const struct count {
    const char *name;
    int retries;
} counts[] = {{"0", 0}, {"1", 1}, {"6", 6}};

CHECK(rnr_exceeded, PAIR,
      "After rnr_retry waits of the responder's min_rnr_timer, the send fails with "
      "IBV_WC_RNR_RETRY_EXC_ERR. Only the requester goes to ERR.",
      RNR, ROWS(counts))
{
    int retries = ((const struct count *)self.row)->retries;
    struct end *end = OPEN();

    end->attr.rnr_retry = retries;
    end->attr.min_rnr_timer = self.side == B ? 20 : 1; /* 10.24 ms and 0.01 ms */
    end_connect(end);
    ON (A) {
        uint64_t start_us = now_us();

        post_op(end, SEND, 1, 0, 64);
        post_op(end, WRITE, 2, 0, 64);
        expect_completion(end->send_cq, 1, IBV_WC_RNR_RETRY_EXC_ERR);
        /* A timer that counts in ticks may end up to one tick early. */
        EXPECT_GE(now_us() - start_us, retries * 10240 / 2);
        expect_flushed(end->send_cq, 2, 1);
    }
    expect_state(end, self.side == A ? IBV_QPS_ERR : IBV_QPS_RTS);
}

CHECK(rnr_count_is_per_request, PAIR, "Each request has the full rnr_retry count.", RNR)
{
    struct end *end = OPEN();

    end->attr.rnr_retry = 6;
    end->attr.min_rnr_timer = 25; /* 61.44 ms */
    end_connect(end);
    for (int id = 0; id < 8; id++) {
        ON (A)
            post_op(end, SEND, id, 0, 8);
        ON (B) {
            linger();
            post_recv(end, id, 0, 8);
        }
        ON (A)
            expect_sent(end, id);
    }
}

CHECK(rnr_holds_up_no_other_qp, PAIR, "A QP that waits for a receive does not hold up another.",
      RNR)
{
    struct end *waiting = CONNECT(), *end = CONNECT();

    ON (A)
        for (int id = 0; id < 32; id++)
            post_op(waiting, SEND, id, 0, waiting->size);
    for (int i = 0; i < 10; i++)
        expect_traffic(end);
}

CHECK(unreliable_never_waits, PAIR | UC | UD,
      "An unreliable SEND that finds no receive succeeds and is dropped; the next one arrives.",
      LINUX("sw/rxe/rxe_resp.c, RESPST_ERR_RNR"))
{
    struct end *end = CONNECT(), *marker = CONNECT();

    ON (A)
        perform_op(end, SEND, 0, 8);
    expect_traffic(marker);
    linger();
    expect_traffic(end);
}

static const struct absence {
    const char *name;
    enum { IN_ERR, IN_RESET, DESTROYED } kind;
    enum ibv_wr_opcode opcode;
} absences[] = {
    {"send-to-err", IN_ERR, SEND},
    {"write-to-err", IN_ERR, WRITE},
    {"read-from-reset", IN_RESET, READ},
    {"write-to-destroyed", DESTROYED, WRITE},
    {"atomic-to-reset", IN_RESET, FETCH_ADD},
};

static struct end *with_short_timer(void)
{
    struct end *end = OPEN();

    end->attr.timeout = 12; /* 16.8 ms */
    end->attr.retry_cnt = 3;
    return end;
}

CHECK(exceeded, PAIR,
      "With no answer, a request fails with IBV_WC_RETRY_EXC_ERR after retry_cnt timeouts, and "
      "those behind it are flushed.",
      TIMER, ROWS(absences))
{
    const struct absence *absence = self.row;
    struct end *end = end_connect(with_short_timer());
    size_t length = absence->opcode == FETCH_ADD ? 8 : end->size;

    ON (B) {
        if (absence->kind == DESTROYED)
            end_destroy_qp(end);
        else
            move_to(end, absence->kind == IN_ERR ? IBV_QPS_ERR : IBV_QPS_RESET);
    }
    ON (A) {
        uint64_t start_us = now_us();

        fill(end->buffer, end->size, 1);
        for (int id = 0; id < 3; id++)
            post_op(end, absence->opcode, id, 0, length);
        expect_completion(end->send_cq, 0, IBV_WC_RETRY_EXC_ERR);
        EXPECT_GE(now_us() - start_us, 3 * 16777 * 3 / 4);
        expect_flushed(end->send_cq, 1, 2);
        expect_state(end, IBV_QPS_ERR);
    }
    ON (B)
        expect_bytes(end->buffer, end->size, BLANK);
}

CHECK(reaches_a_late_peer, PAIR, "A request sent before the peer is in RTR arrives by a retry.",
      TIMER)
{
    struct end *end = OPEN();

    end->attr.timeout = 16; /* 268 ms */
    end_meet(end);
    ON (A) {
        climb_to(end, IBV_QPS_RTS);
        fill(end->buffer, end->size, 1);
        post_op(end, WRITE, 1, 0, end->size);
        expect_silence(end);
    }
    ON (B)
        climb_to(end, IBV_QPS_RTS);
    ON (A)
        expect_sent(end, 1);
    ON (B)
        expect_bytes(end->buffer, end->size, 1);
}

CHECK(timeout_zero_waits_for_ever, PAIR, "With timeout 0, the timer never runs out.",
      LINUX("sw/rxe/rxe_qp.c, rxe_qp_from_attr"))
{
    struct end *end = OPEN();

    end->attr.timeout = 0;
    end->attr.retry_cnt = 0;
    end_connect(end);
    ON (B)
        move_to(end, IBV_QPS_ERR);
    ON (A) {
        post_op(end, WRITE, 1, 0, 8);
        for (int i = 0; i < 4; i++)
            expect_silence(end);
    }
}

CHECK(psn_ahead, PAIR, "A request whose PSN is ahead of the expected one is never carried out.",
      LINUX("sw/rxe/rxe_resp.c, check_psn"))
{
    struct end *end = with_short_timer();

    end_meet(end);
    end->attr.sq_psn = (end->attr.sq_psn + 1000) & 0xffffff;
    climb_to(end, IBV_QPS_RTS);
    ON (A) {
        fill(end->buffer, end->size, 1);
        post_op(end, WRITE, 1, 0, end->size);
        expect_completion(end->send_cq, 1, IBV_WC_RETRY_EXC_ERR);
    }
    ON (B)
        expect_bytes(end->buffer, end->size, BLANK);
}

CHECK(duplicate_is_not_carried_out, PAIR,
      "A SEND with a PSN that the responder has passed is acknowledged, and takes no receive.",
      LINUX("sw/rxe/rxe_resp.c, check_psn"))
{
    struct end *end = CONNECT();

    expect_traffic(end);
    ON (B)
        post_recv(end, 1, 0, 8);
    ON (A) {
        move_to(end, IBV_QPS_RESET);
        climb_to(end, IBV_QPS_RTS);
        perform_op(end, SEND, 0, 8);
    }
    ON (B)
        expect_silence(end);
}
