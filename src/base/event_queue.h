/*
 * A queue of events for the program, with a descriptor that is readable while any is queued. It is
 * behind async_fd, completion channels and rdma_cm channels.
 *
 * The events stay in a list, and the descriptor only tells the program to look. Waiting is a real
 * read of it, so O_NONBLOCK, signals and cancellation work as they do in Linux's
 * ib_uverbs_event_read(). Each event wakes pollers anew, which edge-triggered epoll needs.
 *
 * The queue allocates nothing and has no lock. Its user holds one in every call but the two that
 * wait, and so only those two are cancellation points.
 */
#pragma once

#include "base/list.h"

enum event_queue_kind {
    /* An eventfd, which is the quickest to wake a thread. */
    EVENT_QUEUE_COUNTER,
    /* A datagram socket that is connected to itself. Closing the queue wakes those who wait. */
    EVENT_QUEUE_SOCKET,
    /* Such a socket that the program has opened as a device, and will close by itself. */
    EVENT_QUEUE_DEVICE,
};

struct event_queue {
    struct list events;
    enum event_queue_kind kind;
    int fd;        /* the program's */
    int own_fd;    /* a kept duplicate, or for a device `fd` itself; -1 while it is the parent's */
    uint64_t name; /* of the socket */
};

/* `flags` may have O_NONBLOCK. Returns 0 or a negative errno. */
int event_queue_open(struct event_queue *queue, enum event_queue_kind kind, int flags);

/* Not for a device. The events are the caller's to free. */
void event_queue_close(struct event_queue *queue);

void event_queue_post(struct event_queue *queue, struct list *event);

/* Wakes pollers again, for a queued event that has recurred. */
void event_queue_repeat(struct event_queue *queue);

/* Withdraws an event. Does nothing if it is on no list. */
void event_queue_remove(struct event_queue *queue, struct list *event);

static inline struct list *event_queue_first(const struct event_queue *queue)
{
    return list_is_empty(&queue->events) ? NULL : queue->events.next;
}

/*
 * Both wait until there may be an event, and return 0 or a negative errno. Waiting for a counter
 * clears it, so the caller must then take an event with event_counter_pop(), if there is one.
 */
int event_socket_wait(int fd);
int event_counter_wait(const struct event_queue *queue);
struct list *event_counter_pop(struct event_queue *queue);

/*
 * The name of a socket, which tells it from any file that gets its number later; or 0. Keeps errno,
 * and is safe in a signal handler.
 */
uint64_t event_socket_name(int fd);

/* In a forked child: forgets the events, and stops using the parent's file. */
void event_queue_disown(struct event_queue *queue);

/* After that, puts a new socket behind the program's descriptor. Returns 0 or a negative errno. */
int event_queue_renew(struct event_queue *queue);
