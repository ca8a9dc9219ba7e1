/* Deadlines in a binary heap. It reads no clock, and allocates only for new timers. */
#pragma once

#include "base/util.h"

struct timer {
    uint64_t deadline;
    uint32_t position; /* in the heap, from 1; 0 when stopped */
};

/* All zeroes is an empty set. */
struct timers {
    struct timer **heap;
    uint32_t running, known, capacity;
};

/* Makes sure that so many calls of timer_init() succeed. Returns 0 or -ENOMEM. */
int timers_reserve(struct timers *timers, uint32_t count);

/* Reserves room for a timer, so that starting it cannot fail. Returns 0 or -ENOMEM. */
int timer_init(struct timers *timers, struct timer *timer);
void timer_destroy(struct timers *timers, struct timer *timer);

/* Starts a timer, or moves a running one. */
void timer_start(struct timers *timers, struct timer *timer, uint64_t deadline);
void timer_stop(struct timers *timers, struct timer *timer);

/* Stops and returns the earliest timer that is due, or returns NULL. */
struct timer *timers_pop_due(struct timers *timers, uint64_t now);
void timers_destroy(struct timers *timers);

static inline uint64_t timers_next_deadline(const struct timers *timers)
{
    return timers->running ? timers->heap[1]->deadline : TIME_NEVER;
}
