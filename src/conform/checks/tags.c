/* Tag matching. A sends, and B has the SRQ that matches. */
#include "conform/work.h"

#include <endian.h>
#include <infiniband/tm_types.h>

#define GROUP  "tags"
#define SOURCE RDMA_CORE("Documentation/tag_matching.md")

enum {
    HEADER = sizeof(struct ibv_tmh),
    HEADERS = HEADER + sizeof(struct ibv_rvh),
    UNTAGGED_RECEIVES = 40, /* ConnectX needs more than 32 */
    UNTAGGED_SIZE = 256,
    UNTAGGED_ID = 1000,
    DATA_AT = 16 << 10,
    TAGS = 4,
    USER_DATA = 0x11223344,
    MATCHED = IBV_WC_TM_MATCH | IBV_WC_TM_DATA_VALID,
    TAG_FLAGS = MATCHED | IBV_WC_TM_SYNC_REQ,
};

static struct ibv_cq_ex *cq;

struct report {
    uint64_t id;
    enum ibv_wc_status status;
    enum ibv_wc_opcode opcode;
    unsigned flags;
    uint32_t length;
    struct ibv_wc_tm_info info;
};

static struct end *connect_with_tags(void)
{
    struct ibv_cq_init_attr_ex fields = {
        .cqe = 256, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_TM_INFO};

    need(dev.attr_ex.tm_caps.flags & IBV_TM_CAP_RC, "tag matching");
    cq = MADE(ibv_create_cq_ex(dev.context, &fields));

    struct ibv_srq_init_attr_ex init = {
        .attr = {.max_wr = 2 * UNTAGGED_RECEIVES, .max_sge = 1},
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_CQ |
                     IBV_SRQ_INIT_ATTR_TM,
        .srq_type = IBV_SRQT_TM,
        .pd = dev.pd,
        .cq = ibv_cq_ex_to_cq(cq),
        .tm_cap = {.max_num_tags = TAGS, .max_ops = 2 * TAGS},
    };
    struct ibv_srq *srq = self.side == B ? MADE(ibv_create_srq_ex(dev.context, &init)) : NULL;
    struct end *end = CONNECT(.srq = srq, .size = 512 * KIB);

    ON (B)
        for (size_t i = 0; i < UNTAGGED_RECEIVES; i++)
            post_recv(end, UNTAGGED_ID + i, i * UNTAGGED_SIZE, UNTAGGED_SIZE);
    return end;
}

static struct report next_report(void)
{
    WAIT_UNTIL (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}) == 0) {
    }

    struct report report = {cq->wr_id,
                            cq->status,
                            ibv_wc_read_opcode(cq),
                            ibv_wc_read_wc_flags(cq) & TAG_FLAGS,
                            ibv_wc_read_byte_len(cq),
                            {0}};

    ibv_wc_read_tm_info(cq, &report.info);
    ibv_end_poll(cq);
    return report;
}

static struct report expect_report(uint64_t id, enum ibv_wc_opcode opcode, unsigned flags)
{
    struct report report = next_report();

    EXPECT_EQ(report.status, IBV_WC_SUCCESS);
    EXPECT_EQ(report.id, id);
    EXPECT_EQ(report.opcode, opcode);
    EXPECT_EQ(report.flags, flags);
    return report;
}

/* The match and the data may come in one completion or in two. Returns the length. */
static uint32_t expect_match(uint64_t id, uint64_t tag)
{
    struct report report = next_report();

    EXPECT_EQ(report.status, IBV_WC_SUCCESS);
    EXPECT_EQ(report.id, id);
    EXPECT(report.flags & IBV_WC_TM_MATCH);
    EXPECT_EQ(report.info.tag, tag);
    EXPECT_EQ(report.info.priv, USER_DATA);
    if (report.flags != MATCHED)
        report = expect_report(id, IBV_WC_TM_RECV, IBV_WC_TM_DATA_VALID);
    return report.length;
}

static int try_operation(struct end *end, struct ibv_ops_wr *wr)
{
    struct ibv_ops_wr *bad;

    wr->flags |= IBV_OPS_SIGNALED;
    return ibv_post_srq_ops(end->srq, wr, &bad);
}

/* Its buffer has the id, and starts that many KiB after DATA_AT. Returns its handle. */
static uint32_t add_tag(struct end *end, uint64_t id, uint64_t tag, size_t size, unsigned flags)
{
    struct ibv_sge sge = sge_at(end, DATA_AT + id * KIB, size);
    struct ibv_ops_wr wr = {.opcode = IBV_WR_TAG_ADD, .tm.add = {id, &sge, 1, tag, 0xff}};

    MUST(try_operation(end, &wr));
    expect_report(0, IBV_WC_TM_ADD, flags);
    return wr.tm.handle;
}

