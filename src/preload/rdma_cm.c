/* The /dev/infiniband/rdma_cm device, which the stock librdmacm drives by writing commands. */
#include "adapter/cm/id.h"
#include "adapter/cm/service.h"
#include "base/checkers.h"
#include "preload/devices.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

enum { MISC_MAJOR = 10 };

static struct cm_channel *channel_of(struct event_queue *queue)
{
    return container_of(queue, struct cm_channel, queue);
}

static int open_channel(unsigned index, int flags, struct event_queue **queue)
{
    struct cm_channel *channel = malloc(sizeof(*channel));
    int error = channel ? cm_channel_init(channel, flags) : -ENOMEM;

    (void)index;
    if (error)
        free(channel);
    else
        *queue = &channel->queue;
    return error;
}

static void close_channel(struct event_queue *queue)
{
    struct cm_channel *channel = channel_of(queue);

    list_for_each (node, &channel->ids)
        cm_id_destroy(container_of(node, struct cm_id, channel_node));
    cm_channel_destroy(channel);
    free(channel);
}

static ssize_t write_command(struct event_queue *queue, const void *bytes, size_t size)
{
    /* An event that one thread takes comes after the command of another that caused it. */
    checkers_give(&cm_abi);

    int error = cm_abi.execute(channel_of(queue), bytes, size);

    checkers_take(&cm_abi);
    return error ?: (ssize_t)size;
}

/* Where the kernel has the device too, librdmacm learns its number by netlink, and compares. */
static dev_t device_number(void)
{
    char text[32] = "", *colon;
    int saved = errno;
    int fd = syscall(SYS_openat, AT_FDCWD, "/sys/class/misc/rdma_cm/dev", O_RDONLY | O_CLOEXEC);

    if (fd >= 0) {
        syscall(SYS_read, fd, text, sizeof(text) - 1);
        syscall(SYS_close, fd);
    }
    errno = saved;
    colon = strchr(text, ':');
    return makedev(MISC_MAJOR, colon ? strtoul(colon + 1, NULL, 10) : 0);
}

const struct device_kind rdma_cm_device = {.end = cm_service_settle,
                                           .open = open_channel,
                                           .close = close_channel,
                                           .write = write_command,
                                           .number = device_number};
