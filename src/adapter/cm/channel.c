#include "adapter/cm/channel.h"

#include <stdlib.h>

static struct list channels = {&channels, &channels};

int cm_channel_init(struct cm_channel *channel, int flags)
{
    int error = event_queue_open(&channel->queue, EVENT_QUEUE_DEVICE, flags);

    if (error)
        return error;
    list_init(&channel->ids);
    list_append(&channels, &channel->node);
    return 0;
}

static void free_notices(struct cm_channel *channel)
{
    list_for_each (node, &channel->queue.events) {
        list_remove(&cm_notice_at(node)->id_node);
        free(cm_notice_at(node));
    }
}

void cm_channel_destroy(struct cm_channel *channel)
{
    free_notices(channel);
    list_remove(&channel->node);
}

void cm_channels_after_fork(void)
{
    list_for_each (node, &channels) {
        struct cm_channel *channel = container_of(node, struct cm_channel, node);

        free_notices(channel);
        event_queue_disown(&channel->queue);
    }
}
