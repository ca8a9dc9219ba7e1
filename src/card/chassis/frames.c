#include "card/chassis/chassis.h"

#include "adapter/injection.h"

enum { SENDER_SIZE = 4, FIRST_SOURCE_PORT = 0xc000 };

bool chassis_has_carrier(const struct chassis *chassis)
{
    return chassis->is_open && chassis->link->ops->has_carrier(chassis->link);
}

static void add_to(struct traffic *traffic, size_t size)
{
    traffic->frames++;
    traffic->bytes += size + WIRE_FCS_SIZE;
}

static void count_frame(struct wire_traffic *traffic, const uint8_t *frame, size_t size)
{
    add_to(&traffic->all, size);
    if (memcmp(frame, "\xff\xff\xff\xff\xff\xff", WIRE_MAC_SIZE) == 0)
        add_to(&traffic->broadcasts, size);
    else if (wire_mac_is_multicast(frame))
        add_to(&traffic->multicasts, size);
}

/*
 * A process of a fabric offers a path MTU of 4096 whatever the guest's MTU is, and Linux takes it
 * without a check. So on a fabric the port's MTU does not apply to RoCE.
 */
static bool is_too_long(const struct chassis *chassis, size_t size, bool is_roce)
{
    if (is_roce && chassis->shard->adapter->config.joins_fabric && size <= WIRE_MAX_ROCE_FRAME_SIZE)
        return false;
    return size + WIRE_FCS_SIZE > chassis->mtu;
}

static bool loop_back(struct chassis *chassis, uint32_t sender, const uint8_t *frame, size_t size)
{
    uint8_t *place = ether_queue_add(&chassis->loopback, SENDER_SIZE + size);

    if (place) {
        store_be32(place, sender);
        memcpy(place + SENDER_SIZE, frame, size);
    }
    return place;
}

static bool send_on_wire(struct chassis *chassis, uint8_t *frame, size_t size)
{
    if (size < WIRE_MIN_FRAME_SIZE) {
        memset(frame + size, 0, WIRE_MIN_FRAME_SIZE - size);
        size = WIRE_MIN_FRAME_SIZE;
    }
    if (chassis->port.is_disabled || chassis->link->ops->send_frame(chassis->link, frame, size))
        return false;
    count_frame(&chassis->statistics.sent, frame, size);
    return true;
}

bool chassis_send_frame(struct chassis *chassis, struct frame_source source, uint8_t *frame,
                        size_t size)
{
    bool may_loop = source.flags & (FRAME_IS_ROCE | FRAME_MAY_LOOP), sent = false;

    if (!chassis->is_open) {
        log_call("%s %#x sends a frame, but the port is closed", source.kind, source.number);
    } else if (is_too_long(chassis, size, source.flags & FRAME_IS_ROCE)) {
        log_error("%s %#x loses a frame: with its FCS it has %zu bytes, and the port's MTU is %u",
                  source.kind, source.number, size + WIRE_FCS_SIZE, chassis->mtu);
    } else if (source.flags & FRAME_MUST_LOOP ||
               (may_loop && chassis->ops->has_mac(chassis, frame))) {
        sent = loop_back(chassis, source.sender, frame, size);
    } else {
        if (may_loop && wire_mac_is_multicast(frame))
            loop_back(chassis, source.sender, frame, size);
        sent = send_on_wire(chassis, frame, size);
    }
    if (sent)
        injection_capture_frame(chassis->shard, frame, size);
    else
        chassis->statistics.dropped_sends++;
    return sent;
}

int chassis_send_roce(struct chassis *chassis, uint32_t qpn, uint16_t source_port,
                      const struct wire_path *path, const struct wire_packet *packet,
                      const struct iovec *pieces, unsigned count)
{
    struct frame_source source = {"QP", qpn, qpn, FRAME_IS_ROCE};
    uint8_t frame[WIRE_MAX_ROCE_FRAME_SIZE];

    if (chassis_is_congested(chassis, path->remote_mac))
        return -EAGAIN;

    size_t size = wire_frame_encode(path, FIRST_SOURCE_PORT | (source_port ?: qpn), packet, pieces,
                                    count, frame);

    return chassis_send_frame(chassis, source, frame, size) ? (int)size : 0;
}

bool chassis_decode_roce(struct chassis *chassis, const struct wire_frame *frame,
                         const uint8_t *bytes, struct wire_packet *packet)
{
    int error = wire_frame_decode(frame, bytes, packet);

    if (error) {
        log_error("port: dropping a RoCE frame whose %s",
                  error == -EILSEQ ? "ICRC is wrong" : "headers are malformed");
        chassis->shard->hca.counters->port_rcv_errors++;
    }
    return !error;
}

static void deliver(struct chassis *chassis, const uint8_t *bytes, size_t size, uint32_t sender)
{
    struct wire_frame frame;
    bool is_whole = wire_frame_parse(&frame, bytes, size) == 0;

    if (!is_whole || is_too_long(chassis, size, wire_frame_roce_version(&frame, bytes))) {
        log_packet("port: dropping a frame of %zu bytes, for its length", size);
        chassis->statistics.bad_lengths++;
        return;
    }
    if (sender == FROM_THE_WIRE)
        count_frame(&chassis->statistics.received, bytes, size);
    chassis->ops->receive_frame(chassis, &frame, bytes, size, sender);
}

void chassis_receive_frame(struct chassis *chassis, const uint8_t *frame, size_t size)
{
    injection_capture_frame(chassis->shard, frame, size);
    if (chassis->is_open && !chassis->port.is_disabled)
        deliver(chassis, frame, size, FROM_THE_WIRE);
}

bool chassis_deliver_loopback(struct chassis *chassis)
{
    struct ether_queue *queue = &chassis->loopback;
    bool was_congested = ether_queue_is_congested(queue);
    uint8_t copy[SENDER_SIZE + MAX_PORT_MTU], *record;

    /* Delivering a frame may add an answer to the queue and move it, so each is copied out. */
    for (ssize_t left = ether_queue_size(queue), size;
         left > 0 && (size = ether_queue_peek(queue, &record)) > 0; left -= size) {
        memcpy(copy, record, size);
        ether_queue_pop(queue);
        deliver(chassis, copy + SENDER_SIZE, size - SENDER_SIZE, load_be32(copy));
    }
    return was_congested;
}
