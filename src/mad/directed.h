/*
 * Directed routes, by which a manager reaches ports that have no LID: section 14.2.2 of the
 * specification. The hosts at the two ends each take a step, which for a guest its own kernel
 * takes (Linux's smi.c). Between those steps a packet is *on the wire*.
 */
#pragma once

#include "port/subnet.h"
#include "wire/smp.h"

/* The sender's step. Returns false if the packet is not at the start of its route. */
bool directed_depart(uint8_t mad[WIRE_MAD_SIZE]);

/*
 * Takes a packet on the wire from one end to another, and sets `entry` to the port by which it
 * arrives there. `lid` is where it was sent. Returns the end, or -EHOSTUNREACH.
 */
int directed_travel(const struct subnet *subnet, unsigned from, uint16_t lid,
                    uint8_t mad[WIRE_MAD_SIZE], unsigned *entry);

/* The receiver's step, on a packet that has travelled. */
void directed_arrive(uint8_t mad[WIRE_MAD_SIZE]);

/* Makes an agent's answer look as if it had travelled back. */
void directed_return(uint8_t mad[WIRE_MAD_SIZE]);
