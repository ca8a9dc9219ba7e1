#include "mlx5/qp.h"

#include "debug/change.h"
#include "wire/mlx5/queues.h"

enum {
    STATE = FW_FIELD(0x00, 4),
    SERVICE = FW_FIELD(0x08, 8),
    MIGRATION = FW_FIELD(0x13, 2),
    BLOCKS_LOOPBACK = FW_FIELD(0x21, 1),
    MTU = FW_FIELD(0x40, 3),
    LOG_MESSAGE = FW_FIELD(0x43, 5),
    LOG_RECEIVES = FW_FIELD(0x49, 4),
    LOG_RECEIVE_UNITS = FW_FIELD(0x4d, 3),
    HAS_NO_SENDS = FW_FIELD(0x50, 1),
    LOG_SEND_BLOCKS = FW_FIELD(0x51, 4),
    UAR = FW_FIELD(0x68, 24),
    USER_INDEX = FW_FIELD(0x88, 24),
    LOG_PAGES = FW_FIELD(0xa3, 5),
    PEER_QPN = FW_FIELD(0xa8, 24),

    PKEY_INDEX = FW_FIELD(0xd0, 16),
    HAS_GRH = FW_FIELD(0xe8, 1),
    PATH_BITS = FW_FIELD(0xe9, 7),
    REMOTE_LID = FW_FIELD(0xf0, 16),
    TIMEOUT = FW_FIELD(0x100, 5),
    GID_INDEX = FW_FIELD(0x108, 8),
    HOP_LIMIT = FW_FIELD(0x118, 8),
    TRAFFIC_CLASS = FW_FIELD(0x124, 8),
    FLOW_LABEL = FW_FIELD(0x12c, 20),
    REMOTE_GID_AT = FW_BYTE(0x140),
    CODE_POINT = FW_FIELD(0x1ca, 6),
    PRIORITY = FW_FIELD(0x1e1, 3),
    SERVICE_LEVEL = FW_FIELD(0x1e4, 4),
    PORT = FW_FIELD(0x1e8, 8),
    REMOTE_MAC_AT = FW_BYTE(0x1f0),

    LOG_REQUESTER_DEPTH = FW_FIELD(0x388, 3),
    RETRY_COUNT = FW_FIELD(0x38d, 3),
    RNR_RETRY = FW_FIELD(0x390, 3),
    MAY_REGISTER = FW_FIELD(0x394, 1),
    SEND_PSN = FW_FIELD(0x3c8, 24),
    SEND_CQ = FW_FIELD(0x3e8, 24),
    SOURCE_QPN = FW_FIELD(0x408, 24),
    LOG_RESPONDER_DEPTH = FW_FIELD(0x488, 3),
    MAY_READ = FW_FIELD(0x490, 1),
    MAY_WRITE = FW_FIELD(0x491, 1),
    MAY_ATOMIC = FW_FIELD(0x492, 1),
    PAGE_OFFSET = FW_FIELD(0x494, 6),
    RNR_TIMER = FW_FIELD(0x4a3, 5),
    RECEIVE_PSN = FW_FIELD(0x4a8, 24),
    XRCD = FW_FIELD(0x4c8, 24),
    RECEIVE_CQ = FW_FIELD(0x4e8, 24),
    RECORD = FW_FIELD(0x500, 64),
    QKEY = FW_FIELD(0x540, 32),
    RECEIVE_TYPE = FW_FIELD(0x565, 3),
    SRQ = FW_FIELD(0x568, 24),
    SCATTERS_RESULTS = FW_FIELD(0x636, 2),
    SCATTERS_MESSAGES = FW_FIELD(0x63e, 2),
};

enum { OWN_RECEIVES = 0, SHARED_RECEIVES = 1, NO_RECEIVES = 3, MIGRATED = 3, SCATTER_UNIT = 32 };

#define OPTION(bit) (1U << (bit))

enum { OPTIONS = FW_FIELD(0x80, 32), ALTERNATE_PATH = OPTION(0), CHANGES_MIGRATION = OPTION(10) };

