/*
 * The first device on the network (--net): the UDP link, joined to the engine and the progress
 * thread. Unless one says otherwise, these functions need `adapter.net` to be set.
 */
#pragma once

#include "adapter/shard.h"

struct adapter;

/* Without --net it only follows the host's addresses. Returns 0 or a negative errno, and logs why.
 */
int net_start(struct adapter *adapter);
void net_abandon(struct adapter *adapter);

void net_addresses_changed(struct adapter *adapter);

/* Sets a connected QP's `net_peer` and way, unless memory runs out; and undoes that. */
void net_route(struct shard_qp *qp);
void net_forget(struct shard_qp *qp);

/* As hca_link.transmit. Packets leave at the next net_flush(). */
int net_send(struct adapter *adapter, const struct wire_path *path,
             const struct wire_packet *packet, const struct iovec *pieces, unsigned count);
void net_flush(struct adapter *adapter);

/* Delivers one batch; a poller stops after `budget` unreliable messages. Returns whether any came.
 */
bool net_receive(struct adapter *adapter, unsigned budget);

/* Delivers all that waits in the socket. */
void net_catch_up(struct adapter *adapter);

/* Calls back the requests of a QP with a `net_peer` that have yet to leave. */
void net_withdraw(struct shard_qp *qp);

/* Whether a long message is arriving, so that the thread should not sleep yet. */
bool net_expects_more(struct adapter *adapter, uint64_t now);

/* The program has stopped polling without notice. Called before the thread takes over. */
void net_lease_expired(struct adapter *adapter);

/* Asks for the packets of a block of QP numbers. */
void net_add_block(struct adapter *adapter, uint32_t block);

/* Join and leave an IP multicast group. Joining returns 0 or a negative errno, and logs why. */
int net_join(struct adapter *adapter, const struct wire_gid *group);
void net_leave(struct adapter *adapter, const struct wire_gid *group);
