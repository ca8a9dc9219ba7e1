/*
 * A fabric is the directory where the processes of one host find each other. There is no
 * daemon: everything in the directory is a plain file or a socket, and layout.h has the formats.
 *
 * Each shard of a process, and each card, is a *member* with a number. What a member owns (that
 * number, blocks of QP numbers, XRC domains) is a *claim*: a POSIX lock on the claims file. The
 * kernel drops it when the process dies, and a forked child does not inherit it.
 *
 * Two invariants follow from how those locks work. A process opens the claims file only once, since
 * closing any descriptor of it would drop all its claims. And a process cannot see its own claims,
 * so whoever makes one keeps track of it.
 *
 * Nothing here waits for another process, which may be stopped, and nothing here takes a lock of
 * ours. A shard's lock covers its member. Members are added under all locks.
 */
#pragma once

#include "base/list.h"
#include "fabric/access.h"
#include "fabric/nodes.h"

struct fabric {
    char path[PATH_MAX];
    int directory, sockets, claims;
    struct residence residence; /* its table is NULL until there is a member */
    struct list members;        /* those in this process */
};

struct member {
    struct fabric *fabric;
    struct list node;
    int number;
    uint64_t life; /* random, so that it is never confused with a later one of the same number */
    struct port_counters *counters; /* COUNTER_SLOTS of them; they outlive the member */
};

/* Where the directory is, or would be. */
void fabric_path(const struct settings *settings, char path[PATH_MAX]);

/* Finds or makes the directory, and checks that we may use it (access.h). Logs why not. */
int fabric_directory(const struct settings *settings, char path[PATH_MAX]);

/* Logs what errno says of a failure to do something to the fabric, and returns it negated. */
int fabric_complain(const char *path, const char *doing);

/* Opening and joining return 0 or a negative errno, and log why. Closing ends all our members. */
int fabric_open(struct fabric *fabric, const struct settings *settings);
int fabric_join(struct fabric *fabric, const struct settings *settings, struct member *member,
                uint64_t random);
void fabric_close(struct fabric *fabric);

/* At exit: the fabrics that were used last are kept longest (sweep.h). */
void fabric_note_use(const struct fabric *fabric);

/* Another process's next member after this one (-1 to start), or -ENOENT. `process` may be NULL. */
int fabric_next_member(const struct fabric *fabric, int after, pid_t *process);

/* Whether no living member of its node has a lower number. */
bool member_is_first(const struct member *member);

/* A member's own socket, and a connection to another's: see base/unix_socket.h. */
int member_listen(const struct member *member);
int fabric_call(const struct fabric *fabric, int member, pid_t *process);

/* Has a member of the fabric at `path` look for news. Waits for nothing. */
void fabric_knock(const char *path, int member);

/*
 * Says which descriptor of its process holds a member's tables, and which shard in them it is.
 * Finding returns that descriptor's number, or -ENOENT.
 */
void member_show_tables(const struct member *member, int fd, unsigned shard);
int fabric_find_tables(const struct fabric *fabric, int member, unsigned *shard);

/* Claims a cell. Returns 0, or -EADDRINUSE if another process holds it. */
int member_claim(const struct member *member, enum claim_kind kind, uint64_t cell);
void member_release(const struct member *member, enum claim_kind kind, uint64_t cell);

/* A member in another process that holds one of these cells, or -ENOENT. */
int fabric_owner(const struct fabric *fabric, enum claim_kind kind, uint64_t first, uint64_t last);

/* counters.c */

/*
 * Maps the record that a member has in a node's file: COUNTER_SLOTS counters. It is the member's
 * own node, or that of a peer whose memory it copies. NULL with errno on failure.
 */
struct port_counters *member_map_counters(const struct member *member, unsigned node);
void counters_unmap(struct port_counters *counters);

/*
 * Adds the counters of all a node's members, past and present, to `totals`. Needs no open fabric,
 * and is safe in a member too. Returns 0 or a negative errno, and logs why.
 */
int fabric_add_counters(const char *path, unsigned node,
                        struct port_counters totals[COUNTER_SLOTS]);

/* Those of the node that the settings name. All zeroes if it has never been entered. */
int fabric_read_counters(const struct settings *settings,
                         struct port_counters totals[COUNTER_SLOTS]);

/* Those of one member, and of all that had its number before. Zeroes if they cannot be read. */
void fabric_read_member_counters(const char *path, unsigned node, int member,
                                 struct port_counters counters[COUNTER_SLOTS]);

/* The name of the device whose counters are in a slot: softhca0 and so on, or card. */
const char *fabric_device_name(unsigned slot, bool is_mlx5, char name[16]);
