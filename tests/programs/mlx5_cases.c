/* Programs that use libmlx5's direct verbs. Each case has two ends in one process. */
#include "cases.h"
#include "rings.h"

#include <poll.h>
#include <time.h>

enum { SIGNALED = MLX5_WQE_CTRL_CQ_UPDATE };

static struct direct a, b;

static void open_pair(enum ibv_qp_type type, bool has_srq)
{
    a = b = (struct direct){0};
    open_end(&a.end, type, false);
    open_end(&b.end, type, has_srq);
    REQUIRE(!join(&a.end, b.end.card) && !join(&b.end, a.end.card));
    for (size_t i = 0; i < BUFFER_SIZE; i++)
        a.end.buffer[i] = i % 251;
}

static void expose_pair(enum ibv_qp_type type, bool has_srq)
{
    open_pair(type, has_srq);
    expose(&a);
    expose(&b);
}

static void close_pair(void)
{
    close_end(&a.end);
    close_end(&b.end);
}

static uint16_t send_text(const char *text, uint8_t flags)
{
    struct entry entry = begin_entry(&a, MLX5_OPCODE_SEND, flags);

    add_inline(&entry, text, strlen(text) + 1);
    return ring(&a, &entry);
}

static void identity(void)
{
    struct ibv_context *context = open_device();
    struct mlx5dv_context direct = {.comp_mask = UINT64_MAX};
    struct ibv_device_attr attr;
    int error = mlx5dv_query_device(context, &direct);

    REQUIRE(!ibv_query_device(context, &attr));
    printf("%s %#x %u, %d SGEs, supported %d, query %s, features %#llx\n", context->device->name,
           attr.vendor_id, attr.vendor_part_id, attr.max_sge, mlx5dv_is_supported(context->device),
           strerror(error), error ? 0ULL : direct.flags | direct.comp_mask);
}

static void without_the_option(void)
{
    open_pair(IBV_QPT_RC, false);
    REQUIRE(mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {a.end.qp, &a.qp}}, MLX5DV_OBJ_QP) ==
            EOPNOTSUPP);
    REQUIRE(!mlx5dv_create_cq(a.end.context, &(struct ibv_cq_init_attr_ex){.cqe = 1}, NULL) &&
            errno == EOPNOTSUPP);

    uint8_t command[16] = {0};

    REQUIRE(mlx5dv_devx_general_cmd(a.end.context, command, 16, command, 16) == EOPNOTSUPP);
    REQUIRE(!mlx5dv_devx_umem_reg(a.end.context, command, 16, 0) && errno == EOPNOTSUPP);
}

static void refusals(void)
{
    expose_pair(IBV_QPT_RC, false);

    struct ibv_context *context = a.end.context;
    struct mlx5dv_mkey_init_attr key = {a.end.pd, MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT, 1000};
    struct mlx5dv_cq_init_attr compressed = {.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE};

    REQUIRE(!mlx5dv_create_mkey(&key) && errno == EOPNOTSUPP);
    REQUIRE(!mlx5dv_create_cq(context, &(struct ibv_cq_init_attr_ex){.cqe = 1}, &compressed) &&
            errno == EOPNOTSUPP);
    REQUIRE(mlx5dv_init_obj(&(struct mlx5dv_obj){0}, MLX5DV_OBJ_RWQ) == EOPNOTSUPP);
    REQUIRE(ibv_resize_cq(a.end.cq, 100) == EOPNOTSUPP);
}

