/* Which QP state changes are legal, with which attributes, and what each state lets through. */
#include "conform/work.h"

#define GROUP       "state-machine"
#define STATE_TABLE LINUX("core/verbs.c, qp_state_table")
#define STATE_OPS   LINUX("sw/rdmavt/qp.c, ib_rvt_state_ops")

enum {
    /* Alternate paths, resizing and a change of port or path hang on capabilities: left out. */
    INIT_SET = IBV_QP_PKEY_INDEX | IBV_QP_PORT,
    RUNNING_UC = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS,
    RUNNING_RC = RUNNING_UC | IBV_QP_MIN_RNR_TIMER,
    RUNNING_UD = IBV_QP_CUR_STATE | IBV_QP_QKEY,
    KEYS_CONNECTED = IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS,
    KEYS_UD = IBV_QP_PKEY_INDEX | IBV_QP_QKEY,
    DRAINED_RC = KEYS_CONNECTED | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                 IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
    NOTIFY = IBV_QP_EN_SQD_ASYNC_NOTIFY,
};

static const struct edge {
    const char *name;
    enum ibv_qp_state from, to;
    int optional_rc, optional_uc, optional_ud;
    int undecided;
} edges[] = {
    {"reset-init", IBV_QPS_RESET, IBV_QPS_INIT, 0, 0, 0, 0},
    {"init-init", IBV_QPS_INIT, IBV_QPS_INIT, INIT_SET | KEYS_CONNECTED, INIT_SET | KEYS_CONNECTED,
     INIT_SET | KEYS_UD, 0},
    {"init-rtr", IBV_QPS_INIT, IBV_QPS_RTR, KEYS_CONNECTED, KEYS_CONNECTED, KEYS_UD, 0},
    {"rtr-rts", IBV_QPS_RTR, IBV_QPS_RTS, RUNNING_RC, RUNNING_UC, RUNNING_UD, 0},
    {"rts-rts", IBV_QPS_RTS, IBV_QPS_RTS, RUNNING_RC, RUNNING_UC, RUNNING_UD, 0},
    {"rts-sqd", IBV_QPS_RTS, IBV_QPS_SQD, NOTIFY, NOTIFY, NOTIFY, 0},
    {"sqd-sqd", IBV_QPS_SQD, IBV_QPS_SQD, DRAINED_RC, KEYS_CONNECTED, KEYS_UD,
     IBV_QP_PORT | IBV_QP_AV},
    {"sqd-rts", IBV_QPS_SQD, IBV_QPS_RTS, RUNNING_RC, RUNNING_UC, RUNNING_UD, 0},
    {"rts-err", IBV_QPS_RTS, IBV_QPS_ERR, 0, 0, 0, 0},
    {"err-reset", IBV_QPS_ERR, IBV_QPS_RESET, 0, 0, 0, 0},
};

#define ATTRIBUTE(name)                                                                            \
    {                                                                                              \
        IBV_QP_##name, "IBV_QP_" #name                                                             \
    }
static const struct {
    int bit;
    const char *name;
} attributes[] = {
    ATTRIBUTE(CUR_STATE),
    ATTRIBUTE(EN_SQD_ASYNC_NOTIFY),
    ATTRIBUTE(ACCESS_FLAGS),
    ATTRIBUTE(PKEY_INDEX),
    ATTRIBUTE(PORT),
    ATTRIBUTE(QKEY),
    ATTRIBUTE(AV),
    ATTRIBUTE(PATH_MTU),
    ATTRIBUTE(TIMEOUT),
    ATTRIBUTE(RETRY_CNT),
    ATTRIBUTE(RNR_RETRY),
    ATTRIBUTE(RQ_PSN),
    ATTRIBUTE(SQ_PSN),
    ATTRIBUTE(MAX_QP_RD_ATOMIC),
    ATTRIBUTE(MIN_RNR_TIMER),
    ATTRIBUTE(MAX_DEST_RD_ATOMIC),
    ATTRIBUTE(DEST_QPN),
};

static const struct origin {
    const char *name;
    enum ibv_qp_state state;
} origins[] = {
    {"reset", IBV_QPS_RESET}, {"init", IBV_QPS_INIT}, {"rtr", IBV_QPS_RTR},
    {"rts", IBV_QPS_RTS},     {"sqd", IBV_QPS_SQD},   {"err", IBV_QPS_ERR},
};

