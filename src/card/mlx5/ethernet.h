/*
 * The network interface. An SQ sends frames, through a TIS. A frame that arrives goes through the
 * flow tables to TIRs, and each of those picks an RQ: its own, or one of an RQT by a hash.
 */
#pragma once

#include "card/mlx5/events.h"
#include "ethernet/flow.h"

enum {
    CX5_LOG_MAX_SPREAD = 9, /* RQs in an RQT */
    CX5_LOG_MAX_FLOW_TABLE = 24,
    CX5_LOG_MAX_DESTINATIONS = 5,
    CX5_FROM_DOMAIN = 1 << 24, /* as a frame's sender: an SQ, plus its transport domain */
};

/* What an entry can match, as capabilities have it: of the outer headers, all but a second tag. */
#define CX5_FLOW_FIELDS 0xff0ffe00

/* An SQ or an RQ. */
struct cx5_frame_queue {
    struct cx5_object object;
    struct fw_work_queue shape;
    struct cx5_buffer buffer;
    struct cx5_cq *cq;
    uint16_t taken;

    uint16_t posted; /* these are an SQ's */
    uint32_t sender; /* 0 if it has no TIS, and so cannot send */
    struct list node;
};

/* A frame on its way to an RQ. */
struct cx5_arrival {
    const struct wire_frame *frame;
    const uint8_t *bytes;
    size_t size;
    uint32_t sender, tag;
    struct flow_fields fields;
};

/* In the context of an RQ. */
enum { CX5_RQ_KEEPS_VLAN = FW_FIELD(0x03, 1), CX5_RQ_COUNTERS = FW_FIELD(0x60, 8) };

/* frame_queues.c */

fw_handler cx5_create_tis, cx5_create_sq, cx5_create_rq, cx5_modify_frame_queue;

static inline enum fw_queue_state cx5_state_of(const struct cx5_frame_queue *queue)
{
    return fw_get(queue->object.context, FW_QUEUE_STATE);
}

/* Completes an entry. One that fails, with cx5_diagnose()'s reason, fails the queue too. */
void cx5_complete_frame(struct cx5_frame_queue *queue, struct hca_completion completion,
                        struct mlx5_completion *facts);

/* Fails the queue with an event, for cx5_diagnose()'s reason. */
void cx5_break_queue(struct cx5_frame_queue *queue);

/* counters.c */

fw_handler cx5_create_counters, cx5_query_counters, cx5_create_flow_counter,
    cx5_query_flow_counters;
void cx5_count_flow(const struct cx5 *card, uint32_t number, size_t size);

/* Counts a frame for which the RQ had no receive. */
void cx5_count_miss(const struct cx5_frame_queue *queue);

/* frames_out.c. The first returns false if the UAR has no such SQ. */
bool cx5_ring_sq(struct cx5 *card, uint32_t uar, uint32_t number);
void cx5_run_sqs(struct cx5 *card);

/* flow_tables.c */
fw_handler cx5_create_flow_table, cx5_modify_flow_table, cx5_set_root_table, cx5_destroy_flow_table,
    cx5_create_flow_group, cx5_destroy_flow_group, cx5_set_flow_entry, cx5_delete_flow_entry;
void cx5_steer(struct cx5 *card, const struct wire_frame *frame, const uint8_t *bytes, size_t size,
               uint32_t sender);

/* receivers.c */
fw_handler cx5_create_tir, cx5_modify_tir, cx5_create_rqt, cx5_modify_rqt;
void cx5_hand_to_tir(struct cx5 *card, uint32_t number, const struct cx5_arrival *arrival);

/* frames_in.c. `facts` has the hash. */
void cx5_flush_rq(struct cx5_frame_queue *rq);
void cx5_place_frame(struct cx5_frame_queue *rq, const struct cx5_arrival *arrival,
                     struct mlx5_frame_facts facts);
