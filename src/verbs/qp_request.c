/* What a program may ask for in a new QP. */
#include "verbs/send_slot.h"

enum {
    KNOWN_MASK = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD | IBV_QP_INIT_ATTR_CREATE_FLAGS |
                 IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
    RAW_MASK =
        IBV_QP_INIT_ATTR_MAX_TSO_HEADER | IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH,
};

/* A frame never returns to its sender, so a raw QP blocks its own multicast anyway. */
static int check_create_flags(uint32_t flags, enum hca_qp_type type)
{
    static const uint32_t known[HCA_QP_TYPES] = {
        [HCA_UD] = IBV_QP_CREATE_BLOCK_SELF_MCAST_LB,
        [HCA_RAW] = IBV_QP_CREATE_BLOCK_SELF_MCAST_LB | IBV_QP_CREATE_SCATTER_FCS |
                    IBV_QP_CREATE_CVLAN_STRIPPING,
    };

    if (flags & ~known[type])
        return refuse(EOPNOTSUPP, "%s QPs lack the create_flags %#x", hca_qp_type_name(type),
                      flags & ~known[type]);
    return flags & IBV_QP_CREATE_BLOCK_SELF_MCAST_LB
               ? profile_require(FEATURE_MULTICAST_BLOCKING, "way to block a QP's own multicast")
               : 0;
}

static int read_type(enum ibv_qp_type asked, enum hca_qp_type *type)
{
    static const enum ibv_qp_type types[HCA_QP_TYPES] = {
        [HCA_RC] = IBV_QPT_RC,
        [HCA_UC] = IBV_QPT_UC,
        [HCA_UD] = IBV_QPT_UD,
        [HCA_XRC_SEND] = IBV_QPT_XRC_SEND,
        [HCA_XRC_RECEIVE] = IBV_QPT_XRC_RECV,
        [HCA_RAW] = IBV_QPT_RAW_PACKET,
    };

    for (*type = 0; *type < HCA_QP_TYPES; ++*type)
        if (types[*type] == asked)
            return profile_require(*type == HCA_UC                                     ? FEATURE_UC
                                   : *type == HCA_XRC_SEND || *type == HCA_XRC_RECEIVE ? FEATURE_XRC
                                                                                       : 0,
                                   "QPs of this type");
    if (asked == IBV_QPT_DRIVER)
        return refuse(EOPNOTSUPP, "there are no vendor QPs");
    return refuse(EINVAL, "there is no QP type %d", asked);
}

/* Up to IBV_WR_TSO, each flag is 1 << its opcode. */
static struct send_kind kind_of_flag(unsigned bit)
{
    if (1ULL << bit == IBV_QP_EX_WITH_FLUSH)
        return send_kind_of(IBV_WR_FLUSH);
    if (1ULL << bit == IBV_QP_EX_WITH_ATOMIC_WRITE)
        return send_kind_of(IBV_WR_ATOMIC_WRITE);
    return bit <= IBV_WR_TSO ? send_kind_of(bit) : (struct send_kind){0};
}

static int check_operations(uint64_t flags, enum hca_qp_type type)
{
    if (profile_require(FEATURE_BATCHES, "ibv_wr_* calls") ||
        ((flags & IBV_QP_EX_WITH_ATOMIC_WRITE) &&
         profile_require(FEATURE_ATOMIC_WRITE, "atomic write")))
        return -EOPNOTSUPP;
    if ((flags & IBV_QP_EX_WITH_FLUSH) && profile_require(FEATURE_FLUSH, "FLUSH"))
        return -EOPNOTSUPP;
    for (unsigned bit = 0; bit < 64; bit++)
        if ((flags >> bit & 1) &&
            (!send_kind_suits(kind_of_flag(bit), type) || (bit == IBV_WR_TSO && type != HCA_RAW)))
            return refuse(EOPNOTSUPP, "%s QPs lack the operation %#llx in send_ops_flags",
                          hca_qp_type_name(type), 1ULL << bit);
    return 0;
}

