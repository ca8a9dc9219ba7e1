/*
 * Copies between two processes on one host, in place of packets. The rules are the responder's own,
 * applied to the tables that the peer publishes. A request that fails a check here is sent as
 * packets instead, so that the responder reports the proper error.
 */
#include "hca/engine.h"
#include "hca/memory.h"
#include "hca/sequence.h"

#include <errno.h>

/* Checks a use of the peer's memory, and copies between it and `span`. */
static int copy(struct hca_qp *qp, struct hca_route *route, const struct hca_key_use *use,
                const struct span *span, struct hca_copy *request)
{
    struct hca_diagnosis ignored;
    const struct hca_key *key =
        hca_key_check_hinted(route->peer_keys, use, &qp->peer_key_slot, &ignored);

    if (!key || (key->memory && hca_key_memory(route->peer_keys, key)->locate))
        return -EACCES;
    request->to_peer = use->right == HCA_REMOTE_WRITE;
    request->pieces = span->pieces;
    request->piece_count = span->count;
    request->peer_address = hca_key_position(key, use->address);
    request->key = use->key;
    request->qpn = use->qpn;
    request->counters = qp->counters;
    request->shared_key = key->is_shared && !span->guard ? key : NULL;

    int error = qp->hca->link->copy(route, request);

    if (!error)
        qp->counters->direct_bytes += request->length;
    return error;
}

struct hca_qp_shared *direct_peer(struct hca_qp *qp)
{
    return qp->route->peer_keys ? qp->hca->link->peer_qp(qp->route, qp_attributes(qp)->peer_qpn)
                                : NULL;
}

/* Whether the peer would take our packets in, and its answers would reach us. */
static bool is_connected(const struct hca_qp *qp, const struct hca_qp_shared *peer)
{
    const struct hca_qp_attributes *theirs = &peer->attributes;

    return hca_accept(peer, hca_offer_from(qp->shared, false)) == HCA_ACCEPTED &&
           hca_accept(qp->shared, hca_offer_from(peer, true)) == HCA_ACCEPTED &&
           peer->established && peer->peer_is_local && theirs->peer_qpn == qp->shared->qpn &&
           theirs->mtu == qp_attributes(qp)->mtu;
}

/* Also that the word, which was loaded before, is of this connection. */
bool direct_is_connected(const struct hca_qp *qp, const struct hca_qp_shared *peer,
                         uint64_t sequence)
{
    return is_connected(qp, peer) &&
           sequence_generation(sequence_load(peer)) == sequence_generation(sequence);
}

/* Copies the next step of a request. `request` has the count of revocations. */
static ALWAYS_INLINE int copy_step(struct hca_qp *qp, const struct hca_qp_shared *peer,
                                   const struct hca_send *send, struct hca_copy *request)
{
    uint32_t copied = qp->requester.copied;
    bool is_read = send->operation == HCA_READ;
    struct hca_diagnosis ignored;
    struct span span;
    struct hca_key_use use = {
        .key = send->remote.key,
        .pd = peer->pd,
        .qpn = peer->qpn,
        .right = is_read ? HCA_REMOTE_READ : HCA_REMOTE_WRITE,
        .address = send->remote.address + copied,
        .length = send->length - copied,
    };

    request->length = MIN(use.length, bulk_step(qp));
    request->ends_message = request->length == use.length;
    if (!is_connected(qp, peer) || !hca_permits(peer, use.right, &ignored) ||
        !span_of_send(qp, &span, send, copied, request->length, is_read ? HCA_LOCAL_WRITE : 0))
        return -EACCES;
    return copy(qp, qp->route, &use, &span, request);
}

bool direct_read_again(struct hca_qp *qp, const struct hca_send *send)
{
    for (const struct hca_qp_shared *peer; (peer = direct_peer(qp));) {
        struct hca_copy request = {.revocations = atomic_load(qp->route->peer_revocations)};
        int error = copy_step(qp, peer, send, &request);

        if (error != -EAGAIN)
            return !error;
    }
    return false;
}

/* This fails only if the peer was reset after the data landed, which is still a success. */
static void advance_peer(struct hca_qp_shared *peer, uint64_t sequence, uint32_t psn_count)
{
    uint64_t after = sequence_after(sequence, psn_count, true), found = sequence;

    while (!atomic_compare_exchange_strong(&peer->sequence, &found,
                                           after | (found & SEQUENCE_RECALLED)) &&
           found == (sequence & ~SEQUENCE_RECALLED))
        continue;
}

enum direct direct_copy(struct hca_qp *qp, const struct hca_send *send, uint32_t *budget)
{
    struct hca_requester *requester = &qp->requester;
    struct hca_copy request = {.revocations = atomic_load(qp->route->peer_revocations)};
    struct hca_qp_shared *peer = direct_peer(qp);

    if (!peer || !send->length)
        return DIRECT_REFUSED;

    uint64_t sequence = sequence_load(peer);

    if (!sequence_expects(sequence & ~SEQUENCE_RECALLED, requester->next_psn))
        return DIRECT_REFUSED;

    int error = copy_step(qp, peer, send, &request);

    if (error)
        return error == -EAGAIN ? DIRECT_MORE : DIRECT_REFUSED;
    turn_spend(budget, request.length);
    requester->copied += request.length;

    /* The peer runs no code that could count. */
    struct port_counters *theirs = &qp->route->peer_counters[peer->attributes.port % HCA_MAX_PORTS];
    struct port_counters *source = request.to_peer ? qp->counters : theirs;
    struct port_counters *sink = request.to_peer ? theirs : qp->counters;

    source->port_xmit_bytes += request.length;
    sink->port_rcv_bytes += request.length;
    if (!request.ends_message)
        return DIRECT_MORE;
    source->port_xmit_packets += send_psn_count(qp, send);
    sink->port_rcv_packets += send_psn_count(qp, send);
    advance_peer(peer, sequence, send_psn_count(qp, send));
    return DIRECT_DONE;
}

bool direct_fetch(struct hca_qp *qp, struct hca_route *route, const struct wire_packet *packet,
                  const struct span *to, bool ends_message)
{
    const struct wire_reference *reference = packet->reference;
    int error = route && route->peer_keys && packet->length ? -EAGAIN : -EOPNOTSUPP;

    while (error == -EAGAIN) {
        struct hca_copy request = {
            .revocations = atomic_load(route->peer_revocations),
            .length = packet->length,
            .ends_message = ends_message,
        };
        const struct hca_qp_shared *sender = qp->hca->link->peer_qp(route, reference->qpn);

        /* A request that was flushed has given its buffer back to the program. */
        if (!sender || sequence_generation(sequence_load(sender)) != reference->generation ||
            !hca_state_sends(atomic_load(&sender->state)))
            return false;

        struct hca_key_use use = {
            .key = reference->key,
            .pd = sender->pd,
            .qpn = reference->qpn,
            .address = reference->address,
            .length = packet->length,
        };

        error = copy(qp, route, &use, to, &request);
    }
    return !error;
}
