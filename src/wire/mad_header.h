/* The header that every management datagram starts with: chapter 13.4 of the specification. */
#pragma once

#include "base/util.h"

#define WIRE_MAD_SIZE         256
#define WIRE_MAD_HEADER_SIZE  24
#define WIRE_MAD_BASE_VERSION 1

/* What our agents promise, in the form of wire_timeout(): 268 ms, as the machine may be busy. */
#define WIRE_RESPONSE_TIME 16

enum wire_mad_class {
    WIRE_SUBNET_CLASS = 0x01,
    WIRE_PERFORMANCE_CLASS = 0x04,
    WIRE_DIRECTED_CLASS = 0x81,
};

enum wire_mad_method {
    WIRE_MAD_GET = 0x01,
    WIRE_MAD_SET = 0x02,
    WIRE_MAD_SEND = 0x03,
    WIRE_MAD_TRAP = 0x05,
    WIRE_MAD_TRAP_REPRESS = 0x07,
    WIRE_MAD_GET_TABLE = 0x12,
    WIRE_MAD_DELETE = 0x15,
    WIRE_MAD_RESPONSE = 0x80, /* a bit; a Set is answered as a Get is */
};

/* The high byte is the class's own. */
enum wire_mad_status {
    WIRE_MAD_OK = 0x00,
    WIRE_MAD_BAD_VERSION = 0x04,
    WIRE_MAD_BAD_METHOD = 0x08,
    WIRE_MAD_BAD_ATTRIBUTE = 0x0c, /* or not with this method */
    WIRE_MAD_BAD_VALUE = 0x1c,     /* in the attribute or its modifier */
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

/* Subnet management packets go between the QP0s, and all others between the QP1s. */
static inline bool wire_class_is_subnet(uint8_t management_class)
{
    return management_class == WIRE_SUBNET_CLASS || management_class == WIRE_DIRECTED_CLASS;
}

/* The vendors' classes whose datagrams name the vendor. */
static inline bool wire_class_has_vendor(uint8_t management_class)
{
    return management_class >= 0x30 && management_class <= 0x4f;
}

/* An MTU as management datagrams give it: 1 to 5, for 256 to 4096 bytes. */
static inline uint8_t wire_mtu_code(uint16_t bytes)
{
    return bytes < 256 ? 1 : 24 - __builtin_clz(bytes);
}

/* The OUI in a whole datagram; 0 if its class has none. */
uint32_t wire_mad_vendor(const uint8_t mad[WIRE_MAD_SIZE]);

/* As Linux's ib_response_mad() decides it. */
bool wire_mad_is_response(const struct wire_mad_header *header);

/* Makes a request's header that of its response. */
void wire_mad_answer(uint8_t bytes[WIRE_MAD_HEADER_SIZE], uint16_t status);

/* ClassPortInfo, of a class that redirects nothing. */
#define WIRE_CLASS_PORT_INFO      0x01
#define WIRE_CLASS_PORT_INFO_SIZE 72

void wire_class_port_info_encode(uint8_t class_version, uint16_t capabilities,
                                 uint32_t more_capabilities,
                                 uint8_t bytes[WIRE_CLASS_PORT_INFO_SIZE]);
