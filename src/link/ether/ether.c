#include "link/ether/ether.h"

#include "base/descriptor.h"
#include "base/log.h"
#include "link/ether/queue.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

enum { TAP_BATCH = 64 };

struct ether {
    struct link link;
    struct watch watch;  /* its descriptor is -1 once the link is broken for good */
    bool is_waiting;     /* the descriptor is a listener, and the other end has yet to come */
    bool waits_for_room; /* the descriptor is watched for writing too */
    bool is_tap;         /* which the library opens too, so its descriptor is a kept one */
    const char *path;
    struct ether_queue in, out;
};

static int connect_or_listen(int fd, const struct sockaddr_un *address, bool *listening)
{
    struct stat status;

    *listening = connect(fd, (const struct sockaddr *)address, sizeof(*address)) < 0;
    if (!*listening)
        return 0;
    if (errno != ENOENT && errno != ECONNREFUSED)
        return -errno;
    if (lstat(address->sun_path, &status) == 0) {
        if (!S_ISSOCK(status.st_mode))
            return -ENOTSOCK;
        unlink(address->sun_path); /* left by a process that died */
    }
    if (bind(fd, (const struct sockaddr *)address, sizeof(*address)) < 0 || listen(fd, 1) < 0)
        return -errno;
    return 0;
}

int ether_meet(const char *path, bool *listening)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    char copy[sizeof(address.sun_path)];

    if (strlen(path) >= sizeof(address.sun_path))
        return -ENAMETOOLONG;
    snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
    snprintf(copy, sizeof(copy), "%s", path);

    int directory = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    if (directory < 0)
        return -errno;
    flock(directory, LOCK_EX); /* otherwise two that arrive together could both listen */

    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    int error = fd < 0 ? -errno : connect_or_listen(fd, &address, listening);

    close(directory);
    if (error && fd >= 0)
        close(fd);
    return error ? error : fd;
}

static struct ether *ether_of(struct link *link)
{
    return container_of(link, struct ether, link);
}

static void unplug(struct ether *ether)
{
    if (ether->watch.fd < 0)
        return;
    if (ether->is_waiting)
        unlink(ether->path);
    watch_remove(&ether->link.owner->watches, &ether->watch);
    if (ether->is_tap)
        descriptor_close(ether->watch.fd);
    else
        close(ether->watch.fd);
    ether->watch.fd = -1;
    ether->is_waiting = ether->waits_for_room = false;
    ether->in.start = ether->in.end;
    ether->out.start = ether->out.end;
}

/* Starts to watch `fd`. If that is a negative errno, returns it. */
static int plug(struct ether *ether, int fd)
{
    ether->watch.fd = MAX(fd, -1);
    return fd < 0 ? fd : watch_add(&ether->link.owner->watches, &ether->watch);
}

static bool has_carrier(struct link *link)
{
    return ether_of(link)->watch.fd >= 0 && !ether_of(link)->is_waiting;
}

static bool has_room(struct link *link, const struct wire_path *path, uint32_t length)
{
    (void)path, (void)length;
    return !ether_queue_is_congested(&ether_of(link)->out);
}

static void close_link(struct link *link)
{
    unplug(ether_of(link));
    free(ether_of(link));
}

static void deliver(struct ether *ether, const uint8_t *frame, size_t size)
{
    ether->link.owner->upcalls->deliver_frame(ether->link.owner, frame, size);
}

static void give_up(struct ether *ether, int error)
{
    unplug(ether);
    log_error("%s: the link is down for good: %s", ether->path ?: "the cable", strerror(-error));
}

static int send_on_cable(struct link *link, const uint8_t *frame, size_t size)
{
    uint8_t *place = has_carrier(link) ? ether_queue_add(&ether_of(link)->out, size) : NULL;

    if (!place)
        return -ENOBUFS;
    memcpy(place, frame, size);
    return 0;
}

/* A failed write is ignored here, because the next read finds that the cable is broken. */
static void flush_cable(struct link *link)
{
    struct ether *ether = ether_of(link);

    if (ether_queue_size(&ether->out))
        ether_queue_write(&ether->out, ether->watch.fd);
    if (ether->waits_for_room != (ether_queue_size(&ether->out) > 0)) {
        ether->waits_for_room = !ether->waits_for_room;
        watch_writing(&link->owner->watches, &ether->watch, ether->waits_for_room);
    }
}

