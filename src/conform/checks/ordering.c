/* What is seen in which order, and by a target that makes no call. */
#include "conform/work.h"

#include <stdatomic.h>

#define GROUP    "ordering"
#define IN_PSN   LINUX("sw/rxe/rxe_resp.c, check_psn")
#define PERFTEST "perftest src/perftest_resources.c, which polls on a WRITE's last byte"

static uint8_t load_byte(const uint8_t *byte)
{
    return atomic_load_explicit((const _Atomic uint8_t *)byte, memory_order_acquire);
}

static const struct size {
    const char *name;
    size_t length;
    int rounds;
} sizes[] = {{"small", 200, 500}, {"packets", 20001, 200}, {"megabyte", 1048583, 12}};

CHECK(last_byte_last, PAIR | RC | UC,
      "Whoever sees the last byte of a WRITE sees all of it, with no verbs call.", PERFTEST,
      ROWS(sizes))
{
    const struct size *size = self.row;
    size_t length = size->length, inbox = 0, outbox = length;
    struct end *end = CONNECT(.size = 2 * length);
    uint8_t *snapshot = allocate(length);

    for (int turn = 0; turn < 2 * size->rounds; turn++) {
        during("turn %d", turn);
        if (turn % 2 == (int)self.side) {
            struct ibv_send_wr *wr = request(end, WRITE, turn, outbox, length);

            fill(end->buffer + outbox, length, turn + 1);
            aim(wr, end->peer.addr + inbox, end->peer.rkey);
            perform(end, wr);
            continue;
        }
        WAIT_UNTIL (load_byte(end->buffer + length - 1) != 0) {
        }
        /* The tail first, as that is what a copy in the wrong order leaves unwritten longest. */
        memcpy(snapshot + length - 128, end->buffer + length - 128, 128);
        memcpy(snapshot, end->buffer, length - 128);
        expect_bytes(snapshot, length, turn + 1);
        end->buffer[length - 1] = 0;
    }
}

static const struct history {
    const char *name;
    int polls;
} histories[] = {{"never-polled", 0}, {"polled-then-busy", 1000}};

CHECK(passive_target, PAIR, "A target that is busy elsewhere is written, read and added to.",
      PERFTEST, ROWS(histories))
{
    struct end *end = CONNECT(.size = MIB);

    for (int i = 0; i < ((const struct history *)self.row)->polls; i++)
        expect_empty(end->recv_cq);
    barrier();
    if (self.side == B) {
        WAIT_UNTIL (flag_raised()) {
        }
        EXPECT_EQ(*word_at(end, 0), 5);
        return;
    }
    for (size_t length = 8; length < MIB; length *= 8) {
        fill(end->buffer + 8, length, length);
        perform_op(end, WRITE, 8, length);
        memset(end->buffer + 8, 0, length);
        perform_op(end, READ, 8, length);
        expect_bytes(end->buffer + 8, length, length);
        if (length > 8)
            perform_op(end, FETCH_ADD, 0, 8);
    }
    raise_flag();
}

CHECK(passive_requester, PAIR, "Posted work goes on while the requester makes no further call.",
      MAN("ibv_post_send"))
{
    struct end *end = CONNECT(.size = 4 * MIB);

    ON (B)
        post_recv(end, 1, 0, end->size);
    ON (A) {
        fill(end->buffer, end->size, 1);
        expect_empty(end->send_cq);
        post_op(end, SEND, 1, 0, end->size);
    }
    ON (B) {
        expect_received(end, 1, end->size);
        expect_bytes(end->buffer, end->size, 1);
    }
}

CHECK(send_follows_write, PAIR | RC | UC,
      "A SEND completes only after the WRITE before it has landed.", IN_PSN)
{
    struct end *end = CONNECT(.size = 256 * KIB);

    for (int round = 0; round < 20; round++) {
        size_t length = end->size >> round % 10;

        post_recv(end, round, 0, 0);
        barrier();
        if (self.side == A) {
            fill(end->buffer, length, round + 1);
            post_op(end, WRITE, 1, 0, length);
            post_op(end, SEND, 2, 0, 0);
            expect_sent(end, 1);
            expect_sent(end, 2);
        } else {
            expect_received(end, round, 0);
            expect_bytes(end->buffer, length, round + 1);
        }
    }
}

