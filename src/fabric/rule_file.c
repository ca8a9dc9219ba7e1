#include "fabric/rule_file.h"

#include "base/descriptor.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

int rule_file_open(const struct fabric *fabric, bool may_create)
{
    int flags = O_RDWR | O_APPEND | O_CLOEXEC | (may_create ? O_CREAT : 0);
    int fd = descriptor_keep(fabric_open_file(fabric->directory, FABRIC_RULE_FILE, flags));

    if (fd < 0)
        return -errno;
    /* Whoever has it alone is emptying it, so a reader misses nothing by not waiting. */
    if ((flock(fd, LOCK_EX | LOCK_NB) == 0 && ftruncate(fd, 0)) ||
        flock(fd, LOCK_SH | (may_create ? 0 : LOCK_NB))) {
        int error = -errno;

        descriptor_close(fd);
        return error;
    }
    return fd;
}

static bool has_content(int directory, const char *path)
{
    struct stat status;

    return fstatat(directory, path, &status, AT_EMPTY_PATH) == 0 && status.st_size;
}

bool rule_file_is_empty(int file)
{
    return !has_content(file, "");
}

bool rule_file_may_have_rules(const struct settings *settings)
{
    char directory[PATH_MAX], path[PATH_MAX + sizeof(FABRIC_RULE_FILE) + 1];

    fabric_path(settings, directory);
    snprintf(path, sizeof(path), "%s/" FABRIC_RULE_FILE, directory);
    return has_content(AT_FDCWD, path);
}
