/*
 * Sockets of RDMA netlink, and the stand-ins that must know them. Such a socket is a device
 * (devices.h), so any other descriptor costs these calls two loads.
 */

#undef _FORTIFY_SOURCE /* it would rename the very functions that are defined here */

#include "preload/devices.h"
#include "preload/netlink/netlink.h"
#include "preload/preload.h"

#include <linux/netlink.h>
#include <stdlib.h>
#include <sys/socket.h>

#define MAX_REQUEST_SIZE (1U << 16)

#ifdef __GLIBC__ /* its prototypes take a union of pointers */
typedef __SOCKADDR_ARG address_out;
typedef __CONST_SOCKADDR_ARG address_in;
#define POINTER(address) ((address).__sockaddr__)
#else
typedef struct sockaddr *address_out;
typedef const struct sockaddr *address_in;
#define POINTER(address) (address)
#endif

struct netlink_socket {
    struct netlink_client client;
    struct list node;
};

/* Under the first shard's lock. */
static struct list sockets = {&sockets, &sockets};
static struct shard *our_shard;

static struct netlink_socket *socket_of(struct event_queue *queue)
{
    return container_of(queue, struct netlink_socket, client.queue);
}

static void drop_all(struct netlink_client *client)
{
    while (netlink_peek(client))
        netlink_drop(client);
}

/* Another shard means that the process has forked. Unread answers are the parent's. */
static void attach(struct shard *shard)
{
    if (shard == our_shard)
        return;
    our_shard = shard;
    list_for_each (node, &sockets) {
        struct netlink_client *client = &container_of(node, struct netlink_socket, node)->client;

        client->queue.own_fd = -1;
        drop_all(client);
    }
}

static int open_socket(unsigned index, int flags, struct event_queue **queue)
{
    struct netlink_socket *made = calloc(1, sizeof(*made));
    int error = made ? event_queue_open(&made->client.queue, EVENT_QUEUE_DEVICE, flags) : -ENOMEM;

    (void)index;
    if (error) {
        free(made);
        return error;
    }
    made->client.port_id = getpid();
    list_append(&sockets, &made->node);
    *queue = &made->client.queue;
    return 0;
}

static void close_socket(struct event_queue *queue)
{
    drop_all(&socket_of(queue)->client);
    list_remove(&socket_of(queue)->node);
    free(socket_of(queue));
}

static ssize_t write_socket(struct event_queue *queue, const void *bytes, size_t size)
{
    if (size > MAX_REQUEST_SIZE)
        return -EMSGSIZE;
    return netlink_execute(&socket_of(queue)->client, our_shard, bytes, size) ?: (ssize_t)size;
}

static void give_address(void *address, socklen_t *size, uint32_t port_id)
{
    struct sockaddr_nl ours = {.nl_family = AF_NETLINK, .nl_pid = port_id};

    if (!address || !size)
        return;
    memcpy(address, &ours, MIN(*size, sizeof(ours)));
    *size = sizeof(ours);
}

struct reception {
    struct msghdr *message;
    int flags;
};

static ssize_t take_datagram(struct event_queue *queue, void *argument)
{
    const struct reception *reception = argument;
    struct msghdr *message = reception->message;
    const struct netlink_datagram *datagram = netlink_peek(&socket_of(queue)->client);
    size_t copied = 0;

    if (!datagram)
        return -EAGAIN;
    for (size_t i = 0; i < (size_t)message->msg_iovlen; i++) {
        size_t size = MIN(message->msg_iov[i].iov_len, datagram->size - copied);

        if (size && !message->msg_iov[i].iov_base)
            return -EFAULT;
        if (size)
            memcpy(message->msg_iov[i].iov_base, datagram->bytes + copied, size);
        copied += size;
    }
    give_address(message->msg_name, &message->msg_namelen, 0); /* the kernel's */
    message->msg_controllen = 0;
    message->msg_flags = copied < datagram->size ? MSG_TRUNC : 0;

    size_t result = reception->flags & MSG_TRUNC ? datagram->size : copied;

    if (!(reception->flags & MSG_PEEK))
        netlink_drop(&socket_of(queue)->client);
    return (ssize_t)result;
}

