/*
 * The ibv_wr_* calls. A batch is built in the free slots of the send queue, under the QP's own
 * lock, and the engine sees none of it until ibv_wr_complete. One bad request fails the whole
 * batch.
 */
#include "verbs/send_slot.h"

#include <endian.h>

/* The request that a setter applies to, or NULL if the batch has failed. */
static struct send_slot *latest(struct qp *qp)
{
    struct send_batch *batch = &qp->batch;

    if (unlikely(!batch->count && !batch->error))
        batch->error = qp_refuse(qp, EINVAL, "an ibv_wr_set call came before any operation");
    return batch->error ? NULL : send_slot_at(&qp->sends, batch->first + batch->count - 1);
}

static void check_latest_is_whole(struct qp *qp)
{
    struct send_slot *slot = qp->type == HCA_UD && qp->batch.count ? latest(qp) : NULL;

    if (slot && !slot->send.datagram.path)
        qp->batch.error = qp_refuse(qp, EINVAL, "a datagram lacks ibv_wr_set_ud_addr");
}

/* Returns the new request, or NULL if the batch has failed. */
static struct send_slot *add(struct ibv_qp_ex *ex, enum ibv_wr_opcode opcode, uint32_t immediate)
{
    struct qp *qp = qp_of(&ex->qp_base);
    struct send_batch *batch = &qp->batch;

    check_latest_is_whole(qp);
    if (!batch->error)
        batch->error =
            slot_begin(qp, batch->first + batch->count++, ex->wr_id, opcode, ex->wr_flags);

    struct send_slot *slot = latest(qp);

    if (slot)
        slot->send.immediate = immediate;
    return slot;
}

static struct send_slot *add_remote(struct ibv_qp_ex *ex, enum ibv_wr_opcode opcode, uint32_t key,
                                    uint64_t address, uint32_t immediate)
{
    struct send_slot *slot = add(ex, opcode, immediate);

    if (slot)
        slot_set_remote(slot, key, address);
    return slot;
}

static void add_send(struct ibv_qp_ex *ex)
{
    add(ex, IBV_WR_SEND, 0);
}

static void add_frame(struct ibv_qp_ex *ex)
{
    struct send_slot *slot = add(ex, IBV_WR_SEND, 0);

    if (slot)
        slot_set_checksums(slot, ex->wr_flags);
}

static void add_send_immediate(struct ibv_qp_ex *ex, __be32 immediate)
{
    add(ex, IBV_WR_SEND_WITH_IMM, be32toh(immediate));
}

static void add_send_invalidate(struct ibv_qp_ex *ex, uint32_t key)
{
    add(ex, IBV_WR_SEND_WITH_INV, key);
}

static void add_segmented_send(struct ibv_qp_ex *ex, void *header, uint16_t size, uint16_t mss)
{
    struct qp *qp = qp_of(&ex->qp_base);
    struct send_slot *slot = add(ex, IBV_WR_TSO, 0);

    if (slot)
        qp->batch.error = slot_set_segments(qp, slot, header, size, mss);
}

static void add_invalidate(struct ibv_qp_ex *ex, uint32_t key)
{
    add(ex, IBV_WR_LOCAL_INV, key);
    qp_of(&ex->qp_base)->batch.changes_keys = true;
}

static void add_write(struct ibv_qp_ex *ex, uint32_t key, uint64_t address)
{
    add_remote(ex, IBV_WR_RDMA_WRITE, key, address, 0);
}

static void add_write_immediate(struct ibv_qp_ex *ex, uint32_t key, uint64_t address,
                                __be32 immediate)
{
    add_remote(ex, IBV_WR_RDMA_WRITE_WITH_IMM, key, address, be32toh(immediate));
}

static void add_read(struct ibv_qp_ex *ex, uint32_t key, uint64_t address)
{
    add_remote(ex, IBV_WR_RDMA_READ, key, address, 0);
}

static void add_compare_swap(struct ibv_qp_ex *ex, uint32_t key, uint64_t address, uint64_t compare,
                             uint64_t swap)
{
    struct send_slot *slot = add_remote(ex, IBV_WR_ATOMIC_CMP_AND_SWP, key, address, 0);

    if (slot) {
        slot->send.remote.compare = compare;
        slot->send.remote.swap_add = swap;
    }
}

static void add_fetch_add(struct ibv_qp_ex *ex, uint32_t key, uint64_t address, uint64_t addend)
{
    struct send_slot *slot = add_remote(ex, IBV_WR_ATOMIC_FETCH_AND_ADD, key, address, 0);

    if (slot)
        slot->send.remote.swap_add = addend;
}

static void add_bind(struct ibv_qp_ex *ex, struct ibv_mw *window, uint32_t new_key,
                     const struct ibv_mw_bind_info *info)
{
    struct qp *qp = qp_of(&ex->qp_base);
    struct send_slot *slot = add(ex, IBV_WR_BIND_MW, 0);

    qp->batch.changes_keys = true;
    if (slot)
        qp->batch.error = slot_set_bind(qp, slot, IBV_MW_TYPE_2, window, new_key, info);
}

static void set_destination(struct ibv_qp_ex *ex, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
    struct qp *qp = qp_of(&ex->qp_base);
    struct send_slot *slot = latest(qp);

    if (slot)
        qp->batch.error = slot_set_destination(qp, slot, ah, qpn, qkey);
}

