#include "preload/view_counters.h"

#include "base/descriptor.h"
#include "base/file_growth.h"
#include "fabric/fabric.h"
#include "preload/linux_counters.h"
#include "preload/view_pci.h"
#include "preload/view_port.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FUNCTION_PREFIX "/sys/" PCI_ROOT "/" PCI_BUS ":"

_Atomic uint64_t view_live_marks[VIEW_MARKS / 64];

void view_describe_counters(struct tree *tree, const char *port)
{
    for (const struct linux_counter *file = linux_counters; file->name; file++) {
        tree_enter(tree, "%s/%s", port, file->directory);
        tree_file(tree, file->name, "0");
    }
}

static const struct linux_counter *file_named(const char *path)
{
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;

    for (const struct linux_counter *file = linux_counters; file->name; file++)
        if (*name == *file->name && strcmp(name, file->name) == 0)
            return file;
    return NULL;
}

bool view_names_live_file(const char *path)
{
    return file_named(path) || view_names_port_file(path);
}

static void mark(int fd, bool is_live)
{
    unsigned index = MIN((unsigned)fd, VIEW_MARKS - 1);

    if (is_live)
        view_live_marks[index / 64] |= 1ULL << index % 64;
    else if (index < VIEW_MARKS - 1)
        view_live_marks[index / 64] &= ~(1ULL << index % 64);
}

/* The file is this reader's alone, as sysfs's buffer is. Its name tells which it stands for. */
static int write_afresh(const char *path, const char *text)
{
    ssize_t length = strlen(text);
    int fd = memfd_create(path, MFD_CLOEXEC | MFD_ALLOW_SEALING);

    if (fd < 0)
        return -errno;
    errno = ENOSPC; /* which a short write means */
    if (write(fd, text, length) == length && fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE) == 0)
        return fd;
    descriptor_discard(fd);
    return -errno;
}

/*
 * Keeps the position and FD_CLOEXEC. The call is bare, since our dup3() is meant for the program.
 */
static int replace(int fd, int fresh)
{
    int flags = fcntl(fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0;

    lseek(fresh, lseek(fd, 0, SEEK_CUR), SEEK_SET);

    int error = syscall(SYS_dup3, fresh, fd, flags) < 0 ? -errno : 0;

    descriptor_discard(fresh);
    return error;
}

enum origin { NOT_LIVE, IN_TREE, IN_MEMORY };

/* Empty for any other file, also for one in somebody's copy of the tree. */
static const char *place_in_sys(const char *path)
{
    const char *place = strstr(path, FUNCTION_PREFIX), *name = place;

    while (name && name > path && *--name != '/')
        continue;
    return name && (strncmp(name, "/view-", 6) == 0 || strncmp(name, "/memfd:", 7) == 0) ? place
                                                                                         : "";
}

/* What a descriptor has. Sets `path` to that file's place in /sys. */
static enum origin identify(int fd, char path[PATH_MAX])
{
    char link[32];

    snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);

    ssize_t length = syscall(SYS_readlinkat, AT_FDCWD, link, path, PATH_MAX - 1);

    path[MAX(length, 0)] = '\0';

    const char *start = place_in_sys(path);

    length = (ssize_t)strcspn(start, " "); /* " (deleted)" may follow */

    enum origin origin = start[length] ? IN_MEMORY : IN_TREE;

    memmove(path, start, length);
    path[length] = '\0';

    bool is_live = view_names_live_file(path);

    mark(fd, is_live);
    return is_live ? origin : NOT_LIVE;
}

/* Leaves the text empty if the descriptor is good as it is. */
static int read_now(const char *path, enum origin origin, char text[VIEW_TEXT_SIZE])
{
    const struct linux_counter *file = file_named(path);
    unsigned long index = strtoul(path + strlen(FUNCTION_PREFIX), NULL, 16) % MAX_DEVICES;
    struct port_counters totals[COUNTER_SLOTS];
    char in_tree[VIEW_TEXT_SIZE];

    if (file) {
        int error = fabric_read_counters(process_settings(), totals);

        snprintf(text, VIEW_TEXT_SIZE, "%" PRIu64, linux_counter_value(file, &totals[index]));
        return error;
    }

    const struct device *devices = process_devices(NULL);

    /* libibumad reads every P_Key many times over, and nearly all are blank. */
    if (!devices || !view_read_port_file(&devices[index], path, text, in_tree) ||
        (origin == IN_TREE && strcmp(text, in_tree) == 0))
        *text = '\0';
    return 0;
}

static OUT_OF_LINE int refresh(int fd)
{
    char path[PATH_MAX], text[VIEW_TEXT_SIZE + 1] = "";
    enum origin origin = identify(fd, path);
    int error = origin && process_settings() ? read_now(path, origin, text) : 0;

    if (error || !*text)
        return error;
    memcpy(text + strlen(text), "\n", sizeof("\n"));

    int fresh = write_afresh(path, text);

    return fresh < 0 ? fresh : replace(fd, fresh);
}

int view_refresh(int fd)
{
    int saved_errno = errno, cancel_state;
    bool growth = file_growth_begin();

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);

    int error = refresh(fd);

    pthread_setcancelstate(cancel_state, NULL);
    file_growth_end(growth);
    errno = saved_errno;
    return error;
}

bool view_stat_live_file(int fd, struct stat *status)
{
    char path[PATH_MAX];
    int saved_errno = errno;
    bool is_live = identify(fd, path) && stat(path, status) == 0;

    errno = saved_errno;
    return is_live;
}
