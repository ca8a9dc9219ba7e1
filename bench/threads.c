/*
 * threads own|domains|given|shared COUNT
 * Millions of 8-byte SENDs a second that COUNT threads move together. Run it under softhca.
 *
 *   own       each thread makes a CQ and a QP that is connected to itself
 *   domains   the same, in a thread domain of its own
 *   given     the main thread makes them
 *   shared    all threads use one CQ and one QP
 */
#include "base/clock.h"
#include "cli/bench/endpoint.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum mode { OWN, DOMAINS, GIVEN, SHARED, MODES };
enum { SIZE = 8, BATCH = 16, MOST_THREADS = QUEUE_DEPTH / BATCH, RUN_MICROSECONDS = 300000 };

static const char *const mode_names[MODES] = {"own", "domains", "given", "shared"};

struct worker {
    _Alignas(2 * CACHE_LINE) struct endpoint end;
    pthread_t thread;
    uint64_t messages;
    _Alignas(2 * CACHE_LINE) atomic_uint pending; /* completions of its batch; any thread polls */
};

static struct worker workers[MOST_THREADS];
static struct endpoint common;
static enum mode mode;
static pthread_barrier_t start;
static atomic_bool must_stop;

static struct ibv_pd *thread_domain(void)
{
    struct ibv_td *td = ibv_alloc_td(common.context, &(struct ibv_td_init_attr){0});

    require(td, "ibv_alloc_td");

    struct ibv_pd *pd = ibv_alloc_parent_domain(
        common.context, &(struct ibv_parent_domain_init_attr){.pd = common.pd, .td = td});

    require(pd, "ibv_alloc_parent_domain");
    return pd;
}

static struct endpoint make_objects(void)
{
    struct endpoint end = common;
    struct ibv_cq_init_attr_ex shape = {.cqe = 2 * QUEUE_DEPTH};

    if (mode == DOMAINS) {
        shape.parent_domain = end.pd = thread_domain();
        shape.comp_mask = IBV_CQ_INIT_ATTR_MASK_PD;
    }

    struct ibv_cq_ex *cq = ibv_create_cq_ex(end.context, &shape);

    require(cq, "ibv_create_cq_ex");
    end.cq = ibv_cq_ex_to_cq(cq);
    end.qp = endpoint_create_qp(&end, end.cq, QUEUE_DEPTH);
    connect_qp(end.qp, address_of_qp(end.qp));
    return end;
}

static void post_batch(struct worker *worker)
{
    size_t index = worker - workers;
    struct ibv_sge source = {(uintptr_t)common.outbox, SIZE, common.mr->lkey};
    struct ibv_sge target = {(uintptr_t)common.inbox + index * 2 * CACHE_LINE, SIZE, source.lkey};
    struct ibv_recv_wr receive = {.wr_id = index, .sg_list = &target, .num_sge = 1}, *bad_receive;
    struct ibv_send_wr send = {.wr_id = index,
                               .sg_list = &source,
                               .num_sge = 1,
                               .opcode = IBV_WR_SEND},
                       *bad_send;

    worker->pending = 2 * BATCH;
    for (int i = 0; i < BATCH; i++) {
        require_zero(ibv_post_recv(worker->end.qp, &receive, &bad_receive), "ibv_post_recv");
        require_zero(ibv_post_send(worker->end.qp, &send, &bad_send), "ibv_post_send");
    }
}

static void poll_once(struct ibv_cq *cq)
{
    struct ibv_wc completions[BATCH];
    unsigned counts[MOST_THREADS] = {0};
    int count = ibv_poll_cq(cq, BATCH, completions);

    require_zero(count < 0 ? EIO : 0, "ibv_poll_cq");
    for (int i = 0; i < count; i++) {
        if (completions[i].status != IBV_WC_SUCCESS)
            require_zero(EIO, ibv_wc_status_str(completions[i].status));
        counts[completions[i].wr_id]++;
    }
    for (int i = 0; count && i < MOST_THREADS; i++)
        if (counts[i])
            workers[i].pending -= counts[i];
}

static void *work(void *argument)
{
    struct worker *worker = argument;

    if (!worker->end.qp)
        worker->end = make_objects();
    pthread_barrier_wait(&start);
    for (; !must_stop; worker->messages += BATCH)
        for (post_batch(worker); worker->pending;)
            poll_once(worker->end.cq);
    return NULL;
}

int main(int argc, char **argv)
{
    long count = argc == 3 ? strtol(argv[2], NULL, 10) : 0;
    uint64_t messages = 0;

    while (count && mode < MODES && strcmp(mode_names[mode], argv[1]) != 0)
        mode++;
    if (count < 1 || count > MOST_THREADS || mode == MODES) {
        fprintf(stderr, "usage: threads own|domains|given|shared 1..%d\n", MOST_THREADS);
        return EXIT_FAILURE;
    }
    endpoint_open(&common, (size_t)MOST_THREADS * 2 * CACHE_LINE);
    pthread_barrier_init(&start, NULL, count + 1);
    for (int i = 0; i < count; i++) {
        if (mode == GIVEN || mode == SHARED)
            workers[i].end = mode == SHARED && i ? workers[0].end : make_objects();
        require_zero(pthread_create(&workers[i].thread, NULL, work, &workers[i]), "pthread_create");
    }
    pthread_barrier_wait(&start);

    uint64_t began = clock_now();

    usleep(RUN_MICROSECONDS);
    must_stop = true;
    for (int i = 0; i < count; i++) {
        pthread_join(workers[i].thread, NULL);
        messages += workers[i].messages;
    }
    printf("%f\n", (double)messages * MICROSECOND / (double)(clock_now() - began));
    return EXIT_SUCCESS;
}
