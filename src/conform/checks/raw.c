/* Raw packet QPs: frames, offloads and rate limits. */
#include "conform/frames.h"

#define GROUP     "raw"
#define SEND_PAGE MAN("ibv_post_send")

static void need_raw(uint32_t capability, const char *what)
{
    need_frames();
    need(dev.attr_ex.raw_packet_caps & capability, what);
}

static const struct shape {
    const char *name;
    struct frame_options options;
} shapes[] = {
    {"udp", {0}},
    {"tcp", {.is_tcp = true, .payload = 1460}},
    {"udp-ipv6", {.is_ipv6 = true}},
    {"tcp-ipv6-vlan", {.is_ipv6 = true, .is_tcp = true, .vlan_tag = 5}},
};

static struct frame *frame_of_row(void)
{
    return make_frame(((const struct shape *)self.row)->options);
}

CHECK(frame, PAIR, "A frame arrives as it was sent, whether whole, gathered or inline.",
      SEND_PAGE "; " RDMA_CORE("tests/test_flow.py"), ROWS(shapes))
{
    need_frames();

    struct outlet *outlet = listening(OUTLET());
    struct frame *frame = frame_of_row(), *small = FRAME(.payload = 30);

    ON (A) {
        send_frame(outlet, frame);

        struct ibv_send_wr *wr = frame_request(outlet, frame);

        wr->sg_list[1] = wr->sg_list[0];
        wr->sg_list[0].length = 33;
        wr->sg_list[1].addr += 33;
        wr->sg_list[1].length -= 33;
        wr->num_sge = 2;
        EXPECT_EQ(post_frame(outlet, wr).status, IBV_WC_SUCCESS);
        wr = frame_request(outlet, small);
        wr->send_flags |= IBV_SEND_INLINE;
        EXPECT_EQ(post_frame(outlet, wr).opcode, IBV_WC_SEND);
    }
    ON (B) {
        /* An mlx5 card has the flow's tag in that place of its completion. */
        uint32_t number = expect_frame(outlet, frame).qp_num;

        EXPECT(number == outlet->qp->qp_num || number == 0);
        note("qp_num is %s", number ? "the QP's" : "0");
        expect_frame(outlet, frame);
        expect_frame(outlet, small);
    }
}

CHECK(bad_key, SOLO, "A frame with a wrong lkey fails with a protection error.", SEND_PAGE)
{
    need_frames();

    struct outlet *outlet = OUTLET();
    struct ibv_send_wr *wr = frame_request(outlet, FRAME()), *bad;

    wr->sg_list->lkey = wrong_key(wr->sg_list->lkey);
    MUST(ibv_post_send(outlet->qp, wr, &bad));
    EXPECT_EQ(next_completion(outlet->send_cq).status, IBV_WC_LOC_PROT_ERR);
}

