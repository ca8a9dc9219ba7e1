/*
 * Which QPs get a frame. The driver maintains a hash table of groups in the card, with READ_MCG and
 * WRITE_MCG. For RoCE a group is a multicast GID. For Ethernet it is a MAC, which may be unicast.
 * That is "B0" steering. Older drivers use "A0", where a unicast MAC's place in the port's table
 * gives the QP's number.
 */
#pragma once

#include "card/mlx4/command.h"
#include "wire/address.h"

/* A0 steering, as SET_PORT gives it. */
struct steering_rule {
    bool is_set, is_promiscuous;
    bool has_multicast_qp; /* which then takes all multicast, in place of the groups */
    uint8_t index_mask;    /* the bits of a MAC's index that are added to `base_qp` */
    uint8_t missing_index; /* for a MAC that is not in the table */
    uint32_t base_qp, promiscuous_qp, multicast_qp;
};

struct steering {
    bool by_group; /* INIT_HCA has chosen B0 */
    struct steering_rule rule;
    uint32_t count, hash_size, entry_size;
    uint8_t **entries;    /* NULL where none was written */
    uint8_t *defaults[2]; /* for frames that match no group: multicast, then unicast */
};

/* The members of a group. */
struct members {
    uint32_t count;
    const uint8_t *words;
};

struct group_member {
    uint32_t qpn;
    bool blocks_loopback; /* it does not get what it sent itself */
};

enum status steering_open(struct steering *steering, struct command *command, unsigned log_count,
                          unsigned log_hash_size, unsigned log_entry_size);
void steering_close(struct steering *steering);

command_handler steering_hash, steering_read, steering_write, steering_set_rule;

/* The result is valid until the next command. */
struct members steering_find_gid(const struct steering *steering, const struct wire_gid *gid);

/* Likewise. If the rule chooses the QP, the result points to `chosen`. */
struct members steering_find_mac(const struct card *card, const uint8_t mac[WIRE_MAC_SIZE],
                                 uint8_t chosen[sizeof(uint32_t)]);

struct group_member steering_member(struct members members, uint32_t index);
