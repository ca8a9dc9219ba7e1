/*
 * Plain UDP sockets, busy-polled, as a yardstick for `--net`. Packets have the sizes of RoCE's.
 *
 *   udp_peer MODE client|server OWN_IPV4 PEER_IPV4 COUNT
 *
 *   bare      a ping-pong of COUNT round trips; the client prints the median one-way microseconds
 *   acked     the same, with an acknowledgement after each message, in a datagram of its own
 *   gso-acked the same, with message and acknowledgement in one system call
 *   stream    the server sends with GSO until the client has COUNT MiB; the client prints MiB/s
 *
 * The server prints "ready" once the client may start.
 */
#include "base/portable.h"

#include <arpa/inet.h>
#include <netinet/udp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    PORT = 14791,
    MESSAGE_SIZE = 12 + 8 + 4, /* BTH, payload and ICRC */
    ACK_SIZE = 12 + 4 + 4,
    MTU = 4096,
    PACKET_SIZE = 12 + MTU + 4,
    TRAIN_SIZE = 15 * PACKET_SIZE,
    TIME_LIMIT_SECONDS = 60,
};

static int fd;
static char buffer[1 << 16];

static void check(bool worked, const char *what)
{
    if (!worked) {
        perror(what);
        exit(1);
    }
}

static double seconds(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void set(int level, int option, int value)
{
    check(setsockopt(fd, level, option, &value, sizeof(value)) == 0, "setsockopt");
}

static void transmit(size_t size)
{
    check(send(fd, buffer, size, 0) >= 0, "send");
}

static size_t receive(void)
{
    ssize_t size;

    while ((size = recv(fd, buffer, sizeof(buffer), MSG_DONTWAIT)) < 0)
        continue;
    return size;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void ping_pong(const char *mode, bool is_client, size_t count)
{
    bool together = strcmp(mode, "gso-acked") == 0, apart = strcmp(mode, "acked") == 0;
    double *times = calloc(count, sizeof(*times));

    check(times, "calloc");
    if (together)
        set(SOL_UDP, UDP_SEGMENT, MESSAGE_SIZE);
    for (size_t i = 0; i < count; i++) {
        double start = seconds();

        while (!is_client && receive() < MESSAGE_SIZE)
            continue;
        transmit(MESSAGE_SIZE + (together ? ACK_SIZE : 0));
        if (apart)
            transmit(ACK_SIZE);
        while (is_client && receive() < MESSAGE_SIZE)
            continue;
        times[i] = seconds() - start;
    }
    qsort(times, count, sizeof(*times), compare);
    if (is_client)
        printf("%.3f\n", times[count / 2] / 2 * 1e6);
    free(times);
}

static void send_stream(void)
{
    set(SOL_UDP, UDP_SEGMENT, PACKET_SIZE);
    memset(buffer, 1, sizeof(buffer)); /* untouched pages would all be the one page of zeroes */
    receive();
    /* The client's exit closes its port, and the next send is refused. */
    while (send(fd, buffer, TRAIN_SIZE, 0) >= 0)
        continue;
}

static void receive_stream(size_t mebibytes)
{
    transmit(MESSAGE_SIZE);
    receive();

    double start = seconds();

    for (size_t payload = 0; payload < mebibytes << 20;)
        payload += receive() / PACKET_SIZE * MTU;
    printf("%.1f\n", mebibytes / (seconds() - start));
}

int main(int argc, char **argv)
{
    struct sockaddr_in own = {.sin_family = AF_INET, .sin_port = htons(PORT)}, peer = own;
    size_t count = argc == 6 ? strtoul(argv[5], NULL, 10) : 0;

    if (!count || !inet_aton(argv[3], &own.sin_addr) || !inet_aton(argv[4], &peer.sin_addr)) {
        fputs("usage: udp_peer bare|acked|gso-acked|stream client|server OWN PEER COUNT\n", stderr);
        return 2;
    }

    bool is_client = strcmp(argv[2], "client") == 0;

    alarm(TIME_LIMIT_SECONDS);
    fd = socket(AF_INET, SOCK_DGRAM, 0);
    check(fd >= 0, "socket");
    set(SOL_UDP, UDP_GRO, true);
    set(SOL_SOCKET, SO_RCVBUF, 4 << 20);
    check(bind(fd, (struct sockaddr *)&own, sizeof(own)) == 0, "bind");
    check(connect(fd, (struct sockaddr *)&peer, sizeof(peer)) == 0, "connect");
    if (!is_client) {
        puts("ready");
        fflush(stdout);
    }
    if (strcmp(argv[1], "stream") != 0)
        ping_pong(argv[1], is_client, count);
    else if (is_client)
        receive_stream(count);
    else
        send_stream();
    return 0;
}
