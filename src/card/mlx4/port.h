/* The port. On Ethernet it has tables and filters (port_tables.c), and passes frames (port.c). */
#pragma once

#include "card/mlx4/command.h"
#include "link/ether/queue.h"
#include "port/port.h"
#include "wire/frame.h"

enum {
    PORT_NUMBER = 1,
    LOG_PORT_TABLE_SIZE = 7, /* MACs, VLANs and GIDs */
    PORT_TABLE_SIZE = 1 << LOG_PORT_TABLE_SIZE,
    MAX_MULTICAST_MACS = 256,
    VLAN_FILTER_SIZE = 512,
    MAX_PORT_MTU = 9900, /* for a frame with its FCS, as SET_PORT counts it */
};

/* What the card's port has beyond a struct port. */
struct card_port {
    bool open; /* from INIT_PORT to CLOSE_PORT */
    uint16_t mtu;
    uint32_t smi_qp, gsi_qp; /* QP0 and QP1; 0 if there are none */

    /* Entries are as SET_PORT gives them, with their valid bits. */
    uint64_t macs[PORT_TABLE_SIZE];
    uint32_t vlans[PORT_TABLE_SIZE];

    bool filters_vlans, filters_multicast;
    uint8_t vlan_filter[VLAN_FILTER_SIZE];
    uint32_t multicast_count; /* if this exceeds the list's size, all multicast passes */
    uint64_t multicast_macs[MAX_MULTICAST_MACS];

    struct ether_queue loopback; /* each frame comes after the number of the QP that sent it */
};

command_handler port_query, port_open, port_close, port_set;
command_handler port_query_ethernet, port_set_ethernet;
command_handler port_set_multicast_filter, port_set_vlan_filter;

/* Refuses a command unless the low byte of its input modifier names the port. */
enum status port_check_number(struct command *command);

void port_init(struct card *card);
bool port_admits_vlan(const struct card_port *port, uint16_t id);
int port_find_mac(const struct card_port *port, const uint8_t mac[WIRE_MAC_SIZE]); /* or -1 */
bool port_has_mac(const struct card_port *port, const uint8_t mac[WIRE_MAC_SIZE]);
bool port_admits_multicast(const struct card_port *port, const uint8_t mac[WIRE_MAC_SIZE]);
bool port_find_vlan(const struct card_port *port, unsigned index, uint16_t *id);

/* Sets a path's source and RoCE version from the tables. Returns what is wrong, or NULL. */
const char *port_fill_source(const struct card *card, unsigned gid_index, unsigned mac_index,
                             struct wire_path *path);

/* Whether it is open, and its link has a carrier. */
bool port_has_carrier(const struct card *card);

/* Raises the event if the link has come up or gone down. */
void port_follow_carrier(struct card *card);

/* Whether a sender should wait for room. `destination` is a MAC, or NULL if that is not known. */
bool port_is_congested(const struct card *card, const uint8_t *destination);

struct qp;

enum frame_flag { FRAME_IS_ROCE = 1 << 0, FRAME_LOOPS_BACK = 1 << 1 /* whatever its address */ };

/* Sends a frame, whose buffer must have room for padding. RoCE for this port is looped back. */
void port_send(struct qp *qp, uint8_t *frame, size_t size, unsigned flags);

/* Takes a frame from the link. */
void port_receive(struct card *card, const uint8_t *frame, size_t size);

/* Delivers what the port has sent to itself. Returns whether that ended congestion. */
bool port_deliver_loopback(struct card *card);
