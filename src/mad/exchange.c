#include "mad/exchange.h"

#include <stdlib.h>

/* The times are Linux's. */
#define ACK_PATIENCE      (2 * SECOND)
#define ASSEMBLY_PATIENCE (40 * SECOND)
#define ASSEMBLY_MEMORY   (10 * SECOND) /* in case the last ACK is lost */

enum {
    WINDOW = 64,
    MAX_ASSEMBLIES = 1024,
    PAYLOAD_SIZE = WIRE_MAD_SIZE - WIRE_RMPP_END,
};

struct mad_message *mad_message_create(size_t size)
{
    size_t room = MAX(size, WIRE_MAD_SIZE);
    struct mad_message *message =
        size <= MAD_MAX_MESSAGE ? calloc(1, sizeof(*message) + room) : NULL;

    if (message) {
        list_init(&message->node);
        message->size = size;
        message->room = room;
    }
    return message;
}

bool mad_message_append(struct mad_message **message, const void *bytes, size_t size)
{
    size_t needed = (*message)->size + size;

    if (needed > (*message)->room) {
        struct mad_message *moved =
            needed <= MAD_MAX_MESSAGE ? realloc(*message, sizeof(*moved) + 2 * needed) : NULL;

        if (!moved)
            return false;
        list_init(&moved->node);
        moved->room = 2 * needed;
        *message = moved;
    }
    memcpy((*message)->bytes + (*message)->size, bytes, size);
    (*message)->size = needed;
    return true;
}

static struct mad_message *message_at(struct list *node)
{
    return container_of(node, struct mad_message, node);
}

static void discard(struct mad_message *message)
{
    list_remove(&message->node);
    free(message);
}

void mad_exchange_init(struct mad_exchange *exchange)
{
    list_init(&exchange->sending);
    list_init(&exchange->assembling);
    exchange->assembly_count = 0;
}

void mad_exchange_end(struct mad_exchange *exchange)
{
    list_splice(&exchange->sending, &exchange->assembling);
    list_for_each (node, &exchange->sending)
        discard(message_at(node));
    exchange->assembly_count = 0;
}

static unsigned data_at(const uint8_t *mad)
{
    return wire_rmpp_data_at(wire_mad_header_decode(mad).management_class);
}

static bool is_response(const uint8_t *mad)
{
    struct wire_mad_header header = wire_mad_header_decode(mad);

    return wire_mad_is_response(&header);
}

/* A request or a response of the same transaction as `mad`. Without `peer`, with anybody. */
static struct mad_message *find(struct list *list, const uint8_t *mad, bool wants_response,
                                const struct mad_address *peer)
{
    struct wire_mad_header wanted = wire_mad_header_decode(mad);

    list_for_each (node, list) {
        struct mad_message *message = message_at(node);
        struct wire_mad_header header = wire_mad_header_decode(message->bytes);

        if (header.transaction == wanted.transaction &&
            header.management_class == wanted.management_class &&
            wire_mad_is_response(&header) == wants_response &&
            (!peer || header.management_class == WIRE_DIRECTED_CLASS ||
             message->address.path.remote_lid == peer->path.remote_lid))
            return message;
    }
    return NULL;
}

/* Sending. */

static void send_segment(struct mad_exchange *exchange, struct mad_message *message)
{
    size_t start = data_at(message->bytes), each = WIRE_MAD_SIZE - start;
    size_t offset = start + message->sent++ * each;
    size_t padding = start + message->segments * each - message->size;
    bool is_first = message->sent == 1, is_last = message->sent == message->segments;
    uint8_t mad[WIRE_MAD_SIZE] = {0};
    struct wire_rmpp header = {
        .version = WIRE_RMPP_VERSION,
        .type = WIRE_RMPP_DATA,
        .response_time = WIRE_RMPP_ANY_TIME,
        .flags = WIRE_RMPP_ACTIVE | is_first * WIRE_RMPP_FIRST | is_last * WIRE_RMPP_LAST,
        .segment = message->sent,
    };

    if (is_first || is_last)
        header.extent = (is_first ? message->segments : 1) * (size_t)PAYLOAD_SIZE - padding;
    memcpy(mad, message->bytes, start);
    memcpy(mad + start, message->bytes + offset, MIN(each, message->size - offset));
    wire_rmpp_encode(&header, mad);
    exchange->transmit(exchange, &message->address, mad);
}

