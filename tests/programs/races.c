/*
 * Races that the gallery lacks, and sound programs that look like races. A line that a finding must
 * name ends in a comment with a tag.
 */
#include "rig.h"

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/wait.h>

#define CASE(name) static __attribute__((noinline)) void name(void)

static struct end a, b;
static volatile uint8_t sink;

static void open_pair(struct end *one, struct end *other)
{
    open_end(one, IBV_QPT_RC, false);
    open_end(other, IBV_QPT_RC, false);
    REQUIRE(!join(one, other->card) && !join(other, one->card));
}

static void finish(struct end *end)
{
    REQUIRE(await_completion(end).status == IBV_WC_SUCCESS);
}

static void send_to_b(void)
{
    REQUIRE(!post(&a, make_request(&a, IBV_WR_SEND, 64)));
    finish(&a);
    finish(&b);
}

CASE(read_before_completion)
{
    REQUIRE(!post(&a, make_request(&a, IBV_WR_RDMA_READ, 64))); /* fetch */
    sink = a.buffer[0];                                         /* too early */
    finish(&a);
}

CASE(read_after_reposting)
{
    REQUIRE(!post_receive(&b, 64));
    send_to_b();
    REQUIRE(!post_receive(&b, 64)); /* repost */
    sink = b.buffer[0];             /* too late */
    send_to_b();
}

CASE(write_after_posting)
{
    REQUIRE(!post(&a, make_request(&a, IBV_WR_RDMA_WRITE, 4096))); /* source */
    a.buffer[0] = 1;                                               /* scribble */
    finish(&a);
}

CASE(inline_after_fetch)
{
    struct request send = make_request(&a, IBV_WR_RDMA_WRITE, 8);

    send.wr.send_flags |= IBV_SEND_INLINE | IBV_SEND_FENCE;
    send.wr.wr.rdma.remote_addr += 64;
    REQUIRE(!post(&a, make_request(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 8))); /* atomic */
    REQUIRE(!post(&a, send));                                             /* inline */
    finish(&a);
    finish(&a);
}

/* The peer has not waited for its turn. SQD stands for whatever delays a send. */
CASE(echo_after_reposting)
{
    REQUIRE(!post_receive(&a, 64) && !move_to(&b, IBV_QPS_SQD, 0));
    REQUIRE(!post_receive(&b, 64));                        /* repost */
    REQUIRE(!post(&b, make_request(&b, IBV_WR_SEND, 64))); /* echo */
    send_to_b();
    REQUIRE(!move_to(&b, IBV_QPS_RTS, 0));
    finish(&a);
    finish(&b);
}

/* For softhca explore. It takes one WRITE for done without its completion. */
CASE(hangs_on_the_eleventh)
{
    for (int i = 0; i < 16; i++) {
        a.buffer[0] = i;
        REQUIRE(!post(&a, make_request(&a, IBV_WR_RDMA_WRITE, 1)));
        if (i == 10) {
            struct ibv_wc wc;

            for (int polls = 0; polls < 1000; polls++)
                REQUIRE(ibv_poll_cq(b.cq, 1, &wc) == 0);
            if (__atomic_load_n(b.buffer, __ATOMIC_ACQUIRE) != i)
                pause();
        }
        finish(&a);
    }
}

/* Nothing but time has passed. */
CASE(never_signaled)
{
    struct request request = make_request(&a, IBV_WR_RDMA_WRITE, 8);

    request.wr.send_flags = 0;
    for (int i = 1; i <= 2; i++) {
        a.buffer[4] = i;
        REQUIRE(!post(&a, request));
        while (__atomic_load_n(&b.buffer[4], __ATOMIC_ACQUIRE) != i)
            usleep(100);
    }
}

/* For softhca explore. The SEND tells the peer that its buffer has been read. */
CASE(done_before_read)
{
    struct request done = make_request(&a, IBV_WR_SEND, 0);
    struct ibv_wc wc;

    b.buffer[100] = 1;
    REQUIRE(!post_receive(&b, 8) && !post(&a, make_request(&a, IBV_WR_RDMA_READ, 128)) &&
            !post(&a, done));
    while (!ibv_poll_cq(b.cq, 1, &wc))
        ;
    b.buffer[100] = 2;
    finish(&a);
    finish(&a);
    REQUIRE(a.buffer[100] == 1);
}

static atomic_bool is_noted;

static void *expect_note(void *end)
{
    finish(end);
    usleep(10000);
    REQUIRE(is_noted);
    return NULL;
}

