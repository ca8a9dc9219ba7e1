/*
 * The nodes of a fabric, and on InfiniBand its subnet. A *node* is a host: it has its own GUIDs,
 * LIDs, addresses, CM ports and counters. Each network namespace is one, and --node makes more. A
 * node stays when its processes have ended, until its place is needed for another.
 *
 * A process's hold on its node is a *residence*. While there is one, the fabric keeps its link
 * layer and its kind of manager. Residing needs no member, and a process may reside twice.
 */
#pragma once

#include "fabric/layout.h"

struct residence {
    char path[PATH_MAX]; /* the fabric's */
    int fd;
    unsigned node;
    struct node_table *table;
    struct subnet *subnet; /* NULL on RoCE */
};

/* The inode number of this process's; 0 if that cannot be seen. */
uint64_t network_namespace(void);

/* Never 0. Needs no fabric. */
uint64_t node_key(const struct settings *settings);

/* Returns 0, or logs and returns -EPROTO if the fabric is in use with the other link layer. */
int nodes_check_link_layer(const struct settings *settings);

/*
 * Enters the node, and makes it if need be. Returns 0 or a negative errno, and logs why. A forked
 * child can go on reading it only if it `is_inherited`.
 */
int residence_open(struct residence *residence, const struct settings *settings, bool is_inherited);
void residence_close(struct residence *residence);

/*
 * The lock for changing the nodes or the subnet. Holders make no call that could wait, so one that
 * keeps it for a second has died or been stopped, and loses it.
 */
void residence_lock(const struct residence *residence);
void residence_unlock(const struct residence *residence);

/* Unlocks after a change of the subnet: lets the internal manager act, and tells the members. */
void residence_announce(const struct residence *residence);

/*
 * Cables an adapter of this node to the switch, unless it is there already. Returns the switch's
 * port, or logs and returns -ENOSPC.
 */
int residence_plug(const struct residence *residence, uint64_t guid, unsigned slot,
                   const char *device_name);

/* Shows the other nodes this one's addresses. Unused entries are zeroes. */
void residence_publish(const struct residence *residence, const struct wire_gid gids[NODE_GIDS],
                       const struct wire_gid addresses[NODE_ADDRESSES]);

/* Maps the table for reading, or gives an empty one. Returns 0, or logs and returns -errno. */
int nodes_view(const char *path, const struct node_table **table);
void nodes_end_view(const struct node_table *table);

/* Copies the subnet. Returns false if there is none, or if the fabric is in use with RoCE. */
bool nodes_read_subnet(const char *path, struct subnet *subnet);

static inline unsigned nodes_count(const struct node_table *table)
{
    unsigned count = table->count;

    return MIN(count, FABRIC_MAX_NODES);
}

/* Of a living member, or of the last that had its number. */
static inline unsigned nodes_of_member(const struct node_table *table, int member)
{
    unsigned node = table->member_nodes[(unsigned)member % FABRIC_MAX_MEMBERS];

    return node < nodes_count(table) ? node : 0;
}

static inline bool residence_has_member(const struct residence *residence, int member)
{
    return nodes_of_member(residence->table, member) == residence->node;
}

/* A copy, since the record may change. Returns `name`. */
const char *nodes_name(const struct node_table *table, unsigned node, char name[NODE_NAME_SIZE]);

/* These return a node's number, or -ENOENT. */
int nodes_with_key(const struct node_table *table, uint64_t key);
int nodes_with_name(const struct node_table *table, const char *name);

/* Whether a node's namespace has the address, as that node last saw it. */
bool nodes_namespace_has(const struct node_table *table, unsigned node,
                         const struct wire_gid *address);

/* The one entered last, among those whose first device or whose namespace has the address. */
int nodes_with_address(const struct node_table *table, const struct wire_gid *address);

/*
 * A named node's devices have the addresses 127.2.NODE.1 and up, to which any user can bind a
 * socket. The second returns the node that has one, or -ENOENT, and sets `device`.
 */
struct wire_gid nodes_named_address(unsigned node, unsigned device);
int nodes_with_named_address(const struct node_table *table, const struct wire_gid *address,
                             unsigned *device);
