/* From the entries of a send ring to requests in the send queue. */
#include "verbs/mlx5/dc/dc.h"

#include "mlx5/work.h"
#include "verbs/mlx5/keys.h"
#include "verbs/send_slot.h"

static enum mlx5_transport transport_of(enum ibv_qp_type type)
{
    if (type == IBV_QPT_DRIVER)
        return MLX5_ON_DC;
    return type == IBV_QPT_UD ? MLX5_ON_UD : type == IBV_QPT_UC ? MLX5_ON_UC : MLX5_ON_RC;
}

uint32_t mlx5_send_slots(const struct ibv_qp_init_attr_ex *init)
{
    return mlx5_send_queue_blocks(transport_of(init->qp_type), init->cap.max_send_wr,
                                  init->cap.max_send_sge, init->cap.max_inline_data);
}

static struct send_origin *origin_at(const struct exposed_qp *exposed, uint32_t index)
{
    return &exposed->origins[index & exposed->qp->sends.mask];
}

static struct send_origin portable_origin(const struct qp *qp, uint32_t index, uint16_t counter)
{
    const struct hca_send *send = &send_slot_at(&qp->sends, index)->send;

    return (struct send_origin){.counter = counter,
                                .opcode =
                                    key_change_of(send) ? MLX5_DO_CHANGE_KEY : fw_opcode_of(send)};
}

void sends_count_portable(struct exposed_qp *exposed)
{
    const struct qp *qp = exposed->qp;

    if (exposed->requests_counted == qp->sends.posted)
        return;
    for (uint32_t index = exposed->requests_counted; index != qp->sends.posted; index++)
        *origin_at(exposed, index) = portable_origin(qp, index, exposed->blocks_taken++);
    exposed->requests_counted = qp->sends.posted;
    mlx5_record_store(exposed->record, MLX5_RECORD_SENDS, exposed->blocks_taken);
}

struct send_origin send_origin_of(struct qp *qp, uint32_t index)
{
    if (!qp->exposed)
        return portable_origin(qp, index, index);
    sends_count_portable(qp->exposed);
    return *origin_at(qp->exposed, index);
}

static bool fits(const struct exposed_qp *exposed, uint32_t blocks)
{
    const struct send_queue *queue = &exposed->qp->sends;
    uint32_t oldest = queue->freed;

    if (oldest == queue->posted)
        return true;

    uint16_t in_use = exposed->blocks_taken - origin_at(exposed, oldest)->counter;

    return queue->posted - oldest <= queue->mask && in_use + blocks <= exposed->sends.count;
}

/* A card needs no completion to reuse a block. A slot does, if a CQ or --strict refers to it. */
static bool make_room(struct exposed_qp *exposed, uint32_t blocks)
{
    struct qp *qp = exposed->qp;

    if (fits(exposed, blocks))
        return true;
    if (cq_of(qp->ibv.send_cq)->exposed && !qp->tracker)
        send_queue_release(&qp->sends,
                           (qp->dc ? qp->dc->oldest : qp->engine.hca.requester.oldest) - 1);
    return fits(exposed, blocks);
}

/* `offset` is that of the entry's copy. */
static void fill_slot(const struct exposed_qp *exposed, struct send_slot *slot,
                      const struct mlx5_send *entry, size_t offset)
{
    struct fw_entry_copy copy = {exposed->copies + offset, offset, exposed->copies_key->key};
    bool is_datagram = exposed->qp->type == HCA_UD;

    fw_request_of(&slot->send, entry, is_datagram, copy, exposed->lists + offset / MLX5_UNIT);
    if (is_datagram)
        slot->send.datagram.path =
            memcpy(slot_path(exposed->qp, slot), &entry->vector.path, sizeof(entry->vector.path));
}

/* Adds a request that does nothing, for the next blocks of the ring. */
static struct send_slot *add_request(struct exposed_qp *exposed, uint32_t blocks, uint8_t opcode,
                                     struct mlx5_flaw flaw)
{
    struct send_queue *queue = &exposed->qp->sends;
    struct send_slot *slot = send_slot_at(queue, queue->posted);

