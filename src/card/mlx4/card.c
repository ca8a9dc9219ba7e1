#include "card/mlx4/card.h"

#include "adapter/bridge.h"
#include "adapter/bridge_subnet.h"
#include "card/mlx4/infiniband.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define WATCH_INTERVAL (5 * MILLISECOND)

static struct card *card_of(struct pci_function *function)
{
    return container_of(function, struct card, function);
}

static struct card *card_of_adapter(const struct adapter *adapter)
{
    return container_of(adapter->config.face, struct card, face);
}

static void read_region(struct pci_function *function, uint32_t region, uint32_t offset,
                        uint8_t *bytes, uint32_t size)
{
    pci_read(card_of(function), region, offset, bytes, size);
}

static void write_region(struct pci_function *function, uint32_t region, uint32_t offset,
                         const uint8_t *bytes, uint32_t size)
{
    pci_write(card_of(function), region, offset, bytes, size);
}

static void reset_function(struct pci_function *function)
{
    pci_reset(card_of(function));
}

static void serve_link(struct pci_function *function)
{
    shard_serve(card_of(function)->shard);
}

static uint64_t run_function(struct pci_function *function, uint64_t now)
{
    return card_run(card_of(function), now);
}

static void port_changed(struct adapter *adapter, const struct port *port)
{
    log_call("port: the link is %s", port->is_up ? "up" : "down");
    eq_report_port(card_of_adapter(adapter), port->is_up);
}

static void receive_frame(struct adapter *adapter, const uint8_t *frame, size_t size)
{
    port_receive(card_of_adapter(adapter), frame, size);
}

static void port_event(struct adapter *adapter, const struct port *port, enum port_event event)
{
    (void)port;
    infiniband_report(card_of_adapter(adapter), event);
}

static void receive_packet(struct adapter *adapter, const struct wire_packet *packet,
                           const struct wire_path *path)
{
    infiniband_receive(card_of_adapter(adapter), packet, path);
}

int card_create(const struct model *model, const uint8_t mac[WIRE_MAC_SIZE],
                const struct settings *settings, bool joins_fabric, struct card **result)
{
    static const struct pci_function_ops ops = {pci_region_size, read_region, write_region,
                                                reset_function,  serve_link,  run_function};
    struct card *card = calloc(1, sizeof(*card));
    struct adapter *adapter;

    if (!card)
        return -ENOMEM;
    card->model = model;
    card->layer = settings->link_layer == LAYER_INFINIBAND ? &infiniband_layer : &ethernet_layer;
    memcpy(card->mac, mac, WIRE_MAC_SIZE);
    card->base_port.mtu = WIRE_MAX_MTU;
    card->base_port.gid_count = PORT_TABLE_SIZE;
    card->memory_kinds[MEMORY_GUEST].locate = mpt_locate;
    card->face = (struct adapter_face){.hca = qp_face,
                                       .port_changed = port_changed,
                                       .port_event = port_event,
                                       .transmit = card->layer->transmit,
                                       .receive_frame = receive_frame};

    int error = adapter_create(&(struct adapter_config){.face = &card->face,
                                                        .settings = settings,
                                                        .memory_kinds = card->memory_kinds,
                                                        .ports = {&card->base_port},
                                                        .port_count = 1,
                                                        .is_card = true,
                                                        .joins_fabric = joins_fabric},
                               &adapter);

    if (error) {
        free(card);
        return error;
    }
    card->shard = adapter->shards[0];
    card->shard->hca.keys.cipher = (struct hca_key_cipher){0}; /* the driver picks the keys */
    card->function.ops = &ops;
    card->function.link_fd = card->shard->owner.watches.epoll;
    list_init(&card->failed_qps);
    list_init(&card->paused_qps);
    interrupts_init(&card->function.interrupts);
    pci_reset(card);
    *result = card;
    return 0;
}

uint64_t card_guid(const struct card *card)
{
    return load_be64(wire_gid_link_local(card->mac).bytes + 8);
}

int card_open_bridge(struct card *card, struct link **link)
{
    struct bridged_card self = {card_guid(card), card->model->device_id, receive_packet};

    return card->shard->adapter->fabric.residence.subnet
               ? bridge_subnet_open(card->shard, self, link)
               : bridge_open(card->shard, link);
}

