#include "card/mlx4/card.h"

#include "card/mlx4/qp.h"
#include "card/mlx4/tap.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define WATCH_INTERVAL (5 * MILLISECOND)

struct card *card_create(const uint8_t mac[WIRE_MAC_SIZE])
{
    struct card *card = calloc(1, sizeof(*card));

    if (!card)
        return NULL;
    memcpy(card->mac, mac, WIRE_MAC_SIZE);
    list_init(&card->failed_qps);
    list_init(&card->paused_qps);
    interrupts_init(&card->interrupts);
    pci_reset(card);
    return card;
}

void card_destroy(struct card *card)
{
    card_reset(card);
    card_tap_close(card);
    dma_unmap(&card->dma, 0, UINT64_MAX);
    ether_unplug(&card->ether);
    free(card);
}

void card_close(struct card *card)
{
    card->port.open = false; /* so that dying QPs send nothing */
    context_table_close(&card->qps, qp_free);
    context_table_close(&card->cqs, free);
    context_table_close(&card->srqs, free);
    context_table_close(&card->eqs, free);
    if (card->firmware.phase == PHASE_OPEN) {
        hca_destroy(&card->hca);
        card->firmware.phase = PHASE_ICM_READY;
    }
    mpts_close(card);
    steering_close(&card->steering);
    memset(&card->events, 0, sizeof(card->events));
    memset(&card->port, 0, sizeof(card->port));
    memset(&card->statistics, 0, sizeof(card->statistics));
}

void card_reset(struct card *card)
{
    card_close(card);
    icm_clear(&card->icm);
    memset(&card->firmware, 0, sizeof(card->firmware));
    memset(&card->command_register, 0, sizeof(card->command_register));
    card->interrupts.pending_vectors = 0;
}

static void resume_senders(struct card *card)
{
    struct list paused;

    list_init(&paused);
    list_splice(&paused, &card->paused_qps);
    hca_unblock(&card->hca);
    for (struct list *node; (node = list_pop(&paused));)
        hca_qp_doorbell(&container_of(node, struct qp, paused_node)->engine);
}

static uint64_t watch_failed_qps(struct card *card, uint64_t now)
{
    if (now >= card->next_watch) {
        card->next_watch = now + WATCH_INTERVAL;
        list_for_each (node, &card->failed_qps) {
            struct qp *qp = container_of(node, struct qp, failed_node);

            if (hca_qp_state(&qp->engine) != HCA_ERR || qp->has_srq)
                list_remove(node);
            else if (qp_has_receives(qp))
                hca_qp_doorbell(&qp->engine);
        }
    }
    return list_is_empty(&card->failed_qps) ? TIME_NEVER : card->next_watch;
}

static uint64_t run_engine(struct card *card, uint64_t now)
{
    struct hca *hca = &card->hca;

    port_follow_carrier(card);
    hca_run(hca);

    bool made_room = port_deliver_loopback(card);

    hca_send_acks(hca);
    made_room |= port_deliver_loopback(card);
    ether_flush(&card->ether);
    if (made_room || !ether_queue_is_congested(&card->ether.out))
        resume_senders(card);

    uint64_t next_watch = watch_failed_qps(card, now), next_timer = hca_advance(hca, now);
    uint64_t next_held = card_tap_advance(card, now);

    if (hca_has_work(hca) || !list_is_empty(&hca->owing_acks) ||
        ether_queue_size(&card->port.loopback))
        return 0;
    return MIN(MIN(next_watch, next_timer), next_held);
}

uint64_t card_run(struct card *card, uint64_t now)
{
    uint64_t engine = card->firmware.phase == PHASE_OPEN ? run_engine(card, now) : TIME_NEVER;
    uint64_t line = interrupts_drive_line(&card->interrupts, pci_line_is_asserted(card), now);

    ether_flush(&card->ether);
    return MIN(engine, line);
}

bool card_fault(struct card *card, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(card->fault, sizeof(card->fault), format, arguments);
    va_end(arguments);
    return false;
}
