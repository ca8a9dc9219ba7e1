#include "card/mlx4/card.h"

enum {
    CONTEXT_STATUS = 0,
    CONTEXT_FLAGS = 1,
    CONTEXT_STATE = 2,
    CONTEXT_PAGE_OFFSET = 8,
    CONTEXT_LOG_SIZE = 12,
    CONTEXT_VECTOR = 22,
    CONTEXT_PAGES = 24,
    CONTEXT_CONSUMED = 40,
    CONTEXT_PRODUCED = 44,
};

enum { STATE_ARMED = 9, STATE_FIRED = 10, STATE_ALWAYS_ARMED = 11 };
enum { STATUS_WRITE_FAILED = 0xa0, FLAG_IGNORE_OVERRUN = 1 << 1, VECTOR_MASK = 0x3ff };
enum { EQE_TYPE = 1, EQE_SUBTYPE = 3, EQE_NUMBER = 4 };

#define TOP_BIT (1U << 31)

static const struct unmodelled unmodelled[] = {
    UNMODELLED(CONTEXT_STATUS, 1 << 18, "a collapsed EQ"),
    UNMODELLED(CONTEXT_CONSUMED, WIRE_24_BITS, "a consumer counter that does not start at 0"),
    UNMODELLED(CONTEXT_PRODUCED, WIRE_24_BITS, "a producer counter that does not start at 0"),
    {0},
};

struct eq {
    uint32_t number;
    struct guest_ring ring;
    uint32_t produced, consumed;
    uint16_t vector;
    uint8_t state;
    uint32_t armed_at; /* the consumer index of the last doorbell that armed it */
    uint8_t misses;    /* such doorbells in a row that left all its entries untaken */
    bool broken, ignores_overrun;
    bool asserts, is_awaited; /* as counted in struct events */
    uint8_t context[EQ_CONTEXT_SIZE];
};

static const char *const event_names[] = {
    [EVENT_COMPLETION] = "completion on CQ",
    [EVENT_ESTABLISHED] = "communication established on QP",
    [EVENT_DRAINED] = "send queue drained on QP",
    [EVENT_CQ_ERROR] = "error on CQ",
    [EVENT_QP_FATAL] = "fatal error on QP",
    [EVENT_PORT_CHANGE] = "change of state on port",
    [EVENT_COMMAND] = "command done, token",
    [EVENT_EQ_OVERFLOW] = "overflow of EQ",
    [EVENT_INVALID_REQUEST] = "invalid request on QP",
    [EVENT_ACCESS_VIOLATION] = "access violation on QP",
    [EVENT_SRQ_FATAL] = "fatal error on SRQ",
    [EVENT_LAST_WQE] = "last WQE reached on QP",
    [EVENT_SRQ_LIMIT] = "limit reached on SRQ",
    [EVENT_PORT_MANAGEMENT] = "change by the manager on port",
};

enum status eq_create(struct card *card, struct command *command)
{
    const uint8_t *context = command->in;
    unsigned log_size = context[CONTEXT_LOG_SIZE] & 0x1f;
    struct eq eq = {
        .number = command->modifier,
        .ring = guest_ring_from_context(context + CONTEXT_PAGES,
                                        ring_page_offset(context + CONTEXT_PAGE_OFFSET), log_size,
                                        RING_ENTRY_SIZE),
        .state = context[CONTEXT_STATE] & 0xf,
        .vector = load_be16(context + CONTEXT_VECTOR) & VECTOR_MASK,
        .ignores_overrun = context[CONTEXT_FLAGS] & FLAG_IGNORE_OVERRUN,
    };
    enum status status = context_check_free(card, command, &card->eqs, eq.number);
    const char *defect = unmodelled_find(unmodelled, context);

    if (status)
        return status;
    if (defect)
        return command_refuse(command, STATUS_BAD_PARAMETER, "EQ %#x: %s", eq.number, defect);
    if (log_size > LOG_MAX_EQES_OR_CQES || eq.vector >= MSIX_VECTORS)
        return command_refuse(command, STATUS_EXCEEDS_LIMIT,
                              "2^%u entries on vector %u: the limits are 2^%d and %d", log_size,
                              eq.vector, LOG_MAX_EQES_OR_CQES, MSIX_VECTORS - 1);
    if (eq.state < STATE_ARMED || eq.state > STATE_ALWAYS_ARMED)
        return command_refuse(command, STATUS_BAD_PARAMETER,
                              "state %u is not armed (9), fired (10) or always armed (11)",
                              eq.state);
    if (!guest_ring_take_over(card, &eq.ring, 0))
        return command_refuse(command, STATUS_BAD_PARAMETER, "the buffer of EQ %#x: %s", eq.number,
                              card->chassis.diagnosis);
    memcpy(eq.context, context, EQ_CONTEXT_SIZE);
    status = context_add(command, &card->eqs, &eq, sizeof(eq));
    if (status)
        return status;
    return command_accept(command, "EQ %#x, %u entries, vector %u", eq.number, eq.ring.size,
                          eq.vector);
}

