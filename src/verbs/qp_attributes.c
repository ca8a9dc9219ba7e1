/* ibv_modify_qp and ibv_query_qp. The rules are the engine's; this translates, and explains. */
#include "verbs/limits.h"
#include "verbs/qp.h"

#include <linux/capability.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CONTROLLED_QKEY      (1U << 31)
#define FIRST_USER_NAMESPACE 0xeffffffd /* its inode number, which Linux fixes */

_Static_assert((int)IBV_QPS_RESET == HCA_RESET && (int)IBV_QPS_RTS == HCA_RTS &&
                   (int)IBV_QPS_ERR == HCA_ERR,
               "both number the states as the specification does");

static const struct attribute {
    const char *name;
    unsigned flag;
    enum hca_attribute bit;
} known[] = {
#define ATTRIBUTE(flag, bit)                                                                       \
    {                                                                                              \
#flag, flag, bit                                                                           \
    }
    ATTRIBUTE(IBV_QP_CUR_STATE, HCA_ATTR_CURRENT_STATE),
    ATTRIBUTE(IBV_QP_EN_SQD_ASYNC_NOTIFY, HCA_ATTR_NOTIFY_DRAINED),
    ATTRIBUTE(IBV_QP_ACCESS_FLAGS, HCA_ATTR_ACCESS),
    ATTRIBUTE(IBV_QP_PKEY_INDEX, HCA_ATTR_PKEY),
    ATTRIBUTE(IBV_QP_PORT, HCA_ATTR_PORT),
    ATTRIBUTE(IBV_QP_QKEY, HCA_ATTR_QKEY),
    ATTRIBUTE(IBV_QP_AV, HCA_ATTR_PATH),
    ATTRIBUTE(IBV_QP_PATH_MTU, HCA_ATTR_MTU),
    ATTRIBUTE(IBV_QP_TIMEOUT, HCA_ATTR_TIMEOUT),
    ATTRIBUTE(IBV_QP_RETRY_CNT, HCA_ATTR_RETRY_COUNT),
    ATTRIBUTE(IBV_QP_RNR_RETRY, HCA_ATTR_RNR_RETRY),
    ATTRIBUTE(IBV_QP_RQ_PSN, HCA_ATTR_RECEIVE_PSN),
    ATTRIBUTE(IBV_QP_MAX_QP_RD_ATOMIC, HCA_ATTR_REQUESTER_DEPTH),
    ATTRIBUTE(IBV_QP_MIN_RNR_TIMER, HCA_ATTR_RNR_TIMER),
    ATTRIBUTE(IBV_QP_SQ_PSN, HCA_ATTR_SEND_PSN),
    ATTRIBUTE(IBV_QP_MAX_DEST_RD_ATOMIC, HCA_ATTR_RESPONDER_DEPTH),
    ATTRIBUTE(IBV_QP_DEST_QPN, HCA_ATTR_PEER_QPN),
#undef ATTRIBUTE
};

/* A call to ibv_modify_qp, in the engine's terms. */
struct change {
    enum hca_qp_state from, to;
    uint32_t mask;
    struct hca_qp_attributes values;
};

static const char *first_name(uint32_t mask)
{
    size_t i = 0;

    while (i < ARRAY_SIZE(known) - 1 && !(known[i].bit & mask))
        i++;
    return known[i].name;
}

/* With no alternate path, a connected QP that can send is always in the migrated state. */
static bool only_restates_migration(const struct qp *qp, const struct ibv_qp_attr *attr,
                                    const struct change *change)
{
    return attr->path_mig_state == IBV_MIG_MIGRATED && qp->type != HCA_UD && !qp->raw &&
           (change->to == HCA_RTS || (change->to == HCA_SQD && change->from == HCA_SQD));
}