static const struct fw_unmodelled unmodelled[] = {
    FW_UNMODELLED(0x18, 4, "offloading a rendezvous"),
    FW_UNMODELLED(0x20, 1, "a signature in entries"),
    FW_UNMODELLED(0x5c, 4, "offloading IPoIB"),
    FW_UNMODELLED(0x80, 2, "sending without a doorbell record"),
    FW_UNMODELLED(0xc0, 1, "forced loopback"),
    FW_UNMODELLED(0x3e4, 4, "a DCI with streams"),
    FW_UNMODELLED(0x49d, 3, "a managed queue"),
    {0},
};

bool fw_qp_decode(struct fw_command *command, struct fw_qp *qp)
{
    static const struct fw_umem_fields umems = {FW_FIELD(0x860, 1), FW_FIELD(0x840, 32),
                                                FW_FIELD(0x800, 64), FW_FIELD(0x743, 1),
                                                FW_FIELD(0x7e0, 32)};
    const uint8_t *context = command->in + FW_QP_CONTEXT_AT;
    unsigned receives = fw_get(context, RECEIVE_TYPE);

    *qp = (struct fw_qp){
        .service = fw_get(context, SERVICE),
        .pd = fw_get(context, FW_QP_PD),
        .uar = fw_get(context, UAR),
        .user_index = fw_get(context, USER_INDEX),
        .xrcd = fw_get(context, XRCD),
        .send_cq = fw_get(context, SEND_CQ),
        .receive_cq = fw_get(context, RECEIVE_CQ),
        .srq = fw_get(context, SRQ),
        .send_blocks = !fw_get(context, HAS_NO_SENDS) << fw_get(context, LOG_SEND_BLOCKS),
        .receive_count = (receives == OWN_RECEIVES) << fw_get(context, LOG_RECEIVES),
        .receive_stride = MLX5_UNIT << fw_get(context, LOG_RECEIVE_UNITS),
        .source_qpn = fw_get(context, SOURCE_QPN),
        .has_srq = receives == SHARED_RECEIVES,
        .blocks_loopback = fw_get(context, BLOCKS_LOOPBACK),
        .may_register = fw_get(context, MAY_REGISTER),
        .scatters_results = fw_get(context, SCATTERS_RESULTS) * SCATTER_UNIT,
        .scatters_messages = fw_get(context, SCATTERS_MESSAGES) * SCATTER_UNIT,
    };
    if (receives > SHARED_RECEIVES && receives != NO_RECEIVES)
        return fw_check(command, "its rq_type is not 0, 1 or 3");
    if (qp->receive_stride > FW_MAX_RECEIVE_SIZE)
        return fw_check(command, "its receive stride is over 512 bytes");
    return fw_check(command, fw_find_unmodelled(unmodelled, context)) &&
           fw_place(command, &qp->placement,
                    qp->receive_count * qp->receive_stride + qp->send_blocks * MLX5_BLOCK,
                    fw_get(context, LOG_PAGES), fw_get(context, PAGE_OFFSET),
                    fw_get(context, RECORD)) &&
           fw_place_in_umems(command, &qp->placement, &umems);
}

/*
 * The parts of the context that a transition can change. It takes those that the state table
 * requires, and an optional one only if the command's mask asks for it.
 */
