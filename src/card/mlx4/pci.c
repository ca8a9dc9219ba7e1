#include "card/mlx4/pci.h"

#include "card/mlx4/cq.h"
#include "card/mlx4/qp.h"

#include <linux/pci_regs.h>
#include <linux/vfio.h>

enum {
    REGISTERS_SIZE = 1 << 20,
    MSIX_TABLE = 0x7c000, /* in BAR 0; QEMU emulates the table and the pending bits */
    MSIX_PENDING_BITS = 0x7d000,
    CAPABILITY_POWER = 0x40,
    CAPABILITY_EXPRESS = 0x60,
    CAPABILITY_MSIX = 0x9c,
    EXPRESS_VERSION = 2,
    MSIX_CONTROL = CAPABILITY_MSIX + PCI_MSIX_FLAGS,
};

/* Configuration space is little-endian. pci_reset() adds what depends on the model. */
static const struct config_field {
    uint8_t offset, size;
    uint32_t initial, writable;
} config_fields[] = {
    {PCI_VENDOR_ID, 2, PCI_VENDOR, 0},
    {PCI_COMMAND, 2, 0, PCI_COMMAND_MEMORY | PCI_COMMAND_MASTER | PCI_COMMAND_INTX_DISABLE},
    {PCI_STATUS, 2, PCI_STATUS_CAP_LIST, 0},
    {PCI_CACHE_LINE_SIZE, 1, 0, 0xff},
    {PCI_BASE_ADDRESS_0, 4, PCI_BASE_ADDRESS_MEM_TYPE_64, -REGISTERS_SIZE},
    {PCI_BASE_ADDRESS_1, 4, 0, UINT32_MAX},
    {PCI_BASE_ADDRESS_2, 4, PCI_BASE_ADDRESS_MEM_TYPE_64 | PCI_BASE_ADDRESS_MEM_PREFETCH,
     -(1 << LOG_UAR_AREA_SIZE)},
    {PCI_BASE_ADDRESS_3, 4, 0, UINT32_MAX},
    {PCI_SUBSYSTEM_VENDOR_ID, 2, PCI_VENDOR, 0},
    {PCI_CAPABILITY_LIST, 1, CAPABILITY_POWER, 0},
    {PCI_INTERRUPT_LINE, 1, 0, 0xff},
    {PCI_INTERRUPT_PIN, 1, 1, 0},

    {CAPABILITY_POWER, 2, PCI_CAP_ID_PM | CAPABILITY_MSIX << 8, 0},
    {CAPABILITY_POWER + PCI_PM_PMC, 2, 3, 0},
    {CAPABILITY_POWER + PCI_PM_CTRL, 2, PCI_PM_CTRL_NO_SOFT_RESET, PCI_PM_CTRL_STATE_MASK},

    {CAPABILITY_MSIX, 2, PCI_CAP_ID_MSIX | CAPABILITY_EXPRESS << 8, 0},
    {MSIX_CONTROL, 2, MSIX_VECTORS - 1, PCI_MSIX_FLAGS_ENABLE | PCI_MSIX_FLAGS_MASKALL},
    {CAPABILITY_MSIX + PCI_MSIX_TABLE, 4, MSIX_TABLE, 0},
    {CAPABILITY_MSIX + PCI_MSIX_PBA, 4, MSIX_PENDING_BITS, 0},

    {CAPABILITY_EXPRESS, 2, PCI_CAP_ID_EXP, 0},
    {CAPABILITY_EXPRESS + PCI_EXP_FLAGS, 2, EXPRESS_VERSION, 0},
    {CAPABILITY_EXPRESS + PCI_EXP_DEVCAP, 4, PCI_EXP_DEVCAP_RBER, 0},
    {CAPABILITY_EXPRESS + PCI_EXP_DEVCTL, 2, PCI_EXP_DEVCTL_READRQ_512B, 0x7fff},
    {CAPABILITY_EXPRESS + PCI_EXP_LNKCAP, 4, PCI_EXP_LNKSTA_NLW_X8, 0},
    {CAPABILITY_EXPRESS + PCI_EXP_LNKCTL, 2, 0, PCI_EXP_LNKCTL_CCC},
    {CAPABILITY_EXPRESS + PCI_EXP_LNKSTA, 2, PCI_EXP_LNKSTA_NLW_X8, 0},
};

uint32_t pci_region_size(uint32_t region)
{
    switch (region) {
    case VFIO_PCI_BAR0_REGION_INDEX:
        return REGISTERS_SIZE;
    case VFIO_PCI_BAR2_REGION_INDEX:
        return 1 << LOG_UAR_AREA_SIZE;
    case VFIO_PCI_CONFIG_REGION_INDEX:
        return PCI_CFG_SPACE_SIZE;
    default:
        return 0;
    }
}

void pci_reset(struct card *card)
{
    card_reset(card);
    memset(&card->pci, 0, sizeof(card->pci));
    for (size_t i = 0; i < ARRAY_SIZE(config_fields); i++) {
        const struct config_field *field = &config_fields[i];

        for (unsigned byte = 0; byte < field->size; byte++)
            card->pci.config[field->offset + byte] = field->initial >> 8 * byte;
    }
    store_le16(card->pci.config + PCI_DEVICE_ID, card->model->device_id);
    store_le16(card->pci.config + PCI_CLASS_DEVICE, card->layer->pci_class);
    card->pci.config[CAPABILITY_EXPRESS + PCI_EXP_LNKCAP] |= card->model->express_speed;
    card->pci.config[CAPABILITY_EXPRESS + PCI_EXP_LNKSTA] |= card->model->express_speed;
}

