/* Event queues and completion queues. */
#pragma once

#include "card/mlx5/inside.h"
#include "wire/mlx5/completion.h"

enum cx5_event {
    CX5_EVENT_COMPLETION = 0x00,
    CX5_EVENT_ESTABLISHED = 0x02,
    CX5_EVENT_DRAINED = 0x03,
    CX5_EVENT_CQ_ERROR = 0x04,
    CX5_EVENT_QUEUE_FATAL = 0x05,
    CX5_EVENT_PORT = 0x09,
    CX5_EVENT_COMMANDS = 0x0a,
    CX5_EVENT_PAGES = 0x0b,
    CX5_EVENT_INVALID_REQUEST = 0x10,
    CX5_EVENT_ACCESS_VIOLATION = 0x11,
    CX5_EVENT_SRQ_FATAL = 0x12,
    CX5_EVENT_LAST_RECEIVE = 0x13,
    CX5_EVENT_SRQ_LIMIT = 0x14,
};

enum { CX5_EVENT_WORDS = 7 };

struct cx5_cq {
    struct cx5_object object;
    struct fw_ring ring;
    struct cx5_buffer buffer;
    uint32_t produced;
    uint32_t solicited_end; /* one past the last entry that was solicited, or failed */
    enum hca_arming arming;
    bool is_broken;

    struct list node;  /* among the moderated ones */
    uint32_t withheld; /* entries whose event waits */
    uint64_t due;
};

/* eq.c */

fw_handler cx5_create_eq;
void cx5_ring_eq(struct cx5 *card, uint32_t uar, uint32_t value, bool arms);

/* Whether some EQ has asked for such events. */
bool cx5_is_heard(const struct cx5 *card, enum cx5_event event);

void cx5_report(struct cx5 *card, enum cx5_event event, uint8_t subtype,
                const uint32_t words[CX5_EVENT_WORDS]);
void cx5_report_queue(const struct cx5_object *queue, enum cx5_event event);
void cx5_report_completion(const struct cx5_cq *cq);

/* For struct chassis_ops. */
void cx5_report_link(struct chassis *chassis, bool is_up);
void cx5_report_subnet(struct chassis *chassis, enum port_event event);

/* cq.c */

fw_handler cx5_create_cq, cx5_modify_cq;
void cx5_ring_cq(struct cx5 *card, uint32_t uar, uint32_t request, uint32_t number);

/*
 * Logs a queue's completion, adds it, and raises the event if that is due. `why` goes with a
 * syndrome. Returns false if the entry is lost.
 */
bool cx5_complete(struct cx5_cq *cq, const struct cx5_object *queue, enum hca_status status,
                  struct mlx5_completion *completion, const char *why);

/* Raises the events whose period has ended. Returns when to call again, or TIME_NEVER. */
uint64_t cx5_run_moderation(struct cx5 *card, uint64_t now);
