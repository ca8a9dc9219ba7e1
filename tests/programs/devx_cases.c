/* DEVX: queues that firmware commands make in the program's memory. The peer uses plain verbs. */
#include "cases.h"
#include "rings.h"

#include <fcntl.h>
#include <poll.h>

enum {
    QUERY_CAPABILITIES = 0x100,
    CREATE_KEY = 0x200,
    CREATE_CQ = 0x400,
    CREATE_QP = 0x500,
    TO_INIT = 0x502,
    TO_RTR,
    TO_RTS,
    TO_ERR = 0x507,
    TO_RESET = 0x50a,
    QUERY_QP,
    CREATE_RMP = 0x90c,
};

/* Places in bits: of a command's context, and of a QP's. */
enum { CONTEXT = 0x80, QP = 0xc0, NUMBER = 0x48 };

/* Offsets in the one umem. */
enum { CQ_AT = 0, QP_AT = 1024, RMP_AT = 2048, RECORDS_AT = 3072, UMEM_SIZE = 4096 };

enum { LOG_COUNT = 3, COUNT = 1 << LOG_COUNT, USER_INDEX = 0xabcdef };
enum { SIGNALED = MLX5_WQE_CTRL_CQ_UPDATE, COMPLETION_EVENT = 0, LAST_RECEIVE_EVENT = 0x13 };

static uint8_t in[0x200], out[0x1010], *memory;
static struct direct own;
static struct end peer;
static struct ibv_qp *verbs_qp, numbered; /* rings.h looks only at the latter's number */
static struct mlx5dv_devx_umem *umem;
static struct mlx5dv_devx_uar *uar;
static struct mlx5dv_devx_obj *cq, *rmp, *qp;
static uint32_t pd_number, rmp_number;

static void put(unsigned place, unsigned width, uint64_t value)
{
    for (unsigned bit = place + width; bit-- > place; value >>= 1)
        in[bit / 8] = (in[bit / 8] & ~(0x80 >> bit % 8)) | (value & 1) << (7 - bit % 8);
}

static uint32_t get(unsigned place, unsigned width)
{
    uint32_t value = 0;

    for (unsigned bit = place; bit < place + width; bit++)
        value = value << 1 | (out[bit / 8] >> (7 - bit % 8) & 1);
    return value;
}

static void begin(uint16_t opcode, uint32_t number)
{
    memset(in, 0, sizeof(in));
    put(0, 16, opcode);
    put(NUMBER, 24, number);
}

static struct mlx5dv_devx_obj *create(void)
{
    return mlx5dv_devx_obj_create(own.end.context, in, sizeof(in), out, sizeof(out));
}

static int modify(void)
{
    return mlx5dv_devx_obj_modify(qp, in, sizeof(in), out, sizeof(out));
}

static __be32 *record_at(size_t index)
{
    return (__be32 *)(memory + RECORDS_AT) + 2 * index;
}

static void describe_cq(void)
{
    uint32_t eq;

    REQUIRE(!mlx5dv_devx_query_eqn(own.end.context, 0, &eq));
    begin(CREATE_CQ, 0);
    put(CONTEXT + 0x20, 32, umem->umem_id);
    put(CONTEXT + 0x63, 5, LOG_COUNT);
    put(CONTEXT + 0x68, 24, uar->page_id);
    put(CONTEXT + 0xb8, 8, eq);
    put(CONTEXT + 0x1c0, 64, RECORDS_AT);
    put(0x280, 64, CQ_AT);
    put(0x2c0, 32, umem->umem_id);
}

