/* The commands that make and change SQs and RQs, and what the two have in common. */
#include "card/mlx5/ethernet.h"
#include "mlx5/work.h"

#include <stdlib.h>

enum { TIS_DOMAIN = FW_FIELD(0x128, 24) };

bool cx5_create_tis(struct fw_command *command)
{
    static const struct cx5_class class = {.size = sizeof(struct cx5_object),
                                           .context_at = FW_LONG_CONTEXT_AT,
                                           .context_size = FW_BYTE(0x500)};
    static const struct fw_unmodelled unmodelled[] = {
        FW_UNMODELLED(0x01, 1, "TLS"),
        FW_UNMODELLED(0x148, 24, "a TIS over a QP"),
        {0},
    };
    const uint8_t *context = command->in + FW_LONG_CONTEXT_AT;

    return fw_check(command, fw_find_unmodelled(unmodelled, context)) &&
           cx5_need(command, CX5_DOMAIN, fw_get(context, TIS_DOMAIN)) &&
           cx5_new(command, CX5_TIS, &class);
}

static void end(struct cx5_object *object)
{
    struct cx5_frame_queue *queue = (struct cx5_frame_queue *)object;

    list_remove(&queue->node);
    cx5_release(queue->cq);
    free(queue->buffer.pages);
}

static struct cx5_frame_queue *create(struct fw_command *command, enum cx5_kind kind,
                                      const struct fw_work_queue *shape)
{
    static const struct cx5_class class = {.size = sizeof(struct cx5_frame_queue),
                                           .context_at = FW_LONG_CONTEXT_AT,
                                           .context_size = FW_LONG_CONTEXT_SIZE,
                                           .end = end};
    bool is_reset = !fw_get(command->in + FW_LONG_CONTEXT_AT, FW_QUEUE_STATE);
    struct cx5_cq *cq = cx5_need(command, CX5_CQ, shape->cq);
    struct cx5_frame_queue *queue =
        cq && fw_check(command, is_reset ? NULL : "it must start in the state RST")
            ? cx5_new(command, kind, &class)
            : NULL;

    if (!queue)
        return NULL;
    queue->shape = *shape;
    queue->cq = cx5_hold(cq);
    list_init(&queue->node);
    if (!cx5_buffer_init(&queue->buffer, &shape->placement, command)) {
        cx5_give_up(command, &queue->object);
        return NULL;
    }
    fw_accept(command, ", %u entries of %u bytes to CQ %#x", shape->count, shape->stride,
              shape->cq);
    return queue;
}

bool cx5_create_sq(struct fw_command *command)
{
    enum { TIS_COUNT = FW_FIELD(0x100, 16), TIS = FW_FIELD(0x168, 24) };
    const uint8_t *context = command->in + FW_LONG_CONTEXT_AT;
    const struct cx5_object *tis = NULL;
    struct fw_work_queue shape;

    if (!fw_sq_decode(command, &shape) || !cx5_need(command, CX5_UAR, shape.uar) ||
        (fw_get(context, TIS_COUNT) && !(tis = cx5_need(command, CX5_TIS, fw_get(context, TIS)))))
        return false;

    struct cx5_frame_queue *sq = create(command, CX5_SQ, &shape);

    if (sq && tis)
        sq->sender = CX5_FROM_DOMAIN | fw_get(tis->context, TIS_DOMAIN);
    return sq;
}

bool cx5_create_rq(struct fw_command *command)
{
    struct fw_work_queue shape;

    return fw_rq_decode(command, &shape) && create(command, CX5_RQ, &shape);
}

static void set_state(struct cx5_frame_queue *queue, enum fw_queue_state state)
{
    fw_put(queue->object.context, FW_QUEUE_STATE, state);
    if (state == FW_QUEUE_RESET) {
        queue->taken = queue->posted = 0;
        list_remove(&queue->node);
    }
}

bool cx5_modify_frame_queue(struct fw_command *command)
{
    enum {
        FROM = FW_FIELD(0x40, 4),
        CHOICE = FW_FIELD(0x80, 64),
        VLAN = 1 << 1,
        COUNTERS = 1 << 3
    };
    static const char *const names[] = {"RST", "RDY", "", "ERR"};
    struct cx5_frame_queue *queue = cx5_need(command, command->detail, fw_number(command));
    const uint8_t *context = command->in + FW_LONG_CONTEXT_AT;
    enum fw_queue_state to = fw_get(context, FW_QUEUE_STATE);
    uint64_t choice = fw_get(command->in, CHOICE);

    if (!queue)
        return false;

    enum fw_queue_state from = cx5_state_of(queue);

    if (to > FW_QUEUE_FAILED || !*names[to] ||
        choice & ~(command->detail == CX5_RQ ? VLAN | COUNTERS : 0))
        return fw_check(command, "that state or change is not modelled");
    /* A queue may have failed since the driver last looked. */
    if (to == FW_QUEUE_READY && (from == FW_QUEUE_FAILED || from != fw_get(command->in, FROM)))
        return fw_refuse(command, FW_BAD_RESOURCE_STATE, "the queue is in %s", names[from]);
    if (choice & VLAN)
        fw_copy(queue->object.context, context, CX5_RQ_KEEPS_VLAN);
    if (choice & COUNTERS)
        fw_copy(queue->object.context, context, CX5_RQ_COUNTERS);
    set_state(queue, to);
    if (to == FW_QUEUE_FAILED && command->detail == CX5_RQ)
        cx5_flush_rq(queue);
    return fw_accept(command, "%s %#x is in %s", command->detail == CX5_RQ ? "RQ" : "SQ",
                     queue->object.number, names[to]);
}

void cx5_break_queue(struct cx5_frame_queue *queue)
{
    log_error("%s %#x fails: %s", queue->object.kind == CX5_RQ ? "RQ" : "SQ", queue->object.number,
              queue->object.card->chassis.diagnosis);
    set_state(queue, FW_QUEUE_FAILED);
    queue->posted = queue->taken;
    cx5_report_queue(&queue->object, CX5_EVENT_QUEUE_FATAL);
}

void cx5_complete_frame(struct cx5_frame_queue *queue, struct hca_completion completion,
                        struct mlx5_completion *facts)
{
    struct mlx5_completion plain = fw_completion_of(&completion);

    facts->kind = plain.kind;
    facts->syndrome = plain.syndrome;
    facts->length = plain.length;
    facts->counter = completion.index;
    facts->srq_number = queue->shape.user_index;
    if (!cx5_complete(queue->cq, &queue->object, completion.status, facts,
                      queue->object.card->chassis.diagnosis) ||
        completion.status)
        set_state(queue, FW_QUEUE_FAILED);
}
