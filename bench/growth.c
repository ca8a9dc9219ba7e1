/* How costs grow with the number of QPs, regions and processes. Run it under softhca. */
#include "base/clock.h"
#include "cli/bench/measure.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { ROUNDS = 9, PINGS = 20000, PAGE = 4096, MOST_RANKS = 64, RANK_MESSAGE = 65536 };

#define GIB ((size_t)1 << 30)

static double microseconds_since(uint64_t start)
{
    return (double)(clock_now() - start) / MICROSECOND;
}

/* A line of /proc/self/smaps_rollup, in bytes. */
static double memory_status(const char *label)
{
    FILE *file = fopen("/proc/self/smaps_rollup", "re");
    char line[256];
    double kibibytes = 0;

    require(file, "/proc/self/smaps_rollup");
    while (fgets(line, sizeof(line), file))
        if (strncmp(line, label, strlen(label)) == 0)
            kibibytes = strtod(line + strlen(label), NULL);
    fclose(file);
    return kibibytes * 1024;
}

/* Returns true in the child. */
static bool fork_child(void)
{
    fflush(stdout);

    pid_t child = fork();

    require(child >= 0, "fork");
    if (child == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return child == 0;
}

static void await_children(void)
{
    for (int status; wait(&status) > 0;)
        if (status != 0)
            exit(EXIT_FAILURE);
}

static void measure_opening(void)
{
    double *samples = map_memory(ROUNDS * sizeof(*samples), MAP_SHARED);

    for (int round = 0; round < ROUNDS; round++) {
        if (fork_child()) {
            uint64_t start = clock_now();

            endpoint_open(&(struct endpoint){0}, PAGE);
            samples[round] = microseconds_since(start);
            exit(EXIT_SUCCESS);
        }
        await_children();
    }
    printf("opening the device, with a PD, a CQ and an MR: %.2f ms\n",
           summarize(samples, ROUNDS).median / 1000);
}

struct all_to_all {
    pthread_barrier_t barrier;
    struct qp_address qps[MOST_RANKS][MOST_RANKS];
    double shared_bytes[MOST_RANKS];
};

static void run_rank(struct all_to_all *job, int rank, int ranks)
{
    struct ibv_qp *qps[MOST_RANKS];
    struct endpoint end = {0};
    double shared_before = memory_status("Pss_Shmem:");

    endpoint_open(&end, RANK_MESSAGE);
    for (int peer = 0; peer < ranks; peer++) {
        end.qp = qps[peer] = endpoint_create_qp(&end, end.cq, QUEUE_DEPTH);
        endpoint_post_receive(&end);
        job->qps[rank][peer] = address_of_qp(end.qp);
    }
    pthread_barrier_wait(&job->barrier);
    for (int peer = 0; peer < ranks; peer++)
        connect_qp(qps[peer], job->qps[peer][rank]);
    pthread_barrier_wait(&job->barrier);
    for (int peer = 0; peer < ranks; peer++) {
        end.qp = qps[peer];
        endpoint_post(&end, IBV_WR_SEND, RANK_MESSAGE);
    }
    while (end.sends_pending || end.arrivals < (unsigned)ranks) {
        endpoint_poll(&end);
        sched_yield();
    }
    /* Once all have finished, each page is shared out among those that map it. */
    pthread_barrier_wait(&job->barrier);
    job->shared_bytes[rank] = memory_status("Pss_Shmem:") - shared_before;
    pthread_barrier_wait(&job->barrier);
}

static void measure_all_to_all(int ranks)
{
    struct all_to_all *job = map_memory(sizeof(*job), MAP_SHARED);
    pthread_barrierattr_t shared;
    uint64_t start = clock_now();

    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&job->barrier, &shared, ranks);
    for (int rank = 0; rank < ranks; rank++) {
        if (fork_child()) {
            run_rank(job, rank, ranks);
            exit(EXIT_SUCCESS);
        }
    }
    await_children();
    printf("%d processes, 64 KiB all-to-all: %.2f s, at most %.2f MiB of shared memory each\n",
           ranks, microseconds_since(start) / 1e6,
           summarize(job->shared_bytes, ranks).maximum / (1 << 20));
}

static struct ibv_qp *add_connected_qp(struct endpoint *end, struct ibv_cq *cq)
{
    struct ibv_qp *qp = endpoint_create_qp(end, cq, 1);
    struct qp_address address = address_of_qp(qp);

    endpoint_swap(end, &address, sizeof(address));
    connect_qp(qp, address);
    return qp;
}

/* Queues come from memory that is resident already, and so do not count in what a QP costs. */
static struct {
    _Alignas(PAGE) uint8_t bytes[16 << 20];
    size_t used;
    struct ibv_pd *domain;
} queues;

static void *lend_queue(struct ibv_pd *pd, void *context, size_t size, size_t alignment,
                        uint64_t kind)
{
    (void)pd, (void)context, (void)kind;
    queues.used = ALIGN_UP(queues.used, alignment) + size;
    return queues.used <= sizeof(queues.bytes) ? queues.bytes + queues.used - size : NULL;
}

static void return_queue(struct ibv_pd *pd, void *context, void *bytes, uint64_t kind)
{
    (void)pd, (void)context, (void)bytes, (void)kind;
    queues.used = 0; /* all go together */
}

static void prepare_queues(const struct endpoint *end)
{
    memset(queues.bytes, 1, sizeof(queues.bytes));
    queues.domain = ibv_alloc_parent_domain(
        end->context,
        &(struct ibv_parent_domain_init_attr){.pd = end->pd,
                                              .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS,
                                              .alloc = lend_queue,
                                              .free = return_queue});
    require(queues.domain, "ibv_alloc_parent_domain");
}

