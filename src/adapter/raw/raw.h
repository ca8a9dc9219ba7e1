/*
 * Raw packet QPs, which send and receive whole Ethernet frames. A RoCE fabric is one segment for
 * them: a frame goes to each process that has a steering rule, as a datagram to a group that those
 * have joined, and onto the sender's tap. Each process then steers by its own rules.
 *
 * One rule may lead to the queues of many threads, so the first raw QP unites the shards. All of
 * these functions need the one lock that there is then.
 */
#pragma once

#include "adapter/adapter.h"
#include "ethernet/flow.h"

/* In a fabric a frame is the payload of a datagram for this number, which no QP has. */
#define FRAME_QPN 2

/* The face fills in all but the last two, and points its shard_qp's `raw` here. */
struct raw_qp {
    struct shard_qp *qp;
    uint32_t domain; /* a frame does not return to the domain that sent it */
    bool strips_vlan, keeps_fcs;

    /* For receive-side scaling: the QPs that take its frames. Their count is a power of two. */
    struct raw_qp *const *queues;
    uint32_t queue_count, hashed_fields;
    uint8_t hash_key[FLOW_HASH_KEY_SIZE];

    uint32_t kilobits_per_second, burst_bytes; /* 0 for no limit, and for the usual burst */

    uint64_t next_frame_at;
    uint64_t last_arrival; /* so that two rules do not give it one frame twice */
};

struct raw_counts {
    uint64_t frames, bytes;
};

/* Ranks, beside the priorities from 0 to UINT16_MAX. */
enum { RAW_SNIFFER = -1, RAW_DEFAULT = UINT16_MAX + 1 };

/* A frame goes to all the matching rules of the lowest rank that has one which does not pass it on.
 */
struct raw_rule {
    struct list node;
    struct flow_pattern pattern;
    int rank;
    bool passes_on, drops;
    uint32_t tag;
    struct raw_qp *target;
    struct raw_counts *counts; /* or NULL */
};

/* What an adapter has while it has raw QPs. */
struct raw_segment {
    unsigned qp_count;
    struct list rules; /* by rank */
    int group_token;
    uint64_t arrivals;
    struct link *tap; /* or NULL */
};

extern const struct wire_gid raw_group;

/* segment.c */

/* Count one raw QP more or less. The first opens the tap, and returns 0 or a negative errno. */
int raw_enter(struct adapter *adapter);
void raw_leave(struct adapter *adapter);

/* For hca_link.transmit_frame. */
int raw_transmit(struct hca_qp *qp, const struct hca_send *send, uint32_t offset, uint8_t *frame,
                 size_t size);

/* steering.c */

/* Adding returns 0 or a negative errno. Removing is harmless if the rule is on no list. */
int raw_add_rule(struct adapter *adapter, struct raw_rule *rule);
void raw_remove_rule(struct adapter *adapter, struct raw_rule *rule);
void raw_remove_rules_of(struct adapter *adapter, const struct raw_qp *target);

void raw_arrive_from_member(struct shard *shard, struct shm_peer *peer,
                            const struct wire_packet *packet);

/* For adapter_face.receive_frame. */
void raw_arrive_from_tap(struct adapter *adapter, const uint8_t *frame, size_t size);
