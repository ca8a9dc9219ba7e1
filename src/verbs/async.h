/* A context's asynchronous events. */
#pragma once

#include "base/list.h"

#include <infiniband/verbs.h>

struct context;

/* What events are about: a QP, a CQ, an SRQ, or a context's device and port. Starts as zeroes. */
struct async_source {
    void *object;       /* NULL for the device and port */
    struct list queued; /* its part of the queue */
    unsigned unacknowledged;

    /* Events for which there was no memory are counted here, so that none is lost. */
    struct list unstored_node;
    uint16_t unstored[IBV_EVENT_WQ_FATAL + 1];
    uint8_t last_unstored;
};

struct async_queue {
    /* The context's async_fd is readable while either of these is not empty. */
    struct list queued;
    struct list unstored; /* sources; their events come after those that are queued */
    struct async_source device;
    struct list node; /* among those of all open contexts */
    int bell;         /* the other end of async_fd */
};

/* Gives a new context its queue and its async_fd. Returns 0 or a negative errno. */
int async_open(struct context *context);
void async_close(struct context *context);
