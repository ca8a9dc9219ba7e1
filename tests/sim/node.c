/* The owner of one adapter: its face, its link, and when it gets to run. */
#include "sim.h"

#include <errno.h>

static const struct hca_send *send_at(struct hca_qp *qp, uint32_t index)
{
    struct end *end = end_of(qp);

    REQUIRE(index >= end->completed, "request %u is read after its completion", index);
    return index < end->posted ? &end->requests[index].send : NULL;
}

static const struct hca_receive *receive_at(struct hca_qp *qp, uint32_t srq_number, uint32_t index)
{
    struct end *end = end_of(qp);

    (void)srq_number;
    end->receive =
        (struct hca_receive){index, PD, end->receives[index].count, end->receives[index].sges};
    return &end->receive;
}

static const struct hca_receive *claim_receive(struct hca_qp *qp, uint32_t srq_number)
{
    struct end *end = end_of(qp);

    if (end->receives_claimed == end->receives_posted)
        return NULL;
    return receive_at(qp, srq_number, end->receives_claimed++);
}

static bool find_xrc_srq(struct hca_qp *qp, uint32_t srq_number, uint32_t *pd)
{
    *pd = PD;
    return srq_number == qpn_of(end_of(qp));
}

static bool copy_guarded(void *to, const void *from, size_t length)
{
    memcpy(to, from, length);
    return true;
}

static struct node *node_of(struct hca_route *route)
{
    return container_of(route, struct node, route);
}

struct end *node_find(const struct node *node, uint32_t qpn)
{
    for (struct end *end = sim.ends; end < sim.ends + sim.end_count; end++)
        if (end->node == node && end->shared.qpn == qpn)
            return end;
    return NULL;
}

static struct hca_qp_shared *peer_qp(struct hca_route *route, uint32_t qpn)
{
    struct end *end = sim.is_local ? node_find(node_of(route), qpn) : NULL;

    return end ? &end->shared : NULL;
}

static int copy(struct hca_route *route, const struct hca_copy *request)
{
    uint8_t *remote = (uint8_t *)(uintptr_t)request->peer_address;

    (void)route;
    if (one_in(8))
        return one_in(2) ? -EAGAIN : -EPERM;
    for (unsigned i = 0; i < request->piece_count; remote += request->pieces[i++].iov_len) {
        void *local = request->pieces[i].iov_base;

        memcpy(request->to_peer ? remote : local, request->to_peer ? local : remote,
               request->pieces[i].iov_len);
    }
    return 0;
}

static void consider_delegating(struct hca_route *route)
{
    (void)route;
    if (!one_in(4))
        for (int i = 0; i < NODES; i++)
            sim.nodes[i].hca.delegations_left = 1 + below(40);
}

/* It is never stopped half way here: tests/models/delegation.pml is for that. */
static int place(struct hca_qp_shared *qp, uint64_t before, uint64_t after, uint8_t *to,
                 const uint8_t *from, size_t length)
{
    if (!atomic_compare_exchange_strong(&qp->sequence, &before, after))
        return 0;
    memcpy(to, from, length);
    return 1;
}

static const struct hca_face face = {
    .send_at = send_at,
    .claim_receive = claim_receive,
    .receive_at = receive_at,
    .complete = model_complete,
    .event = model_event,
    .find_xrc_srq = find_xrc_srq,
};

enum { PLAIN, GUARDED };

static const struct hca_memory kinds[HCA_MEMORY_KINDS] = {[GUARDED] = {.copy = copy_guarded}};

static const struct hca_link link = {
    .transmit = network_transmit,
    .is_in_transit = network_is_in_transit,
    .peer_qp = peer_qp,
    .copy = copy,
    .consider_delegating = consider_delegating,
    .place = place,
};

struct hca_key *node_add_key(struct node *node, enum hca_key_kind kind, uint64_t address,
                             uint64_t length, unsigned access)
{
    uint32_t slot = node->key_count++;
    struct hca_key *entry = &node->keys[slot];

    REQUIRE(slot < KEY_SLOTS, "the simulator is out of keys");
    *entry = (struct hca_key){
        .kind = kind,
        .access = access,
        .key = hca_key_for_slot(&node->hca.keys, slot, 1 + below(200)),
        .pd = PD,
        .iova = address,
        .length = length,
        .base = address,
    };
    if (kind != HCA_KEY_WINDOW_2)
        hca_key_publish(entry);
    return entry;
}

/* As when a peer says hello, or loses the right to copy. */
void node_change_way(struct node *node)
{
    if (!sim.is_local)
        return;
    node->route.max_burst = one_in(5) ? SMALLEST_MTU : WIRE_MAX_MTU << below(4);
    node->route.peer_keys = one_in(4) ? NULL : &node->hca.keys;
    node->route.peer_revocations = &node->revocations;
    node->route.peer_counters = node->hca.counters;
    node->route.peer_polls = one_in(3) ? NULL : &node->polls;
    node->polls = !one_in(4);
    node->route.peer_fetches = !one_in(4);
}

void node_start(struct node *node)
{
    node->hca.face = &face;
    node->hca.link = &link;
    node->hca.keys =
        (struct hca_key_table){.entries = node->keys, .count = KEY_SLOTS, .kinds = kinds};
    node->hca.counters = &node->counters;
    node->hca.never_predicts = sim.never_predicts;
    node->hca.delegations_left = 0;
    hca_init(&node->hca);
    node->wakes_at = TIME_NEVER;
    node->route = (struct hca_route){.lossy = !sim.is_local};
    node_change_way(node);
    for (int i = 0; i < NODES; i++) {
        hca_congestion_init(&node->shares[i]);
        node->shared_ways[i] = (struct hca_route){.lossy = true, .congestion = &node->shares[i]};
    }

    struct hca_key *whole =
        node_add_key(node, HCA_KEY_REGION, 0, UINT64_MAX, HCA_LOCAL_WRITE | HCA_MAY_BIND);

    whole->memory = one_in(8) ? GUARDED : PLAIN;
    node->whole_key = whole->key;
}

void node_stop(struct node *node)
{
    sim.tally.retransmissions += node->counters.retransmissions;
    sim.tally.recalled_requests += node->counters.recalled_requests;
    sim.tally.direct_bytes += node->counters.direct_bytes;
    DIGEST(hash_bytes(&node->counters, sizeof(node->counters)));
    hca_destroy(&node->hca);
    memset(node->keys, 0, node->key_count * sizeof(node->keys[0]));
    node->key_count = 0;
    node->counters = (struct port_counters){0};
}

/* The delay lets packets pile up between two turns. */
void node_wake(struct node *node)
{
    uint64_t soon = sim.now + below(one_in(8) ? 40 * MICROSECOND : 2 * MICROSECOND);

    if (node->wakes_at > sim.now + 40 * MICROSECOND)
        node->wakes_at = soon;
}

void node_serve(struct node *node)
{
    hca_unblock(&node->hca);
    hca_run(&node->hca);
    hca_send_acks(&node->hca);
    node->wakes_at = hca_advance(&node->hca, sim.now);
    if (node->has_cm) {
        uint64_t deadline = cm_advance(&node->cm, sim.now);

        node->wakes_at = MIN(node->wakes_at, deadline);
    }
    if (hca_has_work(&node->hca))
        node_wake(node);
}
