/* The card on the bus. BAR 0 starts with the initialization segment, and then has the UARs. */
#include "base/clock.h"
#include "card/mlx5/ethernet.h"
#include "card/mlx5/qp.h"

#include <linux/pci_regs.h>
#include <linux/vfio.h>

const uint16_t cx5_firmware_version[] = {16, 35, 4030};

enum {
    FIRMWARE_VERSION = 0x0000,
    INTERFACE_VERSION = 0x0004,
    QUEUE_ADDRESS_HIGH = 0x0010,
    QUEUE_ADDRESS_LOW = 0x0014, /* with the interface's state, and the queue's shape */
    COMMAND_DOORBELL = 0x0018,
    CLOCK_HIGH = 0x1000,
    CLOCK_LOW = 0x1004,
    HEALTH_COUNTER = 0x1010,
    MSIX_TABLE = 0x4000,
    MSIX_PENDING_BITS = 0x5000,
    FIRST_UAR = 0x10000,
    BAR_SIZE = CX5_UARS * CX5_UAR_SIZE,
};

enum { COMMAND_INTERFACE = 5, LOG_COMMAND_SIZE = 6, STATE_SHIFT = 8, STATE_DISABLED = 1 };

/* In a UAR. */
enum { ARM_CQ = 0x20, ARM_EQ = 0x40, UPDATE_EQ = 0x48, BLUEFLAME = 0x800 };

static struct cx5 *card_with(struct pci_function *function)
{
    return container_of(function, struct cx5, chassis.function);
}

uint32_t cx5_region_size(uint32_t region)
{
    return region == VFIO_PCI_BAR0_REGION_INDEX     ? BAR_SIZE
           : region == VFIO_PCI_CONFIG_REGION_INDEX ? CONFIG_SIZE
                                                    : 0;
}

/* The gateway to the chip's inner registers can be locked, and then has no address space. */
static void add_gateway(struct pci_config *config)
{
    enum { SPACE = 0x4, TICKET = 0x8, SEMAPHORE = 0xc };

    pci_config_add(config, CONFIG_VENDOR_CAPABILITY + SPACE, 2, 0, UINT16_MAX);
    pci_config_add(config, CONFIG_VENDOR_CAPABILITY + TICKET, 4, 1, 0);
    pci_config_add(config, CONFIG_VENDOR_CAPABILITY + SEMAPHORE, 4, 0, UINT32_MAX);
}

static void reset_firmware(struct cx5 *card)
{
    cx5_close(card);
    card->phase = CX5_DISABLED;
    card->commands = (struct cx5_command_queue){0};
    card->pages.count = 0;
    card->swaps_atomics = false;
    card->chassis.function.interrupts.pending_vectors = 0;
}

void cx5_reset(struct pci_function *function)
{
    enum { ETHERNET_CLASS = 0x0200, INFINIBAND_CLASS = 0x0207, X16 = 16 << 4 };
    struct cx5 *card = card_with(function);
    struct pci_identity identity = {
        .device = CX5_DEVICE_ID,
        .class = chassis_is_infiniband(&card->chassis) ? INFINIBAND_CLASS : ETHERNET_CLASS,
        .link = PCI_EXP_LNKSTA_CLS_8_0GB | X16,
        .msix_table = MSIX_TABLE,
        .msix_pending = MSIX_PENDING_BITS,
        .has_function_reset = true,
        .has_vendor_capability = true,
    };

    reset_firmware(card);
    pci_config_reset(&function->config, &identity);
    pci_config_add_bar(&function->config, 0, BAR_SIZE, true);
    add_gateway(&function->config);
}

/* The others read as 0, which says that the firmware is ready and in good health. */
static uint32_t read_register(const struct cx5 *card, uint32_t offset, uint64_t now)
{
    const struct cx5_command_queue *queue = &card->commands;

    switch (offset) {
    case FIRMWARE_VERSION:
        return cx5_firmware_version[1] << 16 | cx5_firmware_version[0];
    case INTERFACE_VERSION:
        return COMMAND_INTERFACE << 16 | cx5_firmware_version[2];
    case QUEUE_ADDRESS_HIGH:
        return queue->address >> 32;
    case QUEUE_ADDRESS_LOW:
        return (uint32_t)queue->address | (queue->has_address ? 0 : STATE_DISABLED << STATE_SHIFT) |
               CX5_LOG_COMMANDS << 4 | LOG_COMMAND_SIZE;
    case CLOCK_HIGH:
        return now >> 32;
    case CLOCK_LOW:
        return now;
    case HEALTH_COUNTER:
        return 1 + now / MILLISECOND % WIRE_24_BITS;
    default:
        return 0;
    }
}

