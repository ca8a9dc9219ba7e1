/*
 * The descriptors of /dev/infiniband/rdma_cm, and the stand-ins that must know them: write() and
 * fstat(). Any other descriptor costs those calls two loads, and no lock or system call.
 */

/* These would rename the very functions that are defined here. */
#undef _FILE_OFFSET_BITS
#undef _TIME_BITS

#include "preload/rdma_cm.h"

#include "adapter/cm/id.h"
#include "adapter/cm/service.h"
#include "adapter/shard.h"
#include "preload/preload.h"
#include "preload/view_counters.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

enum { PAGE_SLOTS = 1024, PAGES = 1024, MISC_MAJOR = 10 };

/* What we know of a descriptor's number. The program may since have reused it behind our back. */
struct slot {
    _Atomic uint64_t name; /* of the channel, or 0 */
    _Atomic pid_t owner;
    struct cm_channel *channel; /* under the first shard's lock */
};

static struct slot *_Atomic pages[PAGES];

static struct slot *slot_of(int fd)
{
    unsigned number = fd;
    struct slot *page = number / PAGE_SLOTS < PAGES ? pages[number / PAGE_SLOTS] : NULL;

    return page ? &page[number % PAGE_SLOTS] : NULL;
}

static bool is_channel(int fd)
{
    const struct slot *slot = slot_of(fd);
    uint64_t name = slot ? slot->name : 0;

    return unlikely(name) && event_socket_name(fd) == name;
}

/* One call on the device. It holds the first shard's lock, and so its thread cannot be cancelled.
 */
struct device_call {
    struct shard *shard;
    int cancel_state, saved_errno;
};

static int begin_call(struct device_call *call)
{
    call->saved_errno = errno;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &call->cancel_state);
    call->shard = cm_abi.open_shard();
    return call->shard ? 0 : -errno;
}

static void end_call(const struct device_call *call)
{
    if (call->shard) {
        cm_service_settle();
        shard_leave(call->shard);
    }
    pthread_setcancelstate(call->cancel_state, NULL);
    errno = call->saved_errno;
}

static void empty_slot(struct slot *slot)
{
    struct cm_channel *channel = slot->channel;

    slot->name = 0;
    slot->channel = NULL;
    if (!channel)
        return;
    list_for_each (node, &channel->ids)
        cm_id_destroy(container_of(node, struct cm_id, channel_node));
    cm_channel_destroy(channel);
    free(channel);
}

static void fill_slot(struct slot *slot, struct cm_channel *channel)
{
    slot->channel = channel;
    slot->owner = getpid();
    slot->name = channel->queue.name;
}

static int add_channel(struct cm_channel *channel)
{
    unsigned page = channel->queue.fd / PAGE_SLOTS;

    if (page >= PAGES)
        return -EMFILE;
    if (!pages[page])
        pages[page] = calloc(PAGE_SLOTS, sizeof(struct slot));

    struct slot *slot = slot_of(channel->queue.fd);

    if (!slot)
        return -ENOMEM;
    empty_slot(slot);
    fill_slot(slot, channel);
    return channel->queue.fd;
}

static int open_channel(int flags)
{
    struct cm_channel *channel = malloc(sizeof(*channel));
    int result = channel ? cm_channel_init(channel, flags) : -ENOMEM;

    if (result == 0) {
        result = add_channel(channel);
        if (result >= 0)
            return result;
        cm_channel_destroy(channel);
        close(channel->queue.fd);
    }
    free(channel);
    return result;
}

int rdma_cm_open(int flags)
{
    struct device_call call;
    int result = begin_call(&call);

    if (result == 0)
        result = open_channel(flags);
    end_call(&call);
    return result < 0 ? fail_minus_one(-result) : result;
}

static int execute(struct slot *slot, const void *bytes, size_t size)
{
    if (!slot->channel) /* another thread has closed it */
        return -EBADF;
    if (slot->channel->queue.own_fd < 0) { /* inherited through a fork */
        int error = event_queue_renew(&slot->channel->queue);

        if (error)
            return error;
        fill_slot(slot, slot->channel);
    }
    return cm_abi.execute(slot->channel, bytes, size);
}

static ssize_t write_command(int fd, const void *bytes, size_t size)
{
    for (;;) {
        struct device_call call;
        int error = begin_call(&call);

        if (!error)
            error = execute(slot_of(fd), bytes, size);

        bool must_wait = call.shard && error == -EAGAIN;

        /* A program whose channel does not block will probably go on polling, and not sleep. */
        if (must_wait && !(fcntl(fd, F_GETFL) & O_NONBLOCK))
            shard_expect_sleep(call.shard);
        end_call(&call);
        if (!error)
            return (ssize_t)size;
        if (must_wait)
            error = event_socket_wait(fd);
        if (error)
            return fail_minus_one(-error);
    }
}

/*
 * Only the process that owns a channel ends it. A forked child just closes its copy of the
 * descriptor, and need not start an adapter for that. A child of vfork() must not touch its
 * parent's memory.
 */
static void close_channel(int fd)
{
    struct slot *slot = slot_of(fd);
    struct device_call call;

    if (slot->owner != getpid())
        return;
    if (begin_call(&call) == 0)
        empty_slot(slot);
    end_call(&call);
}

void rdma_cm_close_range(unsigned first, unsigned last)
{
    for (unsigned fd = first; fd <= last && fd < PAGES * PAGE_SLOTS; fd++) {
        if (!pages[fd / PAGE_SLOTS])
            fd |= PAGE_SLOTS - 1;
        else if (is_channel((int)fd))
            close_channel((int)fd);
    }
}

/* Where the kernel has the device too, librdmacm learns its number by netlink, and compares. */
static dev_t device_number(void)
{
    char text[32] = "", *colon;
    int saved = errno;
    int fd = syscall(SYS_openat, AT_FDCWD, "/sys/class/misc/rdma_cm/dev", O_RDONLY | O_CLOEXEC);

    if (fd >= 0) {
        syscall(SYS_read, fd, text, sizeof(text) - 1);
        syscall(SYS_close, fd);
    }
    errno = saved;
    colon = strchr(text, ':');
    return makedev(MISC_MAJOR, colon ? strtoul(colon + 1, NULL, 10) : 0);
}

NEXT(write)
NEXT_STAT(fstat, __fxstat, (int fd, struct stat *status), fd, status)

EXPORT ssize_t write(int fd, const void *bytes, size_t size)
{
    return is_channel(fd) ? write_command(fd, bytes, size) : next_write()(fd, bytes, size);
}

/*
 * librdmacm checks that its descriptor is a character device. cp checks that a counter's descriptor
 * is the file that stat() showed at its path.
 */
static int disguise(int result, int fd, mode_t *mode, dev_t *device, dev_t *file_system,
                    ino_t *inode)
{
    struct stat shown;

    if (result == 0 && is_channel(fd)) {
        *mode = S_IFCHR | 0666;
        *device = device_number();
    } else if (result == 0 && unlikely(view_may_be_counter(fd)) && view_stat_counter(fd, &shown)) {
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
