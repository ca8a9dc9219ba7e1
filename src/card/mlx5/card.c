#include "card/mlx5/ethernet.h"
#include "card/mlx5/keys.h"
#include "card/mlx5/qp.h"

#include <stdlib.h>

static uint64_t run(struct pci_function *function, uint64_t now)
{
    struct cx5 *card = container_of(function, struct cx5, chassis.function);
    bool is_busy = shard_receive(card->chassis.shard);
    uint64_t next = cx5_run_commands(card, now);

    if (card->phase == CX5_OPEN) {
        cx5_run_sqs(card);
        chassis_run_engine(&card->chassis);
    }

    uint64_t next_watch = cx5_watch_failed_qps(card, now);
    uint64_t next_timer = chassis_settle(&card->chassis, now, !list_is_empty(&card->rung_sqs));
    uint64_t next_event = cx5_run_moderation(card, now);

    return is_busy ? 0 : MIN(MIN(next, next_watch), MIN(next_timer, next_event));
}

static void receive_frame(struct chassis *chassis, const struct wire_frame *frame,
                          const uint8_t *bytes, size_t size, uint32_t sender)
{
    struct cx5 *card = cx5_of(chassis);

    /* A QP's frame that has looped back is not for the network interface. */
    if (!cx5_receive_roce(card, frame, bytes, sender) &&
        (sender == FROM_THE_WIRE || sender & CX5_FROM_DOMAIN))
        cx5_steer(card, frame, bytes, size, sender);
}

static bool has_mac(const struct chassis *chassis, const uint8_t mac[WIRE_MAC_SIZE])
{
    for (unsigned index = 0; index < PORT_MAX_GIDS; index++)
        if (chassis->port.gids[index].protocol &&
            memcmp(cx5_of(chassis)->port.sources[index].mac, mac, WIRE_MAC_SIZE) == 0)
            return true;
    return memcmp(chassis->mac, mac, WIRE_MAC_SIZE) == 0;
}

static const struct chassis_ops ops = {
    .pci = {cx5_region_size, cx5_read, cx5_write, cx5_reset, run},
    .face = &cx5_face,
    .guest_memory = {.locate = cx5_locate},
    .link_changed = cx5_report_link,
    .transmit_frame = cx5_transmit,
    .has_mac = has_mac,
    .receive_frame = receive_frame,
    .transmit_packet = cx5_transmit,
    .receive_packet = cx5_receive_packet,
    .port_event = cx5_report_subnet,
};

int cx5_create(const struct chassis_choices *choices, struct chassis **chassis)
{
    struct cx5 *card = calloc(1, sizeof(*card));
    int error = card ? chassis_init(&card->chassis, &ops, CX5_DEVICE_ID, choices) : -ENOMEM;

    if (error) {
        free(card);
        return error;
    }
    list_init(&card->eqs);
    list_init(&card->moderated_cqs);
    list_init(&card->failed_qps);
    list_init(&card->rung_sqs);
    cx5_reset(&card->chassis.function);
    *chassis = &card->chassis;
    return 0;
}

void cx5_close(struct cx5 *card)
{
    card->chassis.is_open = false; /* so that dying QPs send nothing */
    cx5_delete_all(card);
    memset(&card->port, 0, sizeof(card->port));
    card->phase = MIN(card->phase, CX5_ENABLED);
    card->pages.has_asked = false;
    card->next_watch = 0;
    chassis_close(&card->chassis);
}
