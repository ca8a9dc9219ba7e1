#include "card/mlx4/ethernet.h"

#include "card/mlx4/cq.h"
#include "hca/accept.h"

#include <netinet/in.h>

/* After its control segment, a large send has the MSS, the size of the headers, and the headers. */
static enum hca_status gather_large(struct qp *qp, struct wqe *wqe, struct frame_work *work,
                                    uint8_t *frame, size_t *size)
{
    enum { SIZES = CONTROL_SEGMENT_SIZE, HEADERS = SIZES + 4 };
    size_t headers = load_be16(wqe->bytes + SIZES + 2);

    if (!headers || HEADERS + headers > wqe->size || headers > MAX_PORT_MTU) {
        chassis_diagnose(&qp->card->chassis, "it has no headers, or they run past its size");
        return HCA_LOCAL_OPERATION_ERROR;
    }
    work->segment_size = load_be16(wqe->bytes + SIZES);
    work->header_size = headers;
    memcpy(frame, wqe->bytes + HEADERS, headers);
    *size = 1 << LOG_MAX_LARGE_SEND;

    enum hca_status status =
        request_gather(qp, wqe, ALIGN_UP(HEADERS + headers, SEGMENT_SIZE), frame + headers, size);

    *size += headers;
    return status;
}

enum hca_status ethernet_send(struct qp *qp, struct wqe *wqe)
{
    uint8_t frame[MAX_PORT_MTU + (1 << LOG_MAX_LARGE_SEND)], flags = wqe->bytes[CONTROL_FLAGS];
    size_t size = MAX_PORT_MTU;
    struct traffic sent = {0};
    struct frame_source source = {"QP", qp->number, qp->number,
                                  (flags & WQE_SOLICITED ? 0 : FRAME_IS_ROCE) |
                                      (flags & WQE_FORCE_LOOPBACK ? FRAME_MUST_LOOP : 0)};
    struct frame_work work = {
        .fills_ip_checksum = flags & WQE_IP_CHECKSUM,
        .fills_transport_checksum = flags & WQE_TRANSPORT_CHECKSUM,
        .inserts_vlan = wqe->bytes[CONTROL_INSERT_VLAN] & CONTROL_INSERT_CUSTOMER_VLAN,
        .vlan_tag = load_be16(wqe->bytes + CONTROL_VLAN_TAG),
        .is_large = wqe_opcode(wqe) == WQE_LARGE_SEND,
    };

    if (wqe->bytes[CONTROL_INSERT_VLAN] & CONTROL_INSERT_SERVICE_VLAN) {
        chassis_diagnose(&qp->card->chassis, "inserting a service VLAN is not modelled");
        return HCA_LOCAL_OPERATION_ERROR;
    }

    enum hca_status status = work.is_large
                                 ? gather_large(qp, wqe, &work, frame, &size)
                                 : request_gather(qp, wqe, CONTROL_SEGMENT_SIZE, frame, &size);

    if (!status)
        status = chassis_send_with_offloads(&qp->card->chassis, source, &work, frame, size, &sent);
    statistics_count_for_qp(&qp->card->statistics, qp->counter, SENT, sent);
    return status;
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
    uint8_t copy[MAX_PORT_MTU], entry[RING_ENTRY_SIZE] = {[CQE_OPCODE] = CQE_RECEIVED};

    size = offload_copy_frame(copy, bytes, size, frame->has_vlan && !qp->keeps_vlan);
    mpt_follow_list(qp->card, qp->receive.sges, qp->receive.request.sge_count);

    enum hca_status status = chassis_scatter(&qp->card->chassis, &qp->receive.request, copy, size);

    if (status) {
        qp_fail_receive(qp, status);
        return;
    }
    log_packet("QP %#x received a frame of %zu bytes, ethertype 0x%04x", qp->number, size,
               frame->ethertype);
    statistics_count_for_qp(&qp->card->statistics, qp->counter, RECEIVED,
                            (struct traffic){1, size});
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
