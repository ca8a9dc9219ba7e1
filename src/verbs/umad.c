/* The calls of a umad device: version 5 of Linux's ABI. The errors are those of its user_mad.c. */
#include "adapter/management/users.h"
#include "base/bytes.h"

#include <rdma/ib_user_mad.h>
#include <stdlib.h>

enum { FIRST_BAD_CLASS = 0x50, FIRST_BAD_VERSION = 0x83, FLOW_LABEL_MASK = 0xfffff };

/* What comes back when a message has timed out: the start of what was written. */
_Static_assert(sizeof(struct ib_user_mad_hdr) + WIRE_MAD_HEADER_SIZE <= MAD_RECEIPT_SIZE,
               "it fits");

static size_t header_size(const struct mad_file *file)
{
    return file->has_pkey_index ? sizeof(struct ib_user_mad_hdr)
                                : sizeof(struct ib_user_mad_hdr_old);
}

static int read_address(const struct port *port, const struct ib_user_mad_hdr *header,
                        struct mad_address *address)
{
    struct wire_path *path = &address->path;

    if (header->pkey_index >= SUBNET_PKEYS)
        return -EINVAL;
    address->qpn = be32toh(header->qpn) & WIRE_24_BITS;
    path->remote_lid = be16toh(header->lid);
    path->pkey = address->qpn ? port_record(port)->pkeys[header->pkey_index] : WIRE_DEFAULT_PKEY;
    path->path_bits = header->path_bits;
    path->service_level = header->sl % 16;
    if (header->grh_present) {
        path->has_grh = true;
        memcpy(&path->remote, header->gid, sizeof(path->remote));
        path->flow_label = be32toh(header->flow_label) & FLOW_LABEL_MASK;
        path->hop_limit = header->hop_limit;
        path->traffic_class = header->traffic_class;
    }
    return port_start_path(port, header->grh_present ? header->gid_index : 0, path);
}

static ssize_t write_message(struct mad_file *file, const void *bytes, size_t size)
{
    struct ib_user_mad_hdr header = {0};
    struct mad_address address = {0};
    size_t start = header_size(file);

    if (size < start + WIRE_RMPP_END)
        return -EINVAL;
    if (!bytes)
        return -EFAULT;
    memcpy(&header, bytes, start);
    if (header.id >= MAD_FILE_AGENTS || read_address(file->port, &header, &address))
        return -EINVAL;
    if (!file->agents[header.id])
        return -EIO;

    struct mad_message *message = mad_message_create(size - start);

    if (!message)
        return -ENOMEM;
    memcpy(message->bytes, (const char *)bytes + start, message->size);
    memcpy(message->receipt, &header, sizeof(header));
    memcpy(message->receipt + sizeof(header), message->bytes, WIRE_MAD_HEADER_SIZE);
    message->agent = header.id;
    message->address = address;
    message->timeout = header.timeout_ms * MILLISECOND;
    message->retries = header.retries;
    return mad_file_send(file, message) ?: (ssize_t)size;
}

static struct ib_user_mad_hdr describe_arrival(const struct mad_file *file,
                                               const struct mad_message *message)
{
    const struct wire_path *path = &message->address.path;
    int pkey_index =
        message->address.qpn ? port_match_pkey(file->port, path->pkey | WIRE_FULL_MEMBER) : 0;
    struct ib_user_mad_hdr header = {
        .id = message->agent,
        .length = header_size(file) + message->size,
        .qpn = htobe32(message->address.qpn),
        .lid = htobe16(path->remote_lid),
        .sl = path->service_level,
        .path_bits = path->path_bits,
        .pkey_index = MAX(pkey_index, 0),
    };

    if (path->has_grh) {
        header.grh_present = true;
        header.gid_index = path->gid_index;
        header.hop_limit = path->hop_limit;
        header.traffic_class = path->traffic_class;
        header.flow_label = htobe32(path->flow_label);
        memcpy(header.gid, &path->remote, sizeof(header.gid));
    }
    return header;
}

