/*
 * One end of RC connections that move data in rounds and check every byte.
 *
 * It prints a line that describes each connection, and reads the other end's line for each, so the
 * network under test carries nothing but RDMA. It prints "connected". Then each input line is a
 * number of rounds to run, answered with "ok". A failure is a line that starts with "failed".
 */
#include <arpa/inet.h>
#include <getopt.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { MESSAGES = 16, MAX_CONNECTIONS = 16, DEPTH = 2 * MESSAGES + 4, PORT = 1 };

enum operation { SEND, WRITE, READ, ADD };

static struct {
    const char *address;
    bool is_target;
    enum operation operation;
    unsigned connections, size, psn, timeout, retries, hop_limit, traffic_class;
} options = {.connections = 1, .size = 65536, .timeout = 16, .retries = 7, .hop_limit = 64};

struct connection {
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    uint64_t *words;
    uint64_t peer_address;
    uint32_t peer_key;
    uint64_t round, last_round;
    unsigned sent, received; /* completions not yet waited for */
    double posted_at;
    pthread_t thread;
};

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_port_attr port;
static int gid_index;

#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            printf("failed: %s\n", #condition);                                                    \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

static double seconds(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static size_t word_count(void)
{
    return (size_t)MESSAGES * options.size / sizeof(uint64_t);
}

static uint64_t pattern(const struct connection *c, size_t index)
{
    return (c->round * word_count() + index + 1) * 0x9e3779b97f4a7c15;
}

static void fill(struct connection *c)
{
    for (size_t i = 0, count = word_count(); i < count; i++)
        c->words[i] = pattern(c, i);
}

static void check(const struct connection *c)
{
    for (size_t i = 0, count = word_count(); i < count; i++)
        REQUIRE(c->words[i] == pattern(c, i));
}

static void await(struct connection *c, unsigned sends, unsigned receives)
{
    struct ibv_wc wc;
    struct ibv_cq *cq;
    void *cq_context;

    for (bool armed = false; c->sent < sends || c->received < receives;) {
        int count = ibv_poll_cq(c->cq, 1, &wc);

        REQUIRE(count >= 0);
        if (count && wc.status) {
            printf("failed: %s after %.3f s\n", ibv_wc_status_str(wc.status),
                   seconds() - c->posted_at);
            exit(1);
        } else if (count) {
            ++*(wc.opcode & IBV_WC_RECV ? &c->received : &c->sent);
        } else if (!armed) {
            REQUIRE(ibv_req_notify_cq(c->cq, 0) == 0);
            armed = true;
        } else {
            REQUIRE(ibv_get_cq_event(c->channel, &cq, &cq_context) == 0);
            ibv_ack_cq_events(cq, 1);
            armed = false;
        }
    }
    c->sent -= sends;
    c->received -= receives;
}

static void post_receive(struct connection *c, size_t offset, uint32_t length)
{
    struct ibv_sge sge = {(uintptr_t)c->words + offset, length, c->mr->lkey};
    struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = length > 0}, *bad;

    REQUIRE(ibv_post_recv(c->qp, &wr, &bad) == 0);
}

static void post(struct connection *c, enum ibv_wr_opcode opcode, size_t offset, uint32_t length)
{
    struct ibv_sge sge = {(uintptr_t)c->words + offset, length, c->mr->lkey};
    struct ibv_send_wr *bad, wr = {.sg_list = &sge,
                                   .num_sge = length > 0,
                                   .opcode = opcode,
                                   .send_flags = IBV_SEND_SIGNALED,
                                   .wr.rdma = {c->peer_address + offset, c->peer_key}};

    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        wr.wr.atomic.remote_addr = c->peer_address;
        wr.wr.atomic.rkey = c->peer_key;
        wr.wr.atomic.compare_add = 1;
    }
    c->posted_at = seconds();
    REQUIRE(ibv_post_send(c->qp, &wr, &bad) == 0);
}

/* An empty SEND says that the target is ready; another, that the initiator is done. */
static void target_round(struct connection *c)
{
    unsigned receives = options.operation == SEND ? MESSAGES : 0;

    if (options.operation == READ)
        fill(c);
    for (size_t i = 0; i < receives; i++)
        post_receive(c, i * options.size, options.size);
    post_receive(c, 0, 0);
    post(c, IBV_WR_SEND, 0, 0);
    await(c, 1, receives + 1);
    if (options.operation == ADD)
        REQUIRE(c->words[0] == (c->round + 1) * MESSAGES);
    else
        check(c);
}

static void initiator_round(struct connection *c)
{
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                                 IBV_WR_ATOMIC_FETCH_AND_ADD};

    if (options.operation == SEND || options.operation == WRITE)
        fill(c);
    await(c, 0, 1);
    post_receive(c, 0, 0);
    for (size_t i = 0; i < MESSAGES; i++)
        post(c, opcodes[options.operation], i * options.size, options.size);
    await(c, MESSAGES, 0);
    if (options.operation == READ)
        check(c);
    for (size_t i = 0; options.operation == ADD && i < MESSAGES; i++)
        REQUIRE(c->words[i] == c->round * MESSAGES + i);
    post(c, IBV_WR_SEND, 0, 0);
    await(c, 1, 0);
}

static void *run_rounds(void *argument)
{
    struct connection *c = argument;

    for (; c->round < c->last_round; c->round++)
        (options.is_target ? target_round : initiator_round)(c);
    return NULL;
}

