/* The card's interrupts, as a virtual machine takes them: an eventfd for each. */
#pragma once

#include "base/util.h"

#define MSIX_VECTORS 64

struct interrupts {
    int vector_fds[MSIX_VECTORS];
    uint64_t pending_vectors; /* raised while they had no descriptor */

    /*
     * INTx is a level, and an eventfd gives edges. VFIO masks the line at each signal; the virtual
     * machine lowers and unmasks it at the guest's next access, and is signalled again if need be.
     */
    int line_fd;
    int unmask_fd; /* KVM signals it, in place of a message, when the guest has handled the line */
    bool line_masked;
    uint64_t line_quiet_until; /* see interrupts_hold_line(); TIME_NEVER until the time is known */
};

void interrupts_init(struct interrupts *interrupts);

/* These take over a descriptor, and close the one before. -1 is none. */
void interrupts_connect_vector(struct interrupts *interrupts, unsigned vector, int fd);
void interrupts_connect_line(struct interrupts *interrupts, int fd);
void interrupts_connect_unmask(struct interrupts *interrupts, int fd);

/* For when `unmask_fd` is readable. */
void interrupts_take_unmask(struct interrupts *interrupts);

void interrupts_raise_vector(struct interrupts *interrupts, unsigned vector);
void interrupts_mask_line(struct interrupts *interrupts, bool masked);

/*
 * Keeps the line quiet for a short while, or until it is released. A signal takes time to reach the
 * guest, and one sent while the handler runs would arrive after its cause had been dealt with.
 */
void interrupts_hold_line(struct interrupts *interrupts);
void interrupts_release_line(struct interrupts *interrupts);

/* Signals the line if that is due. Returns when to call again, or TIME_NEVER. */
uint64_t interrupts_drive_line(struct interrupts *interrupts, bool asserted, uint64_t now);
