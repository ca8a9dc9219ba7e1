#include "wire/rmpp.h"

#include "wire/fields.h"
#include "wire/sa.h"

#define FIELD(...) WIRE_FIELD(wire_rmpp, __VA_ARGS__)

static const struct wire_field fields[] = {
    FIELD(version, 24, 0, 8), FIELD(type, 25, 0, 8),   FIELD(response_time, 26, 0, 5),
    FIELD(flags, 26, 5, 3),   FIELD(status, 27, 0, 8), FIELD(segment, 28, 0, 32),
    FIELD(extent, 32, 0, 32),
};

void wire_rmpp_encode(const struct wire_rmpp *header, uint8_t mad[WIRE_RMPP_END])
{
    wire_fields_encode(fields, ARRAY_SIZE(fields), header, mad);
}

struct wire_rmpp wire_rmpp_decode(const uint8_t mad[WIRE_RMPP_END])
{
    struct wire_rmpp header;

    wire_fields_decode(fields, ARRAY_SIZE(fields), &header, mad);
    return header;
}

/* The classes are those of Linux's ib_is_mad_class_rmpp(). */
unsigned wire_rmpp_data_at(uint8_t management_class)
{
    enum { DEVICE_MANAGEMENT = 0x06, DEVICE_ADMINISTRATION = 0x10, BOOT_INFORMATION = 0x12 };

    switch (management_class) {
    case WIRE_SA_CLASS:
        return WIRE_SA_DATA_AT;
    case DEVICE_MANAGEMENT:
    case DEVICE_ADMINISTRATION:
    case BOOT_INFORMATION:
        return 64;
    default:
        return wire_class_has_vendor(management_class) ? 40 : 0;
    }
}

bool wire_rmpp_is_active(const uint8_t mad[WIRE_RMPP_END])
{
    return wire_rmpp_data_at(wire_mad_header_decode(mad).management_class) &&
           (wire_rmpp_decode(mad).flags & WIRE_RMPP_ACTIVE);
}
