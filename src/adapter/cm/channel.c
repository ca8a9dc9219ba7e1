#include "adapter/cm/channel.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

/* The kernel picks an abstract name of a zero byte and five digits. */
#define NAME_SIZE 6

static struct list channels = {&channels, &channels};

uint64_t cm_channel_name_of(int fd)
{
    struct sockaddr_un address = {0};
    socklen_t size = sizeof(address);
    uint64_t name = 0;

    if (getsockname(fd, (struct sockaddr *)&address, &size) == 0 && address.sun_family == AF_UNIX &&
        size == sizeof(address.sun_family) + NAME_SIZE)
        memcpy(&name, address.sun_path, NAME_SIZE);
    return name;
}

/* These two run under the lock, where libc's calls could cancel the thread. */
static void put_token(int fd)
{
    syscall(SYS_sendto, fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
}

static bool take_token(int fd)
{
    char token;

    return syscall(SYS_recvfrom, fd, &token, 1, MSG_DONTWAIT, NULL, NULL) >= 0;
}

static int open_socket(int flags)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    socklen_t size = sizeof(address);
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | (flags & O_NONBLOCK), 0);

    if (fd < 0)
        return -errno;
    if (bind(fd, (struct sockaddr *)&address, sizeof(address.sun_family)) < 0 ||
        getsockname(fd, (struct sockaddr *)&address, &size) < 0 ||
        connect(fd, (struct sockaddr *)&address, size) < 0) {
        int error = -errno;

        close(fd);
        return error;
    }
    while (take_token(fd)) /* anybody could send until the connect */
        ;
    return fd;
}

int cm_channel_init(struct cm_channel *channel, int flags)
{
    int fd = open_socket(flags);

    if (fd < 0)
        return fd;
    *channel = (struct cm_channel){.fd = fd, .name = cm_channel_name_of(fd)};
    list_init(&channel->notices);
    list_init(&channel->ids);
    list_append(&channels, &channel->node);
    return 0;
}

static void free_notices(struct cm_channel *channel)
{
    list_for_each (node, &channel->notices) {
        list_remove(&cm_notice_at(node)->id_node);
        free(cm_notice_at(node));
    }
    list_init(&channel->notices);
}

void cm_channel_destroy(struct cm_channel *channel)
{
    free_notices(channel);
    list_remove(&channel->node);
}

/* The program may have closed the descriptor in a way that we did not see. */
static bool has_socket(const struct cm_channel *channel)
{
    return !channel->is_inherited && cm_channel_name_of(channel->fd) == channel->name;
}

/* One token stands for all notices, but each brings a new one: edge-triggered epoll needs that. */
void cm_channel_post(struct cm_channel *channel, struct cm_notice *notice)
{
    if (has_socket(channel)) {
        put_token(channel->fd);
        if (!list_is_empty(&channel->notices))
            take_token(channel->fd);
    }
    list_append(&channel->notices, &notice->node);
}

void cm_channel_remove(struct cm_channel *channel, struct cm_notice *notice)
{
    list_remove(&notice->node);
    if (list_is_empty(&channel->notices) && has_socket(channel))
        take_token(channel->fd);
}

int cm_channel_wait(int fd)
{
    char token;

    return recv(fd, &token, 1, MSG_PEEK) < 0 ? -errno : 0;
}

void cm_channels_after_fork(void)
{
    list_for_each (node, &channels) {
        struct cm_channel *channel = container_of(node, struct cm_channel, node);

        channel->is_inherited = true;
        free_notices(channel);
    }
}

int cm_channel_renew(struct cm_channel *channel)
{
    int fd = open_socket(fcntl(channel->fd, F_GETFL));

    if (fd < 0)
        return fd;

    /* The stand-in for dup3() would take this for the channel's end. */
    int error = syscall(SYS_dup3, fd, channel->fd, O_CLOEXEC) < 0 ? -errno : 0;

    close(fd);
    if (error)
        return error;
    channel->name = cm_channel_name_of(channel->fd);
    channel->is_inherited = false;
    return 0;
}
