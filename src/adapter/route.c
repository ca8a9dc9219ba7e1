/* From a QP to a link: which peer it has, and the engine's calls for sending and copying. */
#define HCA_USUAL /* one is defined here */

#include "adapter/injection.h"
#include "adapter/management/management.h"
#include "adapter/raw/raw.h"
#include "adapter/xrc/xrc.h"
#include "base/clock.h"
#include "debug/explain.h"
#include "hca/sequence.h"
#include "hca/usual.h"

#include <assert.h>
#include <stdlib.h>

/* Congestion that lasts longer is the work of stopped processes, and not worth waiting for. */
#define CONGESTION_PATIENCE SECOND
#define CONGESTION_NAP      (5 * MILLISECOND)

static struct shard_qp *qp_of_engine(struct hca_qp *qp)
{
    return container_of(qp, struct shard_qp, hca);
}

static struct shard_qp *qp_of_flow(struct link_flow *flow)
{
    return container_of(flow, struct shard_qp, flow);
}

static const struct hca_qp_attributes *attributes_of(const struct shard_qp *qp)
{
    return &qp->hca.shared->attributes;
}

bool route_create(struct link_peer *peer)
{
    struct route *route = peer->route = malloc(sizeof(*route));

    if (!route)
        return false;
    *route = (struct route){.shard = shard_of_owner(peer->link->owner), .peer = peer};
    list_init(&route->qps);
    hca_waitlist_init(&route->waitlist);
    hca_congestion_init(&route->congestion);
    route->engine.lossy = peer->link->is_lossy;
    route->engine.congestion = peer->link->is_lossy ? &route->congestion : NULL;
    route_update(peer);
    return true;
}

/* If the other node's file cannot grow, what we copy there counts here. */
static struct port_counters *counters_at(struct route *route)
{
    const struct member *self = &route->shard->member;
    const struct residence *residence = &self->fabric->residence;
    int member = route->peer->member, saved_errno = errno;

    if (!route->foreign_counters && !residence_has_member(residence, member))
        route->foreign_counters =
            member_map_counters(self, nodes_of_member(residence->table, member));
    errno = saved_errno;
    return route->foreign_counters ?: route->shard->hca.counters;
}

void route_update(struct link_peer *peer)
{
    struct route *route = peer->route;

    if (peer->tables && peer->tables->moves)
        moves_follow_soon(route->shard);
    route->engine.max_burst = peer->max_burst;
    route->engine.peer_fetches = peer->it_can_copy;
    route->engine.peer_keys = peer->we_can_copy ? &route->keys : NULL;
    if (!peer->we_can_copy || !peer->tables)
        return;
    route->keys = (struct hca_key_table){peer->tables->keys, TABLES_MAX_KEYS, peer->tables->cipher,
                                         route->shard->hca.keys.kinds};
    route->engine.peer_counters = counters_at(route);
    route->engine.peer_revocations = &peer->tables->revocations;
    route->engine.peer_polls =
        peer->tables->placing->start ? &shm_peer_of(peer)->status->is_leased : NULL;
}

/* A route that still has QPs is one to a member that has died. */
void route_destroy(struct link_peer *peer)
{
    struct route *route = peer->route;

    for (struct list *node; (node = list_pop(&route->qps));) {
        struct shard_qp *qp = container_of(node, struct shard_qp, node);

        qp->ended_peer = peer->process;
        qp_salvage_acks(qp);
        qp->flow.has_lost_peer = true;
        route_forget(qp);
    }
    if (peer->member >= 0) {
        xrc_inherit(shm_peer_of(peer));
        xrc_detach_proxies(shm_peer_of(peer));
    }
    hca_waitlist_end(&route->shard->hca, &route->waitlist);
    counters_unmap(route->foreign_counters);
    free(route);
}

bool route_is_by_network(const struct shard *shard, const struct wire_path *path)
{
    if (!shard->network || path->port)
        return false;

    const struct device *first = process_devices(NULL);
    bool is_forced = shard->adapter->config.settings->link == LINK_UDP;

    /* On loopback a group has no members but this host's, and they would hear it twice. */
    if (wire_gid_is_multicast(&path->remote))
        return is_forced || !first->is_loopback;

    const struct device *target = device_with_gid(&path->remote);

    return !target || (target == first && is_forced);
}

