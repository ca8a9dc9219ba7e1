#include "wire/mad_header.h"

#include "base/bytes.h"
#include "wire/fields.h"
#include "wire/smp.h"

#define FIELD(name, byte, bits) WIRE_FIELD(wire_mad_header, name, byte, 0, bits)

static const struct wire_field fields[] = {
    FIELD(base_version, 0, 8), FIELD(management_class, 1, 8), FIELD(class_version, 2, 8),
    FIELD(method, 3, 8),       FIELD(status, 4, 16),          FIELD(class_specific, 6, 16),
    FIELD(transaction, 8, 64), FIELD(attribute, 16, 16),      FIELD(modifier, 20, 32),
};

void wire_mad_header_encode(const struct wire_mad_header *header,
                            uint8_t bytes[WIRE_MAD_HEADER_SIZE])
{
    wire_fields_encode(fields, ARRAY_SIZE(fields), header, bytes);
}

struct wire_mad_header wire_mad_header_decode(const uint8_t bytes[WIRE_MAD_HEADER_SIZE])
{
    struct wire_mad_header header;

    wire_fields_decode(fields, ARRAY_SIZE(fields), &header, bytes);
    return header;
}

uint32_t wire_mad_vendor(const uint8_t mad[WIRE_MAD_SIZE])
{
    enum { VENDOR_AT = 37 };

    return wire_class_has_vendor(wire_mad_header_decode(mad).management_class)
               ? load_be24(mad + VENDOR_AT)
               : 0;
}

bool wire_mad_is_response(const struct wire_mad_header *header)
{
    enum { BASEBOARD_CLASS = 0x05 };

    return (header->method & WIRE_MAD_RESPONSE) || header->method == WIRE_MAD_TRAP_REPRESS ||
           (header->management_class == BASEBOARD_CLASS && (header->modifier & 1));
}

void wire_mad_answer(uint8_t bytes[WIRE_MAD_HEADER_SIZE], uint16_t status)
{
    struct wire_mad_header header = wire_mad_header_decode(bytes);

    header.method =
        (header.method == WIRE_MAD_SET ? WIRE_MAD_GET : header.method) | WIRE_MAD_RESPONSE;
    header.status =
        status | (header.management_class == WIRE_DIRECTED_CLASS ? WIRE_SMP_RETURNING : 0);
    wire_mad_header_encode(&header, bytes);
}

void wire_class_port_info_encode(uint8_t class_version, uint16_t capabilities,
                                 uint32_t more_capabilities,
                                 uint8_t bytes[WIRE_CLASS_PORT_INFO_SIZE])
{
    memset(bytes, 0, WIRE_CLASS_PORT_INFO_SIZE);
    bytes[0] = WIRE_MAD_BASE_VERSION;
    bytes[1] = class_version;
    store_be16(bytes + 2, capabilities);
    store_be32(bytes + 4, more_capabilities << 5 | WIRE_RESPONSE_TIME);
}
