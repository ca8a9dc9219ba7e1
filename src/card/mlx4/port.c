#include "adapter/injection.h"
#include "card/mlx4/ethernet.h"
#include "card/mlx4/roce.h"

enum { SENDER_SIZE = 4, FROM_THE_WIRE = 0 };

bool port_has_carrier(const struct card *card)
{
    return card->port.open && card->link->ops->has_carrier(card->link);
}

void port_follow_carrier(struct card *card)
{
    if (port_set_carrier(&card->base_port, port_has_carrier(card)))
        adapter_port_changed(card->shard->adapter, &card->base_port, false);
}

bool port_is_congested(const struct card *card, const uint8_t *destination)
{
    return ether_queue_is_congested(&card->port.loopback) ||
           (!card->link->ops->has_room(card->link, NULL, 0) &&
            !(destination && port_has_mac(&card->port, destination)));
}

/*
 * A process of a fabric offers a path MTU of 4096 whatever the guest's MTU is, and Linux takes it
 * without a check. So on a fabric the port's MTU does not apply to RoCE.
 */
static bool is_too_long(const struct card *card, size_t size, bool is_roce)
{
    if (is_roce && card->shard->adapter->config.joins_fabric && size <= WIRE_MAX_ROCE_FRAME_SIZE)
        return false;
    return size + WIRE_FCS_SIZE > card->port.mtu;
}

static bool loop_back(struct qp *qp, const uint8_t *frame, size_t size)
{
    uint8_t *place = ether_queue_add(&qp->card->port.loopback, SENDER_SIZE + size);

    if (place) {
        store_be32(place, qp->number);
        memcpy(place + SENDER_SIZE, frame, size);
    }
    return place;
}

static bool send_on_wire(struct card *card, uint8_t *frame, size_t size)
{
    if (size < WIRE_MIN_FRAME_SIZE) {
        memset(frame + size, 0, WIRE_MIN_FRAME_SIZE - size);
        size = WIRE_MIN_FRAME_SIZE;
    }
    if (card->base_port.is_disabled || card->link->ops->send_frame(card->link, frame, size))
        return false;
    statistics_count_frame(&card->statistics.sent, frame, size);
    return true;
}

void port_send(struct qp *qp, uint8_t *frame, size_t size, unsigned flags)
{
    struct card *card = qp->card;
    bool is_roce = flags & FRAME_IS_ROCE, sent = false;

    if (!card->port.open) {
        log_call("QP %#x sends a frame, but the port is closed", qp->number);
    } else if (is_too_long(card, size, is_roce)) {
        log_error("QP %#x loses a frame: with its FCS it has %zu bytes, and the port's MTU is %u",
                  qp->number, size + WIRE_FCS_SIZE, card->port.mtu);
    } else if (flags & FRAME_LOOPS_BACK || (is_roce && port_has_mac(&card->port, frame))) {
        sent = loop_back(qp, frame, size);
    } else {
        if (is_roce && wire_mac_is_multicast(frame))
            loop_back(qp, frame, size);
        sent = send_on_wire(card, frame, size);
    }
    if (sent)
        injection_capture_frame(card->shard, frame, size);
    if (sent)
        statistics_count_for_qp(&card->statistics, qp->counter, SENT, size);
    else
        card->statistics.dropped_sends++;
}

static void deliver(struct card *card, const uint8_t *bytes, size_t size, uint32_t sender)
{
    struct wire_frame frame;
    bool is_whole = wire_frame_parse(&frame, bytes, size) == 0;
    bool is_roce = is_whole && wire_frame_roce_version(&frame, bytes);

    if (!is_whole || is_too_long(card, size, is_roce)) {
        log_packet("port: dropping a frame of %zu bytes, for its length", size);
        card->statistics.bad_lengths++;
        return;
    }
    if (sender == FROM_THE_WIRE)
        statistics_count_frame(&card->statistics.received, bytes, size);
    if (!roce_receive(card, &frame, bytes, size, sender) && (sender == FROM_THE_WIRE || !is_roce))
        ethernet_receive(card, &frame, bytes, size);
}

void port_receive(struct card *card, const uint8_t *frame, size_t size)
{
    injection_capture_frame(card->shard, frame, size);
    if (card->port.open && !card->base_port.is_disabled)
        deliver(card, frame, size, FROM_THE_WIRE);
}

bool port_deliver_loopback(struct card *card)
{
    struct ether_queue *queue = &card->port.loopback;
    bool was_congested = ether_queue_is_congested(queue);
    uint8_t copy[SENDER_SIZE + MAX_PORT_MTU], *record;

    /* Delivering a frame may add an answer to the queue and move it, so each is copied out. */
    for (ssize_t left = ether_queue_size(queue), size;
         left > 0 && (size = ether_queue_peek(queue, &record)) > 0; left -= size) {
        memcpy(copy, record, size);
        ether_queue_pop(queue);
        deliver(card, copy + SENDER_SIZE, size - SENDER_SIZE, load_be32(copy));
    }
    return was_congested;
}