CHECK(flushed, SOLO, "A raw QP that is moved to ERR flushes its receives.", MAN("ibv_modify_qp"))
{
    need_frames();

    struct outlet *outlet = OUTLET();

    MUST(ibv_modify_qp(outlet->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
    expect_flushed(outlet->cq, 0, OUTLET_SLOTS);
}

static struct frame *with_bad_checksums(struct frame *frame)
{
    if (!frame->is_ipv6)
        frame->bytes[frame->network + 10] ^= 0x55;
    frame->bytes[frame->transport + (frame->is_tcp ? 16 : 6)] ^= 0x55;
    return frame;
}

CHECK(checksums_filled, PAIR, "Checksums are filled in with IBV_SEND_IP_CSUM, and only then.",
      SEND_PAGE, ROWS(shapes))
{
    need_raw(IBV_RAW_PACKET_CAP_IP_CSUM, "checksum offload");

    struct outlet *outlet = listening(OUTLET());
    struct frame *bad = with_bad_checksums(frame_of_row());

    ON (A) {
        struct ibv_send_wr *wr = frame_request(outlet, bad);

        wr->send_flags |= IBV_SEND_IP_CSUM;
        post_frame(outlet, wr);
        send_frame(outlet, bad);
    }
    ON (B) {
        expect_frame(outlet, frame_of_row());
        expect_frame(outlet, bad);
    }
}

CHECK(checksums_checked, PAIR,
      "IBV_WC_IP_CSUM_OK marks TCP or UDP over IPv4 whose checksums are both right.",
      MAN("ibv_poll_cq"), FIRST_ROWS(shapes, 2))
{
    need_raw(IBV_RAW_PACKET_CAP_IP_CSUM, "checksum offload");

    struct outlet *outlet = listening(OUTLET());
    struct frame *frames[] = {frame_of_row(), frame_of_row(), frame_of_row()};

    frames[1]->bytes[frames[1]->network + 10] ^= 1;
    frames[2]->bytes[frames[2]->size - 1] ^= 1;
    for (size_t i = 0; i < COUNT(frames); i++) {
        ON (A)
            send_frame(outlet, frames[i]);
        ON (B)
            EXPECT_EQ(!(expect_frame(outlet, frames[i]).wc_flags & IBV_WC_IP_CSUM_OK), i > 0);
    }
}

enum { MSS = 1000, LARGE = 4 * MSS + 123, TCP_FLAGS = 13, TCP_PUSH = 0x08 };

static struct frame *segment_of(bool is_ipv6, const uint8_t *payload, size_t offset)
{
    size_t size = LARGE - offset < MSS ? LARGE - offset : MSS;
    struct frame *frame = FRAME(.is_tcp = true, .is_ipv6 = is_ipv6, .payload = size);

    memcpy(frame->bytes + frame->payload, payload + offset, size);
    put_number(frame->bytes + frame->transport + 4, offset, 4);
    if (!is_ipv6)
        put_number(frame->bytes + frame->network + 4, offset / MSS, 2);
    frame->bytes[frame->transport + TCP_FLAGS] |= offset + size == LARGE ? TCP_PUSH : 0;
    seal_frame(frame);
    return frame;
}

static void post_large(struct outlet *outlet, struct frame *header, bool in_batch)
{
    struct ibv_sge sge = {(uintptr_t)outlet->source, LARGE, outlet->mr->lkey};
    struct ibv_send_wr *bad, wr = {.sg_list = &sge,
                                   .num_sge = 1,
                                   .opcode = IBV_WR_TSO,
                                   .send_flags = IBV_SEND_SIGNALED | IBV_SEND_IP_CSUM,
                                   .tso = {header->bytes, header->payload, MSS}};

    if (!in_batch) {
        MUST(ibv_post_send(outlet->qp, &wr, &bad));
        return;
    }

    struct ibv_qp_ex *qp = MADE(ibv_qp_to_qp_ex(outlet->qp));

    ibv_wr_start(qp);
    qp->wr_id = 0;
    qp->wr_flags = wr.send_flags;
    ibv_wr_send_tso(qp, header->bytes, header->payload, MSS);
    ibv_wr_set_sge_list(qp, 1, &sge);
    MUST(ibv_wr_complete(qp));
}

static const struct large_send {
    const char *name;
    bool is_ipv6, in_batch;
} large_sends[] = {{"ipv4", false, false}, {"ipv6", true, false}, {"batch", false, true}};

CHECK(segmentation, PAIR,
      "A large TCP send is cut into frames of mss bytes, each with its own lengths, sequence "
      "number and checksums; only the last has PSH.",
      SEND_PAGE "; " MAN("ibv_wr_post"), ROWS(large_sends))
{
    const struct large_send *row = self.row;

    need_frames();
    need(dev.attr_ex.tso_caps.supported_qpts & 1U << IBV_QPT_RAW_PACKET, "segmentation offload");

    struct outlet *outlet = listening(
        OUTLET(.max_tso_header = 128, .send_ops_flags = row->in_batch ? IBV_QP_EX_WITH_TSO : 0));
    struct frame *header = FRAME(.is_tcp = true, .is_ipv6 = row->is_ipv6);

    fill(outlet->source, LARGE, 7);
    header->bytes[header->transport + TCP_FLAGS] |= TCP_PUSH;
    ON (A) {
        post_large(outlet, header, row->in_batch);
        EXPECT_EQ(expect_completion(outlet->send_cq, 0, IBV_WC_SUCCESS).opcode, IBV_WC_TSO);
    }
    ON (B) {
        for (size_t offset = 0; offset < LARGE; offset += MSS)
            expect_frame(outlet, segment_of(row->is_ipv6, outlet->source, offset));
        expect_no_frame(outlet);
    }
}

CHECK(vlan_stripped, PAIR, "With CVLAN_STRIPPING the tag is in the completion, not in the frame.",
      MAN("ibv_create_qp_ex") "; " MAN("ibv_create_cq_ex"))
{
    need_raw(IBV_RAW_PACKET_CAP_CVLAN_STRIPPING, "VLAN stripping");

    struct ibv_cq_init_attr_ex init = {.cqe = OUTLET_SLOTS,
                                       .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_CVLAN};
    struct ibv_cq_ex *cq = OPTIONAL(ibv_create_cq_ex(dev.context, &init));
    struct outlet *outlet = listening(
        OUTLET(.recv_cq = ibv_cq_ex_to_cq(cq), .create_flags = IBV_QP_CREATE_CVLAN_STRIPPING));
    struct frame *bare = FRAME();

    ON (A)
        send_frame(outlet, FRAME(.vlan_tag = 0x6123));
    ON (B) {
        WAIT_UNTIL (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}) == 0) {
        }
        EXPECT_EQ(ibv_wc_read_cvlan(cq), 0x6123);
        EXPECT_EQ(ibv_wc_read_byte_len(cq), bare->size);
        expect_same(outlet->slots, bare->bytes, bare->size);
        ibv_end_poll(cq);
    }
}

