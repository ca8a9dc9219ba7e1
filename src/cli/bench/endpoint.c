#include "cli/bench/endpoint.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    PORT = 1,
    POLL_BATCH = 16,
    READS_IN_FLIGHT = 16,
    FULL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                  IBV_ACCESS_REMOTE_ATOMIC,
};

void require(bool holds, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "softhca bench: %s: %s\n", what, strerror(errno));
    exit(EXIT_FAILURE);
}

void require_zero(int error, const char *what)
{
    if (error)
        errno = error;
    require(!error, what);
}

void *map_memory(size_t length, int sharing)
{
    void *memory =
        mmap(NULL, length, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);

    require(memory != MAP_FAILED, "mmap");
    return memory;
}

void endpoint_swap(struct endpoint *end, void *data, size_t length)
{
    errno = ECONNRESET;
    require(send(end->socket, data, length, MSG_NOSIGNAL) == (ssize_t)length &&
                recv(end->socket, data, length, MSG_WAITALL) == (ssize_t)length,
            "talking to the other process");
}

void endpoint_meet(struct endpoint *end)
{
    endpoint_swap(end, &(char){0}, 1);
}

struct ibv_mr *register_memory(struct endpoint *end, void *memory, size_t length)
{
    struct ibv_mr *mr = ibv_reg_mr(end->pd, memory, length, FULL_ACCESS);

    require(mr, "ibv_reg_mr");
    return mr;
}

void endpoint_open(struct endpoint *end, size_t message_limit)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);

    require(devices, "ibv_get_device_list");
    require_zero(devices[0] ? 0 : ENODEV, "ibv_get_device_list");
    end->context = ibv_open_device(devices[0]);
    require(end->context, "ibv_open_device");
    ibv_free_device_list(devices);
    end->pd = ibv_alloc_pd(end->context);
    require(end->pd, "ibv_alloc_pd");
    end->cq = ibv_create_cq(end->context, 2 * QUEUE_DEPTH, NULL, NULL, 0);
    require(end->cq, "ibv_create_cq");
    end->outbox = map_memory(2 * message_limit, MAP_PRIVATE);
    end->inbox = end->outbox + message_limit;
    end->mr = register_memory(end, end->outbox, 2 * message_limit);
}

struct ibv_qp *endpoint_create_qp(struct endpoint *end, struct ibv_cq *cq, unsigned depth)
{
    struct ibv_qp_init_attr shape = {
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {depth, depth, 1, 1, INLINE_BYTES},
        .qp_type = IBV_QPT_RC,
        .sq_sig_all = 1,
    };
    struct ibv_qp_attr init = {
        .qp_state = IBV_QPS_INIT, .port_num = PORT, .qp_access_flags = FULL_ACCESS};
    struct ibv_qp *qp = ibv_create_qp(end->pd, &shape);

    require(qp, "ibv_create_qp");
    require_zero(
        ibv_modify_qp(qp, &init,
                      IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
        "moving a QP to INIT");
    return qp;
}

struct qp_address address_of_qp(struct ibv_qp *qp)
{
    struct qp_address address;

    memset(&address, 0, sizeof(address));
    address.number = qp->qp_num;
    require(ibv_query_gid(qp->context, PORT, 0, &address.gid) == 0, "ibv_query_gid");
    return address;
}

void connect_qp(struct ibv_qp *qp, struct qp_address peer)
{
    struct ibv_port_attr port;

    require_zero(ibv_query_port(qp->context, PORT, &port), "ibv_query_port");

    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = port.active_mtu,
        .dest_qp_num = peer.number,
        .ah_attr = {.grh = {.dgid = peer.gid, .hop_limit = 1}, .is_global = 1, .port_num = PORT},
        .max_rd_atomic = READS_IN_FLIGHT,
        .max_dest_rd_atomic = READS_IN_FLIGHT,
        .min_rnr_timer = 1,
        .timeout = 14,
        .retry_cnt = 7,
        .rnr_retry = 7,
    };

    require_zero(ibv_modify_qp(qp, &attr,
                               IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                   IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                                   IBV_QP_MIN_RNR_TIMER),
                 "moving a QP to RTR");
    attr.qp_state = IBV_QPS_RTS;
    require_zero(ibv_modify_qp(qp, &attr,
                               IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                   IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC),
                 "moving a QP to RTS");
}

/* Both sides spin, so on one CPU each exchange would cost a time slice. */
static void pin_to_allowed_cpu(int rank)
{
    cpu_set_t cpus;

    require(sched_getaffinity(0, sizeof(cpus), &cpus) == 0, "sched_getaffinity");
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &cpus) && rank-- != 0)
            CPU_CLR(cpu, &cpus);
    require(sched_setaffinity(0, sizeof(cpus), &cpus) == 0, "sched_setaffinity");
}

