#include "card/mlx4/request.h"

#include "card/mlx4/qp.h"

/* The sizes of the segments that come between the control segment and the data. */
enum {
    REMOTE_SIZE = 16,
    ATOMIC_SIZE = REMOTE_SIZE + 16,
    BIND_SIZE = 32,
    INVALIDATE_SIZE = 32,
    FAST_REGISTER_SIZE = 48,
    DATAGRAM_SIZE = 48,
};

static const struct operation {
    const char *name;
    uint8_t operation, flags, header_size;
} operations[CONTROL_OPCODE_MASK + 1] = {
    [WQE_NOP] = {"NOP", HCA_FACE_OPERATION, 0, 0},
    [WQE_SEND] = {"SEND", HCA_SEND, 0, 0},
    [WQE_SEND_IMMEDIATE] = {"SEND with immediate", HCA_SEND, HCA_WITH_IMMEDIATE, 0},
    [WQE_SEND_INVALIDATE] = {"SEND with invalidate", HCA_SEND, HCA_WITH_INVALIDATE, 0},
    [WQE_WRITE] = {"WRITE", HCA_WRITE, 0, REMOTE_SIZE},
    [WQE_WRITE_IMMEDIATE] = {"WRITE with immediate", HCA_WRITE, HCA_WITH_IMMEDIATE, REMOTE_SIZE},
    [WQE_LARGE_SEND] = {"large send", HCA_SEND, 0, 0},
    [WQE_READ] = {"READ", HCA_READ, 0, REMOTE_SIZE},
    [WQE_COMPARE_SWAP] = {"compare and swap", HCA_COMPARE_SWAP, 0, ATOMIC_SIZE},
    [WQE_FETCH_ADD] = {"fetch and add", HCA_FETCH_ADD, 0, ATOMIC_SIZE},
    [WQE_BIND] = {"bind", HCA_BIND_WINDOW, 0, BIND_SIZE},
    [WQE_FAST_REGISTER] = {"fast registration", HCA_FACE_OPERATION, 0, FAST_REGISTER_SIZE},
    [WQE_INVALIDATE] = {"local invalidate", HCA_INVALIDATE, 0, INVALIDATE_SIZE},
};

static const struct unmodelled unmodelled[] = {
    UNMODELLED(CONTROL_OWNER, 3 << 27, "checksumming the inner headers of a tunnel"),
    {0},
};

static const struct unmodelled unmodelled_for_transports[] = {
    UNMODELLED(CONTROL_FLAG_WORD, WQE_FORCE_LOOPBACK, "forced loopback on this service type"),
    UNMODELLED(CONTROL_FLAG_WORD, WQE_IP_CHECKSUM | WQE_TRANSPORT_CHECKSUM,
               "checksum offload on this service type"),
    {0},
};

const char *request_name(const struct request *request)
{
    const char *name = operations[wqe_opcode(&request->wqe)].name;

    return name ? name : "unknown";
}

/* Returns a defect, or NULL. */
static const char *parse_datagram(struct request *request, const uint8_t *address,
                                  const struct qp *qp)
{
    enum { FORCE_LOOPBACK = 0x80, PORT_MASK = 0x03 };
    struct wire_path *path = &request->path;
    uint32_t flow = load_be32(address + ADDRESS_FLOW);

    *path = (struct wire_path){
        .hop_limit = address[ADDRESS_HOP_LIMIT],
        .traffic_class = flow >> 20,
        .flow_label = flow & FLOW_LABEL_MASK,
    };
    memcpy(&path->remote, address + ADDRESS_REMOTE_GID, sizeof(path->remote));
    request->send.datagram.path = path;
    request->send.datagram.qpn = load_be24(address + ADDRESS_QPN);
    request->send.datagram.qkey = load_be32(address + ADDRESS_QKEY);
    if ((address[ADDRESS_PORT] & PORT_MASK) != PORT_NUMBER)
        return "its address vector does not name port 1";
    if (address[ADDRESS_PORT] & FORCE_LOOPBACK)
        return "forced loopback in an address vector is not modelled";
    return qp->card->layer->read_address(qp, address, path);
}

static void parse_header(struct hca_send *send, const uint8_t *segment)
{
    enum { BIND_ZERO_BASED = 1 << 30 };

    switch (send->operation) {
    case HCA_COMPARE_SWAP:
    case HCA_FETCH_ADD:
        send->remote.swap_add = load_be64(segment + REMOTE_SIZE);
        send->remote.compare = load_be64(segment + REMOTE_SIZE + 8);
        /* fall through */
    case HCA_WRITE:
    case HCA_READ:
        send->remote.address = load_be64(segment);
        send->remote.key = load_be32(segment + 8);
        break;
    case HCA_INVALIDATE:
        send->immediate = load_be32(segment + 8);
        break;
    case HCA_BIND_WINDOW:
        send->bind = (struct hca_bind){
            .access = mpt_segment_access(load_be32(segment)) |
                      (load_be32(segment + 4) & BIND_ZERO_BASED ? HCA_ZERO_BASED : 0),
            .window_key = load_be32(segment + 8),
            .new_key = load_be32(segment + 8),
            .region_key = load_be32(segment + 12),
            .address = load_be64(segment + 16),
            .length = load_be64(segment + 24),
        };
        break;
    default:
        break;
    }
}