    slot->id = exposed->blocks_taken;
    slot->send = (struct hca_send){.operation = HCA_FACE_OPERATION, .sges = slot->sges};
    if (exposed->qp->dc)
        dc_address_at(exposed->qp->dc, queue->posted)->qpn = 0;
    *origin_at(exposed, queue->posted) = (struct send_origin){exposed->blocks_taken, opcode, flaw};
    exposed->blocks_taken += blocks;
    exposed->requests_counted = ++queue->posted;
    return slot;
}

static bool refuse_record(struct exposed_qp *exposed, uint32_t posted)
{
    if (!make_room(exposed, 1))
        return false;
    add_request(exposed, posted, MLX5_DO_NOTHING,
                (struct mlx5_flaw){MLX5_FLAW_RECORD, posted, exposed->sends.count});
    return true;
}

/* Returns false if there is no room for it yet. */
static bool take_entry(struct exposed_qp *exposed, uint32_t posted)
{
    const struct qp *qp = exposed->qp;
    const struct entry_ring *ring = &exposed->sends;
    const struct port *port = &context_of(qp->ibv.context)->device->port;
    struct mlx5_send_place place = {.transport = transport_of(qp->ibv.qp_type),
                                    .is_infiniband = port->subnet,
                                    .qpn = qp->engine.hca.shared->qpn,
                                    .counter = exposed->blocks_taken,
                                    .posted = posted};
    size_t offset = entry_ring_at(ring, place.counter) - ring->bytes;
    uint8_t first[MLX5_BLOCK], *copy = exposed->copies + offset;
    struct mlx5_send entry;

    memcpy(first, ring->bytes + offset, MLX5_BLOCK);

    uint32_t blocks = mlx5_send_blocks(first, &place);

    if (!make_room(exposed, blocks))
        return false;
    for (size_t i = 0; i < blocks; i++)
        memcpy(copy + i * MLX5_BLOCK, i ? entry_ring_at(ring, place.counter + i) : first,
               MLX5_BLOCK);

    struct mlx5_flaw flaw = mlx5_send_decode(&entry, copy, &place);

    if (!flaw.kind && mlx5_has_vector(place.transport, entry.opcode))
        flaw = fw_complete_path(port, &entry.vector.path);

    struct send_slot *slot = add_request(exposed, blocks, entry.opcode, flaw);

    if (flaw.kind)
        return true;
    fill_slot(exposed, slot, &entry, offset);
    if (qp->dc)
        *dc_address_at(qp->dc, qp->sends.posted - 1) =
            (struct dc_address){entry.vector.path, entry.vector.dc_key, entry.vector.qpn};
    return true;
}

bool sends_take(struct exposed_qp *exposed)
{
    struct qp *qp = exposed->qp;

    if (!place_is_there(&exposed->given))
        return false;
    sends_count_portable(exposed);

    uint16_t end = mlx5_record_load(exposed->record, MLX5_RECORD_SENDS);
    uint32_t first = qp->sends.posted;

    /* A batch is built in the free slots, without the shard's lock. */
    if (end == exposed->blocks_taken || hca_qp_state(&qp->engine.hca) < HCA_RTS ||
        !lock_try(&qp->batch.lock))
        return false;
    for (uint16_t posted; (posted = end - exposed->blocks_taken);)
        if (!(posted > exposed->sends.count ? refuse_record : take_entry)(exposed, posted))
            break;
    send_ring_doorbell(qp, qp->shard, first);
    lock_release(&qp->batch.lock);
    return qp->sends.posted != first;
}

enum hca_status sends_execute(struct qp *qp, uint32_t index)
{
    const struct send_origin *origin = origin_at(qp->exposed, index);
    enum hca_status status = fw_status_of(origin->flaw);
    char text[128];

    if (!origin->flaw.kind)
        return HCA_SUCCESS;
    hca_diagnose(&qp->engine.hca.shared->diagnosis, HCA_CAUSE_MALFORMED, 0, 0, 0);
    log_error("QP %#x: the send entry at block %u failed with %s: %s", qp->ibv.qp_num,
              origin->counter, hca_status_name(status),
              mlx5_explain(origin->flaw, text, sizeof(text)));
    qp->has_logged_error = true;
    return status;
}
