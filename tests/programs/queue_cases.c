/* What softhca promises of its queues, beyond the rules that `softhca conform` asks of any device.
 */
#include "base/random.h"
#include "cases.h"
#include "loopback.h"

#include <poll.h>
#include <sched.h>
#include <stdbool.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static struct ibv_pd *pd;

static struct ibv_qp *make_qp(struct ibv_cq *cq, struct ibv_srq *srq, uint32_t depth)
{
    struct ibv_qp_init_attr init = {.send_cq = cq,
                                    .recv_cq = cq,
                                    .srq = srq,
                                    .cap = {depth, depth, 1, 1, 0},
                                    .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);

    REQUIRE(qp);
    connect_qp(qp, qp->qp_num);
    return qp;
}

static int move_to(struct ibv_qp *qp, enum ibv_qp_state state)
{
    return ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE);
}

static int post_receive(struct ibv_qp *qp, uint64_t id)
{
    struct ibv_recv_wr *bad, request = {.wr_id = id};

    return qp->srq ? ibv_post_srq_recv(qp->srq, &request, &bad) : ibv_post_recv(qp, &request, &bad);
}

static int post_send(struct ibv_qp *qp)
{
    struct ibv_send_wr *bad, request = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};

    return ibv_post_send(qp, &request, &bad);
}

static struct ibv_wc next_completion(struct ibv_cq *cq)
{
    struct ibv_wc completion;
    int polled;

    while ((polled = ibv_poll_cq(cq, 1, &completion)) == 0)
        continue;
    REQUIRE(polled == 1);
    return completion;
}

static bool is_readable(int fd, int timeout_ms)
{
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout_ms) == 1;
}

static long peak_kib(void)
{
    struct rusage usage;

    REQUIRE(getrusage(RUSAGE_SELF, &usage) == 0);
    return usage.ru_maxrss;
}

static void large_queues_are_untouched(void)
{
    struct ibv_device_attr device;

    REQUIRE(ibv_query_device(pd->context, &device) == 0);
    loopback_open(pd);

    long before = peak_kib();
    struct ibv_cq *cq = ibv_create_cq(pd->context, device.max_cqe, NULL, NULL, 0);
    struct ibv_qp_init_attr init = {
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {device.max_qp_wr, device.max_qp_wr, device.max_sge, device.max_sge, 0},
        .qp_type = IBV_QPT_RC};

    for (int i = 0; i < 16; i++)
        REQUIRE(ibv_create_qp(pd, &init));
    /* They span 570 MiB. The allowance is for a huge page at the start of each. */
    REQUIRE(peak_kib() - before < 100 * 1024);
}

static void close_with_live_qp(void)
{
    struct loopback near = loopback_create(pd), far = loopback_create(open_pd());

    connect_qp(near.qp, far.qp->qp_num);
    connect_qp(far.qp, near.qp->qp_num);
    REQUIRE(loopback_write(&near, 1, loopback_target(&far), far.mr->rkey) == IBV_WC_SUCCESS);
    REQUIRE(ibv_close_device(far.qp->context) == 0);
    REQUIRE(loopback_write(&near, 2, loopback_target(&far), far.mr->rkey) == IBV_WC_RETRY_EXC_ERR);
}

static void use_inherited(struct ibv_qp *qp)
{
    struct ibv_qp_init_attr init = {
        .send_cq = qp->send_cq, .recv_cq = qp->recv_cq, .qp_type = IBV_QPT_RC};
    struct ibv_comp_channel *channel = qp->recv_cq->channel;
    struct ibv_cq *cq;
    void *context;

    REQUIRE(post_send(qp) == EIO && post_receive(qp, 1) == EIO);
    REQUIRE(move_to(qp, IBV_QPS_RESET) == EIO);
    REQUIRE(ibv_poll_cq(qp->recv_cq, 1, &(struct ibv_wc){0}) == -EIO);
    REQUIRE(ibv_get_cq_event(channel, &cq, &context) == -1 && errno == EIO);
    REQUIRE(!ibv_create_qp(pd, &init) && errno == EIO);
    REQUIRE(ibv_destroy_qp(qp) == 0 && ibv_destroy_cq(init.recv_cq) == 0);
    REQUIRE(ibv_destroy_comp_channel(channel) == 0);
}

