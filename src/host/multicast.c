/*
 * Multicast on one host. A process with a QP in a group claims its cell among the group's; a sender
 * lists those claims, and lists them again once the fabric's count of changes has moved.
 */
#include "host/adapter.h"

#include <errno.h>
#include <stdlib.h>

#define MEMBER_BITS 12
#define WORD_BITS   64

_Static_assert(FABRIC_MAX_MEMBERS == 1 << MEMBER_BITS, "a group has a cell for each member");

struct group {
    struct list node;
    struct wire_gid gid;
    uint64_t first_cell; /* groups whose hashes collide share cells; receivers tell them apart */
    unsigned qp_count;
    struct host_qp *qps[HOST_MAX_GROUP_QPS];
};

static uint64_t first_cell_of(const struct wire_gid *gid)
{
    return hash_bytes(gid, sizeof(*gid)) >> (64 - CLAIM_CELL_BITS + MEMBER_BITS) << MEMBER_BITS;
}

static struct list *bucket_of(struct adapter *adapter, uint64_t first_cell)
{
    return &adapter->groups[(first_cell >> MEMBER_BITS) % GROUP_BUCKETS];
}

/* With a NULL `gid`, any group that has these cells. */
static struct group *find_group(struct adapter *adapter, uint64_t first_cell,
                                const struct wire_gid *gid)
{
    list_for_each (node, bucket_of(adapter, first_cell)) {
        struct group *group = container_of(node, struct group, node);

        if (group->first_cell == first_cell && (!gid || wire_gid_equal(&group->gid, gid)))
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
    struct fabric *fabric = &adapter->host.fabric;
    struct group *group =
        adapter->group_count < adapter->host.max_groups ? calloc(1, sizeof(*group)) : NULL;
    uint64_t cell = first_cell_of(gid) + fabric->member;

    if (!group)
        return -ENOMEM;

    int error = adapter->net ? net_join(adapter, gid) : 0;

    if (!error && (error = fabric_claim(fabric, CLAIM_MULTICAST, cell, cell)) && adapter->net)
        net_leave(adapter, gid);
    if (error) {
        free(group);
        return error;
    }
    group->gid = *gid;
    group->first_cell = first_cell_of(gid);
    list_append(bucket_of(adapter, group->first_cell), &group->node);
    adapter->group_count++;
    atomic_fetch_add(fabric->multicast_changes, 1);
    *made = group;
    return 0;
}

static void destroy_group(struct adapter *adapter, struct group *group)
{
    struct fabric *fabric = &adapter->host.fabric;
    uint64_t cell = group->first_cell + fabric->member;

    list_remove(&group->node);
    if (adapter->net)
        net_leave(adapter, &group->gid);
    if (!find_group(adapter, group->first_cell, NULL))
        fabric_release(fabric, CLAIM_MULTICAST, cell, cell);
    adapter->group_count--;
    atomic_fetch_add(fabric->multicast_changes, 1);
    free(group);
}

static int place_in_group(const struct group *group, const struct host_qp *qp)
{
    for (unsigned i = 0; group && i < group->qp_count; i++)
        if (group->qps[i] == qp)
            return (int)i;
    return -1;
}

int host_attach(struct host *host, struct host_qp *qp, const struct wire_gid *gid)
{
    struct adapter *adapter = adapter_of(host);
    struct group *group = find_group(adapter, first_cell_of(gid), gid);

    if (place_in_group(group, qp) >= 0)
        return 0;

    int error = group ? 0 : create_group(adapter, gid, &group);

    if (error)
        return error;
    if (group->qp_count == host->max_group_qps)
        return -ENOMEM;
    group->qps[group->qp_count++] = qp;
    qp->groups++;
    return 0;
}

int host_detach(struct host *host, struct host_qp *qp, const struct wire_gid *gid)
{
    struct adapter *adapter = adapter_of(host);
    struct group *group = find_group(adapter, first_cell_of(gid), gid);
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
    struct group *group = find_group(adapter, first_cell_of(&path->local), &path->local);

    if (!group || packet->dest_qpn != WIRE_MULTICAST_QPN) {
        adapter->host.hca.counters->no_receiver++;
        return;
    }
    for (unsigned i = 0; i < group->qp_count; i++)
        hca_receive(&group->qps[i]->hca, packet, path, NULL);
}

static void note_member(void *context, uint64_t cell, int member)
{
    struct audience *audience = context;

    (void)cell;
    audience->members[member / WORD_BITS] |= 1ULL << member % WORD_BITS;
}

void multicast_forget_members(struct adapter *adapter)
{
    for (int i = 0; i < AUDIENCES; i++)
        adapter->audiences[i].is_known = false;
}

static const struct audience *find_audience(struct adapter *adapter, const struct wire_gid *gid)
{
    struct fabric *fabric = &adapter->host.fabric;
    uint64_t first_cell = first_cell_of(gid);
    struct audience *audience = &adapter->audiences[(first_cell >> MEMBER_BITS) % AUDIENCES];
    unsigned changes = atomic_load(fabric->multicast_changes);

    if (audience->is_known && audience->first_cell == first_cell && audience->changes == changes)
        return audience;

    *audience = (struct audience){.is_known = true, .first_cell = first_cell, .changes = changes};
    fabric_visit_claims(fabric, CLAIM_MULTICAST, first_cell, first_cell + FABRIC_MAX_MEMBERS - 1,
                        note_member, audience);
    if (find_group(adapter, first_cell, NULL))
        note_member(audience, 0, fabric->member);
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

int multicast_send(struct adapter *adapter, const struct wire_path *path,
                   const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    bool by_network = adapter->net && host_sends_by_network(&adapter->host, path);

    if (by_network && adapter->host.settings->link == LINK_UDP)
        return net_send(adapter, path, packet, pieces, count);

    const struct audience *audience = find_audience(adapter, &path->remote);
    struct wire_path arrival = wire_path_reverse(path);
    struct peer *peer;

    /* To all or to none, since the engine will offer the same packet again. */
    for (int member = 0; (peer = next_listener(adapter, audience, &member));)
        if (!ring_has_room(&peer->out, packet->length, false) && peer_is_worth_waiting_for(peer))
            return -EAGAIN;
    if (by_network && net_send(adapter, path, packet, pieces, count))
        return -EAGAIN;
    for (int member = 0; (peer = next_listener(adapter, audience, &member));)
        if (peer_send(peer, packet, &(struct ring_envelope){.path = &arrival}, pieces, count))
            adapter->host.hca.counters[path->port].port_xmit_discards++;
    return 0;
}