/* Entries of one to four blocks wrap in the middle too, and the CQs go round many times. */
static void messages(void)
{
    expose_pair(IBV_QPT_RC, false);
    for (unsigned round = 0; round < 100; round++) {
        uint32_t head = 1 + round * 7 % 200, tail = round % 3 ? 3000 : 0;
        struct entry entry = begin_entry(&a, MLX5_OPCODE_SEND_IMM, SIGNALED);

        entry.control.imm = htobe32(round);
        add_inline(&entry, a.end.buffer + round, head);
        if (tail)
            add_pointer(&entry, &a, round + head, tail);
        ring_receive(&b, 0, 4096);

        struct mlx5_cqe64 sent = spin(&a, MLX5_CQE_REQ, ring(&a, &entry));
        struct mlx5_cqe64 got = spin(&b, MLX5_CQE_RESP_SEND_IMM, round);

        REQUIRE(be32toh(sent.sop_drop_qpn) >> 24 == MLX5_OPCODE_SEND_IMM);
        REQUIRE(be32toh(got.byte_cnt) == head + tail && be32toh(got.imm_inval_pkey) == round);
        REQUIRE(!memcmp(b.end.buffer, a.end.buffer + round, head + tail));
    }
    close_pair();
}

static uint64_t run_atomic(uint8_t opcode, uint64_t swap_add, uint64_t compare)
{
    struct entry entry = begin_entry(&a, opcode, SIGNALED);

    add_remote(&entry, &a, 60000);
    append(&entry, &(struct mlx5_wqe_atomic_seg){htobe64(swap_add), htobe64(compare)}, 16);
    add_pointer(&entry, &a, 0, sizeof(uint64_t));
    REQUIRE(be32toh(spin(&a, MLX5_CQE_REQ, ring(&a, &entry)).byte_cnt) == sizeof(uint64_t));
    return *(uint64_t *)a.end.buffer;
}

static void one_sided(void)
{
    expose_pair(IBV_QPT_RC, false);

    struct entry entry = begin_entry(&a, MLX5_OPCODE_RDMA_WRITE, 0);

    add_remote(&entry, &a, 0);
    add_pointer(&entry, &a, 0, 20000);
    ring(&a, &entry);
    entry = begin_entry(&a, MLX5_OPCODE_NOP, SIGNALED | MLX5_WQE_CTRL_FENCE);
    spin(&a, MLX5_CQE_REQ, ring(&a, &entry));
    REQUIRE(!memcmp(b.end.buffer, a.end.buffer, 20000));

    entry = begin_entry(&a, MLX5_OPCODE_RDMA_READ, SIGNALED);
    add_remote(&entry, &a, 5);
    add_pointer(&entry, &a, 30000, 100);
    add_pointer(&entry, &a, 40000, 900);
    REQUIRE(be32toh(spin(&a, MLX5_CQE_REQ, ring(&a, &entry)).byte_cnt) == 1000);
    REQUIRE(!memcmp(a.end.buffer + 30000, b.end.buffer + 5, 100));
    REQUIRE(!memcmp(a.end.buffer + 40000, b.end.buffer + 105, 900));

    ring_receive(&b, 0, 1);
    entry = begin_entry(&a, MLX5_OPCODE_RDMA_WRITE_IMM, SIGNALED);
    entry.control.imm = htobe32(77);
    add_remote(&entry, &a, 50000);
    add_inline(&entry, "written", 8);
    spin(&a, MLX5_CQE_REQ, ring(&a, &entry));
    REQUIRE(be32toh(spin(&b, MLX5_CQE_RESP_WR_IMM, 0).imm_inval_pkey) == 77);
    REQUIRE(!strcmp((char *)b.end.buffer + 50000, "written"));

    REQUIRE(run_atomic(MLX5_OPCODE_ATOMIC_FA, 5, 0) == 0);
    REQUIRE(run_atomic(MLX5_OPCODE_ATOMIC_CS, 9, 4) == 5);
    REQUIRE(run_atomic(MLX5_OPCODE_ATOMIC_CS, 9, 5) == 5);
    REQUIRE(*(uint64_t *)(b.end.buffer + 60000) == 9);
    close_pair();
}

/* The answers tell the sender that its blocks are free, so it asks for no completion. */
static void never_signaled(void)
{
    expose_pair(IBV_QPT_RC, false);
    for (unsigned round = 0; round < 3 * a.qp.sq.wqe_cnt; round++) {
        ring_receive(&b, 0, 64);
        send_text("unsignaled", 0);
        spin(&b, MLX5_CQE_RESP_SEND, round);
    }
    REQUIRE(!peek(&a));
}