static ssize_t read_socket(struct event_queue *queue, void *bytes, size_t size)
{
    struct msghdr message = {.msg_iov = &(struct iovec){bytes, size}, .msg_iovlen = 1};

    return take_datagram(queue, &(struct reception){&message, 0});
}

static const struct device_kind netlink_device = {.begin = attach,
                                                  .open = open_socket,
                                                  .close = close_socket,
                                                  .write = write_socket,
                                                  .read = read_socket};

static bool is_ours(int fd)
{
    return unlikely(device_kind_of(fd) == &netlink_device);
}

static ssize_t call(int fd, device_action *action, void *argument)
{
    ssize_t result = device_act(&netlink_device, fd, action, argument);

    return result < 0 ? fail_minus_one((int)-result) : result;
}

NEXT(socket)
NEXT(bind)
NEXT(connect)
NEXT(getsockname)
NEXT(setsockopt)
NEXT(send)
NEXT(sendto)
NEXT(sendmsg)
NEXT(recv)
NEXT(recvfrom)
NEXT(recvmsg)

EXPORT int socket(int family, int type, int protocol)
{
    int plain_type = type & ~(SOCK_CLOEXEC | SOCK_NONBLOCK);

    if (likely(family != AF_NETLINK || protocol != NLDEV_PROTOCOL))
        return next_socket()(family, type, protocol);
    if (plain_type != SOCK_RAW && plain_type != SOCK_DGRAM)
        return fail_minus_one(ESOCKTNOSUPPORT);
    return device_open(&netlink_device, 0, type & SOCK_NONBLOCK);
}

static bool is_netlink_address(const struct sockaddr *address, socklen_t size)
{
    return address && size >= sizeof(struct sockaddr_nl) && address->sa_family == AF_NETLINK;
}

static ssize_t set_port_id(struct event_queue *queue, void *address)
{
    socket_of(queue)->client.port_id =
        ((struct sockaddr_nl *)address)->nl_pid ?: (uint32_t)getpid();
    return 0;
}

static ssize_t get_port_id(struct event_queue *queue, void *port_id)
{
    *(uint32_t *)port_id = socket_of(queue)->client.port_id;
    return 0;
}

EXPORT int bind(int fd, address_in address, socklen_t size)
{
    if (!is_ours(fd))
        return next_bind()(fd, address, size);
    return is_netlink_address(POINTER(address), size)
               ? (int)call(fd, set_port_id, (void *)POINTER(address))
               : fail_minus_one(EINVAL);
}

EXPORT int connect(int fd, address_in address, socklen_t size)
{
    if (!is_ours(fd))
        return next_connect()(fd, address, size);
    return is_netlink_address(POINTER(address), size) ? 0 : fail_minus_one(EINVAL);
}

EXPORT int getsockname(int fd, address_out address, socklen_t *size)
{
    uint32_t port_id = 0;

    if (!is_ours(fd))
        return next_getsockname()(fd, address, size);
    if (call(fd, get_port_id, &port_id))
        return -1;
    give_address(POINTER(address), size, port_id);
    return 0;
}

/* Netlink's own options ask for more text in errors, and for notices, of which there are none. */
EXPORT int setsockopt(int fd, int level, int name, const void *value, socklen_t size)
{
    return level == SOL_NETLINK && is_ours(fd) ? 0
                                               : next_setsockopt()(fd, level, name, value, size);
}

static ssize_t send_pieces(struct event_queue *queue, void *argument)
{
    const struct msghdr *message = argument;
    uint8_t *bytes = malloc(MAX_REQUEST_SIZE);
    ssize_t result = bytes ? 0 : -ENOBUFS;

    for (size_t i = 0; result >= 0 && i < (size_t)message->msg_iovlen; i++) {
        struct iovec piece = message->msg_iov[i];

        if (piece.iov_len > MAX_REQUEST_SIZE - (size_t)result) {
            result = -EMSGSIZE;
        } else if (piece.iov_len && !piece.iov_base) {
            result = -EFAULT;
        } else if (piece.iov_len) {
            memcpy(bytes + result, piece.iov_base, piece.iov_len);
            result += (ssize_t)piece.iov_len;
        }
    }
    if (result > 0)
        result = write_socket(queue, bytes, result);
    free(bytes);
    return result;
}

