/* vfio-user messages and their descriptors, on a socket pair, while a driver uses the card. */
#include "guest.h"

#include "card/pci/vfio_user.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/vfio.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

enum { STEP_MESSAGE = GUEST_STEPS, STEP_BRING_UP, STEP_KINDS };

enum { VERSION = 1, DMA_MAP, DMA_UNMAP, GET_INFO, GET_REGION_INFO, GET_IRQ_INFO = 7, SET_IRQS };
enum { REGION_READ = 9, REGION_WRITE, DEVICE_RESET = 13 };
enum { HEADER_SIZE = 16, MAX_FILES = VFIO_USER_MAX_FDS + 2 };

/* In a message's step. */
enum { WITH_ITS_LENGTH = 1, WITH_FILES_TWICE = 2 };

/* What a message can bring. */
enum { MEMORY, EVENT, READ_ONLY_MEMORY, BROKEN_PIPE, FILES };

const unsigned target_kinds = STEP_KINDS;

static struct vfio_user *client;
static int files[FILES], machine, descriptors_at_rest;
static uint32_t last_error;

/* Every descriptor that the card may hold has a number below this. */
static int count_descriptors(void)
{
    enum { LIMIT = 128 };
    struct pollfd all[LIMIT];

    for (int fd = 0; fd < LIMIT; fd++)
        all[fd] = (struct pollfd){.fd = fd};
    REQUIRE(poll(all, LIMIT, 0) >= 0);

    int count = 0;

    for (int fd = 0; fd < LIMIT; fd++)
        count += !(all[fd].revents & POLLNVAL);
    return count;
}

static void connect_machine(void)
{
    int ends[2];

    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    machine = ends[0];
    client->socket = ends[1];
}

static void hang_up(void)
{
    vfio_user_close(client);
    close(machine);
    REQUIRE(guest.card->chassis.function.dma.count == 0);
}

/* Each reply is whole, and marked as one. */
static void read_replies(void)
{
    uint8_t reply[sizeof(client->message)];

    while (read(machine, reply, HEADER_SIZE) == HEADER_SIZE) {
        uint32_t size = load_le32(reply + 4) - HEADER_SIZE;

        last_error = load_le32(reply + 12);
        REQUIRE(load_le32(reply + 8) == (last_error ? 0x21 : 0x01));
        REQUIRE(size <= sizeof(reply) - HEADER_SIZE && !(size && last_error));
        REQUIRE(!size || read(machine, reply, size) == size);
    }
}

static void send_part(uint8_t *bytes, size_t size, const int *fds, unsigned count)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(MAX_FILES * sizeof(int))] = {0};
    struct iovec piece = {bytes, size};
    struct msghdr message = {.msg_iov = &piece, .msg_iovlen = 1};
    struct cmsghdr rights = {CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};

    if (!size)
        return;
    if (count) {
        memcpy(control, &rights, sizeof(rights));
        memcpy(control + CMSG_LEN(0), fds, count * sizeof(int));
        message.msg_control = control;
        message.msg_controllen = CMSG_SPACE(count * sizeof(int));
    }
    REQUIRE(sendmsg(machine, &message, 0) == (ssize_t)size);
    if (vfio_user_serve(client) < 0) {
        hang_up();
        connect_machine();
    }
    read_replies();
    guest_run_card();
}

static void send_message(struct input *input)
{
    unsigned flags = take(input, 1), split = take(input, 1), count = take(input, 1) % MAX_FILES;
    int fd = files[take(input, 1) % FILES], fds[MAX_FILES];
    size_t size = input->size;
    uint8_t *bytes = take_block(input, size);

    for (unsigned i = 0; i < count; i++)
        fds[i] = fd;
    if (!(flags & WITH_ITS_LENGTH) && size >= HEADER_SIZE)
        store_le32(bytes + 4, size);
    split = split && split < size ? split : size;
    send_part(bytes, split, fds, count);
    send_part(bytes + split, size - split, fds, flags & WITH_FILES_TWICE ? count : 0);
    free(bytes);
}

void target_prepare(void)
{
    char path[32];
    int ends[2];

    files[MEMORY] = memfd_create("guest", 0);
    REQUIRE(ftruncate(files[MEMORY], RAM_SIZE + STUB_SIZE) == 0 && pipe(ends) == 0);
    snprintf(path, sizeof(path), "/proc/self/fd/%d", files[MEMORY]);
    files[READ_ONLY_MEMORY] = open(path, O_RDONLY);
    files[EVENT] = eventfd(0, EFD_NONBLOCK);
    files[BROKEN_PIPE] = ends[1];
    close(ends[0]);

    uint8_t *ram =
        mmap(NULL, RAM_SIZE + STUB_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, files[MEMORY], 0);

    client = calloc(1, sizeof(*client));
    REQUIRE(ram != MAP_FAILED && client);
    guest_prepare(ram);
    client->function = &guest.card->chassis.function;
}

void target_start(void)
{
    guest_start();
    memset(guest.ram + RAM_SIZE, 0, STUB_SIZE);
    descriptors_at_rest = count_descriptors();
    connect_machine();
}

void target_step(unsigned kind, struct input *input)
{
    if (kind == STEP_MESSAGE)
        send_message(input);
    else if (kind == STEP_BRING_UP)
        driver_bring_up();
    else
        guest_step(kind, input);
}

