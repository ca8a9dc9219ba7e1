/* A card in a small machine: what its guest can do to it (guest.c), and a driver (driver.c). */
#pragma once

#include "fuzz.h"

#include "card/mlx4/card.h"

enum guest_step {
    STEP_SEND,
    STEP_RECEIVE,
    STEP_FRAME,
    STEP_MEMORY,
    STEP_REGISTER,
    STEP_UPSET, /* one of a few commands that pull something from under the queues */
    STEP_TIME,
    STEP_CABLE,
    STEP_COMMAND,
    GUEST_STEPS,
};

/* In a send's step, and in a command's. */
enum { WITHOUT_DOORBELL = 1, WITH_WRONG_OWNER = 2 };
enum { WITH_EVENT = 0x10 };

/* The QPs, from FIRST_QPN on. RC_A and RC_B are a pair, RC_WIRE's peer is beyond the cable. */
enum { RC_A, RC_B, GSI, UC, UD, ETHERNET, RC_SRQ, RC_WIRE, RSS, QPS };
enum { FIRST_QPN = 0x40, EQ = 4, CQ = 4, SMALL_CQ = 5, SRQ = 4, UAR = 128 };

/* MPT indexes. */
enum { PHYSICAL_MPT = 0x100, PAGED_MPT, FAST_MPT, WINDOW_MPT };

/* The guest's memory, by bus address. A stub that ends within a page follows RAM, and then ROM. */
enum {
    PAGE = 4096,
    INBOX = 0,
    OUTBOX = 1 * PAGE,
    RECORDS = 2 * PAGE, /* 8 bytes for each QP or its SRQ, then for the CQs */
    EQ_BUFFER = 3 * PAGE,
    CQ_BUFFERS = 4 * PAGE,
    SRQ_BUFFER = 7 * PAGE,
    QP_BUFFERS = 8 * PAGE,
    ICM = 16 * PAGE,
    DATA = 32 * PAGE,
    RAM_SIZE = 64 * PAGE,
    STUB_SIZE = 1000,
    ROM = RAM_SIZE + 2 * PAGE,
};

/* Every queue has this shape. */
enum { STRIDE = 64, LOG_SENDS = 5, LOG_RECEIVES = 4 };

struct guest {
    struct card *card;
    uint8_t *ram;
    unsigned frames_out;
    uint8_t status; /* of the last command */
    uint64_t result;
};

extern struct guest guest;

/* `ram` is the caller's to give to the card. With NULL, the card has RAM, stub and ROM. */
void guest_prepare(uint8_t *ram);
void guest_start(void);
void guest_step(enum guest_step kind, struct input *input);
void guest_finish(void);

/* Makes the card an InfiniBand one, on the fabric in a directory. Call before guest_prepare(). */
void guest_choose_subnet(const char *fabric);

/* Until the end of this input. */
void guest_make_strict(void);

/* Lets the card work, as its server does after each message. */
void guest_run_card(void);

/* The driver plays steps, so that what it does can be a seed. */
void driver_command(enum opcode opcode, uint8_t variant, uint32_t modifier, uint64_t parameter,
                    const uint8_t *mailbox, size_t size);
void driver_boot(void);
void driver_open(void);
void driver_create_qp(unsigned qp);
void driver_bring_up(void);

void driver_write_register(uint8_t region, uint32_t offset, uint32_t value);
void driver_write_memory(uint32_t address, uint64_t value, unsigned size);
void driver_receive(unsigned qp);

/* A WQE is begun, given its segments, and played as STEP_SEND. */
void driver_begin_wqe(unsigned qp, uint8_t opcode, unsigned segment_bytes, uint8_t flags,
                      uint32_t immediate);
void driver_put_pointer(unsigned mpt, uint64_t address, uint32_t length);
void driver_send(unsigned qp, uint32_t length);

/* The entries of a CQ that tell of success. */
unsigned driver_successes(unsigned cq);

extern const uint8_t our_mac[WIRE_MAC_SIZE], their_mac[WIRE_MAC_SIZE], group_mac[WIRE_MAC_SIZE];
extern const struct wire_gid our_gid, their_gid, group_gid;
