/* Dynamic connections: one initiator and two targets, in one process. */
#include "cases.h"
#include "rings.h"

#define KEY 0x1122334455667788ULL

enum { PORT = IBV_QP_PORT | IBV_QP_PKEY_INDEX, SIGNALED = MLX5_WQE_CTRL_CQ_UPDATE };

static struct direct initiator, targets[2];

static void create(struct end *end, enum mlx5dv_dc_type type)
{
    bool is_target = type == MLX5DV_DCTYPE_DCT;

    open_end(end, IBV_QPT_RC, is_target);

    struct ibv_qp_init_attr_ex init = {
        .send_cq = end->cq,
        .recv_cq = end->cq,
        .srq = end->srq,
        .cap = {.max_send_wr = QUEUE_DEPTH, .max_send_sge = 1, .max_inline_data = 32},
        .qp_type = IBV_QPT_DRIVER,
        .comp_mask = IBV_QP_INIT_ATTR_PD | (is_target ? 0 : IBV_QP_INIT_ATTR_SEND_OPS_FLAGS),
        .pd = end->pd,
        .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE};
    struct mlx5dv_qp_init_attr dc = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
                                     .dc_init_attr = {.dc_type = type, .dct_access_key = KEY}};

    REQUIRE(!ibv_destroy_qp(end->qp) && (end->qp = mlx5dv_create_qp(end->context, &init, &dc)));
    end->card.qpn = end->qp->qp_num;
}

static void start_initiator(void)
{
    struct end *end = &initiator.end;

    REQUIRE(!move_to(end, IBV_QPS_INIT, PORT) && !move_to(end, IBV_QPS_RTR, IBV_QP_PATH_MTU));
    REQUIRE(!move_to(end, IBV_QPS_RTS,
                     IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                         IBV_QP_MAX_QP_RD_ATOMIC));
}

static void open_all(void)
{
    create(&initiator.end, MLX5DV_DCTYPE_DCI);
    start_initiator();
    for (struct direct *target = targets; target < targets + 2; target++) {
        create(&target->end, MLX5DV_DCTYPE_DCT);
        REQUIRE(move_to(&target->end, IBV_QPS_INIT, PORT) == EINVAL);
        REQUIRE(!move_to(&target->end, IBV_QPS_INIT, PORT | IBV_QP_ACCESS_FLAGS));
        REQUIRE(!move_to(&target->end, IBV_QPS_RTR,
                         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER));
    }
}

static void close_all(void)
{
    close_end(&initiator.end);
    close_end(&targets[0].end);
    close_end(&targets[1].end);
}

static void aim_at(const struct direct *target)
{
    initiator.end.peer = target->end.card;
    initiator.end.attr.ah_attr.grh.dgid = target->end.card.gid;
    initiator.end.attr.ah_attr.dlid = target->end.card.lid;
}

static struct entry entry_for(const struct direct *target, uint8_t opcode, uint8_t flags)
{
    struct entry entry = begin_entry(&initiator, opcode, flags);

    aim_at(target);

    struct mlx5_wqe_av vector = vector_of_peer(&initiator);

    vector.key.dc_key = htobe64(KEY);
    append(&entry, &vector, sizeof(vector));
    return entry;
}

