/* Taking receives from a ring, or from the linked list of an SRQ. */
#include "card/mlx5/qp.h"

#include <stdlib.h>

static void end(struct cx5_object *object)
{
    cx5_release(((struct cx5_srq *)object)->cq);
    free(((struct cx5_srq *)object)->buffer.pages);
}

static void report(const struct cx5_object *object, uint8_t *context)
{
    const struct cx5_srq *srq = (const struct cx5_srq *)object;

    fw_put(context, srq->cq ? FW_XRC_SRQ_LIMIT : FW_RMP_LIMIT, srq->shape.limit);
    if (srq->is_broken && !srq->cq)
        fw_put(context, FW_QUEUE_STATE, FW_QUEUE_FAILED);
}

bool cx5_create_srq(struct fw_command *command)
{
    static const struct cx5_class classes[] = {
        {sizeof(struct cx5_srq), FW_LONG_CONTEXT_AT, FW_LONG_CONTEXT_SIZE, end, report},
        {sizeof(struct cx5_srq), FW_CONTEXT_AT, FW_CONTEXT_SIZE, end, report},
    };
    bool is_xrc = command->opcode == FW_CREATE_XRC_SRQ;
    struct fw_work_queue shape;
    struct cx5_cq *cq = NULL;

    if (!(is_xrc ? fw_xrc_srq_decode : fw_rmp_decode)(command, &shape) ||
        !cx5_need(command, CX5_PD, shape.pd) ||
        (is_xrc &&
         !(cx5_need(command, CX5_XRCD, shape.xrcd) && (cq = cx5_need(command, CX5_CQ, shape.cq)))))
        return false;

    struct cx5_srq *srq = cx5_new(command, CX5_SRQ, &classes[is_xrc]);

    if (!srq)
        return false;
    srq->shape = shape;
    srq->cq = cx5_hold(cq);
    if (!cx5_buffer_init(&srq->buffer, &shape.placement, command))
        return cx5_give_up(command, &srq->object);
    return fw_accept(command, ", PD %#x, %u receives of %u bytes", shape.pd, shape.count,
                     shape.stride);
}

bool cx5_arm_srq(struct fw_command *command)
{
    enum { XRC_LIMIT = FW_FIELD(0x70, 16), CHOICE = FW_FIELD(0x80, 64), SETS_LIMIT = 1 };
    struct cx5_srq *srq = cx5_need(command, CX5_SRQ, fw_number(command));
    bool is_xrc = command->opcode == FW_ARM_XRC_SRQ;
    unsigned limit = is_xrc ? fw_get(command->in, XRC_LIMIT)
                            : fw_get(command->in + FW_LONG_CONTEXT_AT, FW_RMP_LIMIT);

    if (!srq)
        return false;
    if (!is_xrc && fw_get(command->in, CHOICE) != SETS_LIMIT)
        return fw_check(command, "only setting the limit is modelled");
    if (limit >= srq->shape.count)
        return fw_check(command, "its limit is not below the SRQ's size");
    srq->shape.limit = limit;
    return fw_accept(command, "SRQ %#x has the limit %u", srq->object.number, limit);
}

/* Returns how many are posted, or -1. */
static int count_posted(struct cx5 *card, const struct cx5_buffer *buffer, uint32_t count,
                        uint16_t taken)
{
    uint32_t record;

    if (!cx5_read_record(card, buffer, MLX5_RECORD_RECEIVES, &record))
        return -1;

    uint16_t posted = record - taken;

    if (posted <= count)
        return posted;
    cx5_diagnose(card, "its doorbell record counts %u more receives, for %u places", posted, count);
    return -1;
}

static void decode(struct cx5_receive *receive, const uint8_t *units, uint32_t size)
{
    enum { LENGTH_MASK = INT32_MAX }; /* the top bit allows padding, which is never needed */
    uint32_t count = 0;

    for (; count < size / MLX5_UNIT; count++) {
        struct mlx5_piece piece = mlx5_pointer_decode(units + count * MLX5_UNIT);

        if (mlx5_piece_ends_list(piece))
            break;
        receive->sges[count] =
            (struct hca_sge){piece.address, piece.length & LENGTH_MASK, piece.key};
    }
    receive->request.sges = receive->sges;
    receive->request.sge_count = count;
}

int cx5_take_receive(struct cx5 *card, const struct cx5_buffer *buffer, uint32_t count,
                     uint32_t stride, uint16_t *taken, struct cx5_receive *receive)
{
    int posted = count ? count_posted(card, buffer, count, *taken) : 0;
    uint8_t entry[FW_MAX_RECEIVE_SIZE];

    if (posted <= 0)
        return posted;
    if (!cx5_buffer_read(card, buffer, *taken % count * stride, entry, stride))
        return -1;
    decode(receive, entry, stride);
    receive->request.index = (*taken)++;
    return 1;
}

static int break_down(struct cx5_srq *srq)
{
    log_error("SRQ %#x fails: %s", srq->object.number, srq->object.card->chassis.diagnosis);
    srq->is_broken = true;
    cx5_report_queue(&srq->object, CX5_EVENT_SRQ_FATAL);
    return -1;
}

int cx5_take_shared_receive(struct cx5_srq *srq, struct cx5_receive *receive)
{
    struct cx5 *card = srq->object.card;
    struct fw_work_queue *shape = &srq->shape;
    uint8_t entry[FW_MAX_RECEIVE_SIZE];

    if (srq->is_broken) {
        cx5_diagnose(card, "SRQ %#x has failed", srq->object.number);
        return -1;
    }

    int posted = count_posted(card, &srq->buffer, shape->count, srq->taken);

    if (!posted)
        return 0;
    if (posted < 0 ||
        !cx5_buffer_read(card, &srq->buffer, srq->next * shape->stride, entry, shape->stride))
        return break_down(srq);
    decode(receive, entry + MLX5_UNIT, shape->stride - MLX5_UNIT);
    receive->request.index = srq->next;
    receive->request.pd = shape->pd;
    srq->next = mlx5_link_decode(entry) % shape->count;
    srq->taken++;
    if (posted - 1 < shape->limit) {
        shape->limit = 0;
        cx5_report_queue(&srq->object, CX5_EVENT_SRQ_LIMIT);
    }
    return 1;
}
