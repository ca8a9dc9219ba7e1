/* From the entries of SQs to frames on the port. */
#include "card/mlx5/ethernet.h"
#include "ethernet/offload.h"
#include "mlx5/work.h"

enum { ENTRIES_PER_TURN = 64 };

bool cx5_ring_sq(struct cx5 *card, uint32_t uar, uint32_t number)
{
    struct cx5_frame_queue *sq = cx5_find(card, CX5_SQ, number);
    uint32_t posted;

    if (!sq || sq->shape.uar != uar)
        return false;
    if (cx5_state_of(sq) == FW_QUEUE_RESET) {
        log_error("doorbell ignored: SQ %#x is in RST", number);
    } else if (!cx5_read_record(card, &sq->buffer, MLX5_RECORD_SENDS, &posted)) {
        cx5_break_queue(sq);
    } else {
        sq->posted = posted;
        if (!list_is_linked(&sq->node))
            list_append(&card->rung_sqs, &sq->node);
    }
    return true;
}

static enum hca_status gather(const struct cx5_frame_queue *sq, const struct mlx5_send *send,
                              const uint8_t *entry)
{
    struct cx5 *card = sq->object.card;
    uint8_t *to = card->outgoing;
    size_t limit = send->opcode == MLX5_DO_LARGE_SEND ? sizeof(card->outgoing) : MAX_PORT_MTU;

    if (send->length > limit) {
        cx5_diagnose(card, "it has %" PRIu64 " bytes, and the limit is %zu", send->length, limit);
        return HCA_LOCAL_LENGTH_ERROR;
    }
    for (const struct mlx5_piece *piece = send->pieces; piece < send->pieces + send->piece_count;
         to += piece++->length) {
        if (piece->is_inline)
            memcpy(to, entry + piece->address, piece->length);
        else if (!chassis_copy(&card->chassis,
                               &(struct hca_sge){piece->address, piece->length, piece->key},
                               sq->shape.pd, to, false))
            return HCA_LOCAL_PROTECTION_ERROR;
    }
    return HCA_SUCCESS;
}

static enum hca_status send_frames(struct cx5_frame_queue *sq, const struct mlx5_send *send,
                                   const uint8_t *entry)
{
    struct cx5 *card = sq->object.card;
    const struct mlx5_offloads *offloads = &send->offloads;
    bool is_large = send->opcode == MLX5_DO_LARGE_SEND;

    if (!sq->sender || offloads->wants_more) {
        cx5_diagnose(card, sq->sender ? "tunnels, service VLANs and trailers are not modelled"
                                      : "the SQ has no TIS");
        return HCA_LOCAL_OPERATION_ERROR;
    }

    enum hca_status status = gather(sq, send, entry);
    struct frame_source source = {"SQ", sq->object.number, sq->sender, FRAME_MAY_LOOP};
    struct frame_work work = {
        .fills_ip_checksum = offloads->fills_ip_checksum,
        .fills_transport_checksum = offloads->fills_transport_checksum,
        .inserts_vlan = offloads->inserts_vlan,
        .vlan_tag = offloads->vlan_tag,
        .is_large = is_large,
        .header_size = offloads->header_size,
        .segment_size = offloads->segment_size,
    };

    return status
               ?: chassis_send_with_offloads(&card->chassis, source, &work, card->outgoing,
                                             send->length, &(struct traffic){0});
}

static void take_entry(struct cx5_frame_queue *sq)
{
    struct cx5 *card = sq->object.card;
    struct mlx5_send_place place = {.transport = MLX5_ON_ETHERNET,
                                    .qpn = sq->object.number,
                                    .counter = sq->taken,
                                    .posted = (uint16_t)(sq->posted - sq->taken)};
    uint8_t entry[MLX5_MAX_ENTRY_SIZE];
    struct mlx5_send send;

    if (!cx5_fetch_entry(card, &sq->buffer, 0, sq->shape.count, &place, entry)) {
        cx5_break_queue(sq);
        return;
    }
    sq->taken += mlx5_send_blocks(entry, &place);

    struct mlx5_flaw flaw = mlx5_send_decode(&send, entry, &place);
    enum hca_status status = cx5_state_of(sq) == FW_QUEUE_FAILED ? HCA_FLUSHED : fw_status_of(flaw);

    log_packet("WQE %u of SQ %#x: %s, %" PRIu64 " bytes", place.counter, place.qpn,
               mlx5_opcode_name(send.opcode), send.length);
    if (flaw.kind)
        mlx5_explain(flaw, card->chassis.diagnosis, sizeof(card->chassis.diagnosis));
    if (!status && send.opcode != MLX5_DO_NOTHING)
        status = send_frames(sq, &send, entry);
    if (status || send.is_signaled)
        cx5_complete_frame(sq,
                           (struct hca_completion){
                               .index = place.counter, .status = status, .length = send.length},
                           &(struct mlx5_completion){.qpn = place.qpn, .opcode = send.opcode});
}

/* The SQs take turns, an entry at a time. */
void cx5_run_sqs(struct cx5 *card)
{
    struct list *node;

    for (int left = ENTRIES_PER_TURN;
         left && !chassis_is_congested(&card->chassis, NULL) && (node = list_pop(&card->rung_sqs));
         left--) {
        struct cx5_frame_queue *sq = container_of(node, struct cx5_frame_queue, node);

        if (sq->taken != sq->posted)
            take_entry(sq);
        if (sq->taken != sq->posted)
            list_append(&card->rung_sqs, node);
    }
}
