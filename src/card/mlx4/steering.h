/*
 * Which QPs get a frame. The driver maintains a hash table of groups in the card, with READ_MCG and
 * WRITE_MCG. For RoCE a group is a multicast GID. For Ethernet it is a MAC, which may be unicast.
 */
#pragma once

#include "card/mlx4/command.h"
#include "wire/address.h"

struct steering {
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

command_handler steering_hash, steering_read, steering_write;

/* The result is valid until the next command. */
struct members steering_find_gid(const struct steering *steering, const struct wire_gid *gid);
struct members steering_find_mac(const struct steering *steering, const uint8_t mac[WIRE_MAC_SIZE]);
struct group_member steering_member(struct members members, uint32_t index);
