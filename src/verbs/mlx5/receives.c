/* From the entries of a QP's receive ring, or of an SRQ's, to receives in its queue. */
#include "verbs/mlx5/inside.h"

#include <stdlib.h>

static bool has_room(const struct receive_queue *queue)
{
    return queue->touched - queue->free_count < queue->depth;
}

static void post(struct receive_queue *queue, const uint8_t *segments, uint16_t id)
{
    struct ibv_sge sges[HCA_MAX_SGES];
    struct ibv_recv_wr *wr = &(struct ibv_recv_wr){.wr_id = id, .sg_list = sges};

    for (size_t i = 0; i < queue->max_sges; i++) {
        struct mlx5_piece piece = mlx5_pointer_decode(segments + i * MLX5_UNIT);

        if (mlx5_piece_ends_list(piece))
            break;
        sges[wr->num_sge++] = (struct ibv_sge){piece.address, piece.length, piece.key};
    }
    receive_queue_post(queue, &wr);
}

bool receives_take(struct exposed_qp *exposed)
{
    if (!place_is_there(&exposed->given))
        return false;

    struct receive_queue *queue = &exposed->qp->receives;
    uint16_t first = exposed->receives_taken;
    uint16_t end = mlx5_record_load(exposed->record, MLX5_RECORD_RECEIVES);

    for (; exposed->receives_taken != end && has_room(queue); exposed->receives_taken++)
        post(queue, entry_ring_at(&exposed->receives, exposed->receives_taken),
             exposed->receives_taken);
    return exposed->receives_taken != first;
}

void shared_receives_take(struct srq *srq)
{
    struct exposed_srq *exposed = srq->exposed;

    if (!place_is_there(&exposed->given))
        return;

    uint16_t end = mlx5_record_load(exposed->record, MLX5_RECORD_RECEIVES);

    for (; exposed->taken != end && has_room(&srq->receives); exposed->taken++) {
        const uint8_t *entry = entry_ring_at(&exposed->ring, exposed->next);

        post(&srq->receives, entry + MLX5_UNIT, exposed->next);
        exposed->next = exposed->is_cyclic ? exposed->next + 1U
                                           : mlx5_link_decode(entry) & (exposed->ring.count - 1);
    }
}

static void free_exposed(struct exposed_srq *exposed)
{
    if (exposed)
        buffer_free(&exposed->ring.own);
    free(exposed);
}

void mlx5_free_srq(struct srq *srq)
{
    free_exposed(srq->exposed);
}

/* One entry is to spare, so that the last that is posted has a next one. */
static struct exposed_srq *new_exposed(const struct receive_queue *queue)
{
    struct exposed_srq *exposed = exposed_allocate(sizeof(*exposed));
    uint32_t count = round_up_to_power_of_two(queue->depth + 1);

    if (!exposed || !entry_ring_init(&exposed->ring, BUFFER_OF_SRQ, count,
                                     mlx5_shared_receive_stride(queue->max_sges))) {
        free_exposed(exposed);
        return NULL;
    }
    for (uint32_t i = 0; i < count; i++)
        mlx5_link_encode(entry_ring_at(&exposed->ring, i), (i + 1) & (count - 1));
    exposed->record = exposed->own_record;
    return exposed;
}

int srq_expose_at(struct srq *srq, const struct given_place *place, uint32_t count, uint32_t stride,
                  bool is_cyclic)
{
    struct exposed_srq *exposed = srq->exposed = exposed_allocate(sizeof(*exposed));

    if (!exposed)
        return -ENOMEM;
    exposed->given = *place;
    exposed->record = place->record;
    exposed->ring = (struct entry_ring){.bytes = place->bytes, .count = count, .stride = stride};
    exposed->is_cyclic = is_cyclic;
    return 0;
}

int srq_expose(struct srq *srq, struct mlx5dv_srq *out)
{
    if (srq->xrcd)
        return refuse(EOPNOTSUPP, "an XRC SRQ has no ring in the card's format");

    int error = verb_enter(&srq->shard);

    if (error)
        return error;
    if (!srq->exposed && !(srq->exposed = new_exposed(&srq->receives)))
        return verb_leave(srq->shard, -ENOMEM);
    out->buf = srq->exposed->ring.bytes;
    out->dbrec = srq->exposed->record;
    out->stride = srq->exposed->ring.stride;
    out->head = 0;
    out->tail = srq->exposed->ring.count - 1;
    if ((out->comp_mask &= MLX5DV_SRQ_MASK_SRQN))
        out->srqn = srq->ibv.handle;
    return verb_leave(srq->shard, 0);
}
