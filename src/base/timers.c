#include "base/timers.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>

static void place(struct timers *timers, struct timer *timer, uint32_t position)
{
    timers->heap[position] = timer;
    timer->position = position;
}

/* Puts `timer` where it belongs, starting from the hole at `position`. */
static void settle(struct timers *timers, struct timer *timer, uint32_t position)
{
    struct timer **heap = timers->heap;

    for (; position > 1 && heap[position / 2]->deadline > timer->deadline; position /= 2)
        place(timers, heap[position / 2], position);

    for (uint32_t child; (child = 2 * position) <= timers->running; position = child) {
        if (child < timers->running && heap[child + 1]->deadline < heap[child]->deadline)
            child++;
        if (heap[child]->deadline >= timer->deadline)
            break;
        place(timers, heap[child], position);
    }
    place(timers, timer, position);
}

int timers_reserve(struct timers *timers, uint32_t count)
{
    if (count <= timers->capacity - timers->known)
        return 0;

    uint32_t capacity = MAX(2 * timers->capacity, timers->known + MAX(count, 16));
    struct timer **heap = realloc(timers->heap, (capacity + 1) * sizeof(*heap));

    if (!heap)
        return -ENOMEM;
    timers->heap = heap;
    timers->capacity = capacity;
    return 0;
}

int timer_init(struct timers *timers, struct timer *timer)
{
    if (timers_reserve(timers, 1))
        return -ENOMEM;
    timers->known++;
    *timer = (struct timer){0};
    return 0;
}

void timer_destroy(struct timers *timers, struct timer *timer)
{
    timer_stop(timers, timer);
    timers->known--;
}

void timer_start(struct timers *timers, struct timer *timer, uint64_t deadline)
{
    assert(timer->position || timers->running < timers->known);
    timer->deadline = deadline;
    settle(timers, timer, timer->position ? timer->position : ++timers->running);
}

void timer_stop(struct timers *timers, struct timer *timer)
{
    if (!timer->position)
        return;

    struct timer *last = timers->heap[timers->running--];

    if (last != timer)
        settle(timers, last, timer->position);
    timer->position = 0;
}

struct timer *timers_pop_due(struct timers *timers, uint64_t now)
{
    if (!timers->running || timers->heap[1]->deadline > now)
        return NULL;

    struct timer *timer = timers->heap[1];

    timer_stop(timers, timer);
    return timer;
}

void timers_destroy(struct timers *timers)
{
    free(timers->heap);
    *timers = (struct timers){0};
}
