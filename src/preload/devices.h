/*
 * The character devices that stock libraries drive: /dev/infiniband/rdma_cm, and on InfiniBand
 * umadN and issmN. Sockets of RDMA netlink count as devices too. A descriptor of any but issmN is
 * the socket of an event queue, so polling it needs no stand-in.
 */
#pragma once

#include "base/event_queue.h"

#include <sys/types.h>

struct shard;

/* Each runs under the first shard's lock. What a kind lacks is NULL. Errors are negative errnos. */
struct device_kind {
    void (*begin)(struct shard *shard);
    void (*end)(void);
    int (*open)(unsigned index, int flags, struct event_queue **queue);
    void (*close)(struct event_queue *queue);
    void (*resume)(struct event_queue *queue); /* in a forked child, which now has its own socket */

    /* After -EAGAIN the call waits for the queue, if the descriptor blocks, and is made again. */
    ssize_t (*write)(struct event_queue *queue, const void *bytes, size_t size);
    ssize_t (*read)(struct event_queue *queue, void *bytes, size_t size);
    int (*ioctl)(struct event_queue *queue, unsigned request, void *argument);

    bool is_character_device; /* or else fstat() shows the socket */
};

extern const struct device_kind rdma_cm_device, umad_device;

/* NULL for any other descriptor. */
const struct device_kind *device_kind_of(int fd);

/* Runs an action on a descriptor's queue, under the lock. Returns its result, or a negative errno.
 */
typedef ssize_t device_action(struct event_queue *queue, void *argument);
ssize_t device_act(const struct device_kind *kind, int fd, device_action *action, void *argument);

/* These return a descriptor, or -1 with errno set. */
int device_open(const struct device_kind *kind, unsigned index, int flags);
int issm_open(unsigned index, int flags);

/* Whether the path is of one of the devices. If so, opens it, and sets `fd` as open() would. */
bool device_opens(const char *path, int flags, int *fd);

/* Whether the descriptor is of a device that can be read. If so, reads, and sets `result`. */
bool device_reads(int fd, void *bytes, size_t size, ssize_t *result);

/* Ends the devices among descriptors that the program is about to close. Keeps errno. */
void devices_close_range(unsigned first, unsigned last);
