/*
 * XRC across processes. A receive QP's packets arrive at the process that made it, but only the
 * process that has the SRQ can execute them. So the owner relays each packet there, where a *proxy*
 * responder works on the owner's published QP state and answers the requester itself. When a packet
 * is for another process than the one before, it is held until that earlier *executor* has taken in
 * and answered all its packets.
 */
#include "adapter/xrc/xrc.h"
#include "base/clock.h"
#include "hca/sequence.h"

#include <stdlib.h>

#define MAX_HELD_BYTES (64U << 20)
#define RECHECK_TIME   (50 * MICROSECOND)

struct held_packet {
    struct list node;
    struct wire_packet packet;
    uint8_t payload[];
};

struct xrc_relay {
    struct list node; /* in xrc_state.relays while it holds packets */
    struct shard_qp *qp;
    int executor;       /* the member that got the last packet */
    uint32_t last_sent; /* that packet's place in the ring */
    struct list held;
    size_t held_bytes;
};

bool xrc_is_stale(const struct shard_qp *qp)
{
    return qp->generation != sequence_generation(sequence_load(qp->hca.shared));
}

static bool executor_is_done(struct shard *shard, struct xrc_relay *relay)
{
    struct shm_peer *peer = shard->shm.peer_of_member[relay->executor];

    if (relay->executor == shard->member.number)
        hca_qp_doorbell(&relay->qp->hca);
    else if (!peer)
        return true; /* it died */
    else if (!shm_has_taken(peer, relay->last_sent))
        return false;
    return !atomic_load(&relay->qp->hca.shared->owes_reply);
}

/* Returns false if the packet must wait. */
static bool pass_on(struct xrc_relay *relay, const struct wire_packet *packet)
{
    struct shard *shard = shard_of_qp(relay->qp);
    struct shm_peer *peer = shard_srq_find(shard, packet->srq_number)
                                ? NULL
                                : shm_peer_of_number(&shard->shm, packet->srq_number);
    int self = shard->member.number, executor = peer ? peer->base.member : self;

    if (!peer && shm_is_congested(&shard->shm) && !shard_srq_find(shard, packet->srq_number))
        return false;
    if (executor != relay->executor && !executor_is_done(shard, relay))
        return false;
    if (executor == self) {
        hca_receive(&relay->qp->hca, packet, NULL, NULL);
    } else {
        struct iovec piece = {(void *)packet->payload, packet->length};

        if (shm_send(peer, packet, &(struct link_envelope){.is_relayed = true}, &piece, 1))
            return false;
        relay->last_sent = peer->out.produced;
    }
    relay->executor = executor;
    return true;
}

static void hold(struct xrc_relay *relay, const struct wire_packet *packet)
{
    struct shard *shard = shard_of_qp(relay->qp);
    size_t size = sizeof(struct held_packet) + packet->length;
    struct held_packet *held = relay->held_bytes + size <= MAX_HELD_BYTES ? malloc(size) : NULL;

    if (!held)
        return; /* the requester sends it again */
    held->packet = *packet;
    held->packet.payload = memcpy(held->payload, packet->payload, packet->length);
    list_append(&relay->held, &held->node);
    relay->held_bytes += size;
    if (!list_is_linked(&relay->node))
        list_append(&shard->xrc.relays, &relay->node);
    link_retry_at(&shard->owner, clock_now() + RECHECK_TIME);
}

static void release_first(struct xrc_relay *relay)
{
    struct held_packet *held = container_of(list_pop(&relay->held), struct held_packet, node);

    relay->held_bytes -= sizeof(*held) + held->packet.length;
    free(held);
}

void xrc_release_held(struct shard *shard)
{
    list_for_each (node, &shard->xrc.relays) {
        struct xrc_relay *relay = container_of(node, struct xrc_relay, node);

        while (relay->held_bytes &&
               (xrc_is_stale(relay->qp) ||
                pass_on(relay, &container_of(relay->held.next, struct held_packet, node)->packet)))
            release_first(relay);
        if (relay->held_bytes)
            link_retry_at(&shard->owner, clock_now() + RECHECK_TIME);
        else
            list_remove(&relay->node);
    }
}

static struct xrc_relay *relay_of(struct shard_qp *qp)
{
    if (!qp->relay && (qp->relay = calloc(1, sizeof(*qp->relay)))) {
        qp->relay->qp = qp;
        qp->relay->executor = shard_of_qp(qp)->member.number;
        list_init(&qp->relay->node);
        list_init(&qp->relay->held);
    }
    return qp->relay;
}

void xrc_receive(struct shard_qp *qp, const struct wire_packet *packet,
                 const struct wire_path *path)
{
    if (xrc_is_stale(qp)) {
        /* Another process has reset it, or connected it. */
        xrc_forget_held(qp);
        xrc_reset_responder(qp);
        route_qp(qp);
    }
    /* Check the packet here, since the executor gets no path and cannot check the source. */
    if (!hca_admits(&qp->hca, packet, path))
        return;

    struct xrc_relay *relay = relay_of(qp);

    if (relay && !packet->reference && (relay->held_bytes || !pass_on(relay, packet)))
        hold(relay, packet);
}

void xrc_forget_held(struct shard_qp *qp)
{
    if (!qp->relay)
        return;
    while (qp->relay->held_bytes)
        release_first(qp->relay);
    list_remove(&qp->relay->node);
    free(qp->relay);
    qp->relay = NULL;
}

void xrc_reset_responder(struct shard_qp *qp)
{
    struct hca_responder *responder = &qp->hca.responder;

    if (responder->has_receive)
        shard_of_qp(qp)->adapter->config.face->abandon_receive(&qp->hca, responder->srq_number,
                                                               responder->receive_index);
    *responder = (struct hca_responder){0};
}
