/* Making and destroying objects. */
#include "base/later_verbs.h"
#include "conform/work.h"

#include <sys/wait.h>
#include <unistd.h>

#define GROUP "objects"
#define BUSY  "; " LINUX("core/verbs.c")

static struct ibv_qp *make_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};

    return MADE(ibv_create_qp(pd, &init));
}

#define EXPECT_PD_HELD_UNTIL(pd, release)                                                          \
    do {                                                                                           \
        EXPECT_ERRNO(ibv_dealloc_pd(pd), EBUSY);                                                   \
        MUST(release);                                                                             \
        MUST(ibv_dealloc_pd(pd));                                                                  \
    } while (0)

CHECK(pd_busy_with_mr, SOLO, "A PD that has an MR is EBUSY.", MAN("ibv_alloc_pd"))
{
    struct ibv_pd *pd = MADE(ibv_alloc_pd(dev.context));
    struct ibv_mr *mr = make_mr(pd, allocate(64), 64, 0);

    EXPECT_PD_HELD_UNTIL(pd, ibv_dereg_mr(mr));
}

CHECK(pd_busy_with_qp, SOLO, "A PD that has a QP is EBUSY.", MAN("ibv_alloc_pd"))
{
    struct ibv_pd *pd = MADE(ibv_alloc_pd(dev.context));
    struct ibv_qp *qp = make_qp(pd, make_cq(4));

    EXPECT_PD_HELD_UNTIL(pd, ibv_destroy_qp(qp));
}

CHECK(pd_busy_with_ah, SOLO, "A PD that has an AH is EBUSY.", MAN("ibv_alloc_pd"))
{
    struct ibv_pd *pd = MADE(ibv_alloc_pd(dev.context));
    struct ibv_ah_attr path = own_path(target->gid_index);
    struct ibv_ah *ah = MADE(ibv_create_ah(pd, &path));

    EXPECT_PD_HELD_UNTIL(pd, ibv_destroy_ah(ah));
}

CHECK(pd_busy_with_srq, SOLO, "A PD that has an SRQ is EBUSY.", MAN("ibv_alloc_pd"))
{
    struct ibv_srq *srq = make_srq(4);

    EXPECT_PD_HELD_UNTIL(dev.pd, ibv_destroy_srq(srq));
}

CHECK(pd_busy_with_mw, SOLO, "A PD that has a memory window is EBUSY.", MAN("ibv_alloc_pd"))
{
    need(device_has(IBV_DEVICE_MEM_WINDOW), "memory windows");
    struct ibv_mw *mw = MADE(ibv_alloc_mw(dev.pd, IBV_MW_TYPE_1));

    EXPECT_PD_HELD_UNTIL(dev.pd, ibv_dealloc_mw(mw));
}

CHECK(cq_busy, PAIR, "A CQ that a QP uses is EBUSY, and goes on working.",
      MAN("ibv_create_cq") BUSY)
{
    struct end *end = CONNECT();

    EXPECT_ERRNO(ibv_destroy_cq(end->send_cq), EBUSY);
    EXPECT_ERRNO(ibv_destroy_cq(end->recv_cq), EBUSY);
    expect_traffic(end);
    end_close(end);
}

CHECK(srq_busy, PAIR, "An SRQ that a QP uses is EBUSY, and goes on working.",
      MAN("ibv_create_srq") BUSY)
{
    struct end *end = CONNECT(.srq = make_srq(4));

    EXPECT_ERRNO(ibv_destroy_srq(end->srq), EBUSY);
    expect_traffic(end);
    end_destroy_qp(end);
    MUST(ibv_destroy_srq(end->srq));
}

CHECK(channel_busy, SOLO, "A completion channel that a CQ uses is EBUSY.",
      MAN("ibv_create_comp_channel"))
{
    struct end *end = OPEN(.channel = true);

    EXPECT_ERRNO(ibv_destroy_comp_channel(end->channel), EBUSY);
    end_close(end);
}

CHECK(qp_as_asked, SOLO | RC | UC | UD,
      "A new QP has at least the capacities asked for, and ibv_query_qp tells how it was made.",
      MAN("ibv_create_qp") "; " MAN("ibv_query_qp"))
{
    struct end *end = OPEN(.depth = 37, .sges = 3, .inline_size = 33, .signal_all = true);
    struct ibv_qp_init_attr init;
    struct ibv_qp_attr attr;

    EXPECT_GE(end->cap.max_send_wr, 37);
    EXPECT_GE(end->cap.max_recv_wr, 37);
    EXPECT_GE(end->cap.max_send_sge, 3);
    EXPECT_GE(end->cap.max_recv_sge, 3);
    EXPECT_GE(end->cap.max_inline_data, 33);
    EXPECT(end->qp->qp_context == end && end->qp->pd == dev.pd);
    MUST(ibv_query_qp(end->qp, &attr, IBV_QP_CAP, &init));
    EXPECT(init.send_cq == end->send_cq && init.recv_cq == end->recv_cq && !init.srq);
    EXPECT_EQ(init.qp_type, end->qp->qp_type);
    EXPECT_GE(init.cap.max_send_wr, 37);
    EXPECT_GE(attr.cap.max_recv_wr, 37);
}

