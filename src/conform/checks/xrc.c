/* XRC domains, shared between processes. Other groups run their own checks over XRC too. */
#include "conform/work.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define GROUP "xrc"
#define XRCD  MAN("ibv_open_xrcd")

/* A nameless file, open in every process, for a domain to be known by. */
static int shared_file(void)
{
    char path[64] = "";
    int fd = memfd_create("xrcd", MFD_CLOEXEC);

    snprintf(path, sizeof(path), "/proc/%d/fd/%d", getpid(), fd);
    SHARE(A, path);
    fd = open(path, O_RDWR | O_CLOEXEC);
    EXPECT_GE(fd, 0);
    barrier();
    return fd;
}

static int try_open_xrcd(int fd, int flags)
{
    struct ibv_xrcd_init_attr init = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, flags};
    struct ibv_xrcd *xrcd = ibv_open_xrcd(dev.context, &init);

    if (!xrcd)
        return errno_if(true);
    MUST(ibv_close_xrcd(xrcd));
    return 0;
}

static struct ibv_qp *open_qp(struct ibv_xrcd *xrcd, uint32_t qpn)
{
    struct ibv_qp_open_attr attr = {
        .comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
        .qp_num = qpn,
        .xrcd = xrcd,
        .qp_type = IBV_QPT_XRC_RECV,
    };

    return ibv_open_qp(dev.context, &attr);
}

CHECK(
    domain_by_inode, PAIR,
    "A domain belongs to its file's inode: O_CREAT makes it, O_EXCL insists on that, and the last "
    "close ends it.",
    XRCD)
{
    int fd = shared_file();

    need(device_has(IBV_DEVICE_XRC), "XRC");
    ON (A)
        EXPECT_NE(try_open_xrcd(fd, 0), 0);

    struct ibv_xrcd *xrcd = self.side == B ? make_xrcd(fd) : NULL;
    ON (A) {
        MUST(try_open_xrcd(fd, 0));
        EXPECT_EITHER(try_open_xrcd(fd, O_CREAT | O_EXCL), EINVAL, EEXIST);
    }
    if (xrcd)
        MUST(ibv_close_xrcd(xrcd));
    ON (A)
        MUST(try_open_xrcd(fd, O_CREAT | O_EXCL));
}

CHECK(domain_busy, SOLO, "A domain that has an SRQ is EBUSY.", XRCD)
{
    struct ibv_xrcd *xrcd = make_xrcd(-1);
    struct ibv_srq *srq = make_xrc_srq(xrcd, dev.pd, make_cq(4), 4);

    EXPECT_ERRNO(ibv_close_xrcd(xrcd), EBUSY);
    MUST(ibv_destroy_srq(srq));
    MUST(ibv_close_xrcd(xrcd));
}

CHECK(request_picks_its_srq, PAIR | XRC,
      "Each request goes to the SRQ that it names, and to its CQ.", MAN("ibv_post_send"))
{
    struct end *first = CONNECT(), *second = OPEN(.xrcd = first->xrcd);

    end_meet(second);
    for (int id = 0; id < 6; id++) {
        struct end *chosen = id % 2 ? second : first;

        ON (B)
            post_recv(chosen, id, 0, 5000);
        ON (A) {
            struct ibv_send_wr *wr = request(first, SEND, id, 0, 5000);

            fill(first->buffer, 5000, id + 1);
            wr->qp_type.xrc.remote_srqn = chosen->peer.srqn;
            perform(first, wr);
        }
        ON (B) {
            expect_received(chosen, id, 5000);
            expect_bytes(chosen->buffer, 5000, id + 1);
        }
    }
}

CHECK(srq_of_another_domain, PAIR | XRC, "A request that names an SRQ outside the domain fails.",
      XRCD)
{
    struct end *end = CONNECT(), *foreign = OPEN();

    end_meet(foreign);
    ON (B)
        post_recv(foreign, 1, 0, 64);
    ON (A) {
        end->peer.srqn = foreign->peer.srqn;
        post_op(end, SEND, 1, 0, 64);
        EXPECT_NE(next_completion(end->send_cq).status, IBV_WC_SUCCESS);
    }
    ON (B)
        expect_silence(foreign);
}

