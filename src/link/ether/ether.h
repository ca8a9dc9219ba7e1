/*
 * The links for Ethernet frames: a cable to another process, a tap, or nothing.
 *
 * A cable is a Unix stream socket that carries each frame after its length, as QEMU's
 * `-netdev stream` does. Its ends are alike: the first to arrive waits at the path for the second.
 * It loses nothing unless the sender ignores `has_room`. A tap may lose frames.
 */
#pragma once

#include "link/link.h"

/*
 * These return 0 or a negative errno. The path or name must outlive the link, and the tap device
 * must exist already.
 */
int ether_open_cable(struct link_owner *owner, const char *path, struct link **link);
int ether_open_tap(struct link_owner *owner, const char *name, struct link **link);

/* Makes a cable of a connected socket, and owns that. If it breaks, the link stays down. */
int ether_open_socket(struct link_owner *owner, int socket, struct link **link);

/* A link to nothing: it has a carrier, and frames vanish. */
int ether_open_nothing(struct link_owner *owner, struct link **link);

/*
 * Connects a stream socket to the process that listens at `path`. If there is none, listens there
 * instead. Returns the descriptor or a negative errno.
 */
int ether_meet(const char *path, bool *listening);
