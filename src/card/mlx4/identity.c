/* What the card says that it is and can do. It claims only what works. */
#include "card/mlx4/firmware.h"

#include "card/mlx4/cq.h"
#include "card/mlx4/qp.h"
#include "card/mlx4/srq.h"
#include "ethernet/offload.h"

#include <stdio.h>

#define BIT(number) (1ULL << (number))

#define CAPABLE_OF_TRANSPORTS   (BIT(0) | BIT(1) | BIT(2)) /* RC, UC, UD */
#define CAPABLE_OF_SRQS         BIT(6)
#define CAPABLE_OF_KEY_COUNTERS (BIT(8) | BIT(9)) /* of P_Key and Q_Key violations */
#define CAPABLE_OF_LARGE_SENDS  BIT(15)
#define CAPABLE_OF_WINDOWS      BIT(16)
#define CAPABLE_OF_ATOMICS      BIT(18)
#define CAPABLE_OF_MULTICAST    BIT(21)
#define CAPABLE_OF_ROCE         BIT(30)
#define CAPABLE_OF_UDP_RSS      BIT(40)
#define CAPABLE_OF_STEERING     (BIT(41) | BIT(42)) /* "B0": unicast and multicast, by MCG entries */
#define CAPABLE_OF_COUNTERS     BIT(48)
#define CAPABLE_OF_PORT_EVENTS  BIT(59) /* for what a subnet manager changes */

/* In the word of memory management extensions. */
#define CAPABLE_OF_TYPE_2B_WINDOWS   (BIT(1) | BIT(9))
#define CAPABLE_OF_INVALIDATION      (BIT(6) | BIT(7))
#define CAPABLE_OF_FAST_REGISTRATION BIT(11)
#define CAPABLE_OF_ROCE_V2           BIT(19)

enum { FLAGS = 0x40, EXTENSIONS = 0x94 };
enum { RSS_TOEPLITZ = 0x10, ACK_DELAY = 15, MELLANOX_OUI = 0x0002c9 };

static const struct capability {
    uint8_t offset, size;
    uint64_t value;
} capabilities[] = {
    {0x10, 1, LOG_MAX_WQES}, /* of an SRQ */
    {0x11, 1, LOG_MAX_WQES},
    {0x12, 1, LOG_RESERVED_QPS},
    {0x13, 1, LOG_MAX_QPS},
    {0x14, 1, LOG_RESERVED_OTHERS << 4}, /* SRQs */
    {0x15, 1, LOG_MAX_SRQS},
    {0x19, 1, LOG_MAX_EQES_OR_CQES},
    {0x1a, 1, LOG_RESERVED_OTHERS}, /* CQs */
    {0x1b, 1, LOG_MAX_CQS},
    {0x1d, 1, LOG_MAX_MPTS},
    {0x1e, 1, LOG_RESERVED_OTHERS}, /* EQs */
    {0x1f, 1, LOG_MAX_EQS},
    {0x20, 1, LOG_RESERVED_OTHERS << 4}, /* MTTs */
    {0x21, 1, 64},                       /* the logarithm of the largest region */
    {0x22, 1, LOG_RESERVED_MPTS},
    {0x23, 1, LOG_MAX_MTTS},
    {0x29, 1, __builtin_ctz(HCA_MAX_REQUESTER_DEPTH)},
    {0x2b, 1, __builtin_ctz(HCA_MAX_RESPONDER_DEPTH)},
    {0x2f, 1, __builtin_ctz(HCA_MAX_RESPONDER_DEPTH) + LOG_MAX_QPS},
    {0x35, 1, ACK_DELAY},
    {0x37, 1, 1}, /* ports */
    {0x38, 1, __builtin_ctz(HCA_MAX_MESSAGE)},
    {FLAGS, 8,
     CAPABLE_OF_TRANSPORTS | CAPABLE_OF_SRQS | CAPABLE_OF_WINDOWS | CAPABLE_OF_ATOMICS |
         CAPABLE_OF_MULTICAST | CAPABLE_OF_COUNTERS},
    {0x48, 1, 1 << 4}, /* one UAR is reserved, for the reserved EQs */
    {0x49, 1, LOG_UAR_AREA_SIZE - 20},
    {0x4b, 1, LOG_PAGE_SIZE},
    {0x51, 1, HCA_MAX_SGES},
    {0x52, 2, MAX_SEND_WQE_SIZE},
    {0x55, 1, HCA_MAX_SGES},
    {0x56, 2, MAX_RECEIVE_WQE_SIZE},
    {0x61, 1, 8}, /* the logarithm of the most QPs in a group */
    {0x63, 1, LOG_MAX_GROUPS},
    {0x64, 1, 4 << 4}, /* reserved PDs */
    {0x65, 1, LOG_MAX_PDS},
    {0x68, 4, COUNTER_SETS},
    /* The sizes of entries in ICM. A plain number is for a table that this card does not use. */
    {0x80, 2, 32},
    {0x82, 2, QP_MAILBOX_SIZE},
    {0x84, 2, 64},
    {0x86, 2, 64},
    {0x88, 2, EQ_CONTEXT_SIZE},
    {0x8a, 2, CQ_CONTEXT_SIZE},
    {0x8c, 2, SRQ_CONTEXT_SIZE},
    {0x8e, 2, 64},
    {0x90, 2, MTT_SIZE},
    {0x92, 2, MPT_SIZE},
    {EXTENSIONS, 4,
     CAPABLE_OF_TYPE_2B_WINDOWS | CAPABLE_OF_INVALIDATION | CAPABLE_OF_FAST_REGISTRATION},
    {0xa0, 8, BIT(LOG_MAX_ICM_SIZE)},
};

