/* What the card claims beyond what both faces do. */
#include "card/mlx5/ethernet.h"
#include "card/mlx5/keys.h"

static const struct fw_claim everywhere[] = {
    {FW_GENERAL, FW_FIELD(0x9b, 5), CX5_LOG_MAX_OBJECTS},    /* QPs */
    {FW_GENERAL, FW_FIELD(0xab, 5), CX5_LOG_MAX_OBJECTS},    /* SRQs */
    {FW_GENERAL, FW_FIELD(0xdb, 5), CX5_LOG_MAX_OBJECTS},    /* CQs */
    {FW_GENERAL, FW_FIELD(0xe0, 8), FW_LOG_MAX_COMPLETIONS}, /* in an EQ */
    {FW_GENERAL, FW_FIELD(0xea, 6), CX5_LOG_MAX_KEYS},
    {FW_GENERAL, FW_FIELD(0xfc, 4), __builtin_ctz(CX5_MAX_EQS)},
    {FW_GENERAL, FW_FIELD(0x100, 8), CX5_MAX_KEY_DEPTH},
    {FW_GENERAL, FW_FIELD(0x118, 1), 1}, /* a key's list may be changed at any offset */
    {FW_GENERAL, FW_FIELD(0x11a, 6), CX5_LOG_MAX_INDIRECT_PIECES},
    {FW_GENERAL, FW_FIELD(0x1cc, 4), 1}, /* traffic classes */
    {FW_GENERAL, FW_FIELD(0x20a, 2), 2}, /* a change of a key needs no fence */
    {FW_GENERAL, FW_FIELD(0x215, 1), 1}, /* data in completions */
    {FW_GENERAL, FW_FIELD(0x221, 2), 3}, /* resizing and moderating CQs */
    {FW_GENERAL, FW_FIELD(0x228, 1), 1}, /* blocking a QP's own multicast */
    {FW_GENERAL, FW_FIELD(0x231, 1), 1}, /* indirect keys, and so windows */
    {FW_GENERAL, FW_FIELD(0x238, 1), 1}, /* a datagram may have another source QP */
    {FW_GENERAL, FW_FIELD(0x23c, 1), 1}, /* XRC */
    {FW_GENERAL, FW_FIELD(0x24a, 6), 5}, /* log of the BAR's size in MiB */
    {FW_GENERAL, FW_FIELD(0x260, 2), 3}, /* BlueFlame, and SET_DRIVER_VERSION */
    {FW_GENERAL, FW_FIELD(0x26b, 5), CX5_LOG_BLUEFLAME_SIZE},
    {FW_GENERAL, FW_FIELD(0x2e8, 24), CX5_MAX_GROUP_QPS},
    {FW_GENERAL, FW_FIELD(0x318, 8), CX5_LOG_MAX_GROUPS},
    {FW_GENERAL, FW_FIELD(0x323, 5), CX5_LOG_MAX_OBJECTS}, /* transport domains */
    {FW_GENERAL, FW_FIELD(0x32b, 5), CX5_LOG_MAX_OBJECTS}, /* PDs */
    {FW_GENERAL, FW_FIELD(0x33b, 5), CX5_LOG_MAX_OBJECTS}, /* XRC domains */
    {FW_GENERAL, FW_FIELD(0x383, 5), CX5_LOG_MAX_OBJECTS}, /* RMPs */
    {FW_GENERAL, FW_FIELD(0x3db, 5), FW_LOG_MAX_ENTRIES},  /* in a work queue */
    {0},
};

