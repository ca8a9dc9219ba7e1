#include "port/port.h"

#include <stdatomic.h>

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

int port_find_gid(const struct port *port, const struct wire_gid *gid, uint8_t roce_version)
{
    for (unsigned index = 0; index < port->gid_count; index++)
        if (port->gids[index].roce_version == roce_version &&
            wire_gid_equal(&port->gids[index].gid, gid))
            return (int)index;
    return -ENOENT;
}

int port_start_path(const struct port *port, unsigned gid_index, struct wire_path *path)
{
    if (gid_index >= port->gid_count || !port->gids[gid_index].roce_version)
        return -EINVAL;
    path->local = port->gids[gid_index].gid;
    path->roce_version = port->gids[gid_index].roce_version;
    path->port = port->index;
    path->gid_index = gid_index;
    memcpy(path->local_mac, port->mac, WIRE_MAC_SIZE);
    return 0;
}
