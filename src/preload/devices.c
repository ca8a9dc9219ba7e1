/*
 * The devices' descriptors, and the stand-ins that must know them: write(), ioctl() and fstat().
 * Any other descriptor costs those calls two loads, and no lock or system call.
 */

/* These would rename the very functions that are defined here. */
#undef _FILE_OFFSET_BITS
#undef _TIME_BITS

#include "preload/devices.h"

#include "adapter/adapter.h"
#include "adapter/cm/channel.h"
#include "preload/preload.h"
#include "preload/view.h"
#include "preload/view_counters.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

enum { PAGE_SLOTS = 1024, PAGES = 1024, RDMA_IOCTL_TYPE = 0x1b };

/* What we know of a descriptor's number. The program may since have reused it behind our back. */
struct slot {
    _Atomic uint64_t name; /* of the queue's socket, or 0 */
    _Atomic pid_t owner;
    const struct device_kind *_Atomic kind;
    struct event_queue *queue; /* under the first shard's lock */
};

static struct slot *_Atomic pages[PAGES];

static struct slot *slot_of(int fd)
{
    unsigned number = fd;
    struct slot *page = number / PAGE_SLOTS < PAGES ? pages[number / PAGE_SLOTS] : NULL;

    return page ? &page[number % PAGE_SLOTS] : NULL;
}

const struct device_kind *device_kind_of(int fd)
{
    const struct slot *slot = slot_of(fd);
    uint64_t name = slot ? slot->name : 0;

    return unlikely(name) && event_socket_name(fd) == name ? slot->kind : NULL;
}

/* One call on a device. It holds the first shard's lock, and so its thread cannot be cancelled. */
struct device_call {
    const struct device_kind *kind;
    struct shard *shard;
    int cancel_state, saved_errno;
};

static int begin_call(struct device_call *call, const struct device_kind *kind)
{
    call->kind = kind;
    call->saved_errno = errno;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &call->cancel_state);
    if (!(call->shard = cm_abi.open_shard()))
        return -errno;
    if (kind->begin)
        kind->begin(call->shard);
    return 0;
}

static void end_call(const struct device_call *call)
{
    if (call->shard && call->kind->end)
        call->kind->end();
    if (call->shard)
        shard_leave(call->shard);
    pthread_setcancelstate(call->cancel_state, NULL);
    errno = call->saved_errno;
}

/* What was there may be of another kind than the call is. */
static void empty_slot(struct slot *slot, struct shard *shard)
{
    const struct device_kind *kind = slot->kind;
    struct event_queue *queue = slot->queue;

    slot->name = 0;
    slot->queue = NULL;
    if (!queue)
        return;
    if (kind->begin)
        kind->begin(shard);
    kind->close(queue);
    if (kind->end)
        kind->end();
}

static void fill_slot(struct slot *slot, const struct device_kind *kind, struct event_queue *queue)
{
    slot->queue = queue;
    slot->kind = kind;
    slot->owner = getpid();
    slot->name = queue->name;
}

static int add_queue(const struct device_call *call, struct event_queue *queue)
{
    unsigned page = queue->fd / PAGE_SLOTS;

    if (page >= PAGES)
        return -EMFILE;
    if (!pages[page])
        pages[page] = calloc(PAGE_SLOTS, sizeof(struct slot));

    struct slot *slot = slot_of(queue->fd);

    if (!slot)
        return -ENOMEM;
    empty_slot(slot, call->shard);
    fill_slot(slot, call->kind, queue);
    return queue->fd;
}

int device_open(const struct device_kind *kind, unsigned index, int flags)
{
    struct device_call call;
    struct event_queue *queue = NULL;
    int result = begin_call(&call, kind) ?: kind->open(index, flags, &queue);

    if (queue && (result = add_queue(&call, queue)) < 0) {
        int fd = queue->fd;

        kind->close(queue);
        close(fd);
    }
    end_call(&call);
    return result < 0 ? fail_minus_one(-result) : result;
}

/* The index of an InfiniBand device, if the name is the prefix and that; or else -ENOENT. */
static int index_in(const char *name, const char *prefix)
{
    char expected[16];
    unsigned count;

    if (strncmp(name, prefix, strlen(prefix)) != 0)
        return -ENOENT;

    const struct device *devices = process_devices(&count);

    for (unsigned index = 0; devices && devices->port.subnet && index < count; index++) {
        snprintf(expected, sizeof(expected), "%s%u", prefix, index);
        if (strcmp(name, expected) == 0)
            return (int)index;
    }
    return -ENOENT;
}

/* Out of line, since other paths may be opened by a signal handler with little stack. */
static OUT_OF_LINE bool open_by_name(const char *name, int flags, int *fd)
{
    int index;

    if (strcmp(name, "rdma_cm") == 0)
        *fd = device_open(&rdma_cm_device, 0, flags);
    else if ((index = index_in(name, "umad")) >= 0)
        *fd = device_open(&umad_device, index, flags);
    else if ((index = index_in(name, "issm")) >= 0)
        *fd = issm_open(index, flags);
    else
        return false;
    return true;
}

bool device_opens(const char *path, int flags, int *fd)
{
    const char *name = flags & (O_PATH | O_DIRECTORY) ? NULL : view_device_name(path);

    return unlikely(name) && open_by_name(name, flags, fd);
}

static int find_queue(const struct device_call *call, int fd, struct event_queue **queue)
{
    struct slot *slot = slot_of(fd);

    if (!(*queue = slot->queue) || slot->kind != call->kind) /* another thread has closed it */
        return -EBADF;
    if ((*queue)->own_fd >= 0)
        return 0;

    /* It was inherited through a fork. */
    int error = event_queue_renew(*queue);

    if (error)
        return error;
    fill_slot(slot, call->kind, *queue);
    if (call->kind->resume)
        call->kind->resume(*queue);
    return 0;
}