static void open_cq(void)
{
    struct mlx5dv_pd pd;

    open_end(&peer, IBV_QPT_RC, false);
    open_end(&own.end, IBV_QPT_RC, false);
    verbs_qp = own.end.qp;
    memory = mmap(NULL, UMEM_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(!mlx5dv_init_obj(&(struct mlx5dv_obj){.pd = {own.end.pd, &pd}}, MLX5DV_OBJ_PD));
    pd_number = pd.pdn;
    REQUIRE((umem = mlx5dv_devx_umem_reg(own.end.context, memory, UMEM_SIZE, 0)));
    REQUIRE((uar = mlx5dv_devx_alloc_uar(own.end.context, MLX5DV_UAR_ALLOC_TYPE_NC)));
    describe_cq();
    REQUIRE((cq = create()));
    own.cq = (struct mlx5dv_cq){memory + CQ_AT, record_at(0), COUNT, 64, .cqn = get(NUMBER, 24)};
    for (size_t i = 0; i < COUNT; i++)
        ((struct mlx5_cqe64 *)own.cq.buf)[i].op_own = MLX5_CQE_INVALID << 4;
}

/* Its links stay 0, so only a queue that is really cyclic gets past the first entry. */
static void open_rmp(void)
{
    enum { QUEUE = 0x280 };

    begin(CREATE_RMP, 0);
    put(0x108, 4, 1);
    put(QUEUE, 4, 1);
    put(QUEUE + 0x48, 24, pd_number);
    put(QUEUE + 0x80, 64, RECORDS_AT + 8);
    put(QUEUE + 0x10c, 4, 5);
    put(QUEUE + 0x11b, 5, LOG_COUNT);
    put(QUEUE + 0x140, 32, umem->umem_id);
    put(QUEUE + 0x160, 32, umem->umem_id);
    put(QUEUE + 0x180, 64, RMP_AT);
    REQUIRE((rmp = create()));
    rmp_number = get(NUMBER, 24);
    own.srq = (struct mlx5dv_srq){.buf = memory + RMP_AT, .dbrec = record_at(1), .stride = 32};
}

static void describe_qp(void)
{
    begin(CREATE_QP, 0);
    put(QP + 0x28, 24, pd_number);
    put(QP + 0x49, 4, LOG_COUNT);
    put(QP + 0x51, 4, LOG_COUNT);
    put(QP + 0x68, 24, uar->page_id);
    put(QP + 0x88, 24, USER_INDEX);
    put(QP + 0x3e8, 24, own.cq.cqn);
    put(QP + 0x4e8, 24, own.cq.cqn);
    put(QP + 0x500, 64, RECORDS_AT + 16);
    put(QP + 0x565, 3, rmp != NULL);
    put(QP + 0x568, 24, rmp_number);
    put(QP + 0x720, 32, umem->umem_id);
    put(0x800, 64, QP_AT);
    put(0x840, 32, umem->umem_id);
}

static void start_qp(void)
{
    begin(TO_INIT, numbered.qp_num);
    put(QP + 0x28, 24, pd_number);
    put(QP + 0x1e8, 8, 1);
    put(QP + 0x490, 3, 7);
    REQUIRE(!modify());
    begin(TO_RTR, numbered.qp_num);
    put(QP + 0x40, 3, IBV_MTU_1024);
    put(QP + 0xa8, 24, peer.card.qpn);
    put(QP + 0xf0, 16, peer.card.lid);
    put(QP + 0x108, 8, GID_INDEX);
    put(QP + 0x118, 8, 1);
    memcpy(in + (QP + 0x140) / 8, &peer.card.gid, sizeof(peer.card.gid));
    put(QP + 0x4a3, 5, 14);
    REQUIRE(!modify());
    begin(TO_RTS, numbered.qp_num);
    put(QP + 0x100, 5, 14);
    put(QP + 0x38d, 6, 077);
    REQUIRE(!modify());
}

static void open_qp(void)
{
    describe_qp();
    REQUIRE((qp = create()));
    own.end.card.qpn = numbered.qp_num = get(NUMBER, 24);
    own.end.qp = &numbered;
    own.end.peer = peer.card;
    own.qp = (struct mlx5dv_qp){.dbrec = record_at(2),
                                .sq = {memory + QP_AT + (rmp ? 0 : COUNT * 16), COUNT, 64},
                                .rq = {memory + QP_AT, COUNT, 16},
                                .bf = {uar->reg_addr, 256}};
    start_qp();
    REQUIRE(!join(&peer, own.end.card));
}

static void close_all(void)
{
    REQUIRE(mlx5dv_devx_umem_dereg(umem) == EBUSY);
    REQUIRE(!qp || (mlx5dv_devx_obj_destroy(cq) == EBUSY && !mlx5dv_devx_obj_destroy(qp)));
    REQUIRE((!rmp || !mlx5dv_devx_obj_destroy(rmp)) && !mlx5dv_devx_obj_destroy(cq));
    REQUIRE(!mlx5dv_devx_umem_dereg(umem));
    mlx5dv_devx_free_uar(uar);
    own.end.qp = verbs_qp;
    close_end(&own.end);
    close_end(&peer);
}

static void send_number(unsigned number)
{
    struct entry entry = begin_entry(&own, MLX5_OPCODE_SEND, SIGNALED);

    REQUIRE(!post_receive(&peer, 100));
    add_inline(&entry, &number, sizeof(number));
    REQUIRE(be32toh(spin(&own, MLX5_CQE_REQ, ring(&own, &entry)).srqn_uidx) == USER_INDEX);
    REQUIRE(!await_completion(&peer).status && *(unsigned *)peer.buffer == number);
}

static void send_back(void)
{
    REQUIRE(!post(&peer, make_request(&peer, IBV_WR_SEND, sizeof(unsigned))));
    REQUIRE(!await_completion(&peer).status);
}

/* Each ring goes round three times. */
static void exchange(void)
{
    open_qp();
    for (size_t i = 0; i < (size_t)3 * COUNT; i++) {
        if (rmp)
            ring_shared_receive(&own, i % COUNT, 4 * i, 4);
        else
            ring_receive(&own, 4 * i, 4);
        send_number(100 + i);
        send_back();
        REQUIRE(be32toh(spin(&own, MLX5_CQE_RESP_SEND, i).srqn_uidx) == USER_INDEX);
        REQUIRE(((unsigned *)own.end.buffer)[i] == 100 + i);
    }
    close_all();
}

static void own_receives(void)
{
    open_cq();
    exchange();
}

static void cyclic_rmp(void)
{
    open_cq();
    open_rmp();
    exchange();
}

static uint64_t await_cookie(struct mlx5dv_devx_event_channel *channel)
{
    struct mlx5dv_devx_async_event_hdr event;

    REQUIRE(poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, 10000) == 1);
    REQUIRE(mlx5dv_devx_get_event(channel, &event, sizeof(event)) == sizeof(event));

    uint64_t cookie = event.cookie;

    REQUIRE(mlx5dv_devx_get_event(channel, &event, sizeof(event)) == -1 && errno == EAGAIN);
    return cookie;
}