static void inherited_objects(void)
{
    struct ibv_comp_channel *channel = ibv_create_comp_channel(pd->context);
    struct ibv_cq *cq = ibv_create_cq(pd->context, 4, NULL, channel, 0);
    struct ibv_qp *qp = make_qp(cq, NULL, 1);
    int status;

    REQUIRE(ibv_req_notify_cq(cq, 0) == 0);
    REQUIRE(post_receive(qp, 7) == 0 && move_to(qp, IBV_QPS_ERR) == 0);

    pid_t child = fork();

    if (child == 0) {
        use_inherited(qp);
        _exit(0);
    }
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    REQUIRE(is_readable(channel->fd, 0));
    REQUIRE(next_completion(cq).wr_id == 7);
}

static void ignored_overrun(void)
{
    struct ibv_cq_init_attr_ex init = {.cqe = 2,
                                       .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
                                       .flags = IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN};
    struct ibv_cq *cq = ibv_cq_ex_to_cq(ibv_create_cq_ex(pd->context, &init));
    struct ibv_qp *qp = make_qp(cq, NULL, 3);

    REQUIRE(move_to(qp, IBV_QPS_ERR) == 0);
    for (int id = 0; id < 10; id++)
        REQUIRE(post_receive(qp, id) == 0);
    REQUIRE(next_completion(cq).wr_id == 8);
    REQUIRE(next_completion(cq).wr_id == 9);
    REQUIRE(!is_readable(pd->context->async_fd, 0));
}

static void purge_frees_srq_slots(void)
{
    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {1, 1, 0}});
    struct ibv_comp_channel *channel = ibv_create_comp_channel(pd->context);
    struct ibv_cq *cq = ibv_create_cq(pd->context, 4, NULL, channel, 0), *fired;
    void *context;

    for (int round = 0; round < 4; round++) {
        struct ibv_qp *qp = make_qp(cq, srq, 1);

        REQUIRE(ibv_req_notify_cq(cq, 0) == 0);
        REQUIRE(post_receive(qp, round) == 0 && post_send(qp) == 0);
        REQUIRE(ibv_get_cq_event(channel, &fired, &context) == 0);
        ibv_ack_cq_events(fired, 1);
        REQUIRE(post_receive(qp, round) == ENOMEM);
        REQUIRE((round % 2 ? ibv_destroy_qp(qp) : move_to(qp, IBV_QPS_RESET)) == 0);
        REQUIRE(ibv_poll_cq(cq, 1, &(struct ibv_wc){0}) == 0);
    }
}

static void overrun_fails_idle_qps(void)
{
    struct ibv_cq *cq = ibv_create_cq(pd->context, 1, NULL, NULL, 0);
    struct ibv_qp *busy = make_qp(cq, NULL, 2), *idle = make_qp(cq, NULL, 2);
    struct ibv_async_event event;

    REQUIRE(move_to(busy, IBV_QPS_ERR) == 0);
    REQUIRE(post_receive(busy, 1) == 0 && post_receive(busy, 2) == 0);
    REQUIRE(ibv_get_async_event(pd->context, &event) == 0);
    REQUIRE(event.event_type == IBV_EVENT_CQ_ERR && event.element.cq == cq);
    REQUIRE(ibv_get_async_event(pd->context, &event) == 0);
    REQUIRE(event.event_type == IBV_EVENT_QP_FATAL && event.element.qp == idle);
}

/* Whether the call, on an object whose handle is spoilt for that long, gives the errno. */
#define REFUSES(object, call, error)                                                               \
    ((object)->handle ^= 0x5555, errno = 0, is_refused = (call) && errno == (error),               \
     (object)->handle ^= 0x5555, is_refused)

