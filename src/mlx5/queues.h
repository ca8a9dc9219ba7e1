/* The contexts of queues other than QPs. A decoder returns false if it has refused the command. */
#pragma once

#include "mlx5/capabilities.h"

enum {
    FW_CONTEXT_AT = FW_BYTE(0x80), /* of an EQ, a CQ, a key or an XRC SRQ */
    FW_CONTEXT_SIZE = FW_BYTE(0x200),
    FW_LONG_CONTEXT_AT = FW_BYTE(0x100), /* of an RMP, and of Ethernet's objects */
    FW_LONG_CONTEXT_SIZE = FW_BYTE(0x780),
    FW_LOG_PAGE = 12,
};

/*
 * Where a queue's entries are, and its doorbell record. A driver's list of pages ends the command.
 * A program names two umems instead, and then `offset` and `record` count from their starts.
 */
struct fw_placement {
    uint64_t size, offset; /* the latter in the first page */
    uint32_t page_count;
    uint8_t log_page_size;
    uint64_t record;
    uint32_t umem, record_umem;
};

/* From a context's fields: the log of the page's size less 12, and an offset in 64ths of a page. */
bool fw_place(struct fw_command *command, struct fw_placement *placement, uint64_t size,
              unsigned log_pages, unsigned quanta, uint64_t record);

/* Fields of a command. Linux sets the two flags for a program, so only a driver's count. */
struct fw_umem_fields {
    unsigned is_valid, number, offset, record_is_valid, record_number;
};

/* Completes a placement that fw_place() has begun. */
bool fw_place_in_umems(struct fw_command *command, struct fw_placement *placement,
                       const struct fw_umem_fields *fields);

/* Fields of both an EQ's context and a CQ's. */
enum {
    FW_RING_STATUS = FW_FIELD(0x00, 4),
    FW_RING_CONSUMED = FW_FIELD(0x148, 24),
    FW_RING_PRODUCED = FW_FIELD(0x168, 24),
    FW_CQ_PERIOD = FW_FIELD(0x84, 12), /* in microseconds */
    FW_CQ_MOST = FW_FIELD(0x90, 16),   /* entries for one event */
};

/* An EQ or a CQ. */
struct fw_ring {
    struct fw_placement placement;
    uint32_t count, stride, uar;
    uint32_t notifies; /* a CQ's EQ, or an EQ's vector */
    bool ignores_overrun;
};

bool fw_eq_decode(struct fw_command *command, struct fw_ring *eq);
bool fw_cq_decode(struct fw_command *command, struct fw_ring *cq);

/* The work queue of an RMP, an RQ or an SQ; or an XRC SRQ. */
struct fw_work_queue {
    struct fw_placement placement;
    uint32_t count, stride, pd, uar;
    uint32_t cq, user_index; /* an RMP has neither */
    uint32_t xrcd;
    uint16_t limit;
    bool is_cyclic;
};

/* In their contexts. */
enum {
    FW_QUEUE_STATE = FW_FIELD(0x08, 4),
    FW_RMP_LIMIT = FW_FIELD(0x1b0, 16),
    FW_XRC_SRQ_LIMIT = FW_FIELD(0xe0, 16),
};

enum fw_queue_state { FW_QUEUE_RESET = 0, FW_QUEUE_READY = 1, FW_QUEUE_FAILED = 3 };

bool fw_rmp_decode(struct fw_command *command, struct fw_work_queue *queue);
bool fw_any_rmp_decode(struct fw_command *command, struct fw_work_queue *queue); /* also cyclic */
bool fw_xrc_srq_decode(struct fw_command *command, struct fw_work_queue *queue);
bool fw_rq_decode(struct fw_command *command, struct fw_work_queue *queue);
bool fw_sq_decode(struct fw_command *command, struct fw_work_queue *queue);
