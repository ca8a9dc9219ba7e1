#include "card/mlx4/qp.h"

#include "debug/change.h"

#include <stdlib.h>

/* Offsets in a QP's context. */
enum {
    CONTEXT_STATE = 0,
    CONTEXT_SERVICE = 1,
    CONTEXT_RSS_FLAG = 2,
    CONTEXT_PD = 5,
    CONTEXT_MTU = 8,
    CONTEXT_RQ_SHAPE = 9,
    CONTEXT_SQ_SHAPE = 10,
    CONTEXT_UAR = 13,
    CONTEXT_PEER_QPN = 21,
    CONTEXT_RSS = 60,        /* in an RSS QP, in place of the fields that follow */
    CONTEXT_REQUESTER = 113, /* its depth, and the retry count */
    CONTEXT_RNR_RETRY = 114,
    CONTEXT_SEND_PSN = 121,
    CONTEXT_SEND_CQ = 125,
    CONTEXT_ENTROPY = 128,
    CONTEXT_RESPONDER = 144,
    CONTEXT_RESPONDER_DEPTH = 145,
    CONTEXT_ACCESS = 146,
    CONTEXT_RNR_TIMER = 148,
    CONTEXT_RECEIVE_PSN = 149,
    CONTEXT_RECEIVE_CQ = 157,
    CONTEXT_RECORD = 160,
    CONTEXT_QKEY = 168,
    CONTEXT_HAS_SRQ = 172,
    CONTEXT_SRQ = 173,
    CONTEXT_RQ_COUNTER = 180,
    CONTEXT_SQ_COUNTER = 182,
    CONTEXT_RATE_LIMIT = 188,
    CONTEXT_ETHERNET_FLAGS = 192,
    CONTEXT_PAGES = 200,
    CONTEXT_FIBRE_CHANNEL = 208,
};

enum { IS_RSS = 0x20, MAY_REGISTER = 0x08, KEEPS_VLAN = 0x40 };
enum { MAY_READ = 0x80, MAY_WRITE = 0x40, MAY_ATOMIC = 0x20 };
enum { PAGE_OFFSET_MASK = 0xfc0, LOG_MESSAGE_MASK = 0x1f, MIGRATION_MASK = 0x18, MIGRATED = 0x18 };
enum { SECOND_PORT = 0x40, STATE_DRAINING = 7 };

#define NOTIFY_WHEN_DRAINED (1U << 31)
#define OPTION(bit)         (1U << (bit))

/*
 * The parts of the context that a transition can change. A transition takes the parts that the
 * state table requires. It takes an optional part only if the mailbox's mask asks for it.
 */
static const struct field {
    uint32_t attribute, option;
    uint8_t offset, size, mask;
} fields[] = {
    {HCA_ATTR_ACCESS, OPTION(1), CONTEXT_ACCESS, 1, MAY_READ},
    {HCA_ATTR_ACCESS, OPTION(2), CONTEXT_ACCESS, 1, MAY_ATOMIC},
    {HCA_ATTR_ACCESS, OPTION(3), CONTEXT_ACCESS, 1, MAY_WRITE},
    {HCA_ATTR_PKEY, OPTION(4), PATH_PKEY_INDEX, 1, 0xff},
    {HCA_ATTR_QKEY, OPTION(5), CONTEXT_QKEY, 4, 0xff},
    {HCA_ATTR_RNR_TIMER, OPTION(6), CONTEXT_RNR_TIMER, 1, 0x1f},
    {HCA_ATTR_PATH, OPTION(7), PATH_FLAGS, 1, 0xff},
    {HCA_ATTR_PATH, OPTION(7), PATH_SOURCE, 3, 0xff},
    {HCA_ATTR_PATH, OPTION(7), PATH_GID_INDEX, PATH_END - PATH_GID_INDEX, 0xff},
    {HCA_ATTR_REQUESTER_DEPTH, OPTION(8), CONTEXT_REQUESTER, 1, 0xe0},
    {HCA_ATTR_RESPONDER_DEPTH, OPTION(9), CONTEXT_RESPONDER_DEPTH, 1, 0xe0},
    {HCA_ATTR_RETRY_COUNT, OPTION(12), CONTEXT_REQUESTER, 1, 0x07},
    {HCA_ATTR_RNR_RETRY, OPTION(13), CONTEXT_RNR_RETRY, 1, 0xe0},
    {HCA_ATTR_TIMEOUT, OPTION(14), PATH_TIMEOUT, 1, 0xf8},
    {HCA_ATTR_MTU, 0, CONTEXT_MTU, 1, 0xff},
    {HCA_ATTR_PEER_QPN, 0, CONTEXT_PEER_QPN, 3, 0xff},
    {HCA_ATTR_RECEIVE_PSN, 0, CONTEXT_RECEIVE_PSN, 3, 0xff},
    {HCA_ATTR_RECEIVE_PSN, 0, CONTEXT_ROCE_MODE, 1, 0xc0},
    {HCA_ATTR_SEND_PSN, 0, CONTEXT_SEND_PSN, 3, 0xff},
    {HCA_ATTR_SEND_PSN, 0, CONTEXT_ENTROPY, 2, 0xff},
};

