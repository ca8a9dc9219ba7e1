/*
 * This folder attaches a card to a virtual machine, and knows nothing of what the card does. A
 * model of card embeds a `struct pci_function` and fills in its operations. The server (server.h)
 * then passes it the guest's accesses, which arrive over vfio-user (vfio_user.h). The card reaches
 * the guest through its memory (dma.h) and its interrupts (interrupts.h).
 *
 * Invariants:
 *   - An access has been checked to lie within its region before the card sees it.
 *   - A bus address leads only to memory that the virtual machine has mapped for the card.
 *   - The server calls `run` before each wait, so an access need not finish the work that it
 *     starts.
 *   - When the virtual machine disconnects, the card is reset and loses its memory and interrupts.
 *
 * One thread does all of this, so there is no lock. The guest runs at the same time, however, and
 * may change its memory at any moment.
 */
#pragma once

#include "card/pci/config.h"
#include "card/pci/dma.h"
#include "card/pci/interrupts.h"

struct pci_function {
    const struct pci_function_ops *ops;
    struct pci_config config;
    struct dma dma;
    struct interrupts interrupts;

    /* When the descriptor is readable, the server calls the function. */
    int link_fd;
    void (*serve_link)(struct pci_function *function);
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

    /* Does a bounded amount of work. Returns when to call again: 0, a time, or TIME_NEVER. */
    uint64_t (*run)(struct pci_function *function, uint64_t now);
};
