#include "card/mlx5/events.h"

#include "base/clock.h"

#include <stdlib.h>

enum cq_error { OVERRUN = 1, OUT_OF_REACH = 2 };

static void end(struct cx5_object *object)
{
    list_remove(&((struct cx5_cq *)object)->node);
    free(((struct cx5_cq *)object)->buffer.pages);
}

static void report(const struct cx5_object *object, uint8_t *context)
{
    enum { HAS_OVERFLOWED = 0x9 };
    const struct cx5_cq *cq = (const struct cx5_cq *)object;
    uint32_t consumed;

    cx5_read_record(object->card, &cq->buffer, MLX5_RECORD_CONSUMED, &consumed);
    fw_put(context, FW_RING_STATUS, cq->is_broken ? HAS_OVERFLOWED : 0);
    fw_put(context, FW_RING_CONSUMED, consumed);
    fw_put(context, FW_RING_PRODUCED, cq->produced);
}

bool cx5_create_cq(struct fw_command *command)
{
    static const struct cx5_class class = {sizeof(struct cx5_cq), FW_CONTEXT_AT, FW_CONTEXT_SIZE,
                                           end, report};
    struct fw_ring ring;

    if (!fw_cq_decode(command, &ring) || !cx5_need(command, CX5_EQ, ring.notifies))
        return false;

    struct cx5_cq *cq = cx5_new(command, CX5_CQ, &class);

    if (!cq)
        return false;
    cq->ring = ring;
    list_init(&cq->node);
    if (!cx5_buffer_init(&cq->buffer, &ring.placement, command))
        return cx5_give_up(command, &cq->object);
    return fw_accept(command, ", %u entries of %u bytes, EQ %#x, UAR %#x", ring.count, ring.stride,
                     ring.notifies, ring.uar);
}

static void fire(struct cx5_cq *cq)
{
    list_remove(&cq->node);
    cq->withheld = 0;
    cq->arming = HCA_UNARMED;
    cx5_report_completion(cq);
}

/* With a period, the event waits until that has passed or enough entries have come. */
static void notify(struct cx5_cq *cq, uint32_t entries)
{
    uint32_t period = fw_get(cq->object.context, FW_CQ_PERIOD);
    uint32_t most = fw_get(cq->object.context, FW_CQ_MOST);

    cq->withheld += entries;
    if (!period || (most && cq->withheld >= most)) {
        fire(cq);
    } else if (!list_is_linked(&cq->node)) {
        cq->due = clock_now() + period * MICROSECOND;
        list_append(&cq->object.card->moderated_cqs, &cq->node);
    }
}

uint64_t cx5_run_moderation(struct cx5 *card, uint64_t now)
{
    uint64_t next = TIME_NEVER;

    list_for_each (node, &card->moderated_cqs) {
        struct cx5_cq *cq = container_of(node, struct cx5_cq, node);

        if (cq->due <= now)
            fire(cq);
        else
            next = MIN(next, cq->due);
    }
    return next;
}

static uint32_t count_since(const struct cx5_cq *cq, uint32_t consumed)
{
    return (cq->produced - consumed) & MLX5_CONSUMED_MASK;
}

/* Entries that the driver had not read when it rang raise the event at once. */
void cx5_ring_cq(struct cx5 *card, uint32_t uar, uint32_t request, uint32_t number)
{
    struct cx5_cq *cq = cx5_find(card, CX5_CQ, number);
    uint8_t doorbell[8] = {0};

    if (!cq || cq->ring.uar != uar) {
        log_error("doorbell ignored: UAR %#x has no CQ %#x", uar, number);
        return;
    }
    store_be32(doorbell, request);

    struct mlx5_arming arming = mlx5_arming_decode(doorbell);
    uint32_t unread = count_since(cq, arming.consumed);

    log_call("doorbell: arm CQ %#x%s, with %u entries unread", number,
             arming.is_for_solicited ? " for solicited entries" : "", unread);
    cq->arming = MAX(cq->arming, arming.is_for_solicited ? HCA_ARMED_SOLICITED : HCA_ARMED);
    if (!cq->withheld &&
        unread > (cq->arming == HCA_ARMED ? 0 : count_since(cq, cq->solicited_end)))
        notify(cq, unread);
}

static bool break_down(struct cx5_cq *cq, enum cq_error error)
{
    struct cx5 *card = cq->object.card;

    log_error("CQ %#x fails: %s", cq->object.number,
              error == OVERRUN ? "it is full" : card->chassis.diagnosis);
    cq->is_broken = true;
    cx5_report(card, CX5_EVENT_CQ_ERROR, 0,
               (uint32_t[CX5_EVENT_WORDS]){cq->object.number, 0, error});
    return false;
}