bool member_is_on_network(const struct shard *shard, int member)
{
    const struct adapter *adapter = shard->adapter;

    for (unsigned i = 0; i < adapter->shard_count; i++)
        if (adapter->shards[i]->member.number == member)
            return adapter->shards[i] != shard && adapter->shards[i]->network;
    return fabric_owner(&adapter->fabric, CLAIM_NETWORK, member, member) == member;
}

int route_card_at(struct shard *shard, const struct wire_gid *gid)
{
    int card = shm_card_at(&shard->shm, gid);

    return card >= 0 && !device_with_gid(gid) ? card : -ENOENT;
}

static const struct port *port_of(const struct shard *shard, const struct wire_path *path)
{
    return shard->adapter->config.ports[path->port];
}

/* SUBNET_ARRIVES on RoCE. Sets `card` as route_card_on() would. */
static enum subnet_verdict trace(struct shard *shard, const struct wire_path *path, int *card)
{
    const struct port *port = port_of(shard, path);
    unsigned to = 0;

    if (path->protocol != WIRE_INFINIBAND) {
        *card = route_card_at(shard, &path->remote);
        return SUBNET_ARRIVES;
    }

    enum subnet_verdict verdict = port_trace(port, path, &to);
    unsigned member = port->subnet->links[to].card;

    *card = member && member <= FABRIC_MAX_MEMBERS ? (int)member - 1 : -ENOENT;
    return verdict;
}

int route_card_on(struct shard *shard, const struct wire_path *path)
{
    int card;

    trace(shard, path, &card);
    return card;
}

/*
 * Picks the link for a unicast path, or NULL if the subnet does not deliver there. For a card it
 * points `*path` to a copy that names the member. Otherwise, on shared memory, the QP number alone
 * finds the process, and that checks the address. So nodes that share a fabric reach each other,
 * although each has addresses of its own.
 */
static struct link *choose_link(struct shard *shard, const struct wire_path **path,
                                struct wire_path *copy)
{
    int card;

    if (trace(shard, *path, &card))
        return NULL;
    if (card < 0)
        return route_is_by_network(shard, *path) ? shard->network : &shard->shm.link;
    *copy = **path;
    copy->member = card + 1;
    *path = copy;
    return &shard->shm.link;
}

static int discard(struct shard *shard, const struct wire_path *path)
{
    shard->hca.counters[path->port].port_xmit_discards++;
    return 0;
}

/* A reliable QP's failure is explained when its retries run out. */
static int lost_in_subnet(struct shard_qp *qp, const struct wire_path *path)
{
    char text[200];

    if (!hca_qp_is_reliable(&qp->hca) && !qp->has_explained_loss && log_enabled(LOG_ERRORS) &&
        explain_subnet(port_of(shard_of_qp(qp), path), path, text, sizeof(text))) {
        qp->has_explained_loss = true;
        log_error("QP %#x: a message is lost: %s", qp->hca.shared->qpn, text);
    }
    return discard(shard_of_qp(qp), path);
}

static int unreachable(struct shard_qp *qp, const struct wire_path *path)
{
    static atomic_bool has_said;
    char text[WIRE_GID_TEXT_SIZE];

    if (path->protocol == WIRE_INFINIBAND)
        return lost_in_subnet(qp, path);
    if (!has_said && !device_with_gid(&path->remote) && !process_sees_node(&path->remote) &&
        !qp->ended_peer) {
        has_said = true;
        log_error("QP %#x: %s is no address of this host; to reach other hosts, --net is needed",
                  qp->hca.shared->qpn, wire_gid_format(&path->remote, text));
    }
    return discard(shard_of_qp(qp), path);
}

