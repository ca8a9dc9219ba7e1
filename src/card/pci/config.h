/* The configuration space of a PCI Express endpoint with MSI-X. It is little-endian. */
#pragma once

#include "base/util.h"

#define PCI_VENDOR 0x15b3

enum { CONFIG_SIZE = 256, CONFIG_VENDOR_CAPABILITY = 0xc0 };

struct pci_config {
    uint8_t bytes[CONFIG_SIZE], writable[CONFIG_SIZE];
};

struct pci_identity {
    uint16_t device, class;
    uint16_t link;                     /* speed and width, as in the link status register */
    uint32_t msix_table, msix_pending; /* in BAR 0; QEMU emulates both */
    bool has_pin, has_function_reset;
    bool has_vendor_capability; /* whose body the caller adds */
};

void pci_config_reset(struct pci_config *config, const struct pci_identity *identity);

/* These add to it after a reset. A BAR is for memory, and has 64 bits. */
void pci_config_add(struct pci_config *config, unsigned offset, unsigned size, uint32_t initial,
                    uint32_t writable);
void pci_config_add_bar(struct pci_config *config, unsigned number, uint32_t size,
                        bool is_prefetchable);

/* Returns whether the write asks for a reset of the function. */
bool pci_config_write(struct pci_config *config, uint32_t offset, const uint8_t *bytes,
                      uint32_t size);

bool pci_is_bus_master(const struct pci_config *config);
bool pci_uses_msix(const struct pci_config *config);
bool pci_uses_line(const struct pci_config *config);
