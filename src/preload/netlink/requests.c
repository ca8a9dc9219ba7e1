/* Checking a program's requests, and finding who answers each. */
#include "node/identity.h"
#include "preload/netlink/netlink.h"

#include <linux/netlink.h>
#include <stdlib.h>

/* It stands for a full receive buffer, so a program that never reads does not fill the memory. */
#define MAX_UNREAD 4096

enum subject {
    NO_DEVICE,
    ONE_DEVICE,
    ANY_DEVICE, /* a dump is of all of them */
};

static const struct command {
    int (*answer)(struct netlink_call *call, const struct device *device);
    enum subject subject;
} commands[NLDEV_COMMANDS] = {
    [NLDEV_GET] = {netlink_describe_device, ANY_DEVICE},
    [NLDEV_GET_PORT] = {netlink_describe_port, ONE_DEVICE},
    [NLDEV_GET_SYSTEM] = {netlink_describe_system, NO_DEVICE},
    [NLDEV_GET_CHARDEV] = {netlink_describe_chardev, NO_DEVICE},
    [NLDEV_GET_STATISTICS] = {netlink_describe_counters, ONE_DEVICE},
    [NLDEV_GET_COUNTER_STATUS] = {netlink_describe_counters, ONE_DEVICE},
    [NLDEV_GET_SUMMARY] = {netlink_count_resources, ANY_DEVICE},
    [NLDEV_GET_QP] = {netlink_list_resources, ONE_DEVICE},
    [NLDEV_GET_CM_ID] = {netlink_list_resources, ONE_DEVICE},
    [NLDEV_GET_CQ] = {netlink_list_resources, ONE_DEVICE},
    [NLDEV_GET_MR] = {netlink_list_resources, ONE_DEVICE},
    [NLDEV_GET_PD] = {netlink_list_resources, ONE_DEVICE},
    [NLDEV_GET_CONTEXT] = {netlink_list_resources, ONE_DEVICE},
    [NLDEV_GET_SRQ] = {netlink_list_resources, ONE_DEVICE},
};

bool netlink_given_u32(const struct netlink_call *call, enum nldev_attribute type, uint32_t *value)
{
    if (call->given[type].size < sizeof(*value))
        return false;
    memcpy(value, call->given[type].bytes, sizeof(*value));
    return true;
}

/* As in Linux's nla_parse_deprecated(), unknown attributes and a broken end are ignored. */
static void take_attributes(struct netlink_call *call, const uint8_t *bytes, size_t size)
{
    struct nlattr header;

    for (size_t at = 0; at + NLA_HDRLEN <= size; at += NLA_ALIGN(header.nla_len)) {
        memcpy(&header, bytes + at, sizeof(header));
        if (header.nla_len < NLA_HDRLEN || header.nla_len > size - at)
            return;

        unsigned type = header.nla_type & NLA_TYPE_MASK;

        if (type < NLDEV_ATTRIBUTES) {
            call->given[type].bytes = bytes + at + NLA_HDRLEN;
            call->given[type].size = header.nla_len - NLA_HDRLEN;
        }
    }
}

static int answer(struct netlink_call *call, const struct command *command)
{
    unsigned count = 0;
    const struct device *devices = process_devices(&count);
    uint32_t index, port;
    int error = 0;

    if (command->subject == ANY_DEVICE && call->is_dump) {
        for (index = 0; !error && index < count; index++)
            if (!devices[index].port.is_removed)
                error = command->answer(call, &devices[index]);
        return error;
    }
    if (netlink_given_u32(call, NLDEV_DEVICE_INDEX, &index)) {
        if (index >= count || devices[index].port.is_removed)
            return -EINVAL;
        call->device = &devices[index];
    }
    if ((command->subject != NO_DEVICE && !call->device) ||
        (netlink_given_u32(call, NLDEV_PORT_INDEX, &port) && port != DEVICE_PORT))
        return -EINVAL;
    return command->answer(call, call->device);
}

static void execute(struct netlink_call *call, const struct nlmsghdr *header, const uint8_t *bytes)
{
    unsigned number = header->nlmsg_type % (1U << NLDEV_COMMAND_BITS);
    int error;

    if (!(header->nlmsg_flags & NLM_F_REQUEST) || header->nlmsg_type < NLMSG_MIN_TYPE) {
        error = 0;
    } else if (header->nlmsg_type >> NLDEV_COMMAND_BITS != NLDEV_CLIENT ||
               number >= NLDEV_COMMANDS) {
        error = -EINVAL;
    } else if (!commands[number].answer) {
        error = -EOPNOTSUPP;
    } else {
        call->command = number;
        call->is_dump = header->nlmsg_flags & NLM_F_DUMP;
        take_attributes(call, bytes + NLMSG_HDRLEN, header->nlmsg_len - NLMSG_HDRLEN);
        error = answer(call, &commands[number]);
    }
    if (call->is_dump)
        netlink_send_done(call, error);
    else if (error || header->nlmsg_flags & NLM_F_ACK)
        netlink_send_status(call, bytes, error);
}

int netlink_execute(struct netlink_client *client, struct shard *shard, const void *bytes,
                    size_t size)
{
    struct nlmsghdr header;

    for (size_t at = 0; at + NLMSG_HDRLEN <= size; at += NLMSG_ALIGN(header.nlmsg_len)) {
        const uint8_t *request = (const uint8_t *)bytes + at;

        memcpy(&header, request, sizeof(header));
        if (header.nlmsg_len < NLMSG_HDRLEN || header.nlmsg_len > size - at)
            break;
        if (client->unread > MAX_UNREAD)
            return -ENOBUFS;

        struct netlink_call call = {.client = client, .shard = shard, .sequence = header.nlmsg_seq};

        execute(&call, &header, request);
        if (call.has_lost_message)
            return -ENOBUFS;
    }
    return 0;
}

const struct netlink_datagram *netlink_peek(const struct netlink_client *client)
{
    struct list *node = event_queue_first(&client->queue);

    return node ? container_of(node, struct netlink_datagram, node) : NULL;
}

void netlink_drop(struct netlink_client *client)
{
    struct list *node = event_queue_first(&client->queue);

    event_queue_remove(&client->queue, node);
    client->unread--;
    free(container_of(node, struct netlink_datagram, node));
}
