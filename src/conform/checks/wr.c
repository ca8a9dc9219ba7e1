/* Extended QPs and the ibv_wr_* calls. */
#include "base/later_verbs.h"
#include "conform/window.h"

#include <endian.h>

#define GROUP  "wr"
#define SOURCE MAN("ibv_wr_post")

enum { INLINE = 64, SENDS = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM };

static struct ibv_qp_ex *start(struct end *end, uint64_t id)
{
    struct ibv_qp_ex *qp = MADE(ibv_qp_to_qp_ex(end->qp));

    ibv_wr_start(qp);
    qp->wr_id = id;
    qp->wr_flags = IBV_SEND_SIGNALED;
    return qp;
}

static void set_destination(struct end *end, struct ibv_qp_ex *qp)
{
    if (end->transport == UD)
        ibv_wr_set_ud_addr(qp, end->ah, end->peer.recv_qpn, QKEY);
    if (end->transport == XRC)
        ibv_wr_set_xrc_srqn(qp, end->peer.srqn);
}

static void set_range(struct end *end, struct ibv_qp_ex *qp, size_t offset, size_t length)
{
    set_destination(end, qp);
    ibv_wr_set_sge(qp, end->mr->lkey, (uintptr_t)end->buffer + offset, length);
}

static struct ibv_wc finish(struct end *end, struct ibv_qp_ex *qp)
{
    uint64_t id = qp->wr_id;

    MUST(ibv_wr_complete(qp));
    return expect_sent(end, id);
}

CHECK(send, PAIR | RC | UC | UD | XRC,
      "A batch of SENDs runs in order, each with its own id and flags.", SOURCE)
{
    struct end *end = CONNECT(.send_ops = SENDS);

    ON (B) {
        post_recv(end, 1, 0, 200);
        post_recv(end, 2, 200, 200);
    }
    ON (A) {
        struct ibv_qp_ex *qp = start(end, 1);

        fill(end->buffer, 400, 1);
        qp->wr_flags = 0;
        ibv_wr_send(qp);
        set_range(end, qp, 0, 200);
        qp->wr_id = 2;
        qp->wr_flags = IBV_SEND_SIGNALED;
        ibv_wr_send_imm(qp, htobe32(IMMEDIATE));
        set_range(end, qp, 200, 200);
        finish(end, qp);
    }
    ON (B) {
        EXPECT_EQ(expect_received(end, 1, 200).wc_flags & IBV_WC_WITH_IMM, 0);
        EXPECT_EQ(be32toh(expect_received(end, 2, 200).imm_data), IMMEDIATE);
        expect_bytes(end->buffer, 400, 1);
    }
}

CHECK(write_and_read, PAIR | RC | XRC, "The WRITE and READ builders move their data.", SOURCE)
{
    struct end *end = CONNECT(.send_ops = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ |
                                          IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM);

    ON (B)
        post_recv(end, 1, 0, 0);
    ON (A) {
        struct ibv_qp_ex *qp = start(end, 1);

        fill(end->buffer, 20000, 1);
        qp->wr_flags = 0;
        ibv_wr_rdma_write(qp, end->peer.rkey, end->peer.addr);
        set_range(end, qp, 0, 15000);
        ibv_wr_rdma_write_imm(qp, end->peer.rkey, end->peer.addr + 15000, htobe32(IMMEDIATE));
        set_range(end, qp, 15000, 5000);
        qp->wr_flags = IBV_SEND_SIGNALED;
        ibv_wr_rdma_read(qp, end->peer.rkey, end->peer.addr);
        set_range(end, qp, 30000, 20000);
        EXPECT_EQ(finish(end, qp).opcode, IBV_WC_RDMA_READ);
        expect_bytes(end->buffer + 30000, 20000, 1);
    }
    ON (B)
        EXPECT_EQ(be32toh(expect_received(end, 1, 5000).imm_data), IMMEDIATE);
}

CHECK(atomics, PAIR, "The atomic builders take their operands in the right order.", SOURCE)
{
    struct end *end = CONNECT(.send_ops = IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD |
                                          IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP);

    ON (A) {
        struct ibv_qp_ex *qp = start(end, 1);

        ibv_wr_atomic_fetch_add(qp, end->peer.rkey, end->peer.addr, 5);
        set_range(end, qp, 0, 8);
        finish(end, qp);
        qp = start(end, 2);
        ibv_wr_atomic_cmp_swp(qp, end->peer.rkey, end->peer.addr, 5, 9);
        set_range(end, qp, 0, 8);
        finish(end, qp);
    }
    EXPECT_EQ(*word_at(end, 0), self.side == A ? 5 : 9);
}

static void atomic_write(struct end *end, size_t offset, uint64_t value)
{
    struct ibv_qp_ex *qp = start(end, 1);

    (*atomic_write_of(qp))(qp, end->peer.rkey, end->peer.addr + offset, &value);
    MUST(ibv_wr_complete(qp));
}

