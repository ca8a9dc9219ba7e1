/*
 * A link moves packets or Ethernet frames, and knows nothing of QPs or keys. There are three kinds:
 *
 *   shm/     packets between the members of a fabric, through rings in shared memory
 *   udp/     RoCE v2 packets on a network interface
 *   ether/   frames on a cable or a tap
 *
 * Each fills in one table of operations, for sending, receiving, room, waking and death. Its
 * *owner*, a shard, gives it a table of upcalls. The other end is a *peer*. The packets of one
 * connected QP are a *flow*, which finds its peer once and then sends through a function pointer of
 * its own.
 *
 * Every link keeps three promises. No call waits for a peer. A packet is never delivered during the
 * call that sends it, even to the sender itself. And a packet that is refused with -EAGAIN has left
 * no trace, so that the same one can be offered again.
 *
 * Links take no lock: the owner holds its own round every call, and so during every upcall.
 */
#pragma once

#include "base/list.h"
#include "base/watch.h"
#include "fabric/layout.h"
#include "wire/packet.h"

/* As a peer's max_burst: no more than the smallest MTU, so that there are no bursts. */
#define LINK_SINGLE_PACKETS 256

struct link_flow;
struct link_owner;

struct link {
    const struct link_ops *ops;
    struct link_owner *owner;
    struct list node;           /* the owner's */
    struct link_peer *refusing; /* who has just refused a datagram, if the link can tell */
    bool is_lossy;
};

struct link_peer {
    struct link *link;
    struct route *route;   /* the owner's */
    int member;            /* -1 if it is on the network */
    pid_t process;         /* 0 if that is unknown */
    struct tables *tables; /* what a member publishes; NULL until it has said hello */

    /* What it can do. The link calls `changed` after it changes one of these. */
    uint32_t max_burst; /* bytes in one burst of packets; 0 if the link has no bursts */
    bool we_can_copy;   /* to and from its memory */
    bool it_can_copy;   /* from ours, so a payload may go by reference */
};

/* What travels beside a packet. */
struct link_envelope {
    const struct wire_path *path; /* as the receiver sees it; NULL in a flow on shared memory */
    uint16_t target;              /* without a path: a hash of the destination GID */
    bool is_relayed;              /* passed on by the member that owns the QP */
    bool is_urgent;               /* may use the room that is kept back from ordinary packets */
};

/* Takes a packet from `peer`, a struct link_peer. `packet` is NULL for a malformed one. */
typedef void link_deliver(void *peer, const struct wire_packet *packet,
                          const struct link_envelope *envelope);

/* May take a small packet of a flow in place of link_deliver. Returns whether it has. */
typedef bool link_shortcut(void *peer, const struct wire_packet *packet, uint16_t target);

/* Returns 0, also if the packet is lost; or -EAGAIN if there is no room. */
typedef int link_send(struct link_flow *flow, const struct wire_path *path,
                      const struct wire_packet *packet, const struct iovec *pieces, unsigned count);

/* The owner sets `target`, and zeroes the rest. */
struct link_flow {
    link_send *send;
    struct link_peer *peer;     /* NULL unless it is connected */
    struct ring_producer *ring; /* if it sends into one */
    uint16_t target;
    bool has_sent;      /* a request; the owner clears this for each new life of the QP */
    bool has_lost_peer; /* so the next peer may never say what it can do */
    uint32_t last_sent; /* a mark for `has_taken` */
    uint32_t excused_for, excused_until; /* how long unread packets may excuse a timeout */
};

enum link_interest { LINK_BLOCK, LINK_SERVICE };

/* A link leaves NULL what it has no use for. */
struct link_ops {
    /*
     * Sets a flow's `peer` and `send`. Returns 0, -EHOSTUNREACH, or -EAGAIN if the peer lives but
     * cannot be met just now. The owner clears `peer` and `ring` after disconnecting.
     */
    int (*connect)(struct link *link, struct link_flow *flow, const struct wire_path *path,
                   uint32_t qpn);
    void (*disconnect)(struct link_flow *flow);

    /* Sends a datagram, or a frame. Returns 0, -EAGAIN, or another error if it has been lost. */
    int (*send)(struct link *link, const struct wire_path *path, const struct wire_packet *packet,
                const struct iovec *pieces, unsigned count);
    int (*send_frame)(struct link *link, const uint8_t *frame, size_t size);

    /* Whether so many bytes can be sent now: to a group, or with no path as a frame. */
    bool (*has_room)(struct link *link, const struct wire_path *path, uint32_t length);
    bool (*has_carrier)(struct link *link);

    /* Sends what it has batched, and wakes the peers that must look. */
    void (*flush)(struct link *link);

    /* Delivers about `budget` packets of each peer. Returns whether there were any. */
    bool (*receive)(struct link *link, unsigned budget);

    /* Delivers all that has been sent to us so far. */
    void (*catch_up)(struct link *link);

    /* Asks for the packets of a GID. Returns a token for leaving, or a negative errno. */
    int (*join)(struct link *link, const struct wire_gid *gid);
    void (*leave)(struct link *link, const struct wire_gid *gid, int token);

    /* Asks for the packets of a block of QP numbers or of a CM service, or no longer. */
    void (*steer)(struct link *link, enum link_interest interest, uint64_t which, bool is_wanted);

    /* Whether a live peer has yet to take in what a flow sent, or we to take in its answer. */
    bool (*is_in_transit)(struct link_flow *flow, uint32_t qpn);

    /*
     * For a QP that is about to end. Calls back its requests that have not left. If it has answers
     * that found no room, `send_rest` is not NULL, and the link may make room and call it.
     */
    void (*end_flow)(struct link_flow *flow, const struct wire_path *path, uint32_t qpn,
                     void (*send_rest)(struct link_flow *flow));

    /* Does what is due. Returns when it is next needed, or TIME_NEVER. */
    uint64_t (*advance)(struct link *link, uint64_t now);

    /* The process is exiting: sends what has been reported as sent, and delivers what has come. */
    void (*exit)(struct link *link);

    /* Frees the link, which has no flows by then. */
    void (*close)(struct link *link);
};

struct link_upcalls {
    link_deliver *deliver;
    void (*deliver_frame)(struct link_owner *owner, const uint8_t *frame, size_t size);

    /* A peer's life. `met` sets its `route`, and returns false if memory is short. */
    bool (*met)(struct link_peer *peer);
    void (*changed)(struct link_peer *peer);
    void (*parted)(struct link_peer *peer);

    /* A member has died. All that it sent has been delivered, and we have parted from it. */
    void (*member_left)(struct link_owner *owner, int member);

    /* A message about XRC or a move, or with NULL a knock: for a fault rule, or the subnet. */
    void (*notified)(struct link_owner *owner, const struct greeting *greeting);
};

struct link_owner {
    const struct link_upcalls *upcalls;
    struct port_counters *counters; /* one for each port */
    struct watch_set watches;
    atomic_bool is_leased; /* the program polls, so `receive` is called without any wake-up */
    bool deadline_changed; /* `advance` is due before the owner sleeps */
    uint64_t retry_at;     /* when the owner should offer again what was refused */
};

static inline void link_retry_at(struct link_owner *owner, uint64_t deadline)
{
    if (deadline >= owner->retry_at)
        return;
    owner->retry_at = deadline;
    owner->deadline_changed = true;
}
