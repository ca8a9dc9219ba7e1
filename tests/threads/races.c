/*
 * Two processes whose threads all use the adapter at once, for ThreadSanitizer to watch. The
 * threads share no lock and only relaxed atomics, so that whatever orders them is the library's
 * doing.
 */
#include "../programs/rig.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { MESSAGES = 1000, ROUNDS = 30, VISITS = 4, POLLS_FOR_FAVOUR = 20000 };
enum { SHARED = 1, DOOMED = 2, DOOMED_ROOM = 16 * ROUNDS }; /* the first two are wr_ids */

static struct {
    struct card cards[2];
    pthread_barrier_t barrier;
} * board;

/* Its QP is connected to the other process's, and takes its receives from an SRQ. */
static struct end shared;
static struct ibv_qp_ex *extended_qp;
static struct ibv_cq_ex *extended_cq;
static atomic_int sent, received, polls, busy_threads;

static int peek(atomic_int *count)
{
    return atomic_load_explicit(count, memory_order_relaxed);
}

static void add(atomic_int *count, int amount)
{
    atomic_fetch_add_explicit(count, amount, memory_order_relaxed);
}

static void take_completion(uint64_t id, enum ibv_wc_status status, enum ibv_wc_opcode opcode)
{
    if (id == DOOMED)
        return;
    REQUIRE(status == IBV_WC_SUCCESS);
    if (opcode == IBV_WC_RECV)
        REQUIRE(!post_receive(&shared, 8));
    add(opcode == IBV_WC_RECV ? &received : &sent, 1);
}

static void poll_plainly(void)
{
    struct ibv_wc wcs[4];
    int count = ibv_poll_cq(shared.cq, 4, wcs);

    REQUIRE(count >= 0);
    for (int i = 0; i < count; i++)
        take_completion(wcs[i].wr_id, wcs[i].status, wcs[i].opcode);
}

static void poll_in_a_batch(void)
{
    if (ibv_start_poll(extended_cq, &(struct ibv_poll_cq_attr){0}))
        return;
    do
        take_completion(extended_cq->wr_id, extended_cq->status, ibv_wc_read_opcode(extended_cq));
    while (!ibv_next_poll(extended_cq));
    ibv_end_poll(extended_cq);
}

/* From bytes that no receive writes to. */
static int send_plainly(void)
{
    struct request request = make_request(&shared, IBV_WR_SEND, 8);

    request.wr.wr_id = SHARED;
    request.sge.addr += 8;
    return post(&shared, request);
}

static int send_in_a_batch(void)
{
    ibv_wr_start(extended_qp);
    extended_qp->wr_id = SHARED;
    extended_qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_send(extended_qp);
    ibv_wr_set_sge(extended_qp, shared.mr->lkey, (uintptr_t)shared.buffer + 8, 8);
    return ibv_wr_complete(extended_qp);
}

static void exchange(int (*send_one)(void), void (*poll_once)(void))
{
    for (int posted = 0; peek(&sent) + peek(&received) < 8 * MESSAGES; poll_once()) {
        int error = posted < MESSAGES ? send_one() : ENOMEM;

        REQUIRE(error == 0 || error == ENOMEM);
        posted += !error;
    }
}

static void exchange_plainly(void)
{
    exchange(send_plainly, poll_plainly);
}

static void exchange_in_batches(void)
{
    exchange(send_in_a_batch, poll_in_a_batch);
}

/* Everything from the context up, destroyed with a request outstanding. */
static void use_own_objects(void)
{
    for (int round = 0; round < ROUNDS; round++) {
        struct end end;

        open_end(&end, IBV_QPT_RC, round % 2);
        end.attr.timeout = 18;
        REQUIRE(!join(&end, end.card) && !ibv_req_notify_cq(end.cq, 0));
        end.peer.address += BUFFER_SIZE / 2;
        REQUIRE(!post(&end, make_request(&end, IBV_WR_RDMA_WRITE, BUFFER_SIZE / 2)));
        REQUIRE(await_completion(&end).status == IBV_WC_SUCCESS);
        REQUIRE(!post(&end, make_request(&end, IBV_WR_SEND, 8)));
        close_end(&end);
    }
}

