/* TIRs and RQTs: which RQ gets a frame. */
#include "card/mlx5/ethernet.h"

#include <netinet/in.h>

/* In a TIR's context. */
enum {
    SPREADS = FW_FIELD(0x20, 4),
    OWN_RQ = FW_FIELD(0xe8, 24),
    IS_SYMMETRIC = FW_FIELD(0x100, 1),
    TABLE = FW_FIELD(0x108, 24),
    FUNCTION = FW_FIELD(0x120, 4),
    HEARS_OWN = FW_FIELD(0x126, 2), /* frames of its domain: 1 for unicast, and 2 for multicast */
    DOMAIN = FW_FIELD(0x128, 24),
    KEY_AT = FW_BYTE(0x140),
    HASHES_IPV6 = FW_FIELD(0x280, 1),
    HASHES_UDP = FW_FIELD(0x281, 1),
    HASHED_FIELDS = FW_FIELD(0x282, 30), /* both addresses, and then both ports */
    SELECTOR = FW_FIELD(0x280, 32),
};

enum { TOEPLITZ = 2 };

struct rqt {
    struct cx5_object object;
    uint32_t count, room;
    uint32_t rqs[1 << CX5_LOG_MAX_SPREAD];
};

static bool check_hash(struct fw_command *command, const uint8_t *context)
{
    static const struct fw_unmodelled unmodelled[] = {
        FW_UNMODELLED(0x24, 1, "TLS"),
        FW_UNMODELLED(0x94, 4, "merging received packets"),
        FW_UNMODELLED(0x102, 1, "offload for tunnels"),
        {0},
    };

    /* Linux names the other function for its tables of one RQ, with no fields. */
    if (fw_get(context, HASHED_FIELDS) && fw_get(context, FUNCTION) != TOEPLITZ)
        return fw_check(command, "only the Toeplitz hash is modelled");
    return fw_check(command, fw_find_unmodelled(unmodelled, context));
}

bool cx5_create_tir(struct fw_command *command)
{
    static const struct cx5_class class = {.size = sizeof(struct cx5_object),
                                           .context_at = FW_LONG_CONTEXT_AT,
                                           .context_size = FW_LONG_CONTEXT_SIZE};
    const uint8_t *context = command->in + FW_LONG_CONTEXT_AT;
    bool spreads = fw_get(context, SPREADS);
    uint32_t target = fw_get(context, spreads ? TABLE : OWN_RQ);

    return check_hash(command, context) && cx5_need(command, CX5_DOMAIN, fw_get(context, DOMAIN)) &&
           cx5_need(command, spreads ? CX5_RQT : CX5_RQ, target) &&
           cx5_new(command, CX5_TIR, &class) &&
           fw_accept(command, ", to %s %#x", spreads ? "RQT" : "RQ", target);
}

bool cx5_modify_tir(struct fw_command *command)
{
    enum { SETS_LOOPBACK = FW_FIELD(0xbb, 1), SETS_HASH = FW_FIELD(0xbd, 1) };
    struct cx5_object *tir = cx5_need(command, CX5_TIR, fw_number(command));
    const uint8_t *context = command->in + FW_LONG_CONTEXT_AT;

    if (!tir || !check_hash(command, context))
        return false;
    if (fw_get(command->in, SETS_LOOPBACK))
        fw_copy(tir->context, context, HEARS_OWN);
    if (fw_get(command->in, SETS_HASH)) {
        fw_copy(tir->context, context, FUNCTION);
        fw_copy(tir->context, context, IS_SYMMETRIC);
        fw_copy(tir->context, context, SELECTOR);
        memcpy(tir->context + KEY_AT, context + KEY_AT, FLOW_HASH_KEY_SIZE);
    }
    return fw_accept(command, "TIR %#x", tir->number);
}

enum { RQT_ROOM = FW_FIELD(0x1b0, 16), RQT_COUNT = FW_FIELD(0x1d0, 16) };

static uint32_t rq_at(const struct fw_command *command, uint32_t index)
{
    return load_be24(command->in + FW_LIST_AT + index * sizeof(uint32_t) + 1);
}

