/* Where packets go: the engine's link, and the way from an arriving packet to its QP. */
#include "adapter/injection.h"
#include "adapter/xrc/xrc.h"
#include "adapter/zero_copy.h"
#include "base/clock.h"
#include "hca/sequence.h"

#include <errno.h>

/* Congestion that lasts longer is the work of stopped processes, and not worth waiting for. */
#define CONGESTION_PATIENCE SECOND
#define CONGESTION_NAP      (5 * MILLISECOND)

static struct shard_qp *shard_qp_of(struct hca_qp *qp)
{
    return container_of(qp, struct shard_qp, hca);
}

/* A connected QP's packets carry this in place of the destination GID. */
static uint16_t gid_hash(const struct wire_gid *gid)
{
    return hash_bytes(gid, sizeof(*gid));
}

void route_forget(struct shard_qp *qp)
{
    list_remove(&qp->node);
    qp->peer = NULL;
    qp->lacks_connection = false;
    hca_qp_set_route(&qp->hca, NULL);
    if (qp->net_peer)
        net_forget(qp);
}

static void await_connection(struct shard_qp *qp)
{
    struct adapter *adapter = adapter_of_qp(qp);
    uint32_t block = qp->hca.shared->attributes.peer_qpn >> FABRIC_BLOCK_BITS;
    int member = peers_are_congested(adapter) ? host_block_owner(&adapter->shard, block) : -1;

    qp->lacks_connection = member >= 0;
    qp->awaited_member = member;
}

/* Meanwhile the peer may connect to us. */
static bool still_lacks_connection(const struct shard_qp *qp)
{
    const struct adapter *adapter = adapter_of_qp(qp);

    return qp->lacks_connection && peers_are_congested(adapter) &&
           !adapter->peer_of_member[qp->awaited_member];
}

/*
 * The QP number alone finds the process, and that checks the GID. So containers that share a fabric
 * reach each other, although each has addresses of its own. With --net, the GID decides first.
 */
void route_qp(struct shard_qp *qp)
{
    const struct hca_qp_attributes *attributes = &qp->hca.shared->attributes;

    route_forget(qp);
    qp->generation = sequence_generation(sequence_load(qp->hca.shared));
    qp->local_hash = gid_hash(&attributes->path.local);
    qp->remote_hash = gid_hash(&attributes->path.remote);
    if (host_sends_by_network(&adapter_of_qp(qp)->shard, &attributes->path)) {
        net_route(qp);
        return;
    }
    qp->peer = peer_of_number(adapter_of_qp(qp), attributes->peer_qpn);
    if (!qp->peer) {
        await_connection(qp);
        return;
    }
    list_append(&qp->peer->qps, &qp->node);
    hca_qp_set_route(&qp->hca, &qp->peer->route);
}

void shard_qp_await_peer(struct shard *shard, struct shard_qp *qp)
{
    struct adapter *adapter = adapter_of(shard);

    while (qp->lacks_connection && clock_now() - adapter->congested_since < CONGESTION_PATIENCE) {
        shard_leave(shard);
        nap(CONGESTION_NAP);
        shard_enter(shard);
        peers_catch_up(adapter);
        if (qp->lacks_connection && !still_lacks_connection(qp))
            route_qp(qp);
    }
}

static int discard(struct port_counters *counters)
{
    counters->port_xmit_discards++;
    return 0;
}

static int unreachable(struct hca_qp *qp, const struct wire_path *path)
{
    static bool has_said;
    char text[WIRE_GID_TEXT_SIZE];

    if (!has_said && !device_with_gid(&path->remote)) {
        has_said = true;
        log_error("QP %#x: %s is no address of this host; to reach other hosts, --net is needed",
                  qp->shared->qpn, wire_gid_format(&path->remote, text));
    }
    return discard(qp->counters);
}

static int send_datagram(struct shard_qp *qp, const struct wire_path *path,
                         const struct wire_packet *packet, const struct iovec *pieces,
                         unsigned count)
{
    struct adapter *adapter = adapter_of_qp(qp);

    if (wire_gid_is_multicast(&path->remote))
        return multicast_send(adapter, path, packet, pieces, count);
    if (adapter->net && host_sends_by_network(&adapter->shard, path))
        return net_send(adapter, path, packet, pieces, count);

    struct peer *peer = peer_of_number(adapter, packet->dest_qpn);
    struct wire_path arrival = wire_path_reverse(path);

    if (!peer)
        return peers_are_congested(adapter) ? -EAGAIN : unreachable(&qp->hca, path);
    if (!peer_send(peer, packet, &(struct ring_envelope){.path = &arrival}, pieces, count))
        return 0;
    if (!peer_is_worth_waiting_for(peer))
        return discard(qp->hca.counters);
    adapter->refusing = peer;
    return -EAGAIN;
}