static void arm(uint32_t consumed)
{
    __atomic_store_n(&own.cq.dbrec[1], htobe32(consumed), __ATOMIC_RELEASE);
}

static void events(void)
{
    open_cq();
    open_rmp();
    open_qp();

    struct mlx5dv_devx_event_channel *channel = mlx5dv_devx_create_event_channel(
        own.end.context, MLX5DV_DEVX_CREATE_EVENT_CHANNEL_FLAGS_OMIT_EV_DATA);
    uint16_t completion = COMPLETION_EVENT, last = LAST_RECEIVE_EVENT;

    REQUIRE(channel && !fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    REQUIRE(mlx5dv_devx_subscribe_devx_event(channel, cq, 2, &last, 0) == EINVAL);
    REQUIRE(mlx5dv_devx_subscribe_devx_event_fd(channel, 0, cq, completion) == EOPNOTSUPP);
    REQUIRE(!mlx5dv_devx_subscribe_devx_event(channel, cq, 2, &completion, 1));
    REQUIRE(!mlx5dv_devx_subscribe_devx_event(channel, qp, 2, &last, 2));

    /* The first arming is a word of zeroes. The second is late, and fires at once. */
    arm(0);
    send_number(1);
    REQUIRE(await_cookie(channel) == 1);
    send_number(2);
    REQUIRE(!poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, 20));
    arm(1);
    REQUIRE(await_cookie(channel) == 1);

    begin(TO_ERR, numbered.qp_num);
    REQUIRE(!modify() && await_cookie(channel) == 2);
    REQUIRE(!poll(&(struct pollfd){own.end.context->async_fd, POLLIN, 0}, 1, 0));
    mlx5dv_devx_destroy_event_channel(channel);
    close_all();
}