static void put_in(struct end *end, enum ibv_qp_state state)
{
    move_to(end, IBV_QPS_RESET);
    climb_to(end, state < IBV_QPS_RTS ? state : IBV_QPS_RTS);
    if (state > IBV_QPS_RTS)
        move_to(end, state);
    if (state == IBV_QPS_SQD) {
        WAIT_UNTIL (!query_qp(end->qp).sq_draining) {
        }
    }
    end->attr.cur_qp_state = state;
}

static bool is_legal(enum ibv_qp_state from, enum ibv_qp_state to)
{
    for (size_t i = 0; i < COUNT(edges); i++)
        if (edges[i].from == from && edges[i].to == to)
            return true;
    return to == IBV_QPS_RESET || to == IBV_QPS_ERR;
}

static int least_mask(const struct end *end, enum ibv_qp_state from, enum ibv_qp_state to)
{
    return to == from + 1 ? required_mask(end->qp->qp_type, to) : IBV_QP_STATE;
}

static void expect_modify(struct end *end, enum ibv_qp_state from, enum ibv_qp_state to, int mask,
                          bool legal)
{
    put_in(end, from);
    expect_errno("ibv_modify_qp", try_modify(end, to, mask), legal ? 0 : EINVAL,
                 legal ? 0 : EINVAL);
    expect_state(end, legal ? to : from);
}

CHECK(transitions, SOLO | RC | UC | UD,
      "From each state, the legal changes succeed; any other is EINVAL and leaves the state alone.",
      STATE_TABLE, ROWS(origins))
{
    enum ibv_qp_state from = ((const struct origin *)self.row)->state;
    struct end *end = OPEN();
    bool drains = device_drains();

    need(drains || from != IBV_QPS_SQD, "SQD state");
    end_meet(end);
    for (enum ibv_qp_state to = IBV_QPS_RESET; to <= IBV_QPS_ERR; to++) {
        /* Linux refuses this one, though it lets every other state go to ERR. */
        if (from == IBV_QPS_RESET && to == IBV_QPS_ERR)
            continue;
        if (to == IBV_QPS_SQD && !drains)
            continue;
        during("%s to %s", state_name(from), state_name(to));
        expect_modify(end, from, to, least_mask(end, from, to), is_legal(from, to));
        if (!is_legal(from, to))
            expect_modify(end, from, to, required_mask(end->qp->qp_type, to), false);
    }
}

CHECK(attributes, SOLO | RC | UC | UD,
      "A change needs each required attribute, takes each optional one, and refuses the rest.",
      MAN("ibv_modify_qp") "; " STATE_TABLE, ROWS(edges))
{
    const struct edge *edge = self.row;
    struct end *end = OPEN();
    int required = least_mask(end, edge->from, edge->to), optional = edge->optional_rc;

    if (edge->from == IBV_QPS_SQD || edge->to == IBV_QPS_SQD)
        NEED_SQD();
    if (self.transport != RC)
        optional = self.transport == UC ? edge->optional_uc : edge->optional_ud;
    end_meet(end);
    for (size_t i = 0; i < COUNT(attributes); i++) {
        int bit = attributes[i].bit;

        during("%s %s", required & bit ? "without" : "with", attributes[i].name);
        if (!(edge->undecided & bit))
            expect_modify(end, edge->from, edge->to, required ^ bit, optional & bit);
    }
}

CHECK(new_qp_is_in_reset, SOLO | RC | UC | UD, "A new QP is in RESET.", MAN("ibv_modify_qp"))
{
    struct end *end = OPEN();

    expect_state(end, IBV_QPS_RESET);
    EXPECT_EQ(end->qp->state, IBV_QPS_RESET);
}

CHECK(query_returns_what_was_set, SOLO | RC | UC | UD,
      "ibv_query_qp returns the attributes that ibv_modify_qp set.", MAN("ibv_query_qp"))
{
    struct end *end = OPEN();

    end->attr.path_mtu = IBV_MTU_512;
    end->attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    end->attr.retry_cnt = 5;
    end->attr.rnr_retry = 3;
    end_connect(end);

    struct ibv_qp_attr seen = query_qp(end->qp);
    EXPECT_EQ(seen.port_num, target->port);
    EXPECT_EQ(seen.pkey_index, 0);
    EXPECT_EQ(seen.sq_psn, end->attr.sq_psn);
    if (self.transport == UD) {
        EXPECT_EQ(seen.qkey, QKEY);
        return;
    }
    EXPECT_EQ(seen.path_mtu, IBV_MTU_512);
    EXPECT_EQ(seen.dest_qp_num, end->peer.recv_qpn);
    EXPECT_EQ(seen.rq_psn, end->peer.psn);
    EXPECT_EQ(seen.qp_access_flags & REMOTE_ACCESS, IBV_ACCESS_REMOTE_WRITE);
    EXPECT_EQ(seen.ah_attr.grh.sgid_index, target->gid_index);
    expect_same(&seen.ah_attr.grh.dgid, &dev.gid, sizeof(dev.gid));
    if (self.transport == UC)
        return;
    EXPECT_EQ(seen.timeout, end->attr.timeout);
    EXPECT_EQ(seen.retry_cnt, 5);
    EXPECT_EQ(seen.rnr_retry, 3);
    EXPECT_EQ(seen.min_rnr_timer, end->attr.min_rnr_timer);
    EXPECT_GE(seen.max_rd_atomic, end->attr.max_rd_atomic);
    EXPECT_GE(seen.max_dest_rd_atomic, end->attr.max_dest_rd_atomic);
}

