/* Inline data is copied during the post. */
#include "conform/work.h"

#define GROUP  "inline"
#define SOURCE MAN("ibv_post_send")

enum { WANTED = 64 };

static struct ibv_send_wr *inline_request(struct end *end, enum ibv_wr_opcode opcode, uint64_t id,
                                          void *data, size_t length)
{
    struct ibv_send_wr *wr = request(end, opcode, id, 0, length);

    wr->sg_list[0] = (struct ibv_sge){(uintptr_t)data, length, wrong_key(end->mr->lkey)};
    wr->send_flags |= IBV_SEND_INLINE;
    return wr;
}

static const struct operation {
    const char *name;
    enum ibv_wr_opcode opcode;
} operations[] = {
    {"send", SEND}, {"send-imm", SEND_IMM}, {"write", WRITE}, {"write-imm", WRITE_IMM}};

static void send_every_length(void)
{
    enum ibv_wr_opcode opcode = ((const struct operation *)self.row)->opcode;
    struct end *end = CONNECT(.inline_size = WANTED);
    size_t limit = end->cap.max_inline_data < dev.mtu ? end->cap.max_inline_data : dev.mtu;
    const size_t lengths[] = {0, 1, 2, 15, 16, 17, 43, 44, 45, WANTED - 1, limit - 1, limit};
    uint8_t *data = allocate(limit + 1);

    EXPECT_GE(end->cap.max_inline_data, WANTED);
    for (size_t i = 0; i < COUNT(lengths); i++) {
        size_t length = lengths[i];

        during("%zu bytes", length);
        ON (B)
            post_recv(end, i, 0, limit);
        ON (A) {
            fill(data + 1, length, i + 1);
            post(end, inline_request(end, opcode, i, data + 1, length));
            memset(data, 0, limit + 1);
            expect_sent(end, i);
            if (opcode == WRITE)
                perform_op(end, SEND, 0, 0);
        }
        ON (B) {
            expect_received(end, i, opcode == WRITE ? 0 : length);
            expect_bytes(end->buffer, length, i + 1);
            expect_bytes(end->buffer + length, 64, BLANK);
            memset(end->buffer, 0, length);
        }
    }
}

CHECK(unregistered, PAIR | RC | UC | XRC,
      "Up to max_inline_data bytes go from unregistered memory, whatever the lkey.", SOURCE,
      ROWS(operations))
{
    send_every_length();
}

CHECK(datagram, PAIR | UD,
      "Up to max_inline_data bytes go from unregistered memory, whatever the lkey.", SOURCE,
      FIRST_ROWS(operations, 2))
{
    send_every_length();
}

CHECK(copied_during_post, PAIR,
      "The buffer may be reused as soon as the post returns, even if the message must wait or be "
      "sent again.",
      SOURCE)
{
    struct end *end = CONNECT(.inline_size = WANTED);
    uint8_t data[WANTED];

    ON (A) {
        for (int id = 0; id < 16; id++) {
            fill(data, sizeof(data), id + 1);
            post(end, inline_request(end, SEND, id, data, sizeof(data)));
        }
        fill(data, sizeof(data), 99);
        linger();
    }
    ON (B) {
        for (int id = 0; id < 16; id++) {
            post_recv(end, id, 0, WANTED);
            expect_received(end, id, WANTED);
            expect_bytes(end->buffer, WANTED, id + 1);
        }
    }
}

CHECK(gathers, PAIR | RC | UC | UD, "Inline data is gathered from several SGEs, in their order.",
      SOURCE)
{
    struct end *end = CONNECT(.inline_size = WANTED);
    static const size_t lengths[USUAL_SGES] = {1, 37, 5, 21};

    ON (B)
        post_recv(end, 1, 0, WANTED);
    ON (A) {
        uint8_t message[WANTED], pieces[USUAL_SGES][WANTED];
        struct ibv_send_wr *wr = inline_request(end, SEND, 1, NULL, 1);

        fill(message, WANTED, 1);
        for (size_t i = 0, done = 0; i < USUAL_SGES; done += lengths[i++]) {
            uint8_t *piece = pieces[USUAL_SGES - 1 - i];

            memcpy(piece, message + done, lengths[i]);
            wr->sg_list[i] = (struct ibv_sge){(uintptr_t)piece, lengths[i], 0};
        }
        wr->num_sge = USUAL_SGES;
        perform(end, wr);
    }
    ON (B) {
        expect_received(end, 1, WANTED);
        expect_bytes(end->buffer, WANTED, 1);
    }
}

static const struct excess {
    const char *name;
    enum { ONE_BYTE_OVER, SUM_OVER, SUM_WRAPS } kind;
} excesses[] = {{"one-byte", ONE_BYTE_OVER}, {"sum", SUM_OVER}, {"sum-past-4g", SUM_WRAPS}};

CHECK(too_long, PAIR | RC | UD,
      "Too much inline data is refused with bad_wr on that request. Earlier requests run, later "
      "ones do not, and the QP stays good.",
      SOURCE "; " RDMA_CORE("providers/mlx4/qp.c"), ROWS(excesses))
{
    const struct excess *excess = self.row;
    struct end *end = CONNECT(.inline_size = WANTED);
    uint32_t limit = end->cap.max_inline_data;

    ON (B)
        post_recv(end, 1, 0, 8 * KIB);
    ON (A) {
        struct ibv_send_wr *first = inline_request(end, SEND, 1, end->buffer, 8), *bad_wr = NULL;
        struct ibv_send_wr *too_long = inline_request(end, SEND, 2, end->buffer, limit + 1);

        if (excess->kind != ONE_BYTE_OVER) {
            too_long->num_sge = 2;
            too_long->sg_list[0] = sge_at(end, 0, limit);
            too_long->sg_list[1] = sge_at(end, 0, excess->kind == SUM_OVER ? limit : 8 - limit);
        }
        first->next = too_long;
        too_long->next = inline_request(end, SEND, 3, end->buffer, 8);
        EXPECT_EITHER(ibv_post_send(end->qp, first, &bad_wr), EINVAL, ENOMEM);
        EXPECT(bad_wr == too_long);
        expect_sent(end, 1);
    }
    ON (B)
        expect_received(end, 1, 8);
    expect_traffic(end);
    expect_silence(end);
}

CHECK(limit_at_creation, SOLO, "A QP that asks for more inline data than there can be is refused.",
      MAN("ibv_create_qp"))
{
    struct ibv_cq *cq = make_cq(4);
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 16 * MIB}, .qp_type = IBV_QPT_RC};

    EXPECT_EITHER(IF_NULL(ibv_create_qp(dev.pd, &init)), EINVAL, ENOMEM);
}