CHECK(atomic_write, PAIR, "An atomic write stores eight bytes, and needs only remote write access.",
      RDMA_CORE("tests/test_qpex.py"))
{
    struct end *end = CONNECT(.send_ops = IBV_QP_EX_WITH_ATOMIC_WRITE);
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

    offer(end, B, (uintptr_t)end->buffer, make_mr(dev.pd, end->buffer, 24, access)->rkey);
    ON (A) {
        atomic_write(end, 8, 0x0102030405060708);
        EXPECT_EQ(expect_sent(end, 1).opcode, IBV_WC_ATOMIC_WRITE);
        atomic_write(end, 24, 1);
        expect_completion(end->send_cq, 1, IBV_WC_REM_ACCESS_ERR);
    }
    ON (B) {
        EXPECT_EQ(*word_at(end, 8), 0x0102030405060708);
        EXPECT_EQ(*word_at(end, 0) | *word_at(end, 16) | *word_at(end, 24), 0);
    }
}

CHECK(windows, PAIR, "The builders bind a window, and invalidate it locally and from afar.", SOURCE)
{
    struct ibv_mw *window = make_window(IBV_MW_TYPE_2);
    struct end *end = CONNECT(.extra_access = IBV_ACCESS_MW_BIND,
                              .send_ops = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV |
                                          IBV_QP_EX_WITH_SEND_WITH_INV);
    struct ibv_mw_bind_info info = {end->mr, (uintptr_t)end->buffer, 64, IBV_ACCESS_REMOTE_WRITE};

    for (int round = 0; round < 2; round++) {
        struct ibv_qp_ex *qp = start(end, 1);
        uint32_t rkey = ibv_inc_rkey(window->rkey);

        ibv_wr_bind_mw(qp, window, rkey, &info);
        EXPECT_EQ(finish(end, qp).opcode, IBV_WC_BIND_MW);
        window->rkey = rkey;
        if (round == 0) {
            qp = start(end, 2);
            ibv_wr_local_inv(qp, rkey);
            EXPECT_EQ(finish(end, qp).opcode, IBV_WC_LOCAL_INV);
        }
    }
    post_recv(end, 3, 0, 8);
    offer(end, B, (uintptr_t)end->buffer, window->rkey);
    ON (A) {
        struct ibv_qp_ex *qp = start(end, 3);

        ibv_wr_send_inv(qp, end->peer.rkey);
        set_range(end, qp, 0, 8);
        finish(end, qp);
    }
    ON (B)
        EXPECT_EQ(expect_received(end, 3, 8).invalidated_rkey, window->rkey);
}

static const struct setter {
    const char *name;
    bool is_inline;
    size_t lengths[3];
} setters[] = {{"sges", false, {5, 190, 41}}, {"inline", true, {1, 40, 23}}};

CHECK(list_is_concatenated, PAIR | RC | UD,
      "A list of three buffers of unequal length delivers their exact concatenation.", SOURCE,
      ROWS(setters))
{
    const struct setter *setter = self.row;
    struct end *end = CONNECT(.send_ops = SENDS, .inline_size = INLINE);
    size_t total = setter->lengths[0] + setter->lengths[1] + setter->lengths[2];

    ON (B)
        post_recv(end, 1, 0, 4 * KIB);
    ON (A) {
        struct ibv_qp_ex *qp = start(end, 1);
        struct ibv_data_buf buffers[3];
        struct ibv_sge sges[3];

        fill(end->buffer, total, 1);
        for (size_t i = 0, done = 0; i < 3; done += setter->lengths[i++]) {
            sges[i] = sge_at(end, (3 - i) * KIB, setter->lengths[i]);
            buffers[i] = (struct ibv_data_buf){(void *)sges[i].addr, sges[i].length};
            memcpy(buffers[i].addr, end->buffer + done, buffers[i].length);
        }
        ibv_wr_send(qp);
        set_destination(end, qp);
        if (setter->is_inline) {
            ibv_wr_set_inline_data_list(qp, 3, buffers);
            memset(end->buffer, 0, 4 * KIB);
        } else {
            ibv_wr_set_sge_list(qp, 3, sges);
            memset(sges, 0, sizeof(sges));
        }
        finish(end, qp);
    }
    ON (B) {
        expect_received(end, 1, total);
        expect_bytes(end->buffer, total, 1);
    }
}

