/*
 * The link by which a card sits on an InfiniBand fabric. The card is one more adapter on the
 * switch, whose link names the card's member. So a packet for its LID finds it, whatever the QP's
 * number. Management datagrams go the same way as a process's (management/management.h).
 */
#pragma once

#include "adapter/adapter.h"

struct bridged_card {
    uint64_t guid;
    uint16_t device_id;
    void (*receive)(struct adapter *adapter, const struct wire_packet *packet,
                    const struct wire_path *arrival);
};

/*
 * Cables the shard's only port to the switch, with its link down. Closing the link unplugs it.
 * Returns 0 or a negative errno.
 */
int bridge_subnet_open(struct shard *shard, struct bridged_card card, struct link **link);

/* The rest are what a driver decides about its port. */

void bridge_subnet_set_on(struct link *link, bool is_on);
void bridge_subnet_describe(struct link *link, const char text[SUBNET_TEXT_SIZE]);

/* Only the capabilities that software provides are taken. An MTU of 0 changes nothing. */
void bridge_subnet_configure(struct link *link, uint32_t capabilities, uint16_t largest_mtu);