static void queries_and_reset(void)
{
    open_cq();
    open_qp();
    send_number(1);
    begin(QUERY_QP, numbered.qp_num);
    REQUIRE(!mlx5dv_devx_obj_query(qp, in, 16, out, sizeof(out)));
    REQUIRE(get(QP, 4) == IBV_QPS_RTS && get(QP + 0xa8, 24) == peer.card.qpn);
    REQUIRE(get(QP + 0x3c8, 24) == 1 && get(QP + 0x5a0, 16) == 1);

    /* Commands also reach a QP that a verb has made. */
    begin(QUERY_QP, peer.card.qpn);
    REQUIRE(!mlx5dv_devx_qp_query(peer.qp, in, 16, out, sizeof(out)));
    REQUIRE(get(QP + 0x40, 3) == IBV_MTU_1024 && get(QP + 0xa8, 24) == numbered.qp_num);
    REQUIRE(!memcmp(out + (QP + 0x140) / 8, &own.end.card.gid, sizeof(own.end.card.gid)));
    begin(TO_RESET, peer.card.qpn);
    REQUIRE(!mlx5dv_devx_qp_modify(peer.qp, in, 16, out, 16) && peer.qp->state == IBV_QPS_RESET);

    begin(TO_RESET, numbered.qp_num);
    REQUIRE(!modify());
    own.blocks = 0;
    start_qp();
    REQUIRE(!move_to(&peer, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    REQUIRE(!join(&peer, own.end.card));
    send_number(2);
    close_all();
}

/* Two pieces of 4 KiB, the higher first, at an address of the program's choice. */
static void describe_key(uint64_t start, uint64_t length)
{
    begin(CREATE_KEY, 0);
    put(CONTEXT + 0x11, 5, 0x1f);
    put(CONTEXT + 0x16, 2, 3);
    put(CONTEXT + 0x20, 32, 0xffffff5a);
    put(CONTEXT + 0x68, 24, pd_number);
    put(CONTEXT + 0x80, 64, start);
    put(CONTEXT + 0xc0, 64, length);
    put(CONTEXT + 0x1db, 5, 12);
    put(0x300, 32, 2);
    for (unsigned i = 0; i < 2; i++) {
        put(0x880 + 128 * i + 32, 32, own.end.mr->lkey);
        put(0x880 + 128 * i + 64, 64, (uintptr_t)own.end.buffer + (i ? 0 : 0x8000));
    }
}

static void fixed_size_key(void)
{
    enum { START = 0x7008, LENGTH = 5000 };

    open_cq();
    open_qp();
    describe_key(START, LENGTH);

    struct mlx5dv_devx_obj *key = create();

    REQUIRE(key);
    peer.peer = (struct card){.rkey = get(NUMBER, 24) << 8 | 0x5a, .address = START};
    for (size_t i = 0; i < LENGTH; i++)
        peer.buffer[i] = 1 + i % 251;
    REQUIRE(!post(&peer, make_request(&peer, IBV_WR_RDMA_WRITE, LENGTH)));
    REQUIRE(!await_completion(&peer).status);
    REQUIRE(!memcmp(own.end.buffer + 0x8000, peer.buffer, 4096));
    REQUIRE(!memcmp(own.end.buffer, peer.buffer + 4096, LENGTH - 4096));

    struct request add = make_request(&peer, IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
    uint64_t *word = (uint64_t *)(own.end.buffer + 0x8000), before = *word;

    add.wr.wr.atomic.compare_add = 5;
    REQUIRE(!post(&peer, add) && !await_completion(&peer).status && *word == before + 5);
    REQUIRE(!post(&peer, make_request(&peer, IBV_WR_RDMA_READ, LENGTH + 1)));
    REQUIRE(await_completion(&peer).status == IBV_WC_REM_ACCESS_ERR);
    REQUIRE(!mlx5dv_devx_obj_destroy(key));
    close_all();
}

static void refuse_creation(uint8_t status, unsigned place, unsigned width, uint64_t value)
{
    put(place, width, value);
    REQUIRE(!create() && errno == EREMOTEIO && out[0] == status);
}

static void refusals(void)
{
    open_cq();
    refuse_creation(0x02, 0, 16, 0x900);
    refuse_creation(0x02, 0, 16, 0x7777);
    refuse_creation(0x02, 0, 16, QUERY_CAPABILITIES);
    describe_cq();
    refuse_creation(0x03, 0x280, 64, UMEM_SIZE - 64);
    describe_cq();
    refuse_creation(0x05, 0x2c0, 32, 0x999);
    describe_qp();
    refuse_creation(0x05, QP + 0x28, 24, peer.pd->handle);
    describe_qp();
    refuse_creation(0x03, QP + 0x3e4, 4, 1);
    describe_key(0, 0);
    refuse_creation(0x03, CONTEXT + 0xc0, 64, 8193);
    open_qp();
    begin(TO_RTR, numbered.qp_num);
    REQUIRE(modify() == EREMOTEIO && out[0] == 0x10);
    begin(TO_ERR, peer.card.qpn);
    REQUIRE(modify() == EREMOTEIO && out[0] == 0x05);
    send_number(1);
    close_all();
}

/* The watcher must not follow the program's pointers into nothing. */
static void unmapped_queue(void)
{
    open_cq();
    open_qp();
    send_number(1);
    REQUIRE(!munmap(memory, UMEM_SIZE));
    usleep(50000);
    begin(TO_RESET, numbered.qp_num);
    REQUIRE(!modify());
    close_all();
}

int main(int argc, char **argv)
{
    static const struct named_case cases[] = {
        CASE(own_receives),   CASE(cyclic_rmp), CASE(events),         CASE(queries_and_reset),
        CASE(fixed_size_key), CASE(refusals),   CASE(unmapped_queue), {0}};

    run_named_case(argc, argv, cases);
    return 0;
}