CHECK(inline_is_copied_by_the_setter, PAIR, "ibv_wr_set_inline_data copies before it returns.",
      SOURCE)
{
    struct end *end = CONNECT(.send_ops = SENDS, .inline_size = INLINE);

    ON (B)
        post_recv(end, 1, 0, INLINE);
    ON (A) {
        struct ibv_qp_ex *qp = start(end, 1);
        uint8_t data[INLINE];

        fill(data, INLINE, 1);
        ibv_wr_send(qp);
        ibv_wr_set_inline_data(qp, data, INLINE);
        fill(data, INLINE, 2);
        finish(end, qp);
    }
    ON (B) {
        expect_received(end, 1, INLINE);
        expect_bytes(end->buffer, INLINE, 1);
    }
}

static const struct mistake {
    const char *name;
    enum { ABORT, INLINE_LONG, INLINE_SUM, INLINE_WRAPS_32, INLINE_WRAPS_64, SGES, TOO_MANY } kind;
} mistakes[] = {
    {"abort", ABORT},
    {"inline-too-long", INLINE_LONG},
    {"inline-sum", INLINE_SUM},
    {"inline-sum-past-4g", INLINE_WRAPS_32},
    {"inline-sum-wraps", INLINE_WRAPS_64},
    {"too-many-sges", SGES},
    {"queue-overflow", TOO_MANY},
};

static void make_mistake(struct end *end, struct ibv_qp_ex *qp, const struct mistake *mistake)
{
    size_t limit = end->cap.max_inline_data, too_many = end->cap.max_send_sge + 1;
    struct ibv_data_buf buffers[] = {{end->buffer, limit}, {end->buffer, limit}};
    struct ibv_sge *sges = allocate(too_many * sizeof(*sges));

    ibv_wr_send(qp);
    switch (mistake->kind) {
    case INLINE_LONG:
        ibv_wr_set_inline_data(qp, end->buffer, limit + 1);
        break;
    case INLINE_WRAPS_32:
    case INLINE_WRAPS_64:
        buffers[1].length = mistake->kind == INLINE_WRAPS_32 ? (uint32_t)(8 - limit) : 8 - limit;
        /* fall through */
    case INLINE_SUM:
        ibv_wr_set_inline_data_list(qp, 2, buffers);
        break;
    case SGES:
        for (size_t i = 0; i < too_many; i++)
            sges[i] = sge_at(end, i, 1);
        ibv_wr_set_sge_list(qp, too_many, sges);
        break;
    case TOO_MANY:
        for (uint32_t i = 0; i < 2 * end->cap.max_send_wr; i++) {
            set_range(end, qp, 0, 8);
            ibv_wr_send(qp);
        }
        /* fall through */
    case ABORT:
        set_range(end, qp, 0, 8);
    }
}

CHECK(failed_batch_sends_nothing, PAIR,
      "A batch that is aborted, or has a fault anywhere, sends nothing and leaves the QP good.",
      SOURCE, ROWS(mistakes))
{
    const struct mistake *mistake = self.row;
    struct end *end = CONNECT(.send_ops = SENDS, .inline_size = INLINE);

    ON (B)
        post_recv(end, 1, 0, end->size);
    ON (A) {
        struct ibv_qp_ex *qp = start(end, 1);

        ibv_wr_send(qp);
        set_range(end, qp, 0, 8);
        make_mistake(end, qp, mistake);
        if (mistake->kind == ABORT) {
            ibv_wr_abort(qp);
        } else {
            int error = ibv_wr_complete(qp);

            if (error != ENOSPC)
                EXPECT_EITHER(error, EINVAL, ENOMEM);
        }
        qp = start(end, 2);
        ibv_wr_send(qp);
        set_range(end, qp, 0, 99);
        finish(end, qp);
    }
    ON (B)
        expect_received(end, 1, 99);
}

CHECK(mixes_with_post_send, PAIR, "Batches and ibv_post_send may take turns on one QP.", SOURCE)
{
    struct end *end = CONNECT(.send_ops = SENDS, .depth = 8);

    for (int round = 0; round < 20; round++) {
        expect_traffic(end);
        ON (B)
            post_recv(end, round, 0, 64);
        ON (A) {
            struct ibv_qp_ex *qp = start(end, round);

            ibv_wr_send(qp);
            set_range(end, qp, 0, round + 1);
            finish(end, qp);
        }
        ON (B)
            expect_received(end, round, round + 1);
    }
}

CHECK(operation_not_of_transport, SOLO | UC | UD,
      "A QP cannot be made with an operation that its transport lacks.", SOURCE)
{
    struct end *end = OPEN(.send_ops = SENDS);
    struct ibv_qp_init_attr_ex init = {
        .send_cq = end->send_cq,
        .recv_cq = end->recv_cq,
        .cap = {1, 1, 1, 1, 0},
        .qp_type = end->qp->qp_type,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = dev.pd,
        .send_ops_flags = IBV_QP_EX_WITH_RDMA_READ,
    };

    EXPECT_EITHER(IF_NULL(ibv_create_qp_ex(dev.context, &init)), EOPNOTSUPP, EINVAL);
}
