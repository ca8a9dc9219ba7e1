/*
 * The event channel as a descriptor in somebody's process: signals, epoll, fork, numbers that are
 * reused, and listeners that come late. Runs the case that it is given, and says which line failed.
 */
#include "base/portable.h"
#include "cases.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define EXPECT(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))

static struct rdma_event_channel *channel;

static _Noreturn void fail(int line, const char *text)
{
    fprintf(stderr, "line %d: %s (errno: %m)\n", line, text);
    _exit(1);
}

static struct sockaddr *loopback(in_port_t port)
{
    static struct sockaddr_in address = {.sin_family = AF_INET};

    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    address.sin_port = port;
    return (struct sockaddr *)&address;
}

static struct rdma_cm_id *new_id(struct rdma_event_channel *on)
{
    struct rdma_cm_id *id;

    EXPECT(on && rdma_create_id(on, &id, NULL, RDMA_PS_TCP) == 0);
    return id;
}

static struct rdma_cm_id *cause_event(void)
{
    struct rdma_cm_id *id = new_id(channel);

    EXPECT(rdma_resolve_addr(id, NULL, loopback(1), 1000) == 0);
    return id;
}

static void *take_event(void *unused)
{
    struct rdma_cm_event *event;

    EXPECT(rdma_get_cm_event(channel, &event) == 0);
    EXPECT(event->event == RDMA_CM_EVENT_ADDR_RESOLVED);
    rdma_ack_cm_event(event);
    return unused;
}

static bool is_readable(int fd)
{
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) == 1;
}

static void expect_success_of(pid_t child)
{
    int status;

    EXPECT(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

static volatile sig_atomic_t ticks;

static void tick(int number)
{
    (void)number;
    ticks++;
}

static void start_ticking(int flags)
{
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick, .sa_flags = flags}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL);
}

static void interrupted(void)
{
    struct rdma_cm_event *event;

    start_ticking(0);
    EXPECT(rdma_get_cm_event(channel, &event) == -1 && errno == EINTR);
}

static void *cause_event_after_ticks(void *unused)
{
    while (ticks < 5)
        usleep(1000);
    cause_event();
    return unused;
}

static void restarted(void)
{
    pthread_t thread;

    start_ticking(SA_RESTART);
    EXPECT(pthread_create(&thread, NULL, cause_event_after_ticks, NULL) == 0);
    take_event(NULL);
    pthread_join(thread, NULL);
}

static void cancelled(void)
{
    pthread_t thread;
    void *result;

    EXPECT(pthread_create(&thread, NULL, take_event, NULL) == 0);
    pthread_cancel(thread);
    EXPECT(pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED);
    cause_event();
    take_event(NULL);
}

static void many_waiters(void)
{
    pthread_t threads[8];

    for (int i = 0; i < 8; i++)
        EXPECT(pthread_create(&threads[i], NULL, take_event, NULL) == 0);
    for (int i = 0; i < 8; i++)
        cause_event();
    for (int i = 0; i < 8; i++)
        pthread_join(threads[i], NULL);
    EXPECT(!is_readable(channel->fd));
}

static void edge_triggered(void)
{
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    int epoll = epoll_create1(0);

    EXPECT(epoll_ctl(epoll, EPOLL_CTL_ADD, channel->fd, &event) == 0);
    for (int i = 0; i < 2; i++) {
        EXPECT(epoll_wait(epoll, &event, 1, 0) == 0);
        cause_event();
        EXPECT(epoll_wait(epoll, &event, 1, 0) == 1);
    }
    for (int i = 0; i < 2; i++) {
        EXPECT(is_readable(channel->fd));
        take_event(NULL);
    }
    EXPECT(!is_readable(channel->fd));
    EXPECT(rdma_destroy_id(cause_event()) == 0 && !is_readable(channel->fd));
}

static void forked(void)
{
    struct rdma_cm_id *id = cause_event();
    in_port_t port;

    take_event(NULL);
    port = rdma_get_src_port(id);
    cause_event();

    pid_t child = fork();

    if (child == 0) {
        EXPECT(rdma_resolve_route(id, 1000) == -1 && errno == EACCES);
        EXPECT(rdma_destroy_id(id) == 0);
        EXPECT(rdma_bind_addr(new_id(channel), loopback(port)) == -1 && errno == EADDRNOTAVAIL);
        EXPECT(!is_readable(channel->fd));
        cause_event();
        take_event(NULL);
        rdma_destroy_event_channel(channel);
        _exit(0);
    }
    expect_success_of(child);
    EXPECT(is_readable(channel->fd));
    take_event(NULL);
    EXPECT(rdma_resolve_route(id, 1000) == 0);
}

