#include "port/port.h"

#include "wire/packet.h"

static bool update_state(struct port *port)
{
    bool is_up = port->has_carrier && !port->is_disabled;

    return atomic_exchange(&port->is_up, is_up) != is_up;
}

bool port_set_carrier(struct port *port, bool has_carrier)
{
    port->has_carrier = has_carrier;
    return update_state(port);
}

bool port_set_disabled(struct port *port, bool is_disabled)
{
    port->is_disabled = is_disabled;
    return update_state(port);
}

void port_attach(struct port *port, const struct subnet *subnet, unsigned switch_port)
{
    port->subnet = subnet;
    port->switch_port = switch_port;
    port->gid_count = SUBNET_GUIDS;
    port_follow_subnet(port);
}

const struct subnet_port *port_record(const struct port *port)
{
    static const struct subnet_port roce = {.pkeys = {WIRE_DEFAULT_PKEY}};

    return port->subnet ? subnet_end(port->subnet, port->switch_port) : &roce;
}

unsigned port_follow_subnet(struct port *port)
{
    struct subnet_port before = port->seen;
    const struct subnet_port *now = &port->seen;

    port->seen = *port_record(port);
    port->mtu = now->mtu;
    port_set_carrier(port, now->state == PORT_ACTIVE);
    return (now->gid_prefix != before.gid_prefix ||
            memcmp(now->guids, before.guids, sizeof(before.guids)) != 0)
               << PORT_GIDS_CHANGED |
           (now->lid != before.lid || now->lmc != before.lmc) << PORT_LID_CHANGED |
           (memcmp(now->pkeys, before.pkeys, sizeof(before.pkeys)) != 0) << PORT_PKEYS_CHANGED |
           (now->manager_lid != before.manager_lid ||
            now->manager_service_level != before.manager_service_level)
               << PORT_MANAGER_CHANGED |
           (now->reregistrations != before.reregistrations) << PORT_REREGISTER;
}

enum port_state port_state(const struct port *port)
{
    if (port->subnet && !port->is_disabled)
        return port_record(port)->state;
    return port->is_up ? PORT_ACTIVE : PORT_DOWN;
}

enum physical_state port_physical_state(const struct port *port)
{
    if (port->subnet && !port->is_disabled)
        return subnet_physical_state(&port->subnet->links[port->switch_port], port_record(port));
    return port->is_up ? PHYSICAL_LINK_UP : PHYSICAL_DISABLED;
}

struct port_gid port_gid(const struct port *port, unsigned index)
{
    if (index >= port->gid_count)
        return (struct port_gid){0};
    if (!port->subnet)
        return port->gids[index];

    struct wire_gid gid = subnet_gid(port_record(port), index);

    return (struct port_gid){gid, wire_gid_is_zero(&gid) ? 0 : WIRE_INFINIBAND};
}

int port_find_gid(const struct port *port, const struct wire_gid *gid, uint8_t protocol)
{
    if (port->subnet)
        return protocol == WIRE_INFINIBAND ? subnet_find_gid(port_record(port), gid) : -ENOENT;
    for (unsigned index = 0; index < port->gid_count; index++)
        if (port->gids[index].protocol == protocol && wire_gid_equal(&port->gids[index].gid, gid))
            return (int)index;
    return -ENOENT;
}

unsigned port_pkey_count(const struct port *port)
{
    return port->subnet ? SUBNET_PKEYS : 1;
}

int port_match_pkey(const struct port *port, uint16_t pkey)
{
    return subnet_match_pkey(port_record(port), pkey);
}

int port_start_path(const struct port *port, unsigned gid_index, struct wire_path *path)
{
    struct port_gid entry = port_gid(port, gid_index);

    if (!entry.protocol)
        return -EINVAL;
    path->local = entry.gid;
    path->protocol = entry.protocol;
    path->port = port->index;
    path->gid_index = gid_index;
    if (port->subnet)
        path->local_lid = port_source_lid(port, path->path_bits);
    else
        memcpy(path->local_mac, port->mac, WIRE_MAC_SIZE);
    return 0;
}

bool port_takes(const struct port *port, struct wire_path *arrival)
{
    const struct subnet_port *record = port_record(port);

    /* A directed packet has no LID, so its sender names the port by a GID that is not on the wire.
     */
    if (arrival->local_lid == WIRE_PERMISSIVE_LID
            ? subnet_find_gid(record, &arrival->local) < 0
            : !subnet_port_has_lid(record, arrival->local_lid))
        return false;

    int gid_index = arrival->has_grh ? subnet_find_gid(record, &arrival->local) : 0;

    if (gid_index < 0)
        return false;
    arrival->port = port->index;
    arrival->gid_index = gid_index;
    arrival->path_bits = arrival->local_lid & subnet_path_bits_mask(record);
    return true;
}

/*
 * The sender has asked the switch about our node. A manager may have changed the table since, as
 * OpenSM does when the sender leaves at once, but the packet was through by then.
 */
static bool was_forwarded(const struct port *port, const struct wire_path *arrival)
{
    const struct subnet *subnet = port->subnet;
    unsigned node = subnet->links[port->switch_port].node;
    int source = subnet_port_with_lid(subnet, arrival->remote_lid);

    return port->is_up && (source <= 0 || subnet->links[source].node != node) &&
           !subnet_group_reaches_node(subnet, arrival->local_lid, node);
}

bool port_hears_group(const struct port *port, const struct wire_path *arrival)
{
    return subnet_port_has_lid(port_record(port), arrival->remote_lid) ||
           subnet_forwards_group(port->subnet, arrival->local_lid, port->switch_port) ||
           was_forwarded(port, arrival);
}

enum subnet_verdict port_trace(const struct port *port, const struct wire_path *path, unsigned *to)
{
    return subnet_trace(port->subnet, port->switch_port, path, PORT_ACTIVE, to);
}
