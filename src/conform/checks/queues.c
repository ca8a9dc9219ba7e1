/* Posting: lists, full queues, signaling, and requests that make no sense. */
#include "conform/work.h"

#define GROUP "queues"
#define MLX4  RDMA_CORE("providers/mlx4/qp.c and cq.c")

CHECK(unsignaled, PAIR | RC | UC | UD,
      "Only signaled requests complete, though all are carried out.", MAN("ibv_post_send"))
{
    struct end *end = CONNECT();

    ON (B)
        for (int id = 0; id < 9; id++)
            post_recv(end, id, 0, 64);
    ON (A) {
        for (int id = 0; id < 9; id++) {
            struct ibv_send_wr *wr = request(end, SEND, id, 0, id);

            wr->send_flags = id % 4 ? 0 : IBV_SEND_SIGNALED;
            post(end, wr);
        }
        for (int id = 0; id < 9; id += 4)
            expect_sent(end, id);
    }
    ON (B)
        for (int id = 0; id < 9; id++)
            expect_received(end, id, id);
    expect_empty(end->send_cq);
}

CHECK(signal_all, PAIR, "With sq_sig_all, every request completes whatever its flags.",
      MAN("ibv_create_qp"))
{
    struct end *end = CONNECT(.signal_all = true);
    struct ibv_send_wr *wr = request(end, WRITE, 1, 0, 0);

    wr->send_flags = 0;
    perform(end, wr);
}

CHECK(send_queue_full, PAIR, "A send queue takes max_send_wr requests; when it is full, ENOMEM.",
      MLX4)
{
    struct end *end = CONNECT(.depth = 8);
    uint32_t posted = 0;

    ON (A) {
        int error = 0;

        while (posted <= 2 * end->cap.max_send_wr &&
               !(error = try_post(end, request(end, SEND, posted, 0, 8))))
            posted++;
        EXPECT_ERRNO(error, ENOMEM);
        EXPECT_GE(posted, end->cap.max_send_wr);
        note("%s", posted == end->cap.max_send_wr ? "exact" : "some spare slots");
    }
    SHARE(A, posted);
    for (uint32_t id = 0; id < posted; id++) {
        if (self.side == A) {
            expect_sent(end, id);
        } else {
            post_recv(end, id, 0, 8);
            expect_received(end, id, 8);
        }
    }
}

/* Posts WRITEs until one is refused, or a queue and a half have been taken. Says which. */
static void note_when_slots_are_freed(struct end *end, unsigned flags)
{
    uint32_t depth = end->cap.max_send_wr, posted = 0;
    int error = 0;

    while (posted <= depth + depth / 2 && !error) {
        struct ibv_send_wr *wr = request(end, WRITE, posted, 0, 8);

        if (posted == depth)
            linger();
        wr->send_flags = posted == depth - 1 ? IBV_SEND_SIGNALED : flags;
        error = try_post(end, wr);
        posted += !error;
    }
    EXPECT_EITHER(error, ENOMEM, 0);
    EXPECT_GE(posted, depth);
    note("%s", error ? "freed by polling" : "freed before polling");
}

CHECK(slot_freed_by_polling, PAIR,
      "A send slot is free once its completion is polled. Hardware does not free it sooner.", MLX4)
{
    struct end *end = CONNECT(.depth = 8);

    ON (A) {
        note_when_slots_are_freed(end, IBV_SEND_SIGNALED);
        expect_sent(end, 0);
        post_op(end, WRITE, 100, 0, 8);
    }
}

CHECK(unsignaled_slots_freed_by_later_poll, PAIR,
      "Polling a completion frees the slots of the unsignaled requests before it. Hardware does "
      "not free them sooner.",
      MLX4)
{
    struct end *end = CONNECT(.depth = 8);

    ON (A) {
        note_when_slots_are_freed(end, 0);
        expect_sent(end, end->cap.max_send_wr - 1);
        linger();
        for (uint32_t id = 0; id < end->cap.max_send_wr; id++)
            post_op(end, WRITE, id, 0, 8);
    }
}

CHECK(receive_queue_full, SOLO | RC | UD,
      "A receive queue takes max_recv_wr requests; when it is full, ENOMEM.",
      RDMA_CORE("tests/utils.py, full_rq_bad_flow"))
{
    struct end *end = CONNECT(.depth = 8);
    struct ibv_sge sge = sge_at(end, 0, 64);
    uint32_t posted = 0;
    int error = 0;

    while (posted <= 2 * end->cap.max_recv_wr && !(error = try_post_recv(end, posted, &sge, 1)))
        posted++;
    EXPECT_ERRNO(error, ENOMEM);
    EXPECT_GE(posted, end->cap.max_recv_wr);
    note("%s", posted == end->cap.max_recv_wr ? "exact" : "some spare slots");
}