const char *pci_check_uar(const struct card *card, uint32_t uar)
{
    return uar < MIN(card->firmware.uar_count, UAR_COUNT)
               ? NULL
               : "its UAR is past those of INIT_HCA, or of BAR 2";
}

bool pci_is_bus_master(const struct card *card)
{
    return load_le16(card->pci.config + PCI_COMMAND) & PCI_COMMAND_MASTER;
}

bool pci_uses_msix(const struct card *card)
{
    return load_le16(card->pci.config + MSIX_CONTROL) & PCI_MSIX_FLAGS_ENABLE;
}

bool pci_uses_line(const struct card *card)
{
    return !pci_uses_msix(card) &&
           !(load_le16(card->pci.config + PCI_COMMAND) & PCI_COMMAND_INTX_DISABLE);
}

bool pci_line_is_asserted(const struct card *card)
{
    return card->events.asserting && pci_uses_line(card);
}

static void write_config(struct pci *pci, uint32_t offset, uint8_t value)
{
    for (size_t i = 0; i < ARRAY_SIZE(config_fields); i++) {
        uint32_t byte = offset - config_fields[i].offset;

        if (byte < config_fields[i].size) {
            uint8_t writable = config_fields[i].writable >> 8 * byte;

            pci->config[offset] = (pci->config[offset] & ~writable) | (value & writable);
        }
    }
}

/* Reading a semaphore takes it, and says whether somebody else had it already. */
static uint32_t take(bool *held, const char *name)
{
    bool was_held = *held;

    log_call("%s: %s", name, was_held ? "already taken" : "taken");
    *held = true;
    return was_held;
}

static bool is_command_register(uint32_t offset)
{
    return offset - REGISTER_COMMAND < COMMAND_REGISTER_SIZE;
}

static uint32_t read_register(struct card *card, uint32_t offset)
{
    if (is_command_register(offset))
        return hcr_read(card, offset - REGISTER_COMMAND);
    if (offset == REGISTER_OWNER)
        return take(&card->pci.owned, "ownership");
    if (offset == REGISTER_SEMAPHORE)
        return take(&card->pci.semaphore_held, "reset semaphore");
    return 0;
}

static void write_register(struct card *card, uint32_t offset, uint32_t value)
{
    if (is_command_register(offset)) {
        hcr_write(card, offset - REGISTER_COMMAND, value);
    } else if (offset == REGISTER_OWNER) {
        log_call("ownership: %s", value ? "taken" : "given up");
        card->pci.owned = value;
    } else if (offset == REGISTER_SEMAPHORE) {
        card->pci.semaphore_held = value;
    } else if (offset == REGISTER_RESET && value & 1) {
        log_call("reset: by the driver");
        card_reset(card);
        card->pci.semaphore_held = false;
    } else if (offset == REGISTER_CLEAR_INTERRUPT + 4 && value & 1 << INTERRUPT_PIN_BIT) {
        eq_clear_line(card);
    } else if (value || offset / 8 != REGISTER_CLEAR_INTERRUPT / 8) {
        log_error("BAR 0: writing %#x at %#x does nothing", value, offset);
    }
}

static void ring_doorbell(struct card *card, uint32_t uar, uint32_t offset, uint32_t value)
{
    uint32_t eq = (offset - DOORBELL_EQ) / DOORBELL_EQ_STRIDE;

    if (offset == DOORBELL_SEND)
        qp_doorbell(card, uar, value >> 8);
    else if (offset == DOORBELL_CQ)
        card->pci.cq_doorbells[uar] = value;
    else if (offset == DOORBELL_CQ + 4)
        cq_doorbell(card, uar, card->pci.cq_doorbells[uar], value);
    else if (eq < EQS_PER_UAR && offset % DOORBELL_EQ_STRIDE == 0)
        eq_doorbell(card, uar * EQS_PER_UAR + eq, value);
    else
        log_error("UAR %u has no doorbell at %#x", uar, offset);
}

/* The BARs hold big-endian 32-bit words, and an access must cover whole words. */
static bool is_whole_words(uint32_t region, uint32_t offset, uint32_t size)
{
    if (offset % 4 == 0 && size % 4 == 0)
        return true;
    log_error("BAR %u: ignoring %u bytes at %#x: only whole, aligned 32-bit words work", region,
              size, offset);
    return false;
}

void pci_read(struct card *card, uint32_t region, uint32_t offset, uint8_t *bytes, uint32_t size)
{
    memset(bytes, 0, size);
    if (region == VFIO_PCI_CONFIG_REGION_INDEX) {
        card->pci.config[PCI_STATUS] &= ~PCI_STATUS_INTERRUPT;
        if (card->events.asserting)
            card->pci.config[PCI_STATUS] |= PCI_STATUS_INTERRUPT;
        memcpy(bytes, card->pci.config + offset, size);
    } else if (region == VFIO_PCI_BAR0_REGION_INDEX && is_whole_words(region, offset, size)) {
        for (uint32_t i = 0; i < size; i += 4)
            store_be32(bytes + i, read_register(card, offset + i));
    }
}

void pci_write(struct card *card, uint32_t region, uint32_t offset, const uint8_t *bytes,
               uint32_t size)
{
    if (region == VFIO_PCI_CONFIG_REGION_INDEX) {
        for (uint32_t i = 0; i < size; i++)
            write_config(&card->pci, offset + i, bytes[i]);
        return;
    }
    if (!is_whole_words(region, offset, size))
        return;
    for (uint32_t i = 0; i < size; i += 4) {
        uint32_t at = offset + i, value = load_be32(bytes + i);

        if (region == VFIO_PCI_BAR0_REGION_INDEX)
            write_register(card, at, value);
        else
            ring_doorbell(card, at / UAR_SIZE, at % UAR_SIZE, value);
    }
}
