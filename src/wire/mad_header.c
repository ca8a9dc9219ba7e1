#include "wire/mad_header.h"

#include "wire/fields.h"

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