/* Ends the leader when the follower dies. It spins, and so would never notice by itself. */
static void end_with_follower(int signal_number)
{
    static const char message[] = "softhca bench: the other process has ended\n";

    (void)signal_number;
    (void)!write(STDERR_FILENO, message, sizeof(message) - 1);
    _exit(EXIT_FAILURE);
}

static void fork_follower(struct endpoint *end)
{
    struct sigaction action = {.sa_handler = end_with_follower, .sa_flags = SA_NOCLDSTOP};
    pid_t leader = getpid();
    int sockets[2];

    require(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0, "socketpair");
    sigaction(SIGCHLD, &action, NULL);
    fflush(stdout);

    pid_t follower = fork();

    require(follower >= 0, "fork");
    end->leads = follower > 0;
    end->peer = end->leads ? follower : leader;
    end->socket = sockets[end->leads];
    close(sockets[!end->leads]);
    if (!end->leads)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
}

void endpoint_pair(struct endpoint *end, size_t message_limit)
{
    cpu_set_t cpus;

    if (sched_getaffinity(0, sizeof(cpus), &cpus) != 0 || CPU_COUNT(&cpus) < 2) {
        fputs("softhca bench: two CPUs are needed\n", stderr);
        exit(EXIT_FAILURE);
    }
    *end = (struct endpoint){0};
    fork_follower(end);
    pin_to_allowed_cpu(end->leads);
    endpoint_open(end, message_limit);
    end->qp = endpoint_create_qp(end, end->cq, QUEUE_DEPTH);
    for (int i = 0; i < QUEUE_DEPTH; i++)
        endpoint_post_receive(end);

    struct qp_address address = address_of_qp(end->qp);

    endpoint_swap(end, &address, sizeof(address));
    connect_qp(end->qp, address);
    end->peer_inbox.address = (uintptr_t)end->inbox;
    end->peer_inbox.rkey = end->mr->rkey;
    endpoint_swap(end, &end->peer_inbox, sizeof(end->peer_inbox));
}

void endpoint_finish(struct endpoint *end)
{
    signal(SIGCHLD, SIG_DFL);
    endpoint_meet(end);
    if (!end->leads)
        exit(EXIT_SUCCESS);
    waitpid(end->peer, NULL, 0);
}

void endpoint_post(struct endpoint *end, enum ibv_wr_opcode opcode, size_t size)
{
    struct ibv_sge sge = {(uintptr_t)end->outbox, size, end->mr->lkey};
    struct ibv_send_wr request = {.sg_list = &sge, .num_sge = 1, .opcode = opcode}, *refused;

    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        request.wr.atomic.remote_addr = end->peer_inbox.address;
        request.wr.atomic.rkey = end->peer_inbox.rkey;
    } else {
        request.wr.rdma.remote_addr = end->peer_inbox.address;
        request.wr.rdma.rkey = end->peer_inbox.rkey;
        if (opcode != IBV_WR_RDMA_READ && size <= INLINE_BYTES)
            request.send_flags = IBV_SEND_INLINE;
    }
    while (end->sends_pending == QUEUE_DEPTH)
        endpoint_poll(end);
    require_zero(ibv_post_send(end->qp, &request, &refused), "ibv_post_send");
    end->sends_pending++;
}

void endpoint_post_receive(struct endpoint *end)
{
    struct ibv_sge sge = {(uintptr_t)end->inbox, end->mr->length / 2, end->mr->lkey};
    struct ibv_recv_wr request = {.sg_list = &sge, .num_sge = 1}, *refused;

    require_zero(ibv_post_recv(end->qp, &request, &refused), "ibv_post_recv");
}

void endpoint_poll(struct endpoint *end)
{
    struct ibv_wc completions[POLL_BATCH];
    int count = ibv_poll_cq(end->cq, POLL_BATCH, completions);

    require_zero(count < 0 ? EIO : 0, "ibv_poll_cq");
    for (int i = 0; i < count; i++) {
        if (completions[i].status != IBV_WC_SUCCESS)
            require_zero(EIO, ibv_wc_status_str(completions[i].status));
        if (completions[i].opcode & IBV_WC_RECV) {
            end->arrivals++;
            endpoint_post_receive(end);
        } else {
            end->sends_pending--;
        }
    }
}

void endpoint_await_sends(struct endpoint *end)
{
    while (end->sends_pending)
        endpoint_poll(end);
}

void endpoint_await_arrival(struct endpoint *end)
{
    while (!end->arrivals)
        endpoint_poll(end);
    end->arrivals--;
}
