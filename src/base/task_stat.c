#include "base/task_stat.h"

#include "base/descriptor.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { FIELDS_FROM_STATE_TO_THREADS = 17 };

int task_stat_read(pid_t process, pid_t thread, struct task_stat *stat)
{
    char text[512];

    snprintf(text, sizeof(text), "/proc/%d/task/%d/stat", process, thread);

    int fd = descriptor_keep((int)syscall(SYS_openat, AT_FDCWD, text, O_RDONLY | O_CLOEXEC));

    /* After chroot(), or with hidepid, the file is missing even for a live thread. */
    if (fd < 0)
        return syscall(SYS_tgkill, process, thread, 0) && errno != EPERM ? -ESRCH : -EACCES;

    long length = syscall(SYS_read, fd, text, sizeof(text) - 1);

    descriptor_close(fd);
    text[MAX(length, 0)] = '\0';

    const char *field = strrchr(text, ')'); /* the name before it may hold anything */

    if (!field || !field[1])
        return -ESRCH;
    field += strlen(") ");
    stat->state = *field;
    for (int i = 0; field && i < FIELDS_FROM_STATE_TO_THREADS; i++)
        field = strchr(field + 1, ' ');
    stat->threads = field ? strtol(field, NULL, 10) : 0;
    return 0;
}
