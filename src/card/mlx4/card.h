/*
 * This folder is a ConnectX with one port, for Ethernet or InfiniBand (layer.h). It is a face of
 * the adapter whose queues are in a guest's memory: it turns the driver's commands and WQEs into
 * calls of the engine, and the engine's completions and events into CQEs and EQEs. Its formats
 * follow the mlx4 drivers of Linux, OFED and iPXE.
 *
 * The server (card/pci/server.h) passes it the guest's accesses (pci.h), and its link passes it
 * frames (ethernet.h, roce.h) or packets (infiniband.h). After each, card_run() does the work that
 * is due.
 *
 * Invariants:
 *   - The guest is not trusted. What is read from its memory is copied first and checked second.
 *   - Objects name each other by number, so a driver may free any of them at any time.
 *   - A command is carried out in one step, and one that is refused changes nothing.
 *   - The ownership bit of a CQE or EQE is written after the rest of the entry.
 *
 * All of this happens on one thread, so there is no lock.
 */
#pragma once

#include "card/chassis/chassis.h"
#include "card/mlx4/command.h"
#include "card/mlx4/eq.h"
#include "card/mlx4/firmware.h"
#include "card/mlx4/hcr.h"
#include "card/mlx4/icm.h"
#include "card/mlx4/layer.h"
#include "card/mlx4/model.h"
#include "card/mlx4/mpt.h"
#include "card/mlx4/pci.h"
#include "card/mlx4/port.h"
#include "card/mlx4/statistics.h"
#include "card/mlx4/steering.h"
#include "card/mlx4/strays.h"
#include "card/mlx4/unmodelled.h"

struct card {
    /* These survive a reset of the chip. */
    struct chassis chassis;
    const struct model *model;
    const struct layer *layer;
    struct pci pci;

    struct hcr hcr;
    struct firmware firmware;
    struct icm icm;

    /* These exist from INIT_HCA to CLOSE_HCA. */
    struct context_table qps, cqs, srqs, eqs;
    struct mpts mpts;
    struct events events;
    struct strays strays;
    struct steering steering;
    struct card_port port;
    struct statistics statistics;
    struct list failed_qps; /* polled for receives to flush, which have no doorbell */
    struct list paused_qps; /* waiting to send a frame */
    uint64_t next_watch;
};

/* Returns 0 or a negative errno. Call chassis_plug() next. */
int card_create(const struct model *model, const struct chassis_choices *choices,
                struct chassis **chassis);

static inline struct card *card_of(const struct chassis *chassis)
{
    return container_of(chassis, struct card, chassis);
}

/* Forgets all that the driver set up. */
void card_reset(struct card *card);

/* Forgets what INIT_HCA set up, and all that was made since. */
void card_close(struct card *card);

/* Does a bounded amount of work. Returns when to call again: 0, a time, or TIME_NEVER. */
uint64_t card_run(struct card *card, uint64_t now);