static void put_header(struct end *end, enum ibv_tmh_op opcode, uint64_t tag)
{
    *(struct ibv_tmh *)end->buffer =
        (struct ibv_tmh){.opcode = opcode, .app_ctx = htobe32(USER_DATA), .tag = htobe64(tag)};
}

static void send_tagged(struct end *end, enum ibv_tmh_op opcode, uint64_t tag, size_t size)
{
    ON (A) {
        put_header(end, opcode, tag);
        fill(end->buffer + HEADER, size, 1 + tag);
        perform_op(end, SEND, 0, HEADER + size);
    }
}

static const struct amount {
    const char *name;
    size_t size;
} amounts[] = {{"empty", 0}, {"small", 9}, {"past-mtu", 10000}, {"large", 300001}};

CHECK(eager, PAIR | RC, "An eager message lands in the buffer of its tag, without its header.",
      SOURCE, ROWS(amounts))
{
    size_t size = ((const struct amount *)self.row)->size;
    struct end *end = connect_with_tags();

    ON (B)
        add_tag(end, 0, 5, size + 1, 0);
    send_tagged(end, IBV_TMH_EAGER, 5, size);
    ON (B) {
        EXPECT_EQ(expect_match(0, 5), size);
        expect_bytes(end->buffer + DATA_AT, size, 6);
        EXPECT_EQ(end->buffer[DATA_AT + size], 0);
    }
}

CHECK(order, PAIR | RC, "A message takes the oldest tag that it equals under that tag's mask.",
      SOURCE)
{
    struct end *end = connect_with_tags();

    ON (B)
        for (int id = 0; id < 3; id++)
            add_tag(end, id, id ? 7 : 6, 100, 0);
    send_tagged(end, IBV_TMH_EAGER, 0x107, 100);
    send_tagged(end, IBV_TMH_EAGER, 0x207, 100);
    send_tagged(end, IBV_TMH_EAGER, 6, 100);
    ON (B) {
        expect_match(1, 0x107);
        expect_match(2, 0x207);
        expect_match(0, 6);
    }
}

CHECK(unexpected, PAIR | RC,
      "A message with no match lands whole in an untagged receive. A tag that is added before the "
      "program has counted that message matches only after it has.",
      SOURCE)
{
    struct end *end = connect_with_tags();
    struct ibv_ops_wr sync = {
        .opcode = IBV_WR_TAG_SYNC, .flags = IBV_OPS_TM_SYNC, .tm.unexpected_cnt = 2};

    send_tagged(end, IBV_TMH_EAGER, 5, 50);
    ON (B) {
        EXPECT_EQ(expect_report(UNTAGGED_ID, IBV_WC_TM_RECV, 0).length, HEADER + 50);
        EXPECT_EQ(be64toh(((struct ibv_tmh *)end->buffer)->tag), 5);
        expect_bytes(end->buffer + HEADER, 50, 6);
        add_tag(end, 1, 5, 100, IBV_WC_TM_SYNC_REQ);
    }
    send_tagged(end, IBV_TMH_EAGER, 5, 50);
    ON (B) {
        expect_report(UNTAGGED_ID + 1, IBV_WC_TM_RECV, 0);
        MUST(try_operation(end, &sync));
        expect_report(0, IBV_WC_TM_SYNC, 0);
    }
    send_tagged(end, IBV_TMH_EAGER, 5, 50);
    ON (B)
        expect_match(1, 5);
}

CHECK(no_tag, PAIR | RC, "A message without a tag matches nothing, and is not unexpected.", SOURCE)
{
    struct end *end = connect_with_tags();

    ON (B)
        add_tag(end, 0, 5, 100, 0);
    send_tagged(end, IBV_TMH_NO_TAG, 5, 50);
    ON (B) {
        EXPECT_EQ(expect_report(UNTAGGED_ID, IBV_WC_TM_NO_TAG, 0).length, HEADER + 50);
        add_tag(end, 1, 5, 100, 0);
    }
}

CHECK(deleted, PAIR | RC, "A deleted tag matches nothing; deleting one that has matched fails.",
      SOURCE)
{
    struct end *end = connect_with_tags();
    struct ibv_ops_wr first = {.opcode = IBV_WR_TAG_DEL}, second = first;

    ON (B) {
        first.tm.handle = add_tag(end, 0, 5, 100, 0);
        second.tm.handle = add_tag(end, 1, 5, 100, 0);
        MUST(try_operation(end, &first));
        expect_report(0, IBV_WC_TM_DEL, 0);
    }
    send_tagged(end, IBV_TMH_EAGER, 5, 50);
    ON (B) {
        MUST(try_operation(end, &second));
        expect_match(1, 5);
        EXPECT_EQ(next_report().status, IBV_WC_TM_ERR);
    }
}

