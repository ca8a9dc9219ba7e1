/*
 * Multicast on one host. A process with a QP in a group has an entry in the roster; a sender lists
 * those entries, and lists them again once the fabric's count of changes has moved.
 */
#include "adapter/adapter.h"
#include "adapter/roster.h"

#include <errno.h>
#include <stdlib.h>

#define WORD_BITS 64

struct group {
    struct list node;
    struct wire_gid gid;
    int place; /* in its row */
    unsigned qp_count;
    struct shard_qp *qps[ADAPTER_MAX_GROUP_QPS];
};

/* Its low half is the entry's value. Should two groups have one key, receivers tell them apart. */
static uint64_t key_of(const struct wire_gid *gid)
{
    return hash_bytes(gid, sizeof(*gid));
}

static uint32_t row_of(uint64_t key)
{
    return ROSTER_FIRST_GROUP_ROW + (key >> 32) % (ROSTER_ROWS - ROSTER_FIRST_GROUP_ROW);
}

static struct list *bucket_of(struct adapter *adapter, const struct wire_gid *gid)
{
    return &adapter->groups[key_of(gid) % GROUP_BUCKETS];
}

static struct group *find_group(struct adapter *adapter, const struct wire_gid *gid)
{
    list_for_each (node, bucket_of(adapter, gid)) {
        struct group *group = container_of(node, struct group, node);

        if (wire_gid_equal(&group->gid, gid))
            return group;
    }
    return NULL;
}

void multicast_init(struct adapter *adapter)
{
    for (int i = 0; i < GROUP_BUCKETS; i++)
        list_init(&adapter->groups[i]);
}

static int create_group(struct adapter *adapter, const struct wire_gid *gid, struct group **made)
{
    struct fabric *fabric = &adapter->shard.fabric;
    struct group *group =
        adapter->group_count < adapter->shard.max_groups ? calloc(1, sizeof(*group)) : NULL;
    uint64_t key = key_of(gid);

    if (!group)
        return -ENOMEM;

    int error = adapter->net ? net_join(adapter, gid) : 0;

    if (!error && (group->place = roster_add(&adapter->shard, row_of(key), key)) < 0) {
        error = group->place;
        if (adapter->net)
            net_leave(adapter, gid);
    }
    if (error) {
        free(group);
        return error;
    }
    group->gid = *gid;
    list_append(bucket_of(adapter, gid), &group->node);
    adapter->group_count++;
    atomic_fetch_add(fabric->multicast_changes, 1);
    *made = group;
    return 0;
}

static void destroy_group(struct adapter *adapter, struct group *group)
{
    struct fabric *fabric = &adapter->shard.fabric;

    list_remove(&group->node);
    if (adapter->net)
        net_leave(adapter, &group->gid);
    roster_remove(&adapter->shard, row_of(key_of(&group->gid)), group->place);
    adapter->group_count--;
    atomic_fetch_add(fabric->multicast_changes, 1);
    free(group);
}

static int place_in_group(const struct group *group, const struct shard_qp *qp)
{
    for (unsigned i = 0; group && i < group->qp_count; i++)
        if (group->qps[i] == qp)
            return (int)i;
    return -1;
}

int multicast_attach(struct shard *shard, struct shard_qp *qp, const struct wire_gid *gid)
{
    struct adapter *adapter = adapter_of(shard);
    struct group *group = find_group(adapter, gid);

    if (place_in_group(group, qp) >= 0)
        return 0;

    int error = group ? 0 : create_group(adapter, gid, &group);

    if (error)
        return error;
    if (group->qp_count == shard->max_group_qps)
        return -ENOMEM;
    group->qps[group->qp_count++] = qp;
    qp->groups++;
    return 0;
}

int multicast_detach(struct shard *shard, struct shard_qp *qp, const struct wire_gid *gid)
{
    struct adapter *adapter = adapter_of(shard);
    struct group *group = find_group(adapter, gid);
    int place = place_in_group(group, qp);

    if (place < 0)
        return -EINVAL;
    peers_receive(adapter, RING_SLOTS); /* what was sent while it was attached */
    group->qps[place] = group->qps[--group->qp_count];
    qp->groups--;
    if (!group->qp_count)
        destroy_group(adapter, group);
    return 0;
}