void cx5_read(struct pci_function *function, uint32_t region, uint32_t offset, uint8_t *bytes,
              uint32_t size)
{
    uint64_t now = clock_now();

    if (region == VFIO_PCI_CONFIG_REGION_INDEX) {
        memcpy(bytes, function->config.bytes + offset, size);
        return;
    }
    for (uint32_t at = offset; at < offset + size; at++)
        *bytes++ = read_register(card_with(function), at & ~3U, now) >> 8 * (3 - at % 4);
}

static void write_register(struct cx5 *card, uint32_t offset, uint32_t value)
{
    struct cx5_command_queue *queue = &card->commands;

    if (offset == QUEUE_ADDRESS_HIGH) {
        queue->address = (uint64_t)value << 32 | (uint32_t)queue->address;
    } else if (offset == QUEUE_ADDRESS_LOW && value >> STATE_SHIFT & 7) {
        log_call("reset: the driver has left the command interface");
        reset_firmware(card);
    } else if (offset == QUEUE_ADDRESS_LOW) {
        queue->address = queue->address >> 32 << 32 | value >> FW_LOG_PAGE << FW_LOG_PAGE;
        queue->has_address = true;
        log_call("the command queue is at %#" PRIx64, queue->address);
    } else if (offset == COMMAND_DOORBELL) {
        cx5_ring_commands(card, value);
    } else {
        log_error("BAR 0: writing %#x at %#x does nothing", value, offset);
    }
}

/*
 * A write to a BlueFlame buffer starts with an entry's control segment, whose second word names the
 * queue. The entry is then fetched from the queue, as it is whenever writes are not combined.
 */
static void ring_doorbell(struct cx5 *card, uint32_t uar, uint32_t offset, uint32_t value)
{
    enum { BUFFER_SIZE = 1 << (CX5_LOG_BLUEFLAME_SIZE - 1) };

    if (offset >= BLUEFLAME) {
        if (offset % BUFFER_SIZE == sizeof(value) && !cx5_ring_qp(card, uar, value >> 8) &&
            !cx5_ring_sq(card, uar, value >> 8))
            log_error("doorbell ignored: UAR %#x has no QP or SQ %#x that sends", uar, value >> 8);
    } else if (offset == ARM_CQ) {
        card->arming_words[uar] = value;
    } else if (offset == ARM_CQ + sizeof(value)) {
        cx5_ring_cq(card, uar, card->arming_words[uar], value & WIRE_24_BITS);
    } else if (offset == ARM_EQ || offset == UPDATE_EQ) {
        cx5_ring_eq(card, uar, value, offset == ARM_EQ);
    } else {
        log_error("UAR %#x has no doorbell at %#x", uar, offset);
    }
}

void cx5_write(struct pci_function *function, uint32_t region, uint32_t offset,
               const uint8_t *bytes, uint32_t size)
{
    struct cx5 *card = card_with(function);

    if (region == VFIO_PCI_CONFIG_REGION_INDEX) {
        if (pci_config_write(&function->config, offset, bytes, size)) {
            log_call("reset: of the function");
            cx5_reset(function);
        }
        return;
    }
    if (offset % 4 || size % 4) {
        log_error("BAR 0: ignoring %u bytes at %#x: only whole, aligned 32-bit words work", size,
                  offset);
        return;
    }
    for (uint32_t at = offset; at < offset + size; at += 4) {
        uint32_t value = load_be32(bytes + (at - offset));

        if (at < FIRST_UAR)
            write_register(card, at, value);
        else
            ring_doorbell(card, at / CX5_UAR_SIZE, at % CX5_UAR_SIZE, value);
    }
}