static void datagrams(void)
{
    expose_pair(IBV_QPT_UD, false);

    struct mlx5_wqe_av vector = vector_of_peer(&a);
    bool has_grh = a.end.attr.ah_attr.is_global;

    for (unsigned round = 0; round < 40; round++) {
        struct entry entry = begin_entry(&a, MLX5_OPCODE_SEND, SIGNALED);
        bool is_compact = !has_grh && round % 2;

        vector.dqp_dct = htobe32(b.end.card.qpn | (is_compact ? 0 : MLX5_EXTENDED_UD_AV));
        append(&entry, &vector, is_compact ? 16 : sizeof(vector));
        add_inline(&entry, a.end.buffer + round, 10);
        add_pointer(&entry, &a, round + 10, 500);
        ring_receive(&b, 0, 1024);
        spin(&a, MLX5_CQE_REQ, ring(&a, &entry));

        struct mlx5_cqe64 got = spin(&b, MLX5_CQE_RESP_SEND, round);

        REQUIRE(be32toh(got.byte_cnt) == sizeof(struct ibv_grh) + 510);
        REQUIRE((be32toh(got.flags_rqpn) & 0xffffff) == a.end.card.qpn);
        REQUIRE((be32toh(got.flags_rqpn) >> 28 & 3) == has_grh);
        REQUIRE(be16toh(got.slid) == a.end.card.lid);
        REQUIRE(!memcmp(b.end.buffer + sizeof(struct ibv_grh), a.end.buffer + round, 510));
    }
    close_pair();
}

static void shared_receives(void)
{
    static const uint16_t order[] = {0, 5, 2, 7, 1};

    expose_pair(IBV_QPT_RC, true);
    REQUIRE(b.srq.head == 0 && b.srq.tail == 2 * QUEUE_DEPTH - 1 && b.srq.stride == 32);
    for (size_t i = 0; i < 4; i++) {
        shared_entry(&b, order[i])->next_wqe_index = htobe16(order[i + 1]);
        ring_shared_receive(&b, order[i], i * 100, 100);
    }
    for (size_t i = 0; i < 4; i++) {
        spin(&a, MLX5_CQE_REQ, send_text("shared", SIGNALED));
        spin(&b, MLX5_CQE_RESP_SEND, order[i]);
        REQUIRE(!strcmp((char *)b.end.buffer + i * 100, "shared"));
    }
    close_pair();
}

static void portable_verbs(void)
{
    open_pair(IBV_QPT_RC, false);
    REQUIRE(!post_receive(&b.end, 100));
    expose(&a);
    expose(&b);

    /* Portable posts and polls. */
    REQUIRE(!post(&a.end, make_request(&a.end, IBV_WR_SEND, 50)));
    REQUIRE(await_completion(&a.end).wr_id == 7);

    struct ibv_wc wc = await_completion(&b.end);

    REQUIRE(wc.wr_id == 9 && wc.byte_len == 50 && !memcmp(a.end.buffer, b.end.buffer, 50));

    /* The records say where to go on by hand, and requests of both kinds keep their order. */
    a.blocks = be32toh(a.qp.dbrec[MLX5_SND_DBR]);
    b.receives = be32toh(b.qp.dbrec[MLX5_RCV_DBR]);
    a.consumed = be32toh(*a.cq.dbrec);
    b.consumed = be32toh(*b.cq.dbrec);
    REQUIRE(a.blocks == 1 && b.receives == 1 && a.consumed == 1 && b.consumed == 1);
    ring_receive(&b, 1000, 100);
    REQUIRE(!post_receive(&b.end, 100));
    send_text("first", SIGNALED);
    REQUIRE(!post(&a.end, make_request(&a.end, IBV_WR_SEND, 60)));
    spin(&a, MLX5_CQE_REQ, 1);
    spin(&a, MLX5_CQE_REQ, 2);
    REQUIRE(be32toh(spin(&b, MLX5_CQE_RESP_SEND, 1).byte_cnt) == sizeof("first"));
    REQUIRE(!strcmp((char *)b.end.buffer + 1000, "first"));
    wc = await_completion(&b.end);
    REQUIRE(wc.wr_id == 9 && wc.byte_len == 60);
    close_pair();
}

