/*
 * How two processes meet: a Unix socket that carries descriptors, and segments of shared memory.
 * Nothing here blocks, so a stopped peer holds up nobody. Descriptors are kept (descriptor.h).
 */
#pragma once

#include "base/util.h"

#include <sys/types.h>
#include <sys/un.h>

#define RENDEZVOUS_MAX_FDS 3

/* Each returns a socket or a negative errno. `process` is 0 if it is in another pid namespace. */
int rendezvous_listen(const struct sockaddr_un *address);
int rendezvous_connect(const struct sockaddr_un *address, pid_t *process);
int rendezvous_accept(int listener, pid_t *process);

/* The same for an address that is relative to an open directory. */
int rendezvous_connect_in(int directory, const struct sockaddr_un *address, pid_t *process);

/* Whether connecting or sending failed only for the moment. */
static inline bool rendezvous_is_busy(int error)
{
    return error == -ETOOMANYREFS || error == -EAGAIN;
}

int rendezvous_send(int connection, const void *message, size_t size, const int *fds,
                    unsigned count);

/* Returns 0, -EAGAIN, or another error once the peer is gone. Missing descriptors are -1. */
int rendezvous_receive(int connection, void *message, size_t size, int fds[RENDEZVOUS_MAX_FDS]);

/* Whether the limit on the size of files leaves room for such a segment. */
bool segment_is_allowed(size_t size);

/* A zeroed segment whose size cannot change, or a negative errno. Pages exist once touched. */
int segment_create(const char *name, size_t size);

/* Another process's segment, by its descriptor's number there; or -1. */
int segment_open_of(pid_t process, int number);

/* NULL if it is not such a segment of this size. A forked child does not inherit the mapping. */
void *segment_map(int segment, size_t size);
void *segment_map_part(int segment, uint64_t offset, size_t size); /* unchecked */
void segment_unmap(void *mapping, size_t size);                    /* ignores NULL */

/* Wakes whoever waits on an eventfd. */
void doorbell_ring(int doorbell);
