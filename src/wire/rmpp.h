/*
 * The header of the reliable multi-packet protocol (RMPP), which carries a long management message
 * in segments: chapter 13.6 of the specification. Each segment repeats all the message's headers.
 */
#pragma once

#include "wire/mad_header.h"

#define WIRE_RMPP_VERSION 1
#define WIRE_RMPP_END     36 /* a payload counts from here, and so includes the class's header */

enum wire_rmpp_type { WIRE_RMPP_DATA = 1, WIRE_RMPP_ACK, WIRE_RMPP_STOP, WIRE_RMPP_ABORT };
enum wire_rmpp_flag { WIRE_RMPP_ACTIVE = 1, WIRE_RMPP_FIRST = 2, WIRE_RMPP_LAST = 4 };

enum wire_rmpp_status {
    WIRE_RMPP_NO_RESOURCES = 1,
    WIRE_RMPP_TOO_SLOW = 118,
    WIRE_RMPP_BAD_SEGMENT = 120,
    WIRE_RMPP_BAD_TYPE = 121,
    WIRE_RMPP_WINDOW_TOO_SMALL = 122,
    WIRE_RMPP_SEGMENT_TOO_BIG = 123,
    WIRE_RMPP_BAD_STATUS = 124,
    WIRE_RMPP_BAD_VERSION = 125,
};

#define WIRE_RMPP_ANY_TIME 0x1f

struct wire_rmpp {
    uint8_t version, type, response_time, flags, status;
    uint32_t segment; /* from 1 */
    uint32_t extent;  /* of data, the payload's length; of an ACK, the last segment that may come */
};

void wire_rmpp_encode(const struct wire_rmpp *header, uint8_t mad[WIRE_RMPP_END]);
struct wire_rmpp wire_rmpp_decode(const uint8_t mad[WIRE_RMPP_END]);

/* Where the data of a class starts; 0 if the class does not have this header. */
unsigned wire_rmpp_data_at(uint8_t management_class);

bool wire_rmpp_is_active(const uint8_t mad[WIRE_RMPP_END]);
