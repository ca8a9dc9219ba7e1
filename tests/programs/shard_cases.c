/* shard_cases CASE: threads get shards of their own, and no program can tell but by its speed. */
#include "cases.h"
#include "counters.h"
#include "duo.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/resource.h>

enum { STREAMS = 3, WINDOW = QUEUE_DEPTH / 2, GRH_SIZE = 40, PATIENCE = 100 };

/* Numbered messages in both directions. No side sends what the other has no receive for. */
struct stream {
    struct end end;
    struct ibv_ah *ah;
    uint32_t sent, completed;
    _Atomic uint32_t received;
    pthread_t thread;
};

static struct stream streams[STREAMS];
static enum ibv_qp_type type = IBV_QPT_RC;
static bool has_srqs;
static _Atomic uint32_t last_message; /* of every stream */

#define streams_for_each(stream)                                                                   \
    for (struct stream * (stream) = streams; (stream) < streams + STREAMS; (stream)++)

/* Each has a thread. */
static int count_shards(void)
{
    DIR *tasks = opendir("/proc/self/task");
    int count = 0;

    REQUIRE(tasks);
    for (struct dirent *task; (task = readdir(tasks));) {
        char path[300], name[32] = "";

        snprintf(path, sizeof(path), "/proc/self/task/%s/comm", task->d_name);

        int fd = open(path, O_RDONLY);

        count += fd >= 0 && read(fd, name, sizeof(name) - 1) > 0 && !strcmp(name, "softhca\n");
        REQUIRE(fd < 0 || !close(fd));
    }
    closedir(tasks);
    return count;
}

static void *open_stream(void *argument)
{
    struct stream *stream = argument;

    open_end(&stream->end, type, has_srqs);
    /* A packet that is lost, late or out of order must not be made good. */
    stream->end.attr.retry_cnt = stream->end.attr.rnr_retry = 0;
    return NULL;
}

/* The threads are all alive at once, so that no two have the same identity. */
static void in_threads(void *(*job)(void *))
{
    streams_for_each (stream)
        REQUIRE(!pthread_create(&stream->thread, NULL, job, stream));
}

static void join_threads(void)
{
    streams_for_each (stream)
        REQUIRE(!pthread_join(stream->thread, NULL));
}

static void open_in_own_threads(void)
{
    in_threads(open_stream);
    join_threads();
}

static void open_in_this_thread(void)
{
    streams_for_each (stream)
        open_stream(stream);
}

static void fill_receives(struct stream *stream)
{
    stream->sent = stream->completed = 0;
    stream->received = 0;
    for (int i = 0; i < QUEUE_DEPTH; i++)
        REQUIRE(!post_receive(&stream->end, GRH_SIZE + 8));
}

static void address(struct stream *stream)
{
    if (type == IBV_QPT_UD)
        REQUIRE((stream->ah = ibv_create_ah(stream->end.pd, &stream->end.attr.ah_attr)));
}

static void connect_to(struct stream *stream, struct card peer)
{
    struct end *end = &stream->end;

    if (type != IBV_QPT_UC) {
        REQUIRE(!join(end, peer));
    } else {
        end->attr.dest_qp_num = peer.qpn;
        end->attr.ah_attr.grh.dgid = peer.gid;
        REQUIRE(!move_to(end, IBV_QPS_RTR,
                         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN));
        REQUIRE(!move_to(end, IBV_QPS_RTS, IBV_QP_SQ_PSN));
    }
    address(stream);
}

static void connect_streams(int line)
{
    streams_for_each (stream) {
        struct card peer;

        fill_receives(stream);
        tell(line, &stream->end.card, sizeof(peer));
        hear(line, &peer, sizeof(peer));
        connect_to(stream, peer);
    }
    in_step(line);
}

static void send_next(struct stream *stream)
{
    struct request request = make_request(&stream->end, IBV_WR_SEND_WITH_IMM, 8);

    request.sge.addr += BUFFER_SIZE / 2;
    request.wr.imm_data = stream->sent++;
    if (stream->ah) {
        request.wr.wr.ud.ah = stream->ah;
        request.wr.wr.ud.remote_qpn = stream->end.peer.qpn;
        request.wr.wr.ud.remote_qkey = QKEY;
    }
    REQUIRE(!post(&stream->end, request));
}

