#include "card/mlx5/events.h"
#include "card/mlx5/qp.h"

#include <stdlib.h>

enum { TYPE_AT = 1, SUBTYPE_AT = 3, WORDS_AT = 32, OWNER_AT = 63, COUNT_MASK = 0xffffff };

struct eq {
    struct cx5_object object;
    struct list node;
    struct fw_ring ring;
    struct cx5_buffer buffer;
    uint64_t events; /* a bit for each type that it takes */
    uint32_t produced, consumed;
    bool is_armed;
};

static void end(struct cx5_object *object)
{
    list_remove(&((struct eq *)object)->node);
    free(((struct eq *)object)->buffer.pages);
}

static void report(const struct cx5_object *object, uint8_t *context)
{
    const struct eq *eq = (const struct eq *)object;

    fw_put(context, FW_RING_CONSUMED, eq->consumed);
    fw_put(context, FW_RING_PRODUCED, eq->produced);
}

bool cx5_create_eq(struct fw_command *command)
{
    enum { EVENTS = FW_FIELD(0x2c0, 64) };
    static const struct cx5_class class = {sizeof(struct eq), FW_CONTEXT_AT, FW_CONTEXT_SIZE, end,
                                           report};
    struct fw_ring ring;

    if (!fw_eq_decode(command, &ring) || !cx5_need(command, CX5_UAR, ring.uar))
        return false;
    if (ring.notifies >= MSIX_VECTORS)
        return fw_refuse(command, FW_BAD_PARAMETER, "vector %u is past the %d", ring.notifies,
                         MSIX_VECTORS);

    struct eq *eq = cx5_new(command, CX5_EQ, &class);

    if (!eq)
        return false;
    eq->ring = ring;
    eq->events = fw_get(command->in, EVENTS);
    list_append(&eq->object.card->eqs, &eq->node);
    if (!cx5_buffer_init(&eq->buffer, &ring.placement, command))
        return cx5_give_up(command, &eq->object);
    return fw_accept(command, ", %u entries, vector %u, events %#" PRIx64, ring.count,
                     ring.notifies, eq->events);
}

static uint32_t count_unread(const struct eq *eq)
{
    return (eq->produced - eq->consumed) & COUNT_MASK;
}

static void interrupt(const struct eq *eq)
{
    interrupts_raise_vector(&eq->object.card->chassis.function.interrupts, eq->ring.notifies);
}

static void fire_if_due(struct eq *eq)
{
    if (eq->is_armed && count_unread(eq)) {
        eq->is_armed = false;
        interrupt(eq);
    }
}

void cx5_ring_eq(struct cx5 *card, uint32_t uar, uint32_t value, bool arms)
{
    struct eq *eq = cx5_find(card, CX5_EQ, value >> 24);

    if (!eq || eq->ring.uar != uar) {
        log_error("doorbell ignored: UAR %#x has no EQ %#x", uar, value >> 24);
        return;
    }

    bool has_taken = eq->consumed != (value & COUNT_MASK);

    eq->consumed = value & COUNT_MASK;
    eq->is_armed |= arms;
    fire_if_due(eq);
    if (chassis_is_strict(&card->chassis) && has_taken && eq->is_armed) {
        log_call("an interrupt finds no entry that software owns: an earlier pass has taken the "
                 "entries that it was raised for");
        interrupt(eq);
    }
}

static void add_entry(struct eq *eq, enum cx5_event event, uint8_t subtype, const uint32_t *words)
{
    struct cx5 *card = eq->object.card;
    bool is_full = !eq->ring.ignores_overrun && count_unread(eq) >= eq->ring.count;
    uint64_t position = (uint64_t)(eq->produced % eq->ring.count) * MLX5_BLOCK;
    uint8_t *entry = is_full ? NULL : cx5_buffer_at(card, &eq->buffer, position, MLX5_BLOCK, true);

    if (!entry) {
        log_error("EQ %#x loses event 0x%02x: %s", eq->object.number, event,
                  is_full ? "it is full" : card->chassis.diagnosis);
        return;
    }
    memset(entry, 0, OWNER_AT);
    entry[TYPE_AT] = event;
    entry[SUBTYPE_AT] = subtype;
    for (unsigned i = 0; i < CX5_EVENT_WORDS; i++)
        store_be32(entry + WORDS_AT + i * sizeof(*words), words[i]);
    __atomic_store_n(&entry[OWNER_AT], eq->produced++ / eq->ring.count & 1, __ATOMIC_RELEASE);
    log_call("EQE in EQ %#x: event 0x%02x", eq->object.number, event);
    fire_if_due(eq);
}

static struct eq *listener(const struct cx5 *card, enum cx5_event event)
{
    list_for_each (node, &card->eqs)
        if (container_of(node, struct eq, node)->events >> event & 1)
            return container_of(node, struct eq, node);
    return NULL;
}

bool cx5_is_heard(const struct cx5 *card, enum cx5_event event)
{
    return listener(card, event);
}

void cx5_report(struct cx5 *card, enum cx5_event event, uint8_t subtype,
                const uint32_t words[CX5_EVENT_WORDS])
{
    struct eq *eq = listener(card, event);

    if (eq)
        add_entry(eq, event, subtype, words);
}

void cx5_report_queue(const struct cx5_object *queue, enum cx5_event event)
{
    uint32_t type = queue->kind == CX5_RQ ? 1 : queue->kind == CX5_SQ ? 2 : 0;

    cx5_report(queue->card, event, 0,
               (uint32_t[CX5_EVENT_WORDS]){[5] = type << 24, [6] = queue->number});
}

void cx5_report_completion(const struct cx5_cq *cq)
{
    struct eq *eq = cx5_find(cq->object.card, CX5_EQ, cq->ring.notifies);

    if (eq)
        add_entry(eq, CX5_EVENT_COMPLETION, 0,
                  (uint32_t[CX5_EVENT_WORDS]){[6] = cq->object.number});
    else
        log_error("CQ %#x loses an event: there is no EQ %#x", cq->object.number,
                  cq->ring.notifies);
}

enum port_change { DOWN = 1, ACTIVE = 4, NEW_LID = 6, NEW_PKEYS, NEW_GUIDS, REREGISTER };

static void report_port(struct cx5 *card, enum port_change change)
{
    cx5_report(card, CX5_EVENT_PORT, change, (uint32_t[CX5_EVENT_WORDS]){[2] = 1 << 28});
}

void cx5_report_link(struct chassis *chassis, bool is_up)
{
    report_port(cx5_of(chassis), is_up ? ACTIVE : DOWN);
}

/* There is no event for a new manager. Linux looks for one after that for a new LID. */
void cx5_report_subnet(struct chassis *chassis, enum port_event event)
{
    static const uint8_t changes[PORT_EVENTS] = {
        [PORT_GIDS_CHANGED] = NEW_GUIDS,  [PORT_LID_CHANGED] = NEW_LID,
        [PORT_PKEYS_CHANGED] = NEW_PKEYS, [PORT_MANAGER_CHANGED] = NEW_LID,
        [PORT_REREGISTER] = REREGISTER,
    };
    struct cx5 *card = cx5_of(chassis);
    struct cx5_qp *qp;

    for (uint32_t cursor = 0;
         event == PORT_PKEYS_CHANGED && (qp = cx5_next(card, CX5_QP, &cursor));)
        chassis_follow_pkeys(chassis, &qp->engine.hca);
    report_port(card, changes[event]);
}
