#include "card/mlx4/card.h"

#define MAC_VALID  (1ULL << 63)
#define VLAN_VALID (1U << 31)
#define MAC_MASK   0xffffffffffffULL

/* What SET_PORT sets: the second byte of its input modifier. */
enum {
    SET_GENERAL = 0x0,
    SET_RECEIVERS = 0x1,
    SET_MACS = 0x2,
    SET_VLANS = 0x3,
    SET_V1_GIDS = 0x5,
    SET_GIDS = 0xd
};

static uint64_t mac_value(const uint8_t mac[WIRE_MAC_SIZE])
{
    return (uint64_t)load_be16(mac) << 32 | load_be32(mac + 2);
}

static void store_mac(uint8_t mac[WIRE_MAC_SIZE], uint64_t value)
{
    store_be16(mac, value >> 32);
    store_be32(mac + 2, value);
}

enum status port_check_number(struct command *command)
{
    if ((command->modifier & 0xff) == PORT_NUMBER)
        return STATUS_OK;
    return command_refuse(command, STATUS_BAD_PARAMETER, "the card has port 1, not port %u",
                          command->modifier & 0xff);
}

enum status port_query(struct card *card, struct command *command)
{
    return port_check_number(command) ?: card->layer->query_port(card, command);
}

enum status port_set(struct card *card, struct command *command)
{
    return port_check_number(command) ?: card->layer->set_port(card, command);
}

enum status port_query_ethernet(struct card *card, struct command *command)
{
    enum { LINK_UP = 0x80, TYPE_ETHERNET = 0x02, MTU_4096 = 5, WIDTH_4X = 2 };
    bool up = chassis_has_carrier(&card->chassis) && !card->chassis.port.is_disabled;
    uint8_t *out = command->out;

    out[0x00] = TYPE_ETHERNET | (up ? LINK_UP : 0);
    out[0x01] = MTU_4096;
    store_be16(out + 0x02, MAX_PORT_MTU - WIRE_ETHERNET_SIZE - 2 * WIRE_VLAN_SIZE - WIRE_FCS_SIZE);
    out[0x05] = card->model->ethernet_speed;
    out[0x06] = WIDTH_4X;
    out[0x07] = LOG_PORT_TABLE_SIZE << 4; /* GIDs, and one P_Key */
    out[0x0a] = LOG_PORT_TABLE_SIZE << 4 | LOG_PORT_TABLE_SIZE;
    out[0x0b] = 1; /* virtual lanes */
    store_be64(out + 0x10, mac_value(card->chassis.mac));
    return command_accept(command, "Ethernet, MAC %012" PRIx64 ", link %s",
                          mac_value(card->chassis.mac), up ? "up" : "down");
}

enum status port_open(struct card *card, struct command *command)
{
    if (port_check_number(command))
        return STATUS_BAD_PARAMETER;
    card->chassis.is_open = true;
    return command_accept(command, "packets may flow");
}

enum status port_close(struct card *card, struct command *command)
{
    if (port_check_number(command))
        return STATUS_BAD_PARAMETER;
    card->chassis.is_open = false;
    return command_accept(command, "packets stop");
}

static enum status set_general(struct chassis *chassis, struct command *command)
{
    enum { SETS_MTU = 1 };
    static const struct unmodelled unmodelled[] = {
        UNMODELLED(0, 1 << 9, "ignoring the FCS"),
        UNMODELLED(0, 1 << 7, "skipping a service VLAN"),
        {0},
    };
    const char *defect = unmodelled_find(unmodelled, command->in);
    uint16_t mtu = command->in[3] & SETS_MTU ? load_be16(command->in + 6) : chassis->mtu;

    if (defect)
        return command_refuse(command, STATUS_BAD_PARAMETER, "%s", defect);
    if (mtu > MAX_PORT_MTU)
        return command_refuse(command, STATUS_BAD_PARAMETER, "MTU %u is over %d", mtu,
                              MAX_PORT_MTU);
    chassis->mtu = mtu;
    return command_accept(command, "frames of up to %u bytes", mtu);
}

static enum status set_macs(struct card *card, struct command *command)
{
    struct card_port *port = &card->port;

    command_accept(command, "the MAC table:");
    for (unsigned i = 0; i < PORT_TABLE_SIZE; i++) {
        port->macs[i] = load_be64(command->in + i * sizeof(uint64_t)) & (MAC_VALID | MAC_MASK);
        if (port->macs[i] & MAC_VALID)
            command_add(command, " [%u] %012llx", i, port->macs[i] & MAC_MASK);
    }
    /* The bridge addresses a process's packets to the first valid MAC. */
    for (unsigned i = PORT_TABLE_SIZE; i-- > 0;)
        if (port->macs[i] & MAC_VALID)
            store_mac(card->chassis.port.mac, port->macs[i]);
    return STATUS_OK;
}

static enum status set_vlans(struct card_port *port, struct command *command)
{
    command_accept(command, "the VLAN table:");
    for (unsigned i = 0; i < PORT_TABLE_SIZE; i++) {
        port->vlans[i] = load_be32(command->in + i * sizeof(uint32_t));
        if (port->vlans[i] & VLAN_VALID)
            command_add(command, " [%u] %u", i, port->vlans[i] & WIRE_VLAN_ID_MASK);
    }
    return STATUS_OK;
}

static enum status set_gids(struct port *port, struct command *command, bool with_versions)
{
    enum { LONG_ENTRY_SIZE = 32, ENTRY_VERSION = 27 };
    char text[WIRE_GID_TEXT_SIZE];

