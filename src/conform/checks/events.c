/* Completion events, and the channel for asynchronous ones. */
#include "conform/work.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/time.h>

#define GROUP  "events"
#define NOTIFY MAN("ibv_req_notify_cq")
#define GET    MAN("ibv_get_cq_event")

static struct ibv_cq *take_cq_event(struct end *end)
{
    struct ibv_cq *cq;
    void *context;

    MUST_SYS(ibv_get_cq_event(end->channel, &cq, &context));
    EXPECT(context == end);
    ibv_ack_cq_events(cq, 1);
    return cq;
}

static void expect_cq_event(struct end *end, struct ibv_cq *cq)
{
    if (!readable(end->channel->fd, self.patience_ms))
        fail("expected a completion event, seen none in %d ms", self.patience_ms);
    EXPECT(take_cq_event(end) == cq);
}

static void expect_no_cq_event(struct end *end)
{
    if (readable(end->channel->fd, LINGER_MS))
        fail("expected no completion event, seen one");
}

/* Leaves a completion in B's receive CQ, or on its way there. */
static void deliver(struct end *end, enum ibv_wr_opcode opcode, unsigned flags)
{
    ON (B)
        post_recv(end, 1, 0, 64);
    ON (A) {
        struct ibv_send_wr *wr = request(end, opcode, 1, 0, 64);

        wr->send_flags |= flags;
        perform(end, wr);
    }
}

static void arm_receiver(struct end *end, int solicited_only)
{
    ON (B)
        MUST(ibv_req_notify_cq(end->recv_cq, solicited_only));
}

CHECK(receive, PAIR | RC | UC | UD | XRC,
      "A new completion in an armed CQ gives an event with the CQ and its context, and can be "
      "polled at once.",
      NOTIFY "; " GET)
{
    struct end *end = CONNECT(.channel = true);
    struct ibv_wc wc;

    arm_receiver(end, 0);
    deliver(end, SEND, 0);
    ON (B) {
        expect_cq_event(end, end->recv_cq);
        EXPECT_EQ(poll_once(end->recv_cq, &wc), 1);
    }
}

CHECK(only_when_armed, PAIR, "An unarmed CQ gives no event, and each arming gives only one.",
      NOTIFY)
{
    struct end *end = CONNECT(.channel = true);

    expect_traffic(end);
    expect_no_cq_event(end);
    arm_receiver(end, 0);
    for (int i = 0; i < 3; i++)
        deliver(end, SEND, 0);
    ON (B) {
        expect_cq_event(end, end->recv_cq);
        expect_no_cq_event(end);
    }
}

CHECK(arming_an_empty_cq, SOLO, "Arming an empty CQ gives no event.", NOTIFY)
{
    struct end *end = CONNECT(.channel = true);

    perform_op(end, WRITE, 0, 0);
    MUST(ibv_req_notify_cq(end->send_cq, 0));
    MUST(ibv_req_notify_cq(end->send_cq, 0));
    expect_no_cq_event(end);
}

static const struct operation {
    const char *name;
    enum ibv_wr_opcode opcode;
} operations[] = {{"send", SEND}, {"send-imm", SEND_IMM}, {"write-imm", WRITE_IMM}};

static void check_solicited_only(enum ibv_wr_opcode opcode)
{
    struct end *end = CONNECT(.channel = true);

    arm_receiver(end, 1);
    deliver(end, opcode, 0);
    ON (B) {
        expect_received(end, 1, 64);
        expect_no_cq_event(end);
    }
    deliver(end, opcode, IBV_SEND_SOLICITED);
    ON (B)
        expect_cq_event(end, end->recv_cq);
}

CHECK(solicited, PAIR | RC | UC,
      "Armed for solicited only, a CQ stays quiet until a message with the solicited bit arrives.",
      NOTIFY, ROWS(operations))
{
    check_solicited_only(((const struct operation *)self.row)->opcode);
}

CHECK(solicited_datagram, PAIR | UD,
      "Armed for solicited only, a CQ stays quiet until a message with the solicited bit arrives.",
      NOTIFY)
{
    check_solicited_only(SEND);
}

CHECK(solicited_bulk, PAIR, "A long message keeps its solicited bit.", NOTIFY)
{
    struct end *end = CONNECT(.channel = true, .size = MIB);

    arm_receiver(end, 1);
    ON (B)
        post_recv(end, 1, 0, MIB);
    ON (A) {
        struct ibv_send_wr *wr = request(end, SEND, 1, 0, MIB);

        wr->send_flags |= IBV_SEND_SOLICITED;
        perform(end, wr);
    }
    ON (B)
        expect_cq_event(end, end->recv_cq);
}

