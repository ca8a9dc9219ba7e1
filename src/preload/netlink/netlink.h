/*
 * This folder answers RDMA netlink, as Linux's drivers/infiniband/core/nldev.c does. A request is
 * answered in full when it is sent, and each message of the answer waits as one datagram.
 *
 * Callers hold the first shard's lock. Functions return 0 or a negative errno.
 */
#pragma once

#include "adapter/adapter.h"
#include "base/event_queue.h"
#include "preload/netlink/numbers.h"

/* More than the longest, which lists an SRQ's QPs. */
#define NETLINK_MESSAGE_SIZE 2048

struct netlink_datagram {
    struct list node;
    size_t size;
    uint8_t bytes[];
};

struct netlink_client {
    struct event_queue queue; /* of datagrams */
    size_t unread;
    uint32_t port_id;
};

/* requests.c */

/* A bad request is answered with an error. This fails only if answers cannot be queued. */
int netlink_execute(struct netlink_client *client, struct shard *shard, const void *bytes,
                    size_t size);

/* The oldest datagram, or NULL; and dropping it. */
const struct netlink_datagram *netlink_peek(const struct netlink_client *client);
void netlink_drop(struct netlink_client *client);

/* One request, and the message of its answer that is being written. */
struct netlink_call {
    struct netlink_client *client;
    struct shard *shard;
    enum nldev_command command;
    bool is_dump;
    uint32_t sequence;
    struct {
        const uint8_t *bytes; /* NULL if the request lacks it */
        size_t size;
    } given[NLDEV_ATTRIBUTES];
    const struct device *device; /* NULL if the request names none */

    bool has_lost_message;
    size_t size;
    uint8_t message[NETLINK_MESSAGE_SIZE];
};

/* False if the request lacks the attribute, or if that is too short. */
bool netlink_given_u32(const struct netlink_call *call, enum nldev_attribute type, uint32_t *value);

/* messages.c */

/* Begins a message of the answer, which names the device unless that is NULL. */
void netlink_begin(struct netlink_call *call, const struct device *device);
void netlink_end(struct netlink_call *call);

/* The message that ends a dump, and that which answers `request` with an error or with 0. */
void netlink_send_done(struct netlink_call *call, int error);
void netlink_send_status(struct netlink_call *call, const void *request, int error);

void netlink_put(struct netlink_call *call, unsigned type, const void *bytes, size_t size);
void netlink_put_u8(struct netlink_call *call, unsigned type, uint8_t value);
void netlink_put_u32(struct netlink_call *call, unsigned type, uint32_t value);
void netlink_put_u64(struct netlink_call *call, unsigned type, uint64_t value);
void netlink_put_text(struct netlink_call *call, unsigned type, const char *text);

/* An attribute that holds those put until it is closed. Opening returns what closing needs. */
size_t netlink_open(struct netlink_call *call, unsigned type);
void netlink_close(struct netlink_call *call, size_t start);

/* devices.c. Those that need no device are given NULL. */

int netlink_describe_device(struct netlink_call *call, const struct device *device);
int netlink_describe_port(struct netlink_call *call, const struct device *device);
int netlink_describe_system(struct netlink_call *call, const struct device *device);
int netlink_describe_chardev(struct netlink_call *call, const struct device *device);
int netlink_describe_counters(struct netlink_call *call, const struct device *device);

/* resources.c */

int netlink_count_resources(struct netlink_call *call, const struct device *device);
int netlink_list_resources(struct netlink_call *call, const struct device *device);