/* QPs on the CQ, the SRQ and the PD that the others are using. Each fails, and so raises events. */
static void use_shared_objects(void)
{
    for (int round = 0; round < ROUNDS; round++) {
        struct end end = shared;
        struct ibv_qp_init_attr init = qp_request(&end, IBV_QPT_RC);
        struct ibv_mw *window = ibv_alloc_mw(end.pd, IBV_MW_TYPE_1);
        struct ibv_ah *ah = ibv_create_ah(end.pd, &end.attr.ah_attr);
        struct ibv_srq *srq =
            ibv_create_srq(end.pd, &(struct ibv_srq_init_attr){.attr = {1, 1, 0}});

        REQUIRE(window && ah && srq && (end.qp = ibv_create_qp(end.pd, &init)));
        REQUIRE((end.mr = ibv_reg_mr(end.pd, end.buffer, 64, ALL_RIGHTS)));
        REQUIRE(
            !move_to(&end, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
        end.card.qpn = end.qp->qp_num;
        end.card.rkey = ~end.mr->rkey;
        REQUIRE(!join(&end, end.card));

        struct request request = make_request(&end, IBV_WR_RDMA_READ, 8);

        request.wr.wr_id = DOOMED;
        REQUIRE(!post(&end, request) && !ibv_resize_cq(end.cq, DOOMED_ROOM + round));
        REQUIRE(!ibv_modify_srq(end.srq, &(struct ibv_srq_attr){.srq_limit = 2}, IBV_SRQ_LIMIT));
        REQUIRE(!ibv_query_qp(shared.qp, &end.attr, IBV_QP_STATE, &init));
        usleep(round * 20);
        REQUIRE(!ibv_dereg_mr(end.mr) && !ibv_destroy_qp(end.qp) && !ibv_destroy_srq(srq));
        REQUIRE(!ibv_dealloc_mw(window) && !ibv_destroy_ah(ah));
    }
}

static void use_the_connection_manager(void)
{
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};

    for (int round = 0; round < ROUNDS; round++) {
        struct rdma_event_channel *channel = rdma_create_event_channel();
        struct rdma_cm_id *listener, *caller;
        struct rdma_cm_event *event;

        REQUIRE(channel && !rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
        REQUIRE(!rdma_create_id(channel, &caller, NULL, RDMA_PS_TCP));
        REQUIRE(!rdma_bind_addr(listener, (struct sockaddr *)&address) &&
                !rdma_listen(listener, 1));
        REQUIRE(!rdma_resolve_addr(caller, NULL, rdma_get_local_addr(listener), 1000));
        REQUIRE(!rdma_get_cm_event(channel, &event) && !rdma_ack_cm_event(event));
        REQUIRE(!rdma_resolve_route(caller, 1000));
        REQUIRE(!rdma_connect(caller, &(struct rdma_conn_param){.qp_num = 2}));
        REQUIRE(!rdma_destroy_id(caller) && !rdma_destroy_id(listener));
        rdma_destroy_event_channel(channel);
    }
}

static void *take_events(void *unused)
{
    struct pollfd fds[] = {{shared.channel->fd, POLLIN, 0}, {shared.context->async_fd, POLLIN, 0}};

    while (peek(&busy_threads)) {
        struct ibv_async_event event;
        struct ibv_cq *cq;
        void *context;

        REQUIRE(!ibv_req_notify_cq(shared.cq, 0) && poll(fds, 2, 10) >= 0);
        if (!ibv_get_cq_event(shared.channel, &cq, &context))
            ibv_ack_cq_events(cq, 1);
        if (!ibv_get_async_event(shared.context, &event))
            ibv_ack_async_event(&event);
    }
    return unused;
}

static void *run_job(void *job)
{
    (*(void (*const *)(void))job)();
    add(&busy_threads, -1);
    return NULL;
}

static void run_crowd(void)
{
    static void (*const jobs[])(void) = {exchange_plainly, exchange_in_batches, use_own_objects,
                                         use_shared_objects, use_the_connection_manager};
    enum { WORKERS = 2 * sizeof(jobs) / sizeof(*jobs), THREADS = WORKERS + 2 };
    pthread_t threads[THREADS];

    add(&busy_threads, WORKERS);
    for (int i = 0; i < THREADS; i++)
        REQUIRE(!pthread_create(&threads[i], NULL, i < WORKERS ? run_job : take_events,
                                i < WORKERS ? (void *)&jobs[i / 2] : NULL));
    for (int i = 0; i < THREADS; i++)
        REQUIRE(!pthread_join(threads[i], NULL));
    REQUIRE(sent == 4 * MESSAGES && received == 4 * MESSAGES);
}

static void *visit(void *unused)
{
    for (int i = 0; i < VISITS; i++) {
        for (int start = peek(&polls); peek(&polls) - start < POLLS_FOR_FAVOUR;)
            usleep(1000);
        REQUIRE(!ibv_resize_cq(shared.cq, DOOMED_ROOM + i));
    }
    add(&busy_threads, -1);
    return unused;
}

/* This thread polls for long enough to become the lock's favourite, and another keeps ending that.
 */
static void run_favourite(void)
{
    pthread_t visitor;

    add(&busy_threads, 1);
    REQUIRE(!pthread_create(&visitor, NULL, visit, NULL));
    for (; peek(&busy_threads); add(&polls, 1))
        poll_plainly();
    REQUIRE(!pthread_join(visitor, NULL));
}

static void open_shared(int side)
{
    open_end(&shared, IBV_QPT_RC, true);
    REQUIRE(!ibv_destroy_qp(shared.qp) && !ibv_destroy_cq(shared.cq));
    extended_cq =
        ibv_create_cq_ex(shared.context, &(struct ibv_cq_init_attr_ex){.cqe = DOOMED_ROOM,
                                                                       .channel = shared.channel});
    REQUIRE(extended_cq);
    shared.cq = ibv_cq_ex_to_cq(extended_cq);

    struct ibv_qp_init_attr_ex init = {
        .send_cq = shared.cq,
        .recv_cq = shared.cq,
        .srq = shared.srq,
        .cap = {QUEUE_DEPTH, 0, 1, 0, 0},
        .qp_type = IBV_QPT_RC,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = shared.pd,
        .send_ops_flags = IBV_QP_EX_WITH_SEND,
    };

    REQUIRE((shared.qp = ibv_create_qp_ex(shared.context, &init)));
    extended_qp = ibv_qp_to_qp_ex(shared.qp);
    REQUIRE(!move_to(&shared, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    for (int i = 0; i < QUEUE_DEPTH; i++)
        REQUIRE(!post_receive(&shared, 8));
    REQUIRE(!fcntl(shared.channel->fd, F_SETFL, O_NONBLOCK));
    REQUIRE(!fcntl(shared.context->async_fd, F_SETFL, O_NONBLOCK));
    shared.attr.timeout = 18;
    shared.attr.min_rnr_timer = 1;
    shared.card.qpn = shared.qp->qp_num;
    board->cards[side] = shared.card;
    pthread_barrier_wait(&board->barrier);
    REQUIRE(!join(&shared, board->cards[!side]));
    pthread_barrier_wait(&board->barrier);
}

/* Or this process would go on waiting for it. */
static void end_if_child_failed(int number)
{
    int saved_errno = errno;
    siginfo_t end = {0};

    (void)number;
    if (!waitid(P_ALL, 0, &end, WEXITED | WNOHANG | WNOWAIT) && end.si_status)
        _exit(1);
    errno = saved_errno;
}

int main(void)
{
    pthread_barrierattr_t attributes;
    int status = 0;

    board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(board != MAP_FAILED && !pthread_barrierattr_init(&attributes));
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&board->barrier, &attributes, 2);

    pid_t child = fork();

    REQUIRE(child >= 0);
    alarm(120);
    if (child)
        sigaction(SIGCHLD,
                  &(struct sigaction){.sa_handler = end_if_child_failed,
                                      .sa_flags = SA_RESTART | SA_NOCLDSTOP},
                  NULL);
    else
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    open_shared(!child);
    if (child)
        run_favourite();
    pthread_barrier_wait(&board->barrier);
    run_crowd();
    pthread_barrier_wait(&board->barrier);
    close_end(&shared);
    REQUIRE(!child || waitpid(child, &status, 0) == child);
    return status != 0;
}