static void ask_for_rendezvous(struct end *end, size_t size, uint32_t key)
{
    ON (A) {
        put_header(end, IBV_TMH_RNDV, 5);
        *(struct ibv_rvh *)(end->buffer + HEADER) = (struct ibv_rvh){
            htobe64((uintptr_t)end->buffer + DATA_AT), htobe32(key), htobe32(size)};
        fill(end->buffer + DATA_AT, size, 3);
        post_recv(end, 1, KIB, KIB);
        /* If the READ is refused, that may fail the QP before this has completed. */
        post_op(end, SEND, 2, 0, HEADERS);
    }
}

CHECK(
    rendezvous, PAIR | RC,
    "For a rendezvous the device reads the data by itself, and then sends the headers back as FIN.",
    SOURCE, ROWS(amounts))
{
    size_t size = ((const struct amount *)self.row)->size;
    struct end *end = connect_with_tags();

    need(dev.attr_ex.tm_caps.max_rndv_hdr_size >= HEADERS, "rendezvous");
    for (int round = 0; round < TAGS + 1; round++) {
        ON (B) {
            fill(end->buffer + DATA_AT, size, BLANK);
            add_tag(end, 0, 5, size + 1, 0);
        }
        ask_for_rendezvous(end, size, end->mr->rkey);
        ON (A) {
            expect_sent(end, 2);
            expect_received(end, 1, HEADERS);
            EXPECT_EQ(end->buffer[KIB], IBV_TMH_FIN);
            expect_same(end->buffer + KIB + 1, end->buffer + 1, HEADERS - 1);
        }
        ON (B) {
            expect_match(0, 5);
            expect_bytes(end->buffer + DATA_AT, size, 3);
        }
    }
}

CHECK(rendezvous_too_large, PAIR | RC,
      "A rendezvous that its buffer cannot hold leaves the headers there, for the program.", SOURCE)
{
    struct end *end = connect_with_tags();

    need(dev.attr_ex.tm_caps.max_rndv_hdr_size >= HEADERS, "rendezvous");
    ON (B)
        add_tag(end, 0, 5, 100, 0);
    ask_for_rendezvous(end, 101, end->mr->rkey);
    ON (B) {
        EXPECT_EQ(next_report().status, IBV_WC_TM_RNDV_INCOMPLETE);
        EXPECT_EQ(be32toh(((struct ibv_rvh *)(end->buffer + DATA_AT + HEADER))->len), 101);
    }
    ON (A) {
        expect_sent(end, 2);
        expect_silence(end);
    }
}

CHECK(rendezvous_fails, PAIR | RC,
      "If the READ of a rendezvous fails, so does its buffer. The SRQ can then be destroyed.",
      SOURCE)
{
    struct end *end = connect_with_tags();

    need(dev.attr_ex.tm_caps.max_rndv_hdr_size >= HEADERS, "rendezvous");
    ON (B)
        add_tag(end, 1, 5, 100, 0);
    ask_for_rendezvous(end, 100, wrong_key(end->mr->rkey));
    ON (B) {
        expect_report(1, IBV_WC_TM_RECV, IBV_WC_TM_MATCH);

        struct report report = next_report();

        EXPECT_EQ(report.id, 1);
        EXPECT_NE(report.status, IBV_WC_SUCCESS);
        EXPECT_ERRNO(ibv_destroy_cq(ibv_cq_ex_to_cq(cq)), EBUSY);
        end_destroy_qp(end);
        MUST(ibv_destroy_srq(end->srq));
        MUST(ibv_destroy_cq(ibv_cq_ex_to_cq(cq)));
    }
}

CHECK(list_is_full, PAIR | RC, "Adding more tags than the list holds fails with ENOMEM.",
      RDMA_CORE("providers/mlx5/qp.c, mlx5_post_srq_ops"))
{
    struct end *end = connect_with_tags();
    struct ibv_ops_wr wr = {.opcode = IBV_WR_TAG_ADD};
    unsigned count = 0;
    int error;

    ON (B) {
        for (; !(error = try_operation(end, &wr)); count++) {
            expect_report(0, IBV_WC_TM_ADD, 0);
            EXPECT_LE(count, dev.attr_ex.tm_caps.max_num_tags);
        }
        EXPECT_ERRNO(error, ENOMEM);
        EXPECT_GE(count, TAGS);
    }
}
