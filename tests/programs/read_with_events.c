/*
 * read_with_events COUNT: READs of 1 to 4 MiB between two QPs of the first device. Each is waited
 * for by its completion event alone, and its data is checked. A lost interrupt is a time-out.
 */
#include <errno.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MIB = 1 << 20, MAX_SIZE = 4 * MIB, PATIENCE_MS = 60000 };

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, strerror(errno)),   \
                    exit(EXIT_FAILURE)))

static void connect_qp(struct ibv_qp *qp, uint32_t peer)
{
    struct ibv_qp_attr attributes = {
        .qp_state = IBV_QPS_INIT,
        .port_num = 1,
        .qp_access_flags = IBV_ACCESS_REMOTE_READ,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = peer,
        .max_rd_atomic = 1,
        .max_dest_rd_atomic = 1,
        .timeout = 20,
        .retry_cnt = 7,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh.hop_limit = 1},
    };

    REQUIRE(!ibv_query_gid(qp->context, 1, 0, &attributes.ah_attr.grh.dgid));
    REQUIRE(!ibv_modify_qp(qp, &attributes,
                           IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attributes.qp_state = IBV_QPS_RTR;
    REQUIRE(!ibv_modify_qp(qp, &attributes,
                           IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                               IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attributes.qp_state = IBV_QPS_RTS;
    REQUIRE(!ibv_modify_qp(qp, &attributes,
                           IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                               IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void read_once(struct ibv_qp *qp, struct ibv_mr *mr, size_t offset, uint32_t size)
{
    char *source = (char *)mr->addr + offset, *target = (char *)mr->addr + 2 * MAX_SIZE;
    struct ibv_sge sge = {(uintptr_t)target, size, mr->lkey};
    struct ibv_send_wr *bad, request = {
                                 .sg_list = &sge,
                                 .num_sge = 1,
                                 .opcode = IBV_WR_RDMA_READ,
                                 .send_flags = IBV_SEND_SIGNALED,
                                 .wr.rdma = {(uintptr_t)source, mr->rkey},
                             };
    struct ibv_cq *cq = qp->send_cq;
    struct ibv_wc completion;
    void *context;

    REQUIRE(!ibv_req_notify_cq(cq, 0));
    REQUIRE(!ibv_post_send(qp, &request, &bad));
    REQUIRE(poll(&(struct pollfd){cq->channel->fd, POLLIN, 0}, 1, PATIENCE_MS) == 1);
    REQUIRE(!ibv_get_cq_event(cq->channel, &cq, &context));
    ibv_ack_cq_events(cq, 1);
    REQUIRE(ibv_poll_cq(cq, 1, &completion) == 1); /* the entry comes before the event */
    REQUIRE(completion.status == IBV_WC_SUCCESS && completion.byte_len == size);
    REQUIRE(memcmp(source, target, size) == 0);
}

int main(int argc, char **argv)
{
    static uint32_t memory[3 * MAX_SIZE / sizeof(uint32_t)];
    struct ibv_device **devices = ibv_get_device_list(NULL);

    REQUIRE(argc == 2 && devices && devices[0]);

    struct ibv_context *context = ibv_open_device(devices[0]);

    REQUIRE(context);

    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_cq *cq = ibv_create_cq(context, 4, NULL, ibv_create_comp_channel(context), 0);

    REQUIRE(pd && cq && cq->channel);

    struct ibv_qp_init_attr shape = {
        .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *reader = ibv_create_qp(pd, &shape), *holder = ibv_create_qp(pd, &shape);
    struct ibv_mr *mr =
        ibv_reg_mr(pd, memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ);
    long count = strtol(argv[1], NULL, 10);

    REQUIRE(reader && holder && mr);
    connect_qp(reader, holder->qp_num);
    connect_qp(holder, reader->qp_num);
    for (uint32_t i = 0; i < 2 * MAX_SIZE / sizeof(uint32_t); i++)
        memory[i] = i;

    /* Each READ starts at another word, so no word of the one before can pass for its data. */
    for (long i = 0; i < count; i++)
        read_once(reader, mr, i * 4100 % MAX_SIZE, MIB + (MAX_SIZE - MIB) * (i % 13) / 12);
    printf("%ld READs\n", count);
    return EXIT_SUCCESS;
}