CHECK(later_write_wins, PAIR, "Of two WRITEs to one place the later stays, whatever their sizes.",
      PERFTEST "; " IN_PSN)
{
    enum { LONG = 128 * 1024, SHORT = 64 };
    struct end *end = CONNECT(.size = 2 * LONG);

    for (int round = 0; round < 20; round++) {
        size_t first = round % 2 ? LONG : SHORT, second = round % 2 ? SHORT : LONG;

        ON (A) {
            struct ibv_send_wr *wr = request(end, WRITE, 1, 0, first);

            fill(end->buffer, first, 100);
            fill(end->buffer + LONG, second, round + 1);
            wr->send_flags = 0;
            wr->next = request(end, WRITE, 2, LONG, second);
            aim(wr->next, end->peer.addr, end->peer.rkey);
            post(end, wr);
            expect_sent(end, 2);
        }
        ON (B)
            expect_bytes(end->buffer, second, round + 1);
    }
}

CHECK(read_sees_earlier_requests, PAIR, "A READ returns what a WRITE or SEND before it put there.",
      IN_PSN)
{
    enum { LONG = 128 * 1024 };
    struct end *end = CONNECT(.size = 2 * LONG);

    for (int id = 0; id < 10; id++)
        post_recv(end, id, 0, LONG);
    ON (A) {
        for (int round = 0; round < 20; round++) {
            size_t length = LONG >> round / 2;
            struct ibv_send_wr *wr = request(end, round % 2 ? SEND : WRITE, 1, 0, length);

            fill(end->buffer, length, round + 1);
            wr->next = request(end, READ, 2, LONG, LONG);
            aim(wr->next, end->peer.addr, end->peer.rkey);
            post(end, wr);
            expect_sent(end, 1);
            expect_sent(end, 2);
            expect_bytes(end->buffer + LONG, length, round + 1);
        }
    }
}

CHECK(fence_after_read, PAIR,
      "A fenced request starts only when the READs before it have completed.",
      MAN("ibv_post_send") "; " LINUX("sw/rxe/rxe_req.c, rxe_wqe_is_fenced"))
{
    enum { LONG = 256 * 1024 };
    struct end *end = CONNECT(.size = 2 * LONG);

    for (int round = 0; round < 12; round++) {
        size_t length = LONG >> round;

        ON (B) {
            fill(end->buffer, length, round + 1);
            post_recv(end, round, LONG, LONG);
        }
        ON (A) {
            struct ibv_send_wr *wr = request(end, READ, 1, 0, length);

            wr->next = request(end, SEND, 2, 0, length);
            wr->next->send_flags |= IBV_SEND_FENCE;
            post(end, wr);
            expect_sent(end, 1);
            expect_sent(end, 2);
        }
        ON (B) {
            expect_received(end, round, length);
            expect_bytes(end->buffer + LONG, length, round + 1);
        }
    }
}

CHECK(fence_after_atomic, PAIR, "A fenced request sees the result of the atomic before it.",
      MAN("ibv_post_send") "; " LINUX("sw/rxe/rxe_req.c, rxe_wqe_is_fenced"))
{
    struct end *end = CONNECT();

    ON (B)
        *word_at(end, 0) = 41;
    ON (A) {
        struct ibv_send_wr *wr = request(end, FETCH_ADD, 1, 0, 8);

        wr->next = request(end, WRITE, 2, 0, 8);
        wr->next->send_flags |= IBV_SEND_FENCE;
        aim(wr->next, end->peer.addr + 8, end->peer.rkey);
        post(end, wr);
        expect_sent(end, 1);
        expect_sent(end, 2);
    }
    ON (B)
        EXPECT_EQ(*word_at(end, 8), 41);
}

CHECK(more_reads_than_resources, PAIR,
      "READs beyond max_rd_atomic wait their turn, and all succeed.", MAN("ibv_modify_qp"))
{
    struct end *end = OPEN();

    end->attr.max_rd_atomic = end->attr.max_dest_rd_atomic = 1;
    end_connect(end);
    ON (B)
        fill(end->buffer, end->size, 1);
    ON (A) {
        for (int id = 0; id < 32; id++)
            post_op(end, READ, id, id * 2 * KIB, 2 * KIB);
        for (int id = 0; id < 32; id++)
            expect_sent(end, id);
        expect_bytes(end->buffer, end->size, 1);
    }
}

