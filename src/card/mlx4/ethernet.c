#include "card/mlx4/ethernet.h"

#include "card/mlx4/cq.h"
#include "hca/accept.h"

#include <netinet/in.h>

enum { MACS_SIZE = 2 * WIRE_MAC_SIZE };

/*
 * Adds the checksums and VLAN tag that the control segment asks for, and sends the frame. The
 * buffer must have room for a tag before `bytes`.
 */
static enum hca_status finish_frame(struct qp *qp, const struct wqe *wqe, uint8_t *bytes,
                                    size_t size)
{
    uint8_t flags = wqe->bytes[CONTROL_FLAGS];
    bool is_roce = !(flags & WQE_SOLICITED);
    struct wire_frame frame;

    if (wire_frame_parse(&frame, bytes, size) < 0) {
        chassis_diagnose(&qp->card->chassis, "its %zu bytes hold no Ethernet header", size);
        return HCA_LOCAL_LENGTH_ERROR;
    }
    if (wqe->bytes[CONTROL_INSERT_VLAN] & CONTROL_INSERT_SERVICE_VLAN) {
        chassis_diagnose(&qp->card->chassis, "inserting a service VLAN is not modelled");
        return HCA_LOCAL_OPERATION_ERROR;
    }
    if (flags & WQE_IP_CHECKSUM)
        offload_fill_ip_checksum(&frame, bytes);
    if (flags & WQE_TRANSPORT_CHECKSUM)
        offload_fill_transport_checksum(&frame, bytes);
    if (is_roce && wire_frame_seal(&frame, bytes) < 0) {
        chassis_diagnose(&qp->card->chassis,
                         "flag bit 1 is clear, which asks for an ICRC, but the frame is not RoCE");
        return HCA_LOCAL_OPERATION_ERROR;
    }
    if (wqe->bytes[CONTROL_INSERT_VLAN] & CONTROL_INSERT_CUSTOMER_VLAN) {
        bytes = memmove(bytes - WIRE_VLAN_SIZE, bytes, MACS_SIZE);
        store_be16(bytes + MACS_SIZE, WIRE_ETHERTYPE_VLAN);
        memcpy(bytes + WIRE_ETHERNET_SIZE, wqe->bytes + CONTROL_VLAN_TAG, sizeof(uint16_t));
        size += WIRE_VLAN_SIZE;
    }
    log_packet("QP %#x sent a frame of %zu bytes, ethertype 0x%04x", qp->number, size,
               frame.ethertype);

    struct frame_source source = {"QP", qp->number, qp->number,
                                  (is_roce ? FRAME_IS_ROCE : 0) |
                                      (flags & WQE_FORCE_LOOPBACK ? FRAME_MUST_LOOP : 0)};

    if (chassis_send_frame(&qp->card->chassis, source, bytes, size))
        statistics_count_for_qp(&qp->card->statistics, qp->counter, SENT, size);
    return HCA_SUCCESS;
}

/* After its control segment, the WQE has the MSS, the size of the headers, and the headers. */
static enum hca_status send_large(struct qp *qp, struct wqe *wqe, uint8_t *frame)
{
    enum { SIZES = CONTROL_SEGMENT_SIZE, HEADERS = SIZES + 4 };
    uint8_t payload[1 << LOG_MAX_LARGE_SEND];
    size_t size = sizeof(payload), step = load_be16(wqe->bytes + SIZES);
    struct tcp_segment segment = {.header_size = load_be16(wqe->bytes + SIZES + 2)};

    if (HEADERS + segment.header_size > wqe->size || !step ||
        segment.header_size + step > MAX_PORT_MTU) {
        chassis_diagnose(&qp->card->chassis,
                         "its headers run past its size, or its MSS is 0 or too large");
        return HCA_LOCAL_OPERATION_ERROR;
    }

    enum hca_status status = request_gather(
        qp, wqe, ALIGN_UP(HEADERS + segment.header_size, SEGMENT_SIZE), payload, &size);

    for (; !status && !segment.is_last; segment.offset += step, segment.index++) {
        segment.size = MIN(step, size - segment.offset);
        segment.is_last = segment.offset + segment.size == size;
        memcpy(frame, wqe->bytes + HEADERS, segment.header_size);
        memcpy(frame + segment.header_size, payload + segment.offset, segment.size);
        if (!offload_fit_headers(&segment, frame)) {
            chassis_diagnose(&qp->card->chassis,
                             "its headers are not those of Ethernet, IP and TCP");
            return HCA_LOCAL_OPERATION_ERROR;
        }
        status = finish_frame(qp, wqe, frame, segment.header_size + segment.size);
    }
    return status;
}

enum hca_status ethernet_send(struct qp *qp, struct wqe *wqe)
{
    uint8_t buffer[WIRE_VLAN_SIZE + MAX_PORT_MTU], *frame = buffer + WIRE_VLAN_SIZE;
    size_t size = MAX_PORT_MTU;

