/*
 * A lost wake-up: a CQ holds entries, its channel has no event, and a thread sleeps on that
 * channel. The kernel says what each thread waits for, so poll(), select() and epoll count as well
 * as ibv_get_cq_event().
 */
#include "base/clock.h"
#include "base/descriptor.h"
#include "memory/guarded.h"
#include "verbs/channel.h"
#include "verbs/strict/inside.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOOK_INTERVAL (250 * MILLISECOND)

enum { ENOUGH_LOOKS = 4, MOST_POLLED = 1024 };

static uint64_t next_look = TIME_NEVER;

static void look_soon(void)
{
    if (next_look == TIME_NEVER)
        tracking_wake_by(next_look = clock_now() + LOOK_INTERVAL);
}

void sleepers_note_entry(struct cq *cq, struct site *site, bool is_receive)
{
    if (!cq->count)
        cq->waking.oldest = site;
    cq->waking.has_had_receive |= is_receive;
    if (cq->ibv.channel)
        look_soon();
}

void sleepers_note_arming(struct cq *cq)
{
    cq->waking.armed = site_here();
    cq->waking.was_armed_late = cq->count;
    cq->waking.looks = 0;
    look_soon();
}

static const char *read_text(const char *path)
{
    static char text[1 << 16];
    int fd = descriptor_keep(open(path, O_RDONLY | O_CLOEXEC));
    long size = fd < 0 ? 0 : syscall(SYS_read, fd, text, sizeof(text) - 1);

    descriptor_close(fd);
    text[MAX(size, 0)] = '\0';
    return text;
}

static bool is_in_epoll(int epoll, int fd)
{
    char path[64];

    snprintf(path, sizeof(path), "/proc/self/fdinfo/%d", epoll);
    for (const char *at = read_text(path); (at = strstr(at, "tfd:"));)
        if (strtol(at += 4, NULL, 10) == fd)
            return true;
    return false;
}

static bool is_polled(uintptr_t array, unsigned long count, int fd)
{
    struct pollfd entry;

    for (unsigned i = 0; i < MIN(count, MOST_POLLED); i++)
        if (guarded_copy(&entry, (struct pollfd *)array + i, sizeof(entry)) && entry.fd == fd)
            return true;
    return false;
}

static bool is_selected(unsigned long count, uintptr_t set, int fd)
{
    unsigned long word, bits = 8 * sizeof(word);

    return set && (unsigned long)fd < count &&
           guarded_copy(&word, (unsigned long *)set + fd / bits, sizeof(word)) &&
           (word >> fd % bits & 1);
}

static bool call_waits_on(long call, const unsigned long arguments[2],
                          const struct channel *channel)
{
    int fd = channel->queue.fd;

    switch (call) {
    case SYS_read:
        return (int)arguments[0] == fd || (int)arguments[0] == channel->queue.own_fd;
#ifdef SYS_poll
    case SYS_poll:
#endif
    case SYS_ppoll:
        return is_polled(arguments[0], arguments[1], fd);
#ifdef SYS_select
    case SYS_select:
#endif
    case SYS_pselect6:
        return is_selected(arguments[0], arguments[1], fd);
#ifdef SYS_epoll_wait
    case SYS_epoll_wait:
#endif
    case SYS_epoll_pwait:
    case SYS_epoll_pwait2:
        return is_in_epoll((int)arguments[0], fd);
    default:
        return false;
    }
}

static bool has_sleeper(const struct channel *channel)
{
    bool is_found = false;
    char path[320], *at;

    descriptors_lock();

    DIR *tasks = opendir("/proc/self/task");

    for (const struct dirent *task; tasks && !is_found && (task = readdir(tasks));) {
        snprintf(path, sizeof(path), "/proc/self/task/%s/syscall", task->d_name);

        const char *text = read_text(path);
        long call = strtol(text, &at, 10);
        bool is_in_call = at != text;
        unsigned long first = strtoul(at, &at, 16);

        is_found = is_in_call &&
                   call_waits_on(call, (unsigned long[]){first, strtoul(at, NULL, 16)}, channel);
    }
    if (tasks)
        closedir(tasks);
    descriptors_unlock();
    return is_found;
}

/* Walks the CQs of all devices, from a cursor and a port of 0. */
static struct cq *next_cq(uint32_t *cursor, unsigned *port)
{
    struct adapter *adapter = tracking.shard->adapter;

    for (; *port < adapter->config.port_count; ++*port, *cursor = 0) {
        struct cq *cq = adapter_next_queue(adapter, QUEUE_CQ, *port, cursor);

        if (cq)
            return cq;
    }
    return NULL;
}

/* A program may poll its sends at its leisure, and sleep for another CQ of the channel. */
static bool has_armed_fellow(const struct cq *cq)
{
    uint32_t cursor = 0;
    unsigned port = 0;

    for (const struct cq *other; (other = next_cq(&cursor, &port));)
        if (other != cq && other->ibv.channel == cq->ibv.channel && other->arming)
            return true;
    return false;
}

/* Entries that came after arming for solicited events are meant to wake nobody. */
static bool is_stranded(struct cq *cq)
{
    struct channel *channel = channel_of(cq->ibv.channel);

    if (cq->arming ? !cq->waking.was_armed_late
                   : !cq->waking.armed && !cq->waking.has_had_receive && has_armed_fellow(cq))
        return false;
    lock_acquire(&channel->lock);

    bool has_event = event_queue_first(&channel->queue);

    lock_release(&channel->lock);
    return !has_event && has_sleeper(channel);
}

static void report(const struct cq *cq)
{
    const char *cause =
        cq->arming
            ? "they were there before ibv_req_notify_cq, so poll until it is empty after arming"
        : cq->waking.armed
            ? "its last event disarmed it, so call ibv_req_notify_cq again, and then poll"
            : "it was never armed with ibv_req_notify_cq";

    finding_report(FINDING_LOST_WAKEUP,
                   SIDES({"last armed", site_frames(cq->waking.armed)},
                         {"the entry's request was posted", site_frames(cq->waking.oldest)}),
                   "a thread sleeps on the completion channel while CQ %u holds %u entr%s, and no "
                   "event will come: %s",
                   cq->ibv.handle, cq->count, cq->count == 1 ? "y" : "ies", cause);
}

uint64_t sleepers_advance(uint64_t now)
{
    int saved_errno = errno, cancel_state;
    uint32_t cursor = 0;
    unsigned port = 0;

    if (now < next_look)
        return next_look;
    next_look = TIME_NEVER;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    for (struct cq *cq; (cq = next_cq(&cursor, &port));) {
        if (!cq->ibv.channel || cq->count <= cq->gauges->holes || cq->waking.looks >= ENOUGH_LOOKS)
            continue;
        next_look = now + LOOK_INTERVAL;
        cq->waking.looks = is_stranded(cq) ? cq->waking.looks + 1 : 0;
        if (cq->waking.looks == ENOUGH_LOOKS)
            report(cq);
    }
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
    return next_look;
}
