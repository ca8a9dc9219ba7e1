#include "debug/capture.h"

#include "base/bytes.h"
#include "base/descriptor.h"
#include "base/file_growth.h"
#include "base/log.h"
#include "wire/lrh.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define NANOSECOND_MAGIC 0xa1b23c4d
#define EPHEMERAL_PORTS  0xc000

enum { SNAP_LENGTH = 262144, LINK_TYPE_ETHERNET = 1, LINK_TYPE_ERF = 197 };

/* Wireshark reads InfiniBand only inside Endace's record format, in which ibdump writes it too. */
enum { ERF_SIZE = 16, ERF_INFINIBAND = 21, ERF_VARYING_LENGTH = 4 };

/* Both are in the writer's byte order, which the magic number shows. */
struct file_header {
    uint32_t magic;
    uint16_t major, minor;
    uint32_t reserved[2], snap_length, link_type;
};

struct record_header {
    uint32_t seconds, nanoseconds, stored_size, size;
};

/* Processes that race here write the same bytes to the same place, so none waits for another. */
static int start_file(int fd, enum link_layer layer)
{
    const struct file_header header = {NANOSECOND_MAGIC,
                                       2,
                                       4,
                                       {0},
                                       SNAP_LENGTH,
                                       layer == LAYER_ROCE ? LINK_TYPE_ETHERNET : LINK_TYPE_ERF};
    struct file_header found;
    ssize_t size = pread(fd, &found, sizeof(found), 0);

    if (size < 0)
        return -errno;
    if (size == 0)
        return pwrite(fd, &header, sizeof(header), 0) == sizeof(header) ? 0 : -ENOSPC;
    if (size != sizeof(found) ||
        memcmp(&found, &header, offsetof(struct file_header, link_type)) != 0 ||
        (found.link_type != LINK_TYPE_ETHERNET && found.link_type != LINK_TYPE_ERF))
        return -EEXIST;
    return found.link_type == header.link_type ? 0 : -EPROTO;
}

static int join_writers(int fd, enum link_layer layer, bool is_afresh)
{
    int error = start_file(fd, layer);

    if (is_afresh && (!error || error == -EPROTO) &&
        fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}) == 0)
        error = ftruncate(fd, 0) && errno != EINVAL ? -errno : start_file(fd, layer);
    fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK});
    return error;
}

static int open_file(const char *path, enum link_layer layer, bool is_afresh)
{
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    int error = fd < 0 ? -errno : 0;

    if (!error) {
        bool growth = file_growth_begin();

        if (is_afresh)
            flock(fd, LOCK_EX);
        error = join_writers(fd, layer, is_afresh);
        flock(fd, LOCK_UN);
        fcntl(fd, F_SETFL, O_APPEND);
        file_growth_end(growth);
    }
    if (!error)
        return fd;
    log_line("cannot capture to %s: %s", path,
             error == -EEXIST   ? "it holds something other than a capture of ours"
             : error == -EPROTO ? "it holds a capture of the other link layer"
                                : strerror(-error));
    if (fd >= 0)
        close(fd);
    return error;
}

int capture_open(const char *path, enum link_layer layer)
{
    return open_file(path, layer, false);
}

int capture_open_afresh(const char *path, enum link_layer layer)
{
    return open_file(path, layer, true);
}

void capture_frame(int capture, const uint8_t *frame, size_t size)
{
    static bool has_failed;
    int saved_errno = errno;
    struct timespec now;

    if (!descriptor_is_kept(capture))
        return;
    clock_gettime(CLOCK_REALTIME, &now);

    struct record_header header = {now.tv_sec, now.tv_nsec, size, size};
    struct iovec parts[] = {{&header, sizeof(header)}, {(void *)frame, size}};
    bool growth = file_growth_begin();

    /* Not through libc, whose wrapper could cancel a thread that holds a lock. */
    if (!has_failed && syscall(SYS_writev, capture, parts, 2) != (long)(sizeof(header) + size)) {
        has_failed = true;
        log_error("the capture ends here: its file cannot grow");
    }
    file_growth_end(growth);
    errno = saved_errno;
}

/* Puts the header before a packet of `size` bytes, and returns the size of both. */
static size_t add_erf_header(uint8_t *record, size_t size)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    store_le64(record, (uint64_t)now.tv_sec << 32 | ((uint64_t)now.tv_nsec << 32) / SECOND);
    record[8] = ERF_INFINIBAND;
    record[9] = ERF_VARYING_LENGTH;
    store_be16(record + 10, ERF_SIZE + size);
    store_be16(record + 12, 0); /* records lost */
    store_be16(record + 14, size);
    return ERF_SIZE + size;
}

void capture_packet(int capture, const struct wire_path *path, const struct wire_packet *packet,
                    const struct iovec *pieces, unsigned piece_count, bool is_damaged)
{
    uint8_t frame[MAX(WIRE_MAX_ROCE_FRAME_SIZE, ERF_SIZE + WIRE_MAX_INFINIBAND_SIZE)];

    if (packet->reference || packet->length > WIRE_MAX_MTU)
        return;

    size_t size = path->protocol == WIRE_INFINIBAND
                      ? add_erf_header(frame, wire_infiniband_encode(path, packet, pieces,
                                                                     piece_count, frame + ERF_SIZE))
                      : wire_frame_encode(path, EPHEMERAL_PORTS | (uint16_t)packet->dest_qpn,
                                          packet, pieces, piece_count, frame);

    frame[size - 1] ^= is_damaged;
    capture_frame(capture, frame, size);
}
