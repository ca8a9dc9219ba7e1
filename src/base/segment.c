#include "base/segment.h"

#include "base/descriptor.h"
#include "base/log.h"
#include "base/raw_memory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

bool segment_is_allowed(size_t size)
{
    struct rlimit limit;

    return getrlimit(RLIMIT_FSIZE, &limit) || limit.rlim_cur >= size;
}

int segment_create(const char *name, size_t size)
{
    /* The kernel would answer with SIGXFSZ, which ends the process. */
    if (!segment_is_allowed(size)) {
        log_error("shared memory needs a file size limit (ulimit -f) of %zu bytes", size);
        return -EFBIG;
    }
    int fd = descriptor_keep(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));

    if (fd < 0 || ftruncate(fd, (off_t)size) ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)) {
        int error = -errno;

        descriptor_close(fd);
        return error;
    }
    return fd;
}

int segment_open_of(pid_t process, int number)
{
    char path[64];

    snprintf(path, sizeof(path), "/proc/%d/fd/%d", process, number);
    return descriptor_keep(
        (int)syscall(SYS_openat, AT_FDCWD, path, O_RDWR | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
}

void *segment_map_part(int segment, uint64_t offset, size_t size)
{
    uintptr_t mapping = descriptor_is_kept(segment) ? raw_map_unlocked(size, segment, offset) : 0;

    if (!mapping)
        return NULL;
    raw_advise(mapping, size, MADV_DONTFORK);
    raw_advise(mapping, size, MADV_DONTDUMP); /* a core dump would fill in every page */
    return (void *)mapping;
}

void *segment_map(int segment, size_t size)
{
    int seals = fcntl(segment, F_GET_SEALS);

    if (seals < 0 || !(seals & F_SEAL_SHRINK) || lseek(segment, 0, SEEK_END) != (off_t)size)
        return NULL;

    return segment_map_part(segment, 0, size);
}

void segment_unmap(void *mapping, size_t size)
{
    if (mapping)
        raw_unmap((uintptr_t)mapping, size);
}