/* For softhca explore. It notes a request only once that is posted. */
CASE(noted_after_posting)
{
    pthread_t thread;

    REQUIRE(!pthread_create(&thread, NULL, expect_note, &a));
    REQUIRE(!post(&a, make_request(&a, IBV_WR_RDMA_WRITE, 8)));
    is_noted = true;
    pthread_join(thread, NULL);
}

/* For softhca explore. The SEND has been waiting for this receive. */
CASE(receive_noted_after_posting)
{
    pthread_t thread;

    REQUIRE(!pthread_create(&thread, NULL, expect_note, &b));
    REQUIRE(!post(&a, make_request(&a, IBV_WR_SEND, 8)) && !post_receive(&b, 8));
    is_noted = true;
    pthread_join(thread, NULL);
}

/* For softhca explore. The sender's completion says nothing of the receiver's. */
CASE(expects_the_receive)
{
    struct ibv_wc wc;

    REQUIRE(!post_receive(&b, 8) && !post(&a, make_request(&a, IBV_WR_SEND, 8)));
    finish(&a);
    REQUIRE(ibv_poll_cq(b.cq, 1, &wc) == 1);
}

/* For softhca explore. What completes between the poll and the arming raises no event. */
CASE(arms_after_polling)
{
    struct ibv_wc wc;

    REQUIRE(!post(&a, make_request(&a, IBV_WR_SEND, 8)) && !ibv_poll_cq(a.cq, 1, &wc));
    REQUIRE(!post_receive(&b, 8) && !ibv_req_notify_cq(a.cq, 0));
    REQUIRE(poll(&(struct pollfd){a.channel->fd, POLLIN, 0}, 1, 1000) == 1);
}

static void strand_an_entry(void)
{
    REQUIRE(!post_receive(&b, 64)); /* stranded */
    REQUIRE(!post(&a, make_request(&a, IBV_WR_SEND, 64)));
    finish(&a);
    REQUIRE(!ibv_req_notify_cq(b.cq, 0)); /* arming */
}

CASE(asleep_in_epoll)
{
    struct epoll_event event = {.events = EPOLLIN};
    int set = epoll_create1(0);

    REQUIRE(!epoll_ctl(set, EPOLL_CTL_ADD, b.channel->fd, &event));
    strand_an_entry();
    epoll_wait(set, &event, 1, -1);
}

CASE(asleep_in_poll)
{
    strand_an_entry();
    poll(&(struct pollfd){b.channel->fd, POLLIN, 0}, 1, -1);
}

/* Has a child WRITE to b's buffer, by a QP of its own, when `go` is closed. */
static void start_writer(struct end *target, const int go[2], uint8_t value)
{
    struct card card;
    int line[2];

    REQUIRE(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, line));
    open_end(target, IBV_QPT_RC, false);
    REQUIRE(!ibv_dereg_mr(target->mr));
    target->buffer = b.buffer;
    target->card.address = b.card.address;
    register_buffer(target, target->pd, ALL_RIGHTS);
    if (fork()) {
        REQUIRE(read(line[0], &card, sizeof(card)) == sizeof(card) && !join(target, card));
        return;
    }
    close(go[1]);
    open_end(&a, IBV_QPT_RC, false);
    REQUIRE(!join(&a, target->card) && write(line[1], &a.card, sizeof(card)) == sizeof(card));
    a.buffer[0] = value;
    REQUIRE(read(go[0], &card, 1) == 0);
    for (int i = 0; i < 200; i++) {
        REQUIRE(!post(&a, make_request(&a, IBV_WR_RDMA_WRITE, 64))); /* writer */
        finish(&a);
    }
    close_end(&a);
    exit(0);
}

CASE(writers_in_two_processes)
{
    struct end targets[2];
    int go[2];

    REQUIRE(!pipe(go));
    start_writer(&targets[0], go, 1);
    start_writer(&targets[1], go, 2);
    close(go[1]);
    while (wait(NULL) > 0)
        ;
    close_end(&targets[0]);
    close_end(&targets[1]);
}

/* The reply shows that the unsignaled request has been sent. */
CASE(sound_acknowledgements)
{
    for (int i = 0; i < 100; i++) {
        struct request request = make_request(&a, IBV_WR_SEND, 64),
                       reply = make_request(&b, IBV_WR_SEND, 0);

        request.sge.addr += 64;
        request.wr.send_flags = i % 4 == 3 ? IBV_SEND_SIGNALED : 0;
        REQUIRE(!post_receive(&a, 64) && !post_receive(&b, 64));
        a.buffer[64] = i;
        REQUIRE(!post(&a, request));
        finish(&b);
        REQUIRE(b.buffer[0] == i && !post(&b, reply));
        finish(&b);
        finish(&a);
        if (request.wr.send_flags)
            finish(&a);
    }
}