static const struct part {
    uint32_t attribute, option, field;
} parts[] = {
    {HCA_ATTR_ACCESS, OPTION(1), MAY_READ},
    {HCA_ATTR_ACCESS, OPTION(2), MAY_ATOMIC},
    {HCA_ATTR_ACCESS, OPTION(3), MAY_WRITE},
    {HCA_ATTR_PKEY, OPTION(4), PKEY_INDEX},
    {HCA_ATTR_QKEY, OPTION(5), QKEY},
    {HCA_ATTR_RNR_TIMER, OPTION(6), RNR_TIMER},
    {HCA_ATTR_PORT, OPTION(16), PORT},
    {HCA_ATTR_PORT, 0, FW_QP_PD},
    {HCA_ATTR_REQUESTER_DEPTH, 0, LOG_REQUESTER_DEPTH},
    {HCA_ATTR_RESPONDER_DEPTH, 0, LOG_RESPONDER_DEPTH},
    {HCA_ATTR_RETRY_COUNT, 0, RETRY_COUNT},
    {HCA_ATTR_RNR_RETRY, 0, RNR_RETRY},
    {HCA_ATTR_TIMEOUT, 0, TIMEOUT},
    {HCA_ATTR_MTU, 0, MTU},
    {HCA_ATTR_MTU, 0, LOG_MESSAGE},
    {HCA_ATTR_PEER_QPN, 0, PEER_QPN},
    {HCA_ATTR_RECEIVE_PSN, 0, RECEIVE_PSN},
    {HCA_ATTR_SEND_PSN, 0, SEND_PSN},

    /* All of the path but its P_Key, timeout and port. */
    {HCA_ATTR_PATH, 0, FW_FIELD(0xe0, 32)},
    {HCA_ATTR_PATH, 0, FW_FIELD(0x108, 56)},
    {HCA_ATTR_PATH, 0, FW_FIELD(0x140, 64)},
    {HCA_ATTR_PATH, 0, FW_FIELD(0x180, 64)},
    {HCA_ATTR_PATH, 0, FW_FIELD(0x1c0, 40)},
    {HCA_ATTR_PATH, 0, FW_FIELD(0x1f0, 48)},
};

/* A DCI is an RC QP that has no peer of its own, and answers nobody. */
#define NOT_FOR_INITIATORS                                                                         \
    (HCA_ATTR_PATH | HCA_ATTR_PEER_QPN | HCA_ATTR_RECEIVE_PSN | HCA_ATTR_ACCESS |                  \
     HCA_ATTR_RESPONDER_DEPTH | HCA_ATTR_RNR_TIMER)

static const struct step {
    enum fw_opcode opcode;
    enum hca_qp_state from, to; /* HCA_STATES stands for any state */
} steps[] = {
    {FW_RST2INIT_QP, HCA_RESET, HCA_INIT}, {FW_INIT2INIT_QP, HCA_INIT, HCA_INIT},
    {FW_INIT2RTR_QP, HCA_INIT, HCA_RTR},   {FW_RTR2RTS_QP, HCA_RTR, HCA_RTS},
    {FW_RTS2RTS_QP, HCA_RTS, HCA_RTS},     {FW_SQERR2RTS_QP, HCA_SQE, HCA_RTS},
    {FW_2ERR_QP, HCA_STATES, HCA_ERR},     {FW_2RST_QP, HCA_STATES, HCA_RESET},
};

/* Returns a defect, or NULL. */
static const char *decode_path(const uint8_t *context, const struct port *port,
                               struct wire_path *path)
{
    *path = (struct wire_path){
        .hop_limit = fw_get(context, HOP_LIMIT),
        .traffic_class = fw_get(context, TRAFFIC_CLASS) ?: fw_get(context, CODE_POINT) << 2,
        .flow_label = fw_get(context, FLOW_LABEL),
        .service_level = fw_get(context, port->subnet ? SERVICE_LEVEL : PRIORITY),
    };
    memcpy(&path->remote, context + REMOTE_GID_AT, sizeof(path->remote));
    if (port->subnet) {
        path->remote_lid = fw_get(context, REMOTE_LID);
        path->path_bits = fw_get(context, PATH_BITS);
        path->has_grh = fw_get(context, HAS_GRH);
    } else {
        memcpy(path->remote_mac, context + REMOTE_MAC_AT, WIRE_MAC_SIZE);
    }
    if (port_start_path(port, port->subnet && !path->has_grh ? 0 : fw_get(context, GID_INDEX),
                        path))
        return "its GID index names an empty entry of the port's table";
    return NULL;
}