static int send_to_group(struct shard_qp *qp, const struct wire_path *path,
                         const struct wire_packet *packet, const struct iovec *pieces,
                         unsigned count)
{
    if (path->protocol == WIRE_INFINIBAND &&
        (port_state(port_of(shard_of_qp(qp), path)) != PORT_ACTIVE || !path->has_grh ||
         !wire_gid_is_multicast(&path->remote)))
        return lost_in_subnet(qp, path);
    return multicast_send(shard_of_qp(qp), path, packet, pieces, count);
}

static int send_datagram(struct link_flow *flow, const struct wire_path *path,
                         const struct wire_packet *packet, const struct iovec *pieces,
                         unsigned count)
{
    struct shard *shard = shard_of_qp(qp_of_flow(flow));
    struct wire_path copy;

    /* The port's LID may have changed since the address handle was made. */
    if (path->protocol == WIRE_INFINIBAND) {
        copy = *path;
        copy.local_lid = port_source_lid(port_of(shard, path), path->path_bits);
        path = &copy;
    }
    if (wire_path_is_to_group(path))
        return send_to_group(qp_of_flow(flow), path, packet, pieces, count);

    struct link *link = choose_link(shard, &path, &copy);
    int error = link ? link->ops->send(link, path, packet, pieces, count) : -EHOSTUNREACH;

    if (likely(!error || error == -EAGAIN))
        return error;
    return error == -EHOSTUNREACH ? unreachable(qp_of_flow(flow), path) : discard(shard, path);
}

/* Its path names a member. Otherwise it is for the network, or on InfiniBand for an agent. */
int route_management_datagram(struct link_flow *flow, const struct wire_path *path,
                              const struct wire_packet *packet, const struct iovec *pieces,
                              unsigned count)
{
    struct shard *shard = shard_of_qp(qp_of_flow(flow));

    if (path->protocol == WIRE_INFINIBAND && !path->member)
        return management_send(shard, path, packet, pieces, count);

    struct link *link = path->member ? &shard->shm.link : shard->network;
    int card;
    bool has_link = path->member ? !trace(shard, path, &card) : !path->port && shard->network;
    int error = has_link ? link->ops->send(link, path, packet, pieces, count) : -EHOSTUNREACH;

    shard->hca.counters[path->port].cm_sent_messages += !error;
    return error == -EAGAIN ? error : error == -ENOBUFS ? discard(shard, path) : 0;
}

/* Meanwhile the peer may connect to us. */
static bool still_awaits_member(const struct shard_qp *qp)
{
    const struct shm_link *shm = &shard_of_qp(qp)->shm;

    return qp->awaited_member >= 0 && shm_is_congested(shm) &&
           !shm->peer_of_member[qp->awaited_member];
}

/* How a connected QP sends while it has no peer. */
static int find_peer_and_send(struct link_flow *flow, const struct wire_path *path,
                              const struct wire_packet *packet, const struct iovec *pieces,
                              unsigned count)
{
    struct shard_qp *qp = qp_of_flow(flow);

    if (!still_awaits_member(qp))
        route_qp(qp);
    if (flow->peer)
        return flow->send(flow, path, packet, pieces, count);
    return qp->awaited_member >= 0 ? -EAGAIN : unreachable(qp, path);
}

void route_prepare_qp(struct shard *shard, struct shard_qp *qp, enum hca_qp_type type)
{
    *qp = (struct shard_qp){.place = -1, .awaited_member = -1};
    qp->flow.send = shard->adapter->config.face->transmit
                        ?: type == HCA_UD ? send_datagram
                                          : find_peer_and_send;
    list_init(&qp->node);
    list_init(&qp->held_node);
}

void route_forget(struct shard_qp *qp)
{
    struct link_peer *peer = qp->flow.peer;

    qp->awaited_member = -1;
    if (!peer)
        return;
    list_remove(&qp->node);
    hca_qp_set_route(&qp->hca, NULL);
    if (peer->link->ops->disconnect)
        peer->link->ops->disconnect(&qp->flow);
    qp->flow.peer = NULL;
    qp->flow.ring = NULL;
    qp->flow.send = find_peer_and_send;
}

