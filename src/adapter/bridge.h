/*
 * The link by which a card sits on a RoCE fabric. A card sends and takes frames, and a process
 * packets, so the bridge turns one into the other:
 *
 *   - RoCE for an address of the host, or for a group, goes on as a packet. Its QP number leads to
 *     the process; for QP1, the connection manager's port or id does (bridge_cm.h).
 *   - A packet for the card becomes a frame. Processes find the card by its GIDs, in the roster.
 *   - ARP and neighbour discovery are answered for the host's addresses.
 *   - Any other frame is for other cards, and goes as through a switch that learns MACs.
 *
 * So a guest reaches the verbs programs of the host, but not the host's own IP stack.
 */
#pragma once

#include "adapter/adapter.h"

/* Lets the fabric know that the shard is a card's. Returns 0 or a negative errno. */
int bridge_join_cards(struct shard *shard);

/* For a card's shard that is on a fabric. Returns 0 or a negative errno. */
int bridge_open(struct shard *shard, struct link **link);
