/* The commands about the port: its addresses, state and traffic. */
#include "card/mlx5/inside.h"

#include "mad/agents.h"

/* In a vport's context. */
enum {
    HAS_ROCE = FW_FIELD(0x1f, 1),
    MTU = FW_FIELD(0x130, 16),
    SYSTEM_GUID = FW_FIELD(0x140, 64),
    PORT_GUID = FW_FIELD(0x180, 64),
    NODE_GUID = FW_FIELD(0x1c0, 64),
    QKEY_VIOLATIONS = FW_FIELD(0x340, 16),
    MAC_AT = FW_BYTE(0x7b0),
};

static bool check_vport(struct fw_command *command)
{
    return fw_check(command,
                    fw_get(command->in, FW_FIELD(0x40, 1)) ? "there is no other vport" : NULL);
}

bool cx5_query_port_state(struct fw_command *command)
{
    enum { STATE = FW_FIELD(0x7c, 4) };
    struct chassis *chassis = &((struct cx5 *)command->device)->chassis;

    chassis_follow_carrier(chassis);
    fw_put(command->out, STATE, chassis->port.is_up);
    return check_vport(command) && fw_accept(command, chassis->port.is_up ? "up" : "down");
}

bool cx5_query_vport(struct fw_command *command)
{
    const struct cx5 *card = command->device;
    uint8_t *context = command->out + FW_CONTEXT_AT;
    uint64_t guid = chassis_guid(&card->chassis);

    fw_put(context, HAS_ROCE, card->port.has_roce);
    fw_put(context, MTU, card->port.mtu);
    fw_put(context, SYSTEM_GUID, guid);
    fw_put(context, PORT_GUID, guid);
    fw_put(context, NODE_GUID, guid);
    fw_put(context, QKEY_VIOLATIONS,
           MIN(card->chassis.shard->hca.counters->qkey_violations, UINT16_MAX));
    memcpy(context + MAC_AT, card->chassis.mac, WIRE_MAC_SIZE);
    return check_vport(command) && fw_accept(command, "GUID %016" PRIx64, guid);
}

/* Lists of addresses and promiscuity are for a switch between functions, and this card has none. */
bool cx5_modify_vport(struct fw_command *command)
{
    enum {
        CONTEXT_AT = FW_BYTE(0x800),
        SETS_MTU = FW_FIELD(0x79, 1),
        SETS_ROCE = FW_FIELD(0x7e, 1)
    };
    static const struct fw_unmodelled unmodelled[] = {
        FW_UNMODELLED(0x72, 1, "joining another function's port"),
        FW_UNMODELLED(0x74, 2, "turning loopback off"),
        FW_UNMODELLED(0x76, 2, "setting a GUID"),
        FW_UNMODELLED(0x78, 1, "requiring inline headers"),
        FW_UNMODELLED(0x7a, 1, "an event for a vport's change"),
        FW_UNMODELLED(0x7c, 1, "changing the permanent address"),
        {0},
    };
    struct cx5_port *port = &((struct cx5 *)command->device)->port;

    if (!check_vport(command) || !fw_check(command, fw_find_unmodelled(unmodelled, command->in)))
        return false;
    if (fw_get(command->in, SETS_MTU))
        port->mtu = fw_get(command->in + CONTEXT_AT, MTU);
    if (fw_get(command->in, SETS_ROCE))
        port->has_roce = fw_get(command->in + CONTEXT_AT, HAS_ROCE);
    return fw_accept(command, "MTU %u, RoCE is %s", port->mtu, port->has_roce ? "on" : "off");
}

bool cx5_query_pkeys(struct fw_command *command)
{
    enum { INDEX = FW_FIELD(0x70, 16), ALL = UINT16_MAX, LIST_AT = FW_BYTE(0x80) };
    const struct port *port = &((struct cx5 *)command->device)->chassis.port;
    unsigned index = fw_get(command->in, INDEX);
    unsigned first = index == ALL ? 0 : index, end = index == ALL ? SUBNET_PKEYS : index + 1;

    if (end > SUBNET_PKEYS)
        return fw_refuse(command, FW_BAD_INDEX, "index %u is past the %d", index, SUBNET_PKEYS);
    for (unsigned i = first; i < MIN(end, port_pkey_count(port)); i++)
        store_be32(command->out + LIST_AT + (i - first) * sizeof(uint32_t),
                   port_record(port)->pkeys[i]);
    return check_vport(command) && fw_accept(command, "%u from index %u", end - first, first);
}

