/*
 * This folder is InfiniBand management, for processes and cards alike. It takes each management
 * datagram (MAD) that leaves a port to whoever answers it:
 *
 *   - The agents of mad/agents.h need no process. The sender executes them on the subnet's records.
 *   - Any other request goes to the card on the port, or to the member that has an agent for it.
 *   - A response goes to the card, or to the member that the top of its transaction id names.
 *
 * Invariants:
 *   - An answer comes through the sender's own ring, and so never inside the call that asked.
 *   - A port has at most one agent for a request, in whichever process.
 *   - Whatever a process holds here lapses when it dies.
 *
 * All of it runs on an adapter's first shard, under that lock.
 */
#pragma once

#include "adapter/adapter.h"
#include "mad/agents.h"

/* In the top half of a transaction id: the member, from 1, and which of its agents. */
#define TRANSACTION_MEMBER_SHIFT 48
#define TRANSACTION_AGENT_SHIFT  32

struct management {
    struct shard *shard;
    struct shard_service service;
    struct list answers; /* of struct mad_message, on their way to our ring */
    unsigned answer_count;
    struct mad_exchange administrator;

    /* What the managers on our ports have been told. */
    struct link_news {
        uint32_t changes, clears;
    } trapped_links[MAX_DEVICES];
    uint32_t trapped_capabilities[1 + SUBNET_PORTS];
    uint32_t trap_count;

    struct shard_qp subnet_qps[MAX_DEVICES]; /* a process's QP0s */
};

/* service.c */

/* For a first shard. Does nothing on RoCE. Returns 0 or a negative errno. */
int management_start(struct shard *shard);
void management_stop(struct shard *shard);

/* Queues a datagram of a built-in agent for one of our ports. The path is as the agent sees it. */
void management_queue(struct management *management, const struct mad_address *to,
                      const uint8_t mad[WIRE_MAD_SIZE]);

/* routing.c */

/*
 * Sends a packet from QP0 or QP1 of `path->port`. A directed one is as it would be on the wire, and
 * its path's LIDs are as in its LRH. `path->member` may name the receiver, and is otherwise 0.
 * Returns 0, or -EAGAIN if the same packet must be offered again. A loss is counted.
 *
 * A directed packet arrives as it would be on the wire too, but always with permissive LIDs.
 * port_takes() knows its port.
 */
int management_send(struct shard *shard, const struct wire_path *path,
                    const struct wire_packet *packet, const struct iovec *pieces, unsigned count);

/*
 * Has a port's own agent for the subnet or for performance turn a request into its answer, as a
 * card's driver may ask. Returns false if there is no answer.
 */
bool management_ask_port(struct shard *shard, const struct port *port, uint8_t mad[WIRE_MAD_SIZE],
                         bool ignores_key);

/* claims.c */

/* What an agent may take: requests of one kind, at one port of the switch. */
struct request_kind {
    uint8_t end, management_class, class_version, method;
    uint32_t vendor;
};

/* Returns a place to release it by, or a negative errno: -EADDRINUSE if it is taken. */
int request_claim(struct shard *shard, struct request_kind kind);
void request_release(struct shard *shard, struct request_kind kind, int place);

/* The member that takes them, or -ENOENT. */
int request_taker(struct shard *shard, struct request_kind kind);

/*
 * Marks a port as having a manager, for as long as the descriptor that this returns is open in any
 * process. `flags` are open's. With O_NONBLOCK, fails with -EAGAIN if another has the mark.
 */
int manager_mark(const struct residence *residence, unsigned end, int flags);

/* Takes the marks off the ports whose managers have gone. Keeps errno. */
void manager_marks_check(const struct residence *residence);