static void send_window(struct mad_exchange *exchange, struct mad_message *message, uint64_t now)
{
    while (message->sent < MIN(message->window, message->segments))
        send_segment(exchange, message);
    message->deadline = now + MIN(message->timeout ?: ACK_PATIENCE, ACK_PATIENCE);
}

/* A message whose segments have all arrived is not sent again. It only waits. */
static void try(struct mad_exchange *exchange, struct mad_message *message, uint64_t now)
{
    message->deadline = now + message->timeout;
    message->sent = message->acknowledged;
    if (!message->segments)
        exchange->transmit(exchange, &message->address, message->bytes);
    else if (message->acknowledged < message->segments)
        send_window(exchange, message, now);
}

int mad_exchange_send(struct mad_exchange *exchange, struct mad_message *message, uint64_t now)
{
    bool is_active = wire_rmpp_is_active(message->bytes), responds = is_response(message->bytes);
    size_t start = data_at(message->bytes), each = WIRE_MAD_SIZE - start;

    if (is_active && exchange->does_rmpp) {
        message->size = MAX(message->size, start);
        message->segments = (message->size - start + each - 1) / each ?: 1;
        message->window = 1;
    }
    if ((!message->segments && message->size > WIRE_MAD_SIZE) ||
        ((!is_active || exchange->does_rmpp) &&
         find(&exchange->sending, message->bytes, responds, responds ? &message->address : NULL))) {
        free(message);
        return -EINVAL;
    }
    try(exchange, message, now);
    if (message->timeout || message->segments)
        list_append(&exchange->sending, &message->node);
    else
        free(message);
    return 0;
}

/* An ACK, STOP or ABORT has the headers of what it answers, with the response bit turned over. */
static void reply(struct mad_exchange *exchange, const struct mad_address *to, const uint8_t *about,
                  struct wire_rmpp rmpp)
{
    struct wire_mad_header header = wire_mad_header_decode(about);
    uint8_t mad[WIRE_MAD_SIZE] = {0};

    header.method ^= WIRE_MAD_RESPONSE;
    rmpp.version = WIRE_RMPP_VERSION;
    rmpp.response_time = WIRE_RMPP_ANY_TIME;
    rmpp.flags = WIRE_RMPP_ACTIVE;
    memcpy(mad, about, data_at(about));
    wire_mad_header_encode(&header, mad);
    wire_rmpp_encode(&rmpp, mad);
    exchange->transmit(exchange, to, mad);
}

/* The message of ours that an ACK, STOP or ABORT is about. */
static struct mad_message *subject_of(struct mad_exchange *exchange, const struct mad_address *from,
                                      const uint8_t *mad)
{
    struct mad_message *message = find(&exchange->sending, mad, !is_response(mad), from);

    return message && message->acknowledged < message->segments ? message : NULL;
}

/* Returns false, as the datagram is bad. */
static bool abort_transfer(struct mad_exchange *exchange, const struct mad_address *from,
                           const uint8_t *mad, enum wire_rmpp_status status)
{
    struct mad_message *message = subject_of(exchange, from, mad);

    if (message)
        discard(message);
    reply(exchange, from, mad, (struct wire_rmpp){.type = WIRE_RMPP_ABORT, .status = status});
    return false;
}

