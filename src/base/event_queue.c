/* libc's wrappers could cancel a thread that holds a lock, so most calls here are bare. */
#include "base/event_queue.h"

#include "base/descriptor.h"
#include "base/portable.h"

#include <assert.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>

/* The kernel picks an abstract name of a zero byte and five digits: see "autobind" in unix(7). */
#define NAME_SIZE 6

uint64_t event_socket_name(int fd)
{
    struct sockaddr_un address = {0};
    socklen_t size = sizeof(address);
    int saved_errno = errno;
    uint64_t name = 0;

    /* The stand-in for getsockname() asks this function. */
    if (syscall(SYS_getsockname, fd, &address, &size) == 0 && address.sun_family == AF_UNIX &&
        size == sizeof(address.sun_family) + NAME_SIZE)
        memcpy(&name, address.sun_path, NAME_SIZE);
    errno = saved_errno;
    return name;
}

/* The program may have closed our descriptor by a bare system call, and reused its number. */
static bool has_file(const struct event_queue *queue)
{
    return queue->own_fd >= 0 &&
           (queue->kind == EVENT_QUEUE_COUNTER ? descriptor_is_kept(queue->own_fd)
                                               : event_socket_name(queue->own_fd) == queue->name);
}

static bool take_token(int fd)
{
    return syscall(SYS_recvfrom, fd, &(char){0}, 1, MSG_DONTWAIT, NULL, NULL) >= 0;
}

/* Returns the descriptor, or -1 with errno. Once it is connected, nobody else can send to it. */
static int open_socket(int flags)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    socklen_t size = sizeof(address);
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | (flags & O_NONBLOCK), 0);

    if (fd < 0)
        return -1;
    if (bind(fd, (struct sockaddr *)&address, sizeof(address.sun_family)) < 0 ||
        getsockname(fd, (struct sockaddr *)&address, &size) < 0 ||
        syscall(SYS_connect, fd, &address, size) < 0) {
        descriptor_discard(fd);
        return -1;
    }
    while (take_token(fd)) /* anybody could send until the connect */
        continue;
    return fd;
}

int event_queue_open(struct event_queue *queue, enum event_queue_kind kind, int flags)
{
    *queue = (struct event_queue){.kind = kind};
    list_init(&queue->events);
    if (kind == EVENT_QUEUE_DEVICE) {
        queue->fd = queue->own_fd = open_socket(flags);
    } else {
        queue->own_fd = descriptor_keep(kind == EVENT_QUEUE_SOCKET
                                            ? open_socket(flags)
                                            : eventfd(0, EFD_CLOEXEC | (flags & O_NONBLOCK)));
        if (queue->own_fd < 0)
            return -errno;
        queue->fd = descriptor_expose(fcntl(queue->own_fd, F_DUPFD_CLOEXEC, 0), queue);
        if (queue->fd < 0)
            descriptor_close(queue->own_fd);
    }
    queue->name = event_socket_name(queue->fd);
    return queue->fd < 0 ? -errno : 0;
}

void event_queue_close(struct event_queue *queue)
{
    assert(queue->kind != EVENT_QUEUE_DEVICE);
    if (queue->kind == EVENT_QUEUE_SOCKET && has_file(queue) && descriptors_are_of_this_process())
        shutdown(queue->own_fd, SHUT_RDWR);
    descriptor_close_exposed(queue->fd, queue);
    descriptor_close(queue->own_fd);
}

/* A socket holds one token for all events, so a new token replaces the old. */
static void make_readable(struct event_queue *queue, bool had_events)
{
    if (!has_file(queue))
        return;
    if (queue->kind == EVENT_QUEUE_COUNTER) {
        syscall(SYS_write, queue->own_fd, &(eventfd_t){1}, sizeof(eventfd_t));
        return;
    }
    syscall(SYS_sendto, queue->own_fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
    if (had_events)
        take_token(queue->own_fd);
}

void event_queue_post(struct event_queue *queue, struct list *event)
{
    make_readable(queue, !list_is_empty(&queue->events));
    list_append(&queue->events, event);
}

void event_queue_repeat(struct event_queue *queue)
{
    assert(!list_is_empty(&queue->events));
    make_readable(queue, true);
}

void event_queue_remove(struct event_queue *queue, struct list *event)
{
    struct iovec count = {&(eventfd_t){0}, sizeof(eventfd_t)};
    bool was_queued = list_is_linked(event);

    list_remove(event);
    if (!was_queued || !list_is_empty(&queue->events) || !has_file(queue))
        return;
    /* A waiter may have cleared the counter already, so this must not block. */
    if (queue->kind == EVENT_QUEUE_COUNTER)
        syscall(SYS_preadv2, queue->own_fd, &count, 1, -1L, -1L, RWF_NOWAIT);
    else
        take_token(queue->own_fd);
}

int event_socket_wait(int fd)
{
    ssize_t received = recv(fd, &(char){0}, 1, MSG_PEEK);

    /* The end of the file means that another thread has closed the queue. */
    return received < 0 ? -errno : received ? 0 : -EIO;
}

int event_counter_wait(const struct event_queue *queue)
{
    if (!has_file(queue))
        return -EBADF;
    return eventfd_read(queue->own_fd, &(eventfd_t){0}) ? -errno : 0;
}

struct list *event_counter_pop(struct event_queue *queue)
{
    struct list *event = list_pop(&queue->events);

    assert(queue->kind == EVENT_QUEUE_COUNTER);
    if (!list_is_empty(&queue->events))
        event_queue_repeat(queue);
    return event;
}

/* The fork has closed a kept `own_fd` already. */
void event_queue_disown(struct event_queue *queue)
{
    list_init(&queue->events);
    queue->own_fd = -1;
}

int event_queue_renew(struct event_queue *queue)
{
    assert(queue->kind != EVENT_QUEUE_COUNTER && queue->own_fd < 0);

    int fresh = descriptor_keep(open_socket(0));

    if (fresh < 0)
        return -errno;
    fcntl(fresh, F_SETFL, fcntl(queue->fd, F_GETFL));

    /* The stand-in for dup3() would think that the program is closing its descriptor. */
    int error = syscall(SYS_dup3, fresh, queue->fd, O_CLOEXEC) < 0 ? -errno : 0;

    if (error || queue->kind == EVENT_QUEUE_DEVICE)
        descriptor_close(fresh);
    if (error)
        return error;
    queue->name = event_socket_name(queue->fd);
    queue->own_fd = queue->kind == EVENT_QUEUE_DEVICE ? queue->fd : fresh;
    if (queue->kind == EVENT_QUEUE_SOCKET)
        queue->fd = descriptor_expose(queue->fd, queue);
    return 0;
}