/* A's send QP is connected to B's receive QP, and aimed at C's SRQ and buffer. */
static struct end *through_b_to_c(void)
{
    struct end *end = OPEN(.xrcd = make_xrcd(shared_file()), .size = MIB);
    struct end_address of_c = end_address(end);

    end_meet(end);
    if (self.side != C)
        climb_to(end, IBV_QPS_RTS);
    SHARE(C, of_c);
    of_c.recv_qpn = end->peer.recv_qpn;
    if (self.side == A)
        end->peer = of_c;
    return end;
}

CHECK(srq_in_another_process, TRIO | XRC,
      "A receive QP delivers to an SRQ that another process made in the same domain.",
      XRCD "; " RDMA_CORE("libibverbs/examples/xsrq_pingpong.c"))
{
    static const size_t lengths[] = {0, 1, 5000, MIB};
    struct end *end = through_b_to_c();

    for (size_t i = 0; i < COUNT(lengths); i++) {
        ON (A) {
            fill(end->buffer, lengths[i], i + 1);
            post_op(end, SEND_IMM, i, 0, lengths[i]);
        }
        ON (C) {
            post_recv(end, i, 0, MIB);
            expect_received(end, i, lengths[i]);
            expect_bytes(end->buffer, lengths[i], i + 1);
        }
        ON (A)
            expect_sent(end, i);
    }
    expect_empty(end->recv_cq);
}

CHECK(memory_in_another_process, TRIO | XRC,
      "One-sided requests use the PD of the SRQ that they name, in whichever process.",
      MAN("ibv_post_send") "; " XRCD)
{
    struct end *end = through_b_to_c();

    ON (A) {
        fill(end->buffer + 8, 100000, 1);
        perform_op(end, WRITE, 8, 100000);
        memset(end->buffer, 0, MIB);
        perform_op(end, READ, 8, 100000);
        perform_op(end, FETCH_ADD, 0, 8);
    }
    expect_bytes(end->buffer + 8, 100000, self.side == B ? BLANK : 1);
    EXPECT_EQ(*word_at(end, 0), self.side == C);
}

CHECK(
    open_qp_in_another_process, TRIO | XRC,
    "ibv_open_qp gives another process a handle on a receive QP; closing it leaves the QP at work.",
    MAN("ibv_open_qp"))
{
    struct end *end = through_b_to_c();
    uint32_t qpn = end->xrc_recv_qp->qp_num;

    SHARE(B, qpn);
    ON (C) {
        struct ibv_qp *handle = MADE(open_qp(end->xrcd, qpn));

        EXPECT_EQ(handle->qp_num, qpn);
        EXPECT_EQ(handle->qp_type, IBV_QPT_XRC_RECV);
        MUST(ibv_destroy_qp(handle));
        post_recv(end, 1, 0, 64);
    }
    ON (A)
        perform_op(end, SEND, 0, 64);
    ON (C)
        expect_received(end, 1, 64);
}

CHECK(last_handle_ends_the_qp, PAIR | XRC, "A receive QP lives until its last handle is destroyed.",
      MAN("ibv_open_qp"))
{
    struct end *end = CONNECT();
    uint32_t qpn = end->xrc_recv_qp->qp_num;
    struct ibv_qp *handle = MADE(open_qp(end->xrcd, qpn));

    MUST(ibv_destroy_qp(end->xrc_recv_qp));
    end->xrc_recv_qp = handle;
    expect_traffic(end);
    end_destroy_qp(end);
    EXPECT_NE(IF_NULL(open_qp(end->xrcd, qpn)), 0);
}

CHECK(open_qp_of_another_domain, PAIR | XRC,
      "ibv_open_qp fails for a QP that is not in the domain.", MAN("ibv_open_qp"))
{
    struct end *end = CONNECT();

    EXPECT_NE(IF_NULL(open_qp(end->xrcd, end->peer.recv_qpn)), 0);
    EXPECT_NE(IF_NULL(open_qp(make_xrcd(-1), end->xrc_recv_qp->qp_num)), 0);
    EXPECT_NE(IF_NULL(open_qp(end->xrcd, end->qp->qp_num)), 0);
}
