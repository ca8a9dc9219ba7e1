/*
 * A fabric: the private directory where the processes of one host find each other. What a member
 * owns is a POSIX lock on one file there. The kernel drops it when the member dies, a forked child
 * does not inherit it, and where the lock ends tells everybody the member's number.
 */
#pragma once

#include "base/counters.h"
#include "base/settings.h"

#include <stdatomic.h>
#include <sys/types.h>

#define FABRIC_MAX_MEMBERS 4096

/* Each kind has 2^43 cells. */
enum claim_kind {
    CLAIM_LAYOUT,
    CLAIM_MEMBER,
    CLAIM_QP_BLOCK,
    CLAIM_ROSTER,
    CLAIM_XRC_DOMAIN,
    CLAIM_NETWORK,
    CLAIM_TABLES,
};

#define CLAIM_CELL_BITS 43

struct fabric {
    char path[PATH_MAX];
    int directory, members, claims, records;
    int member;                     /* our number; -1 if we only look */
    struct port_counters *counters; /* ours, one for each device; they outlive us */
    atomic_uint *multicast_changes; /* counts every attach and detach in the fabric */
    atomic_uint *calls;             /* counts every connection between members */
};

/* Where the directory is, or would be. */
void fabric_path(const struct settings *settings, char path[PATH_MAX]);

/* Finds or makes the directory, and checks that it is ours alone. Logs why not. */
int fabric_directory(const struct settings *settings, char path[PATH_MAX]);

/* Returns 0 or a negative errno, and logs why. */
int fabric_join(struct fabric *fabric, const struct settings *settings);
void fabric_leave(struct fabric *fabric);

/* At exit: the fabrics that were used last are kept longest (fabric_sweep.h). */
void fabric_note_use(const struct fabric *fabric);

/* Like fabric_join(), for a process that only looks and is no member. */
int fabric_look(struct fabric *fabric, const struct settings *settings);

/* The next other member after this one (-1 to start), or -ENOENT. `process` may be NULL. */
int fabric_next_member(const struct fabric *fabric, int after, pid_t *process);

/* Our own socket, and a connection to a member's: see rendezvous.h. */
int fabric_listen(const struct fabric *fabric);
int fabric_call(const struct fabric *fabric, int member, pid_t *process);

/* The number of the descriptor that a member has for its tables; finding may give -ENOENT. */
void fabric_show_tables(struct fabric *fabric, int fd);
int fabric_find_tables(const struct fabric *fabric, int member);

/*
 * Claims cells `first` to `last`. Returns 0, or -EADDRINUSE if another member holds any. Our own
 * claims neither conflict nor show: the caller keeps track of them, and keeps them apart.
 */
int fabric_claim(struct fabric *fabric, enum claim_kind kind, uint64_t first, uint64_t last);
void fabric_release(struct fabric *fabric, enum claim_kind kind, uint64_t first, uint64_t last);

/* Another member that holds one of these cells, or -ENOENT. */
int fabric_owner(const struct fabric *fabric, enum claim_kind kind, uint64_t first, uint64_t last);

/*
 * The counters of all members, past and present, summed for each of MAX_DEVICES devices. Needs no
 * membership, and is safe in a member too. Returns 0 or a negative errno.
 */
int fabric_read_counters(const struct settings *settings, struct port_counters totals[MAX_DEVICES]);

/* Those of one member, and of all that had its number before. Zeroes if they cannot be read. */
void fabric_read_member_counters(const struct fabric *fabric, int member,
                                 struct port_counters counters[MAX_DEVICES]);
