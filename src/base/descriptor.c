#include "base/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool *is_kept;
static size_t capacity;

/* Not close(), which the verbs face overrides and which a cancelled thread may not return from. */
static void close_keeping_errno(int fd)
{
    int saved_errno = errno;

    syscall(SYS_close, fd);
    errno = saved_errno;
}

int descriptor_keep(int fd)
{
    if (fd >= 0 && fd <= STDERR_FILENO) {
        /* The program closed a standard stream, and may yet write to its number. */
        int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);

        close_keeping_errno(fd);
        fd = moved;
    }
    if (fd < 0)
        return -1;
    if ((size_t)fd >= capacity) {
        size_t larger = 2 * (size_t)fd + 64;
        bool *grown = realloc(is_kept, larger);

        if (!grown) {
            close_keeping_errno(fd);
            return -1;
        }
        memset(grown + capacity, 0, larger - capacity);
        is_kept = grown;
        capacity = larger;
    }
    is_kept[fd] = true;
    return fd;
}

void descriptor_close(int fd)
{
    if (fd < 0 || (size_t)fd >= capacity || !is_kept[fd])
        return;
    is_kept[fd] = false;
    close_keeping_errno(fd);
}

void descriptors_close_all(void)
{
    for (size_t fd = 0; fd < capacity; fd++)
        descriptor_close((int)fd);
}