static bool take_ack(struct mad_exchange *exchange, const struct mad_address *from,
                     const uint8_t *mad, uint64_t now)
{
    struct mad_message *message = subject_of(exchange, from, mad);
    struct wire_rmpp ack = wire_rmpp_decode(mad);

    if (ack.extent < ack.segment)
        return abort_transfer(exchange, from, mad, WIRE_RMPP_WINDOW_TOO_SMALL);
    if (!message)
        return true;
    if (ack.segment > MIN(message->segments, message->window))
        return abort_transfer(exchange, from, mad, WIRE_RMPP_SEGMENT_TOO_BIG);
    if (ack.extent < message->window || ack.segment < message->acknowledged)
        return true; /* an old one */
    message->acknowledged = ack.segment;
    message->sent = MAX(message->sent, ack.segment);
    message->window = ack.extent;
    if (message->acknowledged < message->segments) {
        send_window(exchange, message, now);
    } else if (message->timeout) {
        /* This turns the transfer round, so that the response may come. */
        reply(exchange, from, mad, (struct wire_rmpp){.type = WIRE_RMPP_ACK, .extent = 1});
        message->deadline = now + message->timeout;
    } else {
        discard(message);
    }
    return true;
}

/* Receiving. */

static struct mad_message *copy_of(const struct mad_address *from, const uint8_t *mad, size_t size)
{
    struct mad_message *message = mad_message_create(size);

    if (message) {
        message->address = *from;
        memcpy(message->bytes, mad, size);
    }
    return message;
}

/* An agent that does RMPP for itself needs every segment of a response. */
static bool take_whole(struct mad_exchange *exchange, struct mad_message *message)
{
    if (is_response(message->bytes)) {
        struct mad_message *request =
            find(&exchange->sending, message->bytes, false, &message->address);

        if (request) {
            discard(request);
        } else if (exchange->does_rmpp || !wire_rmpp_is_active(message->bytes)) {
            free(message);
            return false;
        }
    }
    exchange->deliver(exchange, message);
    return true;
}

static void acknowledge(struct mad_exchange *exchange, const struct mad_message *assembly)
{
    reply(exchange, &assembly->address, assembly->bytes,
          (struct wire_rmpp){.type = WIRE_RMPP_ACK,
                             .segment = assembly->acknowledged,
                             .extent = assembly->window});
}

static void forget(struct mad_exchange *exchange, struct mad_message *assembly)
{
    exchange->assembly_count--;
    discard(assembly);
}

/* At the limit the oldest goes, which has most likely been completed. */
static struct mad_message *start_assembly(struct mad_exchange *exchange,
                                          const struct mad_address *from, const uint8_t *mad,
                                          uint64_t deadline)
{
    struct mad_message *assembly = copy_of(from, mad, data_at(mad));

    if (!assembly)
        return NULL;
    if (exchange->assembly_count++ == MAX_ASSEMBLIES)
        forget(exchange, message_at(exchange->assembling.next));
    assembly->window = 1;
    assembly->deadline = deadline;
    list_append(&exchange->assembling, &assembly->node);
    return assembly;
}

/* Leaves only the headers behind. */
static bool complete(struct mad_exchange *exchange, struct mad_message *assembly, uint64_t now)
{
    list_remove(&assembly->node);
    exchange->assembly_count--;

    struct mad_message *memory =
        start_assembly(exchange, &assembly->address, assembly->bytes, now + ASSEMBLY_MEMORY);

    if (memory) {
        memory->segments = memory->acknowledged = assembly->acknowledged;
        memory->window = assembly->window;
    }
    return take_whole(exchange, assembly);
}

/* As in Linux, a last segment whose length makes no sense counts as full. */
static size_t data_size(const uint8_t *mad, const struct wire_rmpp *header)
{
    size_t each = WIRE_MAD_SIZE - data_at(mad);
    bool is_short = (header->flags & WIRE_RMPP_LAST) && header->extent <= PAYLOAD_SIZE &&
                    PAYLOAD_SIZE - header->extent <= each;

    return each - (is_short ? PAYLOAD_SIZE - header->extent : 0);
}

