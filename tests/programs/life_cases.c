/* life_cases CASE: QPs are reset, destroyed or failed while packets wait in a ring. */
#include "cases.h"
#include "duo.h"

#include <sys/resource.h>

enum { OLD = 'o', NEW = 'n', MANY = 1500 };

static struct end end;

static void send_byte(struct end *from, uint8_t value)
{
    struct request request = make_request(from, IBV_WR_SEND, 1);

    from->buffer[0] = value;
    if (from->qp->qp_type == IBV_QPT_UD) {
        request.wr.wr.ud.ah = ibv_create_ah(from->pd, &from->attr.ah_attr);
        request.wr.wr.ud.remote_qpn = from->peer.qpn;
        request.wr.wr.ud.remote_qkey = QKEY;
    }
    REQUIRE(!post(from, request));
}

static void reset_and_rejoin(struct end *what, struct card peer, bool posts_receive)
{
    REQUIRE(!move_to(what, IBV_QPS_RESET, 0));
    to_init(what);
    REQUIRE((!posts_receive || !post_receive(what, 64)) && !join(what, peer));
}

static enum ibv_qp_type type = IBV_QPT_RC;

/* The program's own thread must be first to run after the stop, so it stops itself. */
static void receive_after_reset(int line)
{
    open_end(&end, type, false);
    meet(line, &end);
    for (;;) {
        spin(&end);
        raise(SIGSTOP);
        reset_and_rejoin(&end, end.peer, true);
        wake(line);
        expect_success(&end);
        REQUIRE(end.buffer[type == IBV_QPT_UD ? 40 : 0] == NEW);
        reset_and_rejoin(&end, end.peer, false);
    }
}

static void await_stop(struct child child)
{
    int status;

    REQUIRE(waitpid(child.pid, &status, WUNTRACED) == child.pid && WIFSTOPPED(status));
}

static void old_request(void)
{
    struct child child = spawn(receive_after_reset);

    open_end(&end, type, false);
    meet(child.line, &end);
    for (int round = 0; round < 10; round++) {
        await_stop(child);
        reset_and_rejoin(&end, end.peer, false);
        send_byte(&end, OLD);
        reset_and_rejoin(&end, end.peer, false);
        resume(child);
        await(child.line);
        send_byte(&end, NEW);
        expect_success(&end);
    }
    await_stop(child);
    kill_and_reap(child);
}

static void old_datagram(void)
{
    type = IBV_QPT_UD;
    old_request();
}

static void serve_two(int line)
{
    struct end second;

    open_end(&end, IBV_QPT_RC, false);
    open_end(&second, IBV_QPT_RC, false);
    REQUIRE(!post_receive(&end, 64));
    meet(line, &end);
    tell(line, &second.card, sizeof(second.card));
    await(line);
}

/* The first QP's ACK must not complete a request to the second, which is not even connected. */
static void old_answer(void)
{
    struct child child = spawn(serve_two);
    struct card second;

    open_end(&end, IBV_QPT_RC, false);
    meet(child.line, &end);
    hear(child.line, &second, sizeof(second));
    stop(child);
    send_byte(&end, OLD);
    reset_and_rejoin(&end, second, false);
    send_byte(&end, NEW);
    resume(child);
    REQUIRE(await_completion(&end).status == IBV_WC_RETRY_EXC_ERR);
    wake(child.line);
    reap(child);
}

static void reregister(int line)
{
    open_end(&end, IBV_QPT_RC, false);
    meet(line, &end);
    exchange(line, &end);
    REQUIRE(!post_receive(&end, 8));
    spin(&end);
    in_step(line); /* the lease outlasts this, so the message stays in the ring */
    REQUIRE(!ibv_dereg_mr(end.mr));
    expect_success(&end);
    REQUIRE(end.buffer[0] == OLD);
    in_step(line);
}

/* A message that was sent before a deregistration has arrived before it. */
static void old_key(void)
{
    struct child child = spawn(reregister);

    open_end(&end, IBV_QPT_RC, false);
    meet(child.line, &end);
    exchange(child.line, &end);
    await(child.line);
    send_byte(&end, OLD);
    in_step(child.line);
    expect_success(&end);
    wake(child.line);
    reap(child);
}

