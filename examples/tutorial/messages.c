/*
 * Sends numbered messages from one RC QP to another, and checks what arrives. Both QPs are in this
 * process, so that one command runs it: messages COUNT
 *
 * This program has four bugs on purpose. docs/tutorial.md finds and fixes them.
 */
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

enum { PORT = 1, GID_INDEX = 1, BATCH = 2, RECEIVES = 8 };

struct message {
    int number;
    char text[60];
};

/* One end of the connection. */
struct end {
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
};

static struct message outbox[BATCH], inbox[RECEIVES];
static struct end sender, receiver;

static void check(bool succeeded, const char *what)
{
    if (!succeeded) {
        fprintf(stderr, "%s failed\n", what);
        exit(EXIT_FAILURE);
    }
}

static struct end open_end(struct ibv_pd *pd, void *memory, size_t size)
{
    struct end end = {.cq = ibv_create_cq(pd->context, RECEIVES, NULL, NULL, 0)};
    struct ibv_qp_init_attr attributes = {
        .qp_type = IBV_QPT_RC,
        .send_cq = end.cq,
        .recv_cq = end.cq,
        .cap = {.max_send_wr = BATCH,
                .max_recv_wr = RECEIVES,
                .max_send_sge = 1,
                .max_recv_sge = 1},
        .sq_sig_all = 1,
    };

    check(end.cq, "ibv_create_cq");
    end.qp = ibv_create_qp(pd, &attributes);
    check(end.qp, "ibv_create_qp");
    end.mr = ibv_reg_mr(pd, memory, size, IBV_ACCESS_LOCAL_WRITE);
    check(end.mr, "ibv_reg_mr");
    return end;
}

static void close_end(struct end end)
{
    ibv_destroy_qp(end.qp);
    ibv_destroy_cq(end.cq);
    ibv_dereg_mr(end.mr);
}

static void move_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, enum ibv_qp_state state,
                    int mask)
{
    attributes->qp_state = state;
    check(!ibv_modify_qp(qp, attributes, IBV_QP_STATE | mask), "ibv_modify_qp");
}

static void connect_qp(struct ibv_qp *qp, uint32_t peer)
{
    struct ibv_qp_attr attributes = {
        .port_num = PORT,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = peer,
        .ah_attr = {.port_num = PORT, .is_global = 1, .grh.sgid_index = GID_INDEX},
        .min_rnr_timer = 12,
        .timeout = 14,
        .retry_cnt = 7,
        .rnr_retry = 7, /* which means for ever */
    };

    check(!ibv_query_gid(qp->context, PORT, GID_INDEX, &attributes.ah_attr.grh.dgid),
          "ibv_query_gid");
    move_qp(qp, &attributes, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    move_qp(qp, &attributes, IBV_QPS_RTR,
            IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    move_qp(qp, &attributes, IBV_QPS_RTS,
            IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                IBV_QP_MAX_QP_RD_ATOMIC);
}

static void post_receive(uint64_t slot)
{
    struct ibv_sge sge = {(uintptr_t)&inbox[slot], sizeof(inbox[slot]), receiver.mr->lkey};
    struct ibv_recv_wr request = {.wr_id = slot, .sg_list = &sge, .num_sge = 1}, *bad;

    check(!ibv_post_recv(receiver.qp, &request, &bad), "ibv_post_recv");
}

static void post_send(int number)
{
    struct message *message = outbox;
    struct ibv_sge sge = {(uintptr_t)message, sizeof(*message), sender.mr->lkey};
    struct ibv_send_wr *bad,
        request = {.wr_id = number, .opcode = IBV_WR_SEND, .sg_list = &sge, .num_sge = 1};

    *message = (struct message){number, "hello"};
    check(!ibv_post_send(sender.qp, &request, &bad), "ibv_post_send");
}

static struct ibv_wc next_completion(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    int count;

    while ((count = ibv_poll_cq(cq, 1, &wc)) == 0)
        continue;
    check(count > 0, "ibv_poll_cq");
    return wc;
}

static void check_status(struct ibv_wc wc, const char *what)
{
    if (wc.status != IBV_WC_SUCCESS) {
        fprintf(stderr, "%s failed: %s\n", what, ibv_wc_status_str(wc.status));
        exit(EXIT_FAILURE);
    }
}

/* Sends the messages from `first` up to `end`, and returns how many of them arrived intact. */
static int transfer_batch(int first, int end)
{
    int intact = 0;

    for (int number = first; number < end; number++)
        post_send(number);
    for (int number = first; number < end; number++)
        next_completion(sender.cq);
    for (int number = first; number < end; number++) {
        struct ibv_wc wc = next_completion(receiver.cq);

        check_status(wc, "a receive");
        intact += inbox[wc.wr_id].number == number;
    }
    return intact;
}

int main(int argc, char **argv)
{
    int count = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 1, intact = 0;
    struct ibv_device **devices = ibv_get_device_list(NULL);

    check(devices && devices[0], "finding an RDMA device");
    struct ibv_context *context = ibv_open_device(devices[0]);
    check(context, "ibv_open_device");
    struct ibv_pd *pd = ibv_alloc_pd(context);
    check(pd, "ibv_alloc_pd");

    sender = open_end(pd, outbox, sizeof(outbox));
    receiver = open_end(pd, inbox, sizeof(*inbox));
    connect_qp(sender.qp, receiver.qp->qp_num);
    connect_qp(receiver.qp, sender.qp->qp_num);
    for (int slot = 0; slot < RECEIVES; slot++)
        post_receive(slot);

    for (int first = 0; first < count; first += BATCH)
        intact += transfer_batch(first, first + BATCH < count ? first + BATCH : count);
    printf("%d of %d messages arrived intact\n", intact, count);

    close_end(sender);
    close_end(receiver);
    ibv_dealloc_pd(pd);
    ibv_close_device(context);
    ibv_free_device_list(devices);
    return intact == count ? EXIT_SUCCESS : EXIT_FAILURE;
}