CHECK(qp_numbers_are_unique, PAIR,
      "QP numbers have 24 bits, avoid 0 and 1, and differ across processes.", MAN("ibv_create_qp"))
{
    enum { EACH = 50 };
    struct ibv_cq *cq = make_cq(4);
    uint32_t numbers[2][EACH];

    for (int i = 0; i < EACH; i++)
        numbers[self.side][i] = make_qp(dev.pd, cq)->qp_num;
    SHARE(A, numbers[A]);
    SHARE(B, numbers[B]);
    for (int i = 0; i < 2 * EACH; i++) {
        uint32_t number = numbers[i / EACH][i % EACH];

        EXPECT_GE(number, 2);
        EXPECT_LE(number, 0xffffff);
        for (int j = 0; j < i; j++)
            EXPECT_NE(numbers[j / EACH][j % EACH], number);
    }
}

CHECK(unknown_qp_type, SOLO, "A QP of a type that does not exist is refused.", MAN("ibv_create_qp"))
{
    struct ibv_cq *cq = make_cq(4);
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = 77};

    EXPECT_EITHER(IF_NULL(ibv_create_qp(dev.pd, &init)), EINVAL, EOPNOTSUPP);
}

CHECK(ah_needs_a_port, SOLO, "An AH on a port that is not there is EINVAL.", MAN("ibv_create_ah"))
{
    struct ibv_ah_attr path = own_path(target->gid_index);

    path.port_num = dev.attr.phys_port_cnt + 1;
    EXPECT_ERRNO(IF_NULL(ibv_create_ah(dev.pd, &path)), EINVAL);
}

CHECK(ah_needs_a_gid, SOLO, "An AH whose source GID is not in the table is refused.",
      MAN("ibv_create_ah"))
{
    struct ibv_ah_attr path = own_path(target->gid_index);
    struct ibv_gid_entry entry;

    path.grh.sgid_index = UINT8_MAX;
    need(ibv_query_gid_ex(dev.context, target->port, UINT8_MAX, &entry, 0), "unused GID index");
    EXPECT_EITHER(IF_NULL(ibv_create_ah(dev.pd, &path)), EINVAL, ENODATA);
}

CHECK(ah_needs_a_grh, SOLO, "On RoCE, an AH without a GRH is EINVAL.",
      MAN("ibv_create_ah") "; " RDMA_CORE("tests/test_addr.py"))
{
    struct ibv_ah_attr path = own_path(target->gid_index);

    need(dev.port.link_layer == IBV_LINK_LAYER_ETHERNET, "RoCE port");
    path.is_global = 0;
    EXPECT_ERRNO(IF_NULL(ibv_create_ah(dev.pd, &path)), EINVAL);
}

CHECK(destroy_with_work_outstanding, PAIR | RC | XRC,
      "A QP may be destroyed with requests outstanding, and its resources released after it.",
      MAN("ibv_create_qp"))
{
    struct end *end = CONNECT(.size = MIB);

    post_recv(end, 1, 0, MIB);
    barrier();
    for (int id = 0; id < 8; id++)
        post_op(end, id % 2 ? SEND : READ, id, 0, MIB);
    end_close(end);
    expect_traffic(CONNECT());
}

CHECK(fork_leaves_the_parent_whole, PAIR,
      "After a fork, the parent's regions and QPs work on, whether the child lives or ends.",
      MAN("ibv_fork_init"))
{
#ifdef RDMA_CORE_BEFORE_35
    need(ibv_is_fork_initialized, "ibv_is_fork_initialized");
#endif
    need(ibv_is_fork_initialized() != IBV_FORK_DISABLED, "fork support without ibv_fork_init");
    struct end *end = CONNECT();

    expect_traffic(end);
    fork_bystander();
    pid_t child = fork();
    if (child == 0)
        _exit(0);
    EXPECT_EQ(waitpid(child, NULL, 0), child);
    ON (A) {
        fill(end->buffer, end->size, 1);
        perform_op(end, WRITE, 0, end->size);
    }
    ON (B)
        expect_bytes(end->buffer, end->size, 1);
    expect_traffic(end);
}
