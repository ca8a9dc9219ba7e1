#include "link/ether/ether.h"

#include "base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum { TAP_BATCH = 64 };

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
    flock(directory, LOCK_EX); /* or two that arrive together could both listen */

    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    int error = fd < 0 ? -errno : connect_or_listen(fd, &address, listening);

    close(directory);
    if (error && fd >= 0)
        close(fd);
    return error ? error : fd;
}

int ether_plug_cable(struct ether *ether, const char *path)
{
    int fd = ether_meet(path, &ether->waiting);

    ether->kind = ETHER_CABLE;
    ether->path = path;
    ether->fd = MAX(fd, -1);
    return MIN(fd, 0);
}

int ether_plug_tap(struct ether *ether, const char *name)
{
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI};

    if (strlen(name) >= IFNAMSIZ || !if_nametoindex(name))
        return -ENODEV;
    snprintf(request.ifr_name, IFNAMSIZ, "%s", name);
    ether->kind = ETHER_TAP;
    ether->path = name;
    ether->fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
    if (ether->fd < 0)
        return -errno;

    /* An earlier user may have left offloads on, and we want finished frames. */
    if (ioctl(ether->fd, TUNSETIFF, &request) == 0 && ioctl(ether->fd, TUNSETOFFLOAD, 0) == 0)
        return 0;

    int error = -errno;

    ether_unplug(ether);
    return error;
}

void ether_unplug(struct ether *ether)
{
    if (ether->kind == ETHER_NOTHING || ether->fd < 0)
        return;
    if (ether->waiting)
        unlink(ether->path);
    close(ether->fd);
    ether->fd = -1;
    ether->waiting = false;
    ether->in.start = ether->in.end;
    ether->out.start = ether->out.end;
}

bool ether_has_carrier(const struct ether *ether)
{
    return ether->kind == ETHER_NOTHING || (ether->fd >= 0 && !ether->waiting);
}

bool ether_send(struct ether *ether, const uint8_t *frame, size_t size)
{
    if (ether->kind == ETHER_NOTHING)
        return true;
    if (!ether_has_carrier(ether))
        return false;
    if (ether->kind == ETHER_TAP)
        return write(ether->fd, frame, size) >= 0;

    uint8_t *place = ether_queue_add(&ether->out, size);

    if (place)
        memcpy(place, frame, size);
    return place;
}

void ether_flush(struct ether *ether)
{
    /* A broken cable is dealt with when it is read. */
    if (ether_queue_size(&ether->out))
        ether_queue_write(&ether->out, ether->fd);
}

struct pollfd ether_pollfd(const struct ether *ether)
{
    return (struct pollfd){
        .fd = ether->kind == ETHER_NOTHING ? -1 : ether->fd,
        .events = POLLIN | (ether_queue_size(&ether->out) ? POLLOUT : 0),
    };
}

static void accept_other_end(struct ether *ether)
{
    int fd = accept4(ether->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

    if (fd < 0)
        return;
    ether_unplug(ether);
    ether->fd = fd;
}

static void recover(struct ether *ether, int error)
{
    if (error == -EMSGSIZE)
        log_error("%s: the other end does not send Ethernet frames", ether->path);
    ether_unplug(ether);
    if (ether->kind == ETHER_CABLE && error != -EMSGSIZE)
        error = ether_plug_cable(ether, ether->path);
    if (error)
        log_error("%s: the link is down for good: %s", ether->path, strerror(-error));
}

void ether_receive(struct ether *ether, void (*receive)(void *context, uint8_t *frame, size_t size),
                   void *context)
{
    uint8_t *frame = ether->in.bytes;
    int result = 0;

    if (ether->waiting) {
        accept_other_end(ether);
    } else if (ether->kind == ETHER_TAP) {
        for (int i = 0; i < TAP_BATCH && result >= 0; i++) {
            ssize_t size = read(ether->fd, frame, ETHER_MAX_FRAME_SIZE);

            if (size < 0)
                result = -errno;
            else
                receive(context, frame, MIN(size, ETHER_MAX_FRAME_SIZE));
        }
    } else {
        result = ether_queue_read(&ether->in, ether->fd);
        while (result >= 0 && (result = ether_queue_peek(&ether->in, &frame)) >= 0) {
            ether_queue_pop(&ether->in);
            receive(context, frame, result);
        }
    }
    if (result < 0 && result != -EAGAIN)
        recover(ether, result);
}