static void created_by_mlx5dv(void)
{
    struct mlx5dv_cq_init_attr wide = {.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE,
                                       .cqe_size = 128};

    open_end(&a.end, IBV_QPT_RC, false);

    struct ibv_cq_ex *cq =
        mlx5dv_create_cq(a.end.context, &(struct ibv_cq_init_attr_ex){.cqe = 4}, &wide);
    struct ibv_qp_init_attr_ex request = {.send_cq = a.end.cq = ibv_cq_ex_to_cq(cq),
                                          .recv_cq = a.end.cq,
                                          .cap = {4, 4, 1, 1, 0},
                                          .qp_type = IBV_QPT_RC,
                                          .comp_mask =
                                              IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                                          .pd = a.end.pd,
                                          .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE};

    REQUIRE(
        (a.end.qp = mlx5dv_create_qp(a.end.context, &request, &(struct mlx5dv_qp_init_attr){0})));
    a.end.card.qpn = a.end.qp->qp_num;
    REQUIRE(!move_to(&a.end, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    REQUIRE(!join(&a.end, a.end.card));
    expose(&a);
    REQUIRE(a.cq.cqe_size == 128 && a.cq.cqe_cnt == 8);

    struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(a.end.qp);

    for (ex->wr_id = 0; ex->wr_id < 2; ex->wr_id++) {
        ibv_wr_start(ex);
        ex->wr_flags = IBV_SEND_SIGNALED;
        ibv_wr_rdma_write(ex, a.end.card.rkey, a.end.card.address + ex->wr_id);
        ibv_wr_set_inline_data(ex, "x", 1);
        REQUIRE(!ibv_wr_complete(ex));
    }
    spin(&a, MLX5_CQE_REQ, 0);
    while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}))
        continue;
    REQUIRE(cq->wr_id == 1 && !cq->status && ibv_wc_read_opcode(cq) == IBV_WC_RDMA_WRITE);
    REQUIRE(ibv_next_poll(cq) == ENOENT && !strcmp((char *)a.end.buffer, "xx"));
    ibv_end_poll(cq);
}

/* Gives the end an extended QP in INIT, which can change keys. */
static struct ibv_qp_ex *open_for_keys(struct end *end)
{
    open_end(end, IBV_QPT_RC, false);