static struct hca_waitlist *waitlist_for(struct hca_qp *engine_qp)
{
    struct shard_qp *qp = shard_qp_of(engine_qp);
    struct adapter *adapter = adapter_of_qp(qp);
    struct peer *peer = engine_qp->type == HCA_UD ? adapter->refusing : qp->peer;

    adapter->refusing = NULL;
    return peer ? &peer->line : NULL;
}

static void note_place_in_ring(struct shard_qp *qp, const struct wire_packet *packet)
{
    if (wire_traits[packet->opcode] & WIRE_IS_RESPONSE)
        return;
    qp->last_sent = qp->peer->out.produced;
    qp->has_sent = true;
}

static OUT_OF_LINE int transmit_any(struct hca_qp *engine_qp, const struct wire_path *path,
                                    const struct wire_packet *packet, const struct iovec *pieces,
                                    unsigned count)
{
    struct shard_qp *qp = shard_qp_of(engine_qp);

    if (engine_qp->type == HCA_UD)
        return send_datagram(qp, path, packet, pieces, count);
    if (unlikely(qp->spills_to))
        return spill_send(qp->spills_to->our_spill, &qp->spills_to->out, packet, qp->remote_hash,
                          pieces, count);
    if (unlikely(!qp->peer && !qp->net_peer)) {
        if (!still_lacks_connection(qp))
            route_qp(qp);
        if (qp->lacks_connection)
            return -EAGAIN;
    }
    if (!qp->peer)
        return qp->net_peer ? net_send(adapter_of_qp(qp), path, packet, pieces, count)
                            : unreachable(engine_qp, path);

    /* Bulk data waits to learn whether it can be lent, rather than fill the ring's pages. */
    if (unlikely(!qp->peer->has_said_if_it_copies) && !qp->has_lost_peer &&
        engine_qp->type == HCA_RC &&
        !(wire_traits[packet->opcode] & (WIRE_IS_RESPONSE | WIRE_IS_LAST)))
        return -EAGAIN;

    int error = peer_send(qp->peer, packet, &(struct ring_envelope){.target = qp->remote_hash},
                          pieces, count);

    note_place_in_ring(qp, packet); /* one that waits for room waits for all that is in the ring */
    return error;
}

static int transmit(struct hca_qp *engine_qp, const struct wire_path *path,
                    const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    struct shard_qp *qp = shard_qp_of(engine_qp);
    struct peer *peer = qp->peer;

    if (!peer || !ring_send_small(&peer->out, packet, qp->remote_hash, pieces, count))
        return transmit_any(engine_qp, path, packet, pieces, count);
    peer_note_sent(peer, packet);
    note_place_in_ring(qp, packet);
    return 0;
}

/* With --link udp, packets wait in the socket of a process that we can look at. */
static bool is_stopped_on_this_host(struct shard_qp *qp)
{
    const struct hca_qp_attributes *attributes = &qp->hca.shared->attributes;
    struct adapter *adapter = adapter_of_qp(qp);

    if (!adapter->pid_namespace || !device_with_gid(&attributes->path.remote))
        return false;

    const struct peer *peer = peer_of_number(adapter, attributes->peer_qpn);

    return peer && gate_process_is_stopped(peer->process);
}

static bool is_in_transit(struct hca_qp *engine_qp)
{
    struct shard_qp *qp = shard_qp_of(engine_qp);
    struct peer *peer = qp->peer;

    if (qp->net_peer)
        return is_stopped_on_this_host(qp);
    if (!peer || peer_has_died(peer))
        return false;
    if (!peer->tables || !ring_has_passed(&peer->out, qp->last_sent) || peer_may_be_knocking(peer))
        return true;

    /* Its answer may be among the packets that wait here, but those must not excuse it for ever. */
    bool is_behind = false;

    list_for_each (node, &peer->adapter->peers) {
        struct peer *other = container_of(node, struct peer, node);

        if (other->member != peer->member)
            continue;
        is_behind |= atomic_load(&other->in.ring->ack_is_coming) || ring_has_packet(&other->in);
        if (!spill_is_empty(other->its_spill))
            return true;
    }
    if (qp->excused_for != qp->last_sent) {
        qp->excused_for = qp->last_sent;
        qp->excused_until = peer->in.consumed + RING_SLOTS;
    }
    return is_behind && (int32_t)(qp->excused_until - peer->in.consumed) > 0;
}

