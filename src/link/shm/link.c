/* The shared-memory link's table of operations. */
#include "link/shm/inside.h"

static int find_peer(struct shm_link *link, const struct wire_path *path, uint32_t qpn,
                     struct shm_peer **peer)
{
    *peer =
        path->member ? shm_peer_of_member(link, path->member - 1) : shm_peer_of_number(link, qpn);
    return *peer ? 0 : shm_is_congested(link) ? -EAGAIN : -EHOSTUNREACH;
}

void shm_connect(struct link_flow *flow, struct shm_peer *peer)
{
    flow->peer = &peer->base;
    flow->ring = &peer->out;
    flow->send = peer_send_in_flow;
}

/* A card's QP numbers are its driver's and lead nowhere, so its packets travel with their path. */
static int connect_flow(struct link *link, struct link_flow *flow, const struct wire_path *path,
                        uint32_t qpn)
{
    struct shm_peer *peer;
    int error = find_peer(shm_of(link), path, qpn, &peer);

    if (error)
        return error;
    shm_connect(flow, peer);
    if (path->member)
        flow->send = peer_send_with_path;
    return 0;
}

/* Points `*peer` to where a QP is now, if datagrams may go there. Returns 0 or -EAGAIN. */
static OUT_OF_LINE int follow_move(struct shm_peer **peer, uint32_t qpn)
{
    struct qp_move move = shm_peer_move(*peer, qpn);

    if (!move.count)
        return 0;
    if ((int32_t)((*peer)->moves_followed - move.count) < 0)
        return (*peer)->is_paused ? -EAGAIN : 0;
    *peer = shm_peer_of_member(shm_link_of(*peer), (int)move.member) ?: *peer;
    return 0;
}

static int send_datagram(struct link *link, const struct wire_path *path,
                         const struct wire_packet *packet, const struct iovec *pieces,
                         unsigned count)
{
    if (wire_path_is_to_group(path)) {
        audience_send(shm_of(link), path, packet, pieces, count);
        return 0;
    }

    struct shm_peer *peer;
    int error = find_peer(shm_of(link), path, packet->dest_qpn, &peer);

    if (!error && unlikely(peer->moves_at_pause) && !path->member)
        error = follow_move(&peer, packet->dest_qpn);
    if (error || !peer_send_datagram(peer, path, packet, pieces, count))
        return error;
    if (!peer_is_worth_waiting_for(peer))
        return -ENOBUFS;
    link->refusing = &peer->base;
    return -EAGAIN;
}

static bool receive(struct link *link, unsigned budget)
{
    return shm_receive(shm_of(link), budget, peer_receive);
}

static void catch_up(struct link *link)
{
    shm_accept_callers(shm_of(link));
    list_for_each (node, &shm_of(link)->peers)
        peer_receive_all(shm_peer_at(node));
}

bool shm_has_mail_from(struct shm_link *link, int member)
{
    bool has_mail = false;

    lock_acquire(link->self.peers_lock);
    list_for_each (node, &link->peers) {
        struct shm_peer *peer = shm_peer_at(node);

        has_mail |= peer->base.member == member &&
                    (!ring_is_quiet(peer->in.ring) || !spill_is_empty(peer->its_spill));
    }
    lock_release(link->self.peers_lock);
    return has_mail;
}

static bool is_in_transit(struct link_flow *flow, uint32_t qpn)
{
    struct shm_peer *peer = shm_peer_of(flow->peer);
    int sender = shm_sender_of(peer, qpn);
    bool is_behind = false;

    if (shm_peer_has_died(peer))
        return false;
    if (!peer->base.tables || !shm_has_taken(peer, flow->last_sent) || peer_may_be_calling(peer))
        return true;

    /* Its answer may be among the packets that wait here, but those must not excuse it for ever. */
    list_for_each (node, &shm_link_of(peer)->peers) {
        struct shm_peer *other = shm_peer_at(node);

        if (other->base.member != sender)
            continue;
        is_behind |= atomic_load(&other->in.ring->ack_is_coming) || ring_has_packet(&other->in);
        if (!spill_is_empty(other->its_spill))
            return true;
    }
    if (flow->excused_for != flow->last_sent) {
        flow->excused_for = flow->last_sent;
        flow->excused_until = peer->in.consumed + RING_SLOTS;
    }
    return is_behind && (int32_t)(flow->excused_until - peer->in.consumed) > 0;
}

static void end_flow(struct link_flow *flow, const struct wire_path *path, uint32_t qpn,
                     void (*send_rest)(struct link_flow *flow))
{
    struct shm_peer *peer = shm_peer_of(flow->peer);

    (void)path, (void)qpn;
    /* Now, so that the ACK is never missing from both the ring and the published state. */
    ring_flush(&peer->out);
    if (!send_rest || flow->send != peer_send_in_flow)
        return;
    flow->send = peer_send_to_spill;
    send_rest(flow);
    flow->send = peer_send_in_flow;
    shm_say(peer, GREETING_SPILLED);
}

void shm_init(struct shm_link *link, struct link_owner *owner)
{
    static const struct link_ops ops = {
        .connect = connect_flow,
        .send = send_datagram,
        .has_room = audience_has_room,
        .flush = shm_flush,
        .receive = receive,
        .catch_up = catch_up,
        .join = audience_join,
        .leave = audience_leave,
        .is_in_transit = is_in_transit,
        .end_flow = end_flow,
        .advance = peers_advance,
        .close = peers_close,
    };

    static atomic_bool never_set;

    link->unpark_flag = &never_set;
    link->link = (struct link){.ops = &ops, .owner = owner};
    link->listener.fd = link->spare_descriptor = -1;
    list_init(&link->peers);
    list_init(&link->polled);
    list_init(&link->strangers);
    list_init(&link->touched);
}
