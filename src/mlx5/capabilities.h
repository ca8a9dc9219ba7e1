/* What QUERY_HCA_CAP tells, and the limits that decoders hold a driver to. */
#pragma once

#include "mlx5/command.h"

enum {
    FW_LOG_MAX_ENTRIES = 15, /* of a queue for requests */
    FW_LOG_MAX_COMPLETIONS = 22,
    FW_LOG_MAX_DEPTH = 4, /* of READs and atomics */
    FW_MAX_RECEIVE_SIZE = 512,
    FW_CLOCK_KHZ = 1000000, /* so the clock counts nanoseconds */
    FW_CAPABILITIES_AT = FW_BYTE(0x80),
};

enum fw_capability_group {
    FW_GENERAL = 0,
    FW_ETHERNET = 1,
    FW_ATOMICS = 3,
    FW_ROCE = 4,
    FW_FLOW_TABLES = 7,
};

/* A list ends with an entry of zeroes. */
struct fw_claim {
    enum fw_capability_group group;
    unsigned field;
    uint32_t value;
};

/* Adds a list's claims for the group that a QUERY_HCA_CAP asks about. */
void fw_put_claims(struct fw_command *command, const struct fw_claim *claims);

/* Answers with what holds for both faces. A face then adds its own. */
bool fw_query_capabilities(struct fw_command *command, bool is_infiniband);
