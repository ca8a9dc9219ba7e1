/* The header that every management datagram starts with: chapter 13.4 of the specification. */
#pragma once

#include "base/util.h"

#define WIRE_MAD_SIZE         256
#define WIRE_MAD_HEADER_SIZE  24
#define WIRE_MAD_BASE_VERSION 1

enum wire_mad_method {
    WIRE_MAD_GET = 0x01,
    WIRE_MAD_SET = 0x02,
    WIRE_MAD_SEND = 0x03,
    WIRE_MAD_GET_TABLE = 0x12,
    WIRE_MAD_DELETE = 0x15,
    WIRE_MAD_RESPONSE = 0x80, /* a bit; a Set is answered as a Get is */
};

struct wire_mad_header {
    uint8_t base_version, management_class, class_version, method;
    uint16_t status, class_specific;
    uint64_t transaction;
    uint16_t attribute;
    uint32_t modifier;
};

void wire_mad_header_encode(const struct wire_mad_header *header,
                            uint8_t bytes[WIRE_MAD_HEADER_SIZE]);
struct wire_mad_header wire_mad_header_decode(const uint8_t bytes[WIRE_MAD_HEADER_SIZE]);