static void overwritten_handles(void)
{
    struct ibv_cq *cq = ibv_create_cq(pd->context, 1, NULL, NULL, 0);
    struct ibv_srq_init_attr srq_init = {.attr = {1, 1, 0}};
    struct ibv_srq *srq = ibv_create_srq(pd, &srq_init);
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .srq = srq, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    struct ibv_mr *mr = ibv_reg_mr(pd, &init, sizeof(init), 0);
    struct ibv_mw *mw = ibv_alloc_mw(pd, IBV_MW_TYPE_1);
    struct ibv_context *context = pd->context;
    bool is_refused;

    REQUIRE(cq && srq && qp && mr && mw);
    REQUIRE(REFUSES(pd, !ibv_reg_mr(pd, &init, 1, 0), EINVAL));
    REQUIRE(REFUSES(pd, !ibv_alloc_mw(pd, IBV_MW_TYPE_1), EINVAL));
    REQUIRE(REFUSES(pd, !ibv_create_srq(pd, &srq_init), EINVAL));
    REQUIRE(REFUSES(pd, !ibv_create_qp(pd, &init), EINVAL));
    REQUIRE(REFUSES(cq, !ibv_create_qp(pd, &init), EINVAL));
    REQUIRE(REFUSES(srq, !ibv_create_qp(pd, &init), EINVAL));
    REQUIRE(REFUSES(cq, ibv_resize_cq(cq, 2), ENOENT));
    REQUIRE(REFUSES(srq, ibv_query_srq(srq, &srq_init.attr), EINVAL));
    REQUIRE(REFUSES(srq, ibv_modify_srq(srq, &srq_init.attr, IBV_SRQ_LIMIT), EINVAL));
    REQUIRE(REFUSES(qp, move_to(qp, IBV_QPS_ERR), EINVAL));
    REQUIRE(REFUSES(qp, ibv_query_qp(qp, &(struct ibv_qp_attr){0}, 0, &init), EINVAL));

    REQUIRE(REFUSES(mw, ibv_dealloc_mw(mw), ENOENT) && !ibv_dealloc_mw(mw));
    REQUIRE(REFUSES(mr, ibv_dereg_mr(mr), ENOENT) && !ibv_dereg_mr(mr));
    REQUIRE(REFUSES(qp, ibv_destroy_qp(qp), ENOENT) && !ibv_destroy_qp(qp));
    REQUIRE(REFUSES(srq, ibv_destroy_srq(srq), ENOENT) && !ibv_destroy_srq(srq));
    REQUIRE(REFUSES(cq, ibv_destroy_cq(cq), ENOENT) && !ibv_destroy_cq(cq));
    REQUIRE(REFUSES(pd, ibv_dealloc_pd(pd), ENOENT));
    pd->context = open_pd()->context;
    REQUIRE(ibv_dealloc_pd(pd) == ENOENT);
    pd->context = context;
    REQUIRE(!ibv_dealloc_pd(pd));
}

static double cpu_seconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void flush_one(struct ibv_qp *qp, uint64_t id)
{
    struct ibv_recv_wr wr = {.wr_id = id}, *bad;

    REQUIRE(!ibv_post_recv(qp, &wr, &bad));
}

/* In a scattered order, with a poll now and then. Returns the time for each QP. */
static double destroy_flushed_qps(unsigned count)
{
    struct ibv_cq *cq = ibv_create_cq(pd->context, (int)count * 2, NULL, NULL, 0);
    struct ibv_qp **qps = calloc(count, sizeof(struct ibv_qp *));
    struct ibv_wc wc;

    for (unsigned i = 0; i < count; i++) {
        REQUIRE(!move_to(qps[i] = make_qp(cq, NULL, 2), IBV_QPS_ERR));
        flush_one(qps[i], i);
        flush_one(qps[i], i);
    }

    double start = cpu_seconds();

    for (unsigned i = 0; i < count; i++) {
        REQUIRE(!ibv_destroy_qp(qps[i * 7919 % count]));
        qps[i * 7919 % count] = NULL;
        REQUIRE(i % 4 || !ibv_poll_cq(cq, 1, &wc) || qps[wc.wr_id]);
    }

    double time = cpu_seconds() - start;

    REQUIRE(!ibv_poll_cq(cq, 1, &wc) && !ibv_destroy_cq(cq));
    free(qps);
    return time / count;
}