/* With room for only its first datagram, a long message stays. The header then tells its length. */
static ssize_t read_message(struct mad_file *file, void *bytes, size_t room)
{
    const struct mad_message *message = mad_file_peek(file);
    size_t start = header_size(file);
    struct ib_user_mad_hdr header;

    if (room < start)
        return -EINVAL;
    if (!message)
        return -EAGAIN;

    const uint8_t *body =
        message->has_timed_out ? message->receipt + sizeof(header) : message->bytes;
    size_t size = message->has_timed_out ? WIRE_MAD_HEADER_SIZE : message->size;

    if (room - start < MIN(size, WIRE_MAD_SIZE))
        return -EINVAL;
    if (!bytes)
        return -EFAULT;
    if (message->has_timed_out) {
        memcpy(&header, message->receipt, sizeof(header));
        header.status = ETIMEDOUT;
    } else {
        header = describe_arrival(file, message);
    }
    memcpy(bytes, &header, start);
    memcpy((char *)bytes + start, body, room - start < size ? WIRE_MAD_SIZE : size);
    if (room - start < size)
        return -ENOSPC;
    mad_file_pop(file);
    return (ssize_t)(start + size);
}

/* The tests of Linux's ib_register_mad_agent(). Class 0 stands for no requests at all. */
static bool is_valid(const struct ib_user_mad_reg_req2 *request)
{
    uint8_t class = request->mgmt_class;

    if (request->qpn > WIRE_GSI_QPN || request->rmpp_version > WIRE_RMPP_VERSION)
        return false;
    return !class ||
           ((class < FIRST_BAD_CLASS || class == WIRE_DIRECTED_CLASS) &&
            request->mgmt_class_version < FIRST_BAD_VERSION &&
            wire_class_is_subnet(class) == !request->qpn &&
            (!request->rmpp_version || wire_rmpp_data_at(class)) &&
            (!wire_class_has_vendor(class) || request->oui) && request->oui <= WIRE_24_BITS);
}

/* Both forms of the request start with the id. */
static int register_agent(struct mad_file *file, const struct ib_user_mad_reg_req2 *request,
                          void *id_place)
{
    struct agent_terms terms = {
        .qpn = request->qpn,
        .management_class = request->mgmt_class,
        .class_version = request->mgmt_class_version,
        .does_rmpp = request->rmpp_version && !(request->flags & IB_USER_MAD_USER_RMPP),
        .vendor = request->oui,
    };

    if (request->mgmt_class)
        memcpy(terms.methods, request->method_mask, sizeof(terms.methods));

    int id = is_valid(request) ? mad_file_register(file, &terms) : -EINVAL;

    if (id < 0)
        return id;
    memcpy(id_place, &id, sizeof(id));
    file->has_had_agent = true;
    return 0;
}

static int register_by_old_request(struct mad_file *file, void *argument)
{
    enum { LONG_BITS = 8 * sizeof(long) };
    struct ib_user_mad_reg_req old;

    memcpy(&old, argument, sizeof(old));

    struct ib_user_mad_reg_req2 request = {.qpn = old.qpn,
                                           .mgmt_class = old.mgmt_class,
                                           .mgmt_class_version = old.mgmt_class_version,
                                           .oui = load_be24(old.oui),
                                           .rmpp_version = old.rmpp_version};

    for (unsigned bit = 0; bit < MAD_METHODS; bit += LONG_BITS)
        request.method_mask[bit / 64] |= (uint64_t)old.method_mask[bit / LONG_BITS] << bit % 64;
    return register_agent(file, &request, argument);
}

static int register_by_new_request(struct mad_file *file, void *argument)
{
    struct ib_user_mad_reg_req2 request;
    bool is_first = !file->has_had_agent;

    memcpy(&request, argument, sizeof(request));
    if (request.flags & ~IB_USER_MAD_USER_RMPP) {
        request.flags = IB_USER_MAD_USER_RMPP;
        memcpy(argument, &request, sizeof(request));
        return -EINVAL;
    }

    int error = register_agent(file, &request, argument);

    file->has_pkey_index |= !error && is_first;
    return error;
}

static int unregister_agent(struct mad_file *file, const void *argument)
{
    uint32_t id;

    memcpy(&id, argument, sizeof(id));
    return mad_file_unregister(file, id);
}

static int control(struct mad_file *file, unsigned request, void *argument)
{
    switch (request) {
    case IB_USER_MAD_ENABLE_PKEY:
        file->has_pkey_index |= !file->has_had_agent;
        return file->has_had_agent ? -EINVAL : 0;
    case IB_USER_MAD_REGISTER_AGENT:
        return argument ? register_by_old_request(file, argument) : -EFAULT;
    case IB_USER_MAD_REGISTER_AGENT2:
        return argument ? register_by_new_request(file, argument) : -EFAULT;
    case IB_USER_MAD_UNREGISTER_AGENT:
        return argument ? unregister_agent(file, argument) : -EFAULT;
    default:
        return -ENOTTY;
    }
}

const struct umad_abi umad_abi = {.write = write_message, .read = read_message, .ioctl = control};
