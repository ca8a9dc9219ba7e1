#include "mlx5/capabilities.h"

#include "hca/qp.h"
#include "port/port.h"
#include "wire/mlx5/send_entry.h"

_Static_assert(1 << FW_LOG_MAX_DEPTH == HCA_MAX_RESPONDER_DEPTH, "the engine has that depth");
_Static_assert(FW_MAX_RECEIVE_SIZE / MLX5_UNIT <= HCA_MAX_SGES, "each unit becomes an SGE");
_Static_assert(SUBNET_PKEYS == 128 && SUBNET_GUIDS == 8, "a claim of 0 stands for these sizes");

static const struct fw_claim everywhere[] = {
    {FW_GENERAL, FW_FIELD(0x80, 8), FW_LOG_MAX_ENTRIES},     /* in an SRQ */
    {FW_GENERAL, FW_FIELD(0x88, 8), FW_LOG_MAX_ENTRIES},     /* in a QP */
    {FW_GENERAL, FW_FIELD(0xc8, 8), FW_LOG_MAX_COMPLETIONS}, /* in a CQ */
    {FW_GENERAL, FW_FIELD(0x109, 7), 64},                    /* log of a region's size */
    {FW_GENERAL, FW_FIELD(0x14a, 6), FW_LOG_MAX_DEPTH},      /* as requester */
    {FW_GENERAL, FW_FIELD(0x15a, 6), FW_LOG_MAX_DEPTH},      /* as responder */
    {FW_GENERAL, FW_FIELD(0x1ab, 5), 16},                    /* ACK delay */
    {FW_GENERAL, FW_FIELD(0x1b8, 8), 1},                     /* ports */
    {FW_GENERAL, FW_FIELD(0x1c3, 5), 30},                    /* log of a message's size */
    {FW_GENERAL, FW_FIELD(0x1fc, 4), 1},                     /* completions have a user index */
    {FW_GENERAL, FW_FIELD(0x21e, 1), 1},                     /* atomics */
    {FW_GENERAL, FW_FIELD(0x23d, 3), 7},                     /* UD, UC and RC */
    {FW_GENERAL, FW_FIELD(0x258, 8), 12},                    /* log of the smallest page */
    {FW_GENERAL, FW_FIELD(0x290, 16), MLX5_MAX_ENTRY_SIZE},
    {FW_GENERAL, FW_FIELD(0x2b0, 16), FW_MAX_RECEIVE_SIZE},
    {FW_GENERAL, FW_FIELD(0x4c0, 32), FW_CLOCK_KHZ / 1000},
    {FW_GENERAL, FW_FIELD(0x4e0, 32), FW_CLOCK_KHZ},
    {FW_ATOMICS, FW_FIELD(0x40, 2), 1},  /* results are in the host's byte order */
    {FW_ATOMICS, FW_FIELD(0x46, 1), 1},  /* which is supported */
    {FW_ATOMICS, FW_FIELD(0x90, 16), 3}, /* compare and swap; fetch and add */
    {FW_ATOMICS, FW_FIELD(0xb0, 16), 8}, /* bytes */
    {0},
};

static const struct fw_claim on_ethernet[] = {
    {FW_GENERAL, FW_FIELD(0x1b6, 2), 1}, /* the port's type */
    {FW_GENERAL, FW_FIELD(0x21d, 1), 1}, /* RoCE */
    {FW_ROCE, FW_FIELD(0x04, 1), 1},     /* the driver picks UDP source ports */
    {FW_ROCE, FW_FIELD(0x8c, 4), 7},     /* a GRH, IPv4 and IPv6 */
    {FW_ROCE, FW_FIELD(0x98, 8), 5},     /* versions 1 and 2 */
    {FW_ROCE, FW_FIELD(0xb0, 16), WIRE_ROCE_UDP_PORT},
    {FW_ROCE, FW_FIELD(0xc0, 16), 0xffff}, /* the highest source port */
    {FW_ROCE, FW_FIELD(0xd0, 16), 0xc000}, /* and the lowest */
    {FW_ROCE, FW_FIELD(0xf0, 16), PORT_MAX_GIDS},
    {0},
};

/* The variant's low bit chooses between the highest values and those in force, which are equal. */
static unsigned group_of(const struct fw_command *command)
{
    return command->variant >> 1;
}

void fw_put_claims(struct fw_command *command, const struct fw_claim *claims)
{
    for (; claims->field; claims++)
        if (claims->group == group_of(command))
            fw_put(command->out + FW_CAPABILITIES_AT, claims->field, claims->value);
}

bool fw_query_capabilities(struct fw_command *command, bool is_infiniband)
{
    fw_put_claims(command, everywhere);
    if (!is_infiniband)
        fw_put_claims(command, on_ethernet);
    return fw_accept(command, "group %#x", group_of(command));
}
