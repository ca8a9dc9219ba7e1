/*
 * Between the engine and the links. A *route* is what a shard keeps for each peer of a link.
 * route.c takes packets from QPs to routes, and arrival.c from routes to QPs.
 */
#pragma once

#include "adapter/adapter.h"

struct route {
    struct hca_route engine;
    struct shard *shard;
    struct link_peer *peer;
    struct list qps;              /* ours that are connected to it */
    struct hca_waitlist waitlist; /* ours that wait for room there */
    struct hca_key_table keys;    /* the peer's */
    struct hca_congestion congestion;
    struct port_counters *foreign_counters; /* our record on its node, if that is another */
    struct backoff inviting;                /* see delegating.c */
};

/* On shared memory a connected QP's packets carry this in place of the destination GID. */
static inline uint16_t route_gid_hash(const struct wire_gid *gid)
{
    return hash_bytes(gid, sizeof(*gid));
}

/* That, for a path's remote end. On InfiniBand it is the LID itself. */
static inline uint16_t route_target(const struct wire_path *path)
{
    return path->protocol == WIRE_INFINIBAND ? path->remote_lid : route_gid_hash(&path->remote);
}

/* route.c */
extern const struct hca_link route_engine_link;

/* For link_upcalls. */
bool route_create(struct link_peer *peer);
void route_update(struct link_peer *peer);
void route_destroy(struct link_peer *peer);

/* Readies all of a QP but its engine. */
void route_prepare_qp(struct shard *shard, struct shard_qp *qp, enum hca_qp_type type);

/* Connects a QP to the peer that its attributes name, if that can be found; and undoes that. */
void route_qp(struct shard_qp *qp);
void route_forget(struct shard_qp *qp);

/* Gives a QP that is connected to a member another connection to that process. */
void route_switch(struct shard_qp *qp, struct shm_peer *peer);

/* The member that a QP is connected to, or NULL. */
static inline struct shm_peer *route_member(const struct shard_qp *qp)
{
    return qp->flow.peer && qp->flow.peer->member >= 0 ? shm_peer_of(qp->flow.peer) : NULL;
}

static inline struct shm_peer *member_of_route(struct hca_route *route)
{
    return shm_peer_of(container_of(route, struct route, engine)->peer);
}

/* The member that is a card with this address, or -ENOENT. The host's own addresses come first. */
int route_card_at(struct shard *shard, const struct wire_gid *gid);

/* The same for a path, on either link layer. */
int route_card_on(struct shard *shard, const struct wire_path *path);

/* Whether packets on a path go by the network. To a group they may go by shared memory as well. */
bool route_is_by_network(const struct shard *shard, const struct wire_path *path);

/* Whether another member has --net. What comes from the network is not for any other. */
bool member_is_on_network(const struct shard *shard, int member);

link_send route_management_datagram;

/* delegating.c: for route_engine_link. */
void delegating_consider(struct hca_route *route);
int delegating_place(struct hca_qp_shared *qp, uint64_t before, uint64_t after, uint8_t *to,
                     const uint8_t *from, size_t length);
int delegating_has_placed(struct hca_route *route, const struct hca_qp_shared *peer);

/* arrival.c */
link_deliver route_arrival;
shm_receiver route_receive;

/* multicast.c */
int multicast_send(struct shard *shard, const struct wire_path *path,
                   const struct wire_packet *packet, const struct iovec *pieces, unsigned count);
void multicast_deliver(struct shard *shard, const struct wire_packet *packet,
                       const struct wire_path *path);

/* numbers.c */
int numbers_claim_block(struct shard *shard);
bool numbers_are_left(struct shard *shard); /* claims more if they run low */
void numbers_release(struct shard *shard, int place);

/* A number's *home* is the shard that holds its block. Its QP may have moved on from there. */
bool numbers_are_ours(const struct shard *shard, uint32_t number);
struct shard *numbers_home(const struct shard *shard, int place);
struct shard *numbers_shard_of(const struct shard *shard, uint32_t qpn); /* or NULL */

/* Take over a dead member's block, and then a QP in it. Each returns 0 or a negative errno. */
int numbers_adopt_block(struct shard *shard, uint32_t block);
int numbers_adopt_qp(struct shard *shard, struct shard_qp *qp, struct hca_qp_shared *old);

/* qp_life.c */
void qp_send_last_answers(struct shard_qp *qp);
void qp_salvage_acks(struct shard_qp *qp); /* one that is connected to a member */
void qps_release_held(struct shard *shard);

/*
 * Whether a QP at this place may be on this shard. It may not while another shard has to watch for
 * answers to an earlier life. Needs all locks.
 */
bool past_life_suits(struct shard *shard, int place);

/* moves.c */

/* Has the shard's flows follow the peers' QPs that have moved. The second returns its deadline. */
void moves_follow_soon(struct shard *shard);
uint64_t moves_follow(struct shard *shard, uint64_t now);

/* Lets a QP send again by the ring that it has, if it was waiting to follow. */
void moves_end_pause(struct shard_qp *qp);

/* Whether a member's packets for a QP that has moved may wait at its home. */
bool moves_hide_mail(const struct shard_qp *qp, int member);