static void closing_frees_ports(void)
{
    for (int way = 0; way < 3; way++) {
        struct rdma_event_channel *doomed = rdma_create_event_channel();
        struct rdma_cm_id *id = new_id(doomed), *other = new_id(channel);

        EXPECT(rdma_bind_addr(id, loopback(0)) == 0);
        EXPECT(rdma_bind_addr(other, loopback(rdma_get_src_port(id))) == -1);
        if (way == 0)
            rdma_destroy_event_channel(doomed);
        else if (way == 1)
            EXPECT(close_range(doomed->fd, doomed->fd, 0) == 0);
        else
            EXPECT(dup2(STDERR_FILENO, doomed->fd) >= 0);
        EXPECT(rdma_bind_addr(other, loopback(rdma_get_src_port(id))) == 0);
    }
}

/* The listener lives on, and gets a request while a socket of the program's has its number. */
static void number_reused(void)
{
    struct rdma_cm_id *listener = new_id(channel), *client;
    struct stat status;
    int pair[2];
    char text[8];

    EXPECT(fstat(channel->fd, &status) == 0 && S_ISCHR(status.st_mode));
    EXPECT(rdma_bind_addr(listener, loopback(0)) == 0 && rdma_listen(listener, 1) == 0);
    EXPECT(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
    EXPECT(syscall(SYS_dup3, pair[0], channel->fd, 0) >= 0); /* which the library does not see */

    client = new_id(rdma_create_event_channel());
    EXPECT(rdma_migrate_id(client, NULL) == 0);
    EXPECT(rdma_resolve_addr(client, NULL, loopback(rdma_get_src_port(listener)), 1000) == 0);
    EXPECT(rdma_resolve_route(client, 1000) == 0);
    start_ticking(0);
    EXPECT(rdma_connect(client, &(struct rdma_conn_param){.qp_num = 2}) == -1 && errno == EINTR);

    EXPECT(fstat(channel->fd, &status) == 0 && S_ISSOCK(status.st_mode));
    EXPECT(write(channel->fd, "mine", 5) == 5);
    EXPECT(read(pair[1], text, sizeof(text)) == 5 && strcmp(text, "mine") == 0);
}

static double seconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* The server listens only after the client has dialled. `binds_early` says when it binds. */
static void dial_too_early(bool binds_early)
{
    struct rdma_cm_id *listener = new_id(channel), *client = cause_event();
    struct rdma_cm_event *event;

    take_event(NULL);
    EXPECT(rdma_resolve_route(client, 1000) == 0 && rdma_get_cm_event(channel, &event) == 0);

    double start = seconds();

    EXPECT(!binds_early || rdma_bind_addr(listener, loopback(1)) == 0);
    EXPECT(rdma_connect(client, &(struct rdma_conn_param){.qp_num = 2}) == 0);
    usleep(2000);
    EXPECT(binds_early || rdma_bind_addr(listener, loopback(1)) == 0);
    EXPECT(rdma_listen(listener, 1) == 0);

    double listening = seconds();

    EXPECT(rdma_get_cm_event(channel, &event) == 0);
    /* A loaded machine may have made us later than anybody waits for. */
    EXPECT(event->event == RDMA_CM_EVENT_CONNECT_REQUEST ||
           (event->event == RDMA_CM_EVENT_REJECTED && listening - start > 0.2));
}

static void late_bind(void)
{
    dial_too_early(false);
}

static void late_listen(void)
{
    dial_too_early(true);
}

static void bad_commands(void)
{
    struct {
        uint32_t command;
        uint16_t in, out;
        uint32_t id;
    } disconnect = {10, 4, 0, 12345};

    EXPECT(write(channel->fd, &disconnect, sizeof(disconnect)) == -1 && errno == ENOENT);
    EXPECT(write(channel->fd, &disconnect, sizeof(disconnect) - 1) == -1 && errno == EINVAL);
    EXPECT(write(channel->fd, &disconnect, 1) == -1 && errno == EINVAL);
    disconnect.command = 1000;
    EXPECT(write(channel->fd, &disconnect, sizeof(disconnect)) == -1 && errno == EINVAL);
    disconnect.command = 13; /* GET_OPTION, which Linux numbers and lacks */
    EXPECT(write(channel->fd, &disconnect, sizeof(disconnect)) == -1 && errno == ENOSYS);
}

int main(int argc, char **argv)
{
    static const struct named_case cases[] = {
        {"interrupted", interrupted},
        {"restarted", restarted},
        {"cancelled", cancelled},
        {"many_waiters", many_waiters},
        {"edge_triggered", edge_triggered},
        {"forked", forked},
        {"closing_frees_ports", closing_frees_ports},
        {"number_reused", number_reused},
        {"late_bind", late_bind},
        {"late_listen", late_listen},
        {"bad_commands", bad_commands},
        {0},
    };

    channel = rdma_create_event_channel();
    EXPECT(channel);
    run_named_case(argc, argv, cases);
    return 0;
}
