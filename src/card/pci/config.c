#include "card/pci/config.h"

#include "base/bytes.h"
#include "card/pci/interrupts.h"

#include <linux/pci_regs.h>

enum {
    POWER = 0x40,
    EXPRESS = 0x60,
    MSIX = 0x9c,
    EXPRESS_VERSION = 2,
    MSIX_CONTROL = MSIX + PCI_MSIX_FLAGS,
    RESET_AT = EXPRESS + PCI_EXP_DEVCTL + 1,
    VENDOR_CAPABILITY_SIZE = 0x18,
};

void pci_config_add(struct pci_config *config, unsigned offset, unsigned size, uint32_t initial,
                    uint32_t writable)
{
    for (unsigned byte = 0; byte < size; byte++) {
        config->bytes[offset + byte] = initial >> 8 * byte;
        config->writable[offset + byte] = writable >> 8 * byte;
    }
}

void pci_config_add_bar(struct pci_config *config, unsigned number, uint32_t size,
                        bool is_prefetchable)
{
    unsigned offset = PCI_BASE_ADDRESS_0 + 4 * number;

    pci_config_add(config, offset, 4,
                   PCI_BASE_ADDRESS_MEM_TYPE_64 |
                       (is_prefetchable ? PCI_BASE_ADDRESS_MEM_PREFETCH : 0),
                   -size);
    pci_config_add(config, offset + 4, 4, 0, UINT32_MAX);
}

void pci_config_reset(struct pci_config *config, const struct pci_identity *is)
{
    const struct {
        uint8_t offset, size;
        uint32_t initial, writable;
    } fields[] = {
        {PCI_VENDOR_ID, 2, PCI_VENDOR, 0},
        {PCI_DEVICE_ID, 2, is->device, 0},
        {PCI_COMMAND, 2, 0, PCI_COMMAND_MEMORY | PCI_COMMAND_MASTER | PCI_COMMAND_INTX_DISABLE},
        {PCI_STATUS, 2, PCI_STATUS_CAP_LIST, 0},
        {PCI_CLASS_DEVICE, 2, is->class, 0},
        {PCI_CACHE_LINE_SIZE, 1, 0, 0xff},
        {PCI_SUBSYSTEM_VENDOR_ID, 2, PCI_VENDOR, 0},
        {PCI_CAPABILITY_LIST, 1, POWER, 0},
        {PCI_INTERRUPT_LINE, 1, 0, 0xff},
        {PCI_INTERRUPT_PIN, 1, is->has_pin, 0},

        {POWER, 2, PCI_CAP_ID_PM | MSIX << 8, 0},
        {POWER + PCI_PM_PMC, 2, 3, 0},
        {POWER + PCI_PM_CTRL, 2, PCI_PM_CTRL_NO_SOFT_RESET, PCI_PM_CTRL_STATE_MASK},

        {MSIX, 2, PCI_CAP_ID_MSIX | EXPRESS << 8, 0},
        {MSIX_CONTROL, 2, MSIX_VECTORS - 1, PCI_MSIX_FLAGS_ENABLE | PCI_MSIX_FLAGS_MASKALL},
        {MSIX + PCI_MSIX_TABLE, 4, is->msix_table, 0},
        {MSIX + PCI_MSIX_PBA, 4, is->msix_pending, 0},

        {EXPRESS, 2,
         PCI_CAP_ID_EXP | (is->has_vendor_capability ? CONFIG_VENDOR_CAPABILITY << 8 : 0), 0},
        {EXPRESS + PCI_EXP_FLAGS, 2, EXPRESS_VERSION, 0},
        {EXPRESS + PCI_EXP_DEVCAP, 4,
         PCI_EXP_DEVCAP_RBER | (is->has_function_reset ? PCI_EXP_DEVCAP_FLR : 0), 0},
        {EXPRESS + PCI_EXP_DEVCTL, 2, PCI_EXP_DEVCTL_READRQ_512B, 0x7fff},
        {EXPRESS + PCI_EXP_LNKCAP, 4, is->link, 0},
        {EXPRESS + PCI_EXP_LNKCTL, 2, 0, PCI_EXP_LNKCTL_CCC},
        {EXPRESS + PCI_EXP_LNKSTA, 2, is->link, 0},
    };

    memset(config, 0, sizeof(*config));
    for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
        pci_config_add(config, fields[i].offset, fields[i].size, fields[i].initial,
                       fields[i].writable);
    if (is->has_vendor_capability)
        pci_config_add(config, CONFIG_VENDOR_CAPABILITY, 3,
                       PCI_CAP_ID_VNDR | VENDOR_CAPABILITY_SIZE << 16, 0);
}

bool pci_config_write(struct pci_config *config, uint32_t offset, const uint8_t *bytes,
                      uint32_t size)
{
    for (uint32_t at = offset; at < offset + size; at++)
        config->bytes[at] = (config->bytes[at] & ~config->writable[at]) |
                            (bytes[at - offset] & config->writable[at]);
    return RESET_AT - offset < size && bytes[RESET_AT - offset] & PCI_EXP_DEVCTL_BCR_FLR >> 8 &&
           load_le32(config->bytes + EXPRESS + PCI_EXP_DEVCAP) & PCI_EXP_DEVCAP_FLR;
}

bool pci_is_bus_master(const struct pci_config *config)
{
    return load_le16(config->bytes + PCI_COMMAND) & PCI_COMMAND_MASTER;
}

bool pci_uses_msix(const struct pci_config *config)
{
    return load_le16(config->bytes + MSIX_CONTROL) & PCI_MSIX_FLAGS_ENABLE;
}

bool pci_uses_line(const struct pci_config *config)
{
    return !pci_uses_msix(config) &&
           !(load_le16(config->bytes + PCI_COMMAND) & PCI_COMMAND_INTX_DISABLE);
}
