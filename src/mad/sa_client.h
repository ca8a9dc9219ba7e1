/* Asks the subnet's administrator for one record at a time, from QP1, and asks again if need be. */
#pragma once

#include "mad/gsi.h"
#include "wire/sa.h"

/* The caller sets all before `node`. */
struct sa_query {
    const struct port *port;
    uint8_t method;
    uint16_t attribute;
    uint64_t components;
    uint8_t record[WIRE_PATH_RECORD_SIZE];
    uint64_t patience;
    /* With NULL, `error` is -ETIMEDOUT, or -EINVAL for a refusal. May free the query. */
    void (*done)(struct sa_query *query, const uint8_t *record, int error);

    struct list node;
    uint64_t transaction;
    uint64_t gives_up_at, next_try; /* 0 until the next sa_advance() */
    uint16_t status;                /* of the answer */
};

struct sa_client {
    struct mad_agent agent;
    struct gsi *gsi;
    uint64_t next_transaction;
    struct list queries;
};

/* The member's number leads the answers here. */
void sa_client_init(struct sa_client *client, struct gsi *gsi, int member);

/* Call sa_advance() soon afterwards. A query without `done` is sent once, and not kept. */
void sa_ask(struct sa_client *client, struct sa_query *query);

/* Harmless on a query that is done. */
static inline void sa_cancel(struct sa_query *query)
{
    list_remove(&query->node);
}

/* Returns when it is next needed, or TIME_NEVER. */
uint64_t sa_advance(struct sa_client *client, uint64_t now);