static void purging_is_linear(void)
{
    REQUIRE(destroy_flushed_qps(30000) < 8 * destroy_flushed_qps(1000));
}

/* Flushes, resets, polls and resizes at random, on a CQ that is often exactly full. */
static void purging_keeps_order_and_room(void)
{
    enum { QPS = 200, ROOM = 600 };
    struct ibv_cq *cq = ibv_create_cq(pd->context, ROOM, NULL, NULL, 0);
    struct ibv_qp *qps[QPS];
    static uint64_t expected[ROOM];
    unsigned count = 0;
    struct random random = {1};
    struct ibv_wc wc;

    for (unsigned i = 0; i < QPS; i++)
        REQUIRE(!move_to(qps[i] = make_qp(cq, NULL, ROOM), IBV_QPS_ERR));
    for (uint64_t step = 0; step < 200000; step++) {
        unsigned chosen = random_next(&random) % QPS, dice = random_next(&random) % 1000, kept = 0;
        bool is_draining = step % 10000 > 8500;

        if (dice < (is_draining ? 100 : 800)) {
            if (count < ROOM)
                flush_one(qps[chosen], expected[count++] = step * QPS + chosen);
        } else if (dice < 900) {
            REQUIRE(ibv_poll_cq(cq, 1, &wc) == (count > 0));
            REQUIRE(!count || wc.wr_id == expected[0]);
            if (count)
                memmove(expected, expected + 1, --count * sizeof(*expected));
        } else if (dice < 999) {
            REQUIRE(!move_to(qps[chosen], IBV_QPS_RESET));
            connect_qp(qps[chosen], qps[chosen]->qp_num);
            REQUIRE(!move_to(qps[chosen], IBV_QPS_ERR));
            for (unsigned i = 0; i < count; i++)
                if (expected[i] % QPS != chosen)
                    expected[kept++] = expected[i];
            count = kept;
        } else {
            REQUIRE(!ibv_resize_cq(cq, count ?: 1) && !ibv_resize_cq(cq, ROOM));
        }
    }
}

