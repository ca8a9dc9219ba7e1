/* A PCI function, as the server sees it. Each model of card embeds one. */
#pragma once

#include "card/pci/dma.h"
#include "card/pci/interrupts.h"

struct pci_function {
    const struct pci_function_ops *ops;
    struct dma dma;
    struct interrupts interrupts;
    int link_fd; /* readable when the function's link has news */
};

struct pci_function_ops {
    /* Regions are numbered as in VFIO. The size of one that the function lacks is 0. */
    uint32_t (*region_size)(uint32_t region);

    /* An access lies within its region. */
    void (*read)(struct pci_function *function, uint32_t region, uint32_t offset, uint8_t *bytes,
                 uint32_t size);
    void (*write)(struct pci_function *function, uint32_t region, uint32_t offset,
                  const uint8_t *bytes, uint32_t size);

    /* Resets the whole function, as a reboot does. */
    void (*reset)(struct pci_function *function);

    /* Takes the link's news. */
    void (*serve_link)(struct pci_function *function);

    /* Does a bounded amount of work. Returns when to call again: 0, a time, or TIME_NEVER. */
    uint64_t (*run)(struct pci_function *function, uint64_t now);
};
