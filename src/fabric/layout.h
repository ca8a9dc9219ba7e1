/*
 * Every format that processes share: the files in a fabric's directory, the segments that members
 * pass to each other, and the messages on their sockets. No record here holds a pointer.
 *
 * Members may be built with different compilers and C libraries, so the sizes are asserted at the
 * end. To change anything here, raise FABRIC_LAYOUT: members with different layouts refuse to share
 * a fabric. Numbers are in the host's byte order, as they never leave the host.
 */
#pragma once

#include "base/counters.h"
#include "base/frames.h"
#include "base/settings.h"
#include "hca/published.h"
#include "port/subnet.h"

#include <pthread.h>
#include <sys/uio.h>

#define FABRIC_LAYOUT 8

#define FABRIC_MAX_MEMBERS 4096
#define MAX_SHARDS         32 /* of one process; each is a member */

/* Two lines, because a CPU fetches them in pairs. */
#define LINE_PAIR (2 * CACHE_LINE)

/*
 * The claims file. A claim is a POSIX lock on cells of it. It starts where its first cell does, and
 * ends as many bytes into its last cell as its owner's member number.
 */
#define FABRIC_CLAIMS_FILE   "claims"
#define CLAIM_CELL_SIZE_BITS 16
#define CLAIM_CELL_BITS      43 /* each kind has 2^43 cells */

enum claim_kind {
    CLAIM_LAYOUT,
    CLAIM_MEMBER,
    CLAIM_QP_BLOCK,
    CLAIM_ROSTER,
    CLAIM_XRC_DOMAIN,
    CLAIM_NETWORK,
    CLAIM_TABLES,
};

/* The data of the claims file is the roster: the first entry of every row, then the second, ... */
enum {
    ROSTER_FIRST_PORT_ROW = 0,
    ROSTER_FIRST_GROUP_ROW = 4 << 16,
    ROSTER_FIRST_XRC_ROW = 5 << 16,
    ROSTER_ROWS = 6 << 16,
};

struct roster_entry {
    uint64_t life; /* of its writer; 0 if it is free */
    uint32_t value;
    uint32_t is_followed; /* by another entry. Anybody may set this, and nobody clears it */
};

/* The nodes file. It ends with the last node that has been used. */
#define FABRIC_NODES_FILE "nodes-8"
#define FABRIC_MAX_NODES  SUBNET_PORTS
#define NODE_GIDS         8
#define NODE_ADDRESSES    16

/* A process holds a shared lock on the byte of its link layer, and on that of its node. */
enum { NODES_LAYER_BYTE = 0, NODES_NODE_BYTE = 2 };

struct node {
    uint64_t key;       /* a hash of its name if it is named, or else of its namespace */
    uint64_t namespace; /* the network namespace that it was last entered from */
    uint64_t entry;     /* the table's count of entries at that time */
    bool is_named;      /* by --node */
    bool has_had_mlx5;  /* a process with that option, so its devices are called so */
    char name[NODE_NAME_SIZE];
    struct wire_gid gids[NODE_GIDS];           /* the addresses of its first device */
    struct wire_gid addresses[NODE_ADDRESSES]; /* those of its namespace, less loopback */
};

struct node_table {
    _Atomic uint64_t locked_at; /* 0 if it is free: see residence_lock() */
    uint64_t entries;
    atomic_uint count;

    atomic_uint next_member;
    atomic_uint group_changes; /* counts every join and leave */
    atomic_uint calls;         /* counts every connection between members */
    atomic_bool has_had_card;
    uint8_t member_nodes[FABRIC_MAX_MEMBERS];
    atomic_bool wants_news[FABRIC_MAX_MEMBERS]; /* of the subnet; whoever knocks clears it */

    struct node nodes[FABRIC_MAX_NODES];
};

/* An InfiniBand fabric has a struct subnet in this file. */
#define FABRIC_SUBNET_FILE "subnet-8"

/* An empty file. A manager's issm descriptor has a lock on the byte of its port of the switch. */
#define FABRIC_MANAGERS_FILE "managers"

/* Each node has a file of counters, with a record for each member, RECORD_SIZE apart. */
#define FABRIC_RECORDS_FILE "records-8.%u"
#define RECORD_SIZE         65536

