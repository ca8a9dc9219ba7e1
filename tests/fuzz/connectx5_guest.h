/*
 * A ConnectX-5 in a small machine, and a driver for it. The driver has its own numbers for fields,
 * so that a wrong one in the card shows.
 */
#pragma once

#include "fuzz.h"

enum guest_step {
    STEP_SEND,
    STEP_RECEIVE,
    STEP_FRAME,
    STEP_MEMORY,
    STEP_REGISTER,
    STEP_TIME,
    STEP_COMMAND,
    STEP_BRING_UP, /* all the commands that make the objects below */
    GUEST_STEPS,
};

/* The first six are QPs. RC_A and RC_B are a pair, as are the XRC ones; RC_SRQ talks to itself. */
enum queue { RC_A, RC_B, UD, RC_SRQ, XRC_OUT, XRC_IN, SQ, RQ, SRQ, XRC_SRQ, QUEUES };

/* The card counts from these. */
enum { UAR = 0x10, PD = 1, EQ = 1, CQ = 1, SMALL_CQ = 2, FIRST_QPN = 0x100, QKEY = 0x1111 };
enum { BUS_KEY = 0x1000, FAST_KEY = 0x1100, WINDOW_KEY = 0x1200 };

/* The guest's memory, by bus address. A page of ROM follows a hole. */
enum {
    PAGE = 4096,
    COMMANDS = 0,
    INBOXES = 1 * PAGE,
    OUTBOXES = 5 * PAGE,
    RECORDS = 9 * PAGE, /* 8 bytes for each queue, and then for each CQ */
    EQ_BUFFER = 10 * PAGE,
    CQ_BUFFERS = 11 * PAGE,
    QUEUE_BUFFERS = 13 * PAGE,
    DATA = 24 * PAGE,
    RAM_SIZE = 40 * PAGE,
    HOLE = RAM_SIZE,
    ROM = HOLE + PAGE,
};

enum { BLOCK = 64, LOG_QUEUE = 4, LOG_CQ = 6, LOG_SMALL_CQ = 1, FIRST_UAR_AT = UAR * PAGE };

/* In a send's step: the entry keeps the index and the queue's number that it was given. */
enum { AS_GIVEN = 1 };

struct guest {
    uint8_t *ram;
    uint8_t delivery, status; /* of the last command */
    uint8_t answer[2 * PAGE];
    unsigned frames_out;
};

extern struct guest guest;
extern const uint8_t our_mac[6], our_gid[16];

uint32_t queue_number(enum queue queue);

/* A value for the bits of a command from `place` on. */
struct field {
    uint16_t place;
    uint8_t width;
    uint64_t value;
};

/* These play steps, so that what they do can be a seed. A list of fields ends with zeroes. */

void try_command(uint16_t opcode, uint16_t size, const struct field *fields);
#define TRY(opcode, size, ...) try_command(opcode, size, (struct field[]){__VA_ARGS__, {0}})
#define DO(...)                (TRY(__VA_ARGS__), EXPECT(!guest.delivery && !guest.status))
#define NUMBER(number)         ((struct field){0x48, 24, number})
#define VARIANT(number)        ((struct field){0x30, 16, number})

void write_register(uint32_t offset, uint32_t value);
void write_memory(uint32_t address, const void *bytes, size_t size);

/* connectx5_driver.c */

void driver_connect(void); /* as far as the first command */
void driver_bring_up(void);

/* Takes a QP from RESET to RTS. */
void driver_start_qp(enum queue queue, enum queue peer);