static OUT_OF_LINE ssize_t send_bytes(int fd, const void *bytes, size_t size)
{
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)bytes, size}, .msg_iovlen = 1};

    return call(fd, send_pieces, &message);
}

EXPORT ssize_t send(int fd, const void *bytes, size_t size, int flags)
{
    return is_ours(fd) ? send_bytes(fd, bytes, size) : next_send()(fd, bytes, size, flags);
}

EXPORT ssize_t sendto(int fd, const void *bytes, size_t size, int flags, address_in address,
                      socklen_t address_size)
{
    return is_ours(fd) ? send_bytes(fd, bytes, size)
                       : next_sendto()(fd, bytes, size, flags, address, address_size);
}

EXPORT ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
    return is_ours(fd) ? call(fd, send_pieces, (void *)message)
                       : next_sendmsg()(fd, message, flags);
}

/* Waiting is a real call on the socket, so O_NONBLOCK, timeouts and signals have their effect. */
static OUT_OF_LINE ssize_t receive_message(int fd, struct msghdr *message, int flags)
{
    ssize_t result;

    while ((result = call(fd, take_datagram, &(struct reception){message, flags})) < 0 &&
           errno == EAGAIN && next_recv()(fd, &(char){0}, 1, MSG_PEEK | (flags & MSG_DONTWAIT)) > 0)
        continue;
    return result;
}

static OUT_OF_LINE ssize_t receive_bytes(int fd, void *bytes, size_t size, int flags, void *address,
                                         socklen_t *address_size)
{
    struct msghdr message = {.msg_iov = &(struct iovec){bytes, size}, .msg_iovlen = 1};
    ssize_t result = receive_message(fd, &message, flags);

    if (result >= 0)
        give_address(address, address_size, 0);
    return result;
}

EXPORT ssize_t recv(int fd, void *bytes, size_t size, int flags)
{
    return is_ours(fd) ? receive_bytes(fd, bytes, size, flags, NULL, NULL)
                       : next_recv()(fd, bytes, size, flags);
}

EXPORT ssize_t recvfrom(int fd, void *bytes, size_t size, int flags, address_out address,
                        socklen_t *address_size)
{
    return is_ours(fd) ? receive_bytes(fd, bytes, size, flags, POINTER(address), address_size)
                       : next_recvfrom()(fd, bytes, size, flags, address, address_size);
}

EXPORT ssize_t recvmsg(int fd, struct msghdr *message, int flags)
{
    return is_ours(fd) ? receive_message(fd, message, flags) : next_recvmsg()(fd, message, flags);
}

#ifdef __GLIBC__
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
ssize_t __recv_chk(int fd, void *bytes, size_t size, size_t room, int flags);
ssize_t __recvfrom_chk(int fd, void *bytes, size_t size, size_t room, int flags,
                       address_out address, socklen_t *address_size);

NEXT(__recv_chk)
NEXT(__recvfrom_chk)

EXPORT ssize_t __recv_chk(int fd, void *bytes, size_t size, size_t room, int flags)
{
    return size <= room && is_ours(fd) ? receive_bytes(fd, bytes, size, flags, NULL, NULL)
                                       : next___recv_chk()(fd, bytes, size, room, flags);
}

EXPORT ssize_t __recvfrom_chk(int fd, void *bytes, size_t size, size_t room, int flags,
                              address_out address, socklen_t *address_size)
{
    return size <= room && is_ours(fd)
               ? receive_bytes(fd, bytes, size, flags, POINTER(address), address_size)
               : next___recvfrom_chk()(fd, bytes, size, room, flags, address, address_size);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
#endif
