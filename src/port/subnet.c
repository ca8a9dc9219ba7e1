#include "port/subnet.h"

#include "base/bytes.h"
#include "wire/packet.h"

#define SWITCH_GUID 0x0253480000000001

enum {
    NO_PORT = 0xff,
    SUBNET_TIMEOUT = 18, /* 1.07 s, as OpenSM sets it */
};

struct wire_gid subnet_gid(const struct subnet_port *port, unsigned index)
{
    struct wire_gid gid = {0};

    if (port->guids[index]) {
        store_be64(gid.bytes, port->gid_prefix);
        store_be64(gid.bytes + 8, port->guids[index]);
    }
    return gid;
}

int subnet_find_gid(const struct subnet_port *port, const struct wire_gid *gid)
{
    uint64_t prefix = load_be64(gid->bytes), guid = load_be64(gid->bytes + 8);

    if (!guid || (prefix != port->gid_prefix && prefix != SUBNET_DEFAULT_PREFIX))
        return -ENOENT;
    for (int index = 0; index < SUBNET_GUIDS; index++)
        if (port->guids[index] == guid)
            return index;
    return -ENOENT;
}

int subnet_match_pkey(const struct subnet_port *port, uint16_t pkey)
{
    int found = -ENOENT;

    for (int index = 0; index < SUBNET_PKEYS; index++) {
        if (!wire_pkeys_match(pkey, port->pkeys[index]))
            continue;
        if (port->pkeys[index] & WIRE_FULL_MEMBER)
            return index;
        if (found < 0)
            found = index;
    }
    return found;
}

enum physical_state subnet_physical_state(const struct subnet_link *link,
                                          const struct subnet_port *port)
{
    if (port->is_disabled)
        return PHYSICAL_DISABLED;
    return link->at_switch.state > PORT_DOWN ? PHYSICAL_LINK_UP : PHYSICAL_POLLING;
}

int subnet_port_with_lid(const struct subnet *subnet, uint16_t lid)
{
    for (int number = 0; number <= SUBNET_PORTS; number++)
        if (subnet_port_has_lid(subnet_end(subnet, number), lid))
            return number;
    return -ENOENT;
}

int subnet_port_with_gid(const struct subnet *subnet, const struct wire_gid *gid)
{
    for (int number = 0; number <= SUBNET_PORTS; number++)
        if (subnet_find_gid(subnet_end(subnet, number), gid) >= 0)
            return number;
    return -ENOENT;
}

const struct subnet_link *subnet_link_of(const struct subnet *subnet, unsigned node, unsigned slot)
{
    for (unsigned number = 1; number <= SUBNET_PORTS; number++) {
        const struct subnet_link *link = &subnet->links[number];

        if (link->node_key && link->node == node && link->slot == slot)
            return link;
    }
    return NULL;
}

static bool is_open(const struct subnet *subnet, unsigned number, enum port_state least)
{
    const struct subnet_link *link = &subnet->links[number];

    return !number || (link->adapter.state >= least && link->at_switch.state >= least);
}

enum subnet_verdict subnet_trace(const struct subnet *subnet, unsigned from,
                                 const struct wire_path *path, enum port_state least, unsigned *to)
{
    uint16_t lid = path->remote_lid;
    unsigned number =
        lid < WIRE_FIRST_MLID && lid <= subnet->top_lid ? subnet->routes[lid] : NO_PORT;

    if (!is_open(subnet, from, least))
        return SUBNET_SOURCE_INACTIVE;
    /* An adapter loops back what is for itself. */
    if (subnet_port_has_lid(subnet_end(subnet, from), lid))
        number = from;
    if (number > SUBNET_PORTS || !subnet_port_has_lid(subnet_end(subnet, number), lid))
        return subnet_port_with_lid(subnet, lid) < 0 ? SUBNET_NO_SUCH_LID : SUBNET_NOT_FORWARDED;
    *to = number;
    if (!is_open(subnet, number, least))
        return SUBNET_TARGET_INACTIVE;
    if (path->has_grh && subnet_find_gid(subnet_end(subnet, number), &path->remote) < 0)
        return SUBNET_WRONG_GID;
    return SUBNET_ARRIVES;
}

bool subnet_forwards_group(const struct subnet *subnet, uint16_t mlid, unsigned number)
{
    unsigned index = mlid - WIRE_FIRST_MLID;

    return index < SUBNET_GROUPS && subnet_ports_have(&subnet->multicast[index], number) &&
           is_open(subnet, number, PORT_ACTIVE);
}

bool subnet_group_reaches_node(const struct subnet *subnet, uint16_t mlid, unsigned node)
{
    for (unsigned number = 1; number <= SUBNET_PORTS; number++)
        if (subnet_forwards_group(subnet, mlid, number) && subnet->links[number].node == node)
            return true;
    return false;
}

/* The counts go on, since processes compare them with what they last saw. */
static void reset_port(struct subnet_port *port, uint64_t guid, uint32_t capabilities)
{
    *port = (struct subnet_port){
        .guids = {guid},
        .gid_prefix = SUBNET_DEFAULT_PREFIX,
        .capabilities = capabilities,
        .downs = port->downs,
        .reregistrations = port->reregistrations,
        .capability_changes = port->capability_changes,
        .mtu = WIRE_MAX_MTU,
        .state = PORT_DOWN,
        .pkeys = {WIRE_DEFAULT_PKEY},
    };
}

