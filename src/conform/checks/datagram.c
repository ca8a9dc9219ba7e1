/* What only UD has: the GRH, Q_Keys and address handles. */
#include "conform/work.h"

#include <endian.h>

#define GROUP "datagram"
#define HFI1  LINUX("hw/hfi1/ud.c")

/* Returns B's completion for 100 bytes, received with the GRH at the start of its buffer. */
static struct ibv_wc receive_whole(struct end *end)
{
    struct ibv_sge sge = sge_at(end, 0, GRH_SIZE + 100);
    struct ibv_wc wc = {0};

    ON (B)
        MUST(try_post_recv(end, 1, &sge, 1));
    ON (A) {
        fill(end->buffer, 100, 1);
        perform_op(end, SEND, 0, 100);
    }
    ON (B)
        wc = expect_received(end, 1, 100);
    return wc;
}

CHECK(grh_comes_first, PAIR | UD,
      "A receive starts with 40 bytes of GRH, which byte_len counts; src_qp names the sender.",
      MAN("ibv_post_recv") "; " MAN("ibv_poll_cq"))
{
    struct end *end = CONNECT();
    struct ibv_wc wc = receive_whole(end);

    ON (B) {
        EXPECT_EQ(wc.wc_flags & IBV_WC_GRH, IBV_WC_GRH);
        EXPECT_EQ(wc.src_qp, end->peer.send_qpn);
        expect_bytes(end->buffer + GRH_SIZE, 100, 1);
    }
}

CHECK(grh_holds_the_addresses, PAIR | UD,
      "The GRH holds both GIDs; for RoCE v2 over IPv4, its last 20 bytes are the IP header.",
      RDMA_CORE("libibverbs/verbs.c, ibv_init_ah_from_wc"))
{
    struct end *end = CONNECT();
    const struct ibv_grh *grh = (const void *)end->buffer;
    struct sockaddr_storage address;
    struct ibv_gid_entry entry;

    MUST(ibv_query_gid_ex(dev.context, target->port, target->gid_index, &entry, 0));
    receive_whole(end);
    ON (B) {
        if (gid_address(&entry, &address) && address.ss_family == AF_INET) {
            EXPECT_EQ(end->buffer[20], 0x45);
            expect_same(end->buffer + 32, dev.gid.raw + 12, 4);
            expect_same(end->buffer + 36, dev.gid.raw + 12, 4);
        } else {
            EXPECT_EQ(be32toh(grh->version_tclass_flow) >> 28, 6);
            expect_same(&grh->sgid, &dev.gid, sizeof(dev.gid));
            expect_same(&grh->dgid, &dev.gid, sizeof(dev.gid));
        }
    }
}

CHECK(reply_from_completion, PAIR | UD,
      "An AH made from a completion and its GRH reaches the sender.", MAN("ibv_create_ah_from_wc"))
{
    struct end *end = CONNECT();

    expect_reply_reaches_sender(end, receive_whole(end));
}

static void send_with_qkey(struct end *end, uint32_t qkey, size_t length)
{
    struct ibv_send_wr *wr = request(end, SEND, 1, 0, length);

    wr->wr.ud.remote_qkey = qkey;
    perform(end, wr);
}

CHECK(wrong_qkey, PAIR | UD, "A datagram with the wrong Q_Key is dropped, and takes no receive.",
      HFI1)
{
    struct end *end = CONNECT();

    ON (A)
        post_recv(end, 1, 0, 64);
    ON (B) {
        send_with_qkey(end, QKEY + 1, 1);
        send_with_qkey(end, QKEY, 2);
    }
    ON (A)
        expect_received(end, 1, 2);
}

CHECK(qkey_high_bit, PAIR | UD, "A Q_Key with its high bit set stands for the sending QP's own.",
      HFI1)
{
    struct end *end = CONNECT();

    ON (B)
        post_recv(end, 1, 0, 64);
    ON (A)
        send_with_qkey(end, 0x80000000, 8);
    ON (B)
        expect_received(end, 1, 8);
}

CHECK(qkey_changes, PAIR | UD, "A Q_Key changed in RTS holds from then on.", MAN("ibv_modify_qp"))
{
    struct end *end = CONNECT();

    ON (B) {
        post_recv(end, 1, 0, 64);
        end->attr.qkey = QKEY + 1;
        MUST(try_modify(end, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_QKEY));
    }
    ON (A) {
        send_with_qkey(end, QKEY, 1);
        send_with_qkey(end, QKEY + 1, 2);
    }
    ON (B)
        expect_received(end, 1, 2);
}

CHECK(longer_than_mtu, PAIR | UD, "A datagram longer than the MTU never arrives, whole or in part.",
      LINUX("sw/rxe/rxe_req.c"))
{
    struct end *end = CONNECT();

    ON (B)
        post_recv(end, 1, 0, end->size);
    ON (A) {
        int error = try_post(end, request(end, SEND, 1, 0, 4 * KIB + 1));

        EXPECT_EITHER(error, 0, EINVAL);
        note("%s", error ? "EINVAL" : ibv_wc_status_str(next_completion(end->send_cq).status));
    }
    ON (B)
        expect_silence(end);
}

CHECK(to_a_destroyed_qp, PAIR | UD, "A datagram to a QP that is gone succeeds, and harms nothing.",
      HFI1)
{
    struct end *end = CONNECT(), *gone = CONNECT();

    end_destroy_qp(gone);
    ON (A) {
        struct ibv_send_wr *wr = request(end, SEND, 1, 0, 8);

        wr->wr.ud.remote_qpn = gone->peer.recv_qpn;
        perform(end, wr);
    }
    expect_traffic(end);
}

CHECK(many_peers, TRIO | UD, "One QP hears from, and answers, QPs in several processes.",
      MAN("ibv_post_send"))
{
    struct end *end = CONNECT();

    for (int id = 0; id < 2; id++)
        post_recv(end, id, 0, 64);
    barrier();
    if (self.side != A) {
        perform_op(end, SEND, 64, self.side);
        expect_received(end, 0, self.side);
        return;
    }
    for (int id = 0; id < 2; id++) {
        struct ibv_wc wc = expect_completion(end->recv_cq, id, IBV_WC_SUCCESS);

        end->peer.recv_qpn = wc.src_qp;
        perform_op(end, SEND, 64, wc.byte_len - GRH_SIZE);
    }
}
