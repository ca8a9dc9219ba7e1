/* Descriptors that one thread waits for, and the doorbell by which others wake it. */
#pragma once

#include "base/util.h"

#include <sys/epoll.h>

#define WATCH_BATCH 32

struct watch {
    int fd;
    void (*ready)(struct watch *watch);
};

struct watch_set {
    int epoll, doorbell;
    unsigned removals;
};

/* What one wait found. Set `removals` from the set, under its owner's lock, before the wait. */
struct watch_batch {
    unsigned removals;
    int count;
    struct epoll_event events[WATCH_BATCH];
};

/* Returns 0 or a negative errno. Close it in either case. */
int watch_set_open(struct watch_set *set);
void watch_set_close(struct watch_set *set);

/* Adding returns 0 or a negative errno. A watch is called when its descriptor is readable. */
int watch_add(struct watch_set *set, struct watch *watch);
void watch_remove(struct watch_set *set, struct watch *watch);

/* Sets whether a watch is also called when its descriptor is writable. */
void watch_writing(struct watch_set *set, struct watch *watch, bool is_wanted);

/* Needs no lock. Returns the number of events, or -1 and errno. `timeout` may be TIME_NEVER. */
int watch_wait(const struct watch_set *set, struct watch_batch *batch, uint64_t timeout);

/* Calls the watches that a wait found ready. */
void watch_dispatch(struct watch_set *set, const struct watch_batch *batch);

/* Wakes whoever waits on an eventfd. Keeps errno. */
void doorbell_ring(int doorbell);