CHECK(refused_modify_changes_nothing, PAIR,
      "If any part of a modify is invalid, no attribute changes.", MAN("ibv_modify_qp"))
{
    struct end *end = CONNECT();

    end->attr.min_rnr_timer = 20;
    end->attr.qp_access_flags = 0;
    EXPECT_ERRNO(
        try_modify(end, IBV_QPS_RTS,
                   IBV_QP_STATE | IBV_QP_MIN_RNR_TIMER | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY),
        EINVAL);
    EXPECT_EQ(query_qp(end->qp).min_rnr_timer, 12);
    perform_op(end, WRITE, 0, 64);
    expect_traffic(end);
}

CHECK(modify_without_state, SOLO, "With no state in the mask, a modify keeps the present state.",
      MAN("ibv_modify_qp") "; " STATE_TABLE)
{
    struct end *end = CONNECT();

    end->attr.min_rnr_timer = 20;
    MUST(try_modify(end, IBV_QPS_ERR, IBV_QP_MIN_RNR_TIMER));
    expect_state(end, IBV_QPS_RTS);
    EXPECT_EQ(query_qp(end->qp).min_rnr_timer, 20);
}

#define BAD_VALUE(name, state, field, value)                                                       \
    {                                                                                              \
        name, state, offsetof(struct ibv_qp_attr, field),                                          \
            sizeof(((struct ibv_qp_attr *)0)->field), value                                        \
    }
static const struct bad_value {
    const char *name;
    enum ibv_qp_state state;
    size_t offset, size;
    uint8_t every_byte;
} bad_values[] = {
    BAD_VALUE("port", IBV_QPS_INIT, port_num, 0),
    BAD_VALUE("pkey-index", IBV_QPS_INIT, pkey_index, 255),
    BAD_VALUE("path-port", IBV_QPS_RTR, ah_attr.port_num, 0),
    BAD_VALUE("path-mtu", IBV_QPS_RTR, path_mtu, 7),
    BAD_VALUE("responder-resources", IBV_QPS_RTR, max_dest_rd_atomic, 255),
    BAD_VALUE("initiator-depth", IBV_QPS_RTS, max_rd_atomic, 255),
};

CHECK(value_out_of_range, SOLO, "An attribute out of range is EINVAL and leaves the state alone.",
      MAN("ibv_modify_qp") "; " LINUX("core/uverbs_cmd.c and hw/mlx4/qp.c"), ROWS(bad_values))
{
    const struct bad_value *bad = self.row;
    struct end *end = OPEN();

    need(dev.attr.max_qp_rd_atom < 255 && dev.attr.max_qp_init_rd_atom < 255, "limit on READs");
    end_meet(end);
    memset((uint8_t *)&end->attr + bad->offset, bad->every_byte, bad->size);
    expect_modify(end, bad->state - 1, bad->state, required_mask(IBV_QPT_RC, bad->state), false);
}

CHECK(unknown_state, SOLO, "A state that does not exist is EINVAL.",
      LINUX("core/uverbs_cmd.c, modify_qp"))
{
    expect_modify(CONNECT(), IBV_QPS_RTS, IBV_QPS_UNKNOWN + 10, IBV_QP_STATE, false);
}

/* libmlx5 refuses an early send by allowing it no SGEs, which is ENOMEM. */
static void expect_refused_or_taken(int error)
{
    if (error != ENOMEM)
        EXPECT_EITHER(error, EINVAL, 0);
    note("%s", errno_name(error));
}

