#include "card/mlx5/qp.h"

#include <stdlib.h>

#define WATCH_INTERVAL (5 * MILLISECOND)

/* Where the port notes its QP0 or QP1; NULL for any other QP. */
static uint32_t *management_place(struct cx5 *card, enum fw_service_type service)
{
    return service == FW_QP0 ? &card->port.qp0 : service == FW_QP1 ? &card->port.qp1 : NULL;
}

static void end(struct cx5_object *object)
{
    struct cx5_qp *qp = (struct cx5_qp *)object;
    uint32_t *place = management_place(object->card, qp->shape.service);

    if (qp->engine.hca.hca)
        shard_qp_destroy(object->card->chassis.shard, &qp->engine);
    if (place)
        *place = 0;
    cx5_leave_groups(object->card, object->number);
    list_remove(&qp->failed_node);
    cx5_release(qp->send_cq);
    cx5_release(qp->receive_cq);
    cx5_release(qp->srq);
    free(qp->buffer.pages);
    free(qp->copies);
    free(qp->taken);
}

static void report(const struct cx5_object *object, uint8_t *context)
{
    const struct cx5_qp *qp = (const struct cx5_qp *)object;

    fw_qp_report(context, &qp->engine.hca);
    fw_put(context, FW_QP_BLOCKS_TAKEN, qp->now.blocks_taken);
    fw_put(context, FW_QP_RECEIVES_TAKEN, qp->now.receives_taken);
}

/* Returns HCA_QP_TYPES for one that the card lacks. */
static enum hca_qp_type type_of(const struct fw_qp *shape)
{
    switch (shape->service) {
    case FW_RC:
        return HCA_RC;
    case FW_UC:
        return HCA_UC;
    case FW_XRC:
        return shape->send_blocks ? HCA_XRC_SEND : HCA_XRC_RECEIVE;
    case FW_UD:
    case FW_QP0:
    case FW_QP1:
    case FW_KEY_CHANGER:
        return HCA_UD;
    default:
        return HCA_QP_TYPES;
    }
}

static bool has_receives(const struct fw_qp *shape)
{
    return shape->has_srq || shape->receive_count;
}

static bool check_shape(struct fw_command *command, struct fw_qp *shape)
{
    const uint32_t *place = management_place(command->device, shape->service);

    if (type_of(shape) == HCA_QP_TYPES)
        return fw_refuse(command, FW_BAD_PARAMETER, "service type %#x is not modelled",
                         shape->service);
    if (place && *place)
        return fw_refuse(command, FW_BAD_RESOURCE_STATE, "QP %#x has that role", *place);

    /* An XRC message names its SRQ, which has the CQ. */
    if (shape->service == FW_XRC && shape->receive_count)
        return fw_check(command, "an XRC QP cannot have a receive queue");
    shape->has_srq &= shape->service != FW_XRC;

    const struct cx5_srq *srq = shape->has_srq ? cx5_need(command, CX5_SRQ, shape->srq) : NULL;

    return (!shape->has_srq || (srq && fw_check(command, srq->cq ? "its SRQ is for XRC" : NULL))) &&
           (!has_receives(shape) || cx5_need(command, CX5_CQ, shape->receive_cq)) &&
           (!shape->send_blocks || (cx5_need(command, CX5_CQ, shape->send_cq) &&
                                    cx5_need(command, CX5_UAR, shape->uar))) &&
           (type_of(shape) != HCA_XRC_RECEIVE || cx5_need(command, CX5_XRCD, shape->xrcd));
}

/* Returns false if memory is short. */
static bool set_up(struct cx5_qp *qp, const struct fw_command *command)
{
    struct cx5 *card = qp->object.card;
    const struct fw_qp *shape = &qp->shape;
    struct hca_qp_config config = {.shared = &qp->spare,
                                   .type = type_of(shape),
                                   .qpn = qp->object.number,
                                   .pd = shape->pd,
                                   .uses_srq = shape->has_srq};

    list_init(&qp->failed_node);
    qp->send_cq = cx5_hold(shape->send_blocks ? cx5_find(card, CX5_CQ, shape->send_cq) : NULL);
    qp->receive_cq =
        cx5_hold(has_receives(shape) ? cx5_find(card, CX5_CQ, shape->receive_cq) : NULL);
    qp->srq = cx5_hold(shape->has_srq ? cx5_find(card, CX5_SRQ, shape->srq) : NULL);
    qp->copies = calloc(1, shape->send_blocks * MLX5_BLOCK + MLX5_MAX_ENTRY_SIZE);
    qp->taken = calloc(MAX(shape->send_blocks, 1), sizeof(*qp->taken));
    if (shard_qp_create(card->chassis.shard, &qp->engine, config))
        qp->engine.hca.hca = NULL;
    return qp->engine.hca.hca && qp->copies && qp->taken &&
           cx5_buffer_init(&qp->buffer, &shape->placement, command);
}

