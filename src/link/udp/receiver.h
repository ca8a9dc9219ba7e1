/* Takes RoCE v2 packets from the UDP socket on port 4791, in batches, and checks them. */
#pragma once

#include "link/udp/socket.h"
#include "wire/packet.h"

struct udp_receiver;

enum udp_verdict { UDP_GOOD, UDP_MALFORMED, UDP_BAD_ICRC };

/* Its pointers are good until the next udp_receiver_fill(). */
struct udp_arrival {
    enum udp_verdict verdict;
    const uint8_t *bytes;
    size_t size;
    struct wire_packet packet;    /* if it is good */
    const struct wire_path *path; /* as far as the IP header tells */
};

/* Sets up a socket, which stays the caller's. Returns 0 or a negative errno. */
int udp_receiver_create(const struct udp_socket *socket, struct udp_receiver **receiver);
void udp_receiver_destroy(struct udp_receiver *receiver);

/* Reads the next batch, without waiting. Returns false if nothing has arrived. */
bool udp_receiver_fill(struct udp_receiver *receiver);

/* Takes a packet from the batch. Returns false at its end. */
bool udp_receiver_next(struct udp_receiver *receiver, struct udp_arrival *arrival);
