/*
 * Interrupts whose handler finds no entry that software owns. Hardware causes them now and then, so
 * with --strict the card causes them all the time. The log says what led to each.
 */
#pragma once

#include "base/util.h"

struct card;

enum stray_cause {
    STRAY_SHARED_LINE, /* the card has not raised it */
    STRAY_TAKEN,       /* it was raised for entries that an earlier pass has taken */
};

struct strays {
    enum stray_cause cause; /* if the next pass of the INTx handler finds nothing */
    bool has_handler;       /* the driver has cleared INTx at least once */
    bool pass_has_taken;    /* some entries, since INTx was cleared */
    uint8_t explained;      /* a bit for each cause */
    uint64_t next_neighbour;
};

/* An EQ asserts INTx. */
void strays_note_assertion(struct card *card);

/* The handler of INTx clears it, and will find entries or not. */
void strays_begin_pass(struct card *card, bool has_entries);

/* The driver has taken entries of an EQ, and armed it. */
void strays_note_taking(struct card *card, unsigned vector, bool is_empty);

/* The handler of INTx has armed every EQ. */
void strays_end_pass(struct card *card);

/* Plays the other device on the line. Returns when to call again, or TIME_NEVER. */
uint64_t strays_run(struct card *card, uint64_t now);
