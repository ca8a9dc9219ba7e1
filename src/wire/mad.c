#include "wire/mad.h"

#include "base/bytes.h"
#include "wire/fields.h"

#include <errno.h>

enum {
    CM_VERSION = 2,
    GID_BITS = 128,

    /* A REQ stores its transport type in two separate fields. */
    TRANSPORT_AT = 43 * 8 + 5,
    TRANSPORT_BITS = 2,
    EXTENSION_AT = 51 * 8 + 5,
    EXTENSION_BITS = 3,
};

/* A REP has its ECE vendor in three separate bytes, as in Linux's ibta_vol1_c12.h. */
static const uint8_t rep_vendor_at[] = {15, 19, 23};

#define FIELD(...) WIRE_FIELD(wire_cm, __VA_ARGS__)
#define BOTH_IDS   FIELD(sender_id, 0, 0, 32), FIELD(receiver_id, 4, 0, 32)

static const struct wire_field req[] = {
    FIELD(sender_id, 0, 0, 32),
    FIELD(ece_vendor, 5, 0, 24),
    FIELD(service, 8, 0, 64),
    FIELD(guid, 16, 0, 64),
    FIELD(qpn, 32, 0, 24),
    FIELD(responder_depth, 35, 0, 8),
    FIELD(requester_depth, 39, 0, 8),
    FIELD(receiver_timeout, 43, 0, 5),
    FIELD(flow_control, 43, 7, 1),
    FIELD(psn, 44, 0, 24),
    FIELD(sender_timeout, 47, 0, 5),
    FIELD(retry_count, 47, 5, 3),
    FIELD(pkey, 48, 0, 16),
    FIELD(mtu, 50, 0, 4),
    FIELD(rnr_retry, 50, 5, 3),
    FIELD(max_cm_retries, 51, 0, 4),
    FIELD(uses_srq, 51, 4, 1),
    FIELD(sender_lid, 52, 0, 16),
    FIELD(receiver_lid, 54, 0, 16),
    FIELD(sender_gid, 56, 0, GID_BITS),
    FIELD(receiver_gid, 72, 0, GID_BITS),
    FIELD(flow_label, 88, 0, 20),
    FIELD(rate, 91, 2, 6),
    FIELD(traffic_class, 92, 0, 8),
    FIELD(hop_limit, 93, 0, 8),
    FIELD(service_level, 94, 0, 4),
    FIELD(is_subnet_local, 94, 4, 1),
    FIELD(ack_timeout, 95, 0, 5),
};

static const struct wire_field mra[] = {
    BOTH_IDS,
    FIELD(subject, 8, 0, 2),
    FIELD(sender_timeout, 9, 0, 5),
};

static const struct wire_field rej[] = {
    BOTH_IDS,
    FIELD(subject, 8, 0, 2),
    FIELD(info_length, 9, 0, 7),
    FIELD(reason, 10, 0, 16),
    FIELD(guid, 12, 0, 64),
};

static const struct wire_field rep[] = {
    BOTH_IDS,
    FIELD(qpn, 12, 0, 24),
    FIELD(xrc_qpn, 16, 0, 24),
    FIELD(psn, 20, 0, 24),
    FIELD(responder_depth, 24, 0, 8),
    FIELD(requester_depth, 25, 0, 8),
    FIELD(ack_timeout, 26, 0, 5),
    FIELD(flow_control, 26, 7, 1),
    FIELD(rnr_retry, 27, 0, 3),
    FIELD(uses_srq, 27, 3, 1),
    FIELD(guid, 28, 0, 64),
};

static const struct wire_field only_ids[] = {BOTH_IDS};

static const struct wire_field dreq[] = {BOTH_IDS, FIELD(qpn, 8, 0, 24)};

static const struct wire_field sidr_req[] = {
    FIELD(sender_id, 0, 0, 32),
    FIELD(pkey, 4, 0, 16),
    FIELD(service, 8, 0, 64),
};

static const struct wire_field sidr_rep[] = {
    FIELD(receiver_id, 0, 0, 32), FIELD(reason, 4, 0, 8), FIELD(qpn, 8, 0, 24),
    FIELD(service, 12, 0, 64),    FIELD(qkey, 20, 0, 32),
};

