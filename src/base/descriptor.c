#include "base/descriptor.h"

#include "base/fork.h"
#include "base/lock.h"
#include "base/random.h"
#include "base/raw_memory.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

/* A higher number would make the kernel's table, and so each fork, needlessly large. */
enum { HIGHEST_FLOOR = 3072, LOWEST_FLOOR = STDERR_FILENO + 1 };

static struct entry {
    const void *holder; /* the owner of an exposed one, KEPT or NULL */
    uint64_t identity;  /* reveals most closes that bypassed the stand-ins */
} * entries;

#define KEPT ((const void *)&entries)

static atomic_uint capacity;
static _Atomic pid_t process;
static struct lock lock;
static __thread volatile unsigned lock_depth __attribute__((tls_model("initial-exec")));

/*
 * The depth is raised first, so a signal handler that calls close() never waits for its own thread.
 */
void descriptors_lock(void)
{
    if (lock_depth++ == 0)
        lock_acquire(&lock);
}

void descriptors_unlock(void)
{
    assert(lock_depth > 0);
    if (lock_depth == 1)
        lock_release(&lock);
    lock_depth--;
}

/* This goes through libc. Otherwise a sanitizer would report a race with the number's next user. */
void descriptor_discard(int fd)
{
    int saved_errno = errno, cancel_state;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    close(fd);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
}

uint64_t descriptor_identity(int fd)
{
    int saved_errno = errno;
    struct stat status;
    bool is_open = fstat(fd, &status) == 0;

    errno = saved_errno;
    return is_open ? hash_numbers((uint64_t[]){status.st_dev, status.st_ino}, 2) | 1 : 0;
}

/*
 * Moves a descriptor to `floor` or above. If no number is free there, halves the floor and retries.
 */
static int move_up(int fd, int floor)
{
    int saved_errno = errno;

    for (; fd >= 0 && fd<floor; floor = floor> LOWEST_FLOOR ? MAX(floor / 2, LOWEST_FLOOR) : 0) {
        int moved = fcntl(fd, F_DUPFD_CLOEXEC, floor);

        if (moved >= 0) {
            descriptor_discard(fd);
            fd = moved;
            break;
        }
    }
    errno = saved_errno;
    if (fd < 0 || fd >= LOWEST_FLOOR)
        return fd;
    /* The program closed a standard stream, and may yet write to its number. */
    descriptor_discard(fd);
    errno = EMFILE;
    return -1;
}

/*
 * A signal handler may read the table at any moment, and an allocator may be our caller. So the new
 * table is mapped without malloc(), and filled before it replaces the old.
 */
static bool make_room(int fd)
{
    if ((unsigned)fd < capacity)
        return true;

    unsigned larger = fd + fd / 4 + 64;
    unsigned smaller = capacity;
    struct entry *old = entries, *grown = (void *)raw_map_unlocked(larger * sizeof(*grown), -1, 0);

    if (!grown)
        return false;
    if (old)
        memcpy(grown, old, smaller * sizeof(*old));
    atomic_signal_fence(memory_order_seq_cst);
    entries = grown;
    capacity = larger;
    if (old)
        raw_unmap((uintptr_t)old, smaller * sizeof(*old));
    return true;
}

static int record(int fd, const void *holder)
{
    if (fd < 0)
        return -1;
    if (!make_room(fd)) {
        descriptor_discard(fd);
        return -1;
    }
    /* F_SETSIG with SIGIO, which is the default anyway, marks the file and changes nothing else. */
    if (holder == KEPT) {
        int saved_errno = errno;

        fcntl(fd, F_SETSIG, SIGIO);
        errno = saved_errno;
    }
    entries[fd] = (struct entry){holder, descriptor_identity(fd)};
    return fd;
}

/* Far from the numbers that programs choose for dup2(), and that the kernel hands out first. */
static int floor_of_kept(void)
{
    struct rlimit limit = {0};

    getrlimit(RLIMIT_NOFILE, &limit);
    return MAX(MIN(limit.rlim_cur / 4 * 3, HIGHEST_FLOOR), LOWEST_FLOOR);
}

int descriptor_keep_and_unlock(int fd)
{
    if (fd >= 0)
        fd = record(move_up(fd, floor_of_kept()), KEPT);
    descriptors_unlock();
    return fd;
}

int descriptor_expose(int fd, const void *owner)
{
    descriptors_lock();
    fd = record(move_up(fd, LOWEST_FLOOR), owner);
    descriptors_unlock();
    return fd;
}

bool descriptor_is_kept(int fd)
{
    int saved_errno = errno;
    bool is_unmarked = fcntl(fd, F_GETSIG) == 0;

    errno = saved_errno;
    return !is_unmarked;
}

/* All eventfds have one identity, so only the mark tells ours from the program's. */
static bool is_held(int fd, const void *holder)
{
    return (unsigned)fd < capacity && entries[fd].holder == holder &&
           entries[fd].identity == descriptor_identity(fd) &&
           (holder != KEPT || descriptor_is_kept(fd));
}

bool descriptor_is_exposed(int fd, const void *owner)
{
    descriptors_lock();

    bool is_exposed = is_held(fd, owner);

    descriptors_unlock();
    return is_exposed;
}

void descriptor_close_exposed(int fd, const void *owner)
{
    descriptors_lock();
    if (is_held(fd, owner)) {
        entries[fd].holder = NULL;
        descriptor_discard(fd);
    }
    descriptors_unlock();
}

void descriptor_close(int fd)
{
    if (fd >= 0)
        descriptor_close_exposed(fd, KEPT);
}

bool descriptors_are_of_this_process(void)
{
    return !process || process == getpid();
}

bool descriptors_are_in_use(void)
{
    return capacity;
}

int descriptor_first_kept(unsigned first, unsigned last)
{
    assert(lock_depth > 0);
    for (unsigned fd = first; fd <= last && fd < capacity; fd++)
        if (is_held((int)fd, KEPT))
            return (int)fd;
    return -1;
}

void descriptors_forget_exposed(unsigned first, unsigned last)
{
    assert(lock_depth > 0);
    for (unsigned fd = first; fd <= last && fd < capacity; fd++)
        if (entries[fd].holder != KEPT)
            entries[fd].holder = NULL;
}

static void close_kept_in_child(void)
{
    process = getpid();
    lock = (struct lock){.state = 1};
    for (unsigned fd = 0; fd < capacity; fd++)
        if (entries[fd].holder == KEPT)
            descriptor_close((int)fd);
    descriptors_unlock();
}

__attribute__((constructor)) static void watch_forks(void)
{
    process = getpid();
    fork_watch(FORK_DESCRIPTORS,
               (struct fork_handlers){descriptors_lock, descriptors_unlock, close_kept_in_child});
}