#define OPTION_ALTERNATE_PATH OPTION(0)
#define OPTION_MIGRATION      OPTION(10)
#define OPTION_COUNTER        OPTION(20)
#define OPTION_VLAN_STRIPPING OPTION(21)

static const struct unmodelled unmodelled[] = {
    UNMODELLED(PATH_FLAGS, 1U << 31, "forced loopback"),
    UNMODELLED(PATH_FLAGS, 1 << 29, "a service VLAN"),
    UNMODELLED(PATH_FLAGS, 1 << 26, "hiding the VLAN from CQEs"),
    UNMODELLED(PATH_FLAGS, 3 << 24, "checking the source of looped frames"),
    UNMODELLED(PATH_FLAGS, 0x77 << 16, "blocking frames by their VLAN tag"),
    UNMODELLED(PATH_FLAGS, 1 << 14, "turning the P_Key check off"),
    UNMODELLED(PATH_SCHEDULE, 1 << 13, "forcing the source MAC"),
    UNMODELLED(PATH_SCHEDULE, 1, "forcing the VLAN of received frames"),
    UNMODELLED(CONTEXT_RESPONDER, 0xff000000, "another physical function"),
    UNMODELLED(CONTEXT_RESPONDER, 1 << 3, "forcing the physical port"),
    UNMODELLED(CONTEXT_HAS_SRQ, 7 << 28, "tunnel offload"),
    UNMODELLED(CONTEXT_RATE_LIMIT, 0xffff0000, "a rate limit"),
    UNMODELLED(CONTEXT_ETHERNET_FLAGS, 1 << 29, "receiving the FCS"),
    UNMODELLED(CONTEXT_ETHERNET_FLAGS, 1 << 25, "receiving into the CQE or WQE"),
    UNMODELLED(CONTEXT_ETHERNET_FLAGS, 0x99000000, "reliable multicast or header separation"),
    UNMODELLED(CONTEXT_FIBRE_CHANNEL + 4, 1U << 31, "Fibre Channel"),
    {0},
};

static const struct transition {
    enum hca_qp_state from, to; /* HCA_STATES stands for any state */
} transitions[] = {
    [CMD_RST2INIT_QP] = {HCA_RESET, HCA_INIT}, [CMD_INIT2INIT_QP] = {HCA_INIT, HCA_INIT},
    [CMD_INIT2RTR_QP] = {HCA_INIT, HCA_RTR},   [CMD_RTR2RTS_QP] = {HCA_RTR, HCA_RTS},
    [CMD_RTS2RTS_QP] = {HCA_RTS, HCA_RTS},     [CMD_RTS2SQD_QP] = {HCA_RTS, HCA_SQD},
    [CMD_SQD2SQD_QP] = {HCA_SQD, HCA_SQD},     [CMD_SQD2RTS_QP] = {HCA_SQD, HCA_RTS},
    [CMD_SQERR2RTS_QP] = {HCA_SQE, HCA_RTS},   [CMD_2ERR_QP] = {HCA_STATES, HCA_ERR},
};

static uint32_t slot_of(const struct card *card, uint32_t number)
{
    return number % card->qps.count;
}

struct qp *qp_find(const struct card *card, uint32_t number)
{
    struct qp *qp = card->qps.count ? context_find(&card->qps, slot_of(card, number)) : NULL;

    return qp && qp->number == number ? qp : NULL;
}