/* A receive is always posted in the one buffer that both ends also send from, in turn. */
CASE(sound_turns)
{
    REQUIRE(!post_receive(&a, 64) && !post_receive(&b, 64));
    for (int i = 1; i <= 10; i++) {
        struct end *from = i % 2 ? &a : &b, *to = i % 2 ? &b : &a;

        from->buffer[0] = i;
        REQUIRE(!post(from, make_request(from, IBV_WR_SEND, 64)));
        finish(from);
        finish(to);
        REQUIRE(!post_receive(to, 64) && to->buffer[0] == i);
    }
}

/* The receive is still posted, but nobody will look at it. */
CASE(sound_teardown)
{
    REQUIRE(!post_receive(&b, 64) && !munmap(b.buffer, BUFFER_SIZE));
    REQUIRE(!post(&a, make_request(&a, IBV_WR_SEND, 64)));
    usleep(100000);
}

CASE(unmapped_while_posted)
{
    REQUIRE(!post_receive(&b, 64) && !munmap(b.buffer, BUFFER_SIZE));
    send_to_b();
}

/* What comes to the address of a posted buffer is the program's own. */
CASE(sound_new_mapping)
{
    REQUIRE(!post_receive(&b, 64) && !munmap(b.buffer, BUFFER_SIZE));
    REQUIRE(mmap(b.buffer, BUFFER_SIZE, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == b.buffer);
    sink = b.buffer[0] = 1;
    usleep(100000);
}

CASE(sound_other_page_unmapped)
{
    REQUIRE(!post_receive(&b, 64));
    REQUIRE(!munmap(b.buffer + BUFFER_SIZE - getpagesize(), getpagesize()));
    send_to_b();
    sink = b.buffer[0];
}

/* Only the adapter touches the word. */
CASE(sound_atomic_on_a_posted_buffer)
{
    REQUIRE(!post_receive(&b, 64) && !post(&a, make_request(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 8)));
    finish(&a);
}

static int results[100];

static void *take_completions(void *unused)
{
    for (int i = 0; i < 100; i++) {
        finish(&b);
        REQUIRE(results[i] == i && b.buffer[0] == i);
        REQUIRE(!post_receive(&b, 64) && !post(&b, make_request(&b, IBV_WR_SEND, 0)));
        finish(&b);
    }
    return unused;
}

/* Only the messages order the two threads. */
CASE(sound_threads)
{
    pthread_t thread;

    REQUIRE(!post_receive(&b, 64) && !pthread_create(&thread, NULL, take_completions, NULL));
    for (int i = 0; i < 100; i++) {
        struct request request = make_request(&a, IBV_WR_SEND, 64);

        request.sge.addr += 64;
        a.buffer[64] = results[i] = i;
        REQUIRE(!post_receive(&a, 64) && !post(&a, request));
        finish(&a);
        finish(&a);
    }
    pthread_join(thread, NULL);
}

static void *use_after_completion(void *unused)
{
    finish(&b);
    results[0]++;
    return unused;
}

/* A completion orders what came before the post, and nothing after it. */
CASE(thread_race)
{
    pthread_t thread;

    REQUIRE(!post_receive(&b, 64) && !pthread_create(&thread, NULL, use_after_completion, NULL));
    REQUIRE(!post(&a, make_request(&a, IBV_WR_SEND, 64)));
    results[0]++;
    pthread_join(thread, NULL);
    finish(&a);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
#define C(name) {#name, name}
        C(read_before_completion),
        C(read_after_reposting),
        C(write_after_posting),
        C(inline_after_fetch),
        C(asleep_in_epoll),
        C(asleep_in_poll),
        C(writers_in_two_processes),
        C(sound_acknowledgements),
        C(sound_threads),
        C(sound_teardown),
        C(unmapped_while_posted),
        C(never_signaled),
        C(done_before_read),
        C(noted_after_posting),
        C(receive_noted_after_posting),
        C(expects_the_receive),
        C(arms_after_polling),
        C(sound_turns),
        C(echo_after_reposting),
        C(hangs_on_the_eleventh),
        C(thread_race),
        C(sound_new_mapping),
        C(sound_other_page_unmapped),
        C(sound_atomic_on_a_posted_buffer),
    };

    for (size_t i = 0; argc == 2 && i < sizeof(cases) / sizeof(*cases); i++) {
        if (strcmp(argv[1], cases[i].name) == 0) {
            open_pair(&a, &b);
            cases[i].run();
            close_end(&a);
            close_end(&b);
            return 0;
        }
    }
    return 2;
}
