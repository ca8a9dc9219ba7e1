/* The engine's packets on the port, as RoCE frames or on InfiniBand. */
#include "card/mlx5/keys.h"
#include "card/mlx5/qp.h"

static void count(struct cx5 *card, bool is_sent, const struct wire_packet *packet)
{
    struct traffic *traffic = &card->port.roce[is_sent][packet->dest_qpn == WIRE_MULTICAST_QPN];

    traffic->frames++;
    traffic->bytes += wire_transport_size(packet);
}

/* QP0 and QP1 have ordinary numbers inside the card. */
static uint32_t source_qpn(const struct cx5_qp *qp)
{
    return qp->shape.service == FW_QP0   ? 0
           : qp->shape.service == FW_QP1 ? WIRE_GSI_QPN
                                         : qp->shape.source_qpn ?: qp->object.number;
}

static int send_on_infiniband(struct cx5_qp *qp, struct wire_path path,
                              const struct wire_packet *packet, const struct iovec *pieces,
                              unsigned piece_count)
{
    struct chassis *chassis = &qp->object.card->chassis;

    if (chassis_is_congested(chassis, NULL))
        return -EAGAIN;
    if ((qp->shape.service == FW_QP0) != (packet->dest_qpn == 0)) {
        log_call("QP %#x loses a packet: QP0 talks only to QP0", qp->object.number);
        chassis->shard->hca.counters->port_xmit_discards++;
        return 0;
    }
    if (qp->shape.service == FW_QP0 && path.remote_lid == WIRE_PERMISSIVE_LID)
        path.local_lid = WIRE_PERMISSIVE_LID;
    path.pkey = packet->pkey;
    return chassis_send_packet(chassis, qp->object.number, path, packet, pieces, piece_count);
}

int cx5_transmit(struct link_flow *flow, const struct wire_path *path,
                 const struct wire_packet *packet, const struct iovec *pieces, unsigned piece_count)
{
    struct cx5_qp *qp = container_of(flow, struct cx5_qp, engine.flow);
    struct cx5 *card = qp->object.card;
    struct wire_packet sent = *packet;
    uint16_t port = qp->engine.hca.type == HCA_UD ? qp->now.request.entry.vector.source_port
                                                  : fw_get(qp->object.context, FW_QP_SOURCE_PORT);

    sent.source_qpn = source_qpn(qp);

    int result = chassis_is_infiniband(&card->chassis)
                     ? send_on_infiniband(qp, *path, &sent, pieces, piece_count)
                     : chassis_send_roce(&card->chassis, qp->object.number, port, path, &sent,
                                         pieces, piece_count);

    if (result > 0)
        count(card, true, packet);
    return MIN(result, 0);
}

static void hand_over(struct cx5_qp *qp, struct wire_packet packet, const struct wire_path *path)
{
    struct cx5 *card = qp->object.card;

    if (packet.dest_qpn <= WIRE_GSI_QPN)
        chassis_admit_management(&card->chassis, &qp->engine.hca, &packet);
    count(card, false, &packet);
    cx5_divert(qp, &packet);
    hca_receive(&qp->engine.hca, &packet, path, NULL);
    cx5_end_diversion(card);
}

static void hand_to_one(struct cx5 *card, const struct wire_packet *packet,
                        const struct wire_path *path)
{
    uint32_t number = packet->dest_qpn;
    bool is_management = number <= WIRE_GSI_QPN;
    struct cx5_qp *qp =
        cx5_find(card, CX5_QP, is_management ? (number ? card->port.qp1 : card->port.qp0) : number);

    if (qp && (is_management || qp->shape.service <= FW_XRC)) {
        hand_over(qp, *packet, path);
        return;
    }
    log_packet("port: dropping a packet for QP %#x, which is not there", number);
    card->chassis.shard->hca.counters->no_receiver++;
}

/* `sender` is the QP of ours that sent it, or 0. */
static void hand_to_group(struct cx5 *card, const struct wire_packet *packet,
                          const struct wire_path *path, uint32_t sender)
{
    if (packet->dest_qpn != WIRE_MULTICAST_QPN || (packet->opcode & WIRE_TRANSPORT_MASK) != WIRE_UD)
        return;
    for (uint32_t cursor = 0, qpn; (qpn = cx5_next_member(card, &path->local, &cursor));) {
        struct cx5_qp *qp = cx5_find(card, CX5_QP, qpn);

        if (!qp->shape.blocks_loopback || qpn != sender)
            hand_over(qp, *packet, path);
    }
}

void cx5_receive_packet(struct chassis *chassis, const struct wire_packet *packet,
                        const struct wire_path *path)
{
    bool is_ours = subnet_port_has_lid(port_record(&chassis->port), path->remote_lid);

    if (!wire_path_arrives_at_group(path))
        hand_to_one(cx5_of(chassis), packet, path);
    else if (path->has_grh)
        hand_to_group(cx5_of(chassis), packet, path, is_ours ? packet->source_qpn : 0);
}

/* An address is a GID and a version, with a MAC and a VLAN. */
static bool has_address(const struct cx5 *card, const struct wire_path *path)
{
    for (unsigned index = 0; index < PORT_MAX_GIDS; index++) {
        const struct port_gid *entry = &card->chassis.port.gids[index];
        const struct cx5_source *source = &card->port.sources[index];

        if (entry->protocol == path->protocol && wire_gid_equal(&entry->gid, &path->local) &&
            memcmp(source->mac, path->local_mac, WIRE_MAC_SIZE) == 0 &&
            (source->has_vlan ? source->vlan : 0) == (path->has_vlan ? path->vlan : 0))
            return true;
    }
    return false;
}

bool cx5_receive_roce(struct cx5 *card, const struct wire_frame *frame, const uint8_t *bytes,
                      uint32_t sender)
{
    if (!card->port.has_roce || !wire_frame_roce_version(frame, bytes))
        return false;

    struct wire_path path = wire_frame_path(frame, bytes);
    bool is_for_group = wire_gid_is_multicast(&path.local);
    struct wire_packet packet;

    if (is_for_group ? !cx5_next_member(card, &path.local, &(uint32_t){0})
                     : !has_address(card, &path)) {
        log_packet("port: a RoCE frame is for another MAC, VLAN or GID");
        return false;
    }
    if (!chassis_decode_roce(&card->chassis, frame, bytes, &packet))
        return true;
    if (is_for_group)
        hand_to_group(card, &packet, &path, sender);
    else
        hand_to_one(card, &packet, &path);
    return true;
}