static const struct fw_claim on_ethernet[] = {
    {FW_GENERAL, FW_FIELD(0x181, 1), 1}, /* the vport's counters stand in for a performance agent */
    {FW_GENERAL, FW_FIELD(0x184, 1), 1}, /* an RQ's set of counters can be changed */
    {FW_GENERAL, FW_FIELD(0x1a6, 1), 1}, /* flow tables */
    {FW_GENERAL, FW_FIELD(0x21c, 1), 1}, /* Ethernet's offloads */
    {FW_GENERAL, FW_FIELD(0x262, 1), 1}, /* short frames are padded */
    {FW_GENERAL, FW_FIELD(0x363, 5), CX5_LOG_MAX_OBJECTS}, /* RQs */
    {FW_GENERAL, FW_FIELD(0x36b, 5), CX5_LOG_MAX_OBJECTS}, /* SQs */
    {FW_GENERAL, FW_FIELD(0x373, 5), CX5_LOG_MAX_OBJECTS}, /* TIRs */
    {FW_GENERAL, FW_FIELD(0x37b, 5), CX5_LOG_MAX_OBJECTS}, /* TISs */
    {FW_GENERAL, FW_FIELD(0x38b, 5), CX5_LOG_MAX_OBJECTS}, /* RQTs */
    {FW_GENERAL, FW_FIELD(0x393, 5), CX5_LOG_MAX_SPREAD},
    {FW_GENERAL, FW_FIELD(0x3f3, 5), 10}, /* log of the vport's multicast list */
    {FW_GENERAL, FW_FIELD(0x3fb, 5), 7},  /* and unicast list */
    {FW_GENERAL, FW_FIELD(0x3eb, 5), 12}, /* and list of VLANs */

    {FW_ETHERNET, FW_FIELD(0x00, 2), 3}, /* checksums, and stripping VLAN tags */
    {FW_ETHERNET, FW_FIELD(0x07, 2), 3}, /* inserting tags, and a TIR's choice of loopback */
    {FW_ETHERNET, FW_FIELD(0x0b, 5), CX5_LOG_MAX_LARGE_SEND},
    {FW_ETHERNET, FW_FIELD(0x12, 2), 2}, /* no header needs to be inline */
    {FW_ETHERNET, FW_FIELD(0x14, 4), CX5_LOG_MAX_SPREAD},
    {FW_ETHERNET, FW_FIELD(0x23, 1), 1}, /* a completion's checksum covers the whole frame */

    {FW_FLOW_TABLES, FW_FIELD(0x00, 2), 3},    /* several destinations, of both kinds */
    {FW_FLOW_TABLES, FW_FIELD(0x200, 1), 1},   /* tables for received frames */
    {FW_FLOW_TABLES, FW_FIELD(0x202, 1), 1},   /* counters */
    {FW_FLOW_TABLES, FW_FIELD(0x203, 4), 0xf}, /* changing entries, the root and a miss's table */
    {FW_FLOW_TABLES, FW_FIELD(0x215, 1), 1},   /* an entry may lead to a table of any level */
    {FW_FLOW_TABLES, FW_FIELD(0x222, 6), CX5_LOG_MAX_FLOW_TABLE},
    {FW_FLOW_TABLES, FW_FIELD(0x238, 8), UINT8_MAX}, /* levels */
    {FW_FLOW_TABLES, FW_FIELD(0x278, 8), CX5_LOG_MAX_OBJECTS},
    {FW_FLOW_TABLES, FW_FIELD(0x298, 8), CX5_LOG_MAX_DESTINATIONS},
    {FW_FLOW_TABLES, FW_FIELD(0x2b8, 8), CX5_LOG_MAX_OBJECTS}, /* entries */
    {FW_FLOW_TABLES, FW_FIELD(0x300, 32), CX5_FLOW_FIELDS},
    {FW_FLOW_TABLES, FW_FIELD(0x380, 32), CX5_FLOW_FIELDS}, /* each with any mask */
    {0},
};

bool cx5_query_capabilities(struct fw_command *command)
{
    const struct cx5 *card = command->device;
    bool is_infiniband = chassis_is_infiniband(&card->chassis);

    fw_put_claims(command, everywhere);
    if (!is_infiniband)
        fw_put_claims(command, on_ethernet);
    return fw_query_capabilities(command, is_infiniband);
}

/* A driver writes back what it has read. It may lower a limit, and then keeps to it by itself. */
bool cx5_set_capabilities(struct fw_command *command)
{
    static const struct fw_unmodelled unmodelled[] = {
        FW_UNMODELLED(0x190, 16, "a larger table of P_Keys"),
        FW_UNMODELLED(0x210, 2, "checking the signatures of commands"),
        FW_UNMODELLED(0x21a, 1, "DC"),
        FW_UNMODELLED(0x240, 1, "packing UARs"),
        FW_UNMODELLED(0x490, 16, "a UAR of more than 4 KiB"),
        {0},
    };
    unsigned group = command->variant >> 1;

    return fw_check(command, group == FW_GENERAL
                                 ? fw_find_unmodelled(unmodelled, command->in + FW_CAPABILITIES_AT)
                                 : NULL) &&
           fw_accept(command, "group %#x", group);
}
