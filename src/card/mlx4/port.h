/* The port. On Ethernet it has tables and filters. */
#pragma once

#include "card/mlx4/command.h"
#include "port/port.h"
#include "wire/frame.h"

enum {
    PORT_NUMBER = 1,
    LOG_PORT_TABLE_SIZE = 7, /* MACs, VLANs and GIDs */
    PORT_TABLE_SIZE = 1 << LOG_PORT_TABLE_SIZE,
    MAX_MULTICAST_MACS = 256,
    VLAN_FILTER_SIZE = 512,
};

/* What the card's port has beyond a struct port. */
struct card_port {
    uint32_t smi_qp, gsi_qp; /* QP0 and QP1; 0 if there are none */

    /* Entries are as SET_PORT gives them, with their valid bits. */
    uint64_t macs[PORT_TABLE_SIZE];
    uint32_t vlans[PORT_TABLE_SIZE];

    bool filters_vlans, filters_multicast;
    uint8_t vlan_filter[VLAN_FILTER_SIZE];
    uint32_t multicast_count; /* if this exceeds the list's size, all multicast passes */
    uint64_t multicast_macs[MAX_MULTICAST_MACS];
};

command_handler port_query, port_open, port_close, port_set;
command_handler port_query_ethernet, port_set_ethernet;
command_handler port_set_multicast_filter, port_set_vlan_filter;

/* Refuses a command unless the low byte of its input modifier names the port. */
enum status port_check_number(struct command *command);

bool port_admits_vlan(const struct card_port *port, uint16_t id);
int port_find_mac(const struct card_port *port, const uint8_t mac[WIRE_MAC_SIZE]); /* or -1 */
bool port_has_mac(const struct card_port *port, const uint8_t mac[WIRE_MAC_SIZE]);
bool port_admits_multicast(const struct card_port *port, const uint8_t mac[WIRE_MAC_SIZE]);
bool port_find_vlan(const struct card_port *port, unsigned index, uint16_t *id);

/* Sets a path's source and RoCE version from the tables. Returns what is wrong, or NULL. */
const char *port_fill_source(const struct card *card, unsigned gid_index, unsigned mac_index,
                             struct wire_path *path);
