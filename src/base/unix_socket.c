#include "base/unix_socket.h"

#include "base/descriptor.h"
#include "base/log.h"
#include "base/raw_memory.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SOCKET_FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)
#define BACKLOG      4096

#define ERRAND_STACK_SIZE (16U << 10)
#define ERRAND_FLAGS      (CLONE_VM | CLONE_VFORK | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD)

union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(UNIX_SOCKET_MAX_FDS * sizeof(int))];
};

static int fail_and_close(int fd)
{
    descriptor_close(fd);
    return -errno;
}

static int open_socket(void)
{
    return descriptor_keep(socket(AF_UNIX, SOCK_SEQPACKET | SOCKET_FLAGS, 0));
}

static int identify(int connection, pid_t *process)
{
    struct ucred peer;
    socklen_t size = sizeof(peer);

    if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size))
        return fail_and_close(connection);
    *process = peer.pid;
    return connection;
}

int unix_socket_listen(const struct sockaddr_un *address)
{
    unlink(address->sun_path); /* left by a dead member that had our number */

    int fd = open_socket();

    if (fd < 0 || bind(fd, (const struct sockaddr *)address, sizeof(*address)) ||
        listen(fd, BACKLOG))
        return fail_and_close(fd);
    return fd;
}

int unix_socket_connect(const struct sockaddr_un *address, pid_t *process)
{
    int fd = open_socket();

    if (fd < 0 || connect(fd, (const struct sockaddr *)address, sizeof(*address)))
        return fail_and_close(fd);
    return identify(fd, process);
}

struct errand {
    int directory, socket;
    const struct sockaddr_un *address;
    int error;
};

static int run_errand(void *argument)
{
    struct errand *errand = argument;

    if (syscall(SYS_fchdir, errand->directory) ||
        syscall(SYS_connect, errand->socket, errand->address, sizeof(*errand->address)))
        errand->error = errno;
    return 0;
}

/* There is no connectat(), so a thread with a working directory of its own makes the call. */
int unix_socket_connect_in(int directory, const struct sockaddr_un *address, pid_t *process)
{
    _Alignas(16) char stack[ERRAND_STACK_SIZE];
    struct errand errand = {directory, open_socket(), address, 0};
    sigset_t all, saved;

    if (errand.socket < 0)
        return -errno;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    if (clone(run_errand, stack + sizeof(stack), ERRAND_FLAGS, &errand) < 0)
        errand.error = errno;
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
    errno = errand.error;
    return errand.error ? fail_and_close(errand.socket) : identify(errand.socket, process);
}

int unix_socket_accept(int listener, pid_t *process)
{
    if (!descriptor_is_kept(listener))
        return -EBADF;

    int fd = descriptor_keep(accept4(listener, NULL, NULL, SOCKET_FLAGS));

    return fd < 0 ? -errno : identify(fd, process);
}

int unix_socket_send(int connection, const void *message, size_t size, const int *fds,
                     unsigned count)
{
    union control control = {.bytes = {0}};
    struct iovec piece = {(void *)message, size};
    struct msghdr header = {.msg_iov = &piece, .msg_iovlen = 1};

    if (!descriptor_is_kept(connection))
        return -EBADF;
    /* The receiver would mark a file of the program's as ours, and write to it. */
    for (unsigned i = 0; i < count; i++)
        if (!descriptor_is_kept(fds[i]))
            return -EBADF;
    if (count) {
        control.header.cmsg_len = CMSG_LEN(count * sizeof(int));
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), fds, count * sizeof(int));
        header.msg_control = &control;
        header.msg_controllen = CMSG_SPACE(count * sizeof(int));
    }

    int saved_errno = errno, cancel_state;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);

    int error = sendmsg(connection, &header, MSG_NOSIGNAL) < 0 ? -errno : 0;

    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
    return error;
}

static int receive(int connection, void *message, size_t size, int fds[UNIX_SOCKET_MAX_FDS])
{
    union control control;
    struct iovec piece = {message, size};
    struct msghdr header = {
        .msg_iov = &piece,
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = CMSG_LEN(UNIX_SOCKET_MAX_FDS * sizeof(int)),
    };
    ssize_t received = recvmsg(connection, &header, MSG_CMSG_CLOEXEC);

    /*
     * If a peer died with messages unread, the first read reports a reset. What the peer sent is
     * still queued.
     */
    if (received < 0 && errno == ECONNRESET)
        received = recvmsg(connection, &header, MSG_CMSG_CLOEXEC);
    if (received < 0)
        return -errno;

    const struct cmsghdr *rights = CMSG_FIRSTHDR(&header);

    if (rights && rights->cmsg_type == SCM_RIGHTS)
        memcpy(fds, CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
    for (int i = 0; i < UNIX_SOCKET_MAX_FDS; i++)
        fds[i] = descriptor_keep(fds[i]);
    return (size_t)received == size ? 0 : -EPIPE;
}

int unix_socket_receive(int connection, void *message, size_t size, int fds[UNIX_SOCKET_MAX_FDS])
{
    memset(fds, -1, UNIX_SOCKET_MAX_FDS * sizeof(int));
    if (!descriptor_is_kept(connection))
        return -EBADF;

    int cancel_state;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    descriptors_lock();

    int error = receive(connection, message, size, fds);

    descriptors_unlock();
    pthread_setcancelstate(cancel_state, NULL);
    return error;
}
