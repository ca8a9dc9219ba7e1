/* The card on the bus: configuration space, the registers in BAR 0, and the doorbells in BAR 2. */
#pragma once

#include "base/util.h"

/* Registers in BAR 0. A driver knows where the first four are, and QUERY_FW tells it the others. */
enum {
    REGISTER_COMMAND = 0x80680,
    REGISTER_OWNER = 0x8069c,
    REGISTER_RESET = 0xf0010,
    REGISTER_SEMAPHORE = 0xf03fc,
    REGISTER_ERROR_BUFFER = 0x1f020,
    REGISTER_CLEAR_INTERRUPT = 0xf00d8, /* 64 bits, of which INTERRUPT_PIN_BIT is ours */
    INTERRUPT_PIN_BIT = 16,
};

/* BAR 2 holds user access regions (UARs), each a page of doorbells. The first ones are for EQs. */
enum {
    UAR_SIZE = 4096,
    LOG_UAR_AREA_SIZE = 23,
    UAR_COUNT = (1 << LOG_UAR_AREA_SIZE) / UAR_SIZE,
    DOORBELL_SEND = 0x14,
    DOORBELL_CQ = 0x20, /* two words */
    DOORBELL_EQ = 0x800,
    DOORBELL_EQ_STRIDE = 8,
    EQS_PER_UAR = 4,
};

struct card;

struct pci {
    bool owned, semaphore_held;
    uint32_t cq_doorbells[UAR_COUNT]; /* the first word, until the second comes */
};

/* The defect of a context that names a UAR, or NULL. */
const char *pci_check_uar(const struct card *card, uint32_t uar);

/* Regions are numbered as in VFIO. The size of one that the card lacks is 0. */
uint32_t pci_region_size(uint32_t region);

/* An access must lie within its region. */
void pci_read(struct card *card, uint32_t region, uint32_t offset, uint8_t *bytes, uint32_t size);
void pci_write(struct card *card, uint32_t region, uint32_t offset, const uint8_t *bytes,
               uint32_t size);

/* Resets the whole function, as a reboot does. */
void pci_reset(struct card *card);

bool pci_line_is_asserted(const struct card *card);
