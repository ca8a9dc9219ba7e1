#include "mlx5/dct.h"

#include "hca/published.h"
#include "mlx5/queues.h"
#include "wire/packet.h"

enum {
    USER_INDEX = FW_FIELD(0x28, 24),
    CQ = FW_FIELD(0x48, 24),
    MAY_READ = FW_FIELD(0x6c, 1),
    MAY_WRITE = FW_FIELD(0x6d, 1),
    MAY_ATOMIC = FW_FIELD(0x6e, 1),
    RNR_TIMER = FW_FIELD(0x93, 5),
    SRQ = FW_FIELD(0xa8, 24),
    PD = FW_FIELD(0xc8, 24),
    TRAFFIC_CLASS = FW_FIELD(0xe0, 8),
    FLOW_LABEL = FW_FIELD(0xec, 20),
    KEY = FW_FIELD(0x100, 64),
    MTU = FW_FIELD(0x145, 3),
    PORT = FW_FIELD(0x148, 8),
    PKEY_INDEX = FW_FIELD(0x150, 16),
    GID_INDEX = FW_FIELD(0x168, 8),
    HOP_LIMIT = FW_FIELD(0x178, 8),
};

bool fw_dct_decode(struct fw_command *command, struct fw_dct *dct)
{
    static const struct fw_unmodelled unmodelled[] = {
        FW_UNMODELLED(0x18, 4, "offloading a rendezvous"),
        {0},
    };
    const uint8_t *context = command->in + FW_CONTEXT_AT;

    *dct = (struct fw_dct){
        .key = fw_get(context, KEY),
        .pd = fw_get(context, PD),
        .cq = fw_get(context, CQ),
        .srq = fw_get(context, SRQ),
        .user_index = fw_get(context, USER_INDEX),
        .flow_label = fw_get(context, FLOW_LABEL),
        .mtu = 128 << fw_get(context, MTU),
        .pkey_index = fw_get(context, PKEY_INDEX),
        .access = (fw_get(context, MAY_READ) ? HCA_REMOTE_READ : 0) |
                  (fw_get(context, MAY_WRITE) ? HCA_REMOTE_WRITE : 0) |
                  (fw_get(context, MAY_ATOMIC) ? HCA_REMOTE_ATOMIC : 0),
        .rnr_timer = fw_get(context, RNR_TIMER),
        .gid_index = fw_get(context, GID_INDEX),
        .hop_limit = fw_get(context, HOP_LIMIT),
        .traffic_class = fw_get(context, TRAFFIC_CLASS),
    };
    if (fw_get(context, PORT) > 1) /* 0 leaves the choice to the card */
        return fw_check(command, "the card has only port 1");
    if (dct->mtu < 256 || dct->mtu > WIRE_MAX_MTU)
        return fw_check(command, "its MTU is not 256 to 4096");
    return fw_check(command, fw_find_unmodelled(unmodelled, context));
}
