/* How Ethernet finds the MAC of an IP address: ARP (RFC 826) and neighbour discovery (RFC 4861). */
#pragma once

#include "wire/frame.h"

#define WIRE_NEIGHBOUR_ANSWER_SIZE 86

/*
 * Whether a frame asks who has an address, and for which. That includes a probe for an address that
 * the asker is about to take.
 */
bool wire_neighbour_question(const struct wire_frame *frame, const uint8_t *bytes, size_t size,
                             struct wire_gid *address);

/* Builds the answer to such a question, which must have no VLAN tag. Returns its size. */
size_t wire_neighbour_answer(const struct wire_frame *frame, const uint8_t *question,
                             const uint8_t mac[WIRE_MAC_SIZE],
                             uint8_t answer[WIRE_NEIGHBOUR_ANSWER_SIZE]);

/* The MAC address of an IP multicast group (RFC 1112, 6.4; RFC 2464, 7). */
void wire_group_mac(const struct wire_gid *group, uint8_t mac[WIRE_MAC_SIZE]);
