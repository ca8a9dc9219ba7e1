#include "card/mlx4/pci.h"

#include "card/mlx4/cq.h"
#include "card/mlx4/qp.h"

#include <linux/pci_regs.h>
#include <linux/vfio.h>

enum { REGISTERS_SIZE = 1 << 20, MSIX_TABLE = 0x7c000, MSIX_PENDING_BITS = 0x7d000 };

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
    struct pci_config *config = &card->chassis.function.config;

    card_reset(card);
    memset(&card->pci, 0, sizeof(card->pci));
    pci_config_reset(config, &(struct pci_identity){
                                 .device = card->model->device_id,
                                 .class = card->layer->pci_class,
                                 .link = card->model->express_speed | PCI_EXP_LNKSTA_NLW_X8,
                                 .msix_table = MSIX_TABLE,
                                 .msix_pending = MSIX_PENDING_BITS,
                                 .has_pin = true,
                             });
    pci_config_add_bar(config, 0, REGISTERS_SIZE, false);
    pci_config_add_bar(config, 2, 1 << LOG_UAR_AREA_SIZE, true);
}

const char *pci_check_uar(const struct card *card, uint32_t uar)
{
    return uar < MIN(card->firmware.uar_count, UAR_COUNT)
               ? NULL
               : "its UAR is past those of INIT_HCA, or of BAR 2";
}

bool pci_line_is_asserted(const struct card *card)
{
    return card->events.asserting && pci_uses_line(&card->chassis.function.config);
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
        card->chassis.function.config.bytes[PCI_STATUS] &= ~PCI_STATUS_INTERRUPT;
        if (card->events.asserting)
            card->chassis.function.config.bytes[PCI_STATUS] |= PCI_STATUS_INTERRUPT;
        memcpy(bytes, card->chassis.function.config.bytes + offset, size);
    } else if (region == VFIO_PCI_BAR0_REGION_INDEX && is_whole_words(region, offset, size)) {
        for (uint32_t i = 0; i < size; i += 4)
            store_be32(bytes + i, read_register(card, offset + i));
    }
}

void pci_write(struct card *card, uint32_t region, uint32_t offset, const uint8_t *bytes,
               uint32_t size)
{
    if (region == VFIO_PCI_CONFIG_REGION_INDEX) {
        pci_config_write(&card->chassis.function.config, offset, bytes, size);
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
