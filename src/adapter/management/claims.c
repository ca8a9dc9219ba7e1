/* What a process holds at a port: the requests that its agents take, and the mark of a manager. */
#include "adapter/management/management.h"
#include "base/bytes.h"
#include "base/descriptor.h"
#include "fabric/roster.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct roster_key key_of(struct request_kind kind)
{
    struct wire_gid name = {
        {'m', 'a', 'd', kind.end, kind.management_class, kind.class_version, kind.method}};

    store_be32(name.bytes + 8, kind.vendor);
    return roster_key_of(&name);
}

static unsigned count_takers(struct shard *shard, struct roster_key key, int *member)
{
    unsigned count = 0;

    for (struct roster_walk walk = {.row = key.row};
         roster_next(shard->member.fabric, NULL, &walk);) {
        if (walk.value == key.value) {
            *member = walk.member;
            count++;
        }
    }
    return count;
}

int request_claim(struct shard *shard, struct request_kind kind)
{
    struct roster_key key = key_of(kind);
    int place = roster_add(&shard->member, key.row, key.value), member;

    if (place < 0 || count_takers(shard, key, &member) == 1)
        return place;
    roster_remove(&shard->member, key.row, place);
    return -EADDRINUSE;
}

void request_release(struct shard *shard, struct request_kind kind, int place)
{
    roster_remove(&shard->member, key_of(kind).row, place);
}

int request_taker(struct shard *shard, struct request_kind kind)
{
    int member = -ENOENT;

    count_takers(shard, key_of(kind), &member);
    return member;
}

static int open_marks(const struct residence *residence, int flags)
{
    char path[PATH_MAX + 32];

    snprintf(path, sizeof(path), "%s/" FABRIC_MANAGERS_FILE, residence->path);
    return fabric_open_file(AT_FDCWD, path, flags | O_RDWR | O_CREAT);
}

static struct flock lock_for(unsigned end)
{
    return (struct flock){.l_type = F_WRLCK, .l_start = end, .l_len = 1};
}

static void set_mark(struct subnet_port *port, bool is_manager)
{
    port->capabilities = (port->capabilities & ~PORT_IS_MANAGER) | is_manager * PORT_IS_MANAGER;
    port->capability_changes++;
}

/* A lock of an open file lasts just as long as an open device does, through dup() and fork(). */
int manager_mark(const struct residence *residence, unsigned end, int flags)
{
    struct flock lock = lock_for(end);
    int fd = open_marks(residence, flags & (O_CLOEXEC | O_NONBLOCK));

    if (fd < 0)
        return -errno;
    if (fcntl(fd, flags & O_NONBLOCK ? F_OFD_SETLK : F_OFD_SETLKW, &lock)) {
        descriptor_discard(fd);
        return -errno;
    }
    residence_lock(residence);
    set_mark(&residence->subnet->links[end].adapter, true);
    residence_announce(residence);
    return fd;
}

static bool has_lapsed(int fd, unsigned end)
{
    struct flock lock = lock_for(end);

    return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

/* A card's driver keeps the mark of its own port. */
void manager_marks_check(const struct residence *residence)
{
    int saved_errno = errno, fd = -1;

    for (unsigned end = 1; end <= SUBNET_PORTS; end++) {
        struct subnet_link *link = &residence->subnet->links[end];

        if (!(link->adapter.capabilities & PORT_IS_MANAGER) || link->card)
            continue;
        if (fd < 0)
            fd = descriptor_keep(open_marks(residence, O_CLOEXEC));
        if (!has_lapsed(fd, end))
            continue;
        residence_lock(residence);
        set_mark(&link->adapter, !has_lapsed(fd, end)); /* a new manager may have come */
        residence_announce(residence);
    }
    descriptor_close(fd);
    errno = saved_errno;
}