static struct ibv_sge *many_sges(struct end *end, size_t count)
{
    struct ibv_sge *sges = allocate(count * sizeof(*sges));

    for (size_t i = 0; i < count; i++)
        sges[i] = sge_at(end, i, 1);
    return sges;
}

CHECK(send_list_stops_at_bad_request, PAIR,
      "A list stops at a request with too many SGEs, which bad_wr names; those before it run.",
      MAN("ibv_post_send"))
{
    struct end *end = CONNECT();

    ON (A) {
        struct ibv_send_wr *first = request(end, WRITE, 1, 0, 8), *bad_wr = NULL;
        struct ibv_send_wr *wide = request(end, WRITE, 2, 0, 8);

        wide->num_sge = end->cap.max_send_sge + 1;
        wide->sg_list = many_sges(end, wide->num_sge);
        first->next = wide;
        wide->next = request(end, WRITE, 3, 0, 8);
        EXPECT_EITHER(ibv_post_send(end->qp, first, &bad_wr), EINVAL, ENOMEM);
        EXPECT(bad_wr == wide);
        expect_sent(end, 1);
    }
    expect_traffic(end);
}

CHECK(receive_list_stops_at_bad_request, SOLO,
      "A list stops at a receive with too many SGEs, which bad_wr names; those before it stay.",
      MAN("ibv_post_recv"))
{
    struct end *end = CONNECT();
    int too_many = end->cap.max_recv_sge + 1;
    struct ibv_sge *sges = many_sges(end, too_many);
    struct ibv_recv_wr last = {3, NULL, sges, 1}, wide = {2, &last, sges, too_many};
    struct ibv_recv_wr first = {1, &wide, sges, 1}, *bad_wr = NULL;

    EXPECT_EITHER(ibv_post_recv(end->qp, &first, &bad_wr), EINVAL, ENOMEM);
    EXPECT(bad_wr == &wide);
    move_to(end, IBV_QPS_ERR);
    expect_flushed(end->recv_cq, 1, 1);
    expect_silence(end);
}

CHECK(requests_are_copied, PAIR, "A request and its SGE list may be reused once the post returns.",
      MAN("ibv_post_send") "; " MAN("ibv_post_recv"))
{
    struct end *end = CONNECT();

    ON (A) {
        struct ibv_send_wr *wr = request(end, SEND, 1, 0, 300);

        fill(end->buffer, 300, 1);
        post(end, wr);
        memset(wr->sg_list, 0xff, sizeof(*wr->sg_list));
        memset(wr, 0xff, sizeof(*wr));
    }
    ON (B) {
        post_recv(end, 1, 0, 300);
        expect_received(end, 1, 300);
        expect_bytes(end->buffer, 300, 1);
    }
}

static void expect_no_success(struct end *end, struct ibv_send_wr *wr)
{
    int error = try_post(end, wr);

    if (error)
        EXPECT_EITHER(error, EINVAL, EOPNOTSUPP);
    else
        EXPECT_NE(next_completion(end->send_cq).status, IBV_WC_SUCCESS);
}

static const struct operation {
    const char *name;
    enum ibv_wr_opcode opcode;
} operations[] = {{"read", READ}, {"atomic", FETCH_ADD}, {"unknown", 77}};

CHECK(opcode_not_of_transport, SOLO | UC | UD,
      "An opcode that the transport lacks is refused at the post, or completes in error.",
      MAN("ibv_post_send"), ROWS(operations))
{
    struct end *end = CONNECT();
    struct ibv_send_wr *wr = request(end, SEND, 1, 0, 8);

    wr->opcode = ((const struct operation *)self.row)->opcode;
    expect_no_success(end, wr);
}

CHECK(datagram_write, SOLO | UD,
      "A WRITE on a UD QP is refused at the post, or completes in error.", MAN("ibv_post_send"))
{
    struct end *end = CONNECT();

    expect_no_success(end, request(end, WRITE, 1, 0, 8));
}

CHECK(longer_than_max_msg_sz, PAIR, "A message longer than the port's max_msg_sz does not succeed.",
      MAN("ibv_query_port"))
{
    struct end *end = CONNECT();

    ON (A) {
        struct ibv_send_wr *wr = request(end, WRITE, 1, 0, 8);

        /* The sum comes to 8 in 32 bits. */
        for (wr->num_sge = 0; wr->num_sge < 3; wr->num_sge++)
            wr->sg_list[wr->num_sge] = sge_at(end, 0, 0x55555558);
        expect_no_success(end, wr);
    }
}
