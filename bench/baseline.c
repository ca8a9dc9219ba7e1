/*
 * Ping-pongs with nothing but the kernel's mechanism, as peers for the benchmarks.
 * Prints the mean one-way time in microseconds; for memcpy, the time to copy 1 MiB.
 */
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MESSAGE_BYTES = 8, WARM_UP_ROUNDS = 1000, COPY_BYTES = 1 << 20 };

struct side {
    pid_t peer;
    int incoming, outgoing; /* eventfds */
};

struct mechanism {
    const char *name;
    void (*send)(const struct side *side, uint8_t round);
    void (*receive)(const struct side *side, uint8_t round);
};

/* At the same address in both processes. */
static volatile uint8_t inbox[MESSAGE_BYTES];

static void require(int holds, const char *what)
{
    if (!holds) {
        perror(what);
        exit(EXIT_FAILURE);
    }
}

/* The last byte goes last, as an RDMA WRITE must. */
static void write_to_peer(const struct side *side, uint8_t round)
{
    uint8_t message[MESSAGE_BYTES] = {[MESSAGE_BYTES - 1] = round};
    struct iovec local = {message, MESSAGE_BYTES};
    struct iovec remote[] = {
        {(void *)inbox, MESSAGE_BYTES - 1},
        {(void *)&inbox[MESSAGE_BYTES - 1], 1},
    };

    require(process_vm_writev(side->peer, &local, 1, remote, 2, 0) == MESSAGE_BYTES,
            "process_vm_writev");
}

static void spin_on_inbox(const struct side *side, uint8_t round)
{
    (void)side;
    while (inbox[MESSAGE_BYTES - 1] != round)
        continue;
}

static void signal_peer(const struct side *side, uint8_t round)
{
    (void)round;
    require(eventfd_write(side->outgoing, 1) == 0, "eventfd_write");
}

static void sleep_on_eventfd(const struct side *side, uint8_t round)
{
    eventfd_t count;

    (void)round;
    require(eventfd_read(side->incoming, &count) == 0, "eventfd_read");
}

static const struct mechanism mechanisms[] = {
    {"process_vm_writev", write_to_peer, spin_on_inbox},
    {"eventfd", signal_peer, sleep_on_eventfd},
    {0},
};

static void pin(const char *cpu)
{
    cpu_set_t set;

    CPU_ZERO(&set);
    CPU_SET(strtoul(cpu, NULL, 10), &set);
    require(sched_setaffinity(0, sizeof(set), &set) == 0, "sched_setaffinity");
}

static double now_microseconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static void answer(const struct mechanism *mechanism, const struct side *side, long rounds)
{
    for (long round = 1; round <= WARM_UP_ROUNDS + rounds; round++) {
        mechanism->receive(side, round);
        mechanism->send(side, round);
    }
}

static double measure(const struct mechanism *mechanism, const struct side *side, long rounds)
{
    double start = 0;

    for (long round = 1; round <= WARM_UP_ROUNDS + rounds; round++) {
        mechanism->send(side, round);
        mechanism->receive(side, round);
        if (round == WARM_UP_ROUNDS)
            start = now_microseconds();
    }
    return (now_microseconds() - start) / (double)rounds / 2;
}

static double measure_memcpy(long rounds)
{
    static _Alignas(4096) uint8_t from[COPY_BYTES], to[COPY_BYTES];
    double start = 0;

    memset(from, 1, sizeof(from));
    for (long round = 1; round <= WARM_UP_ROUNDS + rounds; round++) {
        memcpy(to, from, sizeof(to));
        __asm__ volatile("" : : "r"(to), "r"(from) : "memory"); /* so that each copy is made */
        if (round == WARM_UP_ROUNDS)
            start = now_microseconds();
    }
    return (now_microseconds() - start) / (double)rounds;
}

int main(int argc, char **argv)
{
    const struct mechanism *mechanism = mechanisms;
    long rounds = argc == 5 ? strtol(argv[2], NULL, 10) : 0;

    if (rounds > 0 && strcmp(argv[1], "memcpy") == 0) {
        pin(argv[4]);
        printf("%.4f\n", measure_memcpy(rounds));
        return EXIT_SUCCESS;
    }
    while (rounds > 0 && mechanism->name && strcmp(mechanism->name, argv[1]) != 0)
        mechanism++;
    if (rounds <= 0 || !mechanism->name) {
        fputs("usage: baseline process_vm_writev|eventfd|memcpy ROUNDS CPU CPU\n", stderr);
        return 2;
    }

    int to_child = eventfd(0, 0), to_parent = eventfd(0, 0);
    pid_t child = fork();

    require(to_child >= 0 && to_parent >= 0 && child >= 0, "starting the peer");
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        pin(argv[3]);
        answer(mechanism, &(struct side){getppid(), to_child, to_parent}, rounds);
        return EXIT_SUCCESS;
    }
    pin(argv[4]);
    printf("%.4f\n", measure(mechanism, &(struct side){child, to_parent, to_child}, rounds));
    waitpid(child, NULL, 0);
    return EXIT_SUCCESS;
}