/* Each round changes the target with requests outstanding, and only its last is signaled. */
static void by_hand(void)
{
    open_all();
    expose(&initiator);
    for (unsigned round = 0; round < 20; round++) {
        struct entry entry;

        for (unsigned i = 0; i < 4; i++) {
            const struct direct *target = &targets[i / 2];

            entry = entry_for(target, i % 2 ? MLX5_OPCODE_ATOMIC_FA : MLX5_OPCODE_SEND, 0);
            if (i % 2) {
                add_remote(&entry, &initiator, 1000);
                append(&entry, &(struct mlx5_wqe_atomic_seg){htobe64(i), 0}, 16);
                add_pointer(&entry, &initiator, (size_t)i * 8, 8);
            } else {
                REQUIRE(!post_receive(&targets[i / 2].end, 100));
                add_inline(&entry, &(unsigned){round * 4 + i}, sizeof(unsigned));
            }
            ring(&initiator, &entry);
        }
        entry = begin_entry(&initiator, MLX5_OPCODE_NOP, SIGNALED);
        spin(&initiator, MLX5_CQE_REQ, ring(&initiator, &entry));
        for (unsigned i = 0; i < 2; i++) {
            struct ibv_wc wc = await_completion(&targets[i].end);

            REQUIRE(!wc.status && wc.byte_len == sizeof(unsigned) && !wc.wc_flags);
            REQUIRE(wc.qp_num == targets[i].end.card.qpn && wc.src_qp == initiator.end.card.qpn);
            REQUIRE(wc.slid == initiator.end.card.lid);
            REQUIRE(*(unsigned *)targets[i].end.buffer == round * 4 + 2 * i);
            REQUIRE(((uint64_t *)initiator.end.buffer)[2 * i + 1] == (uint64_t)round * (2 * i + 1));
        }
    }
    close_all();
}

static void add_write(uint64_t id, uint32_t qpn, uint64_t key, uint32_t rkey)
{
    struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(initiator.end.qp);
    struct ibv_ah *ah = ibv_create_ah(initiator.end.pd, &initiator.end.attr.ah_attr);

    ibv_wr_start(ex);
    ex->wr_id = id;
    ex->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_rdma_write(ex, rkey, initiator.end.peer.address);
    if (qpn)
        mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(ex), ah, qpn, key);
    ibv_wr_set_inline_data(ex, &id, sizeof(id));
    REQUIRE(!ibv_wr_complete(ex) && !ibv_destroy_ah(ah));
}