/* Returns whether there is more to do. */
static bool advance(struct stream *stream)
{
    uint32_t last = last_message;
    struct ibv_wc wc;

    while (stream->sent < last && stream->sent < stream->received + WINDOW &&
           stream->sent < stream->completed + WINDOW)
        send_next(stream);
    if (ibv_poll_cq(stream->end.cq, 1, &wc)) {
        if (wc.status)
            fprintf(stderr, "%s\n", ibv_wc_status_str(wc.status));
        REQUIRE(wc.status == IBV_WC_SUCCESS);
        if (wc.opcode == IBV_WC_RECV)
            REQUIRE(!post_receive(&stream->end, GRH_SIZE + 8) && wc.imm_data == stream->received++);
        else
            stream->completed++;
    }
    return stream->received < last || stream->completed < last;
}

static void *run_stream(void *stream)
{
    while (advance(stream))
        continue;
    return NULL;
}

static void start_streams(void)
{
    last_message = UINT32_MAX;
    in_threads(run_stream);
}

static void await_messages(uint32_t count)
{
    streams_for_each (stream)
        for (uint32_t start = stream->received; stream->received - start < count;)
            usleep(200);
}

/* Both sides call it. The streams pause, so that the sides can agree on a last message. */
static void end_streams(int line)
{
    uint32_t ours = 0, theirs;

    last_message = 0;
    join_threads();
    streams_for_each (stream)
        ours = stream->sent > ours ? stream->sent : ours;
    tell(line, &ours, sizeof(ours));
    hear(line, &theirs, sizeof(theirs));
    last_message = ours > theirs ? ours : theirs;
    in_threads(run_stream);
    join_threads();
    in_step(line);
}

static void run_briefly(int line)
{
    start_streams();
    await_messages(50);
    in_step(line);
    end_streams(line);
}

static void close_streams(void)
{
    streams_for_each (stream) {
        REQUIRE(!stream->ah || !ibv_destroy_ah(stream->ah));
        close_end(&stream->end);
    }
}

static struct child other;

static void on_both_sides(void (*side)(int line))
{
    alarm(PATIENCE);
    other = spawn(side);
    side(other.line);
    reap(other);
}

static void one_thread(void)
{
    open_in_this_thread();
    streams_for_each (stream) {
        fill_receives(stream);
        connect_to(stream, stream->end.card);
    }
    last_message = 5000;
    for (bool is_busy = true; is_busy;) {
        is_busy = false;
        streams_for_each (stream)
            is_busy |= advance(stream);
    }
    REQUIRE(count_shards() == 1 && !counter(moved_qps));
}

static void use_own_queues(int line)
{
    open_in_own_threads();
    REQUIRE(count_shards() == STREAMS);
    connect_streams(line);
    run_briefly(line);
    REQUIRE(!counter(moved_qps));
    close_streams();
}

static void own_queues(void)
{
    on_both_sides(use_own_queues);
}

static void thread_domains(void)
{
    struct end end;

    open_end(&end, IBV_QPT_RC, false);
    for (int shards = 2; shards <= 3; shards++) {
        struct ibv_td *td = ibv_alloc_td(end.context, &(struct ibv_td_init_attr){0});
        struct ibv_pd *pd = ibv_alloc_parent_domain(
            end.context, &(struct ibv_parent_domain_init_attr){.pd = end.pd, .td = td});

        for (int i = 0; i < 2; i++) {
            REQUIRE(td && pd && (end.cq = ibv_create_cq(end.context, 1, NULL, NULL, 0)));

            struct ibv_qp_init_attr request = qp_request(&end, IBV_QPT_RC);

            REQUIRE(ibv_create_qp(pd, &request) && count_shards() == shards);
        }
    }
}

/* On each side, all the streams but one have to leave. */
enum { MOVES = 2 * (STREAMS - 1) };

static void await_following(long moves, bool stops_other)
{
    for (long detours = -1; counter(moved_qps) < moves || detours != counter(detoured_packets);) {
        detours = counter(detoured_packets);
        if (stops_other) {
            stop(other);
            usleep(10000); /* longer than the QPs' timeout */
            resume(other);
        }
        await_messages(20);
    }
}

static void use_given_queues(int line)
{
    open_in_this_thread();
    connect_streams(line);
    start_streams();
    await_following(MOVES, false);
    in_step(line);
    end_streams(line);
    REQUIRE(count_shards() >= STREAMS);

    /* Their next life starts on the shard that they have moved to. */
    streams_for_each (stream) {
        REQUIRE(!move_to(&stream->end, IBV_QPS_RESET, 0));
        to_init(&stream->end);
        REQUIRE(!stream->ah || !ibv_destroy_ah(stream->ah));
    }
    if (!has_srqs) {
        in_step(line);
        connect_streams(line);
        run_briefly(line);
        close_streams();
    }
}