static uint32_t unconsumed(const struct eq *eq)
{
    return (eq->produced - eq->consumed) & WIRE_24_BITS;
}

enum status eq_query(struct card *card, struct command *command)
{
    const struct eq *eq = context_find(&card->eqs, command->modifier);

    if (!eq)
        return context_refuse_absent(command, &card->eqs);
    memcpy(command->out, eq->context, EQ_CONTEXT_SIZE);
    command->out[CONTEXT_STATUS] = eq->broken ? STATUS_WRITE_FAILED : 0;
    command->out[CONTEXT_STATE] = eq->state;
    store_be32(command->out + CONTEXT_CONSUMED, eq->consumed);
    store_be32(command->out + CONTEXT_PRODUCED, eq->produced & WIRE_24_BITS);
    return command_accept(command, "EQ %#x, with %u entries unconsumed", eq->number,
                          unconsumed(eq));
}

/* The EQ lets go of INTx, and the card waits no longer for its arming. */
static void leave_line(struct card *card, struct eq *eq)
{
    card->events.asserting -= eq->asserts;
    card->events.awaited -= eq->is_awaited;
    eq->asserts = eq->is_awaited = false;
}

enum status eq_destroy(struct card *card, struct command *command)
{
    enum status status = eq_query(card, command);

    if (status)
        return status;
    leave_line(card, context_find(&card->eqs, command->modifier));
    context_remove(&card->eqs, command->modifier);
    return STATUS_OK;
}

enum status eq_map_events(struct card *card, struct command *command)
{
    bool unmap = command->modifier & TOP_BIT;

    command->modifier &= ~TOP_BIT;
    if (!context_find(&card->eqs, command->modifier))
        return context_refuse_absent(command, &card->eqs);
    for (unsigned type = 0; type < EVENT_TYPES; type++) {
        if (command->parameter >> type & 1)
            card->events.routes[type] = unmap ? 0 : command->modifier;
    }
    return command_accept(command, "event types %#" PRIx64 " %s EQ %#x", command->parameter,
                          unmap ? "leave" : "go to", command->modifier);
}

static void interrupt_if_due(struct card *card, struct eq *eq)
{
    if (eq->state == STATE_FIRED || !unconsumed(eq))
        return;
    if (eq->state == STATE_ARMED)
        eq->state = STATE_FIRED;
    if (pci_uses_msix(&card->chassis.function.config)) {
        interrupts_raise_vector(&card->chassis.function.interrupts, eq->vector);
    } else {
        card->events.asserting += !eq->asserts;
        eq->asserts = true;
        strays_note_assertion(card);
    }
}

/* An entry may arrive just after the handler has looked. That does not happen twice to one entry.
 */
static void explain_miss(struct eq *eq)
{
    if (eq->misses < UINT8_MAX && ++eq->misses == 2)
        log_error("EQ %#x is armed again and again, though software owns its entry %u: that is in "
                  "place %u, where the ownership bit %u means new on this lap",
                  eq->number, eq->consumed, eq->consumed % eq->ring.size,
                  !!(eq->consumed & eq->ring.size));
}

static void arm(struct card *card, struct eq *eq)
{
    bool was_awaited = eq->is_awaited;

    if (eq->consumed != eq->armed_at) {
        eq->armed_at = eq->consumed;
        eq->misses = 0;
        strays_note_taking(card, eq->vector, !unconsumed(eq));
    } else if (unconsumed(eq)) {
        explain_miss(eq);
    }
    leave_line(card, eq);
    if (!card->events.awaited)
        interrupts_release_line(&card->chassis.function.interrupts);
    if (!card->events.awaited && was_awaited)
        strays_end_pass(card);
    if (eq->state == STATE_FIRED)
        eq->state = STATE_ARMED;
    interrupt_if_due(card, eq);
}

void eq_doorbell(struct card *card, uint32_t number, uint32_t value)
{
    struct eq *eq = context_find(&card->eqs, number);
    uint32_t consumed = value & WIRE_24_BITS;

    if (!eq) {
        log_error("doorbell for EQ %#x, which the card does not have", number);
        return;
    }
    if (!eq->ignores_overrun && ((eq->produced - consumed) & WIRE_24_BITS) > eq->ring.size) {
        log_error("doorbell for EQ %#x ignored: consumer index %u, but the producer index is %u",
                  number, consumed, eq->produced & WIRE_24_BITS);
        return;
    }
    log_call("doorbell: EQ %#x consumed to %u%s", number, consumed, value & TOP_BIT ? ", arm" : "");
    eq->consumed = consumed;
    if (value & TOP_BIT)
        arm(card, eq);
}