enum status firmware_query_capabilities(struct card *card, struct command *command)
{
    uint8_t *out = command->out;

    for (size_t i = 0; i < ARRAY_SIZE(capabilities); i++) {
        const struct capability *field = &capabilities[i];
        uint8_t bytes[8];

        store_be64(bytes, field->value);
        memcpy(out + field->offset, bytes + sizeof(bytes) - field->size, field->size);
    }

    uint64_t flags = load_be64(out + FLAGS);

    if (card->layer->has_offloads) {
        flags |= CAPABLE_OF_LARGE_SENDS | CAPABLE_OF_ROCE | CAPABLE_OF_UDP_RSS;
        out[0x2d] = LOG_MAX_LARGE_SEND;
        out[0x2e] = RSS_TOEPLITZ | LOG_MAX_RSS_QPS;
        if (card->model->has_roce_v2)
            store_be32(out + EXTENSIONS, load_be32(out + EXTENSIONS) | CAPABLE_OF_ROCE_V2);
    } else {
        flags |= CAPABLE_OF_KEY_COUNTERS | CAPABLE_OF_PORT_EVENTS;
    }
    store_be64(out + FLAGS, flags | (card->model->steers_by_group ? CAPABLE_OF_STEERING : 0));
    return command_accept(command, "one port, flags %#" PRIx64 ", extensions %#x",
                          load_be64(out + FLAGS), load_be32(out + EXTENSIONS));
}

enum status firmware_query_adapter(struct card *card, struct command *command)
{
    static const char board[16] = "softhca";

    (void)card;
    command->out[0x10] = INTERRUPT_PIN_BIT;
    for (size_t i = 0; i < sizeof(board); i += 4)
        store_be32(command->out + 0xf0 + i, load_le32(board + i));
    return command_accept(command, "board %s, INTx is cleared by bit %d", board, INTERRUPT_PIN_BIT);
}

enum status firmware_configure(struct card *card, struct command *command)
{
    enum { SET = 0, QUERY_PORT = 2 };
    uint64_t guid = chassis_guid(&card->chassis);

    if (command->variant == SET)
        return command_accept(command, "static settings have no effect");
    if (command->variant != QUERY_PORT)
        return command_refuse(command, STATUS_BAD_PARAMETER, "opcode modifier %u is not modelled",
                              command->variant);
    store_be32(command->out + 0x14, guid >> 32);
    store_be32(command->out + 0x1c, guid);
    return command_accept(command, "the port's GUID is %016" PRIx64, guid);
}

