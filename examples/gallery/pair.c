#include "pair.h"

#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define SIZE (WORDS * sizeof(*words))
#define RIGHTS                                                                                     \
    (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |                   \
     IBV_ACCESS_REMOTE_ATOMIC)

bool is_mended;
uint64_t *words;
struct ibv_mr *region;
struct ibv_qp *qps[2];
struct ibv_cq *send_cq, *receive_cq;
struct ibv_comp_channel *channel;

static struct ibv_pd *pd;
static int control;

static struct address {
    union ibv_gid gid;
    uint64_t words;
    uint32_t qpns[2], key, lid;
} own, peer;

void post(int qp, enum ibv_wr_opcode opcode, uint64_t *local, unsigned count, unsigned remote,
          unsigned flags)
{
    struct ibv_sge sge = {(uintptr_t)local, count * sizeof(*words), region->lkey};
    struct ibv_send_wr wr = {.wr_id = local - words,
                             .sg_list = &sge,
                             .num_sge = 1,
                             .opcode = opcode,
                             .send_flags = flags},
                       *bad;

    wr.wr.rdma.remote_addr = peer.words + remote * sizeof(*words);
    wr.wr.rdma.rkey = peer.key;
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        wr.wr.atomic.compare_add = 1;
        wr.wr.atomic.rkey = peer.key;
    }
    CHECK(!ibv_post_send(qps[qp], &wr, &bad));
}

void post_receive(int qp, uint64_t *local, unsigned count)
{
    struct ibv_sge sge = {(uintptr_t)local, count * sizeof(*words), region->lkey};
    struct ibv_recv_wr wr = {.wr_id = local - words, .sg_list = &sge, .num_sge = 1}, *bad;

    CHECK(!ibv_post_recv(qps[qp], &wr, &bad));
}

bool has_completed(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    int count = ibv_poll_cq(cq, 1, &wc);

    CHECK(count == 0 || wc.status == IBV_WC_SUCCESS);
    return count;
}

void await(struct ibv_cq *cq)
{
    while (!has_completed(cq))
        ;
}

void sleep_until_event(void)
{
    struct ibv_cq *cq;
    void *context;

    CHECK(!ibv_get_cq_event(channel, &cq, &context));
    ibv_ack_cq_events(cq, 1);
}

void tell_peer(void)
{
    CHECK(send(control, &own, sizeof(own), MSG_NOSIGNAL) == sizeof(own));
}

void await_peer(void)
{
    struct address news;

    CHECK(recv(control, &news, sizeof(news), 0) == sizeof(news));
}

void reallocate(void)
{
    CHECK(!words || !munmap(words, SIZE));
    words = mmap(words, SIZE, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | (words ? MAP_FIXED : 0), -1, 0);
    CHECK(words != MAP_FAILED);
}

void register_again(void)
{
    CHECK(!region || !ibv_dereg_mr(region));
    CHECK((region = ibv_reg_mr(pd, words, SIZE, RIGHTS)));
    own.words = (uintptr_t)words;
    own.key = region->rkey;
    tell_peer();
}

void learn_key(void)
{
    CHECK(recv(control, &peer, sizeof(peer), 0) == sizeof(peer));
}

uint64_t milliseconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void open_side(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context = devices && *devices ? ibv_open_device(*devices) : NULL;
    struct ibv_port_attr port;

    CHECK(context && !ibv_query_port(context, 1, &port) && !ibv_query_gid(context, 1, 0, &own.gid));
    ibv_free_device_list(devices);
    own.lid = port.lid;
    CHECK((pd = ibv_alloc_pd(context)) && (channel = ibv_create_comp_channel(context)));
    CHECK((send_cq = ibv_create_cq(context, 2 * DEPTH, NULL, channel, 0)));
    CHECK((receive_cq = ibv_create_cq(context, 2 * DEPTH, NULL, channel, 0)));
    for (int i = QP_A; i <= QP_B; i++) {
        struct ibv_qp_init_attr wanted = {.send_cq = send_cq,
                                          .recv_cq = receive_cq,
                                          .cap = {DEPTH, DEPTH, 1, 1, 64},
                                          .qp_type = IBV_QPT_RC};

        CHECK((qps[i] = ibv_create_qp(pd, &wanted)));
        own.qpns[i] = qps[i]->qp_num;
    }
    reallocate();
    register_again();
    learn_key();
}

/* A message that finds no receive is an error at once. */
static void connect_qp(struct ibv_qp *qp, uint32_t peer_qpn)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = peer_qpn,
        .qp_access_flags = RIGHTS,
        .ah_attr = {.grh = {.dgid = peer.gid, .hop_limit = 1},
                    .dlid = peer.lid,
                    .is_global = 1,
                    .port_num = 1},
        .max_rd_atomic = 4,
        .max_dest_rd_atomic = 4,
        .min_rnr_timer = 12,
        .port_num = 1,
        .timeout = 14,
        .retry_cnt = 7,
    };

    CHECK(!ibv_modify_qp(qp, &attr,
                         IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(qp, &attr,
                         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                             IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(qp, &attr,
                         IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                             IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void close_side(void)
{
    struct ibv_context *context = pd->context;

    CHECK(!ibv_destroy_qp(qps[QP_A]) && !ibv_destroy_qp(qps[QP_B]) && !ibv_dereg_mr(region));
    CHECK(!ibv_destroy_cq(send_cq) && !ibv_destroy_cq(receive_cq));
    CHECK(!ibv_destroy_comp_channel(channel) && !ibv_dealloc_pd(pd) && !ibv_close_device(context));
}

static void meet(void)
{
    tell_peer();
    await_peer();
}

int main(int argc, char **argv)
{
    int sockets[2], status = 0;

    is_mended = argc > 1 && strcmp(argv[1], "mended") == 0;
    CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));

    pid_t child = fork();

    CHECK(child >= 0);
    control = sockets[!child];
    close(sockets[!!child]);
    open_side();
    connect_qp(qps[QP_A], peer.qpns[QP_A]);
    connect_qp(qps[QP_B], peer.qpns[QP_B]);
    meet();
    if (child)
        server();
    else
        client();
    meet();
    close_side();
    CHECK(!child || waitpid(child, &status, 0) == child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}