CHECK(send_is_unsolicited, PAIR, "A successful send completion never counts as solicited.", NOTIFY)
{
    struct end *end = CONNECT(.channel = true);

    MUST(ibv_req_notify_cq(end->send_cq, 1));
    deliver(end, SEND, IBV_SEND_SOLICITED);
    expect_no_cq_event(end);
}

CHECK(arming_widens, PAIR, "Arming for any completion overrides an arming for solicited ones.",
      NOTIFY)
{
    struct end *end = CONNECT(.channel = true);

    arm_receiver(end, 1);
    arm_receiver(end, 0);
    deliver(end, SEND, 0);
    ON (B)
        expect_cq_event(end, end->recv_cq);
}

CHECK(two_cqs_on_a_channel, PAIR,
      "A channel carries the events of each of its CQs, and suits epoll.",
      MAN("ibv_create_comp_channel"))
{
    struct end *end = CONNECT(.channel = true);
    struct epoll_event watch = {.events = EPOLLIN};
    int epoll = epoll_create1(EPOLL_CLOEXEC);

    MUST_SYS(epoll_ctl(epoll, EPOLL_CTL_ADD, end->channel->fd, &watch));
    MUST(ibv_req_notify_cq(end->send_cq, 0));
    MUST(ibv_req_notify_cq(end->recv_cq, 0));
    post_recv(end, 1, 0, 64);
    barrier();
    post_op(end, SEND, 2, 64, 64);
    EXPECT_EQ(epoll_wait(epoll, &watch, 1, self.patience_ms), 1);
    expect_cq_event(end, take_cq_event(end) == end->send_cq ? end->recv_cq : end->send_cq);
    EXPECT_EQ(epoll_wait(epoll, &watch, 1, 0), 0);
}

/* The loop of the man page, with idle polls and pauses thrown in. */
static void sleep_for_receive(struct end *end, uint64_t id, uint32_t *random)
{
    struct ibv_wc wc;
    int polled = 0;

    for (uint32_t polls = random_below(random, 4); polls > 0 && !polled; polls--)
        polled = poll_once(end->recv_cq, &wc);
    while (!polled) {
        for (uint64_t until_us = now_us() + random_below(random, 20); now_us() < until_us;)
            continue;
        MUST(ibv_req_notify_cq(end->recv_cq, 0));
        if (poll_once(end->recv_cq, &wc))
            break;
        expect_cq_event(end, end->recv_cq);
        polled = random_below(random, 2) && poll_once(end->recv_cq, &wc);
    }
    expect_status(&wc, IBV_WC_SUCCESS, IBV_WC_SUCCESS);
    EXPECT_EQ(wc.wr_id, id);
}

CHECK(no_lost_wakeup, PAIR | RC | UD,
      "However arming, polling and sleeping interleave, a sleeper is woken for each message.", GET)
{
    struct end *end = CONNECT(.channel = true);
    uint32_t random = self.side;

    post_recv(end, 0, 0, 64);
    barrier();
    for (int round = 0; round < 2000; round++) {
        during("round %d", round);
        post_recv(end, round + 1, 0, 64);
        if (self.side == B)
            sleep_for_receive(end, round, &random);
        post_op(end, SEND, round, 64, 64);
        if (self.side == A)
            sleep_for_receive(end, round, &random);
        expect_sent(end, round);
    }
}

static const struct bulk {
    const char *name;
    enum ibv_wr_opcode opcode;
} bulks[] = {{"read", READ}, {"write", WRITE}};

CHECK(never_before_the_completion, PAIR,
      "The event for a transfer of 1 to 4 MiB comes only when its completion and data are there.",
      NOTIFY, ROWS(bulks))
{
    enum ibv_wr_opcode opcode = ((const struct bulk *)self.row)->opcode;
    struct end *end = CONNECT(.channel = true, .size = 4 * MIB);
    struct ibv_wc wc;

    if (self.side == (opcode == READ ? B : A))
        fill(end->buffer, end->size, 1);
    ON (A) {
        for (int round = 0; round < 8; round++) {
            size_t length = (round % 4 + 1) * MIB;

            during("%zu bytes", length);
            if (opcode == READ)
                memset(end->buffer, 0, length);
            MUST(ibv_req_notify_cq(end->send_cq, 0));
            post_op(end, opcode, round, 0, length);
            expect_cq_event(end, end->send_cq);
            EXPECT_EQ(poll_once(end->send_cq, &wc), 1);
            expect_status(&wc, IBV_WC_SUCCESS, IBV_WC_SUCCESS);
            expect_bytes(end->buffer, length, 1);
        }
        expect_no_cq_event(end);
    }
}

