/* Receive queues, and ibv_post_recv. */
#include "verbs/qp.h"

int receive_queue_init(struct receive_queue *queue, struct ibv_pd *pd, enum buffer_owner owner,
                       uint32_t depth, uint32_t max_sges)
{
    max_sges = MAX(max_sges, 1);
    *queue = (struct receive_queue){
        .stride =
            sizeof(struct receive_slot) + max_sges * sizeof(struct hca_sge) + strict_receive_room(),
        .depth = depth,
        .max_sges = max_sges,
        .pd = pd_of(pd)->number,
        .is_observed = is_observed(),
    };
    return buffer_allocate(&queue->buffer, pd, owner, BUFFER_RECEIVES,
                           (size_t)MAX(depth, 1) * queue->stride);
}

int receive_queue_move(struct receive_queue *queue, struct receive_queue *spare)
{
    struct buffer old = queue->buffer;
    uint32_t touched = queue->touched;

    if (touched == queue->free_count) {
        receive_queue_clear(queue);
        touched = 0;
    }
    if (spare->depth < touched)
        return refuse(EINVAL, "an SRQ in use cannot shrink below %u receives", touched);
    memcpy(spare->buffer.bytes, old.bytes, (size_t)touched * queue->stride);
    queue->buffer = spare->buffer;
    queue->depth = spare->depth;
    spare->buffer = old;
    for (uint32_t index = 0; index < touched; index++)
        receive_slot_at(queue, index)->receive.sges = receive_slot_at(queue, index)->sges;
    return 0;
}

static uint32_t take_free_slot(struct receive_queue *queue)
{
    uint32_t index = queue->first_free;

    if (!queue->free_count)
        return queue->touched++;
    queue->first_free = receive_slot_at(queue, index)->next;
    queue->free_count--;
    return index;
}

static int post_one(struct receive_queue *queue, const struct ibv_recv_wr *wr)
{
    if (unlikely((unsigned)wr->num_sge > queue->max_sges))
        return refuse(EINVAL, "a receive has %d SGEs, and its queue allows %u", wr->num_sge,
                      queue->max_sges);
    if (unlikely(queue->touched - queue->free_count == queue->depth))
        return refuse(ENOMEM, "all %u slots of a receive queue are taken", queue->depth);

    uint32_t index = take_free_slot(queue);
    struct receive_slot *slot = receive_slot_at(queue, index);

    *slot = (struct receive_slot){
        .id = wr->wr_id,
        .receive = {.index = index, .pd = queue->pd, .sge_count = wr->num_sge, .sges = slot->sges},
    };
    for (int i = 0; i < wr->num_sge; i++)
        slot->sges[i] = sge_from_ibv(&wr->sg_list[i]);

    if (queue->posted_count++)
        receive_slot_at(queue, queue->last_posted)->next = index;
    else
        queue->first_posted = index;
    queue->last_posted = index;
    *queue->posted_gauge = queue->posted_count;
    if (unlikely(queue->is_observed))
        strict_receive_posted(queue, slot);
    return 0;
}

int receive_queue_post(struct receive_queue *queue, struct ibv_recv_wr **wr)
{
    for (; *wr; *wr = (*wr)->next) {
        int error = post_one(queue, *wr);

        if (error)
            return error;
    }
    return 0;
}

static int post_to_qp(struct qp *qp, struct ibv_recv_wr **wr)
{
    if (unlikely(!qp->receives.buffer.bytes))
        return qp_refuse(qp, EINVAL, "it has no receive queue of its own");

    enum hca_qp_state state = hca_qp_state(&qp->engine.hca);

    if (unlikely(state == HCA_RESET))
        return qp_refuse(qp, EINVAL, "a receive was posted in RESET");

    int error = receive_queue_post(&qp->receives, wr);

    if (unlikely(state == HCA_ERR))
        shard_post(qp->shard, &qp->engine);
    return error;
}

int receive_post(struct ibv_qp *ibv_qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    struct qp *qp = qp_of(ibv_qp);
    int error = injected(post_recv, ibv_qp->context, ibv_qp->qp_num) ?: verb_enter(&qp->shard) ?: verb_leave(qp->shard, post_to_qp(qp, &wr));

    if (unlikely(error) && bad_wr)
        *bad_wr = wr;
    return verb_result(error);
}