/* On a card the WRITE would have arrived before the key was touched. */
static void key_changes_follow_waiting_packets(void)
{
    static char bytes[8];
    struct ibv_cq *cq = ibv_create_cq(pd->context, 4, NULL, NULL, 0);
    struct ibv_qp_init_attr_ex init = {.send_cq = cq,
                                       .recv_cq = cq,
                                       .cap = {4, 1, 1, 1, 0},
                                       .qp_type = IBV_QPT_RC,
                                       .comp_mask =
                                           IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                                       .pd = pd,
                                       .send_ops_flags = IBV_QP_EX_WITH_LOCAL_INV};
    struct ibv_qp *writer = ibv_create_qp_ex(pd->context, &init),
                  *owner = ibv_create_qp_ex(pd->context, &init);
    struct ibv_qp_ex *batch = ibv_qp_to_qp_ex(owner);
    struct ibv_mr *mr = ibv_reg_mr(pd, bytes, 8, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    struct ibv_mw *mw = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
    struct ibv_send_wr *bad,
        bind = {.opcode = IBV_WR_BIND_MW,
                .bind_mw = {mw, mw->rkey, {mr, (uintptr_t)bytes, 8, IBV_ACCESS_REMOTE_WRITE}}};
    struct ibv_send_wr write = {.sg_list = &(struct ibv_sge){(uintptr_t)bytes, 8, mr->lkey},
                                .num_sge = 1,
                                .opcode = IBV_WR_RDMA_WRITE,
                                .send_flags = IBV_SEND_SIGNALED,
                                .wr.rdma = {(uintptr_t)bytes, mw->rkey}};
    struct ibv_send_wr invalidate = {
        .opcode = IBV_WR_LOCAL_INV, .send_flags = IBV_SEND_SIGNALED, .invalidate_rkey = mw->rkey};
    struct ibv_wc wc;

    connect_qp(writer, owner->qp_num);
    connect_qp(owner, writer->qp_num);
    batch->wr_flags = IBV_SEND_SIGNALED;
    for (int round = 0; round < 1000; round++) {
        REQUIRE(!ibv_post_send(owner, &bind, &bad) && !ibv_post_send(writer, &write, &bad));
        if (round % 2) {
            REQUIRE(!ibv_post_send(owner, &invalidate, &bad));
        } else {
            ibv_wr_start(batch);
            ibv_wr_local_inv(batch, mw->rkey);
            REQUIRE(!ibv_wr_complete(batch));
        }
        for (int done = 0; done < 2;)
            if (ibv_poll_cq(cq, 1, &wc))
                REQUIRE(++done && wc.status == IBV_WC_SUCCESS);
    }
}

static struct ibv_qp *volatile flushes_during_yield;

/* Hides libc's from the library. It does what another thread might, were it given the CPU. */
int sched_yield(void)
{
    struct ibv_qp *qp = flushes_during_yield;

    flushes_during_yield = NULL;
    REQUIRE(!qp || !post_send(qp));
    return 0;
}

static void poll_looks_again_after_yielding(void)
{
    struct ibv_cq_ex *ex = ibv_create_cq_ex(pd->context, &(struct ibv_cq_init_attr_ex){.cqe = 4});
    struct ibv_cq *cq = ibv_cq_ex_to_cq(ex);
    struct ibv_qp *qp = make_qp(cq, NULL, 4);
    struct ibv_wc wc;
    int result = 0;

    REQUIRE(!move_to(qp, IBV_QPS_ERR));
    for (flushes_during_yield = qp; flushes_during_yield;)
        result = ibv_poll_cq(cq, 1, &wc);
    REQUIRE(result == 1);
    for (flushes_during_yield = qp; flushes_during_yield;)
        result = ibv_start_poll(ex, &(struct ibv_poll_cq_attr){0});
    REQUIRE(result == 0);
    ibv_end_poll(ex);
}

/* The test reads what these log. */
static void mistakes(void)
{
    struct loopback end = loopback_create(pd);

    REQUIRE(post_send(end.qp) == EINVAL);
    REQUIRE(move_to(end.qp, IBV_QPS_INIT) == EINVAL);
    REQUIRE(move_to(end.qp, IBV_QPS_RTS) == EINVAL);
    connect_qp(end.qp, end.qp->qp_num);
    REQUIRE(ibv_modify_qp(end.qp, &(struct ibv_qp_attr){0}, IBV_QP_QKEY) == EINVAL);
    REQUIRE(ibv_modify_qp(end.qp, &(struct ibv_qp_attr){0}, IBV_QP_ALT_PATH) == EINVAL);
    REQUIRE(ibv_modify_qp(end.qp, &(struct ibv_qp_attr){0}, IBV_QP_PATH_MIG_STATE) == 0);

    end.mr->lkey = ~end.mr->lkey;
    REQUIRE(loopback_write(&end, 1, loopback_target(&end), end.mr->rkey) == IBV_WC_LOC_PROT_ERR);
    REQUIRE(loopback_write(&end, 1, loopback_target(&end), end.mr->rkey) == IBV_WC_WR_FLUSH_ERR);
}

int main(int argc, char **argv)
{
    static const struct named_case cases[] = {
        {"large-queues-are-untouched", large_queues_are_untouched},
        {"close-with-live-qp", close_with_live_qp},
        {"inherited-objects", inherited_objects},
        {"ignored-overrun", ignored_overrun},
        {"purge-frees-srq-slots", purge_frees_srq_slots},
        {"overrun-fails-idle-qps", overrun_fails_idle_qps},
        {"overwritten-handles", overwritten_handles},
        {"poll-looks-again-after-yielding", poll_looks_again_after_yielding},
        {"purging-is-linear", purging_is_linear},
        {"purging-keeps-order-and-room", purging_keeps_order_and_room},
        {"key-changes-follow-waiting-packets", key_changes_follow_waiting_packets},
        {"mistakes", mistakes},
        {0},
    };

    pd = open_pd();
    run_named_case(argc, argv, cases);
    return 0;
}