static struct hca_qp_shared *peer_qp(struct hca_route *route, uint32_t qpn)
{
    return route->max_burst ? peer_find_qp(container_of(route, struct peer, route), qpn) : NULL;
}

static int copy_directly(struct hca_route *route, const struct hca_copy *request)
{
    struct peer *peer = container_of(route, struct peer, route);

    if (peer_has_died(peer))
        return -ESRCH; /* its pid may be another's by now */

    struct gate_copy copy = {
        .owner = peer->process,
        .to_owner = request->to_peer,
        .last_word_last = request->ends_message,
        .local = request->pieces,
        .local_count = request->piece_count,
        .address = request->peer_address,
        .length = request->length,
        .key = request->key,
        .qpn = request->qpn,
        .revocations = route->peer_revocations,
        .revocations_seen = request->revocations,
    };
    int error = request->shared_key && peer->pages ? zero_copy(peer, &copy, request)
                                                   : gate_copy(peer->our_gate, &copy);

    /* Since we met, one of us has dropped privileges, or its main thread has left. */
    if (error == -EPERM || error == -ENOSYS || error == -ESRCH)
        peer_stop_copying(peer);
    return error;
}

static void revoke_access(struct hca *hca, uint32_t key, uint32_t qpn)
{
    struct adapter *adapter = container_of(hca, struct adapter, shard.hca);
    bool a_copy_is_stopped = false;

    atomic_fetch_add(&adapter->tables->revocations, 1);
    list_for_each (node, &adapter->peers) {
        struct peer *peer = container_of(node, struct peer, node);

        a_copy_is_stopped |= gate_revoke(peer->its_gate, peer->process, key, qpn);
    }
    if (adapter->pages.fd >= 0)
        zero_copy_revoke(adapter, key, a_copy_is_stopped);
}

const struct hca_link host_link = {
    .transmit = transmit,
    .waitlist_for = waitlist_for,
    .is_in_transit = is_in_transit,
    .peer_qp = peer_qp,
    .copy = copy_directly,
    .revoke = revoke_access,
};

int host_send_gsi(struct shard *shard, int member, const struct wire_path *path,
                  const void *payload, size_t length)
{
    struct port_counters *counters = &shard->hca.counters[path->port];
    struct peer *peer = peer_of_member(adapter_of(shard), member);
    struct wire_path arrival = wire_path_reverse(path);
    struct iovec piece = {(void *)payload, length};
    struct wire_packet packet = {
        .opcode = WIRE_UD | WIRE_SEND_ONLY,
        .pkey = WIRE_DEFAULT_PKEY,
        .dest_qpn = WIRE_GSI_QPN,
        .source_qpn = WIRE_GSI_QPN,
        .qkey = WIRE_GSI_QKEY,
        .length = length,
    };

    if (member >= 0 && !peer && peers_are_congested(adapter_of(shard)))
        return -EAGAIN;
    if (member < 0 ? !adapter_of(shard)->net || path->port : !peer)
        return -EHOSTUNREACH;
    if (adapter_of(shard)->tap && !adapter_of(shard)->tap->is_emitting)
        return tap_send_gsi(adapter_of(shard)->tap, member, path, &packet, &piece);
    if (peer ? peer_send(peer, &packet,
                         &(struct ring_envelope){.path = &arrival, .is_urgent = true}, &piece, 1)
             : net_send(adapter_of(shard), path, &packet, &piece, 1))
        return peer && peer_is_worth_waiting_for(peer) ? -EAGAIN : discard(counters);
    counters->cm_sent_messages++;
    return 0;
}

