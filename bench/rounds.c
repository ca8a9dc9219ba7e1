/*
 * rounds send|write|read|atomic COUNT
 * Small requests between two QPs of one thread, so that callgrind can count both sides' work.
 */
#include "../tests/programs/loopback.h"

#include <string.h>

enum { SIZE = 8, WARM_UP = 20000 };

static void await_completion(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    int count;

    while (!(count = ibv_poll_cq(cq, 1, &wc)))
        continue;
    REQUIRE(count == 1 && wc.status == IBV_WC_SUCCESS);
}

static void run(const struct loopback *from, const struct loopback *to, enum ibv_wr_opcode opcode,
                long count)
{
    struct ibv_sge source = {(uintptr_t)from->mr->addr, SIZE, from->mr->lkey};
    struct ibv_sge target = {(uintptr_t)to->mr->addr, SIZE, to->mr->lkey};
    struct ibv_recv_wr receive = {.sg_list = &target, .num_sge = 1}, *bad_receive;
    struct ibv_send_wr send = {.sg_list = &source,
                               .num_sge = 1,
                               .opcode = opcode,
                               .send_flags = IBV_SEND_SIGNALED},
                       *bad_send;

    send.wr.rdma.remote_addr = target.addr;
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        send.wr.atomic.rkey = to->mr->rkey;
    else
        send.wr.rdma.rkey = to->mr->rkey;
    while (count--) {
        REQUIRE(opcode != IBV_WR_SEND || ibv_post_recv(to->qp, &receive, &bad_receive) == 0);
        REQUIRE(ibv_post_send(from->qp, &send, &bad_send) == 0);
        if (opcode == IBV_WR_SEND)
            await_completion(to->cq);
        await_completion(from->cq);
    }
}

/* Only this function is counted. */
__attribute__((noinline, used)) void counted(const struct loopback *from, const struct loopback *to,
                                             enum ibv_wr_opcode opcode, long count)
{
    run(from, to, opcode, count);
}

int main(int argc, char **argv)
{
    static const char *const names[] = {[IBV_WR_SEND] = "send",
                                        [IBV_WR_RDMA_WRITE] = "write",
                                        [IBV_WR_RDMA_READ] = "read",
                                        [IBV_WR_ATOMIC_FETCH_AND_ADD] = "atomic"};
    enum { ALL = WRITABLE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };
    struct ibv_qp_attr attr = {
        .qp_access_flags = ALL, .timeout = 14, .max_rd_atomic = 1, .max_dest_rd_atomic = 1};
    enum ibv_wr_opcode opcode = 0;

    REQUIRE(argc == 3);
    while (!names[opcode] || strcmp(names[opcode], argv[1]) != 0)
        REQUIRE(++opcode < sizeof(names) / sizeof(*names));

    struct ibv_pd *pd = open_pd();
    struct loopback from = loopback_create(pd), to = loopback_create(pd);

    REQUIRE((to.mr = ibv_reg_mr(pd, to.mr->addr, SIZE, ALL)));
    connect_qp_with(from.qp, to.qp->qp_num, attr);
    connect_qp_with(to.qp, from.qp->qp_num, attr);
    run(&from, &to, opcode, WARM_UP);
    counted(&from, &to, opcode, strtol(argv[2], NULL, 10));
    return 0;
}
