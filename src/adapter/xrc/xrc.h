/* XRC receive QPs across processes: what the files of this folder call in each other. */
#pragma once

#include "adapter/route.h"

/* relay.c: from the QP's process to the SRQ's. */
void xrc_receive(struct shard_qp *qp, const struct wire_packet *packet,
                 const struct wire_path *path);
void xrc_release_held(struct shard *shard);
void xrc_forget_held(struct shard_qp *qp);

/* Gives back a receive that the responder has claimed, and forgets its message. */
void xrc_reset_responder(struct shard_qp *qp);

/* Whether the QP has been reset, here or elsewhere, since we last looked for its peer. */
bool xrc_is_stale(const struct shard_qp *qp);

/* proxy.c: responders for the QPs of other processes. */
struct shard_qp *xrc_proxy(struct shm_peer *owner, uint32_t qpn);
void xrc_receive_relayed(struct shm_peer *owner, const struct wire_packet *packet);
void xrc_detach_proxies(struct shm_peer *owner);

/* Has a QP that is ours now go on where its proxy was. */
void xrc_succeed_proxy(struct shard_qp *qp);

/* handles.c: who has a QP open, and where it lives. */
bool xrc_is_open(struct shard *shard, uint32_t qpn);
void xrc_take_event(struct shard *shard, uint32_t qpn, unsigned event);

/* Ends a QP of ours, or with 0 each, if its last handle in another process has gone. */
void xrc_end_abandoned(struct shard *shard, uint32_t qpn);

/* Takes over the QPs of a member that has died, if we have any of them open. */
void xrc_inherit(struct shm_peer *dead);