/* A member has counters for each device of a process, and after those for a card. */
#define CARD_COUNTERS MAX_DEVICES
#define COUNTER_SLOTS (MAX_DEVICES + 1)
#define COUNTERS_SIZE (COUNTER_SLOTS * sizeof(struct port_counters))

/* The rule file has lines of text, as `softhca fault` was given them. */
#define FABRIC_RULE_FILE "faults"

/* The board: see board.h. */
#define FABRIC_BOARD_FILE "board-7"
#define BOARD_ENTRIES     64

/* A one-sided request that its process holds back, or an order for the QP that it goes to. */
struct shown_request {
    uint64_t until;
    uint64_t owner, host; /* the cookies of its process, and of its target's */
    uint64_t start, end;  /* in the target's memory */
    uint64_t contents;    /* a checksum, of a WRITE */
    uint32_t qpn, psn;
    uint32_t operation;
    uint32_t order; /* a kind of departure, from 1; or 0 */
    struct frames frames;
};

struct board {
    _Atomic uint64_t busy_until; /* or 0 */
    atomic_uint count;
    struct board_entry {
        atomic_uint serial; /* 0 while it is being written */
        struct shown_request request;
    } entries[BOARD_ENTRIES];
};

/* The seat table of an interface, for --net: see link/udp/steering.h. */
#define UDP_MAX_SEATS     1024
#define UDP_KEYS_PER_SEAT 252

/* Only its tenant writes a seat, except that anybody may end the tenancy of a dead process. */
struct udp_seat {
    atomic_uint tenancy; /* odd while taken; the tenant holds a lock on the byte of its number */
    atomic_bool holds_port;
    atomic_uint socket_index;
    atomic_uint key_count;
    atomic_uint keys[UDP_KEYS_PER_SEAT];
};

/* All zeroes at first. Its file ends with the last seat that has been used. */
struct udp_table {
    _Atomic uint64_t secret;      /* tells our probes from datagrams off the network */
    _Atomic uint64_t surveyed_at; /* when the latest survey began */
    atomic_uint surveys;
    atomic_uint changes;
    atomic_uint seats_used; /* at one time or another */
    struct udp_seat seats[UDP_MAX_SEATS];
};

/*
 * A process's tables: a segment that it writes, and that its peers and `softhca ps` read. QP and
 * XRC SRQ numbers are claimed in blocks, so the top bits of a number lead to its member.
 */
#define FABRIC_BLOCK_BITS  10
#define FABRIC_BLOCK_SIZE  (1U << FABRIC_BLOCK_BITS)
#define FABRIC_BLOCKS      (1U << (24 - FABRIC_BLOCK_BITS))
#define TABLES_MAX_BLOCKS  192U
#define TABLES_MAX_NUMBERS (TABLES_MAX_BLOCKS * FABRIC_BLOCK_SIZE)
#define TABLES_MAX_KEYS    (1U << 20) /* regions and windows together */
#define TABLES_MAX_QUEUES  (1U << 17) /* CQs and SRQs together */
#define TABLES_MAX_OBJECTS (1U << 15) /* contexts, PDs and CM ids; any more are not listed */
#define TABLES_NAME        "softhca-tables"

struct shard_status {
    /* A robust mutex that the shard's thread holds: the kernel marks it on death and on exec. */
    _Alignas(LINE_PAIR) pthread_mutex_t life;

    _Alignas(LINE_PAIR) atomic_bool needs_doorbell; /* nobody is polling */
    atomic_bool is_leased;   /* if so, it looks at its rings again a while after the lease ends */
    atomic_bool unpark_flag; /* a parked ring has a packet: see link/shm/parking.c */

    atomic_bool thread_polls; /* the lease is its thread's, which has accepted an invitation */
    atomic_int inviter;       /* a peer asks its thread to poll: the CPU of that peer, plus one */
    _Alignas(LINE_PAIR) atomic_uint heartbeat; /* counts polls twice: odd during one */
    atomic_int cpu;                            /* where it last polled in vain */
};

enum queue_kind { QUEUE_FREE, QUEUE_CQ, QUEUE_SRQ };