    command_accept(command, "the GID table:");
    for (unsigned i = 0; i < PORT_TABLE_SIZE; i++) {
        struct port_gid *entry = &port->gids[i];
        const uint8_t *in =
            command->in + i * (with_versions ? LONG_ENTRY_SIZE : sizeof(entry->gid));

        memcpy(&entry->gid, in, sizeof(entry->gid));
        entry->protocol =
            with_versions && in[ENTRY_VERSION] == WIRE_ROCE_V2 ? WIRE_ROCE_V2 : WIRE_ROCE_V1;
        if (wire_gid_is_zero(&entry->gid))
            entry->protocol = 0;
        else
            command_add(command, " [%u] v%u %s", i, entry->protocol,
                        wire_gid_format(&entry->gid, text));
    }
    return STATUS_OK;
}

enum status port_set_ethernet(struct card *card, struct command *command)
{
    enum { FOR_ETHERNET = 1 };
    uint32_t subject = command->modifier >> 8;

    if (command->variant != FOR_ETHERNET)
        return command_refuse(command, STATUS_BAD_PARAMETER,
                              "an Ethernet port needs opcode modifier 1, not %u", command->variant);
    switch (subject) {
    case SET_GENERAL:
        return set_general(&card->chassis, command);
    case SET_RECEIVERS:
        return steering_set_rule(card, command);
    case SET_MACS:
        return set_macs(card, command);
    case SET_VLANS:
        return set_vlans(&card->port, command);
    case SET_V1_GIDS:
    case SET_GIDS:
        if (subject == SET_GIDS && !card->model->has_roce_v2)
            return command_refuse(command, STATUS_BAD_PARAMETER, "this model has no RoCE v2");
        return set_gids(&card->chassis.port, command, subject == SET_GIDS);
    default:
        return command_refuse(command, STATUS_BAD_PARAMETER, "setting %#x is not modelled",
                              subject);
    }
}

enum status port_set_multicast_filter(struct card *card, struct command *command)
{
    enum { ADD, DISABLE, ENABLE };
    struct card_port *port = &card->port;
    bool clear = command->parameter >> 63;

    if (port_check_number(command))
        return STATUS_BAD_PARAMETER;
    if (command->variant > ENABLE)
        return command_refuse(command, STATUS_BAD_PARAMETER, "opcode modifier %u is not 0, 1 or 2",
                              command->variant);
    if (command->variant != ADD) {
        port->filters_multicast = command->variant == ENABLE;
        return command_accept(command, "the filter is %s", port->filters_multicast ? "on" : "off");
    }
    if (clear)
        port->multicast_count = 0;
    if (port->multicast_count < MAX_MULTICAST_MACS)
        port->multicast_macs[port->multicast_count] = command->parameter & MAC_MASK;
    port->multicast_count += port->multicast_count <= MAX_MULTICAST_MACS;
    return command_accept(command, "admit %s%012llx", clear ? "only " : "",
                          command->parameter & MAC_MASK);
}

/* The filter is a bitmap of VLAN ids. Its last word holds ids 0 to 31. */
enum status port_set_vlan_filter(struct card *card, struct command *command)
{
    if (port_check_number(command))
        return STATUS_BAD_PARAMETER;
    memcpy(card->port.vlan_filter, command->in, VLAN_FILTER_SIZE);
    card->port.filters_vlans = true;
    command_accept(command, "admit untagged frames, and VLANs:");
    for (unsigned id = 1; id <= WIRE_VLAN_ID_MASK; id++) {
        if (port_admits_vlan(&card->port, id))
            command_add(command, " %u", id);
    }
    return STATUS_OK;
}

bool port_admits_vlan(const struct card_port *port, uint16_t id)
{
    return !port->filters_vlans || id == 0 ||
           port->vlan_filter[VLAN_FILTER_SIZE - 1 - id / 8] >> id % 8 & 1;
}

static int find_in(const uint64_t *list, uint32_t count, uint64_t value)
{
    for (uint32_t i = 0; i < count; i++) {
        if (list[i] == value)
            return i;
    }
    return -1;
}

int port_find_mac(const struct card_port *port, const uint8_t mac[WIRE_MAC_SIZE])
{
    return find_in(port->macs, PORT_TABLE_SIZE, MAC_VALID | mac_value(mac));
}

bool port_has_mac(const struct card_port *port, const uint8_t mac[WIRE_MAC_SIZE])
{
    return port_find_mac(port, mac) >= 0;
}

bool port_admits_multicast(const struct card_port *port, const uint8_t mac[WIRE_MAC_SIZE])
{
    return !port->filters_multicast || port->multicast_count > MAX_MULTICAST_MACS ||
           find_in(port->multicast_macs, port->multicast_count, mac_value(mac)) >= 0;
}

bool port_find_vlan(const struct card_port *port, unsigned index, uint16_t *id)
{
    uint32_t entry = port->vlans[index % PORT_TABLE_SIZE];

    *id = entry & WIRE_VLAN_ID_MASK;
    return entry & VLAN_VALID;
}

const char *port_fill_source(const struct card *card, unsigned gid_index, unsigned mac_index,
                             struct wire_path *path)
{
    uint64_t mac = card->port.macs[mac_index % PORT_TABLE_SIZE];

    if (port_start_path(&card->chassis.port, gid_index % PORT_TABLE_SIZE, path))
        return "its GID index names an empty entry of the port's table";
    if (!(mac & MAC_VALID))
        return "its source MAC index names an empty entry of the port's table";
    store_mac(path->local_mac, mac);
    return NULL;
}
