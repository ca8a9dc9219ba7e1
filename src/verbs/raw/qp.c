/* The life of a raw packet QP, and its rate limit. */
#include "verbs/raw/inside.h"

#include <stdlib.h>

#define RAW_QPS      (1U << IBV_QPT_RAW_PACKET)
#define HASHING_MASK (IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH)

_Static_assert((int)IBV_RX_HASH_SRC_IPV6 == FLOW_HASH_SOURCE_IPV6 &&
                   (int)IBV_RX_HASH_DST_PORT_UDP == FLOW_HASH_DESTINATION_UDP,
               "both number the fields alike");

static bool is_offered(struct ibv_context *context)
{
    return !context_of(context)->device->port.subnet && profile_has(FEATURE_RAW_PACKETS);
}

int raw_require(struct ibv_context *context)
{
    if (context_of(context)->device->port.subnet)
        return refuse(EOPNOTSUPP, "raw packets need an Ethernet port");
    return profile_require(FEATURE_RAW_PACKETS, "raw packet QPs");
}

uint32_t raw_capabilities(struct ibv_context *context)
{
    return is_offered(context) ? IBV_DEVICE_MANAGED_FLOW_STEERING | IBV_DEVICE_RAW_IP_CSUM : 0;
}

void raw_describe(struct ibv_context *context, struct ibv_device_attr_ex *attr)
{
    if (!is_offered(context))
        return;
    attr->device_cap_flags_ex |= IBV_DEVICE_RAW_SCATTER_FCS;
    attr->raw_packet_caps =
        (profile_has(FEATURE_FRAME_TAGS) ? IBV_RAW_PACKET_CAP_CVLAN_STRIPPING : 0) |
        IBV_RAW_PACKET_CAP_SCATTER_FCS | IBV_RAW_PACKET_CAP_IP_CSUM;
    attr->tso_caps = (struct ibv_tso_caps){HCA_MAX_SEGMENTED, RAW_QPS};
    attr->rss_caps = (struct ibv_rss_caps){RAW_QPS, LIMIT_TABLES, LIMIT_TABLE_SIZE, FLOW_HASH_ALL,
                                           IBV_RX_HASH_FUNC_TOEPLITZ};
    attr->max_wq_type_rq = profile()->qps;
    if (profile_has(FEATURE_RATE_LIMITS))
        attr->packet_pacing_caps = (struct ibv_packet_pacing_caps){1, LIMIT_RATE, RAW_QPS};
}

static int read_hashing(struct ibv_context *context, const struct ibv_qp_init_attr_ex *given,
                        struct ibv_qp_init_attr_ex *init)
{
    const struct ibv_rx_hash_conf *hash = &given->rx_hash_conf;

    if ((HASHING_MASK & ~given->comp_mask) || !given->rwq_ind_tbl ||
        given->rwq_ind_tbl->context != context)
        return refuse(EINVAL, "receive hashing needs both a table of this context and a hash");
    if (given->cap.max_send_wr || given->cap.max_recv_wr)
        return refuse(EINVAL, "a QP that hashes has no queues of its own");
    if (table_of(given->rwq_ind_tbl)->shard->is_inherited)
        return refuse(EIO, "the table was made before a fork");
    if (hash->rx_hash_function != IBV_RX_HASH_FUNC_TOEPLITZ ||
        (hash->rx_hash_fields_mask & ~(uint64_t)FLOW_HASH_ALL))
        return refuse(EOPNOTSUPP, "the hash is Toeplitz, over outer addresses and ports");
    if (!hash->rx_hash_key || hash->rx_hash_key_len != FLOW_HASH_KEY_SIZE)
        return refuse(EINVAL, "a hash key has %d bytes", FLOW_HASH_KEY_SIZE);
    init->rwq_ind_tbl = given->rwq_ind_tbl;
    init->rx_hash_conf = *hash;
    return 0;
}

int raw_read_request(struct ibv_context *context, const struct ibv_qp_init_attr_ex *given,
                     struct ibv_qp_init_attr_ex *init)
{
    if (raw_require(context) || ((init->create_flags & IBV_QP_CREATE_CVLAN_STRIPPING) &&
                                 profile_require(FEATURE_FRAME_TAGS, "VLAN stripping")))
        return -EOPNOTSUPP;
    if (given->srq)
        return refuse(EINVAL, "a raw packet QP cannot have an SRQ");
    if (given->comp_mask & IBV_QP_INIT_ATTR_MAX_TSO_HEADER)
        init->max_tso_header = given->max_tso_header;
    if (init->max_tso_header > LIMIT_TSO_HEADER)
        return refuse(EINVAL, "max_tso_header is at most %d", LIMIT_TSO_HEADER);
    return given->comp_mask & HASHING_MASK ? read_hashing(context, given, init) : 0;
}