static void set_srq_number(struct ibv_qp_ex *ex, uint32_t number)
{
    struct send_slot *slot = latest(qp_of(&ex->qp_base));

    if (slot)
        slot->send.srq_number = number;
}

static void set_sge_list(struct ibv_qp_ex *ex, size_t count, const struct ibv_sge *sges)
{
    struct qp *qp = qp_of(&ex->qp_base);
    struct send_slot *slot = latest(qp);

    if (slot && likely(slot->send.operation != HCA_FLUSH)) /* which has no data */
        qp->batch.error = slot_set_sges(qp, slot, sges, count);
}

static void set_sge(struct ibv_qp_ex *ex, uint32_t key, uint64_t address, uint32_t length)
{
    set_sge_list(ex, 1, &(struct ibv_sge){address, length, key});
}

static void set_inline_list(struct ibv_qp_ex *ex, size_t count, const struct ibv_data_buf *parts)
{
    struct qp *qp = qp_of(&ex->qp_base);
    struct send_slot *slot = latest(qp);

    if (!slot)
        return;
    qp->batch.error = slot_begin_inline(qp, slot);
    for (size_t i = 0; i < count && !qp->batch.error; i++)
        qp->batch.error = slot_add_inline(qp, slot, parts[i].addr, parts[i].length);
}

static void set_inline(struct ibv_qp_ex *ex, void *data, size_t length)
{
    set_inline_list(ex, 1, &(struct ibv_data_buf){data, length});
}

static void add_atomic_write(struct ibv_qp_ex *ex, uint32_t key, uint64_t address,
                             const void *value)
{
    add_remote(ex, IBV_WR_ATOMIC_WRITE, key, address, 0);
    set_inline(ex, (void *)value, sizeof(uint64_t));
}

static void add_flush(struct ibv_qp_ex *ex, uint32_t key, uint64_t address, size_t length,
                      uint8_t placement, uint8_t selectivity)
{
    struct qp *qp = qp_of(&ex->qp_base);
    struct send_slot *slot = add_remote(ex, IBV_WR_FLUSH, key, address, 0);

    if (!slot)
        return;
    if (!placement || (placement & ~(IBV_FLUSH_GLOBAL | IBV_FLUSH_PERSISTENT)) ||
        selectivity > IBV_FLUSH_MR || (selectivity == IBV_FLUSH_RANGE && length > UINT32_MAX))
        qp->batch.error = qp_refuse(qp, EINVAL, "a FLUSH has a wrong type, level or length");
    slot->send.remote.flush_length = length;
    slot->send.remote.placement = placement;
    slot->send.remote.selectivity = selectivity;
}

static void start(struct ibv_qp_ex *ex)
{
    struct qp *qp = qp_of(&ex->qp_base);

    if (unlikely(qp->shard->is_inherited)) {
        qp->batch = (struct send_batch){.error = -EIO}; /* the lock's holder may be gone */
        return;
    }
    lock_acquire(&qp->batch.lock);
    qp->batch.first = qp->sends.posted;
    qp->batch.count = 0;
    qp->batch.error = 0;
}

static void finish(struct ibv_qp_ex *ex)
{
    lock_release(&qp_of(&ex->qp_base)->batch.lock);
}

static int publish(struct qp *qp)
{
    int error = send_check_state(qp);

    if (error)
        return error;
    if (unlikely(qp->sends.posted != qp->batch.first))
        return qp_refuse(qp, EINVAL, "it was reset during a batch");
    if (unlikely(qp->batch.changes_keys)) {
        qp->batch.changes_keys = false;
        shard_take_in(qp->shard);
    }
    qp->sends.posted += qp->batch.count;
    send_ring_doorbell(qp, qp->shard, qp->batch.first);
    return 0;
}

static int complete(struct ibv_qp_ex *ex)
{
    struct qp *qp = qp_of(&ex->qp_base);

    check_latest_is_whole(qp);

    int error = qp->batch.error ?: injected(post_send, qp->ibv.context, qp->ibv.qp_num);

    if (!error && qp->batch.count) {
        error = verb_enter(&qp->shard);
        if (!error)
            error = verb_leave(qp->shard, publish(qp));
    }
    finish(ex);
    return verb_result(error);
}

void send_batch_install_ops(struct ibv_qp_ex *ex)
{
    ex->wr_start = start;
    ex->wr_complete = complete;
    ex->wr_abort = finish;
    ex->wr_send = qp_of(&ex->qp_base)->type == HCA_RAW ? add_frame : add_send;
    ex->wr_send_imm = add_send_immediate;
    ex->wr_send_inv = add_send_invalidate;
    ex->wr_send_tso = add_segmented_send;
    ex->wr_rdma_write = add_write;
    ex->wr_rdma_write_imm = add_write_immediate;
    ex->wr_rdma_read = add_read;
    ex->wr_atomic_cmp_swp = add_compare_swap;
    ex->wr_atomic_fetch_add = add_fetch_add;
    *atomic_write_of(ex) = add_atomic_write;
    *flush_of(ex) = add_flush;
    ex->wr_bind_mw = add_bind;
    ex->wr_local_inv = add_invalidate;
    ex->wr_set_ud_addr = set_destination;
    ex->wr_set_xrc_srqn = set_srq_number;
    ex->wr_set_sge = set_sge;
    ex->wr_set_sge_list = set_sge_list;
    ex->wr_set_inline_data = set_inline;
    ex->wr_set_inline_data_list = set_inline_list;
}