CHECK(blocking_get, PAIR, "ibv_get_cq_event sleeps until there is an event.", GET)
{
    struct end *end = CONNECT(.channel = true);

    post_recv(end, 1, 0, 64);
    arm_receiver(end, 0);
    if (self.side == A) {
        linger();
        raise_flag();
        perform_op(end, SEND, 0, 64);
    } else {
        EXPECT(take_cq_event(end) == end->recv_cq);
        EXPECT(flag_raised());
    }
}

CHECK(nonblocking_get, SOLO, "On a non-blocking descriptor with no event, a get is -1 with EAGAIN.",
      GET "; " MAN("ibv_get_async_event"))
{
    struct end *end = OPEN(.channel = true);
    struct ibv_async_event event;
    struct ibv_cq *cq;
    void *context;

    set_nonblocking(end->channel->fd);
    set_nonblocking(dev.context->async_fd);
    EXPECT_ERRNO(IF_MINUS(ibv_get_cq_event(end->channel, &cq, &context)), EAGAIN);
    EXPECT_ERRNO(IF_MINUS(ibv_get_async_event(dev.context, &event)), EAGAIN);
}

static void ignore_signal(int number)
{
    (void)number;
}

CHECK(interrupted_get, SOLO, "A signal handler without SA_RESTART ends a blocked get with EINTR.",
      RDMA_CORE("libibverbs/verbs.c and device.c, where each get is one read(2)"))
{
    struct end *end = OPEN(.channel = true);
    struct itimerval often = {.it_interval.tv_usec = 5000, .it_value.tv_usec = 5000};
    struct ibv_async_event event;
    struct ibv_cq *cq;
    void *context;

    MUST_SYS(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore_signal}, NULL));
    MUST_SYS(setitimer(ITIMER_REAL, &often, NULL));
    EXPECT_ERRNO(IF_MINUS(ibv_get_cq_event(end->channel, &cq, &context)), EINTR);
    EXPECT_ERRNO(IF_MINUS(ibv_get_async_event(dev.context, &event)), EINTR);
    MUST_SYS(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL));
}

static atomic_bool destroyed;

static void *destroy_cq(void *cq)
{
    MUST(ibv_destroy_cq(cq));
    destroyed = true;
    return NULL;
}

static void *destroy_qp(void *end)
{
    end_destroy_qp(end);
    destroyed = true;
    return NULL;
}

CHECK(destroy_waits_for_cq_ack, SOLO, "Destroying a CQ waits until its events are acknowledged.",
      GET)
{
    struct end *end = CONNECT(.channel = true);
    struct ibv_cq *cq;
    void *context;
    pthread_t thread;

    MUST(ibv_req_notify_cq(end->send_cq, 0));
    perform_op(end, WRITE, 0, 0);
    MUST_SYS(ibv_get_cq_event(end->channel, &cq, &context));
    end_destroy_qp(end);
    MUST(pthread_create(&thread, NULL, destroy_cq, cq));
    linger();
    EXPECT(!destroyed);
    ibv_ack_cq_events(cq, 1);
    MUST(pthread_join(thread, NULL));
}

/* Returns an end whose QP has an event waiting. */
static struct end *with_async_event(void)
{
    NEED_SQD();

    struct end *end = CONNECT();

    end->attr.en_sqd_async_notify = 1;
    MUST(try_modify(end, IBV_QPS_SQD, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
    EXPECT(readable(dev.context->async_fd, self.patience_ms));
    return end;
}

CHECK(destroy_waits_for_async_ack, SOLO, "Destroying a QP waits until its events are acknowledged.",
      MAN("ibv_get_async_event"))
{
    struct end *end = with_async_event();
    struct ibv_async_event event;
    pthread_t thread;

    MUST_SYS(ibv_get_async_event(dev.context, &event));
    MUST(pthread_create(&thread, NULL, destroy_qp, end));
    linger();
    EXPECT(!destroyed);
    ibv_ack_async_event(&event);
    MUST(pthread_join(thread, NULL));
}

CHECK(none_for_a_destroyed_qp, SOLO, "An event that nobody took is gone once its QP is destroyed.",
      MAN("ibv_get_async_event"))
{
    end_destroy_qp(with_async_event());
    expect_no_event();
}

CHECK(none_for_a_destroyed_cq, SOLO, "An event that nobody took is gone once its CQ is destroyed.",
      GET)
{
    struct end *end = CONNECT(.channel = true);

    MUST(ibv_req_notify_cq(end->send_cq, 0));
    perform_op(end, WRITE, 0, 0);
    EXPECT(readable(end->channel->fd, self.patience_ms));
    end_destroy_qp(end);
    MUST(ibv_destroy_cq(end->send_cq));
    expect_no_cq_event(end);
}
