/* From an arriving frame to the queues that get it. */
#include "adapter/injection.h"
#include "adapter/raw/raw.h"
#include "base/bytes.h"
#include "ethernet/offload.h"
#include "wire/crc.h"

struct arrival {
    const uint8_t *bytes;
    size_t size;
    const uint32_t *domain; /* of its sender, if that is in this process */
    struct wire_frame frame;
    struct flow_fields fields;
};

static struct raw_rule *rule_at(const struct list *node)
{
    return container_of(node, struct raw_rule, node);
}

int raw_add_rule(struct adapter *adapter, struct raw_rule *rule)
{
    struct raw_segment *segment = adapter->segment;
    struct link *fabric = &adapter->shards[0]->shm.link;
    struct list *later = &segment->rules;

    shard_take_in(adapter->shards[0]);
    if (list_is_empty(&segment->rules) &&
        (segment->group_token = fabric->ops->join(fabric, &raw_group)) < 0)
        return segment->group_token;
    while (later->previous != &segment->rules && rule_at(later->previous)->rank > rule->rank)
        later = later->previous;
    list_append(later, &rule->node);
    return 0;
}

void raw_remove_rule(struct adapter *adapter, struct raw_rule *rule)
{
    struct link *fabric = &adapter->shards[0]->shm.link;

    if (!list_is_linked(&rule->node))
        return;
    shard_take_in(adapter->shards[0]);
    list_remove(&rule->node);
    if (list_is_empty(&adapter->segment->rules))
        fabric->ops->leave(fabric, &raw_group, adapter->segment->group_token);
}

void raw_remove_rules_of(struct adapter *adapter, const struct raw_qp *target)
{
    list_for_each (node, &adapter->segment->rules)
        if (rule_at(node)->target == target)
            raw_remove_rule(adapter, rule_at(node));
}

static void deliver(const struct raw_qp *queue, const struct arrival *arrival, uint32_t tag)
{
    enum { MACS_SIZE = 2 * WIRE_MAC_SIZE };
    bool strips = queue->strips_vlan && arrival->frame.has_vlan;
    size_t rest = MACS_SIZE + (strips ? WIRE_VLAN_SIZE : 0);
    uint8_t fcs[WIRE_FCS_SIZE];
    struct hca_frame frame = {
        .pieces = {{(void *)arrival->bytes, MACS_SIZE},
                   {(void *)(arrival->bytes + rest), arrival->size - rest},
                   {fcs, queue->keeps_fcs ? sizeof(fcs) : 0}},
        .flow_tag = tag,
        .vlan_tag = strips ? arrival->frame.vlan_tag : 0,
        .has_good_checksums = offload_checksums_are_good(&arrival->frame, arrival->bytes),
    };

    if (queue->keeps_fcs)
        store_le32(fcs, wire_crc(WIRE_CRC_LIBRARY, 0, arrival->bytes, arrival->size, NULL));
    hca_receive_frame(&queue->qp->hca, &frame);
}

static void apply(const struct raw_rule *rule, const struct arrival *arrival, uint64_t serial)
{
    struct raw_qp *target = rule->target;

    if (rule->counts) {
        rule->counts->frames++;
        rule->counts->bytes += arrival->size;
    }
    if (rule->drops || target->last_arrival == serial)
        return;
    target->last_arrival = serial;
    if (target->queue_count)
        target =
            target->queues[flow_hash(&arrival->fields, target->hashed_fields, target->hash_key) &
                           (target->queue_count - 1)];
    deliver(target, arrival, rule->tag);
}

static void steer(struct adapter *adapter, struct arrival *arrival)
{
    struct raw_segment *segment = adapter->segment;
    int last_ranks[MAX_DEVICES]; /* each port steers by itself */

    if (arrival->size > HCA_MAX_FRAME ||
        wire_frame_parse(&arrival->frame, arrival->bytes, arrival->size)) {
        adapter->shards[0]->hca.counters->port_rcv_errors++;
        return;
    }
    arrival->fields = flow_fields_of(&arrival->frame, arrival->bytes, arrival->size);
    segment->arrivals++;
    for (unsigned port = 0; port < MAX_DEVICES; port++)
        last_ranks[port] = RAW_DEFAULT;
    list_for_each (node, &segment->rules) {
        const struct raw_rule *rule = rule_at(node);
        unsigned port = rule->target->qp->hca.shared->attributes.port;
        bool is_echo = arrival->domain && *arrival->domain == rule->target->domain;

        if (rule->rank > last_ranks[port] || (is_echo && rule->rank != RAW_SNIFFER) ||
            !adapter->config.ports[port]->is_up || !flow_matches(&rule->pattern, &arrival->fields))
            continue;
        if (!rule->passes_on)
            last_ranks[port] = rule->rank;
        apply(rule, arrival, segment->arrivals);
    }
}

void raw_arrive_from_member(struct shard *shard, struct shm_peer *peer,
                            const struct wire_packet *packet)
{
    struct adapter *adapter = shard->adapter;
    struct arrival arrival = {.bytes = packet->payload, .size = packet->length};

    if (!adapter->segment || packet->opcode != (WIRE_UD | WIRE_SEND_ONLY) || packet->reference)
        return;
    for (unsigned i = 0; i < adapter->shard_count; i++)
        if (adapter->shards[i]->member.number == peer->base.member)
            arrival.domain = &packet->qkey;
    if (shard->injection && !shm_shares_capture(peer))
        injection_capture_frame(shard, arrival.bytes, arrival.size);
    steer(adapter, &arrival);
}

void raw_arrive_from_tap(struct adapter *adapter, const uint8_t *frame, size_t size)
{
    injection_capture_frame(adapter->shards[0], frame, size);
    steer(adapter, &(struct arrival){.bytes = frame, .size = size});
}