/* The next request is flushed, and after a reset the target serves the initiator again. */
static void expect_failure(uint32_t qpn, uint64_t key, uint32_t rkey, enum ibv_wc_status status)
{
    const struct card *good = &targets[0].end.card;
    uint64_t *written = (uint64_t *)targets[0].end.buffer;
    struct ibv_qp_attr attr;

    *written = 0;
    add_write(1, qpn, key, rkey);
    add_write(2, good->qpn, KEY, good->rkey);

    struct ibv_wc first = await_completion(&initiator.end);
    struct ibv_wc second = await_completion(&initiator.end);

    REQUIRE(first.wr_id == 1 && first.status == status && first.qp_num == initiator.end.card.qpn);
    REQUIRE(second.wr_id == 2 && second.status == IBV_WC_WR_FLUSH_ERR && !*written);
    REQUIRE(!ibv_query_qp(initiator.end.qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
    REQUIRE(attr.qp_state == IBV_QPS_ERR && !move_to(&initiator.end, IBV_QPS_RESET, 0));
    start_initiator();
    add_write(3, good->qpn, KEY, good->rkey);
    REQUIRE(!await_completion(&initiator.end).status && *written == 3);
}

static void failures(void)
{
    const struct card *good = &targets[0].end.card;

    open_all();
    aim_at(&targets[0]);
    expect_failure(good->qpn, KEY + 1, good->rkey, IBV_WC_REM_ACCESS_ERR);
    expect_failure(good->qpn, KEY, good->rkey ^ 1, IBV_WC_REM_ACCESS_ERR);
    expect_failure(0, KEY, good->rkey, IBV_WC_LOC_QP_OP_ERR);
    close_end(&targets[1].end);
    expect_failure(targets[1].end.card.qpn, KEY, good->rkey, IBV_WC_RETRY_EXC_ERR);
    REQUIRE(post(&initiator.end, make_request(&initiator.end, IBV_WR_SEND, 1)) == EOPNOTSUPP);
}

/* A SEND that waits for a receive is flushed, and so is what waits for another target. */
static void flush(void)
{
    open_all();
    expose(&initiator);
    for (unsigned i = 0; i < 3; i++) {
        struct entry entry = entry_for(&targets[i % 2], MLX5_OPCODE_SEND, 0);

        add_inline(&entry, "waits", 5);
        ring(&initiator, &entry);
    }
    usleep(20000);
    REQUIRE(!peek(&initiator) && !move_to(&initiator.end, IBV_QPS_ERR, 0));
    for (unsigned i = 0; i < 3; i++)
        REQUIRE(syndrome_of(spin(&initiator, MLX5_CQE_REQ_ERR, 2 * i)) ==
                MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
    close_all();
}

/* A SEND that breaks off has taken the target's only receive, which must come back. */
static void broken_message(void)
{
    open_all();
    expose(&initiator);
    memset(initiator.end.buffer, 1, BUFFER_SIZE);
    REQUIRE(!post_receive(&targets[0].end, BUFFER_SIZE));

    struct entry entry = entry_for(&targets[0], MLX5_OPCODE_SEND, SIGNALED);

    /* Only the transfer itself finds the hole in an on-demand region. */
    REQUIRE(!ibv_dereg_mr(initiator.end.mr));
    register_buffer(&initiator.end, initiator.end.pd, IBV_ACCESS_ON_DEMAND);
    REQUIRE(!mprotect(initiator.end.buffer + BUFFER_SIZE / 2, BUFFER_SIZE / 2, PROT_NONE));
    add_pointer(&entry, &initiator, 0, BUFFER_SIZE);
    REQUIRE(syndrome_of(spin(&initiator, MLX5_CQE_REQ_ERR, ring(&initiator, &entry))) ==
            MLX5_CQE_SYNDROME_LOCAL_PROT_ERR);
    REQUIRE(!move_to(&initiator.end, IBV_QPS_RESET, 0));
    initiator.blocks = 0;
    start_initiator();
    entry = entry_for(&targets[0], MLX5_OPCODE_SEND, SIGNALED);
    add_inline(&entry, "whole", 6);
    spin(&initiator, MLX5_CQE_REQ, ring(&initiator, &entry));

    struct ibv_wc wc = await_completion(&targets[0].end);

    REQUIRE(!wc.status && wc.byte_len == 6 && targets[0].end.buffer[100] == 1);
    close_all();
}

static void post_from_buffer(enum ibv_wr_opcode opcode, uint32_t length)
{
    struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(initiator.end.qp);
    struct ibv_ah *ah = ibv_create_ah(initiator.end.pd, &initiator.end.attr.ah_attr);
    const struct card *peer = &initiator.end.peer;

    ibv_wr_start(ex);
    ex->wr_flags = IBV_SEND_SIGNALED;
    if (opcode == IBV_WR_SEND)
        ibv_wr_send(ex);
    else
        ibv_wr_rdma_write(ex, peer->rkey, peer->address);
    mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(ex), ah, peer->qpn, KEY);
    ibv_wr_set_sge(ex, initiator.end.mr->lkey, (uintptr_t)initiator.end.buffer, length);
    REQUIRE(!ibv_wr_complete(ex) && !ibv_destroy_ah(ah));
}

static void changed_source(void)
{
    open_all();
    aim_at(&targets[0]);
    post_from_buffer(IBV_WR_SEND, 100);
    initiator.end.buffer[50] = 1;
    REQUIRE(!post_receive(&targets[0].end, 100));
    REQUIRE(!await_completion(&initiator.end).status && !await_completion(&targets[0].end).status);
    close_all();
}

/* Prints the first byte of a WRITE, as it is when the last has landed; and its status. */
static void last_byte(void)
{
    enum { LENGTH = 3000 };

    open_all();
    aim_at(&targets[0]);
    memset(initiator.end.buffer, 1, LENGTH);
    post_from_buffer(IBV_WR_RDMA_WRITE, LENGTH);

    const volatile uint8_t *target = targets[0].end.buffer;
    struct ibv_wc wc;
    int count = 0;

    while (!target[LENGTH - 1] && !count)
        count = ibv_poll_cq(initiator.end.cq, 1, &wc);
    printf("%d, ", *target);
    puts(ibv_wc_status_str(count ? wc.status : await_completion(&initiator.end).status));
    close_all();
}

int main(int argc, char **argv)
{
    static const struct named_case cases[] = {
        CASE(by_hand),        CASE(failures),  CASE(flush), CASE(broken_message),
        CASE(changed_source), CASE(last_byte), {0}};

    run_named_case(argc, argv, cases);
    return 0;
}