static int check_capacities(const struct ibv_qp_cap *cap)
{
    if (cap->max_send_wr > profile()->wrs || cap->max_recv_wr > profile()->wrs)
        return refuse(EINVAL, "a QP's queues hold up to %d requests, not %u", profile()->wrs,
                      MAX(cap->max_send_wr, cap->max_recv_wr));
    if (cap->max_send_sge > profile()->sges || cap->max_recv_sge > profile()->sges)
        return refuse(EINVAL, "a request has up to %d SGEs, not %u", profile()->sges,
                      MAX(cap->max_send_sge, cap->max_recv_sge));
    if (cap->max_inline_data > profile()->inline_bytes)
        return refuse(EINVAL, "a request has up to %d inline bytes, not %u",
                      profile()->inline_bytes, cap->max_inline_data);
    return 0;
}

static int read_receive_side(struct ibv_context *context, const struct ibv_qp_init_attr_ex *given,
                             struct ibv_qp_init_attr_ex *init)
{
    init->recv_cq = given->recv_cq;
    init->srq = given->srq;
    if (!init->srq) {
        init->cap.max_recv_wr = given->cap.max_recv_wr;
        init->cap.max_recv_sge = given->cap.max_recv_sge;
    } else if (srq_check(init->srq) || srq_of(init->srq)->xrcd ||
               context_of(init->srq->context)->device != context_of(context)->device) {
        return refuse(EINVAL, "a QP's SRQ must be a basic one on the same device");
    } else if (srq_of(init->srq)->shard->is_inherited) {
        return refuse(EIO, "the SRQ was made before a fork");
    } else if (srq_of(init->srq)->tags) {
        if (init->qp_type != IBV_QPT_RC)
            return refuse(EINVAL, "only an RC QP can have an SRQ that matches tags");
        init->cap = (struct ibv_qp_cap){0}; /* its send queue is the SRQ's */
    }
    return cq_check_usable(init->recv_cq, context);
}

static int read_domain(const struct ibv_qp_init_attr_ex *given, struct ibv_qp_init_attr_ex *init)
{
    if (!(given->comp_mask & IBV_QP_INIT_ATTR_PD) || !given->pd || pd_check(given->pd))
        return refuse(EINVAL, "a QP needs a PD");
    init->pd = given->pd;
    return pd_check_device(given->pd);
}

static int read_send_side(struct ibv_context *context, const struct ibv_qp_init_attr_ex *given,
                          struct ibv_qp_init_attr_ex *init)
{
    init->send_cq = given->send_cq;
    init->sq_sig_all = given->sq_sig_all;
    init->cap.max_send_wr = given->cap.max_send_wr;
    init->cap.max_send_sge = given->cap.max_send_sge;
    init->cap.max_inline_data = given->cap.max_inline_data;
    return cq_check_usable(init->send_cq, context);
}

int qp_read_request(struct ibv_context *context, const struct ibv_qp_init_attr_ex *given,
                    struct ibv_qp_init_attr_ex *init, enum hca_qp_type *type)
{
    uint32_t mask = given->comp_mask;
    int error = read_type(given->qp_type, type);

    if (error)
        return error;
    if (mask & ~(KNOWN_MASK | (*type == HCA_RAW ? RAW_MASK : 0)))
        return refuse(EOPNOTSUPP, "%s QPs lack some of comp_mask %#x", hca_qp_type_name(*type),
                      mask);

    *init = (struct ibv_qp_init_attr_ex){
        .qp_context = given->qp_context,
        .qp_type = given->qp_type,
        .comp_mask = mask,
        .create_flags = mask & IBV_QP_INIT_ATTR_CREATE_FLAGS ? given->create_flags : 0,
    };
    if ((error = check_create_flags(init->create_flags, *type)))
        return error;
    if (*type == HCA_XRC_RECEIVE) {
        /* This QP needs no PD, but librdmacm reads the pointer back. */
        init->pd = mask & IBV_QP_INIT_ATTR_PD ? given->pd : NULL;
        init->xrcd = mask & IBV_QP_INIT_ATTR_XRCD ? given->xrcd : NULL;
        return init->xrcd ? 0 : refuse(EINVAL, "an XRC receive QP needs a domain");
    }
    error = read_domain(given, init);
    if (!error && *type == HCA_RAW)
        error = raw_read_request(context, given, init);
    if (error || init->rwq_ind_tbl)
        return error;
    error = read_send_side(context, given, init);
    if (!error && *type != HCA_XRC_SEND)
        error = read_receive_side(context, given, init);
    if (!error && (mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS))
        error = check_operations(given->send_ops_flags, *type);
    return error ?: check_capacities(&init->cap);
}
