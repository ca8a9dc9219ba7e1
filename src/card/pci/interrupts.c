#include "card/pci/interrupts.h"

#include "base/log.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define LINE_HOLD_TIME (20 * MILLISECOND)

void interrupts_init(struct interrupts *interrupts)
{
    *interrupts = (struct interrupts){.line_fd = -1, .unmask_fd = -1};
    for (unsigned i = 0; i < MSIX_VECTORS; i++)
        interrupts->vector_fds[i] = -1;
}

static void replace_fd(int *place, int fd)
{
    if (*place >= 0)
        close(*place);
    *place = fd;
}

void interrupts_connect_vector(struct interrupts *interrupts, unsigned vector, int fd)
{
    replace_fd(&interrupts->vector_fds[vector], fd);
    if (interrupts->pending_vectors >> vector & 1)
        interrupts_raise_vector(interrupts, vector);
}

void interrupts_connect_line(struct interrupts *interrupts, int fd)
{
    replace_fd(&interrupts->line_fd, fd);
    interrupts->line_masked = false;
}

void interrupts_connect_unmask(struct interrupts *interrupts, int fd)
{
    replace_fd(&interrupts->unmask_fd, fd);
}

void interrupts_take_unmask(struct interrupts *interrupts)
{
    eventfd_t count;

    errno = 0; /* a short read sets none */
    if (eventfd_read(interrupts->unmask_fd, &count) == 0)
        interrupts->line_masked = false;
    else if (errno != EAGAIN)
        replace_fd(&interrupts->unmask_fd, -1); /* it is not an eventfd, and stays readable */
}

void interrupts_raise_vector(struct interrupts *interrupts, unsigned vector)
{
    if (interrupts->vector_fds[vector] < 0) {
        interrupts->pending_vectors |= 1ULL << vector;
        return;
    }
    interrupts->pending_vectors &= ~(1ULL << vector);
    log_call("interrupt: MSI-X vector %u", vector);
    eventfd_write(interrupts->vector_fds[vector], 1);
}

void interrupts_mask_line(struct interrupts *interrupts, bool masked)
{
    interrupts->line_masked = masked;
}

void interrupts_hold_line(struct interrupts *interrupts)
{
    interrupts->line_quiet_until = TIME_NEVER;
}

void interrupts_release_line(struct interrupts *interrupts)
{
    interrupts->line_quiet_until = 0;
}

void interrupts_pulse_line(struct interrupts *interrupts)
{
    interrupts->line_pulsed = true;
}

uint64_t interrupts_drive_line(struct interrupts *interrupts, bool asserted, uint64_t now)
{
    if (interrupts->line_quiet_until == TIME_NEVER)
        interrupts->line_quiet_until = now + LINE_HOLD_TIME;
    if (!(asserted || interrupts->line_pulsed) || interrupts->line_masked ||
        interrupts->line_fd < 0)
        return TIME_NEVER;
    if (now < interrupts->line_quiet_until)
        return interrupts->line_quiet_until;
    interrupts->line_masked = true;
    interrupts->line_pulsed = false;
    interrupts->line_quiet_until = now + LINE_HOLD_TIME; /* gives the handler time to run */
    log_call("interrupt: INTx");
    eventfd_write(interrupts->line_fd, 1);
    return TIME_NEVER;
}
