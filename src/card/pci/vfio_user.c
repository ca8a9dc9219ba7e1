#include "card/pci/vfio_user.h"

#include "base/bytes.h"
#include "base/log.h"

#include <errno.h>
#include <inttypes.h>
#include <linux/vfio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

/* Every message starts with a header. All numbers are little-endian. */
enum {
    HEADER_COMMAND = 2,
    HEADER_LENGTH = 4,
    HEADER_FLAGS = 8,
    HEADER_ERROR = 12,
    HEADER_SIZE = 16
};
enum { FLAG_REPLY = 0x01, FLAG_NO_REPLY = 0x10, FLAG_ERROR = 0x20 };
enum { UNMAP_ALL = 1 << 1, MESSAGES_PER_BATCH = 64 };

/* The sizes of the bodies. */
enum {
    VERSION_SIZE = 4,
    DMA_MAP_SIZE = 32,
    DMA_UNMAP_SIZE = 24,
    DEVICE_INFO_SIZE = 16,
    REGION_INFO_SIZE = 32,
    IRQ_INFO_SIZE = 16,
    SET_IRQS_SIZE = 20,
    ACCESS_SIZE = 16, /* before the data */
};

#define TEXT_OF(number) #number
#define TEXT(number)    TEXT_OF(number)

/* A handler turns the request's body into the reply's, and returns its size or a negative errno. */

static int negotiate(struct vfio_user *client, uint8_t *body)
{
    /* clang-format off */
    static const char capabilities[] = "{\"capabilities\":{"
        "\"max_msg_fds\":" TEXT(VFIO_USER_MAX_FDS) ","
        "\"max_data_xfer_size\":" TEXT(VFIO_USER_MAX_DATA) ","
        "\"max_dma_maps\":" TEXT(DMA_MAX_REGIONS) "}}";
    /* clang-format on */

    (void)client;
    if (load_le16(body) != 0)
        return -ENOTSUP;
    store_le16(body + 2, 0);
    memcpy(body + VERSION_SIZE, capabilities, sizeof(capabilities));
    return VERSION_SIZE + sizeof(capabilities);
}

static int map_memory(struct vfio_user *client, uint8_t *body)
{
    bool writable = load_le32(body + 4) & VFIO_DMA_MAP_FLAG_WRITE;
    uint64_t offset = load_le64(body + 8), address = load_le64(body + 16);
    uint64_t size = load_le64(body + 24);

    if (client->fd_count)
        return dma_map(&client->function->dma, address, size, client->fds[0], offset, writable);

    /* QEMU also maps ROMs and frame buffers without a file, so complain only about RAM. */
    if (address == 0)
        log_error("the guest's memory is not shared, so the card cannot reach it: "
                  "give QEMU a memory-backend-memfd with share=on");
    return 0;
}

static int unmap_memory(struct vfio_user *client, uint8_t *body)
{
    if (load_le32(body + 4) & UNMAP_ALL)
        dma_unmap(&client->function->dma, 0, UINT64_MAX);
    else
        dma_unmap(&client->function->dma, load_le64(body + 8), load_le64(body + 16));
    return DMA_UNMAP_SIZE;
}

static int describe_device(struct vfio_user *client, uint8_t *body)
{
    (void)client;
    store_le32(body, DEVICE_INFO_SIZE);
    store_le32(body + 4, VFIO_DEVICE_FLAGS_PCI | VFIO_DEVICE_FLAGS_RESET);
    store_le32(body + 8, VFIO_PCI_NUM_REGIONS);
    store_le32(body + 12, VFIO_PCI_NUM_IRQS);
    return DEVICE_INFO_SIZE;
}

static int describe_region(struct vfio_user *client, uint8_t *body)
{
    uint32_t region = load_le32(body + 8), size = client->function->ops->region_size(region);

    if (region >= VFIO_PCI_NUM_REGIONS)
        return -EINVAL;
    memset(body, 0, REGION_INFO_SIZE);
    store_le32(body, REGION_INFO_SIZE);
    store_le32(body + 4, size ? VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE : 0);
    store_le32(body + 8, region);
    store_le64(body + 16, size);
    return REGION_INFO_SIZE;
}

static uint32_t count_interrupts(uint32_t kind)
{
    return kind == VFIO_PCI_INTX_IRQ_INDEX ? 1 : kind == VFIO_PCI_MSIX_IRQ_INDEX ? MSIX_VECTORS : 0;
}

