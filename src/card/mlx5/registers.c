/* The registers behind ACCESS_REG. A handler turns the register's bytes into its answer. */
#include "adapter/bridge_subnet.h"
#include "card/mlx5/inside.h"

struct access {
    struct fw_command *command;
    struct cx5 *card;
    uint8_t *bytes;
    bool writing;
};

static bool access_mtu(const struct access *access)
{
    enum { LARGEST = FW_FIELD(0x20, 16), WANTED = FW_FIELD(0x40, 16), ACTIVE = FW_FIELD(0x60, 16) };
    struct chassis *chassis = &access->card->chassis;
    unsigned wanted = fw_get(access->bytes, WANTED);

    if (access->writing && wanted > MAX_PORT_MTU)
        return fw_refuse(access->command, FW_BAD_PARAMETER, "MTU %u is over %d", wanted,
                         MAX_PORT_MTU);
    if (access->writing)
        chassis->mtu = wanted;
    fw_put(access->bytes, LARGEST, MAX_PORT_MTU);
    fw_put(access->bytes, WANTED, chassis->mtu);
    fw_put(access->bytes, ACTIVE, chassis->mtu);
    return fw_accept(access->command, ", frames of up to %u bytes", chassis->mtu);
}

static bool access_speed(const struct access *access)
{
    enum {
        POSSIBLE = FW_FIELD(0x60, 32),
        WANTED = FW_FIELD(0xc0, 32),
        ACTIVE = FW_FIELD(0x120, 32)
    };
    enum { COPPER_100_GBIT = 1 << 20 };

    if (access->writing && !(fw_get(access->bytes, WANTED) & COPPER_100_GBIT))
        return fw_check(access->command, "the port has only 100GBASE-CR4");
    fw_put(access->bytes, POSSIBLE, COPPER_100_GBIT);
    fw_put(access->bytes, WANTED, COPPER_100_GBIT);
    fw_put(access->bytes, ACTIVE, access->card->chassis.port.is_up ? COPPER_100_GBIT : 0);
    return true;
}

static bool access_status(const struct access *access)
{
    enum { WANTED = FW_FIELD(0x14, 4), ACTIVE = FW_FIELD(0x1c, 4), SETS = FW_FIELD(0x20, 1) };
    enum { UP = 1, DOWN = 2 };
    struct chassis *chassis = &access->card->chassis;

    if (access->writing && fw_get(access->bytes, SETS))
        chassis->is_open = fw_get(access->bytes, WANTED) != DOWN;
    chassis_follow_carrier(chassis);
    fw_put(access->bytes, WANTED, chassis->is_open ? UP : DOWN);
    fw_put(access->bytes, ACTIVE, chassis->port.is_up ? UP : DOWN);
    return fw_accept(access->command, ", the port is %s", chassis->is_open ? "open" : "closed");
}

static bool access_pause(const struct access *access)
{
    static const struct fw_unmodelled unmodelled[] = {
        FW_UNMODELLED(0x40, 16, "sending pause frames"),
        FW_UNMODELLED(0x60, 16, "obeying pause frames"),
        {0},
    };

    return fw_check(access->command, fw_find_unmodelled(unmodelled, access->bytes));
}

/* The other groups count errors of the wire, priorities and sizes, and stay 0. */
static bool access_counters(const struct access *access)
{
    enum { GROUP = FW_FIELD(0x1a, 6), IEEE_802_3 = 0, RDMA = 0x20, COUNTERS_AT = 8, SIZE = 0x100 };
    enum { RECEIVE_ERRORS = FW_FIELD(0x60, 16), DISCARDS = FW_FIELD(0x90, 16) };
    const struct port_counters *rdma = access->card->chassis.shard->hca.counters;
    const struct frame_statistics *all = &access->card->chassis.statistics;
    const uint64_t counters[] = {
        [0] = all->sent.all.frames,
        [1] = all->received.all.frames,
        [4] = all->sent.all.bytes,
        [5] = all->received.all.bytes,
        [6] = all->sent.multicasts.frames,
        [7] = all->sent.broadcasts.frames,
        [8] = all->received.multicasts.frames,
        [9] = all->received.broadcasts.frames,
        [12] = all->bad_lengths,
    };

    memset(access->bytes + COUNTERS_AT, 0, SIZE - COUNTERS_AT);
    for (size_t i = 0; fw_get(access->bytes, GROUP) == IEEE_802_3 && i < ARRAY_SIZE(counters); i++)
        store_be64(access->bytes + COUNTERS_AT + i * sizeof(*counters), counters[i]);
    if (fw_get(access->bytes, GROUP) == RDMA) {
        fw_put(access->bytes, RECEIVE_ERRORS, MIN(rdma->port_rcv_errors, UINT16_MAX));
        fw_put(access->bytes, DISCARDS, MIN(rdma->port_xmit_discards, UINT16_MAX));
    }
    return fw_check(access->command, access->writing ? "the counters can only be read" : NULL);
}

