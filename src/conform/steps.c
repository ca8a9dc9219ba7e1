/* How the processes of a check take turns, signal each other and wait. */
#include "conform/board.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

void barrier(void)
{
    pthread_barrier_wait(&board->barrier);
}

bool step_begin(enum side who, const char *file, int line)
{
    board->processes[self.side].file = file;
    board->processes[self.side].line = line;
    barrier();
    return self.side == who || step_end();
}

bool step_end(void)
{
    barrier();
    return false;
}

void share(enum side from, void *value, size_t size)
{
    EXPECT_LE(size, sizeof(board->mailbox));
    if (self.side == from)
        memcpy(board->mailbox, value, size);
    barrier();
    if (self.side != from)
        memcpy(value, board->mailbox, size);
    barrier();
}

void raise_flag(void)
{
    board->flag = true;
}

bool flag_raised(void)
{
    return board->flag;
}

void stop_process(enum side who)
{
    board->processes[who].stopped = false;
    MUST_SYS(kill(board->processes[who].pid, SIGSTOP));
    WAIT_UNTIL (board->processes[who].stopped) {
    }
}

void continue_process(enum side who)
{
    MUST_SYS(kill(board->processes[who].pid, SIGCONT));
}

void await_departure(void)
{
    WAIT_UNTIL (board->departed) {
    }
}

void kill_process(enum side who)
{
    board->processes[who].departing = true;
    MUST_SYS(kill(board->processes[who].pid, SIGKILL));
    await_departure();
}

void leave(void)
{
    board->processes[self.side].departing = true;
    exit(0);
}

void fork_bystander(void)
{
    pid_t child = fork();

    EXPECT_GE(child, 0);
    if (child == 0) {
        readable(board->lifeline, -1);
        _exit(0);
    }
}

uint64_t now_us(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

void linger(void)
{
    usleep(LINGER_MS * 1000);
}

void keep_waiting(uint64_t since_us, const char *what)
{
    uint64_t waited_us = now_us() - since_us;

    if (waited_us > (uint64_t)self.patience_ms * 1000)
        fail("expected %s, seen none in %d ms", what, self.patience_ms);
    /* Spin at first, as latency-bound programs do; after that, spare a busy machine. */
    if (waited_us > 2000)
        usleep(100);
    else if (waited_us > 20)
        sched_yield();
}

bool readable(int fd, int timeout_ms)
{
    struct pollfd watch = {.fd = fd, .events = POLLIN};
    int ready;

    do
        ready = poll(&watch, 1, timeout_ms);
    while (ready < 0 && errno == EINTR);
    EXPECT_GE(ready, 0);
    return ready > 0;
}

void set_nonblocking(int fd)
{
    MUST_SYS(fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK));
}

void *allocate(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (memory == MAP_FAILED)
        fail("mmap of %zu bytes: expected success, seen %s", size, errno_name(errno));
    return memory;
}

uint32_t random_below(uint32_t *state, uint32_t bound)
{
    *state = *state * 1664525 + 1013904223;
    return (uint32_t)(((uint64_t)*state * bound) >> 32);
}
