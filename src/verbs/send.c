/* ibv_post_send and ibv_bind_mw. */
#include "verbs/send_slot.h"

#include <endian.h>

static uint16_t lacking_operations(const struct ibv_qp_init_attr_ex *init)
{
    unsigned lacks = profile()->lacks;

    return (lacks & FEATURE_ATOMICS ? 1 << HCA_COMPARE_SWAP | 1 << HCA_FETCH_ADD : 0) |
           (lacks & FEATURE_FLUSH ? 1 << HCA_FLUSH : 0) |
           (lacks & FEATURE_ATOMIC_WRITE ? 1 << HCA_ATOMIC_WRITE : 0) |
           (init->max_tso_header ? 0 : 1 << HCA_SEGMENTED_SEND);
}

int send_queue_init(struct send_queue *queue, const struct ibv_qp_init_attr_ex *init)
{
    uint32_t max_sges = MAX(init->cap.max_send_sge, 1);
    uint32_t payload = MAX(max_sges * sizeof(struct hca_sge), init->cap.max_inline_data);
    uint32_t last = init->qp_type == IBV_QPT_UD ? sizeof(struct wire_path) : init->max_tso_header;
    uint32_t slots =
        is_mlx5() ? mlx5_send_slots(init) : round_up_to_power_of_two(init->cap.max_send_wr);

    *queue = (struct send_queue){
        .stride = ALIGN_UP(sizeof(struct send_slot) + payload + last, CACHE_LINE),
        .mask = slots - 1,
        .depth = init->cap.max_send_wr,
        .max_sges = max_sges,
        .max_inline = payload,
        .common_flags = init->sq_sig_all ? HCA_SIGNALED : 0,
        .safe_sges = MIN(max_sges, profile()->read_sges),
        .lacking_operations = lacking_operations(init),
        .max_header = init->max_tso_header,
    };
    return buffer_allocate(&queue->buffer, init->pd, BUFFER_OF_QP, BUFFER_SENDS,
                           (size_t)slots * queue->stride);
}

int send_check_state(const struct qp *qp)
{
    if (unlikely(qp->type == HCA_XRC_RECEIVE))
        return qp_refuse(qp, EINVAL, "an XRC receive QP has no send queue");

    enum hca_qp_state state = hca_qp_state(&qp->engine.hca);

    if (unlikely(state < HCA_RTS))
        return qp_refuse(qp, EINVAL, "a send was posted in %s", hca_qp_state_name(state));
    return 0;
}

static ALWAYS_INLINE int set_payload(const struct qp *qp, struct send_slot *slot,
                                     const struct ibv_send_wr *wr)
{
    if (!(wr->send_flags & IBV_SEND_INLINE))
        return slot_set_sges(qp, slot, wr->sg_list, wr->num_sge);

    int error = slot_check_sge_count(qp, slot, wr->num_sge) ?: slot_begin_inline(qp, slot);

    for (int i = 0; i < wr->num_sge && !error; i++)
        error = slot_add_inline(qp, slot, (void *)(uintptr_t)wr->sg_list[i].addr,
                                wr->sg_list[i].length);
    return error;
}

static ALWAYS_INLINE int fill_slot(struct qp *qp, const struct ibv_send_wr *wr,
                                   enum ibv_mw_type window_type)
{
    struct send_slot *slot = send_slot_at(&qp->sends, qp->sends.posted);
    struct hca_send *send = &slot->send;
    int error = slot_begin(qp, qp->sends.posted, wr->wr_id, wr->opcode, wr->send_flags);

    if (error)
        return error;
    if (send->flags & HCA_WITH_IMMEDIATE)
        send->immediate = be32toh(wr->imm_data);
    else if (send->flags & HCA_WITH_INVALIDATE)
        send->immediate = wr->invalidate_rkey;
    if (qp->type == HCA_XRC_SEND)
        send->srq_number = wr->qp_type.xrc.remote_srqn;

    switch (send->operation) {
    case HCA_SEND:
        if (likely(qp->type == HCA_RC))
            break;
        if (qp->type == HCA_UD)
            error = slot_set_destination(qp, slot, wr->wr.ud.ah, wr->wr.ud.remote_qpn,
                                         wr->wr.ud.remote_qkey);
        else if (qp->type == HCA_RAW)
            slot_set_checksums(slot, wr->send_flags);
        break;
    case HCA_FLUSH:
        return qp_refuse(qp, EINVAL, "only ibv_wr_flush can post a FLUSH");
    case HCA_SEGMENTED_SEND:
        error = slot_set_segments(qp, slot, wr->tso.hdr, wr->tso.hdr_sz, wr->tso.mss);
        break;
    case HCA_COMPARE_SWAP:
        slot_set_remote(slot, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr);
        send->remote.compare = wr->wr.atomic.compare_add;
        send->remote.swap_add = wr->wr.atomic.swap;
        break;
    case HCA_FETCH_ADD:
        slot_set_remote(slot, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr);
        send->remote.swap_add = wr->wr.atomic.compare_add;
        break;
    case HCA_INVALIDATE:
        shard_take_in(qp->shard);
        send->immediate = wr->invalidate_rkey;
        return 0;
    case HCA_BIND_WINDOW:
        shard_take_in(qp->shard);
        return slot_set_bind(qp, slot, window_type, wr->bind_mw.mw, wr->bind_mw.rkey,
                             &wr->bind_mw.bind_info);
    default:
        slot_set_remote(slot, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
    }
    return error ?: set_payload(qp, slot, wr);
}

/* Leaves `*wr` at the first request that was not posted. */
static ALWAYS_INLINE int post_list(struct qp *qp, struct ibv_send_wr **wr,
                                   enum ibv_mw_type window_type)
{
    if (unlikely(qp->shard->is_inherited))
        return -EIO;
    if (qp->is_extended)
        lock_acquire(&qp->batch.lock);

    struct shard *shard = shard_enter_at(&qp->shard);

    shard_expect_post(&qp->engine);

    uint32_t first = qp->sends.posted;
    int error = send_check_state(qp);

    while (*wr && !error && !(error = fill_slot(qp, *wr, window_type))) {
        qp->sends.posted++;
        *wr = (*wr)->next;
    }
    send_ring_doorbell(qp, shard, first);
    shard_leave(shard);
    if (qp->is_extended)
        lock_release(&qp->batch.lock);
    return error;
}

int send_post(struct ibv_qp *ibv_qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr)
{
    int error = injected(post_send, ibv_qp->context, ibv_qp->qp_num)
                    ?: post_list(qp_of(ibv_qp), &wr, IBV_MW_TYPE_2);

    if (unlikely(error) && bad_wr)
        *bad_wr = wr;
    return verb_result(error);
}

int send_bind_window(struct ibv_qp *ibv_qp, struct ibv_mw *window, struct ibv_mw_bind *bind)
{
    uint32_t new_key = ibv_inc_rkey(window->rkey);
    struct ibv_send_wr *wr = &(struct ibv_send_wr){
        .wr_id = bind->wr_id,
        .opcode = IBV_WR_BIND_MW,
        .send_flags = bind->send_flags,
        .bind_mw = {window, new_key, bind->bind_info},
    };
    int error = post_list(qp_of(ibv_qp), &wr, IBV_MW_TYPE_1);

    if (!error)
        window->rkey = new_key;
    return verb_result(error);
}
