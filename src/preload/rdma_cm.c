/* The /dev/infiniband/rdma_cm device, which the stock librdmacm drives by writing commands. */
#include "adapter/cm/id.h"
#include "adapter/cm/service.h"
#include "base/checkers.h"
#include "preload/devices.h"

#include <stdlib.h>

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

const struct device_kind rdma_cm_device = {.end = cm_service_settle,
                                           .open = open_channel,
                                           .close = close_channel,
                                           .write = write_command,
                                           .is_character_device = true};