enum status firmware_configure_device(struct card *card, struct command *command)
{
    enum { UPDATE_ROCE_PORT = 1 << 3 };

    if (!card->model->has_roce_v2 || command->variant ||
        load_be32(command->in) != UPDATE_ROCE_PORT ||
        load_be16(command->in + 0x16) != WIRE_ROCE_UDP_PORT)
        return command_refuse(command, STATUS_BAD_PARAMETER,
                              "it can only set RoCE v2's UDP port, to %d", WIRE_ROCE_UDP_PORT);
    return command_accept(command, "RoCE v2 uses UDP port %d", WIRE_ROCE_UDP_PORT);
}

/* Subnet management packets: IBA volume 1, chapter 14. */
enum { MAD_CLASS = 1, MAD_METHOD = 3, MAD_STATUS = 4, MAD_ATTRIBUTE = 16, MAD_DATA = 64 };
enum { CLASS_SUBNET = 0x01, METHOD_GET = 0x01, METHOD_SET = 0x02, METHOD_RESPONSE = 0x81 };
enum { NODE_DESCRIPTION = 0x10, NODE_INFO = 0x11, PORT_INFO = 0x15, PKEY_TABLE = 0x16 };
enum { MAD_UNSUPPORTED = 0x000c };

static void describe_node(const struct card *card, uint8_t *data)
{
    memset(data, 1, 4); /* both versions, a channel adapter, and its one port */
    store_be64(data + 4, chassis_guid(&card->chassis));
    store_be64(data + 12, chassis_guid(&card->chassis));
    store_be64(data + 20, chassis_guid(&card->chassis));
    store_be16(data + 28, 1); /* partitions */
    store_be16(data + 30, card->model->device_id);
    data[36] = 1; /* the port that was asked */
    store_be24(data + 37, MELLANOX_OUI);
}

/* Returns the attribute's name, or NULL. */
static const char *answer_attribute(struct card *card, const uint8_t *request, uint8_t *data)
{
    char *description = card->firmware.description;
    uint16_t attribute = load_be16(request + MAD_ATTRIBUTE);

    if (request[MAD_METHOD] == METHOD_SET && attribute == NODE_DESCRIPTION)
        memcpy(description, request + MAD_DATA, sizeof(card->firmware.description));
    else if (request[MAD_METHOD] != METHOD_GET)
        return NULL;
    switch (attribute) {
    case NODE_DESCRIPTION:
        if (description[0])
            memcpy(data, description, sizeof(card->firmware.description));
        else
            snprintf((char *)data, sizeof(card->firmware.description), "softhca %s",
                     card->model->title);
        return "NodeDescription";
    case NODE_INFO:
        describe_node(card, data);
        return "NodeInfo";
    case PORT_INFO:
        return "PortInfo, which is empty for Ethernet";
    case PKEY_TABLE:
        store_be16(data, WIRE_DEFAULT_PKEY);
        return "P_KeyTable";
    default:
        return NULL;
    }
}

enum status firmware_answer_ethernet_mad(struct card *card, struct command *command)
{
    if (command->in[MAD_CLASS] != CLASS_SUBNET)
        return command_refuse(command, STATUS_BAD_PACKET, "management class %#x is not modelled",
                              command->in[MAD_CLASS]);

    const char *name = answer_attribute(card, command->in, command->out + MAD_DATA);

    memcpy(command->out, command->in, MAD_DATA);
    command->out[MAD_METHOD] = METHOD_RESPONSE;
    store_be16(command->out + MAD_STATUS, name ? 0 : MAD_UNSUPPORTED);
    return command_accept(command, "attribute %#x: %s", load_be16(command->in + MAD_ATTRIBUTE),
                          name ? name : "unsupported");
}

enum status firmware_set_node(struct card *card, struct command *command)
{
    memcpy(card->firmware.description, command->in, sizeof(card->firmware.description));
    if (card->layer->publish_description)
        card->layer->publish_description(card->chassis.link, card->firmware.description);
    return command_accept(command, "the node has a new description");
}

enum status firmware_answer_mad(struct card *card, struct command *command)
{
    return card->layer->answer_mad(card, command);
}