bool cx5_set_address(struct fw_command *command)
{
    enum {
        INDEX = FW_FIELD(0x40, 16),
        GID_AT = FW_BYTE(0x80),
        HAS_VLAN = FW_FIELD(0x103, 1),
        VLAN = FW_FIELD(0x104, 12),
        SOURCE_MAC_AT = FW_BYTE(0x110),
        VERSION = FW_FIELD(0x158, 8),
    };
    struct cx5 *card = command->device;
    unsigned index = fw_get(command->in, INDEX), version = fw_get(command->in, VERSION);
    char text[WIRE_GID_TEXT_SIZE];

    if (chassis_is_infiniband(&card->chassis) || (version != 0 && version != 2))
        return fw_check(command, "it needs an Ethernet port, and a RoCE version of 0 or 2");
    if (index >= PORT_MAX_GIDS)
        return fw_refuse(command, FW_BAD_INDEX, "index %u is past the %d", index, PORT_MAX_GIDS);

    struct port_gid *entry = &card->chassis.port.gids[index];
    struct cx5_source *source = &card->port.sources[index];

    memcpy(&entry->gid, command->in + GID_AT, sizeof(entry->gid));
    entry->protocol = wire_gid_is_zero(&entry->gid) ? 0 : version ? WIRE_ROCE_V2 : WIRE_ROCE_V1;
    if (!entry->protocol)
        return fw_accept(command, "[%u] is empty", index);
    memcpy(source->mac, command->in + SOURCE_MAC_AT, WIRE_MAC_SIZE);
    source->has_vlan = fw_get(command->in, HAS_VLAN);
    source->vlan = fw_get(command->in, VLAN);
    if (!source->has_vlan) /* the bridge addresses a process's packets to this one */
        memcpy(card->chassis.port.mac, source->mac, WIRE_MAC_SIZE);
    fw_accept(command, "[%u] v%u %s", index, entry->protocol, wire_gid_format(&entry->gid, text));
    return !source->has_vlan || fw_accept(command, " on VLAN %u", source->vlan);
}

void cx5_complete_source(const struct cx5 *card, struct wire_path *path)
{
    const struct cx5_source *source = &card->port.sources[path->gid_index % PORT_MAX_GIDS];

    if (path->protocol == WIRE_INFINIBAND)
        return;
    memcpy(path->local_mac, source->mac, WIRE_MAC_SIZE);
    path->has_vlan = source->has_vlan;
    path->vlan = source->vlan;
}

void cx5_put_traffic(uint8_t *bytes, struct traffic traffic)
{
    store_be64(bytes, traffic.frames);
    store_be64(bytes + sizeof(uint64_t), traffic.bytes);
}

/* Each kind of traffic has a pair of counters for what was received, and then for what was sent. */
bool cx5_query_traffic(struct fw_command *command)
{
    enum { ERRORS = 0x10, RDMA = 0x30, RDMA_GROUPS = 0x50, ALL = 0x70, ONE = 0x90, GROUPS = 0xb0 };
    enum { PAIR_SIZE = 0x10, CLEARS = FW_FIELD(0xc0, 1) };
    const struct cx5 *card = command->device;
    const struct frame_statistics *frames = &card->chassis.statistics;

    for (int is_sent = 0; is_sent < 2; is_sent++) {
        const struct wire_traffic *wire = is_sent ? &frames->sent : &frames->received;
        struct traffic one = wire->all;
        uint8_t *out = command->out + is_sent * PAIR_SIZE;

        one.frames -= wire->broadcasts.frames + wire->multicasts.frames;
        one.bytes -= wire->broadcasts.bytes + wire->multicasts.bytes;
        store_be64(out + ERRORS, is_sent ? frames->dropped_sends : frames->bad_lengths);
        cx5_put_traffic(out + RDMA, card->port.roce[is_sent][false]);
        cx5_put_traffic(out + RDMA_GROUPS, card->port.roce[is_sent][true]);
        cx5_put_traffic(out + ALL, wire->broadcasts);
        cx5_put_traffic(out + ONE, one);
        cx5_put_traffic(out + GROUPS, wire->multicasts);
    }
    return check_vport(command) &&
           fw_check(command, fw_get(command->in, CLEARS) ? "clearing is not modelled" : NULL) &&
           fw_accept(command, "%" PRIu64 " frames in, %" PRIu64 " out", frames->received.all.frames,
                     frames->sent.all.frames);
}

bool cx5_answer_mad(struct fw_command *command)
{
    enum { PORT = FW_FIELD(0x58, 8), MAD_AT = FW_BYTE(0x80), IGNORES_KEY = 1 };
    struct chassis *chassis = &((struct cx5 *)command->device)->chassis;
    uint8_t *mad = memcpy(command->out + MAD_AT, command->in + MAD_AT, WIRE_MAD_SIZE);
    struct wire_mad_header header = wire_mad_header_decode(mad);

    if (!chassis_is_infiniband(chassis) || fw_get(command->in, PORT) != 1)
        return fw_check(command, "it needs an InfiniBand port, whose number is 1");

    const char *defect = chassis_answer_mad(chassis, mad, command->variant & IGNORES_KEY);

    if (defect)
        return fw_refuse(command, FW_BAD_PACKET, "%s", defect);
    return fw_accept(command, "class %#x, method %#x, attribute %#x: status %#x",
                     header.management_class, header.method, header.attribute,
                     wire_mad_header_decode(mad).status & INT16_MAX);
}