    if (wqe_opcode(wqe) == WQE_LARGE_SEND)
        return send_large(qp, wqe, frame);

    enum hca_status status = request_gather(qp, wqe, CONTROL_SEGMENT_SIZE, frame, &size);

    return status ? status : finish_frame(qp, wqe, frame, size);
}

enum {
    IS_IPV4 = 1 << 6,
    IS_FRAGMENT = 1 << 7,
    IS_IPV6 = 1 << 8,
    HAS_OPTIONS = 1 << 9,
    IS_TCP = 1 << 10,
    IS_UDP = 1 << 11,
    IP_IS_RIGHT = 1 << 12,
};

/* What a CQE says of a frame's IP headers. */
static uint16_t ip_status(const struct wire_frame *frame, const uint8_t *bytes)
{
    size_t header_size = frame->payload - frame->network;
    unsigned transport = offload_transport(frame);
    uint16_t status = transport == IPPROTO_TCP ? IS_TCP : transport == IPPROTO_UDP ? IS_UDP : 0;

    if (!frame->payload || frame->ethertype == WIRE_ETHERTYPE_ROCE)
        return 0;
    if (frame->ethertype == WIRE_ETHERTYPE_IPV6)
        return status | IS_IPV6 | IP_IS_RIGHT;
    return status | IS_IPV4 | (frame->is_fragment ? IS_FRAGMENT : 0) |
           (header_size > WIRE_IPV4_SIZE ? HAS_OPTIONS : 0) |
           (wire_ip_checksum(bytes + frame->network, header_size) ? 0 : IP_IS_RIGHT);
}

static void place_frame(struct qp *qp, const struct wire_frame *frame, const uint8_t *bytes,
                        size_t size, uint32_t hash)
{
    size_t stripped = frame->has_vlan && !qp->keeps_vlan ? WIRE_VLAN_SIZE : 0;
    uint8_t copy[MAX_PORT_MTU], entry[RING_ENTRY_SIZE] = {[CQE_OPCODE] = CQE_RECEIVED};

    size -= stripped;
    memcpy(copy, bytes, MACS_SIZE);
    memcpy(copy + MACS_SIZE, bytes + MACS_SIZE + stripped, size - MACS_SIZE);
    mpt_follow_list(qp->card, qp->receive.sges, qp->receive.request.sge_count);

    enum hca_status status = chassis_scatter(&qp->card->chassis, &qp->receive.request, copy, size);

    if (status) {
        qp_fail_receive(qp, status);
        return;
    }
    log_packet("QP %#x received a frame of %zu bytes, ethertype 0x%04x", qp->number, size,
               frame->ethertype);
    statistics_count_for_qp(&qp->card->statistics, qp->counter, RECEIVED, size);
    store_be32(entry + CQE_QPN, frame->has_vlan ? CQE_HAS_VLAN : 0);
    store_be32(entry + CQE_IMMEDIATE, hash);
    store_be16(entry + CQE_VLAN_TAG, frame->vlan_tag);
    store_be16(entry + CQE_IP_STATUS, ip_status(frame, bytes));
    store_be32(entry + CQE_LENGTH, size);
    store_be16(entry + CQE_CHECKSUM, offload_transport_sum(frame, bytes));
    qp_complete_receive(qp, entry, false);
}

static struct qp *find_receiver(struct card *card, uint32_t number)
{
    struct qp *qp = qp_find(card, number);

    if (!qp || qp->service != SERVICE_MLX || number == card->port.gsi_qp || qp->engine.hca.failing)
        return NULL;
    return hca_state_receives(hca_qp_state(&qp->engine.hca)) ? qp : NULL;
}

void ethernet_receive(struct card *card, const struct wire_frame *frame, const uint8_t *bytes,
                      size_t size)
{
    uint8_t chosen[sizeof(uint32_t)];
    struct members members = steering_find_mac(card, bytes, chosen);

    if (!members.count || !port_admits_vlan(&card->port, frame->vlan_tag & WIRE_VLAN_ID_MASK) ||
        (wire_mac_is_multicast(bytes) && !port_admits_multicast(&card->port, bytes))) {
        log_packet("port: a frame of %zu bytes passes no filter", size);
        return;
    }
    for (uint32_t i = 0; i < members.count; i++) {
        struct qp *qp = find_receiver(card, steering_member(members, i).qpn);
        uint32_t hash = 0;

        if (qp && qp->spreads)
            qp = find_receiver(card, rss_choose(&qp->rss, frame, bytes, &hash));
        if (qp && qp_take_receive(qp)) {
            place_frame(qp, frame, bytes, size, hash);
        } else {
            log_packet("port: a frame of %zu bytes finds no receive", size);
            card->statistics.missed_receives++;
        }
    }
}
