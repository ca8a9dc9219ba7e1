#include "base/watch.h"

#include "base/checkers.h"
#include "base/clock.h"
#include "base/descriptor.h"
#include "base/portable.h"

#include <errno.h>
#include <limits.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

int watch_set_open(struct watch_set *set)
{
    /* Edge-triggered, so that the doorbell need never be read. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.ptr = NULL};

    *set = (struct watch_set){.epoll = -1, .doorbell = -1};
    if ((set->epoll = descriptor_keep(epoll_create1(EPOLL_CLOEXEC))) < 0 ||
        (set->doorbell = descriptor_keep(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))) < 0 ||
        epoll_ctl(set->epoll, EPOLL_CTL_ADD, set->doorbell, &event))
        return -errno;
    return 0;
}

void watch_set_close(struct watch_set *set)
{
    descriptor_close(set->doorbell);
    descriptor_close(set->epoll);
}

int watch_add(struct watch_set *set, struct watch *watch)
{
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = watch};

    return epoll_ctl(set->epoll, EPOLL_CTL_ADD, watch->fd, &event) ? -errno : 0;
}

void watch_remove(struct watch_set *set, struct watch *watch)
{
    epoll_ctl(set->epoll, EPOLL_CTL_DEL, watch->fd, NULL);
    set->removals++;
}

void watch_writing(struct watch_set *set, struct watch *watch, bool is_wanted)
{
    struct epoll_event event = {.events = EPOLLIN | (is_wanted ? EPOLLOUT : 0), .data.ptr = watch};

    epoll_ctl(set->epoll, EPOLL_CTL_MOD, watch->fd, &event);
}

int watch_wait(const struct watch_set *set, struct watch_batch *batch, uint64_t timeout)
{
    static atomic_bool lacks_pwait2; /* before Linux 5.11, or under an old seccomp filter */
    struct timespec precise = timespec_of(timeout);

    if (!lacks_pwait2 && !is_on_valgrind()) {
        batch->count = (int)syscall(SYS_epoll_pwait2, set->epoll, batch->events, WATCH_BATCH,
                                    timeout == TIME_NEVER ? NULL : &precise, NULL, 0);
        if (batch->count >= 0 || (errno != ENOSYS && errno != EPERM))
            return batch->count;
        lacks_pwait2 = true;
    }

    uint64_t milliseconds = timeout / MILLISECOND + (timeout != 0);

    return batch->count = epoll_wait(set->epoll, batch->events, WATCH_BATCH,
                                     milliseconds > INT_MAX ? -1 : (int)milliseconds);
}

/*
 * If a watch was removed during the wait, an event may point to freed memory. So the batch is
 * dropped, and epoll reports again what is still ready.
 */
void watch_dispatch(struct watch_set *set, const struct watch_batch *batch)
{
    for (int i = 0; i < batch->count && set->removals == batch->removals; i++) {
        struct watch *watch = batch->events[i].data.ptr;

        if (watch)
            watch->ready(watch);
    }
}

void doorbell_ring(int doorbell)
{
    int saved_errno = errno;
    uint64_t one = 1;

    /* Not write(), where a thread could be cancelled with a lock held. */
    if (descriptor_is_kept(doorbell))
        syscall(SYS_write, doorbell, &one, sizeof(one));
    errno = saved_errno;
}