static int describe_interrupts(struct vfio_user *client, uint8_t *body)
{
    uint32_t kind = load_le32(body + 8), flags = VFIO_IRQ_INFO_EVENTFD;

    (void)client;
    if (kind >= VFIO_PCI_NUM_IRQS)
        return -EINVAL;
    if (kind == VFIO_PCI_INTX_IRQ_INDEX)
        flags |= VFIO_IRQ_INFO_MASKABLE | VFIO_IRQ_INFO_AUTOMASKED;
    store_le32(body, IRQ_INFO_SIZE);
    store_le32(body + 4, flags);
    store_le32(body + 12, count_interrupts(kind));
    return IRQ_INFO_SIZE;
}

/* Returns -1 if the message brought too few. */
static int take_descriptor(struct vfio_user *client, unsigned index)
{
    if (index >= client->fd_count)
        return -1;

    int fd = client->fds[index];

    client->fds[index] = -1;
    return fd;
}

/* Interrupts for which the message brought no descriptor are disconnected. */
static void connect_interrupts(struct vfio_user *client, uint32_t kind, uint32_t first,
                               uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        int fd = take_descriptor(client, i);

        if (kind == VFIO_PCI_INTX_IRQ_INDEX)
            interrupts_connect_line(&client->function->interrupts, fd);
        else
            interrupts_connect_vector(&client->function->interrupts, first + i, fd);
    }
}

static void disable_interrupts(struct vfio_user *client, uint32_t kind)
{
    connect_interrupts(client, kind, 0, count_interrupts(kind));
    if (kind == VFIO_PCI_INTX_IRQ_INDEX)
        interrupts_connect_unmask(&client->function->interrupts, -1);
}

/* A pipe or socket is refused as an eventfd: writing to it could block, or raise SIGPIPE. */
static bool brings_a_stream(const struct vfio_user *client)
{
    struct stat status;

    for (unsigned i = 0; i < client->fd_count; i++) {
        if (fstat(client->fds[i], &status) < 0 || S_ISFIFO(status.st_mode) ||
            S_ISSOCK(status.st_mode) || S_ISCHR(status.st_mode))
            return true;
    }
    return false;
}

static int set_interrupts(struct vfio_user *client, uint8_t *body)
{
    uint32_t flags = load_le32(body + 4), kind = load_le32(body + 8);
    uint32_t first = load_le32(body + 12), count = load_le32(body + 16);
    bool is_line = kind == VFIO_PCI_INTX_IRQ_INDEX;

    if (!range_fits(first, count, count_interrupts(kind)) || brings_a_stream(client))
        return -EINVAL;
    if (flags == (VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER))
        connect_interrupts(client, kind, first, count);
    else if (flags == (VFIO_IRQ_SET_DATA_NONE | VFIO_IRQ_SET_ACTION_TRIGGER) && count == 0)
        disable_interrupts(client, kind);
    else if (flags == (VFIO_IRQ_SET_DATA_NONE | VFIO_IRQ_SET_ACTION_MASK) && is_line)
        interrupts_mask_line(&client->function->interrupts, true);
    else if (flags == (VFIO_IRQ_SET_DATA_NONE | VFIO_IRQ_SET_ACTION_UNMASK) && is_line)
        interrupts_mask_line(&client->function->interrupts, false);
    else if (flags == (VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_UNMASK) && is_line)
        interrupts_connect_unmask(&client->function->interrupts, take_descriptor(client, 0));
    else
        return -ENOTSUP;
    return 0;
}

static int access_region(struct vfio_user *client, uint8_t *body, bool writing)
{
    uint64_t offset = load_le64(body);
    uint32_t region = load_le32(body + 8), size = load_le32(body + 12);

    if (size > VFIO_USER_MAX_DATA ||
        !range_fits(offset, size, client->function->ops->region_size(region)) ||
        (writing && client->received < HEADER_SIZE + ACCESS_SIZE + size))
        return -EINVAL;
    if (writing) {
        client->function->ops->write(client->function, region, offset, body + ACCESS_SIZE, size);
        return ACCESS_SIZE;
    }
    client->function->ops->read(client->function, region, offset, body + ACCESS_SIZE, size);
    return ACCESS_SIZE + size;
}

static int read_region(struct vfio_user *client, uint8_t *body)
{
    return access_region(client, body, false);
}

static int write_region(struct vfio_user *client, uint8_t *body)
{
    return access_region(client, body, true);
}

static int reset_device(struct vfio_user *client, uint8_t *body)
{
    (void)body;
    log_call("reset: by the machine");
    client->function->ops->reset(client->function);
    return 0;
}