static void given_rc(void)
{
    on_both_sides(use_given_queues);
}

static void given_uc(void)
{
    type = IBV_QPT_UC;
    given_rc();
}

static void given_ud(void)
{
    type = IBV_QPT_UD;
    given_rc();
}

static void given_srqs(void)
{
    has_srqs = true;
    given_rc();
}

static void move_again_and_again(int line)
{
    for (int round = 0; round < 5; round++) {
        open_in_this_thread();

        long moves = counter(moved_qps) + MOVES;

        connect_streams(line);
        start_streams();
        if (other.pid)
            await_following(moves, true);
        in_step(line);
        end_streams(line);
        close_streams();
    }
}

static void moves_with_a_stopped_peer(void)
{
    on_both_sides(move_again_and_again);
}

static void run_to_selves(void)
{
    last_message = 0;
    streams_for_each (stream)
        last_message = stream->sent + 100 > last_message ? stream->sent + 100 : last_message;
    in_threads(run_stream);
    join_threads();
}

static void connect_own_to_selves(void)
{
    open_in_own_threads();
    REQUIRE(count_shards() == STREAMS);
    streams_for_each (stream) {
        fill_receives(stream);
        connect_to(stream, stream->end.card);
    }
}

/* One more QP, connected to itself, while the streams of all shards run. */
static struct end add_qp(struct ibv_cq *send_cq, struct ibv_cq *receive_cq, struct ibv_srq *srq)
{
    struct end end = streams[0].end;
    struct ibv_qp_init_attr request = {.send_cq = send_cq,
                                       .recv_cq = receive_cq,
                                       .srq = end.srq = srq,
                                       .cap = {1, 1, 1, 1, 0},
                                       .qp_type = IBV_QPT_RC};

    REQUIRE((end.qp = ibv_create_qp(end.pd, &request)));
    to_init(&end);
    end.card.qpn = end.qp->qp_num;
    REQUIRE(!join(&end, end.card));
    return end;
}

static void send_to_self(struct end *end)
{
    struct end receiver = *end;

    end->cq = end->qp->send_cq;
    receiver.cq = end->qp->recv_cq;
    REQUIRE((end->srq || !post_receive(end, 8)) && !post(end, make_request(end, IBV_WR_SEND, 8)));
    REQUIRE(await_completion(&receiver).qp_num == end->qp->qp_num);
    expect_success(end);
}

static void *poll_in_vain(void *stream)
{
    while (last_message)
        REQUIRE(!ibv_poll_cq(((struct stream *)stream)->end.cq, 0, NULL));
    return NULL;
}

static void joined_by(bool is_srq)
{
    has_srqs = is_srq;
    connect_own_to_selves();
    run_to_selves();
    in_threads(poll_in_vain);

    struct end end = is_srq ? add_qp(streams[1].end.cq, streams[1].end.cq, streams[2].end.srq)
                            : add_qp(streams[1].end.cq, streams[2].end.cq, NULL);

    send_to_self(&end);
    last_message = 0;
    join_threads();
    if (is_srq)
        REQUIRE(!post_receive(&streams[2].end, GRH_SIZE + 8));
    run_to_selves();
}

static void joined_by_cqs(void)
{
    joined_by(false);
}

static void joined_by_an_srq(void)
{
    joined_by(true);
}

/* The window is bound on one shard, used on another, and unbound on a third. */
static void a_window(void)
{
    connect_own_to_selves();

    struct end *first = &streams[0].end, ends[STREAMS];
    struct ibv_mr *mr =
        ibv_reg_mr(first->pd, first->buffer, BUFFER_SIZE, ALL_RIGHTS | IBV_ACCESS_MW_BIND);

    for (int i = 0; i < STREAMS; i++) {
        ends[i] = add_qp(streams[i].end.cq, streams[i].end.cq, NULL);
        ends[i].cq = streams[i].end.cq;
    }

    struct ibv_mw *window = ibv_alloc_mw(first->pd, IBV_MW_TYPE_1);
    struct ibv_mw_bind bind = {.send_flags = IBV_SEND_SIGNALED,
                               .bind_info = {mr, first->card.address + 64, 8, ALL_RIGHTS & ~1}};

    REQUIRE(mr && window && !ibv_bind_mw(ends[0].qp, window, &bind));
    expect_success(&ends[0]);
    ends[1].peer = (struct card){.rkey = window->rkey, .address = bind.bind_info.addr};
    REQUIRE(!post(&ends[1], make_request(&ends[1], IBV_WR_RDMA_WRITE, 8)));
    expect_success(&ends[1]);
    bind.bind_info.length = 0;
    REQUIRE(!ibv_bind_mw(ends[2].qp, window, &bind));
    expect_success(&ends[2]);
    REQUIRE(!post(&ends[1], make_request(&ends[1], IBV_WR_RDMA_WRITE, 8)));
    REQUIRE(await_completion(&ends[1]).status != IBV_WC_SUCCESS);
    run_to_selves();
}

