#include "card/mlx4/card.h"

#include "card/mlx4/ethernet.h"
#include "card/mlx4/infiniband.h"
#include "card/mlx4/roce.h"

#include <stdlib.h>

#define WATCH_INTERVAL (5 * MILLISECOND)

static struct card *card_with(struct pci_function *function)
{
    return container_of(function, struct card, chassis.function);
}

static void read_region(struct pci_function *function, uint32_t region, uint32_t offset,
                        uint8_t *bytes, uint32_t size)
{
    pci_read(card_with(function), region, offset, bytes, size);
}

static void write_region(struct pci_function *function, uint32_t region, uint32_t offset,
                         const uint8_t *bytes, uint32_t size)
{
    pci_write(card_with(function), region, offset, bytes, size);
}

static void reset_function(struct pci_function *function)
{
    pci_reset(card_with(function));
}

static uint64_t run_function(struct pci_function *function, uint64_t now)
{
    return card_run(card_with(function), now);
}

static void link_changed(struct chassis *chassis, bool is_up)
{
    eq_report_port(card_of(chassis), is_up);
}

static bool has_mac(const struct chassis *chassis, const uint8_t mac[WIRE_MAC_SIZE])
{
    return port_has_mac(&card_of(chassis)->port, mac);
}

static void receive_frame(struct chassis *chassis, const struct wire_frame *frame,
                          const uint8_t *bytes, size_t size, uint32_t sender)
{
    if (!roce_receive(card_of(chassis), frame, bytes, size, sender) &&
        (sender == FROM_THE_WIRE || !wire_frame_roce_version(frame, bytes)))
        ethernet_receive(card_of(chassis), frame, bytes, size);
}

static const struct chassis_ops ops = {
    .pci = {pci_region_size, read_region, write_region, reset_function, run_function},
    .face = &qp_face,
    .guest_memory = {.locate = mpt_locate},
    .link_changed = link_changed,
    .transmit_frame = roce_transmit,
    .has_mac = has_mac,
    .receive_frame = receive_frame,
    .transmit_packet = infiniband_transmit,
    .receive_packet = infiniband_receive,
    .port_event = infiniband_report,
};

int card_create(const struct model *model, const struct chassis_choices *choices,
                struct chassis **chassis)
{
    struct card *card = calloc(1, sizeof(*card));
    int error = card ? chassis_init(&card->chassis, &ops, model->device_id, choices) : -ENOMEM;

    if (error) {
        free(card);
        return error;
    }
    card->model = model;
    card->layer = chassis_is_infiniband(&card->chassis) ? &infiniband_layer : &ethernet_layer;
    list_init(&card->failed_qps);
    list_init(&card->paused_qps);
    pci_reset(card);
    *chassis = &card->chassis;
    return 0;
}

void card_close(struct card *card)
{
    card->chassis.is_open = false; /* so that dying QPs send nothing */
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
    card->chassis.function.interrupts.line_pulsed = false;
    memset(&card->port, 0, sizeof(card->port));
    memset(&card->statistics, 0, sizeof(card->statistics));
    chassis_close(&card->chassis);
}

void card_reset(struct card *card)
{
    card_close(card);
    icm_clear(&card->icm);
    memset(&card->firmware, 0, sizeof(card->firmware));
    memset(&card->hcr, 0, sizeof(card->hcr));
    card->chassis.function.interrupts.pending_vectors = 0;
}

static void resume_senders(struct card *card)
{
    struct list paused;

    list_init(&paused);
    list_splice(&paused, &card->paused_qps);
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

uint64_t card_run(struct card *card, uint64_t now)
{
    bool is_busy = shard_receive(card->chassis.shard);
    uint64_t next_command = hcr_run(card, now), next_stray = strays_run(card, now);

    if (card->firmware.phase == PHASE_OPEN && chassis_run_engine(&card->chassis))
        resume_senders(card);

    uint64_t next_watch = watch_failed_qps(card, now);
    uint64_t next_timer = chassis_settle(&card->chassis, now, !list_is_empty(&card->paused_qps));
    uint64_t line =
        interrupts_drive_line(&card->chassis.function.interrupts, pci_line_is_asserted(card), now);

    return is_busy ? 0 : MIN(MIN(MIN(next_watch, next_timer), line), MIN(next_command, next_stray));
}
