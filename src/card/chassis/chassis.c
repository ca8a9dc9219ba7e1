#include "card/chassis/chassis.h"

#include "adapter/bridge.h"
#include "adapter/bridge_subnet.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static struct chassis *chassis_of(const struct adapter *adapter)
{
    return container_of(adapter->config.face, struct chassis, face);
}

static void serve_link(struct pci_function *function)
{
    shard_serve(container_of(function, struct chassis, function)->shard);
}

static void port_changed(struct adapter *adapter, const struct port *port)
{
    log_call("port: the link is %s", port->is_up ? "up" : "down");
    chassis_of(adapter)->ops->link_changed(chassis_of(adapter), port->is_up);
}

static void receive_frame(struct adapter *adapter, const uint8_t *frame, size_t size)
{
    chassis_receive_frame(chassis_of(adapter), frame, size);
}

static void port_event(struct adapter *adapter, const struct port *port, enum port_event event)
{
    (void)port;
    chassis_of(adapter)->ops->port_event(chassis_of(adapter), event);
}

static void receive_packet(struct adapter *adapter, const struct wire_packet *packet,
                           const struct wire_path *path)
{
    if (chassis_of(adapter)->is_open)
        chassis_of(adapter)->ops->receive_packet(chassis_of(adapter), packet, path);
}

int chassis_init(struct chassis *chassis, const struct chassis_ops *ops, uint16_t device_id,
                 const struct chassis_choices *choices)
{
    bool is_infiniband = choices->settings->link_layer == LAYER_INFINIBAND;
    struct adapter *adapter;

    chassis->ops = ops;
    chassis->device_id = device_id;
    memcpy(chassis->mac, choices->mac, WIRE_MAC_SIZE);
    chassis->port.mtu = WIRE_MAX_MTU;
    chassis->port.gid_count = PORT_MAX_GIDS;
    chassis->memory_kinds[MEMORY_GUEST] = ops->guest_memory;
    chassis->face = (struct adapter_face){
        .hca = *ops->face,
        .port_changed = port_changed,
        .port_event = port_event,
        .transmit = is_infiniband ? ops->transmit_packet : ops->transmit_frame,
        .receive_frame = receive_frame,
    };

    int error = adapter_create(&(struct adapter_config){.face = &chassis->face,
                                                        .settings = choices->settings,
                                                        .memory_kinds = chassis->memory_kinds,
                                                        .ports = {&chassis->port},
                                                        .port_count = 1,
                                                        .is_card = true,
                                                        .joins_fabric = choices->joins_fabric},
                               &adapter);

    if (error)
        return error;
    chassis->shard = adapter->shards[0];
    chassis->shard->hca.keys.cipher = (struct hca_key_cipher){0}; /* a driver sees the slots */
    chassis->function.ops = &ops->pci;
    chassis->function.link_fd = chassis->shard->owner.watches.epoll;
    chassis->function.serve_link = serve_link;
    interrupts_init(&chassis->function.interrupts);
    return 0;
}

uint64_t chassis_guid(const struct chassis *chassis)
{
    return load_be64(wire_gid_link_local(chassis->mac).bytes + 8);
}

int chassis_open_bridge(struct chassis *chassis, struct link **link)
{
    struct bridged_card self = {chassis_guid(chassis), chassis->device_id, receive_packet};

    return chassis_is_infiniband(chassis) ? bridge_subnet_open(chassis->shard, self, link)
                                          : bridge_open(chassis->shard, link);
}

void chassis_plug(struct chassis *chassis, struct link *link)
{
    chassis->link = link;
    shard_add_link(chassis->shard, link);
}

void chassis_destroy(struct chassis *chassis)
{
    chassis->ops->pci.reset(&chassis->function);
    dma_unmap(&chassis->function.dma, 0, UINT64_MAX);
    adapter_destroy(chassis->shard->adapter);
    free(chassis);
}

void chassis_close(struct chassis *chassis)
{
    struct tables *tables = chassis->shard->adapter->tables;

    memset(tables->keys, 0, tables->keys_used * sizeof(*tables->keys));
    tables->keys_used = chassis->shard->hca.keys.count = 0;
    chassis->is_open = false;
    chassis->mtu = DEFAULT_PORT_MTU;
    chassis->statistics = (struct frame_statistics){0};
    memset(&chassis->loopback, 0, sizeof(chassis->loopback));
    memset(chassis->port.gids, 0, sizeof(chassis->port.gids));
    port_set_carrier(&chassis->port, false);
    if (chassis->link)
        chassis_follow_carrier(chassis);
}

void chassis_follow_carrier(struct chassis *chassis)
{
    if (chassis_is_infiniband(chassis))
        chassis_follow_subnet_link(chassis);
    else if (port_set_carrier(&chassis->port, chassis_has_carrier(chassis)))
        adapter_port_changed(chassis->shard->adapter, &chassis->port, false);
}