/* The sender is on one shard, the receive QP on the first, and its SRQ's CQ on a third. */
static void xrc(void)
{
    connect_own_to_selves();

    struct end sender = streams[1].end, receiver = streams[2].end;
    struct ibv_xrcd *domain = ibv_open_xrcd(
        receiver.context, &(struct ibv_xrcd_init_attr){
                              IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT});
    struct ibv_qp_init_attr sending = qp_request(&sender, IBV_QPT_XRC_SEND);
    struct request request = make_request(&sender, IBV_WR_SEND, 8);

    REQUIRE(domain && (sender.qp = ibv_create_qp(sender.pd, &sending)));
    receiver.qp = ibv_create_qp_ex(receiver.context,
                                   &(struct ibv_qp_init_attr_ex){.qp_type = IBV_QPT_XRC_RECV,
                                                                 .comp_mask = IBV_QP_INIT_ATTR_XRCD,
                                                                 .xrcd = domain});
    receiver.srq = ibv_create_srq_ex(
        receiver.context,
        &(struct ibv_srq_init_attr_ex){.attr = {1, 1, 0},
                                       .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                                    IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                                       .srq_type = IBV_SRQT_XRC,
                                       .pd = receiver.pd,
                                       .xrcd = domain,
                                       .cq = receiver.cq});
    REQUIRE(receiver.qp && receiver.srq);
    REQUIRE(!ibv_get_srq_num(receiver.srq, &request.wr.qp_type.xrc.remote_srqn));
    to_init(&sender);
    to_init(&receiver);
    sender.card.qpn = sender.qp->qp_num;
    receiver.card.qpn = receiver.qp->qp_num;
    REQUIRE(!join(&sender, receiver.card) && !join(&receiver, sender.card));
    REQUIRE(!post_receive(&receiver, 8) && !post(&sender, request));
    expect_success(&receiver);
    expect_success(&sender);
    run_to_selves();
}

static void *take_three_datagrams(void *argument)
{
    struct stream *stream = argument;

    send_next(stream);
    for (int i = 0; i < 1 + STREAMS; i++)
        expect_success(&stream->end);
    return NULL;
}

static void multicast(void)
{
    union ibv_gid group = {.raw = {[10] = 0xff, 0xff, 239, 1, 2, 3}};

    type = IBV_QPT_UD;
    open_in_own_threads();
    streams_for_each (stream) {
        fill_receives(stream);
        connect_to(stream, (struct card){.gid = group, .qpn = 0xffffff});
        REQUIRE(!ibv_attach_mcast(stream->end.qp, &group, 0));
    }
    in_threads(take_three_datagrams);
    join_threads();
}

static void *write_until_refused(void *argument)
{
    struct stream *stream = argument;
    struct ibv_wc wc;

    do {
        memset(stream->end.buffer, 1, 8);
        REQUIRE(!post(&stream->end, make_request(&stream->end, IBV_WR_RDMA_WRITE, 8)));
        while (!ibv_poll_cq(stream->end.cq, 1, &wc))
            continue;
        stream->received++;
    } while (wc.status == IBV_WC_SUCCESS);
    REQUIRE(wc.status == IBV_WC_WR_FLUSH_ERR); /* it is its own responder, which fails first */
    return NULL;
}

/* Every shard writes through a key of its own, which yet another thread takes away. */
static void deregistration(void)
{
    static uint64_t targets[STREAMS];
    struct ibv_mr *regions[STREAMS];

    open_in_own_threads();
    for (int i = 0; i < STREAMS; i++) {
        struct end *end = &streams[i].end;

        REQUIRE((regions[i] = ibv_reg_mr(end->pd, &targets[i], sizeof(*targets), ALL_RIGHTS)));
        end->card.rkey = regions[i]->rkey;
        end->card.address = (uintptr_t)&targets[i];
        connect_to(&streams[i], end->card);
    }
    in_threads(write_until_refused);
    await_messages(2000);
    for (int i = 0; i < STREAMS; i++) {
        REQUIRE(!ibv_dereg_mr(regions[i]) && targets[i]);
        targets[i] = 0;
    }
    join_threads();
    REQUIRE(is_all(targets, sizeof(targets), 0));
}

