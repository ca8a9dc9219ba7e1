/*
 * The link to other hosts (--net): RoCE v2 in ordinary UDP sockets, which needs no privilege.
 *
 * sender.h batches packets, receiver.h checks them, and steering.h lets the members of a fabric
 * share port 4791. A peer is a process on another host, as far as its address and QP numbers tell.
 * Packets may be lost, and they leave only at a flush.
 */
#pragma once

#include "link/link.h"

struct udp_link_config {
    const char *directory; /* the fabric's */
    const char *interface;
    unsigned interface_index;
    bool loops_multicast; /* to this host's own sockets too */
};

/* Returns 0 or a negative errno, and logs why. */
int udp_link_open(struct link_owner *owner, const struct udp_link_config *config,
                  struct link **link);

/* Gives it one of the interface's addresses, at first and after each change. */
void udp_link_set_address(struct link *link, const struct wire_gid *address);

/* A packet has reached the wrong member, so the kernel's steering may be out of date. */
void udp_link_note_stray(struct link *link);

/* Whether a long message is arriving, so that the owner should not sleep yet. */
bool udp_link_expects_more(struct link *link, uint64_t now);

/* The program has stopped polling without notice. Called before the owner's thread takes over. */
void udp_link_lease_expired(struct link *link);
