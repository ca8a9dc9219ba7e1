/*
 * patterns write-ping-pong | late-write | send-latency IDLE_PEERS | empty-poll IDLE_PEERS
 * Times, in microseconds, of what programs often do and perftest does not. Run it under softhca.
 */
#include "base/clock.h"
#include "cli/bench/measure.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

enum { SIZE = 8, ROOM = 4096, PINGS = 100000, POLLS = 2000000, LATE_WRITES = 500 };

/* Long enough for the adapter to rely on the polling. */
#define POLLING_TIME (10 * MILLISECOND)

/* Memory of both sides, for signals that must not go through the adapter. */
static struct {
    _Atomic uint8_t stops, arrivals;
    _Atomic uint64_t arrived_at;
} * late;

/* A process that exchanges one message with us, and then sleeps until we end. */
static void add_idle_peer(const struct endpoint *ours)
{
    struct endpoint end = *ours;
    int sockets[2];

    require(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0, "socketpair");

    pid_t child = fork();

    require(child >= 0, "fork");
    if (!child) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        endpoint_open(&end, ROOM);
    }
    end.socket = sockets[!child];
    end.qp = endpoint_create_qp(&end, end.cq, 1);
    endpoint_post_receive(&end);

    struct qp_address address = address_of_qp(end.qp);

    endpoint_swap(&end, &address, sizeof(address));
    connect_qp(end.qp, address);
    endpoint_meet(&end);
    endpoint_post(&end, IBV_WR_SEND, SIZE);
    endpoint_await_arrival(&end);
    endpoint_await_sends(&end);
    endpoint_meet(&end);
    if (!child)
        for (;;)
            pause();
    close(sockets[0]);
    close(sockets[1]);
}

static double write_ping_pong(struct endpoint *end)
{
    return measure_latency(end, find_operation("write"), SIZE, PINGS).average;
}

static double send_latency(struct endpoint *end)
{
    return measure_latency(end, find_operation("send"), SIZE, PINGS).average;
}

static double empty_poll(struct endpoint *end)
{
    uint64_t start = clock_now();

    for (int i = 0; end->leads && i < POLLS; i++)
        endpoint_poll(end);
    return (double)(clock_now() - start) / MICROSECOND / POLLS;
}

static void await_late_write(struct endpoint *end, uint8_t round)
{
    for (uint64_t until = clock_now() + POLLING_TIME; clock_now() < until;)
        endpoint_poll(end);
    late->stops = round;
    while (atomic_load((_Atomic uint8_t *)&end->inbox[ROOM - 1]) != round)
        continue;
    late->arrived_at = clock_now();
    late->arrivals = round;
}

/* The WRITE follows a SEND, which it may not overtake. So the target's side must act. */
static double time_late_write(struct endpoint *end, uint8_t round)
{
    while (late->stops != round)
        endpoint_poll(end);
    memset(end->outbox, round, SIZE);

    uint64_t start = clock_now();

    endpoint_post(end, IBV_WR_SEND, SIZE);
    endpoint_post(end, IBV_WR_RDMA_WRITE, SIZE);
    while (late->arrivals != round)
        continue;
    return (double)(late->arrived_at - start) / MICROSECOND;
}

/* The 99th percentile for a WRITE whose target has just stopped polling. Its sender never polls. */
static double late_write(struct endpoint *end)
{
    double samples[LATE_WRITES] = {0};

    end->peer_inbox.address += ROOM - SIZE; /* clear of the SENDs */
    for (int round = 1; round <= LATE_WRITES; round++)
        if (end->leads)
            samples[round - 1] = time_late_write(end, round);
        else
            await_late_write(end, round);
    return summarize(samples, LATE_WRITES).percentile_99;
}

static const struct pattern {
    const char *name;
    double (*measure)(struct endpoint *end);
} patterns[] = {
    {"write-ping-pong", write_ping_pong},
    {"late-write", late_write},
    {"send-latency", send_latency},
    {"empty-poll", empty_poll},
};

int main(int argc, char **argv)
{
    const struct pattern *pattern = NULL;
    struct endpoint end;

    for (size_t i = 0; argc > 1 && i < ARRAY_SIZE(patterns); i++)
        if (strcmp(argv[1], patterns[i].name) == 0)
            pattern = &patterns[i];
    if (!pattern) {
        fputs("usage: patterns write-ping-pong|late-write|send-latency|empty-poll [IDLE_PEERS]\n",
              stderr);
        return EXIT_FAILURE;
    }
    late = map_memory(sizeof(*late), MAP_SHARED);
    prepare_operations();
    endpoint_pair(&end, ROOM);
    for (long peers = argc > 2 ? strtol(argv[2], NULL, 10) : 0; peers > 0; peers--)
        add_idle_peer(&end);
    endpoint_meet(&end);

    double figure = pattern->measure(&end);

    endpoint_finish(&end);
    printf("%f\n", figure);
    return EXIT_SUCCESS;
}