static void start_hashing(struct raw_part *raw, const struct ibv_qp_init_attr_ex *init)
{
    raw->table = table_of(init->rwq_ind_tbl);
    raw->table->users++;
    raw->adapter.queues = raw->table->queues;
    raw->adapter.queue_count = raw->table->size;
    raw->adapter.hashed_fields = init->rx_hash_conf.rx_hash_fields_mask;
    memcpy(raw->adapter.hash_key, init->rx_hash_conf.rx_hash_key, FLOW_HASH_KEY_SIZE);
}

int raw_start_qp(struct qp *qp, const struct ibv_qp_init_attr_ex *init,
                 int (*start_engine)(struct qp *qp))
{
    struct adapter *adapter = qp->shard->adapter;
    int error = (qp->raw = calloc(1, sizeof(*qp->raw))) ? raw_enter(adapter) : -ENOMEM;

    if (error)
        return error;
    if ((error = start_engine(qp))) {
        raw_leave(adapter);
        return error;
    }
    qp->engine.raw = &qp->raw->adapter;
    qp->raw->adapter = (struct raw_qp){
        .qp = &qp->engine,
        .domain = context_of(qp->ibv.context)->number,
        .strips_vlan = init->create_flags & IBV_QP_CREATE_CVLAN_STRIPPING,
        .keeps_fcs = init->create_flags & IBV_QP_CREATE_SCATTER_FCS,
    };
    if (init->rwq_ind_tbl)
        start_hashing(qp->raw, init);
    return 0;
}

void raw_stop_qp(struct qp *qp)
{
    if (qp->raw->table)
        qp->raw->table->users--;
    if (!qp->shard->is_inherited)
        raw_leave(qp->shard->adapter);
}

int raw_check_unused(const struct qp *qp)
{
    return qp->raw->users ? qp_refuse(qp, EBUSY, "a flow or a table still leads to it") : 0;
}

void raw_abandon_qp(struct qp *qp)
{
    raw_remove_rules_of(qp->shard->adapter, &qp->raw->adapter);
}

int raw_check_rate(const struct qp *qp, uint32_t kilobits_per_second)
{
    if (!qp->raw || !profile_has(FEATURE_RATE_LIMITS))
        return qp_refuse(qp, EOPNOTSUPP, "it cannot have a rate limit, which is for raw packets");
    if (kilobits_per_second > LIMIT_RATE)
        return qp_refuse(qp, EINVAL, "a rate limit is at most %d kb/s", LIMIT_RATE);
    return 0;
}

void raw_set_rate(struct qp *qp, uint32_t kilobits_per_second, uint32_t burst_bytes)
{
    qp->raw->adapter.kilobits_per_second = kilobits_per_second;
    qp->raw->adapter.burst_bytes = burst_bytes;
    qp->raw->adapter.next_frame_at = 0;
    hca_qp_wake(&qp->engine.hca);
}

uint32_t raw_rate(const struct qp *qp)
{
    return qp->raw->adapter.kilobits_per_second;
}

static int limit_rate(struct qp *qp, const struct ibv_qp_rate_limit_attr *attr)
{
    if (hca_qp_state(&qp->engine.hca) != HCA_RTS)
        return qp_refuse(qp, EINVAL, "a rate limit needs the state RTS");
    raw_set_rate(qp, attr->rate_limit, attr->max_burst_sz);
    return 0;
}

/* Frames are paced by their true sizes, so typical_pkt_sz is not needed. */
static int modify_rate_limit(struct ibv_qp *ibv_qp, struct ibv_qp_rate_limit_attr *attr)
{
    struct qp *qp = qp_of(ibv_qp);
    int error =
        qp_check(ibv_qp) || attr->comp_mask ? -EINVAL : raw_check_rate(qp, attr->rate_limit);

    if (!error && !(error = verb_enter(&qp->shard)))
        error = verb_leave(qp->shard, limit_rate(qp, attr));
    return verb_result(error);
}

void raw_install_ops(struct verbs_context *verbs)
{
    verbs->modify_qp_rate_limit = modify_rate_limit;
    flow_install_ops(verbs);
    counters_install_ops(verbs);
    work_queue_install_ops(verbs);
}
