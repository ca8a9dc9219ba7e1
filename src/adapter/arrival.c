/* From a link to a QP: finding whom an arriving packet is for. */
#include "adapter/injection.h"
#include "adapter/progress.h"
#include "adapter/raw/raw.h"
#include "adapter/xrc/xrc.h"
#include "link/udp/link.h"

static void deliver_management(struct shard *shard, const struct wire_packet *packet,
                               const struct wire_path *path)
{
    if (shard->index) {
        shard->hca.counters[path->port].no_receiver++;
        return;
    }
    gsi_receive(&shard->adapter->gsi, packet, path);
    shard_deadline_changed(shard);
}

/*
 * For a packet whose QP is not on this shard. If it has moved on from here, enters its shard, and
 * returns the QP. Otherwise returns NULL.
 */
static struct shard_qp *visit_moved(struct shard *home, uint32_t qpn)
{
    struct shard *shard = numbers_shard_of(home, qpn);

    if (!shard || shard == home || !numbers_are_ours(home, qpn))
        return NULL;
    if (!home->is_wide)
        shard_enter(shard);

    struct shard_qp *qp = shard_qp_find(shard, qpn);

    if (qp) {
        qp->may_hear_at_home = true;
        qp->hca.counters->detoured_packets++;
    } else if (!home->is_wide) {
        shard_leave(shard);
    }
    return qp;
}

static void end_visit(const struct shard *home, struct shard_qp *qp)
{
    if (qp && shard_of_qp(qp) != home && !home->is_wide)
        shard_leave(shard_of_qp(qp));
}

static OUT_OF_LINE bool face_admits(struct shard_qp *qp, const struct wire_packet *packet)
{
    const struct adapter_face *face = shard_of_qp(qp)->adapter->config.face;

    return !face->arriving || face->arriving(qp, packet);
}

/* Fills in the port and the GID index. Returns false, with the first port, if we have no such. */
static bool find_port(const struct shard *shard, struct wire_path *arrival)
{
    arrival->port = arrival->gid_index = 0;
    if (shard->adapter->fabric.residence.subnet)
        return adapter_port_taking(shard->adapter, arrival);

    const struct device *device = device_with_gid(&arrival->local);
    int gid_index = device ? port_find_gid(&device->port, &arrival->local, arrival->protocol) : 0;

    arrival->port = device ? device->port.index : 0;
    arrival->gid_index = MAX(gid_index, 0);
    return device;
}

static void deliver_by_path(struct shard *shard, const struct wire_packet *packet,
                            const struct wire_path *path, int member)
{
    if (wire_path_arrives_at_group(path)) {
        multicast_deliver(shard, packet, path);
        return;
    }

    struct wire_path arrival = *path;
    bool is_for_us = find_port(shard, &arrival);

    arrival.member = member + 1;
    if (packet->dest_qpn == WIRE_GSI_QPN ||
        (!packet->dest_qpn && is_for_us && arrival.protocol == WIRE_INFINIBAND)) {
        deliver_management(shard, packet, &arrival);
        return;
    }

    struct shard_qp *qp =
        shard_qp_find(shard, packet->dest_qpn) ?: visit_moved(shard, packet->dest_qpn);

    if (!qp || !is_for_us || qp->hca.shared->attributes.port != arrival.port)
        shard->hca.counters[arrival.port].no_receiver++;
    else if (unlikely(shard->injection) && !face_admits(qp, packet))
        qp->hca.counters->injected_faults++;
    else if (unlikely(qp->hca.type == HCA_XRC_RECEIVE))
        xrc_receive(qp, packet, &arrival);
    else
        hca_receive(&qp->hca, packet, &arrival, NULL);
    end_visit(shard, qp);
}

static OUT_OF_LINE bool is_another_address_of(const struct shard_qp *qp, uint16_t target)
{
    const struct port *port =
        shard_of_qp(qp)->adapter->config.ports[qp->hca.shared->attributes.port];

    if (port->subnet)
        return subnet_port_has_lid(port_record(port), target);
    for (unsigned index = 0; index < port->gid_count; index++)
        if (port->gids[index].protocol && route_gid_hash(&port->gids[index].gid) == target)
            return true;
    return false;
}

static OUT_OF_LINE bool may_come_from_another(const struct shard_qp *qp, struct link_peer *peer)
{
    const struct hca_qp_attributes *attributes = &qp->hca.shared->attributes;

    if (qp->flow.peer->member < 0)
        return device_with_gid(&attributes->path.remote);
    /* An XRC request is answered by the process that has its SRQ, which may be any. */
    if (qp->hca.type == HCA_XRC_SEND)
        return true;
    if (peer->member < 0)
        return false;
    /* The peer may have moved to another member of its process. */
    shm_catch_hello(shm_peer_of(peer));
    return shm_peer_move(shm_peer_of(peer), attributes->peer_qpn).count;
}

static bool may_come_from(const struct shard_qp *qp, struct link_peer *peer)
{
    const struct link_peer *ours = qp->flow.peer;

    return likely(!ours || ours->member == peer->member) || may_come_from_another(qp, peer);
}

