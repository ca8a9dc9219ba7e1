/* A context's asynchronous events. They have a lock of their own, taken after the adapter's. */
#pragma once

#include "base/event_queue.h"
#include "port/port.h"

#include <infiniband/verbs.h>

struct adapter;
struct context;
struct devx_object;

/* What events are about: a QP, a CQ, an SRQ, or a context's device and port. Starts as zeroes. */
struct async_source {
    void *object;       /* NULL for the device and port */
    struct list queued; /* its part of the queue */
    unsigned unacknowledged;
    struct devx_object *devx; /* if DEVX has made it: its events then go to that object */

    /* Events for which there was no memory are counted here, so that none is lost. */
    struct list unstored_node;
    uint16_t unstored[IBV_EVENT_WQ_FATAL + 1];
    uint8_t last_unstored;
};

struct async_queue {
    struct event_queue queue;
    struct list unstored; /* sources; their events come after the stored ones */
    struct list overflow; /* stands for all of those, as the last entry of `queue` */
    struct async_source device;
    struct list node; /* among those of all open contexts */
};

/* Gives a new context its queue and its async_fd. Returns 0 or a negative errno. */
int async_open(struct context *context);
void async_close(struct context *context);

/* Queues an event for ibv_get_async_event(). */
void async_post(struct ibv_context *context, const struct ibv_async_event *event);

/* Tells every context of a device: for adapter_face.port_changed. */
void async_broadcast(unsigned device, enum ibv_event_type type);
void async_port_changed(struct adapter *adapter, const struct port *port);
void async_port_event(struct adapter *adapter, const struct port *port, enum port_event event);

/*
 * Drops the queued events of an ibv_qp, ibv_cq or ibv_srq, and waits until those that the program
 * took are acknowledged. Call it without any shard's lock, once no more can be posted.
 */
void async_forget(struct ibv_context *context, struct async_source *source);