/* How full a CQ or an SRQ is. The face keeps all but `kind`, `port` and `number`. */
struct queue_gauges {
    _Alignas(CACHE_LINE) uint8_t kind;
    uint8_t port;
    bool is_armed, has_failed;
    uint32_t number; /* from 1 */
    uint32_t entries, depth;
    uint32_t holes; /* among those: entries of destroyed QPs, which no poll will return */
    uint32_t pd;    /* these two are of an SRQ */
    bool is_xrc;
};

enum listed_kind { LISTED_FREE, LISTED_CONTEXT, LISTED_PD, LISTED_CM_ID };

#define LISTED_ON_ALL 0xff /* in place of a port: a CM id that listens on every device */

struct listed_address {
    struct wire_gid ip;
    uint16_t port, family;
};

/* See adapter/listings.h. */
struct listed_object {
    uint8_t kind, port;
    uint8_t state, qp_type; /* from here on, all but `number` is of a CM id */
    uint32_t number;        /* of a PD, or of an id's QP */
    uint16_t space;
    bool is_disconnected;
    struct listed_address local, remote;
};

/* A QP that has left the member that holds its number: see adapter/moves.c. Otherwise zeroes. */
struct qp_move {
    _Alignas(uint64_t) uint32_t count; /* of the process's moves, with this one */
    uint32_t member;
};

/* Addresses in the process: see link/shm/placing.h. Zeroes if it takes no delegated requests. */
#define PLACING_VARIANTS 2

struct placing_code {
    uint64_t start, end;
};

struct tables {
    uint64_t cookie; /* random */
    struct hca_key_cipher cipher;
    atomic_uint revocations;
    atomic_uint moves;
    bool is_card, is_mlx5;
    struct placing_code placing[PLACING_VARIANTS];

    /* How much of each array has ever been used. */
    _Alignas(LINE_PAIR) uint32_t blocks_used;
    uint32_t keys_used, queues_used, objects_used;

    struct shard_status shards[MAX_SHARDS];
    uint8_t block_places[FABRIC_BLOCKS];       /* where a block's QPs are, from 1; or 0 */
    uint16_t block_members[TABLES_MAX_BLOCKS]; /* by that place: the shard that holds it */
    struct hca_qp_shared qps[TABLES_MAX_NUMBERS];
    _Atomic struct qp_move qp_moves[TABLES_MAX_NUMBERS];
    struct hca_key keys[TABLES_MAX_KEYS];
    struct queue_gauges queues[TABLES_MAX_QUEUES];
    struct listed_object objects[TABLES_MAX_OBJECTS];
};

static inline uint32_t block_of_number(uint32_t number)
{
    return (number >> FABRIC_BLOCK_BITS) % FABRIC_BLOCKS;
}

/* The index in `qps` for a number, or -1 if the process does not hold its block. */
static inline int place_of_number(const struct tables *tables, uint32_t number)
{
    unsigned place = tables->block_places[block_of_number(number)] - 1U;

    return place < TABLES_MAX_BLOCKS ? (int)(place * FABRIC_BLOCK_SIZE + number % FABRIC_BLOCK_SIZE)
                                     : -1;
}

/* A ring: see link/shm/ring.h. All zeroes is empty. */
#define RING_SLOTS     256
#define RING_DATA_SIZE (256U << 10)

struct ring_slot {
    _Alignas(CACHE_LINE) _Atomic uint16_t sequence;
    uint8_t flags;
    uint8_t size; /* of what is used of `body` */
    uint16_t ack_target, packet_target;
    uint8_t body[CACHE_LINE - 8];
};

struct ring {
    _Alignas(LINE_PAIR) atomic_uint consumed;
    atomic_bool producer_waits;                    /* for room */
    _Alignas(LINE_PAIR) atomic_bool ack_is_coming; /* the producer holds one back */
    atomic_bool knows_flag;                        /* the producer has found the unpark_flag */
    atomic_bool is_parked;                         /* so the producer must set that flag */
    _Alignas(LINE_PAIR) struct ring_slot slots[RING_SLOTS];
    uint8_t data[RING_DATA_SIZE];
};

/* A spill: see link/shm/spill.h. It has room for two ACKs of every QP that a process can have. */
#define SPILL_SIZE (8U << 20)

struct spill {
    /* Bytes written in the high half, and read in the low: in one step both can return to 0. */
    _Alignas(LINE_PAIR) _Atomic uint64_t extent;
    uint8_t bytes[SPILL_SIZE];
};