void qp_free(void *object)
{
    struct qp *qp = object;

    if (qp->engine.hca.hca)
        shard_qp_destroy(qp->card->chassis.shard, &qp->engine);
    list_remove(&qp->failed_node);
    list_remove(&qp->paused_node);
    send_queue_destroy(&qp->sends);
    free(qp);
}

/* Returns a defect, or NULL. */
static const char *decode_path(const struct card *card, const uint8_t *context,
                               struct wire_path *path)
{
    uint32_t flow = load_be32(context + PATH_FLOW);

    *path = (struct wire_path){
        .hop_limit = context[PATH_HOP_LIMIT],
        .traffic_class = flow >> 20,
        .flow_label = flow & FLOW_LABEL_MASK,
    };
    memcpy(&path->remote, context + PATH_REMOTE_GID, sizeof(path->remote));
    if (context[PATH_SCHEDULE] & SECOND_PORT)
        return "its path names port 2";
    return card->layer->read_path(card, context, path);
}

/* Returns a defect of the attributes in `mask`, or NULL. */
static const char *decode_attributes(const struct card *card, const uint8_t *context, uint32_t mask,
                                     struct hca_qp_attributes *attributes)
{
    uint8_t access = context[CONTEXT_ACCESS];

    *attributes = (struct hca_qp_attributes){
        .peer_qpn = load_be24(context + CONTEXT_PEER_QPN),
        .qkey = load_be32(context + CONTEXT_QKEY),
        .send_psn = load_be24(context + CONTEXT_SEND_PSN),
        .receive_psn = load_be24(context + CONTEXT_RECEIVE_PSN),
        .mtu = 128 << (context[CONTEXT_MTU] >> 5),
        .pkey = port_record(&card->chassis.port)->pkeys[context[PATH_PKEY_INDEX] % SUBNET_PKEYS],
        .pkey_index = context[PATH_PKEY_INDEX],
        .access = (access & MAY_READ ? HCA_REMOTE_READ : 0) |
                  (access & MAY_WRITE ? HCA_REMOTE_WRITE : 0) |
                  (access & MAY_ATOMIC ? HCA_REMOTE_ATOMIC : 0),
        .timeout = context[PATH_TIMEOUT] >> 3,
        .retry_count = context[CONTEXT_REQUESTER] & 7,
        .rnr_retry = context[CONTEXT_RNR_RETRY] >> 5,
        .rnr_timer = context[CONTEXT_RNR_TIMER] & 0x1f,
        .requester_depth = 1 << (context[CONTEXT_REQUESTER] >> 5),
        .responder_depth = 1 << (context[CONTEXT_RESPONDER_DEPTH] >> 5),
    };
    if (mask & HCA_ATTR_PKEY && attributes->pkey_index >= port_pkey_count(&card->chassis.port))
        return "its P_Key index is past the port's table";
    if (mask & HCA_ATTR_RESPONDER_DEPTH &&
        attributes->responder_depth > card->firmware.responder_depth)
        return "its responder depth is over that of INIT_HCA";
    return mask & HCA_ATTR_PATH ? decode_path(card, context, &attributes->path) : NULL;
}

/* Copies what a transition takes from the mailbox. Returns the attributes that it touched. */
static uint32_t merge(uint8_t *context, const uint8_t *mailbox, uint32_t required,
                      uint32_t optional)
{
    uint32_t options = load_be32(mailbox), mask = required;

    for (const struct field *field = fields; field < fields + ARRAY_SIZE(fields); field++) {
        if (!(field->attribute & required) &&
            !(field->attribute & optional && field->option & options))
            continue;
        mask |= field->attribute;
        for (unsigned at = field->offset; at < field->offset + field->size; at++)
            context[at] =
                (context[at] & ~field->mask) | (mailbox[QP_CONTEXT_AT + at] & field->mask);
    }
    if (options & OPTION_COUNTER)
        context[PATH_COUNTER] = mailbox[QP_CONTEXT_AT + PATH_COUNTER];
    if (options & OPTION_VLAN_STRIPPING)
        context[CONTEXT_ETHERNET_FLAGS] = mailbox[QP_CONTEXT_AT + CONTEXT_ETHERNET_FLAGS];
    return mask;
}