static struct frame *with_fcs(struct frame *frame)
{
    uint32_t crc = UINT32_MAX;

    for (size_t bit = 0; bit < 8 * frame->size; bit++)
        crc = crc >> 1 ^ ((crc ^ frame->bytes[bit / 8] >> bit % 8) & 1 ? 0xedb88320 : 0);
    put_number(frame->bytes + frame->size, __builtin_bswap32(~crc), FCS_SIZE);
    frame->size += FCS_SIZE;
    return frame;
}

CHECK(fcs_kept, PAIR, "With SCATTER_FCS a frame is followed by its CRC-32.",
      MAN("ibv_create_qp_ex"))
{
    need_raw(IBV_RAW_PACKET_CAP_SCATTER_FCS, "way to keep the FCS");

    struct outlet *outlet = listening(OUTLET(.create_flags = IBV_QP_CREATE_SCATTER_FCS));

    ON (A)
        send_frame(outlet, FRAME());
    ON (B)
        expect_frame(outlet, with_fcs(FRAME()));
}

static const struct way {
    const char *name;
} ways[] = {{"own-verb"}, {"modify-qp"}};

CHECK(rate_limit, PAIR,
      "A QP with a rate limit sends all its frames, but no faster, even while nobody polls.",
      MAN("ibv_modify_qp_rate_limit") "; " MAN("ibv_modify_qp"), ROWS(ways))
{
    enum { KILOBITS = 8000, FRAMES = 50, PAYLOAD = 1000 }; /* a frame takes over a millisecond */
    const struct ibv_packet_pacing_caps *caps = &dev.attr_ex.packet_pacing_caps;

    need_frames();
    need((caps->supported_qpts & 1U << IBV_QPT_RAW_PACKET) && caps->qp_rate_limit_min <= KILOBITS,
         "rate limits");

    struct outlet *outlet = listening(OUTLET());
    struct frame *frame = FRAME(.payload = PAYLOAD);
    uint64_t start_us = now_us();

    SHARE(A, start_us);
    ON (A) {
        struct ibv_send_wr *wr = frame_request(outlet, frame), *bad;

        if (self.row == ways)
            MUST(ibv_modify_qp_rate_limit(
                outlet->qp, &(struct ibv_qp_rate_limit_attr){.rate_limit = KILOBITS}));
        else
            MUST(ibv_modify_qp(
                outlet->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS, .rate_limit = KILOBITS},
                IBV_QP_STATE | IBV_QP_RATE_LIMIT));
        for (int i = 0; i < FRAMES; i++)
            MUST(ibv_post_send(outlet->qp, wr, &bad));
    }
    ON (B) {
        for (int i = 0; i < FRAMES; i++)
            expect_frame(outlet, frame);
        EXPECT_GE(now_us() - start_us, FRAMES * 1000 * 3 / 4); /* the rest may be one burst */
    }
}
