#include "verbs/view_counters.h"

#include "base/portable.h"
#include "host/devices.h"
#include "host/fabric.h"
#include "verbs/limits.h"

#include <fcntl.h>
#include <unistd.h>

static const struct counter_file {
    const char *directory, *name;
    size_t offset;
    unsigned unit;
} files[] = {
#define COUNTER(directory, name, counter, unit)                                                    \
    {directory, #name, offsetof(struct hca_counters, counter), unit},
#define STANDARD(name) COUNTER("counters", name, name, 1)
#define HARDWARE(name) COUNTER("hw_counters", name, name, 1)
    /* clang-format off */
    COUNTER("counters", port_xmit_data, port_xmit_bytes, 4)
    COUNTER("counters", port_rcv_data, port_rcv_bytes, 4)
    STANDARD(port_xmit_packets)
    STANDARD(port_rcv_packets)
    STANDARD(port_xmit_discards)
    STANDARD(port_rcv_errors)
    HARDWARE(duplicate_request)
    HARDWARE(implied_nak_seq_err)
    HARDWARE(local_ack_timeout_err)
    HARDWARE(out_of_buffer)
    HARDWARE(out_of_sequence)
    HARDWARE(packet_seq_err)
    HARDWARE(req_cqe_error)
    HARDWARE(resp_cqe_error)
    HARDWARE(rnr_nak_retry_err)
    COUNTER("hw_counters", roce_adp_retrans, retransmissions, 1)
    COUNTER("hw_counters", rx_icrc_encapsulated, icrc_errors, 1)
    /* clang-format on */
};

void view_describe_counters(struct tree *tree, const char *port)
{
    for (size_t i = 0; i < ARRAY_SIZE(files); i++) {
        tree_enter(tree, "%s/%s", port, files[i].directory);
        tree_file(tree, files[i].name, "0");
    }
}

/* By renaming, so that a reader never sees half a number. */
static int rewrite(const char *root, const struct device *device, const struct counter_file *file,
                   const struct hca_counters *counters)
{
    unsigned long long value = *(const uint64_t *)((const char *)counters + file->offset);
    char draft[PATH_MAX], path[PATH_MAX];

    snprintf(draft, sizeof(draft), "%s/counter-%d", root, gettid());
    snprintf(path, sizeof(path), "%s/sys/class/infiniband/%s/ports/%d/%s/%s", root, device->name,
             DEVICE_PORT, file->directory, file->name);

    int fd = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0444);

    if (fd < 0)
        return -errno;

    int error = dprintf(fd, "%llu\n", value / file->unit) < 0 || rename(draft, path) ? -errno : 0;

    if (error)
        unlink(draft);
    close(fd);
    return error;
}

int view_refresh_counters(const char *root, const char *path)
{
    const char *rest = strstr(path, "counters");
    struct hca_counters totals[MAX_DEVICES];
    unsigned count;
    int error = rest ? fabric_read_counters(host_settings(), totals) : 0;

    if (!rest || error)
        return error;

    const struct device *devices = host_devices(&count);

    rest += strlen("counters");
    rest += strspn(rest, "/");
    for (size_t i = 0; i < ARRAY_SIZE(files); i++)
        for (unsigned d = 0; d < count && (!*rest || strcmp(rest, files[i].name) == 0); d++)
            error = error ?: rewrite(root, &devices[d], &files[i], &totals[d]);
    return error;
}
