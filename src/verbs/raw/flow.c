/* ibv_create_flow: from a list of specifications to a steering rule. */
#include "verbs/raw/inside.h"

#include <netinet/in.h>
#include <stdlib.h>

struct flow {
    struct ibv_flow ibv;
    struct raw_rule rule;
    struct qp *qp;
    struct counters *counters;
};

/* Both sides of a specification's field go to the pattern's. Either is in the wire's order. */
#define TAKE(field, spec, given)                                                                   \
    (memcpy(&pattern->value.field, &(spec).val.given, sizeof((spec).val.given)),                   \
     memcpy(&pattern->mask.field, &(spec).mask.given, sizeof((spec).mask.given)))

#define DEMAND(field, wanted) (pattern->value.field = (wanted), pattern->mask.field = UINT8_MAX)

/* A flow has at most one specification of each kind. */
enum kind { LINK, NETWORK, TRANSPORT, TAG, DROP, COUNT };

static const struct shape {
    enum ibv_flow_spec_type type;
    enum kind kind;
    size_t size;
} shapes[] = {
    {IBV_FLOW_SPEC_ETH, LINK, sizeof(struct ibv_flow_spec_eth)},
    {IBV_FLOW_SPEC_IPV4, NETWORK, sizeof(struct ibv_flow_spec_ipv4)},
    {IBV_FLOW_SPEC_IPV4_EXT, NETWORK, sizeof(struct ibv_flow_spec_ipv4_ext)},
    {IBV_FLOW_SPEC_IPV6, NETWORK, sizeof(struct ibv_flow_spec_ipv6)},
    {IBV_FLOW_SPEC_TCP, TRANSPORT, sizeof(struct ibv_flow_spec_tcp_udp)},
    {IBV_FLOW_SPEC_UDP, TRANSPORT, sizeof(struct ibv_flow_spec_tcp_udp)},
    {IBV_FLOW_SPEC_ACTION_TAG, TAG, sizeof(struct ibv_flow_spec_action_tag)},
    {IBV_FLOW_SPEC_ACTION_DROP, DROP, sizeof(struct ibv_flow_spec_action_drop)},
    {IBV_FLOW_SPEC_ACTION_COUNT, COUNT, sizeof(struct ibv_flow_spec_counter_action)},
};

static void read_link(struct flow_pattern *pattern, const struct ibv_flow_spec *spec)
{
    TAKE(destination_mac, spec->eth, dst_mac);
    TAKE(source_mac, spec->eth, src_mac);
    TAKE(ethertype, spec->eth, ether_type);
    TAKE(vlan_tag, spec->eth, vlan_tag);
    if (spec->eth.mask.vlan_tag)
        DEMAND(has_vlan, true);
}

static void read_network(struct flow_pattern *pattern, const struct ibv_flow_spec *spec)
{
    DEMAND(ip_version, spec->hdr.type == IBV_FLOW_SPEC_IPV6 ? 6 : 4);
    if (spec->hdr.type == IBV_FLOW_SPEC_IPV4) {
        TAKE(source, spec->ipv4, src_ip);
        TAKE(destination, spec->ipv4, dst_ip);
    } else if (spec->hdr.type == IBV_FLOW_SPEC_IPV4_EXT) {
        TAKE(source, spec->ipv4_ext, src_ip);
        TAKE(destination, spec->ipv4_ext, dst_ip);
        TAKE(protocol, spec->ipv4_ext, proto);
        TAKE(traffic_class, spec->ipv4_ext, tos);
        TAKE(hop_limit, spec->ipv4_ext, ttl);
        TAKE(ipv4_flags, spec->ipv4_ext, flags);
    } else {
        TAKE(source, spec->ipv6, src_ip);
        TAKE(destination, spec->ipv6, dst_ip);
        TAKE(flow_label, spec->ipv6, flow_label);
        TAKE(protocol, spec->ipv6, next_hdr);
        TAKE(traffic_class, spec->ipv6, traffic_class);
        TAKE(hop_limit, spec->ipv6, hop_limit);
    }
}

static int read_spec(struct flow *flow, enum kind kind, const struct ibv_flow_spec *spec)
{
    struct flow_pattern *pattern = &flow->rule.pattern;

    switch (kind) {
    case LINK:
        read_link(pattern, spec);
        break;
    case NETWORK:
        read_network(pattern, spec);
        break;
    case TRANSPORT:
        DEMAND(transport, spec->hdr.type == IBV_FLOW_SPEC_TCP ? IPPROTO_TCP : IPPROTO_UDP);
        TAKE(source_port, spec->tcp_udp, src_port);
        TAKE(destination_port, spec->tcp_udp, dst_port);
        break;
    case TAG:
        flow->rule.tag = spec->flow_tag.tag_id;
        return profile_require(FEATURE_FRAME_TAGS, "tags for flows");
    case DROP:
        flow->rule.drops = true;
        break;
    case COUNT:
        if (!spec->flow_count.counters || spec->flow_count.counters->context != flow->ibv.context)
            return refuse(EINVAL, "a flow's counters must be of its QP's context");
        flow->counters = counters_of(spec->flow_count.counters);
        flow->rule.counts = &flow->counters->counts;
    }
    return 0;
}

