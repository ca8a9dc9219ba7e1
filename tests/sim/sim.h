/*
 * A simulated fabric in virtual time. Everything in a schedule follows from its seed: the kind of
 * network and its faults, the programs, and the order in which adapters get to run.
 */
#pragma once

#include "base/random.h"
#include "mad/cm.h"

enum { NODES = 3, MAX_ENDS = 12, MAX_REQUESTS = 48, KEY_SLOTS = 256, PD = 5, SMALLEST_MTU = 256 };

/* What memory holds wherever nothing may land. No payload has this byte. */
#define BLANK 0xee

/* What became of a schedule, added up to show that the faults bite. */
#define TALLIES(X)                                                                                 \
    X(completions)                                                                                 \
    X(failed_requests)                                                                             \
    X(recalled_requests)                                                                           \
    X(retransmissions)                                                                             \
    X(direct_bytes) X(lent_packets) X(corrupt_packets) X(connections) X(rejections)

struct tally {
#define X(name) uint64_t name;
    TALLIES(X)
#undef X
};

struct node {
    struct hca hca;
    struct cm cm;
    struct port_counters counters;
    struct hca_key keys[KEY_SLOTS];
    uint32_t key_count, whole_key;
    atomic_uint revocations;
    atomic_bool polls;
    struct hca_route route;              /* how others reach it */
    struct hca_route shared_ways[NODES]; /* how it reaches others, if its QPs share windows */
    struct hca_congestion shares[NODES];
    uint64_t wakes_at;
    bool has_cm;
};

/* A buffer in up to three pieces, with gaps between them. */
struct buffer {
    struct hca_sge sges[3];
    unsigned count;
    uint32_t length;
};

struct request {
    struct hca_send send;
    struct buffer local, remote;
    struct hca_key *grant;  /* the peer's key for `remote`, while the peer keeps that open */
    struct hca_key *victim; /* the key that it binds or invalidates */
    uint64_t pattern;       /* names its payload */
    uint64_t original;      /* what an atomic must return */
    enum hca_status flaw;   /* how it may fail */
    bool must_fail, is_delivered;
};

/* A QP, its queues, and what the model knows of them. */
struct end {
    struct hca_qp qp;
    struct hca_qp_shared shared;
    struct node *node;
    struct end *peer;
    struct wire_path path;
    enum hca_qp_type type;
    bool is_gone;     /* reset or destroyed */
    bool is_doomed;   /* the program gave this connection a reason to fail */
    bool is_flushing; /* a request has failed */
    bool awaits_drain;
    uint32_t posted, completed;
    uint32_t wanted, receives_posted, receives_claimed, receives_completed;
    uint64_t word, final_word; /* the target of its atomics, and what they will leave there */
    uint32_t word_key;
    struct hca_receive receive; /* lent to the engine */
    struct request *requests;
    struct buffer *receives;
};

struct sim {
    uint64_t seed, now;
    struct random random;
    bool is_verbose;
    bool is_local; /* ways with runs, which lose nothing but fill up */
    bool is_harsh; /* faults may outlast the retries */
    bool never_predicts;
    uint64_t digest; /* of all that was sent, completed and counted */
    uint32_t max_length;
    uint8_t timeout;
    struct node nodes[NODES];
    struct end ends[MAX_ENDS];
    unsigned end_count;
    struct tally tally;
};

extern struct sim sim;

/* main.c */
_Noreturn void fail(const char *format, ...) PRINTF_LIKE(1, 2);
void trace(const char *format, ...) PRINTF_LIKE(1, 2);

#define REQUIRE(condition, ...) ((condition) ? (void)0 : fail(__VA_ARGS__))

#define DIGEST(...)                                                                                \
    (sim.digest = hash_numbers((uint64_t[]){sim.digest, __VA_ARGS__},                              \
                               1 + sizeof((uint64_t[]){__VA_ARGS__}) / sizeof(uint64_t)))

/* network.c */
void network_start(uint64_t storm, uint64_t longest_delay);
struct wire_path network_path(const struct node *from, const struct node *to);
struct cm_route network_route(const struct node *from, const struct node *to);
int network_transmit(struct hca_qp *qp, const struct wire_path *path,
                     const struct wire_packet *packet, const struct iovec *pieces, unsigned count);
bool network_is_in_transit(struct hca_qp *qp);
void network_send_cm(struct cm *cm, const struct cm_route *route, const struct wire_cm *message);
/* Lets time pass; with TIME_NEVER, until nothing is left to happen. */
void network_run(uint64_t duration);

/* node.c */
void node_start(struct node *node);
void node_change_way(struct node *node);
void node_stop(struct node *node);
void node_wake(struct node *node);
void node_serve(struct node *node);
struct end *node_find(const struct node *node, uint32_t qpn);
struct hca_key *node_add_key(struct node *node, enum hca_key_kind kind, uint64_t address,
                             uint64_t length, unsigned access);

/* buffers.c */
struct buffer buffer_new(uint32_t length, unsigned pieces, uint32_t key);
void buffer_fill(const struct buffer *buffer, uint64_t pattern);
void buffer_blank(const struct buffer *buffer);
bool buffer_holds(const struct buffer *buffer, uint32_t offset, uint32_t length, uint64_t pattern);
bool buffer_is_blank(const struct buffer *buffer);
/* Whether each byte is the pattern's, or blank. */
bool buffer_holds_part(const struct buffer *buffer, uint64_t pattern);
const uint8_t *pattern_bytes(uint64_t pattern);
void buffers_start(void);
/* Requires all memory to be blank, and frees every buffer. */
void buffers_finish(void);

/* model.c */
void model_complete(struct hca_qp *qp, const struct hca_completion *completion);
void model_event(struct hca_qp *qp, enum hca_event event);
void model_reuse_target(struct request *request);
void model_close_grant(struct end *end, struct request *request);
void model_forget(struct end *end);
void model_check_quiet(struct end *end);
void model_check_word(const struct end *end);

/* The two kinds of schedule. */
void run_transfers(void);
void run_handshakes(void);

static inline uint32_t below(uint32_t limit)
{
    return random_below(&sim.random, limit);
}

static inline bool one_in(uint32_t count)
{
    return below(count) == 0;
}

static inline struct end *end_of(struct hca_qp *qp)
{
    return container_of(qp, struct end, qp);
}

static inline uint32_t qpn_of(const struct end *end)
{
    return 0x10 + (end - sim.ends);
}

static inline bool is_reliable(const struct end *end)
{
    return end->type != HCA_UC && end->type != HCA_UD;
}

static inline bool takes_receive(const struct request *request)
{
    return request->send.operation == HCA_SEND || (request->send.flags & HCA_WITH_IMMEDIATE);
}

static inline void injected_status(struct end *end)
{
    end->is_doomed = end->peer->is_doomed = true;
}
