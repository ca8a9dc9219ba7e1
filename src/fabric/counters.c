/* The counters in the nodes' files of records. */
#include "fabric/fabric.h"

#include "base/descriptor.h"
#include "base/file_growth.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Bare calls, since libc's could cancel a thread that holds a lock. */
static int open_records(int directory, const char *path, unsigned node, int flags)
{
    char name[PATH_MAX + 32];

    snprintf(name, sizeof(name), "%s/" FABRIC_RECORDS_FILE, path, node);
    return descriptor_keep(fabric_open_file(directory, name, flags | O_CLOEXEC));
}

static bool read_record(int fd, int member, struct port_counters counters[COUNTER_SLOTS])
{
    return syscall(SYS_pread64, fd, counters, COUNTERS_SIZE, (off_t)member * RECORD_SIZE) ==
           COUNTERS_SIZE;
}

struct port_counters *member_map_counters(const struct member *member, unsigned node)
{
    off_t offset = (off_t)member->number * RECORD_SIZE;
    int fd = open_records(member->fabric->directory, ".", node, O_RDWR | O_CREAT);
    void *record = MAP_FAILED;

    if (fd >= 0 && !(errno = -file_reserve(fd, offset, COUNTERS_SIZE)))
        record = mmap(NULL, COUNTERS_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
    descriptor_close(fd);
    if (record == MAP_FAILED)
        return NULL;
    madvise(record, COUNTERS_SIZE, MADV_DONTFORK);
    return record;
}

void counters_unmap(struct port_counters *counters)
{
    if (counters)
        munmap(counters, COUNTERS_SIZE);
}

void fabric_read_member_counters(const char *path, unsigned node, int member,
                                 struct port_counters counters[COUNTER_SLOTS])
{
    int fd = open_records(AT_FDCWD, path, node, O_RDONLY);

    if (!read_record(fd, member, counters))
        memset(counters, 0, COUNTERS_SIZE);
    descriptor_close(fd);
}

int fabric_add_counters(const char *path, unsigned node, struct port_counters totals[COUNTER_SLOTS])
{
    struct port_counters record[COUNTER_SLOTS];
    int fd = open_records(AT_FDCWD, path, node, O_RDONLY);

    if (fd < 0)
        return errno == ENOENT ? 0 : fabric_complain(path, "read");
    for (int member = 0; read_record(fd, member, record); member++) {
        for (int slot = 0; slot < COUNTER_SLOTS; slot++) {
#define X(name) totals[slot].name += record[slot].name;
            PORT_COUNTERS(X)
#undef X
        }
    }
    descriptor_close(fd);
    return 0;
}

int fabric_read_counters(const struct settings *settings,
                         struct port_counters totals[COUNTER_SLOTS])
{
    char path[PATH_MAX];
    const struct node_table *table;
    int error = fabric_directory(settings, path) ?: nodes_view(path, &table);

    memset(totals, 0, COUNTERS_SIZE);
    if (error)
        return error;

    int node = nodes_with_key(table, node_key(settings));

    nodes_end_view(table);
    return node < 0 ? 0 : fabric_add_counters(path, node, totals);
}

const char *fabric_device_name(unsigned slot, bool is_mlx5, char name[16])
{
    if (slot == CARD_COUNTERS)
        return "card";
    snprintf(name, 16, "%s%u", is_mlx5 ? MLX5_DEVICE_PREFIX : DEVICE_PREFIX, slot % 256);
    return name;
}
