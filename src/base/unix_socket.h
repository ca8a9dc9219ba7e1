/*
 * How two processes meet: a Unix socket that carries messages and descriptors.
 * Nothing here blocks, so a stopped peer holds up nobody. Descriptors are kept (descriptor.h).
 */
#pragma once

#include "base/util.h"

#include <sys/types.h>
#include <sys/un.h>

#define UNIX_SOCKET_MAX_FDS 3

/* Each returns a socket or a negative errno. `process` is 0 if it is in another pid namespace. */
int unix_socket_listen(const struct sockaddr_un *address);
int unix_socket_connect(const struct sockaddr_un *address, pid_t *process);
int unix_socket_accept(int listener, pid_t *process);

/* The same for an address that is relative to an open directory. */
int unix_socket_connect_in(int directory, const struct sockaddr_un *address, pid_t *process);

/* Whether connecting or sending failed only for the moment. */
static inline bool unix_socket_is_busy(int error)
{
    return error == -ETOOMANYREFS || error == -EAGAIN;
}

int unix_socket_send(int connection, const void *message, size_t size, const int *fds,
                     unsigned count);

/* Returns 0, -EAGAIN, or another error once the peer is gone. Missing descriptors are -1. */
int unix_socket_receive(int connection, void *message, size_t size, int fds[UNIX_SOCKET_MAX_FDS]);