/* Returns a defect of the attributes in the mask, or NULL. */
static const char *decode_attributes(struct fw_transition *transition, const struct port *port)
{
    const uint8_t *context = transition->context;
    unsigned pkey_index = fw_get(context, PKEY_INDEX);

    transition->attributes = (struct hca_qp_attributes){
        .peer_qpn = fw_get(context, PEER_QPN),
        .qkey = fw_get(context, QKEY),
        .send_psn = fw_get(context, SEND_PSN),
        .receive_psn = fw_get(context, RECEIVE_PSN),
        .mtu = 128 << fw_get(context, MTU),
        .pkey = port_record(port)->pkeys[pkey_index % SUBNET_PKEYS],
        .pkey_index = pkey_index,
        .port = port->index,
        .access = (fw_get(context, MAY_READ) ? HCA_REMOTE_READ : 0) |
                  (fw_get(context, MAY_WRITE) ? HCA_REMOTE_WRITE : 0) |
                  (fw_get(context, MAY_ATOMIC) ? HCA_REMOTE_ATOMIC : 0),
        .timeout = fw_get(context, TIMEOUT),
        .retry_count = fw_get(context, RETRY_COUNT),
        .rnr_retry = fw_get(context, RNR_RETRY),
        .rnr_timer = fw_get(context, RNR_TIMER),
        .requester_depth = 1 << fw_get(context, LOG_REQUESTER_DEPTH),
        .responder_depth = 1 << fw_get(context, LOG_RESPONDER_DEPTH),
    };

    uint32_t mask = transition->mask, mtu = transition->attributes.mtu;

    if (mask & HCA_ATTR_PORT && fw_get(context, PORT) != 1)
        return "the card has only port 1";
    if (mask & HCA_ATTR_PKEY && pkey_index >= port_pkey_count(port))
        return "its P_Key index is past the port's table";
    if (mask & HCA_ATTR_MTU && (mtu < 256 || mtu > WIRE_MAX_MTU))
        return "its MTU is not 256 to 4096";
    if (MAX(fw_get(context, LOG_REQUESTER_DEPTH), fw_get(context, LOG_RESPONDER_DEPTH)) >
        FW_LOG_MAX_DEPTH)
        return "it asks for more than 16 READs and atomics at a time";
    return mask & HCA_ATTR_PATH ? decode_path(context, port, &transition->attributes.path) : NULL;
}

/* Copies what a transition takes from the command. Returns a defect, or NULL. */
static const char *merge(struct fw_transition *transition, const uint8_t *in, uint32_t required,
                         uint32_t optional)
{
    const uint8_t *given = in + FW_QP_CONTEXT_AT;
    uint32_t options = fw_get(in, OPTIONS);

    transition->mask = required;
    for (const struct part *part = parts; part < parts + ARRAY_SIZE(parts); part++) {
        if (part->attribute & required || (part->attribute & optional && part->option & options)) {
            transition->mask |= part->attribute;
            fw_copy(transition->context, given, part->field);
        }
    }
    if (options & ALTERNATE_PATH ||
        (options & CHANGES_MIGRATION && fw_get(given, MIGRATION) != MIGRATED))
        return "an alternate path is not modelled";
    return fw_find_unmodelled(unmodelled, given);
}

bool fw_transition_decode(struct fw_command *command, struct fw_transition *transition,
                          const struct hca_qp *qp, const uint8_t *context, const struct port *port)
{
    enum hca_qp_state from = hca_qp_state(qp);
    bool is_initiator = fw_get(context, SERVICE) == FW_DC;
    const struct step *step = steps;
    uint32_t required, optional;

    while (step->opcode != command->opcode)
        step++;
    *transition = (struct fw_transition){.to = step->to};
    memcpy(transition->context, context, FW_QP_CONTEXT_SIZE);
    if ((step->from != HCA_STATES && step->from != from) ||
        !hca_qp_transition(is_initiator ? HCA_RC : qp->type, from, step->to, &required, &optional))
        return fw_refuse(command, FW_BAD_QP_STATE, "QP %#x is in %s", qp->shared->qpn,
                         hca_qp_state_name(from));
    if (step->from == HCA_STATES)
        return true;
    if (is_initiator) {
        required &= ~NOT_FOR_INITIATORS;
        optional &= ~NOT_FOR_INITIATORS;
    }

    const char *defect =
        merge(transition, command->in, required, optional) ?: decode_attributes(transition, port);

    return !defect || fw_refuse(command, FW_BAD_PARAMETER, "QP %#x: %s", qp->shared->qpn, defect);
}

