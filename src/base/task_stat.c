#include "base/task_stat.h"

#include "base/descriptor.h"
#include "base/portable.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { FIELDS_FROM_STATE_TO_THREADS = 17 };

static __thread pid_t this_thread __attribute__((tls_model("initial-exec")));

pid_t task_self(void)
{
    if (unlikely(!this_thread))
        this_thread = gettid();
    return this_thread;
}

void task_forget_self(void)
{
    this_thread = 0;
}

static bool read_task_file(pid_t process, pid_t thread, const char *name, char *text, size_t size)
{
    snprintf(text, size, "/proc/%d/task/%d/%s", process, thread, name);

    int fd = descriptor_keep((int)syscall(SYS_openat, AT_FDCWD, text, O_RDONLY | O_CLOEXEC));

    if (fd < 0)
        return false;

    long length = syscall(SYS_read, fd, text, size - 1);

    descriptor_close(fd);
    text[MAX(length, 0)] = '\0';
    return true;
}

/* The line ends with the program counter, or is the one word "running". See proc(5). */
uint64_t task_program_counter(pid_t process, pid_t thread)
{
    int saved_errno = errno;
    char text[256];
    const char *last =
        read_task_file(process, thread, "syscall", text, sizeof(text)) ? strrchr(text, ' ') : NULL;
    uint64_t counter = last ? strtoull(last, NULL, 16) : 0;

    errno = saved_errno;
    return counter;
}

int task_stat_read(pid_t process, pid_t thread, struct task_stat *stat)
{
    char text[512];

    /* After chroot(), or with hidepid, the file is missing even for a live thread. */
    if (!read_task_file(process, thread, "stat", text, sizeof(text)))
        return syscall(SYS_tgkill, process, thread, 0) && errno != EPERM ? -ESRCH : -EACCES;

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