static void deliver_gsi(struct adapter *adapter, const struct wire_packet *packet,
                        const struct wire_path *path, int member)
{
    struct port_counters *counters = &adapter->shard.hca.counters[path->port];

    if (packet->opcode != (WIRE_UD | WIRE_SEND_ONLY) || packet->qkey != WIRE_GSI_QKEY ||
        packet->reference) {
        counters->port_rcv_errors++;
        return;
    }
    counters->cm_received_messages++;
    list_for_each (node, &adapter->shard.services) {
        struct shard_service *service = container_of(node, struct shard_service, node);

        if (service->receive_gsi)
            service->receive_gsi(service, packet, path, member);
    }
    shard_deadline_changed(&adapter->shard);
}

static void deliver(struct shard_qp *qp, const struct wire_packet *packet,
                    const struct wire_path *path, struct hca_route *route)
{
    if (unlikely(qp->hca.type == HCA_XRC_RECEIVE))
        xrc_receive(qp, packet, path);
    else
        hca_receive(&qp->hca, packet, path, route);
}

void route_inbound(struct adapter *adapter, const struct wire_packet *packet,
                   const struct wire_path *path, int member)
{
    if (wire_gid_is_multicast(&path->local)) {
        multicast_deliver(adapter, packet, path);
        return;
    }

    const struct device *device = device_with_gid(&path->local);
    struct wire_path arrival = *path;
    int gid_index = device ? device_find_gid(device, &path->local, path->roce_version) : 0;

    arrival.port = device ? device->index : 0;
    arrival.gid_index = MAX(gid_index, 0);
    if (packet->dest_qpn == WIRE_GSI_QPN) {
        deliver_gsi(adapter, packet, &arrival, member);
        return;
    }

    struct shard_qp *qp = shard_qp_find(&adapter->shard, packet->dest_qpn);

    if (qp && device && qp->hca.shared->attributes.port == device->index)
        deliver(qp, packet, &arrival, NULL);
    else
        adapter->shard.hca.counters[arrival.port].no_receiver++;
}

static OUT_OF_LINE bool is_another_gid_of(const struct shard_qp *qp, uint16_t target)
{
    const struct device *device = &process_devices(NULL)[qp->hca.shared->attributes.port];

    for (int index = 0; index < DEVICE_GIDS; index++)
        if (device->gids[index].roce_version && gid_hash(&device->gids[index].gid) == target)
            return true;
    return false;
}

static bool may_come_from(const struct shard_qp *qp, const struct peer *peer)
{
    /* An XRC request is answered by the process that has its SRQ, which may be any. */
    if (likely(qp->peer))
        return qp->peer->member == peer->member || qp->hca.type == HCA_XRC_SEND;
    return !qp->net_peer || device_with_gid(&qp->hca.shared->attributes.path.remote);
}

static ALWAYS_INLINE void route_connected(struct peer *peer, const struct wire_packet *packet,
                                          uint16_t target)
{
    struct shard *shard = &peer->adapter->shard;
    struct shard_qp *qp = shard_qp_find(shard, packet->dest_qpn);

    if (unlikely(!qp || (target != qp->local_hash && !is_another_gid_of(qp, target))))
        shard->hca.counters->no_receiver++;
    else if (unlikely(!may_come_from(qp, peer)))
        qp->hca.counters->wrong_source++;
    else
        deliver(qp, packet, NULL, &peer->route);
}

static OUT_OF_LINE void route_any(struct peer *peer, const struct wire_packet *packet,
                                  const struct ring_envelope *envelope)
{
    /* A disconnect must not overtake the last answers of its QP. */
    if (packet && envelope->path && packet->dest_qpn == WIRE_GSI_QPN)
        spill_receive(peer->its_spill, &peer->in, route_from_peer, peer);
    if (!packet)
        peer->adapter->shard.hca.counters->port_rcv_errors++;
    else if (envelope->is_relayed)
        xrc_receive_relayed(peer, packet);
    else if (peer->adapter->tap && !tap_admits(peer->adapter->tap, peer, envelope->path, packet))
        return;
    else if (envelope->path)
        route_inbound(peer->adapter, packet, envelope->path, peer->member);
    else
        route_connected(peer, packet, envelope->target);
}

void route_from_peer(void *context, const struct wire_packet *packet,
                     const struct ring_envelope *envelope)
{
    struct peer *peer = context;

    if (likely(packet && !envelope->is_relayed && !envelope->path && !peer->adapter->tap))
        route_connected(peer, packet, envelope->target);
    else
        route_any(peer, packet, envelope);
}