ssize_t device_act(const struct device_kind *kind, int fd, device_action *action, void *argument)
{
    struct device_call call;
    struct event_queue *queue = NULL;
    ssize_t result = begin_call(&call, kind) ?: find_queue(&call, fd, &queue);

    if (!result)
        result = action(queue, argument);
    end_call(&call);
    return result;
}

enum operation { WRITE, READ, IOCTL };

/* For an ioctl, `size` is the request. */
static ssize_t operate(const struct device_kind *kind, int fd, enum operation operation,
                       void *bytes, size_t size)
{
    for (;;) {
        struct device_call call;
        struct event_queue *queue = NULL;
        ssize_t result = begin_call(&call, kind) ?: find_queue(&call, fd, &queue);

        if (!result)
            result = operation == WRITE  ? kind->write(queue, bytes, size)
                     : operation == READ ? kind->read(queue, bytes, size)
                                         : kind->ioctl(queue, size, bytes);

        bool must_wait = call.shard && result == -EAGAIN && operation != IOCTL;

        /* A program whose descriptor does not block will probably go on polling, and not sleep. */
        if (must_wait && !(fcntl(fd, F_GETFL) & O_NONBLOCK))
            shard_expect_sleep(call.shard);
        end_call(&call);
        if (result >= 0)
            return result;
        if (must_wait)
            result = event_socket_wait(fd);
        if (result)
            return fail_minus_one((int)-result);
    }
}

bool device_reads(int fd, void *bytes, size_t size, ssize_t *result)
{
    const struct device_kind *kind = device_kind_of(fd);

    if (likely(!kind) || !kind->read)
        return false;
    *result = operate(kind, fd, READ, bytes, size);
    return true;
}

/*
 * Only the process that owns a device ends it. A forked child just closes its copy of the
 * descriptor, and need not start an adapter for that. A child of vfork() must not touch its
 * parent's memory.
 */
static void close_device(const struct device_kind *kind, int fd)
{
    struct slot *slot = slot_of(fd);
    struct device_call call;

    if (!kind || slot->owner != getpid())
        return;
    if (begin_call(&call, kind) == 0)
        empty_slot(slot, call.shard);
    end_call(&call);
}

void devices_close_range(unsigned first, unsigned last)
{
    for (unsigned fd = first; fd <= last && fd < PAGES * PAGE_SLOTS; fd++) {
        if (!pages[fd / PAGE_SLOTS])
            fd |= PAGE_SLOTS - 1;
        else
            close_device(device_kind_of((int)fd), (int)fd);
    }
}

NEXT(ioctl)
NEXT(write)
NEXT_STAT(fstat, __fxstat, (int fd, struct stat *status), fd, status)

EXPORT ssize_t write(int fd, const void *bytes, size_t size)
{
    const struct device_kind *kind = device_kind_of(fd);

    return kind ? operate(kind, fd, WRITE, (void *)bytes, size) : next_write()(fd, bytes, size);
}

#ifdef __GLIBC__
typedef unsigned long ioctl_request;
#else
typedef int ioctl_request;
#endif

/* The requests that any file takes, such as FIONBIO, go to the socket. */
EXPORT int ioctl(int fd, ioctl_request request, ...)
{
    const struct device_kind *kind =
        (request >> 8 & 0xff) == RDMA_IOCTL_TYPE ? device_kind_of(fd) : NULL;
    va_list rest;

    va_start(rest, request);

    void *argument = va_arg(rest, void *);

    va_end(rest);
    return kind && kind->ioctl ? (int)operate(kind, fd, IOCTL, argument, (unsigned)request)
                               : next_ioctl()(fd, request, argument);
}

/*
 * librdmacm checks that its descriptor is a character device. cp checks that a live file's
 * descriptor is the file that stat() showed at its path.
 */
static int disguise(int result, int fd, mode_t *mode, dev_t *device, dev_t *file_system,
                    ino_t *inode)
{
    const struct device_kind *kind = result ? NULL : device_kind_of(fd);
    struct stat shown;

    if (kind && kind->is_character_device) {
        *mode = S_IFCHR | 0666;
        *device = makedev(VIEW_NODE_MAJOR, VIEW_NODE_MINOR);
    } else if (result == 0 && unlikely(view_may_be_live(fd)) && view_stat_live_file(fd, &shown)) {
        *mode = shown.st_mode;
        *file_system = shown.st_dev;
        *inode = shown.st_ino;
    }
    return result;
}

#define DISGUISE(result, fd, status)                                                               \
    disguise(result, fd, &(status)->st_mode, &(status)->st_rdev, &(status)->st_dev,                \
             &(status)->st_ino)

EXPORT int fstat(int fd, struct stat *status)
{
    return DISGUISE(next_fstat()(fd, status), fd, status);
}

#ifdef __GLIBC__
NEXT_STAT(fstat64, __fxstat64, (int fd, struct stat64 *status), fd, status)

EXPORT int fstat64(int fd, struct stat64 *status)
{
    return DISGUISE(next_fstat64()(fd, status), fd, status);
}

/*
 * Programs built for glibc before 2.33 call these. So does a sanitizer's fstat(), which is why they
 * must not call fstat() by name.
 */
EXPORT int __fxstat(int version, int fd, struct stat *status)
{
    (void)version;
    return DISGUISE(next_fstat()(fd, status), fd, status);
}

EXPORT int __fxstat64(int version, int fd, struct stat64 *status)
{
    (void)version;
    return DISGUISE(next_fstat64()(fd, status), fd, status);
}
#endif