/* Private data fills the end of each message. */
static const struct layout {
    const char *name;
    const struct wire_field *fields;
    uint8_t field_count;
    uint8_t private_size;
} layouts[] = {
#define LAYOUT(kind, fields, private_size)                                                         \
    [WIRE_CM_##kind] = {#kind, fields, ARRAY_SIZE(fields), private_size}
    LAYOUT(REQ, req, 92),        LAYOUT(MRA, mra, 222),           LAYOUT(REJ, rej, 148),
    LAYOUT(REP, rep, 196),       LAYOUT(RTU, only_ids, 224),      LAYOUT(DREQ, dreq, 220),
    LAYOUT(DREP, only_ids, 224), LAYOUT(SIDR_REQ, sidr_req, 216), LAYOUT(SIDR_REP, sidr_rep, 136),
};

size_t wire_cm_private_size(enum wire_cm_kind kind)
{
    return layouts[kind].private_size;
}

const char *wire_cm_name(enum wire_cm_kind kind)
{
    return layouts[kind].name;
}

void wire_cm_encode(const struct wire_cm *message, uint8_t mad[WIRE_MAD_SIZE])
{
    const struct layout *layout = &layouts[message->kind];
    uint8_t *body = mad + WIRE_MAD_HEADER_SIZE;

    memset(mad, 0, WIRE_MAD_SIZE);
    wire_mad_header_encode(&(struct wire_mad_header){.base_version = WIRE_MAD_BASE_VERSION,
                                                     .management_class = WIRE_CM_CLASS,
                                                     .class_version = CM_VERSION,
                                                     .method = WIRE_MAD_SEND,
                                                     .transaction = message->transaction,
                                                     .attribute = message->kind,
                                                     .modifier = message->ece_options},
                           mad);
    wire_fields_encode(layout->fields, layout->field_count, message, body);
    if (message->kind == WIRE_CM_REQ) {
        wire_put_bits(body, TRANSPORT_AT, TRANSPORT_BITS, message->transport >> EXTENSION_BITS);
        wire_put_bits(body, EXTENSION_AT, EXTENSION_BITS, message->transport);
    }
    for (size_t i = 0; message->kind == WIRE_CM_REP && i < sizeof(rep_vendor_at); i++)
        body[rep_vendor_at[i]] = message->ece_vendor >> (16 - 8 * i);
    memcpy(mad + WIRE_MAD_SIZE - layout->private_size, message->private_data, layout->private_size);
}

int wire_cm_decode(struct wire_cm *message, const uint8_t *mad, size_t size)
{
    if (size != WIRE_MAD_SIZE)
        return -EBADMSG;

    struct wire_mad_header header = wire_mad_header_decode(mad);
    uint16_t kind = header.attribute;

    if (header.base_version != WIRE_MAD_BASE_VERSION || header.management_class != WIRE_CM_CLASS ||
        header.class_version != CM_VERSION || header.method != WIRE_MAD_SEND ||
        kind < WIRE_CM_REQ || kind >= ARRAY_SIZE(layouts))
        return -EOPNOTSUPP;

    const struct layout *layout = &layouts[kind];
    const uint8_t *body = mad + WIRE_MAD_HEADER_SIZE;

    *message = (struct wire_cm){.kind = kind, .transaction = header.transaction};
    wire_fields_decode(layout->fields, layout->field_count, message, body);
    if (kind == WIRE_CM_REQ)
        message->transport = wire_get_bits(body, TRANSPORT_AT, TRANSPORT_BITS) << EXTENSION_BITS |
                             wire_get_bits(body, EXTENSION_AT, EXTENSION_BITS);
    for (size_t i = 0; kind == WIRE_CM_REP && i < sizeof(rep_vendor_at); i++)
        message->ece_vendor = message->ece_vendor << 8 | body[rep_vendor_at[i]];
    if (kind == WIRE_CM_REQ || kind == WIRE_CM_REP)
        message->ece_options = header.modifier;
    memcpy(message->private_data, mad + WIRE_MAD_SIZE - layout->private_size, layout->private_size);
    return 0;
}

enum { IP_VERSION_AT = 1, IP_PORT_AT = 2, IP_SOURCE_AT = 4, IP_DESTINATION_AT = 20, IPV4_AT = 12 };

/* An IPv4 address has zeroes before it here, not a GID's prefix. */
static void encode_address(const struct wire_gid *address, uint8_t *bytes)
{
    memcpy(bytes, address, sizeof(*address));
    if (wire_gid_is_ipv4(address))
        memset(bytes, 0, IPV4_AT);
}

static struct wire_gid decode_address(const uint8_t *bytes, unsigned version)
{
    struct wire_gid address;

    memcpy(&address, bytes, sizeof(address));
    return version == 4 ? wire_gid_from_ipv4(bytes + IPV4_AT) : address;
}

void wire_cm_ip_encode(const struct wire_cm_ip *ip, uint8_t bytes[WIRE_CM_IP_SIZE])
{
    bytes[0] = 0; /* the header's own version */
    bytes[IP_VERSION_AT] = (wire_gid_is_ipv4(&ip->destination) ? 4 : 6) << 4;
    store_be16(bytes + IP_PORT_AT, ip->source_port);
    encode_address(&ip->source, bytes + IP_SOURCE_AT);
    encode_address(&ip->destination, bytes + IP_DESTINATION_AT);
}

int wire_cm_ip_decode(struct wire_cm_ip *ip, const uint8_t bytes[WIRE_CM_IP_SIZE])
{
    unsigned version = bytes[IP_VERSION_AT] >> 4;

    if (bytes[0] != 0 || (version != 4 && version != 6))
        return -EBADMSG;
    ip->source_port = load_be16(bytes + IP_PORT_AT);
    ip->source = decode_address(bytes + IP_SOURCE_AT, version);
    ip->destination = decode_address(bytes + IP_DESTINATION_AT, version);
    return wire_gid_is_ipv4(&ip->source) == wire_gid_is_ipv4(&ip->destination) ? 0 : -EBADMSG;
}