/* Returns a defect of what a transition's mailbox asks for, or NULL. */
static const char *check_mailbox(const uint8_t *mailbox)
{
    const uint8_t *context = mailbox + QP_CONTEXT_AT;
    uint32_t options = load_be32(mailbox);

    if (options & OPTION_ALTERNATE_PATH ||
        (options & OPTION_MIGRATION && (context[CONTEXT_RSS_FLAG] & MIGRATION_MASK) != MIGRATED))
        return "an alternate path is not modelled";
    return unmodelled_find(unmodelled, context);
}

/* The longest message. A datagram must also fit in one packet. */
static uint32_t message_limit(const struct qp *qp)
{
    uint32_t limit = 1U << (qp->context[CONTEXT_MTU] & LOG_MESSAGE_MASK);

    return qp->service == SERVICE_UD ? MIN(limit, 128U << (qp->context[CONTEXT_MTU] >> 5)) : limit;
}

static enum status make_transition(struct card *card, struct command *command, struct qp *qp)
{
    enum hca_qp_state to = transitions[command->opcode].to;
    struct hca_qp_attributes attributes;
    uint32_t required, optional;
    uint8_t context[QP_CONTEXT_SIZE];

    hca_qp_transition(qp->engine.hca.type, hca_qp_state(&qp->engine.hca), to, &required, &optional);
    memcpy(context, qp->context, sizeof(context));

    /* The engine takes no path or MTU for a UD QP, but the card needs its source MAC and limit. */
    uint32_t mask = merge(context, command->in,
                          required | (to == HCA_RTR ? HCA_ATTR_PATH | HCA_ATTR_MTU : 0), optional) &
                    (required | optional);
    const char *defect = decode_attributes(card, context, mask, &attributes);

    defect = check_mailbox(command->in) ?: defect;
    attributes.notify_drained = command->modifier & NOTIFY_WHEN_DRAINED;
    if (!defect && hca_qp_modify(&qp->engine.hca, to, &attributes,
                                 mask | (optional & HCA_ATTR_NOTIFY_DRAINED)))
        defect = "its MTU is not 256 to 4096, or its responder depth is over 16";
    if (defect)
        return command_refuse(command, STATUS_BAD_PARAMETER, "QP %#x: %s", qp->number, defect);
    memcpy(qp->context, context, sizeof(context));
    qp->entropy = load_be16(context + CONTEXT_ENTROPY);
    qp->mac_index = context[PATH_SOURCE];
    qp->counter = context[PATH_COUNTER];
    qp->keeps_vlan = context[CONTEXT_ETHERNET_FLAGS] & KEEPS_VLAN;
    qp->message_limit = message_limit(qp);
    describe_change(qp->engine.hca.shared, mask, command->words, sizeof(command->words));
    qp_watch(qp);
    return STATUS_OK;
}

static struct guest_ring guest_ring_of_shape(const uint8_t *context, uint8_t shape)
{
    return guest_ring_from_context(context + CONTEXT_PAGES,
                                   load_be32(context + CONTEXT_RESPONDER) & PAGE_OFFSET_MASK,
                                   shape >> 3 & 0xf, SEGMENT_SIZE << (shape & 7));
}

/* Both queues share a buffer, and the larger stride comes first. Returns a defect or NULL. */
static const char *lay_out_queues(struct qp *qp)
{
    struct guest_ring *sends = &qp->sends.ring, *receives = &qp->receives;

    *sends = guest_ring_of_shape(qp->context, qp->context[CONTEXT_SQ_SHAPE]);
    if (!qp->has_srq)
        *receives = guest_ring_of_shape(qp->context, qp->context[CONTEXT_RQ_SHAPE]);
    if (receives->stride > sends->stride)
        sends->start += receives->size * receives->stride;
    else
        receives->start += sends->size * sends->stride;
    if (MAX(sends->size, receives->size) > 1 << LOG_MAX_WQES)
        return "a queue has more WQEs than QUERY_DEV_CAP allows";
    if (sends->stride < MIN_SEND_STRIDE || receives->stride > MAX_RECEIVE_WQE_SIZE)
        return "its send stride is under 64 bytes, or its receive stride over 512";
    return guest_ring_check_start(sends) ?: guest_ring_check_start(receives);
}

