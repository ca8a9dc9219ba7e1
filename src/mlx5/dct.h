/* The context of a DC target. */
#pragma once

#include "mlx5/command.h"

struct fw_dct {
    uint64_t key;
    uint32_t pd, cq, srq, user_index, flow_label;
    uint16_t mtu, pkey_index;
    uint8_t access; /* enum hca_access */
    uint8_t rnr_timer, gid_index, hop_limit, traffic_class;
};

/* For CREATE_DCT. Returns false if it has refused the command. */
bool fw_dct_decode(struct fw_command *command, struct fw_dct *dct);