void target_finish(void)
{
    hang_up();
    guest_finish();
    REQUIRE(count_descriptors() == descriptors_at_rest);
}

static void play_message(uint16_t command, unsigned file_count, unsigned file,
                         const uint32_t *words, size_t size)
{
    uint8_t header[HEADER_SIZE] = {0};

    store_le16(header + 2, command);
    store_le32(header + 4, HEADER_SIZE + size);
    put_bytes((uint8_t[]){0, 0, file_count, file}, 4);
    put_bytes(header, sizeof(header));
    for (size_t i = 0; i < size / sizeof(*words); i++)
        put(__builtin_bswap32(words[i]), sizeof(*words));
    last_error = ETIMEDOUT;
    play(STEP_MESSAGE);
    EXPECT(last_error == 0);
}

#define MESSAGE(command, file_count, file, ...)                                                    \
    play_message(command, file_count, file, (uint32_t[]){__VA_ARGS__},                             \
                 sizeof((uint32_t[]){__VA_ARGS__}))

static void map_memory(void)
{
    MESSAGE(DMA_MAP, 1, MEMORY, 32, 3, 0, 0, 0, 0, DATA, 0);
    MESSAGE(DMA_MAP, 1, MEMORY, 32, 3, DATA, 0, DATA, 0, RAM_SIZE + STUB_SIZE - DATA, 0);
}

static void discovery(void)
{
    MESSAGE(VERSION, 0, 0, 0);
    MESSAGE(GET_INFO, 0, 0, 16, 0, 0, 0);
    MESSAGE(GET_REGION_INFO, 0, 0, 32, 0, VFIO_PCI_BAR0_REGION_INDEX, 0, 0, 0, 0, 0);
    MESSAGE(GET_IRQ_INFO, 0, 0, 16, 0, VFIO_PCI_MSIX_IRQ_INDEX, 0);
    MESSAGE(REGION_READ, 0, 0, 0, 0, VFIO_PCI_CONFIG_REGION_INDEX, 256);
    MESSAGE(REGION_READ, 0, 0, REGISTER_OWNER, 0, VFIO_PCI_BAR0_REGION_INDEX, 4);
    MESSAGE(REGION_WRITE, 0, 0, REGISTER_SEMAPHORE, 0, VFIO_PCI_BAR0_REGION_INDEX, 4, 0);
    MESSAGE(DMA_MAP, 1, READ_ONLY_MEMORY, 32, 1, 0, 0, ROM, 0, PAGE, 0);
    MESSAGE(DMA_UNMAP, 0, 0, 24, 2, 0, 0, 0, 0);
    MESSAGE(DEVICE_RESET, 0, 0, 0);
}

static void interrupts(uint32_t kind, uint32_t count)
{
    enum { CONNECT = VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER };
    enum { MSIX_CAPABILITY = 0x9c, GO_WITH_EVENT = 3 << 22 };
    eventfd_t signals;

    eventfd_read(files[EVENT], &signals);
    map_memory();
    if (kind == VFIO_PCI_MSIX_IRQ_INDEX)
        MESSAGE(REGION_WRITE, 0, 0, MSIX_CAPABILITY, 0, VFIO_PCI_CONFIG_REGION_INDEX, 4, 1U << 31);
    play(STEP_BRING_UP);
    MESSAGE(SET_IRQS, count, EVENT, 20, CONNECT, kind, 0, count);
    MESSAGE(REGION_WRITE, 0, 0, REGISTER_COMMAND + 24, 0, VFIO_PCI_BAR0_REGION_INDEX, 4,
            __builtin_bswap32(GO_WITH_EVENT | CMD_NOP));
    EXPECT(eventfd_read(files[EVENT], &signals) == 0);
}

static void line(void)
{
    interrupts(VFIO_PCI_INTX_IRQ_INDEX, 1);
    MESSAGE(SET_IRQS, 0, 0, 20, VFIO_IRQ_SET_DATA_NONE | VFIO_IRQ_SET_ACTION_UNMASK,
            VFIO_PCI_INTX_IRQ_INDEX, 0, 1);
    MESSAGE(SET_IRQS, 1, EVENT, 20, VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_UNMASK,
            VFIO_PCI_INTX_IRQ_INDEX, 0, 1);
    driver_write_register(VFIO_PCI_BAR0_REGION_INDEX, REGISTER_CLEAR_INTERRUPT + 4,
                          1 << INTERRUPT_PIN_BIT);
    PLAY(STEP_TIME, 30);
    MESSAGE(SET_IRQS, 0, 0, 20, VFIO_IRQ_SET_DATA_NONE | VFIO_IRQ_SET_ACTION_TRIGGER,
            VFIO_PCI_INTX_IRQ_INDEX, 0, 0);
}

static void vectors(void)
{
    interrupts(VFIO_PCI_MSIX_IRQ_INDEX, 4);
    driver_send(RC_A, 5000);
    MESSAGE(DMA_UNMAP, 0, 0, 24, 0, DATA, 0, PAGE, 0);
    driver_receive(RC_B);
    PLAY(STEP_TIME, 20);
}

void target_make_seeds(void)
{
    seed("discovery", discovery);
    seed("line", line);
    seed("vectors", vectors);
}
