/*
 * Fault rules: their syntax, and when each strikes. A rule is KIND[=VALUE] and then conditions, all
 * joined by commas; semicolons or spaces separate rules. docs/debugging.md is the reference.
 */
#pragma once

#include "base/settings.h"
#include "wire/address.h"

#define FAULT_MAX_RULES    64
#define FAULT_PROBLEM_SIZE 512

enum fault_kind {
    /* Faults of packets. */
    FAULT_DROP,
    FAULT_DUPLICATE,
    FAULT_REORDER,
    FAULT_CORRUPT,
    FAULT_DELAY,
    FAULT_RATE,
    FAULT_PARTITION,
    /* Events. */
    FAULT_PORT_DOWN,
    FAULT_PORT_UP,
    FAULT_QP_FATAL,
    FAULT_CQ_FATAL,
    FAULT_SRQ_FATAL,
    FAULT_DEVICE_FATAL,
    FAULT_DEVICE_REMOVAL,
    FAULT_DEVICE_RETURN,
    FAULT_ADDRESS_CHANGE,
    /* The rest. */
    FAULT_ERROR, /* of a request */
    FAULT_FAIL,  /* of a call */
    FAULT_CLEAR,
};

enum fault_operation {
    FAULT_ANY_OPERATION,
    FAULT_ON_SEND,
    FAULT_ON_WRITE,
    FAULT_ON_READ,
    FAULT_ON_ATOMIC,
    FAULT_ON_ACK,
    FAULT_ON_RESPONSE,
    FAULT_ON_CM,
};

/* The verbs that a rule can make fail. */
#define FAULT_VERBS(X)                                                                             \
    X(open_device)                                                                                 \
    X(alloc_pd)                                                                                    \
    X(reg_mr)                                                                                      \
    X(dereg_mr)                                                                                    \
    X(alloc_mw)                                                                                    \
    X(create_comp_channel)                                                                         \
    X(create_cq)                                                                                   \
    X(create_srq)                                                                                  \
    X(create_qp)                                                                                   \
    X(modify_qp)                                                                                   \
    X(destroy_qp)                                                                                  \
    X(create_ah)                                                                                   \
    X(post_send)                                                                                   \
    X(post_recv)                                                                                   \
    X(post_srq_recv)                                                                               \
    X(poll_cq)                                                                                     \
    X(req_notify_cq)

enum fault_verb {
#define X(name) VERB_##name,
    FAULT_VERBS(X)
#undef X
};

struct fault_rule {
    enum fault_kind kind;
    unsigned choice; /* an enum hca_status less one, or an enum fault_verb */
    int error;       /* of a call that fails */
    uint64_t delay;
    double byte_time;    /* of a rate, in nanoseconds */
    uint64_t busy_until; /* when what that has let pass will have left */
    /* One side of a partition. With none of these, each process is alone. */
    uint32_t side_process;
    char side_node[NODE_NAME_SIZE];
    struct wire_gid side_address;
    uint32_t side_device; /* the owner's to set: the one here that has the address, from 1 */

    /* What it applies to; 0 is anything. `device` counts from 1. */
    uint32_t qpn, process, device;
    char node[NODE_NAME_SIZE];
    enum fault_operation operation;

    /* When: from the nth occasion, on every so many, by chance, and at most `count` times. */
    uint64_t nth, every, count;
    double chance;
    uint64_t occasions, strikes;
};

struct fault_rules {
    uint64_t seed;
    unsigned count;
    struct fault_rule rules[FAULT_MAX_RULES];
};

/* A packet, request or call. */
struct fault_occasion {
    uint32_t qpn, peer_qpn; /* 0 if there is none */
    uint32_t device;        /* from 0 */
    enum fault_operation operation;
};

/* Appends the rules in `text`. If one is bad, returns false, and says where and why. */
bool fault_rules_parse(struct fault_rules *rules, const char *text,
                       char problem[FAULT_PROBLEM_SIZE]);

/* Whether an occasion meets a rule's conditions. The process and the node are the caller's to
 * compare. */
bool fault_applies(const struct fault_rule *rule, const struct fault_occasion *occasion);

/* Counts an occasion that applies. The answer depends on the seed and the count alone. */
bool fault_strikes(const struct fault_rules *rules, struct fault_rule *rule);

const char *fault_kind_name(enum fault_kind kind);
const char *fault_verb_name(enum fault_verb verb);

static inline bool fault_is_event(enum fault_kind kind)
{
    return kind >= FAULT_PORT_DOWN && kind <= FAULT_ADDRESS_CHANGE;
}