/* Both sides draw the same batches, each request with a slot of its own in each area. */
enum { BATCH = 16, SLOT = 40000, OUTBOX = 0, INBOX = BATCH * SLOT, MIXED_SIZE = 2 * INBOX };

struct batch {
    enum ibv_wr_opcode opcodes[BATCH];
    size_t lengths[BATCH];
};

static struct batch draw_batch(uint32_t *random)
{
    static const enum ibv_wr_opcode opcodes[] = {SEND, SEND_IMM, WRITE, WRITE_IMM, READ};
    struct batch batch;

    for (int i = 0; i < BATCH; i++) {
        batch.opcodes[i] = opcodes[random_below(random, COUNT(opcodes))];
        batch.lengths[i] = random_below(random, SLOT) >> random_below(random, 12);
    }
    return batch;
}

static bool takes_receive(enum ibv_wr_opcode opcode)
{
    return opcode != WRITE && opcode != READ;
}

static void exchange_batch(struct end *end, const struct batch *batch)
{
    for (int i = 0; i < BATCH; i++) {
        bool reads = batch->opcodes[i] == READ;
        struct ibv_send_wr *wr = request(end, batch->opcodes[i], i,
                                         (reads ? INBOX : OUTBOX) + i * SLOT, batch->lengths[i]);

        aim(wr, end->peer.addr + (reads ? OUTBOX : INBOX) + i * SLOT, end->peer.rkey);
        post(end, wr);
        /* Posted this late, a receive is sometimes missed at the first try. */
        if (takes_receive(batch->opcodes[i]))
            post_recv(end, i, INBOX + i * SLOT, SLOT);
    }
    for (int i = 0; i < BATCH; i++) {
        expect_sent(end, i);
        if (takes_receive(batch->opcodes[i]))
            expect_received(end, i, batch->lengths[i]);
    }
}

CHECK(
    mixed_both_ways, PAIR | RC | XRC,
    "Operations of all kinds and sizes, in both directions at once, complete in the order posted.",
    IN_PSN)
{
    struct end *end = CONNECT(.size = MIXED_SIZE);
    uint32_t random = 1;

    for (int round = 0; round < 40; round++) {
        struct batch batch = draw_batch(&random);
        uint32_t seed = 2 * BATCH * round + 1;

        during("round %d", round);
        for (int i = 0; i < BATCH; i++)
            fill(end->buffer + OUTBOX + i * SLOT, batch.lengths[i], seed + 2 * i + self.side);
        barrier();
        exchange_batch(end, &batch);
        barrier();
        for (int i = 0; i < BATCH; i++)
            expect_bytes(end->buffer + INBOX + i * SLOT, batch.lengths[i],
                         seed + 2 * i + !self.side);
    }
}

CHECK(many_qps, PAIR, "Messages on many QPs at once each reach their own QP, in order.", IN_PSN)
{
    enum { QPS = 64, EACH = 4, LENGTH = 3000 };
    struct end *ends[QPS];

    for (int qp = 0; qp < QPS; qp++) {
        ends[qp] = CONNECT(.size = EACH * LENGTH, .depth = EACH);
        for (int id = 0; id < EACH; id++)
            post_recv(ends[qp], id, id * LENGTH, LENGTH);
    }
    ON (A) {
        for (int i = 0; i < QPS * EACH; i++) {
            fill(ends[i % QPS]->buffer + i / QPS * LENGTH, LENGTH, i + 1);
            post_op(ends[i % QPS], SEND, i / QPS, i / QPS * LENGTH, LENGTH);
        }
    }
    ON (B) {
        for (int i = 0; i < QPS * EACH; i++) {
            expect_received(ends[i % QPS], i / QPS, LENGTH);
            expect_bytes(ends[i % QPS]->buffer + i / QPS * LENGTH, LENGTH, i + 1);
        }
    }
}
