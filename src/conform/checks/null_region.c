/* Null regions. */
#include "conform/work.h"

#define GROUP  "null-region"
#define SOURCE MAN("ibv_alloc_null_mr")

static const struct amount {
    const char *name;
    size_t size;
} amounts[] = {{"small", 40}, {"large", 3 * MIB}};

static struct ibv_sge nothing(size_t size)
{
    return (struct ibv_sge){0, size, OPTIONAL(ibv_alloc_null_mr(dev.pd))->lkey};
}

CHECK(discards_and_reads_zeroes, PAIR | RC,
      "A null region discards what is received or read into it, and still reads as zeroes.", SOURCE,
      ROWS(amounts))
{
    size_t size = ((const struct amount *)self.row)->size;
    struct ibv_sge null = nothing(size);
    struct end *end = CONNECT(.size = size + 8);
    struct ibv_sge parts[] = {null, sge_at(end, size, 8)};

    fill(end->buffer, size + 8, self.side + 1);
    ON (B)
        MUST(try_post_recv(end, 1, parts, 2));
    ON (A) {
        fill(end->buffer + size, 8, 9);
        perform_op(end, SEND, 0, size + 8);
    }
    ON (B) {
        expect_received(end, 1, size + 8);
        expect_bytes(end->buffer + size, 8, 9);
    }
    for (int i = 0; i < 3; i++) {
        struct ibv_send_wr *wr = request(end, i == 0 ? READ : i == 1 ? WRITE : SEND, 1, 0, size);

        *wr->sg_list = null;
        ON (B) {
            fill(end->buffer, size, 2);
            post_recv(end, 2, 0, size);
        }
        ON (A)
            perform(end, wr);
        ON (B) {
            if (wr->opcode == SEND)
                expect_received(end, 2, size);
            expect_bytes(end->buffer, size, wr->opcode == READ ? 2 : BLANK);
        }
    }
}

CHECK(not_for_peers, PAIR | RC, "A null region's key gives a peer no access.", SOURCE)
{
    struct ibv_sge null = nothing(8);
    struct end *end = CONNECT();

    offer(end, B, 0, null.lkey);
    ON (A) {
        post_op(end, READ, 1, 0, 8);
        expect_completion(end->send_cq, 1, IBV_WC_REM_ACCESS_ERR);
    }
}