void eq_clear_line(struct card *card)
{
    bool has_entries = false;

    log_call("interrupt: INTx cleared");
    card->events.asserting = 0;
    card->events.awaited = 0;
    for (uint32_t number = 0; number < card->eqs.count; number++) {
        struct eq *eq = context_find(&card->eqs, number);

        if (eq) {
            eq->asserts = false;
            eq->is_awaited = true;
            card->events.awaited++;
            has_entries |= unconsumed(eq) > 0;
        }
    }
    strays_begin_pass(card, has_entries);
    interrupts_hold_line(&card->chassis.function.interrupts);
}

/* `subject` is the object's number, for the log. Returns false if this event overflows the EQ. */
static bool write_event(struct card *card, uint32_t number, const uint8_t *entry, uint32_t subject)
{
    struct eq *eq = context_find(&card->eqs, number);
    const char *name = event_names[entry[EQE_TYPE]];

    if (!eq) {
        log_error("event lost (%s %#x): the card has no EQ %#x", name, subject, number);
        return true;
    }
    if (eq->broken)
        return true;
    if (!eq->ignores_overrun && unconsumed(eq) >= eq->ring.size) {
        eq->broken = true;
        log_error("EQ %#x overflows and stops: no doorbell has consumed any of its last %u entries",
                  number, eq->ring.size);
        return false;
    }
    if (!guest_ring_publish(card, &eq->ring, eq->produced, entry)) {
        eq->broken = true;
        log_error("EQ %#x cannot be written and stops: %s", number, card->chassis.diagnosis);
        return true;
    }
    log_call("event 0x%02x: %s %#x, in entry %u of EQ %#x", entry[EQE_TYPE], name, subject,
             eq->produced & WIRE_24_BITS, number);
    eq->produced++;
    interrupt_if_due(card, eq);
    return true;
}

static void deliver(struct card *card, uint32_t number, const uint8_t *entry, uint32_t subject)
{
    uint8_t overflow[RING_ENTRY_SIZE] = {[EQE_TYPE] = EVENT_EQ_OVERFLOW};
    uint32_t listener = card->events.routes[EVENT_EQ_OVERFLOW];

    store_be32(overflow + EQE_NUMBER, number);
    if (!write_event(card, number, entry, subject) && listener)
        write_event(card, listener, overflow, number);
}

static void route(struct card *card, const uint8_t *entry, uint32_t subject)
{
    uint8_t type = entry[EQE_TYPE];

    if (card->events.routes[type])
        deliver(card, card->events.routes[type], entry, subject);
    else if (type == EVENT_COMMAND)
        log_error("a command asks for an event, but MAP_EQ has given type 0x0a no EQ");
    else
        log_call("event 0x%02x: %s %#x, but MAP_EQ has given it no EQ", type, event_names[type],
                 subject);
}

void eq_report(struct card *card, enum event_type type, uint32_t number)
{
    uint8_t entry[RING_ENTRY_SIZE] = {[EQE_TYPE] = type};

    store_be32(entry + EQE_NUMBER, number);
    route(card, entry, number);
}

void eq_report_completion(struct card *card, uint32_t eq, uint32_t cq)
{
    uint8_t entry[RING_ENTRY_SIZE] = {[EQE_TYPE] = EVENT_COMPLETION};

    store_be32(entry + EQE_NUMBER, cq);
    deliver(card, eq, entry, cq);
}

void eq_report_cq_error(struct card *card, uint32_t cq, enum cq_error error)
{
    uint8_t entry[RING_ENTRY_SIZE] = {[EQE_TYPE] = EVENT_CQ_ERROR, [15] = error};

    store_be32(entry + EQE_NUMBER, cq);
    route(card, entry, cq);
}

void eq_report_command(struct card *card, uint16_t token, enum status status, uint64_t result)
{
    uint8_t entry[RING_ENTRY_SIZE] = {[EQE_TYPE] = EVENT_COMMAND, [15] = status};

    store_be16(entry + 6, token);
    store_be64(entry + 16, result);
    route(card, entry, token);
}

void eq_report_port(struct card *card, bool up)
{
    enum { DOWN = 1, ACTIVE = 4 };
    uint8_t entry[RING_ENTRY_SIZE] = {
        [EQE_TYPE] = EVENT_PORT_CHANGE,
        [EQE_SUBTYPE] = up ? ACTIVE : DOWN,
        [12] = PORT_NUMBER << 4,
    };

    route(card, entry, PORT_NUMBER);
}

void eq_report_port_management(struct card *card, uint8_t subtype,
                               const uint8_t data[PORT_MANAGEMENT_DATA_SIZE])
{
    uint8_t entry[RING_ENTRY_SIZE] = {
        [EQE_TYPE] = EVENT_PORT_MANAGEMENT, [EQE_SUBTYPE] = subtype, [7] = PORT_NUMBER};

    memcpy(entry + 8, data, PORT_MANAGEMENT_DATA_SIZE);
    route(card, entry, PORT_NUMBER);
}