static bool add_entry(struct cx5_cq *cq, const struct mlx5_completion *completion)
{
    struct cx5 *card = cq->object.card;
    uint32_t consumed, stride = cq->ring.stride;
    uint64_t position = (uint64_t)(cq->produced % cq->ring.count) * stride;
    uint8_t bytes[2 * MLX5_COMPLETION_SIZE] = {0}, *parts[2] = {0};

    if (cq->is_broken)
        return false;
    if (!cx5_read_record(card, &cq->buffer, MLX5_RECORD_CONSUMED, &consumed))
        return break_down(cq, OUT_OF_REACH);
    if (!cq->ring.ignores_overrun && count_since(cq, consumed) >= cq->ring.count)
        return break_down(cq, OVERRUN);

    /* The halves of a wide entry may be in different pages. */
    bool is_wide = stride > MLX5_COMPLETION_SIZE;

    for (unsigned half = !is_wide; half < 2; half++, position += MLX5_COMPLETION_SIZE) {
        parts[half] = cx5_buffer_at(card, &cq->buffer, position, MLX5_COMPLETION_SIZE, true);
        if (!parts[half])
            return break_down(cq, OUT_OF_REACH);
    }
    mlx5_completion_encode(bytes + MLX5_COMPLETION_SIZE, completion,
                           cq->produced++ / cq->ring.count);
    if (is_wide)
        memcpy(parts[0], bytes, MLX5_COMPLETION_SIZE);
    memcpy(parts[1], bytes + MLX5_COMPLETION_SIZE, MLX5_COMPLETION_SIZE - 1);
    __atomic_store_n(&parts[1][MLX5_COMPLETION_SIZE - 1], bytes[sizeof(bytes) - 1],
                     __ATOMIC_RELEASE);
    return true;
}

bool cx5_complete(struct cx5_cq *cq, const struct cx5_object *queue, enum hca_status status,
                  struct mlx5_completion *completion, const char *why)
{
    bool is_send = completion->kind == MLX5_SENT || completion->kind == MLX5_SEND_FAILED;
    const char *side = is_send ? "send" : "receive";
    const char *name = queue->kind == CX5_QP ? "QP" : is_send ? "SQ" : "RQ";
    bool is_solicited = status || completion->is_solicited;

    if (status && status != HCA_FLUSHED)
        log_error("%s WQE %u of %s %#x fails with syndrome 0x%02x (%s): %s", side,
                  completion->counter, name, queue->number, completion->syndrome,
                  hca_status_name(status), why);
    if (status)
        log_call("CQE in CQ %#x: %s WQE %u of %s %#x, syndrome 0x%02x", cq->object.number, side,
                 completion->counter, name, queue->number, completion->syndrome);
    else
        log_call("CQE in CQ %#x: %s WQE %u of %s %#x, %u bytes%s", cq->object.number, side,
                 completion->counter, name, queue->number, completion->length,
                 completion->data ? " in the CQE" : "");
    completion->time = clock_now();
    if (!add_entry(cq, completion))
        return false;
    if (is_solicited)
        cq->solicited_end = cq->produced;
    if (cq->arming == HCA_ARMED || (cq->arming == HCA_ARMED_SOLICITED && is_solicited))
        notify(cq, 1);
    return true;
}

/* The old buffer ends with an entry that says so, and the count goes on in the new one. */
static bool resize(struct fw_command *command, struct cx5_cq *cq)
{
    enum { SHAPE = FW_FIELD(0x54, 20), LOG_PAGES = FW_FIELD(0xc3, 5) };
    struct cx5_buffer buffer;
    struct fw_ring ring;
    uint32_t consumed;

    if (!fw_cq_decode(command, &ring) ||
        !fw_check(command, ring.stride != cq->ring.stride ? "the entries' size must stay" : NULL))
        return false;
    if (cq->is_broken ||
        !cx5_read_record(cq->object.card, &cq->buffer, MLX5_RECORD_CONSUMED, &consumed))
        return fw_refuse(command, FW_BAD_RESOURCE_STATE, "CQ %#x has failed", cq->object.number);
    if (count_since(cq, consumed) >= MIN(ring.count, cq->ring.count))
        return fw_refuse(command, FW_BAD_SIZE, "CQ %#x holds %u entries", cq->object.number,
                         count_since(cq, consumed));
    ring.placement.record = cq->buffer.placement.record;
    if (!cx5_buffer_init(&buffer, &ring.placement, command))
        return fw_refuse(command, FW_NO_RESOURCES, "out of memory");
    add_entry(cq, &(struct mlx5_completion){.kind = MLX5_RESIZED});
    free(cq->buffer.pages);
    cq->buffer = buffer;
    cq->ring.count = ring.count;
    fw_copy(cq->object.context, command->in + FW_CONTEXT_AT, SHAPE);
    fw_copy(cq->object.context, command->in + FW_CONTEXT_AT, LOG_PAGES);
    return fw_accept(command, "CQ %#x has %u entries", cq->object.number, ring.count);
}

bool cx5_modify_cq(struct fw_command *command)
{
    enum { CHOICE = FW_FIELD(0x60, 32), PERIOD = 1, MOST = 2, RESIZES = 1 };
    struct cx5_cq *cq = cx5_need(command, CX5_CQ, fw_number(command));
    uint32_t choice = fw_get(command->in, CHOICE);

    if (!cq)
        return false;
    if (command->variant == RESIZES)
        return resize(command, cq);
    if (command->variant || choice & ~(PERIOD | MOST))
        return fw_check(command, "only resizing and moderation are modelled");
    if (choice & PERIOD)
        fw_copy(cq->object.context, command->in + FW_CONTEXT_AT, FW_CQ_PERIOD);
    if (choice & MOST)
        fw_copy(cq->object.context, command->in + FW_CONTEXT_AT, FW_CQ_MOST);
    return fw_accept(command, "CQ %#x waits for %" PRIu64 " entries or %" PRIu64 " us",
                     cq->object.number, fw_get(cq->object.context, FW_CQ_MOST),
                     fw_get(cq->object.context, FW_CQ_PERIOD));
}