/* Programs pack the specifications, so each is copied before it is read. */
static int read_specs(struct flow *flow, const struct ibv_flow_attr *attr)
{
    const char *at = (const char *)(attr + 1);
    unsigned kinds_seen = 0;
    int error = 0;

    for (unsigned i = 0; !error && i < attr->num_of_specs; i++) {
        const struct shape *shape = shapes;
        struct ibv_flow_spec spec;

        memcpy(&spec.hdr, at, sizeof(spec.hdr));
        while (shape < shapes + ARRAY_SIZE(shapes) && shape->type != spec.hdr.type)
            shape++;
        if (shape == shapes + ARRAY_SIZE(shapes))
            return refuse(EOPNOTSUPP, "flows have no specification of type %#x", spec.hdr.type);
        if (spec.hdr.size < shape->size || (kinds_seen & 1U << shape->kind))
            return refuse(EINVAL, "specification %u of a flow is too short, or repeats a layer", i);
        kinds_seen |= 1U << shape->kind;
        memcpy(&spec, at, shape->size);
        at += spec.hdr.size;
        error = read_spec(flow, shape->kind, &spec);
    }
    return error;
}

static int read_flow(struct flow *flow, const struct ibv_flow_attr *attr)
{
    struct raw_rule *rule = &flow->rule;

    if (!flow->qp->raw || (attr->flags & IBV_FLOW_ATTR_FLAGS_EGRESS))
        return qp_refuse(flow->qp, EOPNOTSUPP, "flows only steer frames to raw packet QPs");
    if (attr->comp_mask || attr->port != DEVICE_PORT || attr->type > IBV_FLOW_ATTR_SNIFFER ||
        (attr->flags & ~IBV_FLOW_ATTR_FLAGS_DONT_TRAP))
        return refuse(EINVAL, "a flow has a wrong comp_mask, port, type or flag");
    if (attr->flags && attr->type != IBV_FLOW_ATTR_NORMAL)
        return refuse(EINVAL, "only a normal flow can have IBV_FLOW_ATTR_FLAGS_DONT_TRAP");

    int error = read_specs(flow, attr);

    rule->target = &flow->qp->raw->adapter;
    rule->passes_on = attr->flags || attr->type == IBV_FLOW_ATTR_SNIFFER;
    if (attr->type == IBV_FLOW_ATTR_NORMAL) {
        rule->rank = attr->priority;
        return error;
    }
    rule->rank = attr->type == IBV_FLOW_ATTR_SNIFFER ? RAW_SNIFFER : RAW_DEFAULT;
    rule->pattern = (struct flow_pattern){0};
    if (attr->type == IBV_FLOW_ATTR_MC_DEFAULT)
        rule->pattern.value.destination_mac[0] = rule->pattern.mask.destination_mac[0] = 1;
    return error;
}

static void count_uses(const struct flow *flow, int change)
{
    flow->qp->raw->users += change;
    if (flow->counters)
        flow->counters->users += change;
}

static struct ibv_flow *create_flow(struct ibv_qp *ibv_qp, struct ibv_flow_attr *attr)
{
    struct qp *qp = qp_of(ibv_qp);
    struct flow *flow = calloc(1, sizeof(*flow));

    if (!flow)
        return NULL;
    *flow = (struct flow){.ibv.context = ibv_qp->context, .qp = qp};

    int error = qp_check(ibv_qp) ? -EINVAL : read_flow(flow, attr);

    if (!error && !(error = verb_enter(&qp->shard)))
        error = verb_leave(qp->shard, raw_add_rule(qp->shard->adapter, &flow->rule));
    if (error) {
        free(flow);
        return fail_null(-error);
    }
    count_uses(flow, 1);
    log_call("ibv_create_flow: QP %#x: %u specifications", ibv_qp->qp_num, attr->num_of_specs);
    return strict_made("flow", &flow->ibv);
}

static int destroy_flow(struct ibv_flow *ibv)
{
    struct flow *flow = container_of(ibv, struct flow, ibv);
    struct shard *shard = flow->qp->shard;

    if (!shard->is_inherited) {
        shard_enter(shard);
        raw_remove_rule(shard->adapter, &flow->rule);
        shard_leave(shard);
    }
    log_call("ibv_destroy_flow: QP %#x", flow->qp->ibv.qp_num);
    strict_gone(ibv);
    count_uses(flow, -1);
    free(flow);
    return 0;
}

void flow_install_ops(struct verbs_context *verbs)
{
    verbs->ibv_create_flow = create_flow;
    verbs->ibv_destroy_flow = destroy_flow;
}