/* Many QPs on one CQ, each connected to one of the other process's. */
static struct end *meet_many(int line, int count, bool posts_receives)
{
    struct end *ends = calloc(count, sizeof(*ends));

    REQUIRE(ends && (end.cq = ibv_create_cq(end.context, QUEUE_DEPTH * count, NULL, NULL, 0)));
    for (struct end *at = ends; at < ends + count; at++) {
        struct ibv_qp_init_attr request = qp_request(&end, IBV_QPT_RC);
        struct card peer;

        *at = end;
        REQUIRE((at->qp = ibv_create_qp(end.pd, &request)));
        at->card.qpn = at->qp->qp_num;
        to_init(at);
        tell(line, &at->card, sizeof(at->card));
        hear(line, &peer, sizeof(peer));
        REQUIRE((!posts_receives || !post_receive(at, 64)) && !join(at, peer));
    }
    in_step(line);
    return ends;
}

static enum ending { DESTROY, RESET, FAIL, EXIT } ending;

/* Each gets atomics, a READ and a SEND. All requests fit the ring, and their answers do not. */
enum { ASKED = 40, ATOMICS = 2, READ_SIZE = 8000 };

static int lines[2];

static void ask_and_stop(int line)
{
    open_end(&end, IBV_QPT_RC, false);

    struct end *ends = meet_many(lines[0], ASKED, false);

    await(line);
    for (struct end *at = ends; at < ends + ASKED; at++) {
        for (int i = 0; i < ATOMICS; i++)
            REQUIRE(!post(at, make_request(at, IBV_WR_ATOMIC_FETCH_AND_ADD, 8)));
        REQUIRE(!post(at, make_request(at, IBV_WR_RDMA_READ, READ_SIZE)));
        REQUIRE(!post(at, make_request(at, IBV_WR_SEND, 8)));
    }
    raise(SIGSTOP);
    for (int i = 0; i < ASKED * (ATOMICS + 2); i++)
        expect_success(ends);
    free(ends);
}

static void answer_and_end(int line)
{
    open_end(&end, IBV_QPT_RC, false);

    struct end *ends = meet_many(lines[1], ASKED, true);

    raise(SIGSTOP);
    for (int i = 0; i < ASKED; i++)
        expect_success(ends);
    for (struct end *at = ends; at < ends + ASKED && ending != EXIT; at++)
        REQUIRE(!(ending == DESTROY
                      ? ibv_destroy_qp(at->qp)
                      : move_to(at, ending == RESET ? IBV_QPS_RESET : IBV_QPS_ERR, 0)));
    free(ends);
    wake(line);
    if (ending != EXIT)
        pause();
}

/* What was executed succeeds, though its QP ends while the requester is stopped. */
static void owed_answers(enum ending how)
{
    ending = how;
    REQUIRE(!socketpair(AF_UNIX, SOCK_STREAM, 0, lines));

    struct child asker = spawn(ask_and_stop), answerer = spawn(answer_and_end);

    await_stop(answerer);
    wake(asker.line);
    await_stop(asker);
    resume(answerer);
    await(answerer.line);
    if (how == EXIT)
        reap(answerer);
    if (how == RESET)
        kill_and_reap(answerer);
    resume(asker);
    reap(asker);
    if (how == DESTROY || how == FAIL)
        kill_and_reap(answerer);
}

static void owed_at_destroy(void)
{
    owed_answers(DESTROY);
}

static void owed_at_reset_and_death(void)
{
    owed_answers(RESET);
}

static void owed_at_error(void)
{
    owed_answers(FAIL);
}

static void owed_at_exit(void)
{
    owed_answers(EXIT);
}

static void receive_and_stop(int line)
{
    struct ibv_wc wc;

    open_end(&end, IBV_QPT_RC, false);
    REQUIRE(!post_receive(&end, 64));
    meet(line, &end);
    spin(&end);
    wake(line);
    while (!ibv_poll_cq(end.cq, 1, &wc))
        continue;
    raise(SIGSTOP); /* its ACK still waits for a reply to travel with */
}

