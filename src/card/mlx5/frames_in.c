/* From a frame to the entries of an RQ. */
#include "card/mlx5/ethernet.h"
#include "card/mlx5/qp.h"
#include "ethernet/offload.h"

static int take_receive(struct cx5_frame_queue *rq, struct cx5_receive *receive)
{
    receive->request.pd = rq->shape.pd;
    return cx5_take_receive(rq->object.card, &rq->buffer, rq->shape.count, rq->shape.stride,
                            &rq->taken, receive);
}

void cx5_flush_rq(struct cx5_frame_queue *rq)
{
    enum { FLUSHES = FW_FIELD(0x0d, 1) };
    struct cx5_receive receive;

    for (uint32_t left = fw_get(rq->object.context, FLUSHES) ? rq->shape.count : 0;
         left && take_receive(rq, &receive) > 0; left--)
        cx5_complete_frame(rq,
                           (struct hca_completion){.index = receive.request.index,
                                                   .status = HCA_FLUSHED,
                                                   .operation = HCA_RECEIVE},
                           &(struct mlx5_completion){.qpn = rq->object.number});
}

static void describe(struct mlx5_frame_facts *facts, const struct cx5_arrival *arrival)
{
    const struct wire_frame *frame = arrival->frame;
    const uint8_t *network = arrival->bytes + frame->network;

    facts->is_frame = true;
    facts->ip_version = frame->payload ? arrival->fields.ip_version : 0;
    facts->transport = arrival->fields.transport;
    facts->is_fragment = frame->is_fragment;
    facts->ip_is_right =
        facts->ip_version == 6 ||
        (facts->ip_version == 4 && !wire_ip_checksum(network, frame->payload - frame->network));
    facts->transport_is_right = offload_transport_sum(frame, arrival->bytes) == UINT16_MAX;
}

void cx5_place_frame(struct cx5_frame_queue *rq, const struct cx5_arrival *arrival,
                     struct mlx5_frame_facts facts)
{
    struct cx5_receive receive;
    int taken = cx5_state_of(rq) == FW_QUEUE_READY ? take_receive(rq, &receive) : 0;

    if (taken < 0)
        cx5_break_queue(rq);
    if (taken <= 0) {
        log_packet("RQ %#x has no receive for a frame", rq->object.number);
        cx5_count_miss(rq);
        return;
    }

    bool strips = arrival->frame->has_vlan && !fw_get(rq->object.context, CX5_RQ_KEEPS_VLAN);
    uint8_t copy[MAX_PORT_MTU];
    size_t size = offload_copy_frame(copy, arrival->bytes, arrival->size, strips);
    enum hca_status status =
        chassis_scatter(&rq->object.card->chassis, &receive.request, copy, size);
    struct mlx5_completion entry = {.qpn = rq->object.number};

    if (!status) {
        describe(&facts, arrival);
        facts.checksum = ~wire_ip_checksum(copy + WIRE_ETHERNET_SIZE, size - WIRE_ETHERNET_SIZE);
        entry = (struct mlx5_completion){.qpn = arrival->tag,
                                         .has_vlan = strips,
                                         .vlan_tag = arrival->frame->vlan_tag,
                                         .frame = facts};
    }
    cx5_complete_frame(rq,
                       (struct hca_completion){.index = receive.request.index,
                                               .status = status,
                                               .operation = HCA_RECEIVE,
                                               .length = size},
                       &entry);
}
