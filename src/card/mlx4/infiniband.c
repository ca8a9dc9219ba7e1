#include "card/mlx4/infiniband.h"

#include "adapter/bridge_subnet.h"
#include "card/mlx4/cq.h"
#include "wire/lrh.h"

enum { HAS_GRH = 0x80, PATH_BITS_MASK = 0x7f };

/* `source` has the path bits, and says whether there is a GRH. Returns a defect, or NULL. */
static const char *complete_path(const struct card *card, uint8_t source, unsigned gid_index,
                                 struct wire_path *path)
{
    path->has_grh = source & HAS_GRH;
    path->path_bits = source & PATH_BITS_MASK;
    if (port_start_path(&card->chassis.port, path->has_grh ? gid_index : 0, path))
        return "its GID index names an empty entry of the port's table";
    return NULL;
}

static const char *read_path(const struct card *card, const uint8_t *context,
                             struct wire_path *path)
{
    path->remote_lid = load_be16(context + PATH_REMOTE_LID);
    path->service_level = context[PATH_SCHEDULE] >> 2 & 0xf;
    return complete_path(card, context[PATH_SOURCE], context[PATH_GID_INDEX], path);
}

static const char *read_address(const struct qp *qp, const uint8_t *address, struct wire_path *path)
{
    path->remote_lid = load_be16(address + ADDRESS_REMOTE_LID);
    path->service_level = address[ADDRESS_FLOW] >> 4;
    return complete_path(qp->card, address[ADDRESS_SOURCE], address[ADDRESS_GID_INDEX], path);
}

static void describe_source(const struct qp *qp, const struct hca_completion *completion,
                            uint8_t *entry)
{
    const struct hca_qp_attributes *attributes = &qp->engine.hca.shared->attributes;
    const struct wire_path *path = completion->path ?: &attributes->path;
    uint32_t source = completion->path ? completion->source_qpn | (path->has_grh ? CQE_HAS_GRH : 0)
                                       : attributes->peer_qpn;

    if (!(completion->flags & (HCA_WITH_IMMEDIATE | HCA_WITH_INVALIDATE)))
        store_be32(entry + CQE_IMMEDIATE, attributes->pkey_index);
    store_be32(entry + CQE_SOURCE, source | (uint32_t)path->path_bits << 24);
    entry[CQE_VLAN_TAG] = path->service_level << 4;
    store_be16(entry + CQE_SOURCE_MAC, path->remote_lid);
}

static void send_packet(struct qp *qp, struct wire_path path, const struct wire_packet *packet,
                        const struct iovec *pieces, unsigned count)
{
    struct card *card = qp->card;

    if (chassis_send_packet(&card->chassis, qp->number, path, packet, pieces, count))
        statistics_count_for_qp(&card->statistics, qp->counter, SENT,
                                (struct traffic){1, wire_transport_size(packet)});
}

int infiniband_transmit(struct link_flow *flow, const struct wire_path *path,
                        const struct wire_packet *packet, const struct iovec *pieces,
                        unsigned count)
{
    struct qp *qp = container_of(flow, struct qp, engine.flow);

    if (chassis_is_congested(&qp->card->chassis, NULL))
        return -EAGAIN;
    send_packet(qp, *path, packet, pieces, count);
    return 0;
}

/* The flags of an MLX QP's control segment. */
enum { ON_LANE_15 = 1 << 17, KEEPS_SOURCE_LID = 1 << 16 };

static const struct unmodelled unmodelled[] = {
    UNMODELLED(CONTROL_FLAG_WORD, WQE_FORCE_LOOPBACK, "forced loopback on InfiniBand"),
    UNMODELLED(CONTROL_FLAG_WORD, 1 << 4, "an ICRC that the driver has made"),
    {0},
};

/* Returns a defect, or NULL. */
static const char *read_built(const struct wqe *wqe, const uint8_t *bytes, size_t size,
                              struct wire_path *path, struct wire_packet *packet)
{
    uint32_t flags = load_be32(wqe->bytes + CONTROL_FLAG_WORD);