static bool check_rqs(struct fw_command *command, uint32_t room)
{
    uint32_t count = fw_get(command->in, RQT_COUNT);

    if (room > 1 << CX5_LOG_MAX_SPREAD || !count || count > room || count & (count - 1))
        return fw_check(command, "its size is not a power of two within the limits");
    if (!fw_check_list(command, FW_LIST_AT, count, sizeof(uint32_t)))
        return false;
    for (uint32_t i = 0; i < count; i++)
        if (!cx5_need(command, CX5_RQ, rq_at(command, i)))
            return false;
    return true;
}

static bool fill(struct fw_command *command, struct rqt *rqt)
{
    rqt->count = fw_get(command->in, RQT_COUNT);
    for (uint32_t i = 0; i < rqt->count; i++)
        rqt->rqs[i] = rq_at(command, i);
    return fw_accept(command, ", %u RQs from %#x", rqt->count, rqt->rqs[0]);
}

bool cx5_create_rqt(struct fw_command *command)
{
    static const struct cx5_class class = {.size = sizeof(struct rqt)};
    uint32_t room = fw_get(command->in, RQT_ROOM);
    struct rqt *rqt = check_rqs(command, room) ? cx5_new(command, CX5_RQT, &class) : NULL;

    if (!rqt)
        return false;
    rqt->room = room;
    return fill(command, rqt);
}

bool cx5_modify_rqt(struct fw_command *command)
{
    struct rqt *rqt = cx5_need(command, CX5_RQT, fw_number(command));

    return rqt && check_rqs(command, rqt->room) &&
           fw_accept(command, "RQT %#x", rqt->object.number) && fill(command, rqt);
}

/* Both directions of a flow then have the same hash. */
static void put_in_order(struct flow_fields *fields)
{
    struct flow_fields given = *fields;
    int order = memcmp(given.source, given.destination, sizeof(given.source))
                    ?: memcmp(given.source_port, given.destination_port, sizeof(given.source_port));

    if (order <= 0)
        return;
    memcpy(fields->source, given.destination, sizeof(given.source));
    memcpy(fields->destination, given.source, sizeof(given.source));
    memcpy(fields->source_port, given.destination_port, sizeof(given.source_port));
    memcpy(fields->destination_port, given.source_port, sizeof(given.source_port));
}

static struct mlx5_frame_facts hash(const uint8_t *context, struct flow_fields fields)
{
    bool is_ipv6 = fw_get(context, HASHES_IPV6), is_udp = fw_get(context, HASHES_UDP);
    unsigned addresses = fw_get(context, HASHED_FIELDS) & 3;
    unsigned ports = fw_get(context, HASHED_FIELDS) >> 2 & 3;

    if (fields.ip_version != (is_ipv6 ? 6 : 4))
        addresses = 0;
    if (fields.transport != (is_udp ? IPPROTO_UDP : IPPROTO_TCP))
        ports = 0;
    if (fw_get(context, IS_SYMMETRIC))
        put_in_order(&fields);

    unsigned chosen = addresses * (is_ipv6 ? FLOW_HASH_SOURCE_IPV6 : FLOW_HASH_SOURCE_IPV4) |
                      ports * (is_udp ? FLOW_HASH_SOURCE_UDP : FLOW_HASH_SOURCE_TCP);

    return (struct mlx5_frame_facts){.hash = flow_hash(&fields, chosen, context + KEY_AT),
                                     .hashes_addresses = addresses,
                                     .hashes_ports = ports};
}

void cx5_hand_to_tir(struct cx5 *card, uint32_t number, const struct cx5_arrival *arrival)
{
    const struct cx5_object *tir = cx5_find(card, CX5_TIR, number);

    if (!tir || (arrival->sender == (CX5_FROM_DOMAIN | fw_get(tir->context, DOMAIN)) &&
                 !(fw_get(tir->context, HEARS_OWN) >> wire_mac_is_multicast(arrival->bytes) & 1)))
        return;

    struct mlx5_frame_facts facts = {0};
    uint32_t target = fw_get(tir->context, OWN_RQ);

    if (fw_get(tir->context, SPREADS)) {
        const struct rqt *rqt = cx5_find(card, CX5_RQT, fw_get(tir->context, TABLE));

        facts = hash(tir->context, arrival->fields);
        target = rqt ? rqt->rqs[facts.hash % rqt->count] : 0;
    }

    struct cx5_frame_queue *rq = cx5_find(card, CX5_RQ, target);

    if (rq)
        cx5_place_frame(rq, arrival, facts);
    else
        log_packet("TIR %#x drops a frame: its RQ or RQT is gone", number);
}