bool chassis_is_congested(const struct chassis *chassis, const uint8_t *destination)
{
    return ether_queue_is_congested(&chassis->loopback) ||
           (!chassis->link->ops->has_room(chassis->link, NULL, 0) &&
            !(destination && chassis->ops->has_mac(chassis, destination)));
}

bool chassis_run_engine(struct chassis *chassis)
{
    struct hca *hca = &chassis->shard->hca;

    chassis_follow_carrier(chassis);
    hca_run(hca);

    bool has_room = chassis_deliver_loopback(chassis);

    hca_send_acks(hca);
    has_room |= chassis_deliver_loopback(chassis);
    shard_flush(chassis->shard);
    has_room |= chassis->link->ops->has_room(chassis->link, NULL, 0);
    if (has_room)
        hca_unblock(hca);
    return has_room;
}

uint64_t chassis_settle(struct chassis *chassis, uint64_t now, bool has_waiting_senders)
{
    struct hca *hca = &chassis->shard->hca;
    uint64_t next_timer = shard_settle(chassis->shard, now);

    /* The last flush may have made room for a sender that waits. */
    if ((has_waiting_senders || !list_is_empty(&hca->blocked)) &&
        !chassis_is_congested(chassis, NULL))
        return 0;
    if (hca_has_work(hca) || !list_is_empty(&hca->owing_acks) ||
        ether_queue_size(&chassis->loopback))
        return 0;
    return next_timer;
}

bool chassis_diagnose(struct chassis *chassis, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(chassis->diagnosis, sizeof(chassis->diagnosis), format, arguments);
    va_end(arguments);
    return false;
}

static const char *explain(struct chassis *chassis, const struct hca_diagnosis *diagnosis)
{
    if (diagnosis->cause != HCA_CAUSE_UNMAPPED)
        hca_explain(diagnosis, chassis->diagnosis, sizeof(chassis->diagnosis));
    return chassis->diagnosis;
}

const char *chassis_explain(struct chassis *chassis, const struct hca_qp *qp)
{
    return explain(chassis, &qp->shared->diagnosis);
}

const char *chassis_explain_send(struct chassis *chassis, const struct hca_qp *qp,
                                 enum hca_status status, const char *defect)
{
    if (qp->shared->diagnosis.cause == HCA_CAUSE_INJECTED)
        return chassis_explain(chassis, qp);
    if (status == HCA_RETRIES_EXCEEDED)
        return "the peer does not answer";
    if (status == HCA_RNR_RETRIES_EXCEEDED)
        return "the peer has no receive posted";
    if (status >= HCA_REMOTE_INVALID_REQUEST)
        return "the peer refuses it";
    return defect ?: chassis_explain(chassis, qp);
}

uint8_t *chassis_span(struct chassis *chassis, uint64_t address, uint32_t *length, bool writing)
{
    const struct dma *dma = &chassis->function.dma;

    if (!pci_is_bus_master(&chassis->function.config)) {
        chassis_diagnose(chassis, "bus mastering is off");
        return NULL;
    }

    uint8_t *bytes = dma_span(dma, address, length, writing);

    if (!bytes)
        chassis_diagnose(chassis, "bus address %#" PRIx64 " is %s", address,
                         dma_at(dma, address, 1, false)
                             ? "mapped only for reading"
                             : "not in the guest's memory, or not mapped by its IOMMU");
    return bytes;
}

bool chassis_copy(struct chassis *chassis, const struct hca_sge *sge, uint32_t pd, uint8_t *buffer,
                  bool to_guest)
{
    struct hca_key_use use = {
        .key = sge->key,
        .pd = pd,
        .right = to_guest ? HCA_LOCAL_WRITE : 0,
        .address = sge->address,
        .length = sge->length,
    };
    struct hca_diagnosis why;

    if (hca_key_copy(&chassis->shard->hca.keys, use, buffer, &why))
        return true;
    explain(chassis, &why);
    return false;
}

enum hca_status chassis_scatter(struct chassis *chassis, const struct hca_receive *receive,
                                uint8_t *bytes, size_t size)
{
    size_t done = 0;

    for (uint32_t i = 0; i < receive->sge_count && done < size; i++) {
        struct hca_sge part = receive->sges[i];

        part.length = MIN(part.length, size - done);
        if (part.length && !chassis_copy(chassis, &part, receive->pd, bytes + done, true))
            return HCA_LOCAL_PROTECTION_ERROR;
        done += part.length;
    }
    if (done == size)
        return HCA_SUCCESS;
    chassis_diagnose(chassis, "it has room for %zu of a frame's %zu bytes", done, size);
    return HCA_LOCAL_LENGTH_ERROR;
}