static int read_mask(const struct qp *qp, const struct ibv_qp_attr *attr, unsigned flags,
                     struct change *change)
{
    flags &= ~IBV_QP_STATE;
    /*
     * As Linux's modify_qp_mask() does, ignore the attributes of the half that an XRC QP lacks.
     * perftest passes them.
     */
    if (qp->type == HCA_XRC_SEND)
        flags &= ~(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (qp->type == HCA_XRC_RECEIVE)
        flags &= ~(IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY);
    for (size_t i = 0; i < ARRAY_SIZE(known); i++) {
        change->mask |= flags & known[i].flag ? known[i].bit : 0;
        flags &= ~known[i].flag;
    }
    if ((flags & IBV_QP_PATH_MIG_STATE) && only_restates_migration(qp, attr, change))
        flags &= ~IBV_QP_PATH_MIG_STATE;
    if (flags & IBV_QP_RATE_LIMIT) {
        int error = raw_check_rate(qp, attr->rate_limit);

        if (error || change->to != HCA_RTS)
            return error ?: qp_refuse(qp, EINVAL, "a rate limit needs the state RTS");
        flags &= ~IBV_QP_RATE_LIMIT;
    }
    if (flags)
        return qp_refuse(qp, EINVAL, "mask bits %#x: there are no alternate paths, and no resizing",
                         flags);
    return 0;
}

/* The capability counts only in the first user namespace, and not for root in a container. */
static bool may_use_controlled_qkeys(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
    struct stat namespace;

    return !syscall(SYS_capget, &header, sets) && (sets[0].effective >> CAP_NET_RAW & 1) &&
           (stat("/proc/self/ns/user", &namespace) || namespace.st_ino == FIRST_USER_NAMESPACE);
}

static int read_values(const struct qp *qp, const struct ibv_qp_attr *attr, struct change *change)
{
    const struct device *device = context_of(qp->ibv.context)->device;
    bool has_mtu = attr->path_mtu >= IBV_MTU_256 && attr->path_mtu <= IBV_MTU_4096;
    uint32_t mask = change->mask;

    change->values = (struct hca_qp_attributes){
        .peer_qpn = attr->dest_qp_num,
        .qkey = attr->qkey,
        .send_psn = attr->sq_psn,
        .receive_psn = attr->rq_psn,
        .mtu = has_mtu ? 128 << attr->path_mtu : 0,
        .pkey = port_record(&device->port)->pkeys[attr->pkey_index % SUBNET_PKEYS],
        .pkey_index = attr->pkey_index,
        .port = device->port.index,
        .access = access_from_ibv(attr->qp_access_flags),
        .timeout = attr->timeout,
        .retry_count = attr->retry_cnt,
        .rnr_retry = attr->rnr_retry,
        .rnr_timer = attr->min_rnr_timer,
        .requester_depth = attr->max_rd_atomic,
        .responder_depth = attr->max_dest_rd_atomic,
        .notify_drained = attr->en_sqd_async_notify,
    };
    if ((mask & HCA_ATTR_QKEY) && (attr->qkey & CONTROLLED_QKEY) && !may_use_controlled_qkeys())
        return qp_refuse(qp, EPERM, "Q_Key %#x has its high bit set, which needs CAP_NET_RAW",
                         attr->qkey);
    if ((mask & HCA_ATTR_CURRENT_STATE) && (unsigned)attr->cur_qp_state != change->from)
        return qp_refuse(qp, EINVAL, "cur_qp_state is not %s", hca_qp_state_name(change->from));
    if (((mask & HCA_ATTR_REQUESTER_DEPTH) && attr->max_rd_atomic > profile()->requester_depth) ||
        ((mask & HCA_ATTR_RESPONDER_DEPTH) &&
         attr->max_dest_rd_atomic > profile()->responder_depth))
        return qp_refuse(qp, EINVAL, "max_rd_atomic is at most %d, and max_dest_rd_atomic %d",
                         profile()->requester_depth, profile()->responder_depth);
    if ((mask & HCA_ATTR_PORT) && attr->port_num != DEVICE_PORT)
        return qp_refuse(qp, EINVAL, "there is no port %u", attr->port_num);
    if ((mask & HCA_ATTR_PKEY) && attr->pkey_index >= port_pkey_count(&device->port))
        return qp_refuse(qp, EINVAL, "there is no P_Key index %u", attr->pkey_index);
    return mask & HCA_ATTR_PATH ? path_from_ah_attr(device, &attr->ah_attr, &change->values.path)
                                : 0;
}

static void explain_refusal(const struct qp *qp, const struct change *change)
{
    const char *problem = "has a value out of range", *name = "";
    uint32_t required, optional;

    if (!hca_qp_transition(qp->type, change->from, change->to, &required, &optional)) {
        problem = "is not a legal transition";
    } else if (required & ~change->mask) {
        problem = "needs ";
        name = first_name(required & ~change->mask);
    } else if (change->mask & ~(required | optional)) {
        problem = "does not allow ";
        name = first_name(change->mask & ~(required | optional));
    }
    (void)qp_refuse(qp, EINVAL, "%s to %s %s%s", hca_qp_state_name(change->from),
                    hca_qp_state_name(change->to), problem, name);
}

static int modify(struct qp *qp, const struct ibv_qp_attr *attr, unsigned flags)
{
    mlx5_take_in(qp);
    shard_take_in(qp->shard);

    struct shard_qp *engine = qp_engine(qp);

    if (!engine)
        return qp_refuse(qp, ETIMEDOUT, "the process that has it does not answer");

    struct change change = {.from = hca_qp_state(&engine->hca)};

    change.to = flags & IBV_QP_STATE ? (enum hca_qp_state)attr->qp_state : change.from;

    int error = read_mask(qp, attr, flags, &change) ?: read_values(qp, attr, &change);

    if (error)
        return error;
    if (change.to == HCA_RESET && !change.mask && qp->type != HCA_XRC_RECEIVE)
        qp_empty(qp); /* such a change cannot fail */
    error = shard_qp_modify(qp->shard, engine, change.to, &change.values, change.mask);
    if (error == -EINVAL)
        explain_refusal(qp, &change);
    if (error)
        return error;
    if ((flags & IBV_QP_RATE_LIMIT) || (qp->raw && change.to == HCA_RESET))
        raw_set_rate(qp, change.to == HCA_RESET ? 0 : attr->rate_limit, 0);
    qp->ibv.state = (enum ibv_qp_state)change.to;
    log_call("ibv_modify_qp: QP %#x: %s to %s", qp->ibv.qp_num, hca_qp_state_name(change.from),
             hca_qp_state_name(change.to));
    if (change.to == HCA_RTR)
        shard_qp_await_peer(qp->shard, &qp->engine);
    return 0;
}

EXPORT int ibv_modify_qp(struct ibv_qp *ibv_qp, struct ibv_qp_attr *attr, int attr_mask)
{
    struct qp *qp = qp_of(ibv_qp);

    if (qp_check(ibv_qp))
        return fail_with(EINVAL);
    return verb_result(injected(modify_qp, ibv_qp->context, ibv_qp->qp_num) ?: (ibv_qp->pd ? pd_check_device(ibv_qp->pd) : 0) ?: verb_enter_all(qp->shard) ?: verb_leave(qp->shard, qp->dc ? mlx5_modify_dc(qp, attr, attr_mask, modify) : modify(qp, attr, attr_mask)));
}

unsigned qp_attributes_to_ibv(const struct hca_qp_attributes *values, uint32_t mask,
                              struct ibv_qp_attr *attr)
{
    unsigned flags = 0;

