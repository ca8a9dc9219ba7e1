/* Writing the messages of an answer. */
#include "preload/netlink/netlink.h"

#include <assert.h>
#include <linux/netlink.h>
#include <stdlib.h>

static void append(struct netlink_call *call, const void *bytes, size_t size)
{
    assert(call->size + NLA_ALIGN(size) <= sizeof(call->message));
    memset(call->message + call->size, 0, NLA_ALIGN(size));
    memcpy(call->message + call->size, bytes, size);
    call->size += NLA_ALIGN(size);
}

static void send_as(struct netlink_call *call, uint16_t type, uint16_t flags)
{
    struct nlmsghdr header = {call->size, type, flags, call->sequence, call->client->port_id};
    struct netlink_datagram *datagram = malloc(sizeof(*datagram) + call->size);

    if (!datagram) {
        call->has_lost_message = true;
        return;
    }
    memcpy(call->message, &header, sizeof(header));
    memcpy(datagram->bytes, call->message, call->size);
    datagram->size = call->size;
    event_queue_post(&call->client->queue, &datagram->node);
    call->client->unread++;
}

void netlink_begin(struct netlink_call *call, const struct device *device)
{
    call->size = NLMSG_HDRLEN;
    if (!device)
        return;
    netlink_put_u32(call, NLDEV_DEVICE_INDEX, device->port.index);
    netlink_put_text(call, NLDEV_DEVICE_NAME, device->name);
}

void netlink_end(struct netlink_call *call)
{
    send_as(call, NLDEV_CLIENT << NLDEV_COMMAND_BITS | call->command,
            call->is_dump ? NLM_F_MULTI : 0);
}

void netlink_send_done(struct netlink_call *call, int error)
{
    netlink_begin(call, NULL);
    append(call, &error, sizeof(error));
    send_as(call, NLMSG_DONE, NLM_F_MULTI);
}

void netlink_send_status(struct netlink_call *call, const void *request, int error)
{
    netlink_begin(call, NULL);
    append(call, &error, sizeof(error));
    append(call, request, NLMSG_HDRLEN);
    send_as(call, NLMSG_ERROR, NLM_F_CAPPED); /* only the request's header is repeated */
}

void netlink_put(struct netlink_call *call, unsigned type, const void *bytes, size_t size)
{
    append(call, &(struct nlattr){NLA_HDRLEN + size, type}, NLA_HDRLEN);
    append(call, bytes, size);
}

void netlink_put_u8(struct netlink_call *call, unsigned type, uint8_t value)
{
    netlink_put(call, type, &value, sizeof(value));
}

void netlink_put_u32(struct netlink_call *call, unsigned type, uint32_t value)
{
    netlink_put(call, type, &value, sizeof(value));
}

void netlink_put_u64(struct netlink_call *call, unsigned type, uint64_t value)
{
    netlink_put(call, type, &value, sizeof(value));
}

void netlink_put_text(struct netlink_call *call, unsigned type, const char *text)
{
    netlink_put(call, type, text, strlen(text) + 1);
}

size_t netlink_open(struct netlink_call *call, unsigned type)
{
    netlink_put(call, type, "", 0);
    return call->size - NLA_HDRLEN;
}

void netlink_close(struct netlink_call *call, size_t start)
{
    uint16_t length = call->size - start;

    memcpy(call->message + start + offsetof(struct nlattr, nla_len), &length, sizeof(length));
}