/* The receiver has seen the message, so a card would have had its ACK before the flush. */
static void flushed_after_delivery(void)
{
    for (int round = 0; round < 5; round++) {
        struct child child = spawn(receive_and_stop);

        open_end(&end, IBV_QPT_RC, false);
        meet(child.line, &end);
        await(child.line);
        send_byte(&end, NEW);
        await_stop(child);
        REQUIRE(!move_to(&end, IBV_QPS_ERR, 0));
        expect_success(&end);
        kill_and_reap(child);
    }
}

static void sink(int line)
{
    open_end(&end, IBV_QPT_RC, false);
    free(meet_many(line, MANY, true));
    await(line);
}

/* Most wait in line for the ring, and none may be forgotten there. */
static void blocked_qps(void)
{
    struct child child = spawn(sink);

    open_end(&end, IBV_QPT_RC, false);

    struct end *ends = meet_many(child.line, MANY, false);

    stop(child);
    for (int i = 0; i < MANY; i++)
        send_byte(&ends[i], NEW);
    spin(&end);
    resume(child);
    for (int i = 0; i < MANY; i++)
        expect_success(&end);
    wake(child.line);
    reap(child);
    free(ends);
}

/* Only holds its fabric. */
static void stay(void)
{
    open_end(&end, IBV_QPT_RC, false);
    puts("ready");
    fflush(stdout);
    pause();
}

enum { MOST_RANKS = 256 };

static int rank, ranks;
static struct card (*cards)[MOST_RANKS]; /* of rank i, for rank j */

static void be_rank(int line)
{
    static struct end ends[MOST_RANKS];

    /* Only its own line, as under a launcher. */
    for (int fd = STDERR_FILENO + 1; fd < line; fd++)
        close(fd);
    open_end(&end, IBV_QPT_RC, false);
    REQUIRE((end.cq = ibv_create_cq(end.context, 2 * ranks, NULL, NULL, 0)));
    for (int i = 0; i < ranks; i++) {
        struct ibv_qp_init_attr request = qp_request(&end, IBV_QPT_RC);

        ends[i] = end;
        REQUIRE((ends[i].qp = ibv_create_qp(end.pd, &request)));
        to_init(&ends[i]);
        REQUIRE(!post_receive(&ends[i], 64));
        cards[rank][i] = end.card;
        cards[rank][i].qpn = ends[i].qp->qp_num;
    }
    in_step(line);
    for (int i = 0; i < ranks; i++)
        REQUIRE(!join(&ends[i], cards[i][rank]));
    in_step(line);
    for (int i = 0; i < ranks; i++)
        send_byte(&ends[i], NEW);
    for (int done = 0; done < 2 * ranks; usleep(20000))
        for (struct ibv_wc wc; ibv_poll_cq(end.cq, 1, &wc) == 1; done++)
            REQUIRE(wc.status == IBV_WC_SUCCESS);
    in_step(line);
}

static void all_to_all(int count, rlim_t descriptors)
{
    struct child children[MOST_RANKS];

    ranks = count;
    cards = mmap(NULL, ranks * sizeof(*cards), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
                 -1, 0);
    REQUIRE(cards != MAP_FAILED && geteuid()); /* root has no such limit */
    REQUIRE(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){descriptors, descriptors}));
    for (rank = 0; rank < ranks; rank++)
        children[rank] = spawn(be_rank);
    for (int step = 0; step < 3; step++) {
        for (int i = 0; i < ranks; i++)
            await(children[i].line);
        for (int i = 0; i < ranks; i++)
            wake(children[i].line);
    }
    for (int i = 0; i < ranks; i++)
        reap(children[i]);
}

static void small_job(void)
{
    all_to_all(48, 192);
}

static void large_job(void)
{
    all_to_all(MOST_RANKS, 1024);
}

int main(int argc, char **argv)
{
    static const struct named_case cases[] = {
        CASE(old_request),
        CASE(old_datagram),
        CASE(old_answer),
        CASE(old_key),
        CASE(owed_at_destroy),
        CASE(owed_at_reset_and_death),
        CASE(owed_at_error),
        CASE(owed_at_exit),
        CASE(flushed_after_delivery),
        CASE(blocked_qps),
        CASE(small_job),
        CASE(large_job),
        CASE(stay),
        {0},
    };

    run_named_case(argc, argv, cases);
    return 0;
}