    *attr = (struct ibv_qp_attr){
        .path_mtu = __builtin_ctz(values->mtu) - 7,
        .path_mig_state = IBV_MIG_MIGRATED,
        .qkey = values->qkey,
        .rq_psn = values->receive_psn,
        .sq_psn = values->send_psn,
        .dest_qp_num = values->peer_qpn,
        .qp_access_flags = access_to_ibv(values->access),
        .pkey_index = values->pkey_index,
        .en_sqd_async_notify = values->notify_drained,
        .max_rd_atomic = values->requester_depth,
        .max_dest_rd_atomic = values->responder_depth,
        .min_rnr_timer = values->rnr_timer,
        .port_num = DEVICE_PORT,
        .timeout = values->timeout,
        .retry_cnt = values->retry_count,
        .rnr_retry = values->rnr_retry,
    };
    if (values->path.protocol)
        path_to_ah_attr(&values->path, &attr->ah_attr);
    for (size_t i = 0; i < ARRAY_SIZE(known); i++)
        flags |= mask & known[i].bit ? known[i].flag : 0;
    return flags;
}

static int query(struct qp *qp, struct ibv_qp_attr *attr)
{
    const struct shard_qp *engine = qp_engine(qp);

    if (!engine)
        return qp_refuse(qp, ETIMEDOUT, "the process that has it does not answer");

    struct hca_qp_attributes values = hca_qp_query(&engine->hca);

    qp->ibv.state = (enum ibv_qp_state)hca_qp_state(&engine->hca);
    qp_attributes_to_ibv(&values, 0, attr);
    attr->qp_state = attr->cur_qp_state = qp->ibv.state;
    attr->cap = qp_capacities(qp);
    attr->sq_draining = engine->hca.requester.draining;
    attr->rate_limit = qp->raw ? raw_rate(qp) : 0;
    if (qp->dc)
        mlx5_query_dc(qp, attr);
    return 0;
}

EXPORT int ibv_query_qp(struct ibv_qp *ibv_qp, struct ibv_qp_attr *attr, int attr_mask,
                        struct ibv_qp_init_attr *init_attr)
{
    struct qp *qp = qp_of(ibv_qp);
    int error = qp_check(ibv_qp) ? -EINVAL : verb_enter(&qp->shard) ?: verb_leave(qp->shard, query(qp, attr));

    (void)attr_mask; /* a query may return more than was asked for */
    if (error)
        return verb_result(error);
    *init_attr = (struct ibv_qp_init_attr){
        .qp_context = ibv_qp->qp_context,
        .send_cq = ibv_qp->send_cq,
        .recv_cq = ibv_qp->recv_cq,
        .srq = ibv_qp->srq,
        .cap = attr->cap,
        .qp_type = ibv_qp->qp_type,
        .sq_sig_all = qp->sends.common_flags & HCA_SIGNALED,
    };
    return 0;
}

/*
 * The answer is no. Yes would promise that every byte lands in order, and we promise only that the
 * end of a message lands last.
 */
EXPORT int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode op, uint32_t flags)
{
    (void)qp, (void)op, (void)flags;
    return 0;
}

/* softhca's transport has no options, so whatever is offered, none is agreed. */
EXPORT int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    int error = qp_check(qp) ? -EINVAL : profile_require(FEATURE_ECE, "ECE");

    if (!error)
        *ece = (struct ibv_ece){.vendor_id = identity()->vendor};
    return verb_result(error);
}

/* A program may pass on what its peer has sent, so any vendor is taken. */
EXPORT int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    int error = qp_check(qp) || ece->comp_mask ? -EINVAL : profile_require(FEATURE_ECE, "ECE");

    if (!error)
        ece->options = 0;
    return verb_result(error);
}
