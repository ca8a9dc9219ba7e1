/* What a program's card can do, beyond what a guest's can too. */
#include "verbs/mlx5/devx/devx.h"

#include "mlx5/indirect_key.h"

static const struct fw_claim claims[] = {
    {FW_GENERAL, FW_FIELD(0x100, 8), 1},                        /* levels of indirect keys */
    {FW_GENERAL, FW_FIELD(0x108, 1), 1},                        /* KSM */
    {FW_GENERAL, FW_FIELD(0x11a, 6), FW_LOG_MAX_KEY_PIECES},    /* in an indirect key */
    {FW_GENERAL, FW_FIELD(0x12a, 6), FW_LOG_MAX_DEPTH},         /* of a DCI */
    {FW_GENERAL, FW_FIELD(0x13a, 6), FW_LOG_MAX_DEPTH},         /* of a DCT */
    {FW_GENERAL, FW_FIELD(0x21a, 1), 1},                        /* DC */
    {FW_GENERAL, FW_FIELD(0x220, 1), 1},                        /* a CQ can ignore overruns */
    {FW_GENERAL, FW_FIELD(0x2b0, 16), FW_MAX_RECEIVE_SIZE / 2}, /* no QP has 32 SGEs */
    {FW_GENERAL, FW_FIELD(0x2d0, 16), MLX5_MAX_ENTRY_SIZE},     /* of a DCI */
    {FW_ATOMICS, FW_FIELD(0xd0, 16), 8},                        /* bytes, on DC */
    {FW_ROCE, FW_FIELD(0x04, 1), 0},                            /* we pick UDP source ports */
    {0},
};

static uint32_t log_of_limit(uint32_t limit)
{
    return 31 - __builtin_clz(limit);
}

bool devx_query_capabilities(struct fw_command *command)
{
    bool is_infiniband = context_of(devx_call_of(command)->context)->device->port.subnet;
    const struct fw_claim device_claims[] = {
        {FW_GENERAL, FW_FIELD(0x9b, 5), log_of_limit(profile()->qps)},
        {FW_GENERAL, FW_FIELD(0xdb, 5), log_of_limit(profile()->cqs)},
        {FW_GENERAL, FW_FIELD(0xea, 6), log_of_limit(profile()->mrs)},
        {FW_GENERAL, FW_FIELD(0x200, 1), is_infiniband}, /* compact address vectors */
        {FW_GENERAL, FW_FIELD(0x32b, 5), log_of_limit(profile()->pds)},
        {FW_GENERAL, FW_FIELD(0x383, 5), log_of_limit(profile()->srqs)}, /* RMPs */
        {0},
    };

    fw_query_capabilities(command, is_infiniband);
    fw_put_claims(command, claims);
    fw_put_claims(command, device_claims);
    return true;
}

/* An answer of zeroes says so. */
bool devx_query_bonding(struct fw_command *command)
{
    return fw_accept(command, "the port is in no bond");
}
