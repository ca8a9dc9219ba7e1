/* The card's interrupts. The virtual machine gives an eventfd for each, which the card signals. */
#pragma once

#include "base/util.h"

#define MSIX_VECTORS 64

struct interrupts {
    int vector_fds[MSIX_VECTORS];
    uint64_t pending_vectors; /* raised while they had no descriptor */

    /*
     * INTx is level-triggered, but an eventfd can only signal an edge. So, as in VFIO, each signal
     * masks the line. The virtual machine unmasks it at the guest's next access to the card, and
     * gets another signal if the line is still asserted.
     */
    int line_fd;
    int unmask_fd; /* with KVM, the line is unmasked through this eventfd */
    bool line_masked;
    bool line_pulsed;          /* it is due one signal, whether it is asserted or not */
    uint64_t line_quiet_until; /* TIME_NEVER if a hold starts at the next look at the time */
};

void interrupts_init(struct interrupts *interrupts);

/* These take ownership of `fd`, and close the previous one. -1 disconnects the interrupt. */
void interrupts_connect_vector(struct interrupts *interrupts, unsigned vector, int fd);
void interrupts_connect_line(struct interrupts *interrupts, int fd);
void interrupts_connect_unmask(struct interrupts *interrupts, int fd);

/* Call when `unmask_fd` is readable. */
void interrupts_take_unmask(struct interrupts *interrupts);

void interrupts_raise_vector(struct interrupts *interrupts, unsigned vector);
void interrupts_mask_line(struct interrupts *interrupts, bool masked);

/*
 * Keeps the line quiet for a short while, or until it is released. A signal takes time to reach the
 * guest, and one sent while the handler runs would arrive after its cause had been dealt with.
 */
void interrupts_hold_line(struct interrupts *interrupts);
void interrupts_release_line(struct interrupts *interrupts);

/* Signals the line once, as soon as it may, although the card does not assert it. */
void interrupts_pulse_line(struct interrupts *interrupts);

/* Signals the line if that is due. Returns when to call again, or TIME_NEVER. */
uint64_t interrupts_drive_line(struct interrupts *interrupts, bool asserted, uint64_t now);