/* A gate: see link/shm/gate.h. */
struct gate {
    _Alignas(LINE_PAIR) atomic_uint state;
    pid_t thread;
    uint32_t key, qpn;
    uint32_t mapped_length; /* of a copy by memcpy; otherwise 0 */
    struct iovec
        remote[2]; /* addresses in the owner, for the kernel: the body, and the last word */
};

/* The segment that two members share. The one that connected sends and copies by index 0. */
struct pair {
    struct gate gates[2];
    struct ring rings[2];
    atomic_bool needs_single_packets; /* either side injects faults, captures or is strict */
    uint64_t captures[2];             /* the identity of each side's capture file, or 0 */
    struct spill spills[2];
};

/* A message on the socket between two members. Those that are owed leave in this order. */
enum greeting_kind {
    GREETING_HELLO = 1,    /* with the tables, the doorbell and, from the caller, the pair */
    GREETING_SHARES_PAGES, /* with the page file */
    GREETING_CAN_COPY,
    GREETING_CANNOT_COPY,
    GREETING_SPILLED,
    GREETING_MOVED,      /* QPs of the sender's have gone to another member */
    GREETING_XRC_CLOSED, /* the last handle to a QP of the receiver's */
    GREETING_XRC_EVENT,
};

struct greeting {
    uint32_t kind;
    uint16_t member, shard;
    uint64_t pid_namespace;
    uint64_t cookie_address;
    uint32_t qpn, event; /* for XRC */
};

#define ASSERT_SIZE(type, size) _Static_assert(sizeof(struct type) == (size), #type " has changed")

ASSERT_SIZE(roster_entry, 16);
ASSERT_SIZE(node, 480);
ASSERT_SIZE(node_table, 8232 + FABRIC_MAX_NODES * 480);
ASSERT_SIZE(subnet_port, 504);
ASSERT_SIZE(subnet_link, 88 + 2 * 504);
ASSERT_SIZE(subnet_groups, 8 + SUBNET_GROUPS * 52 + SUBNET_JOINS * 16);
ASSERT_SIZE(subnet, 32 + (1 + SUBNET_PORTS) * 1096 + WIRE_FIRST_MLID + SUBNET_GROUPS * 32 +
                        sizeof(struct subnet_groups));
ASSERT_SIZE(port_counters, 296);
ASSERT_SIZE(board, 16 + BOARD_ENTRIES * (72 + MAX_FRAMES * 256));
ASSERT_SIZE(udp_seat, 1024);
ASSERT_SIZE(udp_table, 32 + UDP_MAX_SEATS * 1024);
ASSERT_SIZE(wire_path, 60);
ASSERT_SIZE(hca_qp_shared, 4 * CACHE_LINE);
_Static_assert(offsetof(struct hca_qp_shared, gauges) >= 3 * CACHE_LINE, "peers read that line");
ASSERT_SIZE(hca_key, 64);
ASSERT_SIZE(shard_status, 3 * LINE_PAIR);
ASSERT_SIZE(queue_gauges, CACHE_LINE);
ASSERT_SIZE(listed_object, 52);
ASSERT_SIZE(tables, 29312 + TABLES_MAX_NUMBERS * 264 + TABLES_MAX_KEYS * 64 +
                        TABLES_MAX_QUEUES * 64 + TABLES_MAX_OBJECTS * 52);
ASSERT_SIZE(ring_slot, CACHE_LINE);
ASSERT_SIZE(ring, 2 * LINE_PAIR + RING_SLOTS * CACHE_LINE + RING_DATA_SIZE);
ASSERT_SIZE(spill, LINE_PAIR + SPILL_SIZE);
ASSERT_SIZE(gate, LINE_PAIR);
ASSERT_SIZE(pair, 3 * LINE_PAIR + 2 * sizeof(struct ring) + 2 * sizeof(struct spill));
ASSERT_SIZE(greeting, 32);
_Static_assert(COUNTERS_SIZE <= RECORD_SIZE, "counters fit a record");
_Static_assert(FABRIC_MAX_MEMBERS <= 1 << CLAIM_CELL_SIZE_BITS, "a cell can name any member");