static void *raise_events(void *argument)
{
    struct end *end = &((struct stream *)argument)->end;
    struct ibv_qp_init_attr request;

    REQUIRE((end->cq = ibv_create_cq(end->context, 2, NULL, end->channel, 0)));
    request = qp_request(end, IBV_QPT_RC);
    REQUIRE((end->qp = ibv_create_qp(end->pd, &request)));
    to_init(end);
    REQUIRE(!move_to(end, IBV_QPS_ERR, 0));
    for (int i = 0; i < 500; i++) {
        REQUIRE(!ibv_req_notify_cq(end->cq, 0) && !post_receive(end, 8));
        REQUIRE(await_completion(end).status == IBV_WC_WR_FLUSH_ERR);
    }
    return NULL;
}

static void one_channel(void)
{
    struct end first;

    open_end(&first, IBV_QPT_RC, false);
    streams_for_each (stream)
        stream->end = first;
    in_threads(raise_events);
    for (int i = 0; i < 500 * STREAMS; i++) {
        struct ibv_cq *cq;

        REQUIRE(!ibv_get_cq_event(first.channel, &cq, &(void *){NULL}));
        ibv_ack_cq_events(cq, 1);
    }
    join_threads();
    REQUIRE(count_shards() == 1 + STREAMS);
    REQUIRE(!poll(&(struct pollfd){first.channel->fd, POLLIN, 0}, 1, 0));
}

static void start_afresh(int line)
{
    (void)line;
    streams_for_each (stream)
        REQUIRE(post_receive(&stream->end, 8) == EIO && !ibv_destroy_qp(stream->end.qp));
    connect_own_to_selves();
    run_to_selves();
}

static void forks(void)
{
    connect_own_to_selves();
    start_streams();
    await_messages(1); /* a thread that is starting may hold a sanitizer's locks */
    for (int i = 0; i < 3; i++)
        reap(spawn(start_afresh));
    await_messages(10);
    last_message = 0;
    join_threads();
}

static void few_descriptors(void)
{
    REQUIRE(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}));
    open_stream(streams);

    struct ibv_qp_init_attr request;
    struct end end = streams[0].end;

    for (int i = 0; i < 40; i++) {
        struct ibv_td *td = ibv_alloc_td(end.context, &(struct ibv_td_init_attr){0});
        struct ibv_pd *pd = ibv_alloc_parent_domain(
            end.context, &(struct ibv_parent_domain_init_attr){.pd = end.pd, .td = td});

        REQUIRE(td && pd && (end.cq = ibv_create_cq(end.context, 1, NULL, NULL, 0)));
        request = qp_request(&end, IBV_QPT_RC);
        REQUIRE(ibv_create_qp(pd, &request));
    }
    REQUIRE(count_shards() == 4);
}

static void *write_until_told(void *argument)
{
    struct stream *stream = argument;

    while (last_message && !stream->completed) {
        REQUIRE(!post(&stream->end, make_request(&stream->end, IBV_WR_RDMA_WRITE, 0)));
        stream->completed = await_completion(&stream->end).status != IBV_WC_SUCCESS;
        stream->received++;
    }
    if (stream->completed)
        dprintf(STDOUT_FILENO, "failed\n");
    return NULL;
}

/* Says when its streams run, and when one of them fails. */
static void until_input_ends(void)
{
    connect_own_to_selves();
    last_message = 1;
    in_threads(write_until_told);
    await_messages(1);
    dprintf(STDOUT_FILENO, "running\n");
    REQUIRE(read(STDIN_FILENO, &(char){0}, 1) == 0);
    last_message = 0;
    join_threads();
}

int main(int argc, char **argv)
{
    static const struct named_case cases[] = {
        CASE(one_thread),
        CASE(own_queues),
        CASE(thread_domains),
        CASE(given_rc),
        CASE(given_uc),
        CASE(given_ud),
        CASE(given_srqs),
        CASE(moves_with_a_stopped_peer),
        CASE(joined_by_cqs),
        CASE(joined_by_an_srq),
        CASE(a_window),
        CASE(xrc),
        CASE(multicast),
        CASE(deregistration),
        CASE(one_channel),
        CASE(forks),
        CASE(few_descriptors),
        CASE(until_input_ends),
        {0},
    };

    run_named_case(argc, argv, cases);
    return 0;
}
