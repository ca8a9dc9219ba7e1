/* The nodes of a fabric, as the commands show them. */
#include "cli/nodes.h"

#include "cli/cli.h"

#include <arpa/inet.h>
#include <stdlib.h>

const struct node_table *view_nodes(const char *path)
{
    const struct node_table *table;

    if (nodes_view(path, &table))
        exit(EXIT_FAILURE); /* it has said why */
    return table;
}

bool nodes_are_worth_showing(const struct node_table *table)
{
    return nodes_count(table) > 1 || (nodes_count(table) && table->nodes[0].is_named);
}

unsigned require_node(const struct node_table *table, const char *name)
{
    int node = nodes_with_name(table, name);

    if (node < 0)
        die(EXIT_FAILURE, "the fabric has no node '%s'; 'softhca ps' lists them", name);
    return node;
}

static json_t *describe_address(const struct wire_gid *address)
{
    char text[INET6_ADDRSTRLEN];
    bool is_ipv4 = wire_gid_is_ipv4(address);

    return json_string(inet_ntop(is_ipv4 ? AF_INET : AF_INET6, address->bytes + (is_ipv4 ? 12 : 0),
                                 text, sizeof(text)));
}

/* IPv4 first, since that is the one that people want. */
static json_t *describe_addresses(const struct node *node)
{
    json_t *addresses = json_array();

    for (unsigned i = 0; i < NODE_GIDS; i++)
        if (!wire_gid_is_zero(&node->gids[i]))
            json_array_insert_new(addresses,
                                  wire_gid_is_ipv4(&node->gids[i]) ? 0 : json_array_size(addresses),
                                  describe_address(&node->gids[i]));
    return addresses;
}

static json_t *describe_ports(const struct subnet *subnet, const struct node *node)
{
    static const char *const states[] = {"DOWN", "DOWN", "INIT", "ARMED", "ACTIVE"};
    json_t *ports = json_array();

    for (unsigned number = 1; number <= SUBNET_PORTS; number++) {
        const struct subnet_link *link = &subnet->links[number];
        char name[16];

        if (link->node_key == node->key)
            json_array_append_new(
                ports,
                json_pack("{ss so si ss si}", "device",
                          fabric_device_name(link->slot, node->has_had_mlx5, name), "guid",
                          json_sprintf("0x%016llx", (unsigned long long)link->adapter.guids[0]),
                          "lid", link->adapter.lid, "state",
                          states[link->adapter.state % ARRAY_SIZE(states)], "switch_port", number));
    }
    return ports;
}

json_t *describe_nodes(const char *path, const struct node_table *table)
{
    static struct subnet subnet;
    bool has_subnet = nodes_read_subnet(path, &subnet);
    json_t *nodes = json_array();

    for (unsigned i = 0; i < nodes_count(table); i++) {
        char name[NODE_NAME_SIZE];
        json_t *node = json_pack("{ss so}", "name", nodes_name(table, i, name), "addresses",
                                 describe_addresses(&table->nodes[i]));

        if (has_subnet)
            json_object_set_new(node, "ports", describe_ports(&subnet, &table->nodes[i]));
        json_array_append_new(nodes, node);
    }
    return nodes;
}