/* Reads the RSS part of a context. Returns a defect or NULL. */
static const char *read_rss(struct rss *rss, const uint8_t *context)
{
    enum { TOEPLITZ = 1 };
    unsigned log_count = context[0] & 0xf;

    *rss = (struct rss){
        .count = 1U << log_count,
        .base = load_be24(context + 1),
        .fallback = load_be24(context + 5),
        .kinds = context[11],
        .udp_base = load_be24(context + 53),
    };
    memcpy(rss->key, context + 12, sizeof(rss->key));
    if (context[11] & ~0x3f)
        return "hashing the inner headers of a tunnel is not modelled";
    if (log_count > LOG_MAX_RSS_QPS)
        return "its RSS table is larger than QUERY_DEV_CAP allows";
    return (context[10] & 3) == TOEPLITZ ? NULL : "its RSS hash function is not Toeplitz (1)";
}

/* Reads the parts of the context that never change. Returns a defect or NULL. */
static const char *read_context(struct qp *qp)
{
    const uint8_t *context = qp->context;

    qp->service = context[CONTEXT_SERVICE];
    qp->uar = load_be24(context + CONTEXT_UAR);
    qp->send_cq = load_be24(context + CONTEXT_SEND_CQ);
    qp->receive_cq = load_be24(context + CONTEXT_RECEIVE_CQ);
    qp->has_srq = context[CONTEXT_HAS_SRQ] & 1;
    qp->srq = load_be24(context + CONTEXT_SRQ);
    qp->record = load_be64(context + CONTEXT_RECORD);
    qp->may_register = context[CONTEXT_RNR_RETRY] & MAY_REGISTER;
    qp->spreads = context[CONTEXT_RSS_FLAG] & IS_RSS;
    if (qp->service != SERVICE_RC && qp->service != SERVICE_UC && qp->service != SERVICE_UD &&
        qp->service != SERVICE_MLX)
        return "its service type is not RC (0), UC (1), UD (3) or MLX (7)";
    if (load_be32(context + CONTEXT_RQ_COUNTER))
        return "a WQE counter that does not start at 0 is not modelled";
    if (qp->spreads && (qp->service != SERVICE_MLX || !qp->card->layer->has_offloads))
        return "RSS needs service type MLX, on Ethernet";
    return qp->spreads ? read_rss(&qp->rss, context + CONTEXT_RSS) : lay_out_queues(qp);
}

static void describe_queues(struct command *command, const struct qp *qp)
{
    if (qp->spreads) {
        command_add(command, ", RSS over %u QPs from %#x", qp->rss.count, qp->rss.base);
        return;
    }
    command_add(command, ", %s, PD %u, UAR %u, %u sends of %u bytes to CQ %#x, ",
                qp->service == SERVICE_MLX ? "MLX" : hca_qp_type_name(qp->engine.hca.type),
                load_be24(qp->context + CONTEXT_PD), qp->uar, qp->sends.ring.size,
                qp->sends.ring.stride, qp->send_cq);
    if (qp->has_srq)
        command_add(command, "SRQ %#x to CQ %#x", qp->srq, qp->receive_cq);
    else
        command_add(command, "%u receives of %u bytes to CQ %#x", qp->receives.size,
                    qp->receives.stride, qp->receive_cq);
}

static enum status set_up(struct card *card, struct command *command, struct qp *qp)
{
    static struct hca_route lossy_route = {.lossy = true};
    const char *defect = read_context(qp) ?: pci_check_uar(card, qp->uar);

    if (defect)
        return command_refuse(command, STATUS_BAD_PARAMETER, "QP %#x: %s", qp->number, defect);

    struct hca_qp_config config = {
        .shared = &qp->spare,
        .type = service_type(qp->service),
        .qpn = qp->number,
        .pd = load_be24(qp->context + CONTEXT_PD),
        .uses_srq = qp->has_srq,
    };

    if (shard_qp_create(card->chassis.shard, &qp->engine, config))
        qp->engine.hca.hca = NULL;
    if (!qp->engine.hca.hca || (!qp->spreads && !send_queue_init(&qp->sends)))
        return command_refuse(command, STATUS_INTERNAL_ERROR, "out of memory");
    hca_qp_set_route(&qp->engine.hca, card->chassis.link->is_lossy ? &lossy_route : NULL);
    return make_transition(card, command, qp);
}