static void join_route(struct shard_qp *qp)
{
    list_append(&qp->flow.peer->route->qps, &qp->node);
    hca_qp_set_route(&qp->hca, &qp->flow.peer->route->engine);
    if (route_member(qp) &&
        shm_sender_of(route_member(qp), attributes_of(qp)->peer_qpn) != qp->flow.peer->member)
        moves_follow_soon(shard_of_qp(qp));
}

/* The QP never looks unconnected meanwhile, since that would make its peer's copies fail. */
void route_switch(struct shard_qp *qp, struct shm_peer *peer)
{
    list_remove(&qp->node);
    shm_connect(&qp->flow, peer);
    qp->flow.last_sent = peer->out.produced;
    qp->flow.excused_for = qp->flow.last_sent - 1;
    join_route(qp);
    hca_qp_wake(&qp->hca);
}

void route_qp(struct shard_qp *qp)
{
    struct shard *shard = shard_of_qp(qp);
    const struct wire_path *path = &attributes_of(qp)->path;
    uint32_t peer_qpn = attributes_of(qp)->peer_qpn;
    struct wire_path reverse = wire_path_reverse(path), copy;

    assert(qp->hca.type != HCA_UD);
    route_forget(qp);
    qp->generation = sequence_generation(sequence_load(qp->hca.shared));
    qp->may_hear_at_home = qp->place >= 0 && numbers_home(shard, qp->place) != shard;
    qp->local_hash = route_target(&reverse);
    qp->flow.target = route_target(path);

    struct link *link = choose_link(shard, &path, &copy);
    int error = link ? link->ops->connect(link, &qp->flow, path, peer_qpn) : -EHOSTUNREACH;

    if (error == -EAGAIN)
        qp->awaited_member = path->member ? path->member - 1
                                          : shm_block_owner(&shard->shm, block_of_number(peer_qpn));
    if (error)
        return;
    join_route(qp);
    /* With --link udp, what a peer on this host publishes still explains a failure. */
    if (link == shard->network && device_with_gid(&path->remote))
        shm_peer_of_number(&shard->shm, peer_qpn);
}

void shard_qp_await_peer(struct shard *shard, struct shard_qp *qp)
{
    while (qp->awaited_member >= 0 &&
           clock_now() - shard->shm.congested_since < CONGESTION_PATIENCE) {
        shard_leave(shard);
        nap(CONGESTION_NAP);
        shard_enter_all(shard);
        shard = shard_of_qp(qp);
        shm_accept_callers(&shard->shm);
        if (qp->awaited_member >= 0 && !still_awaits_member(qp))
            route_qp(qp);
    }
}

/* The member that has the QP's peer, even if packets reach it through the network; or NULL. */
static struct shm_peer *find_member(struct shard_qp *qp)
{
    if (!qp->flow.peer || route_member(qp))
        return route_member(qp);
    return device_with_gid(&attributes_of(qp)->path.remote)
               ? shm_peer_of_number(&shard_of_qp(qp)->shm, attributes_of(qp)->peer_qpn)
               : NULL;
}

/* The link of the port that a process's QP is on; NULL on RoCE, or if that cannot be seen. */
static const struct subnet_link *link_of_qp(struct shard *shard, const struct shm_peer *peer,
                                            uint32_t qpn)
{
    const struct residence *residence = &shard->adapter->fabric.residence;
    const struct hca_qp_shared *theirs = shm_peer_qp(peer, qpn);

    return residence->subnet && theirs
               ? subnet_link_of(residence->subnet,
                                nodes_of_member(residence->table, peer->base.member),
                                theirs->attributes.port)
               : NULL;
}