static ALWAYS_INLINE void deliver_to(struct shard_qp *qp, struct route *route,
                                     const struct wire_packet *packet, uint16_t target)
{
    if (unlikely(target != qp->local_hash && !is_another_address_of(qp, target)))
        route->shard->hca.counters->no_receiver++;
    else if (unlikely(!may_come_from(qp, route->peer)))
        qp->hca.counters->wrong_source++;
    else if (unlikely(route->shard->injection) && !face_admits(qp, packet))
        qp->hca.counters->injected_faults++;
    else if (unlikely(qp->hca.type == HCA_XRC_RECEIVE))
        xrc_receive(qp, packet, NULL);
    else
        hca_receive(&qp->hca, packet, NULL, &route->engine);
}

static OUT_OF_LINE void deliver_to_moved(struct route *route, const struct wire_packet *packet,
                                         uint16_t target)
{
    struct shard_qp *qp = visit_moved(route->shard, packet->dest_qpn);

    if (qp)
        deliver_to(qp, route, packet, target);
    else
        route->shard->hca.counters->no_receiver++;
    end_visit(route->shard, qp);
}

static ALWAYS_INLINE void deliver_in_flow(struct route *route, const struct wire_packet *packet,
                                          uint16_t target)
{
    struct shard_qp *qp = shard_qp_find(route->shard, packet->dest_qpn);

    if (unlikely(!qp)) {
        deliver_to_moved(route, packet, target);
        return;
    }
    qp->may_hear_at_home = false;
    deliver_to(qp, route, packet, target);
}

/*
 * Returns whether a packet from the network was for another member, which now has it. A process
 * that did not ask for the network never gets a packet from it.
 */
static bool pass_on(struct shard *shard, const struct wire_packet *packet,
                    const struct wire_path *path)
{
    if (likely(numbers_are_ours(shard, packet->dest_qpn)) || packet->dest_qpn == WIRE_GSI_QPN ||
        wire_gid_is_multicast(&path->local))
        return false;

    int owner = shm_block_owner(&shard->shm, block_of_number(packet->dest_qpn));
    struct iovec piece = {(void *)packet->payload, packet->length};

    if (owner < 0 || !member_is_on_network(shard, owner))
        return false;
    udp_link_note_stray(shard->network);

    struct shm_peer *peer = shm_peer_of_member(&shard->shm, owner);

    if (!peer || shm_send(peer, packet, &(struct link_envelope){.path = path}, &piece, 1))
        shard->hca.counters->port_xmit_discards++;
    else
        shard->hca.counters->passed_on_packets++;
    return true;
}

static OUT_OF_LINE void deliver_any(struct link_peer *peer, const struct wire_packet *packet,
                                    const struct link_envelope *envelope)
{
    struct shard *shard = peer->route->shard;
    const struct wire_path *path = envelope->path;

    /* A path of the other link layer would be taken for addresses that it does not have. */
    if (!packet || (path && (path->protocol == WIRE_INFINIBAND) !=
                                !!shard->adapter->fabric.residence.subnet)) {
        shard->hca.counters->port_rcv_errors++;
        return;
    }
    if (peer->member < 0 && pass_on(shard, packet, path))
        return;
    /* A disconnect must not overtake the last answers of its QP. */
    if (peer->member >= 0 && path && packet->dest_qpn == WIRE_GSI_QPN)
        shm_receive_spill(shm_peer_of(peer));
    if (envelope->is_relayed)
        xrc_receive_relayed(shm_peer_of(peer), packet);
    else if (shard->injection && !injection_admits(shard->injection, peer, path, packet))
        return;
    else if (path && !path->protocol && packet->dest_qpn == FRAME_QPN && peer->member >= 0)
        raw_arrive_from_member(shard, shm_peer_of(peer), packet);
    else if (path)
        deliver_by_path(shard, packet, path, peer->member);
    else
        deliver_in_flow(peer->route, packet, envelope->target);
}

void route_arrival(void *from, const struct wire_packet *packet,
                   const struct link_envelope *envelope)
{
    struct link_peer *peer = from;

    if (likely(packet && !envelope->is_relayed && !envelope->path &&
               !peer->route->shard->injection))
        deliver_in_flow(peer->route, packet, envelope->target);
    else
        deliver_any(peer, packet, envelope);
}

static ALWAYS_INLINE bool deliver_predicted(void *from, const struct wire_packet *packet,
                                            uint16_t target)
{
    struct link_peer *peer = from;
    struct shard *shard = shard_of_owner(peer->link->owner);
    struct shard_qp *qp = shard_qp_find(shard, packet->dest_qpn);

    return likely(qp && !shard->injection && !qp->may_hear_at_home && target == qp->local_hash &&
                  qp->flow.peer && qp->flow.peer->member == peer->member) &&
           hca_receive_predicted(&qp->hca, packet);
}

OUT_OF_LINE __attribute__((flatten)) void route_receive(struct shm_peer *peer, unsigned budget)
{
    shm_receive_from(peer, budget, deliver_predicted, route_arrival);
}
