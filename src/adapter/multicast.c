/* The QPs that are attached to multicast groups. The links know which members are in a group. */
#include "adapter/route.h"

#include <stdlib.h>

struct group {
    struct list node;
    struct wire_gid gid;
    uint16_t mlid;
    int fabric_token, network_token;
    unsigned qp_count;
    struct shard_qp *qps[ADAPTER_MAX_GROUP_QPS];
};

static struct list *bucket_of(struct shard *shard, const struct wire_gid *gid)
{
    return &shard->groups[hash_bytes(gid, sizeof(*gid)) % GROUP_BUCKETS];
}

static struct group *find_group(struct shard *shard, const struct wire_gid *gid, uint16_t mlid)
{
    list_for_each (node, bucket_of(shard, gid)) {
        struct group *group = container_of(node, struct group, node);

        if (wire_gid_equal(&group->gid, gid) && group->mlid == mlid)
            return group;
    }
    return NULL;
}

static int join_links(struct shard *shard, struct group *group)
{
    struct link *fabric = &shard->shm.link, *network = shard->network;

    if (network && (group->network_token = network->ops->join(network, &group->gid)) < 0)
        return group->network_token;
    if ((group->fabric_token = fabric->ops->join(fabric, &group->gid)) < 0 && network)
        network->ops->leave(network, &group->gid, group->network_token);
    return MIN(group->fabric_token, 0);
}

static int create_group(struct shard *shard, const struct wire_gid *gid, uint16_t mlid,
                        struct group **made)
{
    struct group *group =
        shard->group_count < shard->adapter->max_groups ? calloc(1, sizeof(*group)) : NULL;

    if (!group)
        return -ENOMEM;
    group->gid = *gid;
    group->mlid = mlid;

    int error = join_links(shard, group);

    if (error) {
        free(group);
        return error;
    }
    list_append(bucket_of(shard, gid), &group->node);
    shard->group_count++;
    *made = group;
    return 0;
}

static void destroy_group(struct shard *shard, struct group *group)
{
    struct link *fabric = &shard->shm.link, *network = shard->network;

    list_remove(&group->node);
    if (network)
        network->ops->leave(network, &group->gid, group->network_token);
    fabric->ops->leave(fabric, &group->gid, group->fabric_token);
    shard->group_count--;
    free(group);
}

static int place_in_group(const struct group *group, const struct shard_qp *qp)
{
    for (unsigned i = 0; group && i < group->qp_count; i++)
        if (group->qps[i] == qp)
            return (int)i;
    return -1;
}

int multicast_attach(struct shard *shard, struct shard_qp *qp, const struct wire_gid *gid,
                     uint16_t mlid)
{
    struct group *group = find_group(shard, gid, mlid);

    if (place_in_group(group, qp) >= 0)
        return 0;

    int error = group ? 0 : create_group(shard, gid, mlid, &group);

    if (error)
        return error;
    if (group->qp_count == shard->adapter->max_group_qps)
        return -ENOMEM;
    group->qps[group->qp_count++] = qp;
    qp->groups++;
    return 0;
}

int multicast_detach(struct shard *shard, struct shard_qp *qp, const struct wire_gid *gid,
                     uint16_t mlid)
{
    struct group *group = find_group(shard, gid, mlid);
    int place = place_in_group(group, qp);

    if (place < 0)
        return -EINVAL;
    shard->shm.link.ops->receive(&shard->shm.link,
                                 RING_SLOTS); /* what was sent while it was attached */
    group->qps[place] = group->qps[--group->qp_count];
    qp->groups--;
    if (!group->qp_count)
        destroy_group(shard, group);
    return 0;
}

void multicast_deliver(struct shard *shard, const struct wire_packet *packet,
                       const struct wire_path *path)
{
    bool is_infiniband = path->protocol == WIRE_INFINIBAND;
    struct group *group = find_group(shard, &path->local, is_infiniband ? path->local_lid : 0);

    if (!group || packet->dest_qpn != WIRE_MULTICAST_QPN) {
        shard->hca.counters->no_receiver++;
        return;
    }
    for (unsigned i = 0; i < group->qp_count; i++) {
        struct port_counters *counters = group->qps[i]->hca.counters;
        const struct port *port =
            shard->adapter->config.ports[group->qps[i]->hca.shared->attributes.port];
        uint64_t before = counters->port_rcv_packets;

        if (is_infiniband && !(port->subnet && port_hears_group(port, path)))
            continue;
        if (group->qps[i]->ignores_own_multicast &&
            packet->source_qpn == group->qps[i]->hca.shared->qpn &&
            port_find_gid(port, &path->remote, path->protocol) >= 0)
            continue;
        hca_receive(&group->qps[i]->hca, packet, path, NULL);
        counters->multicast_rcv_packets += counters->port_rcv_packets - before;
    }
}

int multicast_send(struct shard *shard, const struct wire_path *path,
                   const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    struct link *network = route_is_by_network(shard, path) ? shard->network : NULL;
    struct link *fabric = &shard->shm.link;
    bool uses_fabric = !network || shard->adapter->config.settings->link != LINK_UDP;

    /* To all or to none, since the engine will offer the same packet again. */
    if ((uses_fabric && !fabric->ops->has_room(fabric, path, packet->length)) ||
        (network && network->ops->send(network, path, packet, pieces, count)))
        return -EAGAIN;
    if (uses_fabric)
        fabric->ops->send(fabric, path, packet, pieces, count);
    shard->hca.counters[path->port].multicast_xmit_packets++;
    return 0;
}