static bool take_data(struct mad_exchange *exchange, const struct mad_address *from,
                      const uint8_t *mad, uint64_t now)
{
    struct mad_message *assembly = find(&exchange->assembling, mad, is_response(mad), from);
    struct wire_rmpp header = wire_rmpp_decode(mad);

    if (!header.segment || (header.segment == 1) != !!(header.flags & WIRE_RMPP_FIRST))
        return abort_transfer(exchange, from, mad, WIRE_RMPP_BAD_SEGMENT);
    if (!assembly && header.segment == 1)
        assembly = start_assembly(exchange, from, mad, now + ASSEMBLY_PATIENCE);
    if (assembly && header.segment <= assembly->acknowledged) {
        acknowledge(exchange, assembly);
        return true;
    }
    /* After a gap the sender starts again from the last ACK. */
    if (!assembly || assembly->segments || header.segment != assembly->acknowledged + 1)
        return false;
    list_remove(&assembly->node);

    bool has_grown = mad_message_append(&assembly, mad + data_at(mad), data_size(mad, &header));

    list_append(&exchange->assembling, &assembly->node);
    if (!has_grown) {
        forget(exchange, assembly);
        reply(exchange, from, mad,
              (struct wire_rmpp){.type = WIRE_RMPP_STOP, .status = WIRE_RMPP_NO_RESOURCES});
        return false;
    }

    bool is_last = header.flags & WIRE_RMPP_LAST, ends_window = header.segment == assembly->window;

    assembly->acknowledged++;
    assembly->window += ends_window && !is_last ? WINDOW : 0;
    if (is_last || ends_window)
        acknowledge(exchange, assembly);
    return !is_last || complete(exchange, assembly, now);
}

bool mad_exchange_receive(struct mad_exchange *exchange, const struct mad_address *from,
                          const uint8_t mad[WIRE_MAD_SIZE], uint64_t now)
{
    struct wire_rmpp header = wire_rmpp_decode(mad);
    struct mad_message *message;

    if (!exchange->does_rmpp || !wire_rmpp_is_active(mad))
        return (message = copy_of(from, mad, WIRE_MAD_SIZE)) && take_whole(exchange, message);
    /* These are never answered, or two ends could abort each other for ever. */
    if (header.type == WIRE_RMPP_STOP || header.type == WIRE_RMPP_ABORT) {
        if ((message = subject_of(exchange, from, mad)))
            discard(message);
        return true;
    }
    if (header.version != WIRE_RMPP_VERSION)
        return abort_transfer(exchange, from, mad, WIRE_RMPP_BAD_VERSION);
    if (header.type != WIRE_RMPP_DATA && header.type != WIRE_RMPP_ACK)
        return abort_transfer(exchange, from, mad, WIRE_RMPP_BAD_TYPE);
    if (header.status)
        return abort_transfer(exchange, from, mad, WIRE_RMPP_BAD_STATUS);
    return header.type == WIRE_RMPP_DATA ? take_data(exchange, from, mad, now)
                                         : take_ack(exchange, from, mad, now);
}

uint64_t mad_exchange_advance(struct mad_exchange *exchange, uint64_t now)
{
    uint64_t next = TIME_NEVER;

    list_for_each (node, &exchange->sending) {
        struct mad_message *message = message_at(node);

        if (message->deadline <= now && !message->retries) {
            list_remove(node);
            message->has_timed_out = true;
            exchange->deliver(exchange, message);
            continue;
        }
        if (message->deadline <= now) {
            message->retries--;
            try(exchange, message, now);
        }
        next = MIN(next, message->deadline);
    }
    list_for_each (node, &exchange->assembling) {
        struct mad_message *assembly = message_at(node);

        if (assembly->deadline > now) {
            next = MIN(next, assembly->deadline);
            continue;
        }
        if (!assembly->segments)
            reply(exchange, &assembly->address, assembly->bytes,
                  (struct wire_rmpp){.type = WIRE_RMPP_ABORT, .status = WIRE_RMPP_TOO_SLOW});
        forget(exchange, assembly);
    }
    return next;
}