static enum status refuse_state(struct command *command, const struct qp *qp)
{
    return command_refuse(command, STATUS_BAD_QP_STATE, "QP %#x is in %s",
                          command->modifier & WIRE_24_BITS,
                          hca_qp_state_name(qp ? hca_qp_state(&qp->engine.hca) : HCA_RESET));
}

enum status qp_create(struct card *card, struct command *command)
{
    uint32_t number = command->modifier & WIRE_24_BITS;
    struct qp *qp = qp_find(card, number);

    if (qp)
        return refuse_state(command, qp);

    enum status status = context_check_free(card, command, &card->qps, slot_of(card, number));

    if (status)
        return status;
    qp = aligned_alloc(_Alignof(struct qp), sizeof(*qp));
    if (!qp)
        return command_refuse(command, STATUS_INTERNAL_ERROR, "out of memory");
    *qp = (struct qp){.card = card, .number = number};
    list_init(&qp->failed_node);
    list_init(&qp->paused_node);
    memcpy(qp->context, command->in + QP_CONTEXT_AT, QP_CONTEXT_SIZE);
    status = set_up(card, command, qp);
    if (status) {
        qp_free(qp);
        return status;
    }
    card->qps.objects[slot_of(card, number)] = qp;
    describe_queues(command, qp);
    return STATUS_OK;
}

enum status qp_modify(struct card *card, struct command *command)
{
    enum hca_qp_state from = transitions[command->opcode].from;
    struct qp *qp = qp_find(card, command->modifier & WIRE_24_BITS);

    if (!qp || (from != HCA_STATES && from != hca_qp_state(&qp->engine.hca)))
        return refuse_state(command, qp);
    return make_transition(card, command, qp);
}

enum status qp_query(struct card *card, struct command *command)
{
    static const uint8_t states[] = {
        [HCA_INIT] = 1, [HCA_RTR] = 2, [HCA_RTS] = 3, [HCA_SQE] = 4, [HCA_SQD] = 5, [HCA_ERR] = 6};
    const struct qp *qp = qp_find(card, command->modifier & WIRE_24_BITS);
    uint8_t *context = command->out + QP_CONTEXT_AT;

    if (!qp)
        return command_accept(command, "QP %#x is in RESET", command->modifier & WIRE_24_BITS);

    struct hca_qp_attributes live = hca_qp_query(&qp->engine.hca);
    enum hca_qp_state state = hca_qp_state(&qp->engine.hca);
    bool draining = state == HCA_SQD && qp->engine.hca.requester.draining;

    memcpy(context, qp->context, QP_CONTEXT_SIZE);
    context[CONTEXT_STATE] = (draining ? STATE_DRAINING : states[state]) << 4;
    store_be24(context + CONTEXT_SEND_PSN, live.send_psn);
    store_be24(context + CONTEXT_RECEIVE_PSN, live.receive_psn);
    store_be16(context + CONTEXT_RQ_COUNTER, qp->receives_taken);
    store_be16(context + CONTEXT_SQ_COUNTER, qp->sends.counter);
    return command_accept(command, "QP %#x is in %s%s", qp->number, hca_qp_state_name(state),
                          draining ? ", draining" : "");
}

enum status qp_destroy(struct card *card, struct command *command)
{
    uint32_t number = command->modifier & WIRE_24_BITS;
    struct qp *qp = qp_find(card, number);

    qp_query(card, command);
    if (qp) {
        card->qps.objects[slot_of(card, number)] = NULL;
        qp_free(qp);
    }
    return command_accept(command, "QP %#x is in RESET", number);
}

/* The special QPs have consecutive numbers: QP0 of ports 1 and 2, and then QP1 of each. */
enum status qp_place_special(struct card *card, struct command *command)
{
    enum { BLOCK_SIZE = 8, FIRST_QP1 = 2 };

    if (command->modifier % BLOCK_SIZE || command->modifier >= card->qps.count)
        return command_refuse(command, STATUS_BAD_PARAMETER,
                              "%#x is not a multiple of 8 within the QP table", command->modifier);
    card->port.smi_qp = command->modifier;
    card->port.gsi_qp = command->modifier ? command->modifier + FIRST_QP1 : 0;
    if (!command->modifier)
        return command_accept(command, "there are no special QPs");
    return command_accept(command, "QPs %#x and %#x are the port's QP0 and QP1", card->port.smi_qp,
                          card->port.gsi_qp);
}
