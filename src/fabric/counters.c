/* Reading the counters in the records file. */
#include "fabric/fabric.h"

#include "base/log.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

void fabric_read_member_counters(const struct fabric *fabric, int member,
                                 struct port_counters counters[COUNTER_SLOTS])
{
    int fd = openat(fabric->directory, FABRIC_RECORDS_FILE, O_RDONLY | O_CLOEXEC);

    if (pread(fd, counters, COUNTERS_SIZE, (off_t)(1 + member) * RECORD_SIZE) != COUNTERS_SIZE)
        memset(counters, 0, COUNTERS_SIZE);
    if (fd >= 0)
        close(fd);
}

int fabric_read_counters(const struct settings *settings,
                         struct port_counters totals[COUNTER_SLOTS])
{
    char directory[PATH_MAX], path[PATH_MAX + sizeof(FABRIC_RECORDS_FILE) + 1];
    struct port_counters record[COUNTER_SLOTS];
    int error = fabric_directory(settings, directory);

    memset(totals, 0, COUNTERS_SIZE);
    if (error)
        return error;
    snprintf(path, sizeof(path), "%s/" FABRIC_RECORDS_FILE, directory);

    int fd = open(path, O_RDONLY | O_CLOEXEC);

    if (fd < 0 && errno == ENOENT)
        return 0;
    if (fd < 0) {
        error = errno;
        log_error("cannot read the fabric %s: %s", directory, strerror(error));
        return -error;
    }
    for (off_t at = RECORD_SIZE; pread(fd, record, sizeof(record), at) == sizeof(record);
         at += RECORD_SIZE) {
        for (int device = 0; device < COUNTER_SLOTS; device++) {
#define X(name) totals[device].name += record[device].name;
            PORT_COUNTERS(X)
#undef X
        }
    }
    close(fd);
    return 0;
}

const char *fabric_device_name(unsigned slot, char name[16])
{
    if (slot == CARD_COUNTERS)
        return "card";
    snprintf(name, 16, "softhca%u", slot % 256);
    return name;
}
