/*
 * XRC receive QPs across processes. Any process of a domain may open such a QP, and the SRQ that a
 * packet names may be in any of them. The QP's *owner* is the process that its number leads to. It
 * relays each packet to the SRQ's process (relay.c), where a *proxy* responder executes it
 * (proxy.c). handles.c tracks who has the QP open. Faces use the functions in adapter/adapter.h;
 * this header has the rest.
 *
 * Invariants:
 *   - Only one responder executes a QP's packets at a time, and in their order of arrival.
 *     tests/models/xrc_relay.pml checks this.
 *   - A QP lives as long as any process has a handle to it. If its owner dies, one of those
 *     processes becomes the owner.
 *   - After a reset, the proxies and held packets of the QP's earlier life are dropped.
 *
 * Callers hold their own shard's lock. No lock spans processes: they agree through the QP's
 * published state, the fabric's roster and the order of the rings.
 */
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

/* Moves the proxy's responder state into a QP that we have taken over. */
void xrc_succeed_proxy(struct shard_qp *qp);

/* handles.c: who has a QP open, and where it lives. */
bool xrc_is_open(struct shard *shard, uint32_t qpn);
void xrc_take_event(struct shard *shard, uint32_t qpn, unsigned event);

/* Ends an abandoned QP of ours if no other process has it open. A `qpn` of 0 checks them all. */
void xrc_end_abandoned(struct shard *shard, uint32_t qpn);

/* Takes over the QPs of a member that has died, if we have any of them open. */
void xrc_inherit(struct shm_peer *dead);
