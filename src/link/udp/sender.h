/*
 * Sends RoCE v2 packets from UDP sockets.
 *
 * Packets are copied into a batch, so that the ICRC is that of the bytes that leave, whatever the
 * program does to its memory meanwhile. Neighbours of one size and path form a *train*, which the
 * kernel takes as one buffer and cuts up (GSO).
 */
#pragma once

#include "fabric/layout.h"
#include "link/udp/socket.h"
#include "wire/packet.h"

#include <sys/uio.h>

struct udp_sender;

struct udp_sender_config {
    unsigned interface;
    bool loop_multicast; /* to this host's own sockets too */
    uint64_t *discards;  /* counts the packets that the kernel refuses */
};

/* Returns 0 or a negative errno. */
int udp_sender_create(const struct udp_sender_config *config, struct udp_sender **sender);

/* Drops what is still in the batch. */
void udp_sender_destroy(struct udp_sender *sender);

/* Adds a packet to the batch. Returns 0, also if it is discarded, or -EAGAIN until a flush works.
 */
int udp_send(struct udp_sender *sender, const struct wire_path *path,
             const struct wire_packet *packet, const struct iovec *pieces, unsigned piece_count);

/* Removes a QP's reliable requests from the batch, where a busy interface may have left them. */
void udp_withdraw(struct udp_sender *sender, const struct wire_gid *address, uint32_t qpn);

/* Sends the batch. Returns false if the interface is busy, and some is left for the next call. */
bool udp_flush(struct udp_sender *sender);
