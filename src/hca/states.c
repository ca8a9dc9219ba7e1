/*
 * The QP state table: which transitions exist, and which attributes each needs or allows. It
 * follows Linux's qp_state_table, which ib_modify_qp_is_ok() reads, without alternate paths.
 */
#include "hca/qp.h"

enum {
    CURRENT = HCA_ATTR_CURRENT_STATE,
    ACCESS = HCA_ATTR_ACCESS,
    PKEY = HCA_ATTR_PKEY,
    QKEY = HCA_ATTR_QKEY,
    RNR_TIMER = HCA_ATTR_RNR_TIMER,
    SEND_PSN = HCA_ATTR_SEND_PSN,
    PORT = HCA_ATTR_PORT | PKEY,
    PEER = HCA_ATTR_PATH | HCA_ATTR_MTU | HCA_ATTR_PEER_QPN | HCA_ATTR_RECEIVE_PSN,
    RESPONDER = HCA_ATTR_RESPONDER_DEPTH | RNR_TIMER,
    REQUESTER =
        HCA_ATTR_TIMEOUT | HCA_ATTR_RETRY_COUNT | HCA_ATTR_RNR_RETRY | HCA_ATTR_REQUESTER_DEPTH,
    REROUTE = HCA_ATTR_PATH | PORT | ACCESS,
    NOTIFY = HCA_ATTR_NOTIFY_DRAINED,
};

struct transition {
    bool legal;
    uint32_t required[HCA_QP_TYPES];
    uint32_t optional[HCA_QP_TYPES];
};

/* clang-format off */
#define TO_RTS {CURRENT | ACCESS | RNR_TIMER, CURRENT | ACCESS, CURRENT | QKEY, \
                CURRENT | ACCESS, CURRENT | ACCESS | RNR_TIMER}
#define FOR_INIT {PORT | ACCESS, PORT | ACCESS, PORT | QKEY, PORT | ACCESS, PORT | ACCESS, \
                  HCA_ATTR_PORT}

/* The columns are RC, UC, UD, XRC send, XRC receive and raw packet. */
static const struct transition table[HCA_STATES][HCA_STATES] = {
    [HCA_RESET][HCA_INIT] = {true, .required = FOR_INIT},
    [HCA_INIT][HCA_INIT]  = {true, .optional = FOR_INIT},
    [HCA_INIT][HCA_RTR]   = {true,
        .required = {PEER | RESPONDER, PEER,          0,           PEER,          PEER | RESPONDER},
        .optional = {ACCESS | PKEY,    ACCESS | PKEY, QKEY | PKEY, ACCESS | PKEY, ACCESS | PKEY}},
    [HCA_RTR][HCA_RTS]    = {true,
        .required = {SEND_PSN | REQUESTER, SEND_PSN, SEND_PSN,
                     SEND_PSN | REQUESTER, SEND_PSN | HCA_ATTR_TIMEOUT},
        .optional = TO_RTS},
    [HCA_RTS][HCA_RTS]    = {true, .optional = TO_RTS},
    [HCA_RTS][HCA_SQD]    = {true, .optional = {NOTIFY, NOTIFY, NOTIFY, NOTIFY, NOTIFY}},
    [HCA_SQD][HCA_RTS]    = {true, .optional = TO_RTS},
    [HCA_SQD][HCA_SQD]    = {true,
        .optional = {REROUTE | REQUESTER | RESPONDER, HCA_ATTR_PATH | PKEY | ACCESS, QKEY | PKEY,
                     REROUTE | REQUESTER, REROUTE | HCA_ATTR_TIMEOUT | RESPONDER}},
    [HCA_SQE][HCA_RTS]    = {true, .optional = TO_RTS},
};
/* clang-format on */

bool hca_qp_transition(enum hca_qp_type type, enum hca_qp_state from, enum hca_qp_state to,
                       uint32_t *required, uint32_t *optional)
{
    *required = *optional = 0;
    if (to >= HCA_STATES)
        return false;
    if (to == HCA_RESET || to == HCA_ERR)
        return to == HCA_RESET || from != HCA_RESET;
    *required = table[from][to].required[type];
    *optional = table[from][to].optional[type];
    return table[from][to].legal;
}

const char *hca_qp_state_name(enum hca_qp_state state)
{
    static const char *const names[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};

    return state < ARRAY_SIZE(names) ? names[state] : "an unknown state";
}

const char *hca_qp_type_name(enum hca_qp_type type)
{
    static const char *const names[] = {"RC", "UC", "UD", "XRC send", "XRC receive", "raw packet"};

    return type < ARRAY_SIZE(names) ? names[type] : "unknown";
}