CHECK(send_before_rts, PAIR | RC | UC | UD,
      "A send posted before RTS is refused; if a provider takes it, it is not carried out then.",
      STATE_OPS "; " RDMA_CORE("providers/mlx4/qp.c"), FIRST_ROWS(origins, 3))
{
    enum ibv_qp_state state = ((const struct origin *)self.row)->state;
    struct end *end = OPEN();

    end_meet(end);
    ON (B) {
        climb_to(end, IBV_QPS_RTS);
        post_recv(end, 1, 0, 64);
    }
    ON (A) {
        climb_to(end, state);
        struct ibv_send_wr *bad_wr;
        expect_refused_or_taken(ibv_post_send(end->qp, request(end, SEND, 1, 0, 64), &bad_wr));
    }
    ON (B)
        expect_silence(end);
}

CHECK(receive_in_reset, SOLO | RC | UC | UD,
      "A receive posted in RESET is EINVAL; if a provider takes it, it does not complete.",
      STATE_OPS "; " RDMA_CORE("tests/test_qpex.py"))
{
    struct end *end = OPEN();
    struct ibv_sge sge = sge_at(end, 0, 64);
    struct ibv_recv_wr wr = {1, NULL, &sge, 1}, *bad_wr;
    int error = ibv_post_recv(end->qp, &wr, &bad_wr);

    EXPECT_EITHER(error, EINVAL, 0);
    note("%s", errno_name(error));
    expect_empty(end->recv_cq);
}

CHECK(refusal_sets_bad_wr, SOLO, "A post that is refused for the QP's state sets bad_wr too.",
      MAN("ibv_post_send") "; " MAN("ibv_post_recv"))
{
    struct end *end = OPEN();
    struct ibv_sge sge = sge_at(end, 0, 64);

    expect_refused_or_taken(try_post(end, request(end, SEND, 1, 0, 64)));
    EXPECT_EITHER(try_post_recv(end, 1, &sge, 1), EINVAL, 0);
}

CHECK(rtr_receives, PAIR | RC | UC | UD,
      "A receive posted in INIT is kept, and a QP in RTR already receives.", STATE_OPS)
{
    struct end *end = OPEN();

    end_meet(end);
    ON (B) {
        climb_to(end, IBV_QPS_INIT);
        post_recv(end, 1, 0, 64);
        climb_to(end, IBV_QPS_RTR);
    }
    ON (A) {
        climb_to(end, IBV_QPS_RTS);
        fill(end->buffer, 64, 1);
        perform_op(end, SEND, 0, 64);
    }
    ON (B) {
        expect_received(end, 1, 64);
        expect_bytes(end->buffer, 64, 1);
    }
}

CHECK(init_does_not_receive, PAIR | UC | UD, "A QP in INIT drops what arrives.", STATE_OPS)
{
    struct end *end = OPEN();

    end_meet(end);
    ON (B) {
        climb_to(end, IBV_QPS_INIT);
        post_recv(end, 1, 0, 64);
    }
    ON (A) {
        climb_to(end, IBV_QPS_RTS);
        perform_op(end, SEND, 0, 64);
    }
    ON (B)
        expect_silence(end);
}

CHECK(communication_established, PAIR | RC | UC,
      "The first packet to reach a connected QP in RTR raises IBV_EVENT_COMM_EST, once.",
      MAN("rdma_notify") "; " LINUX("sw/rdmavt/qp.c, rvt_comm_est"))
{
    struct end *end = OPEN();

    end_meet(end);
    climb_to(end, self.side == A ? IBV_QPS_RTS : IBV_QPS_RTR);
    expect_traffic(end);
    expect_traffic(end);
    ON (B) {
        expect_event(IBV_EVENT_COMM_EST, end->qp);
        expect_no_event();
    }
}

CHECK(reset_discards_work, PAIR | RC | UC | UD,
      "RESET empties both queues without completions, and the QP can be connected again.",
      STATE_OPS)
{
    struct end *end = CONNECT();

    expect_traffic(end);
    ON (A) {
        post_recv(end, 1, 0, 64);
        if (self.transport == RC)
            post_op(end, SEND, 2, 0, 64);
    }
    end_reconnect(end);
    post_recv(end, 3, 0, 64);
    barrier();
    perform_op(end, SEND, 64, 32);
    expect_received(end, 3, 32);
    expect_silence(end);
}

CHECK(reuse_after_error, PAIR | RC | UC | UD | XRC,
      "A QP in ERR works again once it has been through RESET.", STATE_TABLE)
{
    struct end *end = CONNECT();

    for (int round = 0; round < 3; round++) {
        expect_traffic(end);
        move_to(end, IBV_QPS_ERR);
        end_reconnect(end);
    }
    expect_traffic(end);
}
