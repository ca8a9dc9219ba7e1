/*
 * A ConnectX-3 with one Ethernet port: a face of the adapter whose queues are in a guest's memory.
 *
 * The server (card/pci/server.h) passes it the guest's accesses (pci.h), and its link passes it
 * frames (port.h). After each it gets a turn, card_run(). All of that happens on one thread, so
 * there is no lock.
 *
 * The guest is not trusted. Whatever is read from it is copied first and checked second, and
 * objects name each other by number, so that a driver may free anything at any time.
 */
#pragma once

#include "card/mlx4/command.h"
#include "card/mlx4/eq.h"
#include "card/mlx4/firmware.h"
#include "card/mlx4/icm.h"
#include "card/mlx4/mpt.h"
#include "card/mlx4/pci.h"
#include "card/mlx4/port.h"
#include "card/mlx4/statistics.h"
#include "card/mlx4/steering.h"
#include "card/pci/function.h"

#include "adapter/adapter.h"
#include "base/log.h"

#include <inttypes.h>

enum { MEMORY_GUEST = 1 };

struct card {
    /* What a reset of the chip leaves alone. */
    struct pci_function function;
    struct pci pci;
    struct shard *shard;
    struct link *link;
    struct port roce_port;
    struct adapter_face face;
    struct hca_memory memory_kinds[HCA_MEMORY_KINDS];
    uint8_t mac[WIRE_MAC_SIZE];

    struct command_register command_register;
    struct firmware firmware;
    struct icm icm;

    /* From INIT_HCA to CLOSE_HCA. */
    struct context_table qps, cqs, srqs, eqs;
    struct mpts mpts;
    struct events events;
    struct steering steering;
    struct card_port port;
    struct statistics statistics;
    struct list failed_qps; /* watched for receives to flush, since those ring no doorbell */
    struct list paused_qps; /* waiting to send a frame */
    uint64_t next_watch;

    char fault[200]; /* see card_fault() */
};

/* Returns 0 or a negative errno. The settings must outlive the card. It needs a link next. */
int card_create(const uint8_t mac[WIRE_MAC_SIZE], const struct settings *settings,
                bool joins_fabric, struct card **card);
void card_plug(struct card *card, struct link *link);
void card_destroy(struct card *card);

/* Forgets all that the driver set up. */
void card_reset(struct card *card);

/* Forgets what INIT_HCA set up, and all that was made since. */
void card_close(struct card *card);

/* Does a bounded amount of work. Returns when to call again: 0, a time, or TIME_NEVER. */
uint64_t card_run(struct card *card, uint64_t now);

/* Notes why something failed, for the caller that knows what it was for. Returns false. */
bool card_fault(struct card *card, const char *format, ...) PRINTF_LIKE(2, 3);
