#include "card/mlx4/infiniband.h"

#include "adapter/bridge_subnet.h"
#include "adapter/management/management.h"

enum { MTU_4096 = 5 };

enum status infiniband_query_port(struct card *card, struct command *command)
{
    enum { LINK_UP = 0x80, TYPE_INFINIBAND = 0x01, WIDTHS_1X_4X = 3 };
    bool up = port_state(&card->chassis.port) > PORT_DOWN;
    uint8_t *out = command->out;

    out[0x00] = TYPE_INFINIBAND | (up ? LINK_UP : 0);
    out[0x01] = MTU_4096;
    out[0x06] = WIDTHS_1X_4X;
    out[0x07] = __builtin_ctz(SUBNET_GUIDS) << 4 | __builtin_ctz(SUBNET_PKEYS);
    out[0x0a] = LOG_PORT_TABLE_SIZE << 4 | LOG_PORT_TABLE_SIZE; /* drivers warn of fewer MACs */
    out[0x0b] = 1;                                              /* virtual lanes */
    store_be16(out + 0x12,
               load_be16(card->chassis.mac)); /* iPXE makes its IPoIB address from this */
    store_be32(out + 0x14, load_be32(card->chassis.mac + 2));
    return command_accept(command, "InfiniBand, GUID %016" PRIx64 ", link %s",
                          chassis_guid(&card->chassis), up ? "up" : "down");
}

enum status infiniband_set_port(struct card *card, struct command *command)
{
    enum { SETS_MTU = 1 << 22, MTU_SHIFT = 12, CAPABILITIES = 4, SNIFFERS = 32 };
    static const struct unmodelled unmodelled[] = {
        UNMODELLED(0, 1 << 0, "resetting the count of Q_Key violations"),
        UNMODELLED(0, 7 << 16, "setting a GUID"),
        UNMODELLED(SNIFFERS, 3 << 24, "sniffing"),
        UNMODELLED(SNIFFERS + 4, 3 << 24, "sniffing"),
        {0},
    };
    uint32_t flags = load_be32(command->in);
    unsigned mtu = flags >> MTU_SHIFT & 0xf;
    const char *defect = unmodelled_find(unmodelled, command->in);

    if (command->variant || command->modifier >> 8)
        defect = "an InfiniBand port needs opcode modifier 0, and has no tables to set";
    else if (flags & SETS_MTU && (mtu == 0 || mtu > MTU_4096))
        defect = "its MTU is not 256 to 4096";
    if (defect)
        return command_refuse(command, STATUS_BAD_PARAMETER, "%s", defect);
    bridge_subnet_configure(card->chassis.link, load_be32(command->in + CAPABILITIES),
                            flags & SETS_MTU ? 128 << mtu : 0);
    return command_accept(command, "capabilities %#x, MTU %u",
                          port_record(&card->chassis.port)->capabilities,
                          port_record(&card->chassis.port)->mtu);
}

enum status infiniband_answer_mad(struct card *card, struct command *command)
{
    enum { IGNORES_KEY = 1 << 0 };
    struct wire_mad_header header = wire_mad_header_decode(command->in);
    uint8_t *mad = memcpy(command->out, command->in, WIRE_MAD_SIZE);

    if (port_check_number(command))
        return STATUS_BAD_PARAMETER;

    const char *defect = chassis_answer_mad(&card->chassis, mad, command->variant & IGNORES_KEY);

    if (defect)
        return command_refuse(command, STATUS_BAD_PACKET, "%s", defect);
    return command_accept(command, "class %#x, method %#x, attribute %#x: status %#x",
                          header.management_class, header.method, header.attribute,
                          wire_mad_header_decode(mad).status & INT16_MAX);
}

static void follow_pkeys(struct card *card)
{
    for (uint32_t slot = 0; slot < card->qps.count; slot++) {
        struct qp *qp = card->qps.objects[slot];

        if (qp)
            chassis_follow_pkeys(&card->chassis, &qp->engine.hca);
    }
}

static void report_port_info(struct card *card, uint32_t changes)
{
    const struct subnet_port *record = &card->chassis.port.seen;
    uint8_t data[PORT_MANAGEMENT_DATA_SIZE] = {[11] = record->manager_service_level};

    store_be16(data, record->manager_lid);
    store_be16(data + 2, record->lid);
    store_be32(data + 4, changes);
    store_be64(data + 12, record->gid_prefix);
    eq_report_port_management(card, WIRE_SMP_PORT, data);
}

/* The event names a block of the table and its entries. This one says that all may have changed. */
static void report_table(struct card *card, uint8_t attribute, unsigned blocks, uint32_t entries)
{
    uint8_t data[PORT_MANAGEMENT_DATA_SIZE] = {0};

    store_be32(data + 4, entries);
    for (unsigned block = 0; block < blocks; block++) {
        store_be32(data, block);
        eq_report_port_management(card, attribute, data);
    }
}

void infiniband_report(struct chassis *chassis, enum port_event event)
{
    enum { MANAGER_LID = 1, PREFIX = 2, LID = 4, REREGISTER = 8, MANAGER_LEVEL = 16 };
    struct card *card = card_of(chassis);

    switch (event) {
    case PORT_GIDS_CHANGED:
        report_port_info(card, PREFIX);
        report_table(card, WIRE_SMP_GUIDS, 1, 0xff);
        break;
    case PORT_PKEYS_CHANGED:
        follow_pkeys(card);
        report_table(card, WIRE_SMP_PKEYS, SUBNET_PKEYS / 32, UINT32_MAX);
        break;
    case PORT_LID_CHANGED:
        report_port_info(card, LID);
        break;
    case PORT_MANAGER_CHANGED:
        report_port_info(card, MANAGER_LID | MANAGER_LEVEL);
        break;
    default:
        report_port_info(card, REREGISTER);
    }
}