void multicast_deliver(struct adapter *adapter, const struct wire_packet *packet,
                       const struct wire_path *path)
{
    struct group *group = find_group(adapter, &path->local);

    if (!group || packet->dest_qpn != WIRE_MULTICAST_QPN) {
        adapter->shard.hca.counters->no_receiver++;
        return;
    }
    for (unsigned i = 0; i < group->qp_count; i++) {
        struct port_counters *counters = group->qps[i]->hca.counters;
        uint64_t before = counters->port_rcv_packets;

        hca_receive(&group->qps[i]->hca, packet, path, NULL);
        counters->multicast_rcv_packets += counters->port_rcv_packets - before;
    }
}

static void note_member(struct audience *audience, int member)
{
    audience->members[member / WORD_BITS] |= 1ULL << member % WORD_BITS;
}

void multicast_forget_members(struct adapter *adapter)
{
    for (int i = 0; i < AUDIENCES; i++)
        adapter->audiences[i].is_known = false;
}

static const struct audience *find_audience(struct adapter *adapter, const struct wire_gid *gid)
{
    struct fabric *fabric = &adapter->shard.fabric;
    uint64_t key = key_of(gid);
    struct audience *audience = &adapter->audiences[key % AUDIENCES];
    unsigned changes = atomic_load(fabric->multicast_changes);

    if (audience->is_known && audience->first_cell == key && audience->changes == changes)
        return audience;

    *audience = (struct audience){.is_known = true, .first_cell = key, .changes = changes};
    for (struct roster_walk walk = {.row = row_of(key)}; roster_next(&adapter->shard, &walk);)
        if (walk.value == (uint32_t)key)
            note_member(audience, walk.member);
    if (find_group(adapter, gid))
        note_member(audience, fabric->member);
    return audience;
}

/* The next member of an audience that can be reached, from `*member` on; or NULL. */
static struct peer *next_listener(struct adapter *adapter, const struct audience *audience,
                                  int *member)
{
    while (*member < FABRIC_MAX_MEMBERS) {
        uint64_t rest = audience->members[*member / WORD_BITS] >> *member % WORD_BITS;

        if (!rest) {
            *member = ALIGN_UP(*member + 1, WORD_BITS);
            continue;
        }
        *member += __builtin_ctzll(rest);

        struct peer *peer = peer_of_member(adapter, (*member)++);

        if (peer)
            return peer;
    }
    return NULL;
}

/* Whether a member of the audience cannot be met for now. */
static bool awaits_a_member(const struct adapter *adapter, const struct audience *audience)
{
    for (int member = 0; peers_are_congested(adapter) && member < FABRIC_MAX_MEMBERS; member++)
        if ((audience->members[member / WORD_BITS] >> member % WORD_BITS & 1) &&
            !adapter->peer_of_member[member])
            return true;
    return false;
}

static int send_to_group(struct adapter *adapter, const struct wire_path *path,
                         const struct wire_packet *packet, const struct iovec *pieces,
                         unsigned count)
{
    bool by_network = adapter->net && host_sends_by_network(&adapter->shard, path);

    if (by_network && adapter->shard.settings->link == LINK_UDP)
        return net_send(adapter, path, packet, pieces, count);

    const struct audience *audience = find_audience(adapter, &path->remote);
    struct wire_path arrival = wire_path_reverse(path);
    struct peer *peer;

    /* To all or to none, since the engine will offer the same packet again. */
    for (int member = 0; (peer = next_listener(adapter, audience, &member));)
        if (!ring_has_room(&peer->out, packet->length, false) && peer_is_worth_waiting_for(peer))
            return -EAGAIN;
    if (awaits_a_member(adapter, audience) ||
        (by_network && net_send(adapter, path, packet, pieces, count)))
        return -EAGAIN;
    for (int member = 0; (peer = next_listener(adapter, audience, &member));)
        if (peer_send(peer, packet, &(struct ring_envelope){.path = &arrival}, pieces, count))
            adapter->shard.hca.counters[path->port].port_xmit_discards++;
    return 0;
}

int multicast_send(struct adapter *adapter, const struct wire_path *path,
                   const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    int error = send_to_group(adapter, path, packet, pieces, count);

    adapter->shard.hca.counters[path->port].multicast_xmit_packets += !error;
    return error;
}