bool fw_transition_describe(struct fw_command *command, const struct hca_qp *qp, uint32_t mask)
{
    char text[300];

    return fw_accept(command, "%s", describe_change(qp->shared, mask, text, sizeof(text)));
}

static unsigned log_of(unsigned count)
{
    return __builtin_ctz(round_up_to_power_of_two(MAX(count, 1)));
}

static void encode_path(uint8_t *context, const struct wire_path *path)
{
    bool is_infiniband = path->protocol == WIRE_INFINIBAND;

    fw_put(context, HOP_LIMIT, path->hop_limit);
    fw_put(context, TRAFFIC_CLASS, path->traffic_class);
    fw_put(context, FLOW_LABEL, path->flow_label);
    fw_put(context, GID_INDEX, path->gid_index);
    fw_put(context, is_infiniband ? SERVICE_LEVEL : PRIORITY, path->service_level);
    memcpy(context + REMOTE_GID_AT, &path->remote, sizeof(path->remote));
    if (is_infiniband) {
        fw_put(context, REMOTE_LID, path->remote_lid);
        fw_put(context, PATH_BITS, path->path_bits);
        fw_put(context, HAS_GRH, path->has_grh);
    } else {
        memcpy(context + REMOTE_MAC_AT, path->remote_mac, WIRE_MAC_SIZE);
    }
}

void fw_qp_encode(uint8_t *context, enum fw_service_type service, const struct hca_qp *qp)
{
    const struct hca_qp_attributes *attributes = &qp->shared->attributes;

    memset(context, 0, FW_QP_CONTEXT_SIZE);
    fw_put(context, SERVICE, service);
    fw_put(context, MIGRATION, MIGRATED);
    fw_put(context, FW_QP_PD, qp->shared->pd);
    fw_put(context, PORT, 1);
    fw_put(context, PKEY_INDEX, attributes->pkey_index);
    if (service == FW_DC)
        return;
    fw_put(context, MTU, log_of(attributes->mtu / 128));
    fw_put(context, PEER_QPN, attributes->peer_qpn);
    fw_put(context, QKEY, attributes->qkey);
    fw_put(context, MAY_READ, !!(attributes->access & HCA_REMOTE_READ));
    fw_put(context, MAY_WRITE, !!(attributes->access & HCA_REMOTE_WRITE));
    fw_put(context, MAY_ATOMIC, !!(attributes->access & HCA_REMOTE_ATOMIC));
    fw_put(context, TIMEOUT, attributes->timeout);
    fw_put(context, RETRY_COUNT, attributes->retry_count);
    fw_put(context, RNR_RETRY, attributes->rnr_retry);
    fw_put(context, RNR_TIMER, attributes->rnr_timer);
    fw_put(context, LOG_REQUESTER_DEPTH, log_of(attributes->requester_depth));
    fw_put(context, LOG_RESPONDER_DEPTH, log_of(attributes->responder_depth));
    if (attributes->path.protocol)
        encode_path(context, &attributes->path);
}

void fw_qp_report(uint8_t *context, const struct hca_qp *qp)
{
    static const uint8_t states[] = {
        [HCA_INIT] = 1, [HCA_RTR] = 2, [HCA_RTS] = 3, [HCA_SQE] = 4, [HCA_SQD] = 5, [HCA_ERR] = 6};
    struct hca_qp_attributes live = hca_qp_query(qp);

    fw_put(context, STATE, states[hca_qp_state(qp)]);
    fw_put(context, SEND_PSN, live.send_psn);
    fw_put(context, RECEIVE_PSN, live.receive_psn);
}