const char *shard_explain_failure(struct shard *shard, struct shard_qp *qp, enum hca_status status,
                                  char *text, size_t size)
{
    const struct device *device = device_with_gid(&attributes_of(qp)->path.remote);
    struct shm_peer *peer = find_member(qp);

    if (peer)
        shm_catch_hello(peer);

    bool is_card = peer && shm_is_card(&shard->shm, peer->base.member);
    struct failure_scene scene = {
        .status = status,
        .ours = qp->hca.shared,
        .theirs = peer ? shm_peer_qp(peer, attributes_of(qp)->peer_qpn) : NULL,
        .process = qp->ended_peer
                       ?: peer ? peer->base.process
                               : 0,
        .has_ended = qp->ended_peer || (peer && shm_peer_has_died(peer)),
        .is_mute = peer && !peer->base.tables,
        .is_card = is_card,
        .their_device = device ? device->port.index : -1,
        .their_link = peer ? link_of_qp(shard, peer, attributes_of(qp)->peer_qpn) : NULL,
        .is_at_a_node = process_sees_node(&attributes_of(qp)->path.remote),
        .port = shard->adapter->config.ports[attributes_of(qp)->port],
        .has_network = shard->network,
        .has_fault_rules = shard->injection && shard->injection->injector.rules.count,
    };

    return explain_failure(&scene, text, size);
}

static int transmit(struct hca_qp *engine_qp, const struct wire_path *path,
                    const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    struct link_flow *flow = &qp_of_engine(engine_qp)->flow;

    return flow->send(flow, path, packet, pieces, count);
}

ALWAYS_INLINE bool hca_usual_transmit(struct hca_qp *engine_qp, const struct wire_packet *packet,
                                      const void *payload)
{
    return shm_send_small(&qp_of_engine(engine_qp)->flow, packet, payload);
}

/* A lossy link has one batch for all its peers, so QPs gain nothing by queueing for one of them. */
static struct hca_waitlist *waitlist_for(struct hca_qp *engine_qp)
{
    struct shard_qp *qp = qp_of_engine(engine_qp);
    struct link *shm = &shard_of_qp(qp)->shm.link;
    struct link_peer *peer = engine_qp->type == HCA_UD ? shm->refusing : qp->flow.peer;

    shm->refusing = NULL;
    return peer && !peer->link->is_lossy ? &peer->route->waitlist : NULL;
}

static bool is_in_transit(struct hca_qp *engine_qp)
{
    struct shard_qp *qp = qp_of_engine(engine_qp);
    uint32_t peer_qpn = attributes_of(qp)->peer_qpn;

    if (route_member(qp))
        return qp->flow.peer->link->ops->is_in_transit(&qp->flow, peer_qpn) ||
               (qp->may_hear_at_home &&
                moves_hide_mail(qp, shm_sender_of(route_member(qp), peer_qpn)));

    /* With --link udp, packets wait in the socket of a process that we can look at. */
    const struct shm_peer *peer = shard_of_qp(qp)->adapter->pid_namespace ? find_member(qp) : NULL;

    return peer && gate_process_is_stopped(peer->base.process);
}

static struct hca_qp_shared *peer_qp(struct hca_route *route, uint32_t qpn)
{
    return route->max_burst ? shm_peer_qp(member_of_route(route), qpn) : NULL;
}

static int copy_directly(struct hca_route *route, const struct hca_copy *request)
{
    struct range shared =
        request->shared_key ? zero_copy_pages_of(request->shared_key) : (struct range){0};
    struct gate_copy copy = {
        .to_owner = request->to_peer,
        .last_word_last = request->ends_message,
        .local = request->pieces,
        .local_count = request->piece_count,
        .address = request->peer_address,
        .length = request->length,
        .key = request->key,
        .qpn = request->qpn,
        .revocations_seen = request->revocations,
    };
    int result = shm_copy(member_of_route(route), &copy, shared.start, shared.end);

    if (result < 0)
        return result;
    request->counters->zero_copy_bytes += result;
    return 0;
}

static void revoke_access(struct hca *hca, uint32_t key, uint32_t qpn)
{
    adapter_revoke(container_of(hca, struct shard, hca)->adapter, key, qpn);
}

const struct hca_link route_engine_link = {
    .is_usual = true,
    .transmit = transmit,
    .transmit_frame = raw_transmit,
    .waitlist_for = waitlist_for,
    .is_in_transit = is_in_transit,
    .peer_qp = peer_qp,
    .copy = copy_directly,
    .revoke = revoke_access,
    .consider_delegating = delegating_consider,
    .place = delegating_place,
    .has_placed = delegating_has_placed,
};