static bool access_capabilities(const struct access *access)
{
    enum { MASK = FW_FIELD(0x20, 32) };
    struct chassis *chassis = &access->card->chassis;

    if (!chassis_is_infiniband(chassis))
        return fw_check(access->command, "it needs an InfiniBand port");
    if (access->writing)
        bridge_subnet_configure(chassis->link, fw_get(access->bytes, MASK), 0);
    fw_put(access->bytes, MASK, port_record(&chassis->port)->capabilities);
    return fw_accept(access->command, ", %#x", port_record(&chassis->port)->capabilities);
}

static bool access_description(const struct access *access)
{
    struct cx5 *card = access->card;

    if (access->writing)
        memcpy(card->port.description, access->bytes, SUBNET_TEXT_SIZE);
    if (access->writing && chassis_is_infiniband(&card->chassis))
        bridge_subnet_describe(card->chassis.link, card->port.description);
    memcpy(access->bytes, card->port.description, SUBNET_TEXT_SIZE);
    return true;
}

static bool access_byte_order(const struct access *access)
{
    enum { IS_BIG = FW_FIELD(0x00, 1), WE_ARE_BIG = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ };

    if (access->writing)
        access->card->swaps_atomics = fw_get(access->bytes, IS_BIG) != WE_ARE_BIG;
    fw_put(access->bytes, IS_BIG, access->card->swaps_atomics != WE_ARE_BIG);
    return fw_accept(access->command, ", the host is %s-endian",
                     fw_get(access->bytes, IS_BIG) ? "big" : "little");
}

static const struct known_register {
    uint16_t id;
    const char *name;
    bool (*handle)(const struct access *access);
    enum cx5_phase earliest;
} registers[] = {
    {0x5001, "PCAP", access_capabilities, CX5_OPEN},
    {0x5003, "PMTU", access_mtu, CX5_OPEN},
    {0x5004, "PTYS", access_speed, CX5_OPEN},
    {0x5006, "PAOS", access_status, CX5_OPEN},
    {0x5007, "PFCC", access_pause, CX5_OPEN},
    {0x5008, "PPCNT", access_counters, CX5_OPEN},
    {0x6001, "NODE_DESC", access_description, CX5_OPEN},
    {0x7004, "HOST_ENDIANNESS", access_byte_order, CX5_ENABLED},
};

bool cx5_access_register(struct fw_command *command)
{
    enum { ID = FW_FIELD(0x50, 16), DATA_AT = FW_BYTE(0x80), LARGEST = 0x100, WRITES = 0 };
    struct access access = {command, command->device,
                            memcpy(command->out + DATA_AT, command->in + DATA_AT, LARGEST),
                            command->variant == WRITES};
    unsigned id = fw_get(command->in, ID);

    for (const struct known_register *known = registers; known < registers + ARRAY_SIZE(registers);
         known++) {
        if (known->id != id)
            continue;
        if (access.card->phase < known->earliest)
            return fw_refuse(command, FW_BAD_SYSTEM_STATE, "INIT_HCA must come first");
        fw_accept(command, "%s %s", access.writing ? "writing" : "reading", known->name);
        return known->handle(&access);
    }
    return fw_refuse(command, FW_BAD_PARAMETER, "register %#x is not modelled", id);
}
