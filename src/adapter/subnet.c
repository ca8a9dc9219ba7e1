/* Keeps an InfiniBand adapter's ports and QPs in step with what the subnet's manager has set. */
#include "adapter/route.h"

static void follow_port(struct adapter *adapter, struct port *port)
{
    if (!port->subnet) /* a card's, before it is plugged in */
        return;
    if (port_has_bounced(port) && port_set_carrier(port, false))
        adapter_port_changed(adapter, port, true);

    bool was_up = port->is_up;
    unsigned events = port_follow_subnet(port);

    for (enum port_event event = 0; event < PORT_EVENTS; event++)
        if (events >> event & 1)
            adapter->config.face->port_event(adapter, port, event);
    if (port->is_up != was_up)
        adapter_port_changed(adapter, port, true);
}

void shard_qp_follow_subnet(struct shard_qp *qp)
{
    struct hca_qp_attributes *attributes = &qp->hca.shared->attributes;
    const struct port *port = shard_of_qp(qp)->adapter->config.ports[attributes->port];
    struct wire_path *path = &attributes->path;
    uint16_t former_lid = path->local_lid;
    unsigned to;

    if (hca_qp_state(&qp->hca) == HCA_RESET)
        return;
    attributes->pkey = port_record(port)->pkeys[attributes->pkey_index % SUBNET_PKEYS];
    if (path->protocol != WIRE_INFINIBAND || qp->hca.type == HCA_UD)
        return;
    port_start_path(port, path->gid_index, path);
    if (shard_of_qp(qp)->adapter->config.is_card) /* its QPs have no flows */
        return;
    if (path->local_lid == former_lid && !qp->flow.peer == !!port_trace(port, path, &to))
        return;
    hca_qp_finish_delegated(&qp->hca);
    route_qp(qp);
    hca_qp_wake(&qp->hca);
}

void adapter_follow_subnet(struct adapter *adapter)
{
    const struct residence *residence = &adapter->fabric.residence;
    struct shard *first = adapter->shards[0];
    struct shard_qp *qp;

    if (!residence->subnet)
        return;
    /* Before looking, so that a change after the look brings another knock. */
    residence->table->wants_news[first->member.number] = true;

    unsigned changes = residence->subnet->changes;

    if (changes == adapter->subnet_changes)
        return;
    adapter->subnet_changes = changes;

    bool was_widened = adapter_widen(adapter);

    shard_take_in(first);
    shards_held_for_each (held, first)
        for (uint32_t cursor = 0; (qp = shard_qp_next(held, &cursor));)
            shard_qp_follow_subnet(qp);
    for (unsigned index = 0; index < adapter->config.port_count; index++)
        follow_port(adapter, adapter->config.ports[index]);
    list_for_each (node, &first->services)
        if (service_at(node)->subnet_changed)
            service_at(node)->subnet_changed(service_at(node));
    adapter_narrow(adapter, was_widened);
}

const struct port *adapter_port_taking(const struct adapter *adapter, struct wire_path *arrival)
{
    for (unsigned index = 0; index < adapter->config.port_count; index++)
        if (port_takes(adapter->config.ports[index], arrival))
            return adapter->config.ports[index];
    return NULL;
}