static const struct request {
    const char *name;
    size_t size;
    int (*handle)(struct vfio_user *client, uint8_t *body);
} requests[] = {
    [1] = {"VERSION", VERSION_SIZE, negotiate},
    [2] = {"DMA_MAP", DMA_MAP_SIZE, map_memory},
    [3] = {"DMA_UNMAP", DMA_UNMAP_SIZE, unmap_memory},
    [4] = {"DEVICE_GET_INFO", DEVICE_INFO_SIZE, describe_device},
    [5] = {"DEVICE_GET_REGION_INFO", REGION_INFO_SIZE, describe_region},
    [7] = {"DEVICE_GET_IRQ_INFO", IRQ_INFO_SIZE, describe_interrupts},
    [8] = {"DEVICE_SET_IRQS", SET_IRQS_SIZE, set_interrupts},
    [9] = {"REGION_READ", ACCESS_SIZE, read_region},
    [10] = {"REGION_WRITE", ACCESS_SIZE, write_region},
    [13] = {"DEVICE_RESET", 0, reset_device},
};

static int handle_request(struct vfio_user *client)
{
    uint16_t command = load_le16(client->message + HEADER_COMMAND);

    if (command >= ARRAY_SIZE(requests) || !requests[command].handle) {
        log_error("vfio-user: message %u is not supported", command);
        return -ENOTSUP;
    }

    const struct request *request = &requests[command];
    int result = client->received < HEADER_SIZE + request->size
                     ? -EINVAL
                     : request->handle(client, client->message + HEADER_SIZE);

    if (result < 0)
        log_error("vfio-user: %s failed: %s", request->name, strerror(-result));
    return result;
}

static void forget_message(struct vfio_user *client)
{
    for (unsigned i = 0; i < client->fd_count; i++) {
        if (client->fds[i] >= 0)
            close(client->fds[i]);
    }
    client->fd_count = 0;
    client->received = 0;
}

static int answer(struct vfio_user *client)
{
    uint8_t *header = client->message;
    int result = handle_request(client);
    ssize_t size = HEADER_SIZE + MAX(result, 0);

    forget_message(client);
    if (load_le32(header + HEADER_FLAGS) & FLAG_NO_REPLY)
        return 0;
    store_le32(header + HEADER_LENGTH, size);
    store_le32(header + HEADER_FLAGS, FLAG_REPLY | (result < 0 ? FLAG_ERROR : 0));
    store_le32(header + HEADER_ERROR, result < 0 ? -result : 0);
    return send(client->socket, header, size, MSG_NOSIGNAL) == size ? 0 : -EPIPE;
}

/* Stops at byte `size` of the message. Reading on could take the next message's descriptors. */
static int receive_up_to(struct vfio_user *client, size_t size)
{
    if (client->received >= size)
        return 0;

    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(client->fds))];
    struct iovec rest = {client->message + client->received, size - client->received};
    struct msghdr header = {
        .msg_iov = &rest,
        .msg_iovlen = 1,
        .msg_control = control,
        .msg_controllen = client->fd_count ? 0 : sizeof(control),
    };
    ssize_t got = recvmsg(client->socket, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);

    if (got <= 0)
        return got ? -errno : -EPIPE;

    struct cmsghdr *rights = CMSG_FIRSTHDR(&header);

    if (rights && rights->cmsg_type == SCM_RIGHTS) {
        client->fd_count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
        memcpy(client->fds, CMSG_DATA(rights), client->fd_count * sizeof(int));
    }
    client->received += got;
    return client->received == size ? 0 : -EAGAIN;
}

static int receive_message(struct vfio_user *client)
{
    int error = receive_up_to(client, HEADER_SIZE);

    if (error)
        return error;

    uint32_t size = load_le32(client->message + HEADER_LENGTH);

    if (size < HEADER_SIZE || size > sizeof(client->message)) {
        log_error("vfio-user: a message cannot have %" PRIu32 " bytes: hanging up", size);
        return -EPROTO;
    }
    return receive_up_to(client, size);
}

int vfio_user_serve(struct vfio_user *client)
{
    int error = 0;

    for (int i = 0; i < MESSAGES_PER_BATCH && !error; i++) {
        error = receive_message(client);
        if (!error)
            error = answer(client);
    }
    return error == -EAGAIN ? 0 : error;
}

void vfio_user_close(struct vfio_user *client)
{
    forget_message(client);
    close(client->socket);
    client->socket = -1;
    client->function->ops->reset(client->function);
    dma_unmap(&client->function->dma, 0, UINT64_MAX);
    disable_interrupts(client, VFIO_PCI_INTX_IRQ_INDEX);
    disable_interrupts(client, VFIO_PCI_MSIX_IRQ_INDEX);
}
