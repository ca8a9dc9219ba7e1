#include "card/mlx4/roce.h"

#include "card/mlx4/qp.h"

#include <errno.h>

enum { FIRST_SOURCE_PORT = 0xc000 };

int roce_transmit(struct link_flow *flow, const struct wire_path *path,
                  const struct wire_packet *packet, const struct iovec *pieces,
                  unsigned piece_count)
{
    struct qp *qp = container_of(flow, struct qp, engine.flow);
    uint16_t source_port = FIRST_SOURCE_PORT | (qp->entropy ? qp->entropy : qp->number);
    uint8_t frame[WIRE_MAX_ROCE_FRAME_SIZE];

    if (port_is_congested(qp->card, path->remote_mac))
        return -EAGAIN;
    port_send(qp, frame, wire_frame_encode(path, source_port, packet, pieces, piece_count, frame),
              FRAME_IS_ROCE);
    return 0;
}

struct arrival {
    struct wire_packet packet;
    struct wire_path path;
    size_t size;
};

static void hand_over(struct card *card, uint32_t number, const struct arrival *arrival)
{
    struct qp *qp = qp_find(card, number);

    if (!qp || (qp->service == SERVICE_MLX && number != card->port.gsi_qp)) {
        log_packet("port: dropping a packet for QP %#x, which takes no RoCE", number);
        card->shard->hca.counters->no_receiver++;
        return;
    }
    statistics_count_for_qp(&card->statistics, qp->counter, RECEIVED, arrival->size);
    hca_receive(&qp->engine.hca, &arrival->packet, &arrival->path, NULL);
}

static void hand_to_group(struct card *card, struct members members, const struct arrival *arrival,
                          uint32_t sender)
{
    if (arrival->packet.dest_qpn != WIRE_MULTICAST_QPN ||
        (arrival->packet.opcode & WIRE_TRANSPORT_MASK) != WIRE_UD)
        return;
    for (uint32_t i = 0; i < members.count; i++) {
        struct group_member member = steering_member(members, i);

        if (!member.blocks_loopback || member.qpn != sender)
            hand_over(card, member.qpn, arrival);
    }
}

bool roce_receive(struct card *card, const struct wire_frame *frame, const uint8_t *bytes,
                  size_t size, uint32_t sender)
{
    if (!wire_frame_roce_version(frame, bytes))
        return false;

    struct arrival arrival = {.path = wire_frame_path(frame, bytes), .size = size};
    const struct wire_gid *destination = &arrival.path.local;
    struct members members = {0};

    if (wire_gid_is_multicast(destination))
        members = steering_find_gid(&card->steering, destination);
    if (!members.count &&
        !(port_has_mac(&card->port, bytes) &&
          port_find_gid(&card->roce_port, destination, arrival.path.protocol) >= 0)) {
        log_packet("port: a RoCE frame is for another MAC or GID");
        return false;
    }

    int error = wire_frame_decode(frame, bytes, &arrival.packet);

    if (error) {
        log_error("port: dropping a RoCE frame whose %s",
                  error == -EILSEQ ? "ICRC is wrong" : "headers are malformed");
        card->shard->hca.counters->port_rcv_errors++;
    } else if (members.count) {
        hand_to_group(card, members, &arrival, sender);
    } else {
        uint32_t number = arrival.packet.dest_qpn;

        hand_over(card, number == WIRE_GSI_QPN ? card->port.gsi_qp : number, &arrival);
    }
    return true;
}
