/*
 * The command register (HCR). A command is complete when the write of its go bit returns. With
 * --strict it waits its turn for a while, and only then is its mailbox read.
 */
#pragma once

#include "base/util.h"

#define COMMAND_REGISTER_SIZE 28

enum { LOG_MAX_COMMANDS = 4, MAX_COMMANDS = 1 << LOG_MAX_COMMANDS };

struct card;

struct hcr {
    uint8_t bytes[COMMAND_REGISTER_SIZE];
    bool toggle;        /* of the last command */
    bool was_seen_busy; /* the driver has read the go bit of the last command */

    /* Commands that wait. The last may still occupy the register, whose go bit is then set. */
    unsigned count;
    struct waiting_command {
        uint8_t bytes[COMMAND_REGISTER_SIZE];
        uint64_t since; /* TIME_NEVER until the next look at the time */
    } waiting[MAX_COMMANDS + 1];
};

uint32_t hcr_read(struct card *card, uint32_t offset);
void hcr_write(struct card *card, uint32_t offset, uint32_t value);

/* Carries out the commands that have waited enough. Returns when to call again, or TIME_NEVER. */
uint64_t hcr_run(struct card *card, uint64_t now);
