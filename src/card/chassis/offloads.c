/* What a card does to a frame on its way out. */
#include "card/chassis/chassis.h"

#include "ethernet/offload.h"

enum { MACS_SIZE = 2 * WIRE_MAC_SIZE };

/* The buffer must have room for a tag before `bytes`. */
static enum hca_status finish_frame(struct chassis *chassis, struct frame_source source,
                                    const struct frame_work *work, uint8_t *bytes, size_t size,
                                    struct traffic *sent)
{
    struct wire_frame frame;

    if (wire_frame_parse(&frame, bytes, size) < 0) {
        chassis_diagnose(chassis, "its %zu bytes hold no Ethernet header", size);
        return HCA_LOCAL_LENGTH_ERROR;
    }
    if (work->fills_ip_checksum)
        offload_fill_ip_checksum(&frame, bytes);
    if (work->fills_transport_checksum)
        offload_fill_transport_checksum(&frame, bytes);
    if (source.flags & FRAME_IS_ROCE && wire_frame_seal(&frame, bytes) < 0) {
        chassis_diagnose(chassis, "its flags ask for an ICRC, but the frame is not RoCE");
        return HCA_LOCAL_OPERATION_ERROR;
    }
    if (work->inserts_vlan) {
        bytes = memmove(bytes - WIRE_VLAN_SIZE, bytes, MACS_SIZE);
        store_be16(bytes + MACS_SIZE, WIRE_ETHERTYPE_VLAN);
        store_be16(bytes + WIRE_ETHERNET_SIZE, work->vlan_tag);
        size += WIRE_VLAN_SIZE;
    }
    log_packet("%s %#x sent a frame of %zu bytes, ethertype 0x%04x", source.kind, source.number,
               size, frame.ethertype);
    if (chassis_send_frame(chassis, source, bytes, size)) {
        sent->frames++;
        sent->bytes += size;
    }
    return HCA_SUCCESS;
}

/* The size of the headers from Ethernet through TCP, or 0. The lengths in them need not be right.
 */
static size_t find_header_size(const uint8_t *bytes, size_t size)
{
    enum { IPV6_SIZE = 40, TCP_LENGTH_AT = 12 };
    struct wire_frame frame;

    if (wire_frame_parse(&frame, bytes, size) < 0 || size < frame.network + IPV6_SIZE)
        return 0;

    size_t tcp = frame.network + (frame.ethertype == WIRE_ETHERTYPE_IPV6
                                      ? IPV6_SIZE
                                      : (bytes[frame.network] & 0xf) * sizeof(uint32_t));

    return tcp + TCP_LENGTH_AT < size ? tcp + (bytes[tcp + TCP_LENGTH_AT] >> 4) * sizeof(uint32_t)
                                      : 0;
}

enum hca_status chassis_send_with_offloads(struct chassis *chassis, struct frame_source source,
                                           const struct frame_work *work, const uint8_t *bytes,
                                           size_t size, struct traffic *sent)
{
    uint8_t buffer[WIRE_VLAN_SIZE + MAX_PORT_MTU], *frame = buffer + WIRE_VLAN_SIZE;

    if (!work->is_large)
        return finish_frame(chassis, source, work, memcpy(frame, bytes, size), size, sent);

    size_t headers = work->header_size ?: find_header_size(bytes, size), step = work->segment_size;
    struct tcp_segment segment = {.header_size = headers};
    enum hca_status status = HCA_SUCCESS;

    if (headers > size || !step || headers + step > MAX_PORT_MTU) {
        chassis_diagnose(chassis, "its headers run past its size, or its MSS is 0 or too large");
        return HCA_LOCAL_OPERATION_ERROR;
    }
    for (; !status && !segment.is_last; segment.offset += step, segment.index++) {
        segment.size = MIN(step, size - headers - segment.offset);
        segment.is_last = headers + segment.offset + segment.size == size;
        memcpy(frame, bytes, headers);
        memcpy(frame + headers, bytes + headers + segment.offset, segment.size);
        if (!offload_fit_headers(&segment, frame)) {
            chassis_diagnose(chassis, "its headers are not those of Ethernet, IP and TCP");
            return HCA_LOCAL_OPERATION_ERROR;
        }
        status = finish_frame(chassis, source, work, frame, headers + segment.size, sent);
    }
    return status;
}
