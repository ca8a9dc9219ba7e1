/*
 * What an Ethernet port is plugged into: a cable to another process, a tap, or nothing.
 *
 * A cable is a Unix stream socket that carries each frame after its length, as QEMU's
 * `-netdev stream` does. Its ends are alike: the first to arrive waits at the path for the second.
 * It loses nothing unless the sender ignores congestion.
 */
#pragma once

#include "link/ether/queue.h"

#include <poll.h>

enum ether_kind { ETHER_NOTHING, ETHER_CABLE, ETHER_TAP };

/* All zeroes is plugged into nothing: it has a carrier, and frames vanish. */
struct ether {
    enum ether_kind kind;
    int fd;       /* -1 once it is broken for good */
    bool waiting; /* `fd` listens for the cable's other end */
    const char *path;
    struct ether_queue in, out;
};

/* These return 0 or a negative errno. `path` must outlive the port. The tap must exist. */
int ether_plug_cable(struct ether *ether, const char *path);
int ether_plug_tap(struct ether *ether, const char *name);
void ether_unplug(struct ether *ether);

bool ether_has_carrier(const struct ether *ether);

/* Queues a frame. Returns false if it had to be dropped. */
bool ether_send(struct ether *ether, const uint8_t *frame, size_t size);

/* Sends what is queued, as far as that needs no waiting. */
void ether_flush(struct ether *ether);

struct pollfd ether_pollfd(const struct ether *ether);

/*
 * Call when the descriptor is readable: passes a batch of frames to `receive`, which may change
 * them, and may send. The carrier may come or go.
 */
void ether_receive(struct ether *ether, void (*receive)(void *context, uint8_t *frame, size_t size),
                   void *context);

/*
 * A stream socket for `path`: connected to the process that listens there or, if none does,
 * listening there itself. Returns the descriptor or a negative errno.
 */
int ether_meet(const char *path, bool *listening);
