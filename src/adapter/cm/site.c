#include "adapter/cm/site.h"

#include "adapter/cm/ports.h"
#include "adapter/cm/service.h"

/* A higher rank wins: first by the claim on the port, then ours, then the namespace's own. */
static int choose_in_namespace(const struct residence *residence, int known,
                               const struct wire_gid *ip, uint64_t service)
{
    const struct node_table *table = residence->table;
    uint8_t claims[FABRIC_MAX_NODES] = {0};
    int best = known, best_rank = 0;

    cm_port_survey(service, ip, claims);
    for (unsigned node = 0; node < nodes_count(table); node++) {
        int rank = 4 * claims[node] + 2 * (claims[node] && node == residence->node) +
                   !table->nodes[node].is_named;

        if (table->nodes[node].namespace == table->nodes[known].namespace && rank > best_rank) {
            best = (int)node;
            best_rank = rank;
        }
    }
    return best;
}

static int find_node(const struct residence *residence, const struct wire_gid *ip, uint64_t service,
                     unsigned *device)
{
    const struct node_table *table = residence->table;
    int node = nodes_with_named_address(table, ip, device);

    if (node >= 0)
        return node;

    const struct device *own = cm_device_of(ip);

    *device = own ? own->port.index : 0;
    /* With --net, the network is the way to other hosts. */
    if (*process_settings()->net || cm_ip_is_loopback(ip) || (!own && process_sees_card(ip)))
        return own ? (int)residence->node : -ENOENT;
    node = own ? (int)residence->node : nodes_with_address(table, ip);
    if (node < 0 || !nodes_namespace_has(table, node, ip))
        return node;
    return choose_in_namespace(residence, node, ip, service);
}

struct cm_site cm_site_of(const struct wire_gid *ip, uint64_t service)
{
    const struct residence *residence = &cm_service_shard()->adapter->fabric.residence;
    struct cm_site site;

    site.node = find_node(residence, ip, service, &site.device);
    site.is_ours = site.node == (int)residence->node;
    return site;
}
