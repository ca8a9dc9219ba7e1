/* What this machine has, whether or not the library is preloaded into the command. */
#include "cli/cli.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

bool kernel_has(const char *path)
{
    return syscall(SYS_faccessat, AT_FDCWD, path, F_OK) == 0;
}

char *find_real_device(void)
{
    int fd = syscall(SYS_openat, AT_FDCWD, "/sys/class/infiniband", O_RDONLY | O_CLOEXEC);
    DIR *stream = fd < 0 ? NULL : fdopendir(fd);
    char *name = NULL;

    for (const struct dirent *entry; stream && !name && (entry = readdir(stream));)
        if (entry->d_name[0] != '.')
            name = format_text("%s", entry->d_name);
    if (stream)
        closedir(stream);
    return name;
}

bool shell_succeeds(const char *preload, const char *script)
{
    int status;
    pid_t child;

    fflush(NULL);
    if ((child = fork()) < 0)
        die(EXIT_FAILURE, "cannot start a process: %s", strerror(errno));
    if (!child) {
        set_variable("LD_PRELOAD", preload);
        execute("/bin/sh", (char *[]){"sh", "-c", (char *)script, NULL});
    }
    return waitpid(child, &status, 0) == child && status == 0;
}

void try_library(const char *preload)
{
    if (!shell_succeeds(preload, SHELL_SEES_DEVICE))
        die(EXIT_FAILURE, "a shell with %s preloaded finds no device; see 'softhca doctor'",
            preload);
}