static void open_device(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    union ibv_gid wanted, gid;

    REQUIRE(options.address && inet_pton(AF_INET6, options.address, &wanted) == 1);
    REQUIRE(devices && devices[0]);
    context = ibv_open_device(devices[0]);
    ibv_free_device_list(devices);
    REQUIRE(context);
    pd = ibv_alloc_pd(context);
    REQUIRE(pd && ibv_query_port(context, PORT, &port) == 0);
    /* The last entry for an address is the RoCE v2 one. */
    for (gid_index = port.gid_tbl_len - 1; gid_index >= 0; gid_index--)
        if (ibv_query_gid(context, PORT, gid_index, &gid) == 0 &&
            memcmp(gid.raw, wanted.raw, sizeof(gid)) == 0)
            break;
    REQUIRE(gid_index >= 0);
}

static void create(struct connection *c)
{
    unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                      IBV_ACCESS_REMOTE_ATOMIC;

    c->words = calloc(word_count(), sizeof(uint64_t));
    c->channel = ibv_create_comp_channel(context);
    REQUIRE(c->words && c->channel);
    c->mr = ibv_reg_mr(pd, c->words, word_count() * sizeof(uint64_t), access);
    c->cq = ibv_create_cq(context, 2 * DEPTH, NULL, c->channel, 0);
    REQUIRE(c->mr && c->cq);

    struct ibv_qp_init_attr shape = {
        .send_cq = c->cq, .recv_cq = c->cq, .cap = {DEPTH, DEPTH, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    struct ibv_qp_attr init = {
        .qp_state = IBV_QPS_INIT, .port_num = PORT, .qp_access_flags = access};

    c->qp = ibv_create_qp(pd, &shape);
    REQUIRE(c->qp);
    REQUIRE(ibv_modify_qp(c->qp, &init,
                          IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) ==
            0);
    if (!options.is_target)
        post_receive(c, 0, 0);
    printf("%s %u %u %" PRIuPTR " %u\n", options.address, c->qp->qp_num, options.psn,
           (uintptr_t)c->words, c->mr->rkey);
}

static uint64_t next_number(char **rest)
{
    const char *word = strtok_r(NULL, " \n", rest);

    REQUIRE(word);
    return strtoull(word, NULL, 10);
}

static void connect_to(struct connection *c, char *line)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = port.active_mtu,
        .sq_psn = options.psn,
        .max_rd_atomic = MESSAGES,
        .max_dest_rd_atomic = MESSAGES,
        .min_rnr_timer = 12,
        .timeout = options.timeout,
        .retry_cnt = options.retries,
        .ah_attr = {.is_global = 1,
                    .port_num = PORT,
                    .grh = {.sgid_index = gid_index,
                            .hop_limit = options.hop_limit,
                            .traffic_class = options.traffic_class}},
    };
    char *rest, *address = strtok_r(line, " ", &rest);

    REQUIRE(address && inet_pton(AF_INET6, address, &attr.ah_attr.grh.dgid) == 1);
    attr.dest_qp_num = next_number(&rest);
    attr.rq_psn = next_number(&rest);
    c->peer_address = next_number(&rest);
    c->peer_key = next_number(&rest);
    REQUIRE(ibv_modify_qp(c->qp, &attr,
                          IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                              IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) ==
            0);
    attr.qp_state = IBV_QPS_RTS;
    REQUIRE(ibv_modify_qp(c->qp, &attr,
                          IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                              IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC) == 0);
}

static void parse_options(int argc, char **argv)
{
    static const char *const operations[] = {"send", "write", "read", "add"};
    static const struct option known[] = {
        {"connections", required_argument, NULL, 0},
        {"size", required_argument, NULL, 0}, /* of a message: a round has 16 */
        {"psn", required_argument, NULL, 0},
        {"timeout", required_argument, NULL, 0},
        {"retries", required_argument, NULL, 0},
        {"hop-limit", required_argument, NULL, 0},
        {"traffic-class", required_argument, NULL, 0},
        {"address", required_argument, NULL, 'a'}, /* the GID to use */
        {"operation", required_argument, NULL, 'o'},
        {"target", no_argument, NULL, 't'},
        {0},
    };
    unsigned *const numbers[] = {&options.connections,  &options.size,    &options.psn,
                                 &options.timeout,      &options.retries, &options.hop_limit,
                                 &options.traffic_class};

    for (int found, index; (found = getopt_long(argc, argv, "", known, &index)) != -1;) {
        REQUIRE(found != '?');
        if (found == 'a')
            options.address = optarg;
        else if (found == 't')
            options.is_target = true;
        else if (found == 0)
            *numbers[index] = strtoul(optarg, NULL, 0);
        while (found == 'o' && strcmp(operations[options.operation], optarg) != 0)
            REQUIRE(options.operation++ < ADD);
    }
    if (options.operation == ADD)
        options.size = sizeof(uint64_t);
    REQUIRE(options.connections <= MAX_CONNECTIONS && options.size);
}

int main(int argc, char **argv)
{
    static struct connection connections[MAX_CONNECTIONS];
    char line[256];

    setlinebuf(stdout);
    parse_options(argc, argv);
    open_device();

    struct connection *end = connections + options.connections;

    for (struct connection *c = connections; c < end; c++)
        create(c);
    for (struct connection *c = connections; c < end; c++) {
        REQUIRE(fgets(line, sizeof(line), stdin));
        connect_to(c, line);
    }
    puts("connected");
    while (fgets(line, sizeof(line), stdin)) {
        for (struct connection *c = connections; c < end; c++) {
            c->last_round += strtoul(line, NULL, 10);
            REQUIRE(pthread_create(&c->thread, NULL, run_rounds, c) == 0);
        }
        for (struct connection *c = connections; c < end; c++)
            pthread_join(c->thread, NULL);
        puts("ok");
    }
    return 0;
}
