#include "memory/mappings.h"

#include "base/descriptor.h"
#include "base/raw_memory.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/sysmacros.h>

/* Larger inaccessible mappings are reserved address space, such as malloc's arenas have. */
#define MAX_GUARD_SIZE (1U << 20)

/* The end of a long name does not matter. */
enum { CHUNK_SIZE = 4096, LINE_SIZE = 160, FIRST_SIZE = 256 * sizeof(struct mapping) };

static bool is_guard_below(const struct mapping *below, const struct mapping *mapping)
{
    return below && below->end == mapping->start && below->protection == PROT_NONE &&
           below->end - below->start <= MAX_GUARD_SIZE;
}

/* PROCMAP_QUERY, an ioctl on the maps file. Linux 6.11 and later answer it in logarithmic time. */
struct query {
    uint64_t size, flags, address;
    uint64_t start, end, rights, page_size, offset, inode;
    uint32_t device_major, device_minor, name_size, build_id_size;
    uint64_t name, build_id;
};

#define QUERY_MAPPING _IOWR('f', 17, struct query)

enum { IS_READABLE = 1, IS_WRITABLE = 2, IS_EXECUTABLE = 4, IS_SHARED = 8, OR_THE_NEXT = 16 };

static void classify(struct mapping *mapping, bool is_shared, const char *name,
                     const struct mapping *below)
{
    bool is_ours = strstr(name, "/memfd:softhca-");

    mapping->is_shared = is_shared && !is_ours;
    mapping->is_segment = is_ours && mapping->offset != mapping->start;
    if (mapping->inode || is_shared)
        mapping->kind = MAPPING_OTHER;
    else if (strstr(name, "stack") || is_guard_below(below, mapping))
        mapping->kind = MAPPING_STACK;
    else
        mapping->kind = MAPPING_ANONYMOUS;
}

/* A line is "START-END rwxp OFFSET MAJOR:MINOR INODE NAME". */
static bool parse(char *line, struct mapping *mapping, const struct mapping *below)
{
    mapping->start = strtoull(line, &line, 16);
    if (*line != '-')
        return false;
    mapping->end = strtoull(line + 1, &line, 16);
    if (strlen(line) < sizeof(" rwxp "))
        return false;

    const char *rights = line + 1;

    mapping->protection = (rights[0] == 'r' ? PROT_READ : 0) | (rights[1] == 'w' ? PROT_WRITE : 0) |
                          (rights[2] == 'x' ? PROT_EXEC : 0);
    mapping->offset = strtoull(line + strlen(" rwxp"), &line, 16);

    unsigned device_major = strtoul(line, &line, 16);

    if (*line != ':')
        return false;
    mapping->device = makedev(device_major, strtoul(line + 1, &line, 16));
    mapping->inode = strtoull(line, &line, 10);
    classify(mapping, rights[3] != 'p', line, below);
    return true;
}

static bool grow(struct mappings *mappings)
{
    size_t size = mappings->capacity * sizeof(struct mapping), larger = 2 * size + FIRST_SIZE;
    uintptr_t list = size ? raw_remap((uintptr_t)mappings->list, size, larger, MREMAP_MAYMOVE, 0)
                          : raw_map_unlocked(larger, -1, 0);

    if (list)
        *mappings =
            (struct mappings){(void *)list, mappings->count, larger / sizeof(struct mapping)};
    return list;
}

static bool add(struct mappings *mappings, char *line)
{
    if (mappings->count == mappings->capacity && !grow(mappings))
        return false;

    struct mapping *mapping = &mappings->list[mappings->count];
    bool is_good = parse(line, mapping, mappings->count ? mapping - 1 : NULL);

    mappings->count += is_good;
    return is_good;
}

static bool read_lines(int fd, struct mappings *mappings, uintptr_t limit)
{
    char chunk[CHUNK_SIZE], line[LINE_SIZE];
    size_t length = 0;
    long count;

    while ((count = syscall(SYS_read, fd, chunk, sizeof(chunk))) > 0) {
        for (long i = 0; i < count; i++) {
            if (chunk[i] != '\n') {
                line[length] = chunk[i];
                length += length < sizeof(line) - 1;
                continue;
            }
            line[length] = '\0';
            length = 0;
            if (!add(mappings, line))
                return false;
            if (mappings->list[mappings->count - 1].end >= limit)
                return true;
        }
    }
    return count == 0;
}

static bool query_range(int fd, struct mappings *mappings, uintptr_t start, uintptr_t end)
{
    char name[PATH_MAX];

    for (struct query query; start < end; start = query.end) {
        query = (struct query){sizeof(query), OR_THE_NEXT, start, .name_size = sizeof(name),
                               .name = (uintptr_t)name};
        name[0] = '\0';
        if (syscall(SYS_ioctl, fd, QUERY_MAPPING, &query))
            return errno == ENOENT;
        if (mappings->count == mappings->capacity && !grow(mappings))
            return false;

        struct mapping *mapping = &mappings->list[mappings->count++];

        *mapping = (struct mapping){
            .start = query.start,
            .end = query.end,
            .offset = query.offset,
            .device = makedev(query.device_major, query.device_minor),
            .inode = query.inode,
            .protection = (query.rights & IS_READABLE ? PROT_READ : 0) |
                          (query.rights & IS_WRITABLE ? PROT_WRITE : 0) |
                          (query.rights & IS_EXECUTABLE ? PROT_EXEC : 0),
        };
        classify(mapping, query.rights & IS_SHARED, name, mappings->count > 1 ? mapping - 1 : NULL);
    }
    return true;
}

/* Also reads the mapping below the range: if that is a guard, the first in the range is a stack. */
static bool query_around(int fd, struct mappings *mappings, uintptr_t start, uintptr_t end)
{
    bool is_answered = query_range(fd, mappings, start, start + 1);
    uintptr_t first = mappings->count ? MIN(mappings->list->start, start) : start;

    mappings->count = 0;
    is_answered = is_answered && query_range(fd, mappings, first - 1, end);
    if (!is_answered)
        mappings->count = 0;
    return is_answered;
}

bool mappings_read_range(struct mappings *mappings, uintptr_t start, uintptr_t end)
{
    *mappings = (struct mappings){0};
    descriptors_lock();

    /* /proc/self is the main thread, which shows no mappings once it has left. */
    int fd = (int)syscall(SYS_openat, AT_FDCWD, "/proc/thread-self/maps", O_RDONLY | O_CLOEXEC);
    bool is_whole = fd >= 0 && ((start && query_around(fd, mappings, start, end)) ||
                                read_lines(fd, mappings, end));

    if (fd >= 0)
        syscall(SYS_close, fd);
    descriptors_unlock();
    return is_whole;
}

void mappings_free(struct mappings *mappings)
{
    if (mappings->capacity)
        raw_unmap((uintptr_t)mappings->list, mappings->capacity * sizeof(struct mapping));
    *mappings = (struct mappings){0};
}
