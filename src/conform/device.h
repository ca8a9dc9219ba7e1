/* The device under test, opened afresh in each process of each check. */
#pragma once

#include "conform/check.h"

#include <infiniband/verbs.h>
#include <sys/socket.h>

/* What the user chose. It lies in shared memory, where the first open fills in the defaults. */
extern struct target {
    char name[IBV_SYSFS_NAME_MAX]; /* empty: the first device */
    int port;
    int gid_index;                   /* negative: the best one */
    struct sockaddr_storage address; /* AF_UNSPEC: the GID's, if it holds one */
} * target;

extern struct device {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr attr;
    struct ibv_device_attr_ex attr_ex;
    struct ibv_port_attr port;
    union ibv_gid gid;
    size_t mtu; /* in bytes */
} dev;

void device_open(void);
void device_close(void);

static inline bool device_has(unsigned capability)
{
    return dev.attr.device_cap_flags & capability;
}

/* The path from the port to itself, from and to the GID at `gid_index`. */
struct ibv_ah_attr own_path(int gid_index);
/* The IP address in a RoCE v2 GID. False for a GID of another type. */
bool gid_address(const struct ibv_gid_entry *entry, struct sockaddr_storage *address);

/* Takes and acknowledges the next asynchronous event about a QP, CQ or SRQ, if one comes. */
bool next_event(struct ibv_async_event *event, int timeout_ms);
void expect_event(enum ibv_event_type type, const void *object);
void expect_no_event(void);