static void reset_link(struct subnet *subnet, unsigned number, uint64_t guid)
{
    struct subnet_link *link = &subnet->links[number];

    reset_port(&link->adapter, guid,
               PORT_SENDS_TRAPS | PORT_HAS_SYSTEM_GUID | PORT_HAS_EXTENDED_SPEEDS | PORT_HAS_CM |
                   PORT_REPORTS_CAPABILITIES | PORT_REREGISTERS);
    reset_port(&link->at_switch, SWITCH_GUID, 0);
    if (link->node_key)
        subnet_retrain(subnet, number);
}

/* IPoIB needs this group, and does not make it. The values are OpenSM's defaults. */
static void make_broadcast_group(struct subnet *subnet)
{
    struct wire_member_record record = {
        .mgid = wire_broadcast_mgid(WIRE_DEFAULT_PKEY),
        .qkey = 0x0b1b,
        .mlid = WIRE_FIRST_MLID,
        .pkey = WIRE_DEFAULT_PKEY,
        .mtu_selector = WIRE_SA_EXACTLY,
        .mtu = wire_mtu_code(2048),
        .rate_selector = WIRE_SA_EXACTLY,
        .rate = WIRE_RATE_10_GBPS,
        .lifetime_selector = WIRE_SA_EXACTLY,
        .lifetime = SUBNET_PACKET_LIFETIME,
        .scope = WIRE_LINK_LOCAL_SCOPE,
    };

    wire_member_record_encode(&record, subnet->groups.records[0]);
}

void subnet_start(struct subnet *subnet, bool has_external_manager)
{
    struct subnet_port *management = &subnet->links[0].at_switch;

    subnet->is_started = true;
    subnet->has_external_manager = has_external_manager;
    subnet->top_lid = 0;
    memset(subnet->routes, NO_PORT, sizeof(subnet->routes));
    memset(subnet->multicast, 0, sizeof(subnet->multicast));
    memset(&subnet->groups, 0, sizeof(subnet->groups));
    subnet->switch_notes = (struct subnet_switch_notes){0};
    make_broadcast_group(subnet);
    reset_port(management, SWITCH_GUID,
               PORT_SENDS_TRAPS | PORT_HAS_SYSTEM_GUID | PORT_HAS_EXTENDED_SPEEDS |
                   (has_external_manager ? 0 : PORT_IS_MANAGER));
    management->state = PORT_ACTIVE;
    for (unsigned number = 1; number <= SUBNET_PORTS; number++)
        reset_link(subnet, number, subnet->links[number].adapter.guids[0]);
}

int subnet_plug(struct subnet *subnet, const struct subnet_link *adapter, uint64_t guid)
{
    int vacant = -ENOSPC;

    for (int number = SUBNET_PORTS; number; number--) {
        if (!subnet->links[number].node_key)
            vacant = number;
        else if (subnet->links[number].adapter.guids[0] == guid)
            return number;
    }
    if (vacant > 0) {
        memcpy(&subnet->links[vacant], adapter, offsetof(struct subnet_link, adapter));
        subnet->links[vacant].revision = subnet->links[vacant].device_id = 1;
        reset_link(subnet, vacant, guid);
    }
    return vacant;
}

void subnet_unplug(struct subnet *subnet, unsigned number)
{
    memset(&subnet->links[number], 0, offsetof(struct subnet_link, adapter));
    subnet_retrain(subnet, number);
    reset_link(subnet, number, 0);
    for (unsigned index = 0; index < SUBNET_GROUPS; index++)
        subnet->multicast[index].words[number / 64] &= ~(1ULL << number % 64);
    for (unsigned index = 0; index < SUBNET_JOINS; index++)
        if (subnet->groups.joins[index].port == number)
            subnet->groups.joins[index].state = 0;
}

void subnet_retrain(struct subnet *subnet, unsigned number)
{
    struct subnet_link *link = &subnet->links[number];
    bool was_up = link->at_switch.state > PORT_DOWN;
    bool is_up = link->node_key && !link->adapter.is_disabled && !link->at_switch.is_disabled;

    link->adapter.state = link->at_switch.state = is_up ? PORT_INIT : PORT_DOWN;
    link->adapter.downs += was_up;
    link->at_switch.downs += was_up;
    if (was_up || is_up) {
        subnet->has_port_state_change = true;
        subnet->link_changes++;
    }
}

/* One more than the switch's port, unless somebody has given that LID to another port. */
static uint16_t pick_lid(const struct subnet *subnet, unsigned number)
{
    uint16_t lid = number + 1;

    while (subnet_port_with_lid(subnet, lid) >= 0)
        lid++;
    return lid;
}

void subnet_manage(struct subnet *subnet)
{
    if (subnet->has_external_manager)
        return;
    for (unsigned number = 0; number <= SUBNET_PORTS; number++) {
        struct subnet_link *link = &subnet->links[number];
        struct subnet_port *end = number ? &link->adapter : &link->at_switch;

        if (link->at_switch.state == PORT_DOWN)
            continue;
        if (!end->lid)
            end->lid = pick_lid(subnet, number);
        end->manager_lid = subnet->links[0].at_switch.lid;
        end->subnet_timeout = SUBNET_TIMEOUT;

        unsigned last = MIN(end->lid | subnet_path_bits_mask(end), WIRE_FIRST_MLID - 1);

        for (unsigned lid = end->lid & ~subnet_path_bits_mask(end); lid <= last; lid++)
            subnet->routes[lid] = number;
        subnet->top_lid = MAX(subnet->top_lid, last);
        link->at_switch.state = end->state = PORT_ACTIVE;
    }
    subnet->has_port_state_change = false;
}