void card_plug(struct card *card, struct link *link)
{
    card->link = link;
    shard_add_link(card->shard, link);
}

void card_destroy(struct card *card)
{
    card_reset(card);
    dma_unmap(&card->function.dma, 0, UINT64_MAX);
    adapter_destroy(card->shard->adapter);
    free(card);
}

void card_close(struct card *card)
{
    card->port.open = false; /* so that dying QPs send nothing */
    context_table_close(&card->qps, qp_free);
    context_table_close(&card->cqs, free);
    context_table_close(&card->srqs, free);
    context_table_close(&card->eqs, free);
    if (card->firmware.phase == PHASE_OPEN)
        card->firmware.phase = PHASE_ICM_READY;
    mpts_close(card);
    steering_close(&card->steering);
    memset(&card->events, 0, sizeof(card->events));
    memset(&card->strays, 0, sizeof(card->strays));
    card->function.interrupts.line_pulsed = false;
    memset(&card->port, 0, sizeof(card->port));
    memset(card->base_port.gids, 0, sizeof(card->base_port.gids));
    port_set_carrier(&card->base_port, false);
    if (card->link)
        card->layer->follow_carrier(card);
    memset(&card->statistics, 0, sizeof(card->statistics));
}

void card_reset(struct card *card)
{
    card_close(card);
    icm_clear(&card->icm);
    memset(&card->firmware, 0, sizeof(card->firmware));
    memset(&card->hcr, 0, sizeof(card->hcr));
    card->function.interrupts.pending_vectors = 0;
}

static void resume_senders(struct card *card)
{
    struct list paused;

    list_init(&paused);
    list_splice(&paused, &card->paused_qps);
    hca_unblock(&card->shard->hca);
    for (struct list *node; (node = list_pop(&paused));)
        hca_qp_doorbell(&container_of(node, struct qp, paused_node)->engine.hca);
}

static uint64_t watch_failed_qps(struct card *card, uint64_t now)
{
    if (now >= card->next_watch) {
        card->next_watch = now + WATCH_INTERVAL;
        list_for_each (node, &card->failed_qps) {
            struct qp *qp = container_of(node, struct qp, failed_node);

            if (hca_qp_state(&qp->engine.hca) != HCA_ERR || qp->has_srq)
                list_remove(node);
            else if (qp_has_receives(qp))
                hca_qp_doorbell(&qp->engine.hca);
        }
    }
    return list_is_empty(&card->failed_qps) ? TIME_NEVER : card->next_watch;
}

static void run_engine(struct card *card)
{
    struct hca *hca = &card->shard->hca;

    card->layer->follow_carrier(card);
    hca_run(hca);

    bool made_room = port_deliver_loopback(card);

    hca_send_acks(hca);
    made_room |= port_deliver_loopback(card);
    shard_flush(card->shard);
    if (made_room || card->link->ops->has_room(card->link, NULL, 0))
        resume_senders(card);
}

uint64_t card_run(struct card *card, uint64_t now)
{
    struct hca *hca = &card->shard->hca;
    bool is_busy = shard_receive(card->shard);
    uint64_t next_command = hcr_run(card, now), next_stray = strays_run(card, now);

    if (card->firmware.phase == PHASE_OPEN)
        run_engine(card);

    uint64_t next_watch = watch_failed_qps(card, now), next_timer = shard_settle(card->shard, now);
    uint64_t line =
        interrupts_drive_line(&card->function.interrupts, pci_line_is_asserted(card), now);

    /* The last flush may have made room for a sender that waits. */
    is_busy |= (!list_is_empty(&hca->blocked) || !list_is_empty(&card->paused_qps)) &&
               !port_is_congested(card, NULL);
    if (is_busy || hca_has_work(hca) || !list_is_empty(&hca->owing_acks) ||
        ether_queue_size(&card->port.loopback))
        return 0;
    return MIN(MIN(MIN(next_watch, next_timer), line), MIN(next_command, next_stray));
}

bool card_diagnose(struct card *card, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(card->diagnosis, sizeof(card->diagnosis), format, arguments);
    va_end(arguments);
    return false;
}