static void *add_qp(struct endpoint *end)
{
    struct endpoint lending = *end;

    lending.pd = queues.domain;
    return add_connected_qp(&lending, end->cq);
}

static int remove_qp(void *qp)
{
    return ibv_destroy_qp(qp);
}

static void *add_region(struct endpoint *end)
{
    return register_memory(end, end->outbox, PAGE);
}

static int remove_region(void *mr)
{
    return ibv_dereg_mr(mr);
}

static const struct crowd {
    const char *name;
    unsigned count;
    void *(*add)(struct endpoint *end);
    int (*remove)(void *object);
} crowds[] = {
    {"idle connected QPs", 1000, add_qp, remove_qp},
    {"idle connected QPs", 10000, add_qp, remove_qp},
    {"MRs", 10000, add_region, remove_region},
    {"MRs", 100000, add_region, remove_region},
};

static struct latency ping(struct endpoint *end, unsigned count)
{
    return measure_latency(end, find_operation("send"), 8, count);
}

/* In a new pair of processes, so that no memory is left over from an earlier crowd. */
static void measure_crowd(struct endpoint *end, const struct crowd *crowd)
{
    void **objects = map_memory(crowd->count * sizeof(*objects), MAP_PRIVATE);
    double ratios[ROUNDS], bytes = 0;

    prepare_queues(end);
    memset(objects, 1, crowd->count * sizeof(*objects));
    for (int round = 0; round < ROUNDS; round++) {
        double alone = ping(end, PINGS).median, before = memory_status("Rss:");

        for (unsigned i = 0; i < crowd->count; i++)
            objects[i] = crowd->add(end);
        if (round == 0)
            bytes = (memory_status("Rss:") - before) / crowd->count;

        double crowded = ping(end, PINGS).median;

        ratios[round] = end->leads ? crowded / alone : 0;
        for (unsigned i = 0; i < crowd->count; i++)
            require_zero(crowd->remove(objects[i]), crowd->name);
    }
    if (end->leads)
        printf("beside %u %s: %.2f times the latency; %.0f bytes each\n", crowd->count, crowd->name,
               summarize(ratios, ROUNDS).median, bytes);
}

static void measure_registration(struct endpoint *end, void *memory)
{
    for (size_t size = PAGE; size <= GIB; size *= 64) {
        double samples[ROUNDS];

        for (int round = 0; round < ROUNDS; round++) {
            uint64_t start = clock_now();

            require_zero(ibv_dereg_mr(register_memory(end, memory, size)), "ibv_dereg_mr");
            samples[round] = microseconds_since(start);
        }
        printf("registering and deregistering %zu KiB: %.1f us\n", size >> 10,
               summarize(samples, ROUNDS).median);
    }
}

/* Pings for as long as a WRITE on another QP lasts. The follower stops at a non-zero byte. */
static void measure_beside_bulk(struct endpoint *end, uint8_t *memory)
{
    static double samples[1 << 20];
    struct endpoint bulk = {.outbox = memory, .mr = register_memory(end, memory, GIB)};
    unsigned count = 0;

    bulk.cq = ibv_create_cq(end->context, 1, NULL, NULL, 0);
    require(bulk.cq, "ibv_create_cq");
    bulk.qp = add_connected_qp(end, bulk.cq);
    bulk.peer_inbox.address = (uintptr_t)memory;
    bulk.peer_inbox.rkey = bulk.mr->rkey;
    endpoint_swap(end, &bulk.peer_inbox, sizeof(bulk.peer_inbox));
    if (!end->leads) {
        for (bool last = false; !last;) {
            endpoint_await_arrival(end);
            last = end->inbox[0];
            endpoint_post(end, IBV_WR_SEND, 8);
        }
        return;
    }

    uint64_t before = clock_now();

    endpoint_post(&bulk, IBV_WR_RDMA_WRITE, GIB);
    do {
        endpoint_poll(&bulk);
        end->outbox[0] = !bulk.sends_pending || count == ARRAY_SIZE(samples) - 1;
        endpoint_post(end, IBV_WR_SEND, 8);
        endpoint_await_arrival(end);
        samples[count++] = microseconds_since(before) / 2;
        before = clock_now();
    } while (!end->outbox[0]);

    struct latency latency = summarize(samples, count);

    printf("%u pings beside a 1 GiB WRITE: median %.1f us, 99%% %.1f us, maximum %.1f us\n", count,
           latency.median, latency.percentile_99, latency.maximum);
}

static void measure_large_region(struct endpoint *end)
{
    uint8_t *memory = map_memory(GIB, MAP_PRIVATE);

    if (end->leads)
        measure_registration(end, memory);
    measure_beside_bulk(end, memory);
}

int main(void)
{
    struct endpoint end;

    measure_opening();
    measure_all_to_all(6);
    measure_all_to_all(MOST_RANKS);
    prepare_operations();
    for (size_t i = 0; i <= ARRAY_SIZE(crowds); i++) {
        if (fork_child()) {
            endpoint_pair(&end, PAGE);
            if (i < ARRAY_SIZE(crowds))
                measure_crowd(&end, &crowds[i]);
            else
                measure_large_region(&end);
            endpoint_finish(&end);
            return EXIT_SUCCESS;
        }
        await_children();
    }
    return EXIT_SUCCESS;
}
