/* The objects that commands make. The card picks their numbers. */
#pragma once

#include "base/list.h"
#include "mlx5/queues.h"

struct cx5;

/* They are destroyed in this order, so an object may point only at one of a later kind. */
enum cx5_kind {
    CX5_QP,
    CX5_SQ,
    CX5_RQ,
    CX5_SRQ,
    CX5_CQ,
    CX5_EQ,
    CX5_KEY,
    CX5_TIR,
    CX5_RQT,
    CX5_TIS,
    CX5_FLOW_GROUP,
    CX5_FLOW_TABLE,
    CX5_FLOW_COUNTER,
    CX5_COUNTERS,
    CX5_DOMAIN,
    CX5_XRCD,
    CX5_PD,
    CX5_UAR,
    CX5_KINDS,
};

enum {
    CX5_LOG_MAX_OBJECTS = 16, /* of most kinds */
    CX5_LOG_MAX_KEYS = 20,
    CX5_MAX_EQS = 128,
    CX5_UARS = 8192, /* as pages of the BAR, whose first ones hold registers */
};

/* Every object starts with this. */
struct cx5_object {
    struct cx5 *card;
    enum cx5_kind kind;
    uint32_t number;
    uint32_t users;
    const struct cx5_class *class;
    uint8_t context[FW_LONG_CONTEXT_SIZE]; /* as the commands so far have left it */
};

struct cx5_class {
    size_t size;
    uint16_t context_at, context_size; /* in the commands that make it and query it */

    /* Each may be NULL. The first must cope with an object that is only partly made. */
    void (*end)(struct cx5_object *object);
    void (*report)(const struct cx5_object *object, uint8_t *context); /* what changes by itself */
};

struct cx5_table {
    struct cx5_object **objects; /* NULL until there is one */
    uint32_t count, next;
};

/* A queue's memory in the guest. */
struct cx5_buffer {
    struct fw_placement placement;
    uint64_t *pages;
};

/* Returns NULL if there is none. */
void *cx5_find(const struct cx5 *card, enum cx5_kind kind, uint32_t number);

/* Walks the objects of a kind, from a cursor of 0. NULL after the last. */
void *cx5_next(const struct cx5 *card, enum cx5_kind kind, uint32_t *cursor);

/* These return NULL or false once they have refused the command. */

void *cx5_need(struct fw_command *command, enum cx5_kind kind, uint32_t number);

/* Makes a zeroed object with the command's context, and answers with its number. */
void *cx5_new(struct fw_command *command, enum cx5_kind kind, const struct cx5_class *class);

/* Deletes a new object, for lack of memory. */
bool cx5_give_up(struct fw_command *command, struct cx5_object *object);

void cx5_delete(struct cx5_object *object);
void cx5_delete_all(struct cx5 *card);

/* These take NULL too. */
void *cx5_hold(void *object);
void cx5_release(void *object);

/* For any kind, which is their service's detail. The first makes one that is only a number. */
fw_handler cx5_allocate, cx5_query, cx5_destroy;

/* buffer.c */

/* Takes the command's list of pages. Returns false if memory is short. */
bool cx5_buffer_init(struct cx5_buffer *buffer, const struct fw_placement *placement,
                     const struct fw_command *command);

/* The rest return NULL or false after cx5_diagnose(). */

/* For an aligned part of 64 bytes at most, which cannot cross a page. */
uint8_t *cx5_buffer_at(struct cx5 *card, const struct cx5_buffer *buffer, uint64_t position,
                       uint32_t size, bool writing);
bool cx5_buffer_read(struct cx5 *card, const struct cx5_buffer *buffer, uint64_t position,
                     uint8_t *to, uint32_t size);
bool cx5_read_record(struct cx5 *card, const struct cx5_buffer *buffer, unsigned word,
                     uint32_t *value);
uint8_t *cx5_dma_at(struct cx5 *card, uint64_t address, uint32_t size, bool writing);

struct mlx5_send_place;

/* Copies the next entry of a send queue of `count` blocks, which starts at `start`. */
bool cx5_fetch_entry(struct cx5 *card, const struct cx5_buffer *buffer, uint64_t start,
                     uint32_t count, const struct mlx5_send_place *place, uint8_t *entry);