static void accept_other_end(struct ether *ether)
{
    int fd = accept4(ether->watch.fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

    if (fd < 0)
        return;
    unplug(ether);

    int error = plug(ether, fd);

    if (error)
        give_up(ether, error);
}

static void read_cable(struct watch *watch)
{
    struct ether *ether = container_of(watch, struct ether, watch);
    uint8_t *frame;

    if (ether->is_waiting) {
        accept_other_end(ether);
        return;
    }

    int result = ether_queue_read(&ether->in, watch->fd);

    while (result >= 0 && (result = ether_queue_peek(&ether->in, &frame)) >= 0) {
        ether_queue_pop(&ether->in);
        deliver(ether, frame, result);
    }
    if (result == -EAGAIN)
        return;
    if (result == -EMSGSIZE)
        log_error("%s: the other end does not send Ethernet frames", ether->path ?: "the cable");
    unplug(ether);
    if (result != -EMSGSIZE && ether->path)
        result = plug(ether, ether_meet(ether->path, &ether->is_waiting));
    if (result)
        give_up(ether, result);
}

/* Not by write(), which could cancel a program's thread while it holds the lock. */
static int send_on_tap(struct link *link, const uint8_t *frame, size_t size)
{
    int fd = ether_of(link)->watch.fd, saved_errno = errno;
    bool is_sent = fd >= 0 && descriptor_is_kept(fd) && syscall(SYS_write, fd, frame, size) >= 0;

    errno = saved_errno;
    return is_sent ? 0 : -EIO;
}

static void read_tap(struct watch *watch)
{
    struct ether *ether = container_of(watch, struct ether, watch);
    ssize_t size = 0;

    for (int i = 0;
         i < TAP_BATCH && (size = read(watch->fd, ether->in.bytes, ETHER_MAX_FRAME_SIZE)) >= 0; i++)
        deliver(ether, ether->in.bytes, MIN(size, ETHER_MAX_FRAME_SIZE));
    if (size < 0 && errno != EAGAIN)
        give_up(ether, -errno);
}

static int open_tap(const char *name)
{
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI};

    if (strlen(name) >= IFNAMSIZ || !if_nametoindex(name))
        return -ENODEV;
    snprintf(request.ifr_name, IFNAMSIZ, "%s", name);

    int fd = descriptor_keep(open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC));

    if (fd < 0)
        return -errno;
    /* An earlier user may have left offloads on, which would give frames without checksums. */
    if (ioctl(fd, TUNSETIFF, &request) == 0 && ioctl(fd, TUNSETOFFLOAD, 0) == 0)
        return fd;

    int error = -errno;

    descriptor_close(fd);
    return error;
}

static int send_to_nothing(struct link *link, const uint8_t *frame, size_t size)
{
    (void)link, (void)frame, (void)size;
    return 0;
}

static bool is_always_up(struct link *link)
{
    (void)link;
    return true;
}

static struct ether *create(struct link_owner *owner, const struct link_ops *ops,
                            void (*ready)(struct watch *watch), const char *path)
{
    struct ether *ether = calloc(1, sizeof(*ether));

    if (ether) {
        ether->link = (struct link){.ops = ops, .owner = owner};
        ether->watch = (struct watch){-1, ready};
        ether->path = path;
    }
    return ether;
}

static int finish_opening(struct ether *ether, int error, struct link **link)
{
    if (error)
        close_link(&ether->link);
    else
        *link = &ether->link;
    return error;
}

static const struct link_ops cable_ops = {.send_frame = send_on_cable,
                                          .has_room = has_room,
                                          .has_carrier = has_carrier,
                                          .flush = flush_cable,
                                          .close = close_link};

int ether_open_cable(struct link_owner *owner, const char *path, struct link **link)
{
    struct ether *ether = create(owner, &cable_ops, read_cable, path);

    return ether ? finish_opening(ether, plug(ether, ether_meet(path, &ether->is_waiting)), link)
                 : -ENOMEM;
}

int ether_open_socket(struct link_owner *owner, int socket, struct link **link)
{
    struct ether *ether = create(owner, &cable_ops, read_cable, NULL);

    return ether ? finish_opening(ether, plug(ether, socket), link) : -ENOMEM;
}

int ether_open_tap(struct link_owner *owner, const char *name, struct link **link)
{
    static const struct link_ops ops = {.send_frame = send_on_tap,
                                        .has_room = has_room,
                                        .has_carrier = has_carrier,
                                        .close = close_link};
    struct ether *ether = create(owner, &ops, read_tap, name);

    if (!ether)
        return -ENOMEM;
    ether->link.is_lossy = ether->is_tap = true;
    return finish_opening(ether, plug(ether, open_tap(name)), link);
}

int ether_open_nothing(struct link_owner *owner, struct link **link)
{
    static const struct link_ops ops = {.send_frame = send_to_nothing,
                                        .has_room = has_room,
                                        .has_carrier = is_always_up,
                                        .close = close_link};
    struct ether *ether = create(owner, &ops, NULL, NULL);

    return ether ? finish_opening(ether, 0, link) : -ENOMEM;
}