    struct ibv_qp_init_attr_ex request = {.send_cq = end->cq,
                                          .recv_cq = end->cq,
                                          .cap = {4, 4, 1, 1, 0},
                                          .qp_type = IBV_QPT_RC,
                                          .comp_mask = IBV_QP_INIT_ATTR_PD,
                                          .pd = end->pd};
    struct mlx5dv_qp_init_attr keys = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS,
                                       .send_ops_flags = MLX5DV_QP_EX_WITH_MR_INTERLEAVED |
                                                         MLX5DV_QP_EX_WITH_MR_LIST};

    REQUIRE(!ibv_destroy_qp(end->qp) &&
            (end->qp = mlx5dv_create_qp(end->context, &request, &keys)));
    end->card.qpn = end->qp->qp_num;
    REQUIRE(!move_to(end, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    return ibv_qp_to_qp_ex(end->qp);
}

/* The key covers the first 3000 bytes of every 4000 in `region`. Returns 0 or an errno. */
static int interleave(struct ibv_qp_ex *ex, struct mlx5dv_mkey *key, struct ibv_mr *region,
                      uint32_t rounds)
{
    struct mlx5dv_mr_interleaved parts[] = {
        {(uintptr_t)region->addr, 1000, 3000, region->lkey},
        {(uintptr_t)region->addr + 1000, 2000, 2000, region->lkey}};

    ibv_wr_start(ex);
    ex->wr_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
    mlx5dv_wr_mr_interleaved(mlx5dv_qp_ex_from_ibv_qp_ex(ex), key, ALL_RIGHTS, rounds, 2, parts);
    return ibv_wr_complete(ex);
}

static void indirect_keys(void)
{
    enum { LENGTH = 16 * 3000 };

    struct ibv_qp_ex *ex = open_for_keys(&b.end);
    struct mlx5dv_mkey *key = mlx5dv_create_mkey(
        &(struct mlx5dv_mkey_init_attr){b.end.pd, MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT, 2});
    struct ibv_mr *region = ibv_reg_mr(b.end.pd, b.end.buffer, BUFFER_SIZE, IBV_ACCESS_LOCAL_WRITE);

    open_end(&a.end, IBV_QPT_RC, false);
    REQUIRE(key && region && !join(&a.end, b.end.card) && !join(&b.end, a.end.card));
    REQUIRE(interleave(ex, key, region, 1000) == EOPNOTSUPP && !interleave(ex, key, region, 16));

    struct ibv_wc wc = await_completion(&b.end);

    REQUIRE(!wc.status && wc.opcode == (enum ibv_wc_opcode)MLX5DV_WC_UMR);

    /* A WRITE scatters through the key, and a SEND gathers the same bytes again. */
    for (size_t i = 0; i < LENGTH; i++)
        a.end.buffer[i] = 1 + i % 251;
    a.end.peer = (struct card){.rkey = key->rkey};
    REQUIRE(!post(&a.end, make_request(&a.end, IBV_WR_RDMA_WRITE, LENGTH)));
    REQUIRE(!await_completion(&a.end).status);
    for (size_t i = 0; i < 64000; i++)
        REQUIRE(b.end.buffer[i] ==
                (i % 4000 < 3000 ? a.end.buffer[i / 4000 * 3000 + i % 4000] : 0));
    memset(a.end.buffer, 0, LENGTH);

    struct request send = make_request(&b.end, IBV_WR_SEND, LENGTH);

    send.sge = (struct ibv_sge){0, LENGTH, key->lkey};
    REQUIRE(!post_receive(&a.end, LENGTH) && !post(&b.end, send));
    REQUIRE(!await_completion(&a.end).status && !await_completion(&b.end).status);
    for (size_t i = 0; i < LENGTH; i++)
        REQUIRE(a.end.buffer[i] == 1 + i % 251);

    /* The key gives nothing that its region no longer does. */
    REQUIRE(!ibv_dereg_mr(region) && !post(&a.end, make_request(&a.end, IBV_WR_RDMA_READ, 8)));
    REQUIRE(await_completion(&a.end).status);
    REQUIRE(!mlx5dv_destroy_mkey(key));
    close_pair();
}

static void arm(uint32_t command)
{
    uint64_t doorbell = (uint64_t)(command | b.consumed) << 32 | b.cq.cqn;

    __atomic_store_n((uint64_t *)((uint8_t *)b.cq.cq_uar + MLX5_CQ_DOORBELL), htobe64(doorbell),
                     __ATOMIC_RELEASE);
}

static bool takes_event(int milliseconds)
{
    struct ibv_cq *cq;
    void *context;

    if (!poll(&(struct pollfd){b.end.channel->fd, POLLIN, 0}, 1, milliseconds))
        return false;
    REQUIRE(!ibv_get_cq_event(b.end.channel, &cq, &context) && cq == b.end.cq && peek(&b));
    ibv_ack_cq_events(cq, 1);
    return true;
}

static void events(void)
{
    expose_pair(IBV_QPT_RC, false);
    for (int i = 0; i < 4; i++)
        ring_receive(&b, (size_t)i * 100, 100);
    arm(MLX5_CQ_DB_REQ_NOT_SOL);
    spin(&a, MLX5_CQE_REQ, send_text("plain", SIGNALED));
    REQUIRE(!takes_event(20));
    send_text("solicited", MLX5_WQE_CTRL_SOLICITED);
    REQUIRE(takes_event(10000));
    spin(&b, MLX5_CQE_RESP_SEND, 0);

    arm(MLX5_CQ_DB_REQ_NOT); /* with an entry unread */
    REQUIRE(takes_event(10000));

    struct mlx5_cqe64 solicited = spin(&b, MLX5_CQE_RESP_SEND, 1);

    REQUIRE(mlx5dv_get_cqe_se(&solicited));
    arm(MLX5_CQ_DB_REQ_NOT);
    REQUIRE(!takes_event(20));
    send_text("plain", 0);
    REQUIRE(takes_event(10000));
    spin(&b, MLX5_CQE_RESP_SEND, 2);
    REQUIRE(!ibv_req_notify_cq(b.end.cq, 0));
    send_text("plain", 0);
    REQUIRE(takes_event(10000));
    close_pair();
}

static void flush_and_reset(void)
{
    expose_pair(IBV_QPT_RC, false);
    ring_receive(&a, 0, 100);
    REQUIRE(!move_to(&a.end, IBV_QPS_ERR, 0));
    REQUIRE(syndrome_of(spin(&a, MLX5_CQE_RESP_ERR, 0)) == MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
    ring_receive(&a, 0, 100);
    spin(&a, MLX5_CQE_RESP_ERR, 1);
    spin(&a, MLX5_CQE_REQ_ERR, send_text("flushed", 0));

    REQUIRE(!move_to(&a.end, IBV_QPS_RESET, 0));
    REQUIRE(!a.qp.dbrec[MLX5_SND_DBR] && !a.qp.dbrec[MLX5_RCV_DBR]);
    a.blocks = a.receives = 0;
    REQUIRE(!move_to(&a.end, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    REQUIRE(!join(&a.end, b.end.card));
    ring_receive(&b, 0, 100);
    spin(&a, MLX5_CQE_REQ, send_text("again", SIGNALED));
    spin(&b, MLX5_CQE_RESP_SEND, 0);
    close_pair();
}

static void overrun(void)
{
    struct ibv_async_event event;

    expose_pair(IBV_QPT_RC, false);
    for (unsigned i = 0; i <= a.cq.cqe_cnt; i++) {
        struct entry entry = begin_entry(&a, MLX5_OPCODE_NOP, SIGNALED);

        ring(&a, &entry);
        while (i < a.cq.cqe_cnt && !peek(&a))
            sched_yield();
        a.consumed++; /* but not in the record */
    }
    REQUIRE(!ibv_get_async_event(a.end.context, &event) && event.event_type == IBV_EVENT_CQ_ERR);
}

enum flaw {
    WRONG_INDEX,
    WRONG_QPN,
    UNKNOWN_OPCODE,
    MODIFIER,
    TOO_SHORT,
    TOO_LONG,
    INLINE_TOO_LONG,
    INLINE_READ,
    EMPTY_POINTER,
    WILD_RECORD,
    WRITE_ON_UD,
    UNUSED_GID,
    COMPACT_ON_ROCE,
    FLAWS
};

static struct entry flawed_entry(enum flaw flaw)
{
    struct entry entry = begin_entry(&a,
                                     flaw == UNKNOWN_OPCODE ? 0x7f
                                     : flaw == INLINE_READ  ? MLX5_OPCODE_RDMA_READ
                                     : flaw > WRITE_ON_UD   ? MLX5_OPCODE_SEND
                                                            : MLX5_OPCODE_RDMA_WRITE,
                                     0);
    struct mlx5_wqe_av vector = vector_of_peer(&a);

    vector.grh_gid_fl |= flaw == UNUSED_GID ? htobe32(200 << 20) : 0;
    vector.dqp_dct &= ~htobe32(flaw == COMPACT_ON_ROCE ? MLX5_EXTENDED_UD_AV : 0);
    if (flaw > WRITE_ON_UD)
        append(&entry, &vector, sizeof(vector));
    else
        add_remote(&entry, &a, 0);
    if (flaw == EMPTY_POINTER)
        add_pointer(&entry, &a, 0, 0);
    else
        add_inline(&entry, "twenty bytes of data", 20);
    set_units(&entry, flaw == TOO_SHORT         ? 1
                      : flaw == TOO_LONG        ? 9
                      : flaw == INLINE_TOO_LONG ? 3
                                                : entry.size / 16);
    entry.control.opmod_idx_opcode ^=
        htobe32((flaw == WRONG_INDEX) << 10 | (flaw == MODIFIER) << 24);
    entry.control.qpn_ds ^= htobe32((flaw == WRONG_QPN) << 8);
    return entry;
}

/* Each fails though it is unsignaled, changes nothing, and has the next entry flushed. */
static void malformed(void)
{
    for (enum flaw flaw = 0; flaw < FLAWS; flaw++) {
        expose_pair(flaw < WRITE_ON_UD ? IBV_QPT_RC : IBV_QPT_UD, false);

        struct entry entry = flawed_entry(flaw);

        if (flaw == WILD_RECORD)
            a.qp.dbrec[MLX5_SND_DBR] = htobe32(a.blocks = 1000);
        else
            ring_as_it_is(&a, &entry);
        REQUIRE(syndrome_of(spin(&a, MLX5_CQE_REQ_ERR, 0)) ==
                (flaw == EMPTY_POINTER ? MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR
                                       : MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR));
        entry = begin_entry(&a, MLX5_OPCODE_NOP, 0);
        REQUIRE(syndrome_of(spin(&a, MLX5_CQE_REQ_ERR, ring(&a, &entry))) ==
                MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
        REQUIRE(!b.end.buffer[0]);
        close_pair();
    }
}

static void reconnect(struct direct *direct, const struct direct *peer)
{
    REQUIRE(!move_to(&direct->end, IBV_QPS_RESET, 0));
    REQUIRE(!move_to(&direct->end, IBV_QPS_INIT,
                     IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    REQUIRE(!join(&direct->end, peer->end.card));
    direct->blocks = direct->receives = 0;
}

/* WRITEs with one bit wrong each complete, and never reach the half that is not registered. */
static void flipped_bits(void)
{
    unsigned failures = 0, rounds = 0;

    expose_pair(IBV_QPT_RC, false);
    REQUIRE(!ibv_dereg_mr(b.end.mr));
    REQUIRE((b.end.mr = ibv_reg_mr(b.end.pd, b.end.buffer, BUFFER_SIZE / 2, ALL_RIGHTS)));
    b.end.card.rkey = a.end.peer.rkey = b.end.mr->rkey;
    for (unsigned bit = 0; bit < 8 * 80; bit++, rounds++) {
        struct entry entry = begin_entry(&a, MLX5_OPCODE_RDMA_WRITE, 0);

        add_remote(&entry, &a, 0);
        add_inline(&entry, "twenty bytes of data", 20);
        add_pointer(&entry, &a, 1, 100);
        set_units(&entry, entry.size / 16);
        entry.bytes[bit / 8] ^= 1 << bit % 8;
        ring_receive(&b, 0, 1000);
        ring_as_it_is(&a, &entry);
        entry = begin_entry(&a, MLX5_OPCODE_NOP, SIGNALED);
        ring(&a, &entry);
        while (!peek(&a))
            sched_yield();
        failures += mlx5dv_get_cqe_opcode(peek(&a)) != MLX5_CQE_REQ;
        reconnect(&a, &b);
        reconnect(&b, &a);
        for (struct direct *side = &a; side; side = side == &a ? &b : NULL)
            while (peek(side))
                *side->cq.dbrec = htobe32(++side->consumed);
    }
    for (size_t i = BUFFER_SIZE / 2; i < BUFFER_SIZE; i++)
        REQUIRE(!b.end.buffer[i]);
    REQUIRE(failures > rounds / 4 && failures < rounds);
}

/* Prints the syndrome of a WRITE whose key is wrong, unless a fault strikes first. */
static void wrong_key(void)
{
    expose_pair(IBV_QPT_RC, false);

    struct entry entry = begin_entry(&a, MLX5_OPCODE_RDMA_WRITE, 0);

    a.end.peer.rkey ^= 1;
    add_remote(&entry, &a, 0);
    add_inline(&entry, "x", 1);
    printf("%#x\n", syndrome_of(spin(&a, MLX5_CQE_REQ_ERR, ring(&a, &entry))));
}

/* Prints the seconds of CPU that half a second of sleep takes. A doorbell is still heard then. */
static void idle(void)
{
    expose_pair(IBV_QPT_RC, false);
    usleep(200000);

    clock_t before = clock();

    usleep(500000);
    printf("%f\n", (double)(clock() - before) / CLOCKS_PER_SEC);
    ring_receive(&b, 0, 100);
    spin(&a, MLX5_CQE_REQ, send_text("awake", SIGNALED));
}

/* Prints the size of the pages that hold the ring of a QP, in KiB. */
static void page_size(void)
{
    unsigned long start, end, size = 0;
    bool is_inside = false;
    char line[256];

    expose_pair(IBV_QPT_RC, false);
    REQUIRE(!post_receive(&b.end, 100));
    spin(&a, MLX5_CQE_REQ, send_text("huge", SIGNALED));

    FILE *mappings = fopen("/proc/self/smaps", "r");

    while (mappings && !size && fgets(line, sizeof(line), mappings)) {
        char *rest;

        start = strtoul(line, &rest, 16);
        if (*rest == '-') {
            end = strtoul(rest + 1, NULL, 16);
            is_inside = (uintptr_t)a.qp.sq.buf - start < end - start;
        } else if (is_inside && strncmp(line, "KernelPageSize:", 15) == 0) {
            size = strtoul(line + 15, NULL, 10);
        }
    }
    REQUIRE(mappings && !fclose(mappings));
    printf("%lu\n", size);
    close_pair();
}

/* The second piece of a key changes while a SEND through the key is under way. */
static void changed_piece(void)
{
    struct ibv_qp_ex *ex = open_for_keys(&b.end);
    struct mlx5dv_mkey *key = mlx5dv_create_mkey(
        &(struct mlx5dv_mkey_init_attr){b.end.pd, MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT, 2});

    open_end(&a.end, IBV_QPT_RC, false);
    REQUIRE(key && !join(&a.end, b.end.card) && !join(&b.end, a.end.card));
    REQUIRE(!interleave(ex, key, b.end.mr, 2) && !await_completion(&b.end).status);

    struct request send = make_request(&b.end, IBV_WR_SEND, 6000);

    send.sge = (struct ibv_sge){0, 6000, key->lkey};
    REQUIRE(!post(&b.end, send));
    b.end.buffer[4500] = 1;
    REQUIRE(!post_receive(&a.end, 6000));
    REQUIRE(!await_completion(&b.end).status && !await_completion(&a.end).status);
    REQUIRE(!mlx5dv_destroy_mkey(key));
    close_pair();
}

int main(int argc, char **argv)
{
    static const struct named_case cases[] = {
        CASE(identity),
        CASE(without_the_option),
        CASE(refusals),
        CASE(messages),
        CASE(one_sided),
        CASE(never_signaled),
        CASE(datagrams),
        CASE(shared_receives),
        CASE(portable_verbs),
        CASE(created_by_mlx5dv),
        CASE(indirect_keys),
        CASE(events),
        CASE(flush_and_reset),
        CASE(overrun),
        CASE(malformed),
        CASE(flipped_bits),
        CASE(wrong_key),
        CASE(idle),
        CASE(page_size),
        CASE(changed_piece),
        {0},
    };

    run_named_case(argc, argv, cases);
    return 0;
}
