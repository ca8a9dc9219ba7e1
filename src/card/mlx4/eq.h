/* Event queues, and the interrupts that they raise. */
#pragma once

#include "card/mlx4/command.h"

#define EQ_CONTEXT_SIZE 64

enum event_type {
    EVENT_COMPLETION = 0x00,
    EVENT_ESTABLISHED = 0x02,
    EVENT_DRAINED = 0x03,
    EVENT_CQ_ERROR = 0x04,
    EVENT_QP_FATAL = 0x05,
    EVENT_PORT_CHANGE = 0x09,
    EVENT_COMMAND = 0x0a,
    EVENT_EQ_OVERFLOW = 0x0f,
    EVENT_INVALID_REQUEST = 0x10,
    EVENT_ACCESS_VIOLATION = 0x11,
    EVENT_SRQ_FATAL = 0x12,
    EVENT_LAST_WQE = 0x13,
    EVENT_SRQ_LIMIT = 0x14,
    EVENT_PORT_MANAGEMENT = 0x1d,
    EVENT_TYPES = 64,
};

enum cq_error { CQ_OVERRUN = 1, CQ_ACCESS_VIOLATION = 2 };

struct events {
    uint16_t routes[EVENT_TYPES]; /* the EQ for each type, or 0 for none */
    uint32_t asserting;           /* how many EQs assert INTx */
    uint32_t awaited;             /* how many have not been armed again since INTx was cleared */
};

command_handler eq_create, eq_query, eq_destroy, eq_map_events;

void eq_doorbell(struct card *card, uint32_t number, uint32_t value);
void eq_clear_line(struct card *card);

/* An event about a QP or an SRQ. */
void eq_report(struct card *card, enum event_type type, uint32_t number);
void eq_report_completion(struct card *card, uint32_t eq, uint32_t cq);
void eq_report_cq_error(struct card *card, uint32_t cq, enum cq_error error);
void eq_report_command(struct card *card, uint16_t token, enum status status, uint64_t result);
void eq_report_port(struct card *card, bool up);

/* `data` is what follows the port's number in the entry. */
enum { PORT_MANAGEMENT_DATA_SIZE = 20 };
void eq_report_port_management(struct card *card, uint8_t subtype,
                               const uint8_t data[PORT_MANAGEMENT_DATA_SIZE]);
