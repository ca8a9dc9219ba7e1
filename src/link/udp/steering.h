/*
 * Port 4791, shared by the processes of a fabric.
 *
 * Each process has a socket in one SO_REUSEPORT group, and a *seat* in a shared table, where it
 * lists its keys (see filter.h) and its socket's index in the group. Whoever changes the table
 * gives the kernel a new filter. No step waits for another process, which might be stopped.
 *
 * The kernel tells nobody an index, and when a socket closes it moves the last one into the gap. So
 * after each arrival and departure somebody makes a *survey*: it sends a probe to each index, over
 * loopback, and every process learns its own from the probe that it gets. Until then a packet may
 * reach the wrong process, which should pass it on.
 */
#pragma once

#include "fabric/layout.h"
#include "link/udp/socket.h"

struct udp_steering {
    struct udp_socket socket; /* on port 4791 */
    int departures;           /* readable when a process has left; -1 if that cannot be watched */
    struct wire_gid address;  /* where probes go: the caller keeps it at one of the interface's */

    int table_fd;
    struct udp_table *table;
    struct udp_seat *seat;
    uint32_t survey;      /* the latest that reached us */
    uint64_t next_survey; /* when */
    uint64_t survey_gap;  /* since the one before */
};

/*
 * Takes a seat at the table of this interface in `directory`, and binds the socket. Returns 0,
 * -EADDRINUSE if something outside the fabric holds the port, -EUSERS, or another negative errno.
 */
int udp_steering_open(struct udp_steering *steering, const char *directory, unsigned interface);
void udp_steering_close(struct udp_steering *steering);

/*
 * Takes the socket out of the group. What it holds can still be read, and may be another process's,
 * so it must be read to the end before the socket closes.
 */
void udp_steering_withdraw(struct udp_steering *steering);

/* Asks for the packets that have a key, from now on, or no longer. */
void udp_steering_add(struct udp_steering *steering, uint32_t key);
void udp_steering_remove(struct udp_steering *steering, uint32_t key);

/* Returns whether a datagram was a probe, and acts on it. */
bool udp_steering_take_probe(struct udp_steering *steering, const uint8_t *bytes, size_t size);

/* To be called when `departures` is readable, or `address` has changed. */
void udp_steering_review(struct udp_steering *steering);

/* To be called when a packet has reached the wrong process. */
void udp_steering_doubt(struct udp_steering *steering, uint64_t now);

/* Makes a survey if one is due. To be called again by `next_survey`, which the above may lower. */
void udp_steering_advance(struct udp_steering *steering, uint64_t now);
