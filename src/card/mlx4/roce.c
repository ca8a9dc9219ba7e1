#include "card/mlx4/roce.h"

#include "card/mlx4/cq.h"
#include "card/mlx4/ethernet.h"

int roce_transmit(struct link_flow *flow, const struct wire_path *path,
                  const struct wire_packet *packet, const struct iovec *pieces, unsigned count)
{
    struct qp *qp = container_of(flow, struct qp, engine.flow);
    int size =
        chassis_send_roce(&qp->card->chassis, qp->number, qp->entropy, path, packet, pieces, count);

    if (size > 0)
        statistics_count_for_qp(&qp->card->statistics, qp->counter, SENT,
                                (struct traffic){1, size});
    return MIN(size, 0);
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
        card->chassis.shard->hca.counters->no_receiver++;
        return;
    }
    qp_receive(qp, &arrival->packet, &arrival->path, arrival->size);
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
          port_find_gid(&card->chassis.port, destination, arrival.path.protocol) >= 0)) {
        log_packet("port: a RoCE frame is for another MAC or GID");
        return false;
    }

    if (!chassis_decode_roce(&card->chassis, frame, bytes, &arrival.packet))
        return true;
    if (members.count) {
        hand_to_group(card, members, &arrival, sender);
    } else {
        uint32_t number = arrival.packet.dest_qpn;

        hand_over(card, number == WIRE_GSI_QPN ? card->port.gsi_qp : number, &arrival);
    }
    return true;
}

static const char *read_path(const struct card *card, const uint8_t *context,
                             struct wire_path *path)
{
    enum { HAS_VLAN = 0x40, MODE_V2 = 2 };
    bool is_v2 = context[CONTEXT_ROCE_MODE] >> 6 == MODE_V2;

    path->has_vlan = context[PATH_FLAGS] & HAS_VLAN;
    path->service_level = context[PATH_SCHEDULE] >> 3 & 7;
    memcpy(path->remote_mac, context + PATH_REMOTE_MAC, WIRE_MAC_SIZE);
    if (path->has_vlan && !port_find_vlan(&card->port, context[PATH_VLAN_INDEX], &path->vlan))
        return "its VLAN index names an empty entry of the port's table";

    const char *defect =
        port_fill_source(card, context[PATH_GID_INDEX], context[PATH_SOURCE], path);

    if (!defect && is_v2 != (path->protocol == WIRE_ROCE_V2))
        return "its RoCE mode differs from the version of its GID";
    return defect;
}

static const char *read_address(const struct qp *qp, const uint8_t *address, struct wire_path *path)
{
    enum { HAS_VLAN = 0x20 };

    path->has_vlan = address[ADDRESS_PORT] & HAS_VLAN;
    path->vlan = load_be16(address + ADDRESS_VLAN) & WIRE_VLAN_ID_MASK;
    path->service_level = address[ADDRESS_FLOW] >> 5;
    memcpy(path->remote_mac, address + ADDRESS_REMOTE_MAC, WIRE_MAC_SIZE);
    return port_fill_source(qp->card, address[ADDRESS_GID_INDEX], qp->mac_index, path);
}

static void describe_source(const struct qp *qp, const struct hca_completion *completion,
                            uint8_t *entry)
{
    const struct wire_path *path = completion->path;

    (void)qp;
    if (!path)
        return;
    store_be32(entry + CQE_QPN, path->has_vlan ? CQE_HAS_VLAN : 0);
    store_be32(entry + CQE_SOURCE, CQE_HAS_GRH | completion->source_qpn);
    store_be16(entry + CQE_VLAN_TAG, wire_vlan_tag(path));
    memcpy(entry + CQE_SOURCE_MAC, path->remote_mac, WIRE_MAC_SIZE);
}

const struct layer ethernet_layer = {
    .pci_class = 0x0200,
    .has_offloads = true,
    .query_port = port_query_ethernet,
    .set_port = port_set_ethernet,
    .answer_mad = firmware_answer_ethernet_mad,
    .read_path = read_path,
    .read_address = read_address,
    .describe_source = describe_source,
    .send_built = ethernet_send,
};