    if (wire_infiniband_decode(bytes, size, path, packet) < 0)
        return "it holds no LRH, transport headers and room for the ICRC, with the LRH's length";
    if ((packet->opcode & WIRE_TRANSPORT_MASK) != WIRE_UD)
        return "it holds no datagram";
    if (flags & KEEPS_SOURCE_LID && (packet->dest_qpn || path->local_lid != WIRE_PERMISSIVE_LID))
        return "a source LID of the driver's is modelled only for QP0, and if it is permissive";
    path->path_bits = path->local_lid & PATH_BITS_MASK;
    if (!(flags & KEEPS_SOURCE_LID))
        path->local_lid = 0;
    path->pkey = packet->pkey;
    return unmodelled_find(unmodelled, wqe->bytes);
}

static enum hca_status send_built(struct qp *qp, struct wqe *wqe)
{
    uint8_t bytes[WIRE_MAX_INFINIBAND_SIZE];
    size_t size = sizeof(bytes);
    enum hca_status status = request_gather(qp, wqe, CONTROL_SEGMENT_SIZE, bytes, &size);
    struct wire_packet packet;
    struct wire_path path;

    if (status)
        return status;

    const char *defect = read_built(wqe, bytes, size, &path, &packet);

    if (defect) {
        chassis_diagnose(&qp->card->chassis, "%s", defect);
        return HCA_LOCAL_OPERATION_ERROR;
    }
    /* A receiver would drop it, so the sender sees no error. iPXE leaves its groups this way. */
    if (!(load_be32(wqe->bytes + CONTROL_FLAG_WORD) & ON_LANE_15) != !!packet.dest_qpn) {
        log_call("QP %#x loses a packet: lane 15 is for QP0, and QP0 takes no other", qp->number);
        qp->card->chassis.shard->hca.counters->port_xmit_discards++;
        return HCA_SUCCESS;
    }
    log_packet("QP %#x sent %u bytes to QP %#x at LID %u", qp->number, packet.length,
               packet.dest_qpn, path.remote_lid);
    send_packet(qp, path, &packet, &(struct iovec){(void *)packet.payload, packet.length}, 1);
    return HCA_SUCCESS;
}

static void hand_over(struct card *card, struct qp *qp, const struct wire_packet *packet,
                      const struct wire_path *path)
{
    if (!qp) {
        log_packet("port: dropping a packet for QP %#x, which is not there", packet->dest_qpn);
        card->chassis.shard->hca.counters->no_receiver++;
        return;
    }
    qp_receive(qp, packet, path, wire_transport_size(packet));
}

static struct qp *find_qp(struct card *card, uint32_t number, bool is_special)
{
    struct qp *qp = qp_find(card, number);

    return qp && (qp->service == SERVICE_MLX) == is_special ? qp : NULL;
}

static void hand_to_special(struct card *card, struct wire_packet packet,
                            const struct wire_path *path)
{
    struct qp *qp = find_qp(card, packet.dest_qpn ? card->port.gsi_qp : card->port.smi_qp, true);

    if (qp)
        chassis_admit_management(&card->chassis, &qp->engine.hca, &packet);
    hand_over(card, qp, &packet, path);
}

static void hand_to_group(struct card *card, const struct wire_packet *packet,
                          const struct wire_path *path)
{
    struct members members = steering_find_gid(&card->steering, &path->local);
    bool is_ours = subnet_port_has_lid(port_record(&card->chassis.port), path->remote_lid);

    if (packet->dest_qpn != WIRE_MULTICAST_QPN || !path->has_grh ||
        (packet->opcode & WIRE_TRANSPORT_MASK) != WIRE_UD)
        return;
    for (uint32_t i = 0; i < members.count; i++) {
        struct group_member member = steering_member(members, i);

        if (!(member.blocks_loopback && is_ours && member.qpn == packet->source_qpn))
            hand_over(card, find_qp(card, member.qpn, false), packet, path);
    }
}

void infiniband_receive(struct chassis *chassis, const struct wire_packet *packet,
                        const struct wire_path *path)
{
    struct card *card = card_of(chassis);

    if (wire_path_arrives_at_group(path))
        hand_to_group(card, packet, path);
    else if (packet->dest_qpn <= WIRE_GSI_QPN)
        hand_to_special(card, *packet, path);
    else
        hand_over(card, find_qp(card, packet->dest_qpn, false), packet, path);
}

const struct layer infiniband_layer = {
    .pci_class = 0x0c06,
    .query_port = infiniband_query_port,
    .set_port = infiniband_set_port,
    .answer_mad = infiniband_answer_mad,
    .publish_description = bridge_subnet_describe,
    .read_path = read_path,
    .read_address = read_address,
    .describe_source = describe_source,
    .send_built = send_built,
};