bool cx5_create_qp(struct fw_command *command)
{
    static const struct cx5_class class = {sizeof(struct cx5_qp), FW_QP_CONTEXT_AT,
                                           FW_QP_CONTEXT_SIZE, end, report};
    struct fw_qp shape;

    if (!fw_qp_decode(command, &shape) || !check_shape(command, &shape))
        return false;

    struct cx5_qp *qp = cx5_new(command, CX5_QP, &class);
    uint32_t *place = management_place(command->device, shape.service);

    if (!qp)
        return false;
    qp->shape = shape;
    if (!set_up(qp, command))
        return cx5_give_up(command, &qp->object);
    if (place)
        *place = qp->object.number;
    fw_accept(command, ", %s, PD %#x",
              place                             ? (shape.service == FW_QP0 ? "QP0" : "QP1")
              : shape.service == FW_KEY_CHANGER ? "UMR"
                                                : hca_qp_type_name(type_of(&shape)),
              shape.pd);
    if (qp->send_cq)
        fw_accept(command, ", UAR %#x, %u send blocks to CQ %#x", shape.uar, shape.send_blocks,
                  shape.send_cq);
    if (qp->srq)
        fw_accept(command, ", SRQ %#x to CQ %#x", shape.srq, shape.receive_cq);
    else if (qp->receive_cq)
        fw_accept(command, ", %u receives of %u bytes to CQ %#x", shape.receive_count,
                  shape.receive_stride, shape.receive_cq);
    return true;
}

bool cx5_modify_qp(struct fw_command *command)
{
    static struct hca_route lossy_route = {.lossy = true};
    struct cx5_qp *qp = cx5_need(command, CX5_QP, fw_number(command));
    struct cx5 *card = command->device;
    struct fw_transition change;

    if (!qp || !fw_transition_decode(command, &change, &qp->engine.hca, qp->object.context,
                                     &card->chassis.port))
        return false;

    uint32_t pd = fw_get(change.context, FW_QP_PD);

    if (change.to == HCA_INIT && !cx5_need(command, CX5_PD, pd))
        return false;
    if (change.mask & HCA_ATTR_PATH)
        cx5_complete_source(card, &change.attributes.path);
    if (hca_qp_modify(&qp->engine.hca, change.to, &change.attributes, change.mask))
        return fw_check(command, "an attribute is out of range");
    memcpy(qp->object.context, change.context, sizeof(change.context));
    qp->engine.hca.shared->pd = pd;
    if (change.to == HCA_RESET)
        qp->now = (struct cx5_progress){0};
    if (change.to == HCA_INIT)
        hca_qp_set_route(&qp->engine.hca, card->chassis.link->is_lossy ? &lossy_route : NULL);
    cx5_watch(qp);
    return fw_transition_describe(command, &qp->engine.hca, change.mask);
}

bool cx5_ring_qp(struct cx5 *card, uint32_t uar, uint32_t number)
{
    struct cx5_qp *qp = cx5_find(card, CX5_QP, number);
    uint32_t posted;

    if (!qp || !qp->send_cq || qp->shape.uar != uar)
        return false;
    if (hca_qp_state(&qp->engine.hca) == HCA_RESET) {
        log_error("doorbell ignored: QP %#x is in RESET", number);
    } else if (cx5_read_record(card, &qp->buffer, MLX5_RECORD_SENDS, &posted)) {
        log_call("doorbell: send on QP %#x, from WQE %u up to %u", number, qp->now.blocks_taken,
                 (uint16_t)posted);
        qp->now.blocks_posted = posted;
        hca_qp_doorbell(&qp->engine.hca);
    } else {
        hca_qp_fail_soon(&qp->engine.hca, HCA_CAUSE_UNMAPPED);
    }
    return true;
}

void cx5_watch(struct cx5_qp *qp)
{
    if (qp->shape.receive_count && !list_is_linked(&qp->failed_node))
        list_append(&qp->object.card->failed_qps, &qp->failed_node);
}

uint64_t cx5_watch_failed_qps(struct cx5 *card, uint64_t now)
{
    if (now >= card->next_watch) {
        card->next_watch = now + WATCH_INTERVAL;
        list_for_each (node, &card->failed_qps) {
            struct cx5_qp *qp = container_of(node, struct cx5_qp, failed_node);
            uint32_t posted;

            if (hca_qp_state(&qp->engine.hca) != HCA_ERR ||
                !cx5_read_record(card, &qp->buffer, MLX5_RECORD_RECEIVES, &posted))
                list_remove(node);
            else if ((uint16_t)posted != qp->now.receives_taken)
                hca_qp_doorbell(&qp->engine.hca);
        }
    }
    return list_is_empty(&card->failed_qps) ? TIME_NEVER : card->next_watch;
}
