/*
 * One agent's exchanges with others, as Linux's mad.c and mad_rmpp.c keep them. A request is sent
 * again until its response comes or its retries run out. A response that nothing waits for is
 * dropped. With RMPP, a long message travels in segments.
 */
#pragma once

#include "base/list.h"
#include "wire/address.h"
#include "wire/rmpp.h"

#define MAD_MAX_MESSAGE  (64U << 20)
#define MAD_RECEIPT_SIZE 88

/* The other end. Its path's P_Key is the one that our port uses. */
struct mad_address {
    struct wire_path path;
    uint32_t qpn;
};

struct mad_message {
    struct list node;
    struct mad_address address;
    uint64_t timeout; /* for each try; 0 if no response is expected */
    uint32_t retries;
    uint8_t receipt[MAD_RECEIPT_SIZE]; /* the sender's own, for when the message comes back */
    uint8_t agent;                     /* the owner's, to tell its exchanges apart */
    bool has_timed_out;

    uint64_t deadline;
    uint32_t segments; /* 0 without RMPP, or while the last has yet to come */
    uint32_t acknowledged, sent, window;

    size_t size, room;
    uint8_t bytes[]; /* all headers once, and then all data */
};

struct mad_exchange {
    /* Neither may call back into the exchange. */
    void (*transmit)(struct mad_exchange *exchange, const struct mad_address *to,
                     const uint8_t mad[WIRE_MAD_SIZE]);
    /* Takes over a message that has arrived, or one of ours that has timed out. */
    void (*deliver)(struct mad_exchange *exchange, struct mad_message *message);
    bool does_rmpp; /* otherwise segments pass as they are */

    struct list sending, assembling;
    unsigned assembly_count;
};

/* Zeroed, with room for a whole datagram at least; or NULL. It ends with free(). */
struct mad_message *mad_message_create(size_t size);

/* Adds bytes to a message that is on no list, and may move it. False if there is no room. */
bool mad_message_append(struct mad_message **message, const void *bytes, size_t size);

/* The owner sets the first three fields. */
void mad_exchange_init(struct mad_exchange *exchange);
void mad_exchange_end(struct mad_exchange *exchange);

/* Takes over the message. Returns 0, or -EINVAL if it is too long or its like is under way. */
int mad_exchange_send(struct mad_exchange *exchange, struct mad_message *message, uint64_t now);

/* Returns false if the datagram is bad, or nothing waits for it. */
bool mad_exchange_receive(struct mad_exchange *exchange, const struct mad_address *from,
                          const uint8_t mad[WIRE_MAD_SIZE], uint64_t now);

/* Returns when it is next needed, or TIME_NEVER. */
uint64_t mad_exchange_advance(struct mad_exchange *exchange, uint64_t now);
