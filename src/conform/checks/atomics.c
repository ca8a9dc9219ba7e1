/* Compare-and-swap and fetch-and-add. */
#include "conform/work.h"

#define GROUP  "atomics"
#define SOURCE MAN("ibv_wr_post") "; " RDMA_CORE("tests/test_atomic.py")

static const struct step {
    const char *name;
    enum ibv_wr_opcode opcode;
    uint64_t before, compare_add, swap, after;
} steps[] = {
    {"add", FETCH_ADD, 0x01020304fffffff0, 0x1000000020, 0, 0x0102031500000010},
    {"add-wraps", FETCH_ADD, UINT64_MAX, 3, 0, 2},
    {"swap", COMPARE_SWAP, 0x0102030405060708, 0x0102030405060708, 0xa1a2a3a4a5a6a7a8,
     0xa1a2a3a4a5a6a7a8},
    {"no-swap", COMPARE_SWAP, 0x0102030405060708, 0x1102030405060708, 9, 0x0102030405060708},
};

CHECK(result, PAIR | RC | XRC, "An atomic works on a 64-bit word, and returns its former value.",
      SOURCE, ROWS(steps))
{
    const struct step *step = self.row;
    struct end *end = CONNECT();

    ON (B)
        *word_at(end, 8) = step->before;
    ON (A) {
        struct ibv_send_wr *wr = request(end, step->opcode, 1, 8, 8);

        wr->wr.atomic.compare_add = step->compare_add;
        wr->wr.atomic.swap = step->swap;
        struct ibv_wc wc = perform(end, wr);
        EXPECT_EQ(wc.opcode, step->opcode == FETCH_ADD ? IBV_WC_FETCH_ADD : IBV_WC_COMP_SWAP);
        EXPECT_EQ(wc.byte_len, 8);
    }
    EXPECT_EQ(*word_at(end, 8), self.side == A ? step->before : step->after);
    EXPECT_EQ(*word_at(end, 0) | *word_at(end, 16), 0);
}

CHECK(pipelined, PAIR, "Atomics posted together are each done once, in order.", SOURCE)
{
    struct end *end = CONNECT();

    ON (A) {
        for (int id = 0; id < 32; id++) {
            struct ibv_send_wr *wr = request(end, FETCH_ADD, id, 8 * id, 8);

            aim(wr, end->peer.addr, end->peer.rkey);
            post(end, wr);
        }
        for (int id = 0; id < 32; id++) {
            expect_sent(end, id);
            EXPECT_EQ(*word_at(end, 8 * id), id);
        }
    }
    ON (B)
        EXPECT_EQ(*word_at(end, 0), 32);
}

/* Connects each other process to A, and returns this process's end (either one, for A). */
static struct end *connect_to_a(void)
{
    struct end *ends[MAX_SIDES] = {NULL, OPEN(), OPEN()};

    for (enum side side = B; side <= C; side++) {
        struct end_address of_a = end_address(ends[side]), of_other = of_a;

        SHARE(A, of_a);
        SHARE(side, of_other);
        ends[side]->peer = self.side == A ? of_other : of_a;
        if (self.side == A || self.side == side)
            climb_to(ends[side], IBV_QPS_RTS);
    }
    return ends[self.side == A ? B : self.side];
}

CHECK(contended, TRIO, "Atomics from two processes on one word lose no update.", SOURCE)
{
    enum { EACH = 500 };
    struct end *end = connect_to_a();

    offer(end, A, (uintptr_t)end->buffer, end->mr->rkey);
    for (int done = 0; self.side == B && done < EACH; done++)
        perform_op(end, FETCH_ADD, 0, 8);
    for (int done = 0; self.side == C && done < EACH;) {
        struct ibv_send_wr *wr = request(end, COMPARE_SWAP, 1, 0, 8);
        uint64_t guess = *word_at(end, 0);

        wr->wr.atomic.compare_add = guess;
        wr->wr.atomic.swap = guess + 1;
        perform(end, wr);
        if (*word_at(end, 0) == guess) {
            *word_at(end, 0) = guess + 1;
            done++;
        }
    }
    ON (A)
        EXPECT_EQ(*word_at(end, 0), 2 * EACH);
}

/* Returns once A has seen the request refused, at the post or by the responder. */
static bool post_misaligned(struct end *end)
{
    bool sent = false;

    ON (A) {
        struct ibv_send_wr *wr = request(end, FETCH_ADD, 1, 0, 8);

        aim(wr, end->peer.addr + 4, end->peer.rkey);
        int error = try_post(end, wr);
        EXPECT_EITHER(error, 0, EINVAL);
        sent = !error;
        if (sent)
            expect_completion(end->send_cq, 1, IBV_WC_REM_INV_REQ_ERR);
    }
    SHARE(A, sent);
    return sent;
}

CHECK(misaligned, PAIR,
      "An atomic off an 8-byte boundary is an invalid request, and changes nothing.",
      SOURCE "; " LINUX("sw/rxe/rxe_resp.c"))
{
    struct end *end = CONNECT();

    post_misaligned(end);
    expect_bytes(end->buffer, 64, BLANK);
}

CHECK(misaligned_with_wrong_key, PAIR, "An atomic with both faults fails for either.",
      LINUX("sw/rxe/rxe_resp.c"))
{
    struct end *end = CONNECT();

    ON (A) {
        struct ibv_send_wr *wr = request(end, FETCH_ADD, 1, 0, 8);

        aim(wr, end->peer.addr + 4, wrong_key(end->peer.rkey));
        need(try_post(end, wr) != EINVAL, "way to send a misaligned atomic");

        struct ibv_wc wc = next_completion(end->send_cq);
        expect_status(&wc, IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_ACCESS_ERR);
        note("%s", ibv_wc_status_str(wc.status));
    }
}

CHECK(misaligned_event, PAIR,
      "A responder that finds a request invalid raises an event for its QP.",
      MAN("ibv_get_async_event"))
{
    struct end *end = CONNECT();
    struct ibv_async_event event;

    need(post_misaligned(end), "way to send a misaligned atomic");
    ON (B) {
        if (!next_event(&event, self.patience_ms))
            fail("expected IBV_EVENT_QP_REQ_ERR, seen none in %d ms", self.patience_ms);
        if (event.event_type != IBV_EVENT_QP_ACCESS_ERR)
            EXPECT_EQ(event.event_type, IBV_EVENT_QP_REQ_ERR);
        EXPECT(event.element.qp == end->qp);
        note("%s", ibv_event_type_str(event.event_type));
    }
}