/* Returns a defect, or NULL. */
static const char *parse_data(struct request *request, uint32_t offset)
{
    struct hca_send *send = &request->send;
    uint32_t inline_size = 0;
    uint64_t length = 0;

    for (struct segment segment; wqe_next_segment(&request->wqe, &offset, &segment);) {
        length += segment.sge.length;
        if (segment.inline_data) {
            memcpy(request->inline_data + inline_size, segment.inline_data, segment.sge.length);
            inline_size += segment.sge.length;
        } else if (send->sge_count < HCA_MAX_SGES) {
            request->sges[send->sge_count++] = segment.sge;
        } else {
            return "it has more data segments than QUERY_DEV_CAP allows";
        }
    }
    send->length = MIN(length, UINT32_MAX);
    send->inline_data = inline_size ? request->inline_data : NULL;
    if (inline_size && send->operation != HCA_SEND && send->operation != HCA_WRITE)
        return "only a SEND or a WRITE can have inline data";
    if (inline_size && inline_size != length)
        return "a mix of inline data and pointers is not modelled";
    return request->wqe.defect;
}

/* Returns a defect, or NULL. */
static const char *parse_segments(struct request *request, const struct qp *qp)
{
    enum service service = qp->service;
    const struct wqe *wqe = &request->wqe;
    const struct operation *operation = &operations[wqe_opcode(wqe)];
    const uint8_t *header = wqe->bytes + CONTROL_SEGMENT_SIZE;
    enum hca_qp_type type = service_type(service);
    bool is_datagram = service == SERVICE_UD && operation->operation == HCA_SEND;
    uint32_t data = CONTROL_SEGMENT_SIZE + (is_datagram ? DATAGRAM_SIZE : operation->header_size);
    const char *defect = unmodelled_find(unmodelled, wqe->bytes);

    if (!defect && service != SERVICE_MLX)
        defect = unmodelled_find(unmodelled_for_transports, wqe->bytes);
    if (defect)
        return defect;
    if (!operation->name)
        return "this card does not have its opcode";
    if (!hca_qp_supports(type, operation->operation, operation->flags) ||
        (wqe_opcode(wqe) == WQE_LARGE_SEND &&
         !(service == SERVICE_MLX && qp->card->layer->has_offloads)))
        return "its opcode does not suit the QP's service type";
    if (wqe->size < data)
        return "its size is too small for the segments that its opcode needs";
    request->send.operation = operation->operation;
    request->send.flags |= operation->flags;
    if (service == SERVICE_MLX) {
        request->send.operation = HCA_FACE_OPERATION; /* see layer.send_built */
        return NULL;
    }
    parse_header(&request->send, header);
    defect = is_datagram ? parse_datagram(request, header, qp) : NULL;
    return defect || operation->operation >= HCA_INVALIDATE ? defect : parse_data(request, data);
}

void request_parse(struct request *request, const struct qp *qp)
{
    struct wqe *wqe = &request->wqe;
    uint8_t flags = wqe->bytes[CONTROL_FLAGS];

    request->send = (struct hca_send){
        .flags = (flags & WQE_SIGNALED ? HCA_SIGNALED : 0) |
                 (flags & WQE_SOLICITED ? HCA_SOLICITED : 0) |
                 (wqe->bytes[CONTROL_SIZE] & CONTROL_FENCE ? HCA_FENCE : 0),
        .immediate = load_be32(wqe->bytes + CONTROL_IMMEDIATE),
        .sges = request->sges,
    };
    if (!wqe->defect)
        wqe->defect = parse_segments(request, qp);
    if (wqe->defect)
        request->send.flags |= HCA_MALFORMED;
}

enum hca_status request_gather(struct qp *qp, struct wqe *wqe, uint32_t offset, uint8_t *bytes,
                               size_t *size)
{
    size_t room = *size;

    *size = 0;
    for (struct segment segment; wqe_next_segment(wqe, &offset, &segment);) {
        uint32_t length = segment.sge.length;

        if (length > room - *size) {
            chassis_diagnose(&qp->card->chassis, "it has more than %zu bytes of data", room);
            return HCA_LOCAL_LENGTH_ERROR;
        }
        if (segment.inline_data)
            memcpy(bytes + *size, segment.inline_data, length);
        else if (length && !mpt_copy(qp->card, &segment.sge, qp->engine.hca.shared->pd,
                                     bytes + *size, length, false))
            return HCA_LOCAL_PROTECTION_ERROR;
        *size += length;
    }
    return wqe->defect ? HCA_LOCAL_OPERATION_ERROR : HCA_SUCCESS;
}
