/* Cases with a second process, which the first can stop at a chosen moment. */
#pragma once

#include "rig.h"

#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>

struct child {
    pid_t pid;
    int line;
};

static inline void tell(int line, const void *bytes, size_t size)
{
    REQUIRE(send(line, bytes, size, MSG_NOSIGNAL) == (ssize_t)size);
}

static inline void hear(int line, void *bytes, size_t size)
{
    for (ssize_t part; size; size -= part, bytes = (char *)bytes + part) {
        while ((part = read(line, bytes, size)) < 0 && errno == EINTR)
            continue;
        REQUIRE(part > 0);
    }
}

static inline void wake(int line)
{
    tell(line, "", 1);
}

static inline void await(int line)
{
    hear(line, &(char){0}, 1);
}

static inline void in_step(int line)
{
    wake(line);
    await(line);
}

static inline struct child spawn(void (*body)(int line))
{
    int lines[2];

    REQUIRE(!socketpair(AF_UNIX, SOCK_STREAM, 0, lines));

    pid_t pid = fork();

    REQUIRE(pid >= 0 && !close(lines[pid > 0]));
    if (pid)
        return (struct child){pid, lines[0]};
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    body(lines[1]);
    exit(0);
}

static inline void reap(struct child child)
{
    int status;

    REQUIRE(waitpid(child.pid, &status, 0) == child.pid && status == 0 && !close(child.line));
}

static inline void kill_and_reap(struct child child)
{
    REQUIRE(!kill(child.pid, SIGKILL) && waitpid(child.pid, NULL, 0) == child.pid);
}

static inline void stop(struct child child)
{
    int status;

    REQUIRE(!kill(child.pid, SIGSTOP) && waitpid(child.pid, &status, WUNTRACED) == child.pid);
    REQUIRE(WIFSTOPPED(status));
}

static inline void resume(struct child child)
{
    REQUIRE(!kill(child.pid, SIGCONT));
}

/* Both call it. Returns when both QPs are in RTS. */
static inline void meet(int line, struct end *end)
{
    struct card peer;

    tell(line, &end->card, sizeof(end->card));
    hear(line, &peer, sizeof(peer));
    REQUIRE(!join(end, peer));
    in_step(line);
}

static inline void expect_success(struct end *end)
{
    REQUIRE(await_completion(end).status == IBV_WC_SUCCESS);
}

/* Both call it: one message each way. */
static inline void exchange(int line, struct end *end)
{
    REQUIRE(!post_receive(end, 8));
    in_step(line);
    REQUIRE(!post(end, make_request(end, IBV_WR_SEND, 8)));
    expect_success(end);
    expect_success(end);
    in_step(line);
}

static inline void to_init(struct end *end)
{
    REQUIRE(!move_to(end, IBV_QPS_INIT,
                     IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                         (end->qp->qp_type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS)));
}

static inline double seconds_on(clockid_t clock)
{
    struct timespec now;

    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* Polls an empty CQ without a pause, so that the process holds a lease afterwards. */
static inline void spin(struct end *end)
{
    struct ibv_wc wc;

    for (double until = seconds_on(CLOCK_MONOTONIC) + 0.02; seconds_on(CLOCK_MONOTONIC) < until;)
        REQUIRE(!ibv_poll_cq(end->cq, 1, &wc));
}

static inline bool is_all(const void *bytes, size_t size, uint8_t value)
{
    return *(const uint8_t *)bytes == value && !memcmp(bytes, (const uint8_t *)bytes + 1, size - 1);
}
