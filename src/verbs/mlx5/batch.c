/* The mlx5dv_wr_* calls, which add to a batch of ibv_wr_* calls. */
#include "verbs/mlx5/dc/dc.h"
#include "verbs/mlx5/keys.h"

#include <stdlib.h>

enum {
    KEY_RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                 IBV_ACCESS_REMOTE_ATOMIC,
};

/* It starts as struct mlx5dv_qp_ex does, whichever release the program was built with. */
struct mlx5_batch {
    uint64_t comp_mask;
    void (*set_address)(struct mlx5_batch *, struct ibv_ah *, uint32_t, uint64_t);
    void (*add_interleaved)(struct mlx5_batch *, struct mlx5dv_mkey *, uint32_t, uint32_t, uint16_t,
                            const struct mlx5dv_mr_interleaved *);
    void (*add_list)(struct mlx5_batch *, struct mlx5dv_mkey *, uint32_t, uint16_t,
                     const struct ibv_sge *);
    void (*add_key_change)(struct mlx5_batch *, struct mlx5dv_mkey *);
    void (*set_access)(struct mlx5_batch *, uint32_t);
    void (*set_list)(struct mlx5_batch *, uint16_t, const struct ibv_sge *);
    void (*set_interleaved)(struct mlx5_batch *, uint32_t, uint16_t,
                            const struct mlx5dv_mr_interleaved *);
    void (*set_signature)(struct mlx5_batch *);
    void (*add_raw_entry)(struct mlx5_batch *);
    void (*set_address_and_stream)(struct mlx5_batch *, struct ibv_ah *, uint32_t, uint64_t,
                                   uint16_t);
    void (*later[8])(struct mlx5_batch *);

    struct qp *qp;
    struct key_change *changes[]; /* for each send slot, once it has needed one */
};

#define fail_batch(qp, number, ...)                                                                \
    ((qp)->batch.error = (qp)->batch.error ?: qp_refuse(qp, number, __VA_ARGS__))

static uint32_t latest_index(const struct qp *qp)
{
    return qp->batch.first + qp->batch.count - 1;
}

static void refuse_call(struct mlx5_batch *calls)
{
    fail_batch(calls->qp, EOPNOTSUPP, "it lacks this mlx5dv_wr call");
}

static void set_address(struct mlx5_batch *calls, struct ibv_ah *ah, uint32_t qpn, uint64_t key)
{
    struct qp *qp = calls->qp;

    if (qp->batch.error || !qp->dc || !ah || !qp->batch.count)
        fail_batch(qp, EINVAL, "a DC address needs a DCI, an operation and an address handle");
    else
        *dc_address_at(qp->dc, latest_index(qp)) =
            (struct dc_address){ah_of(ah)->path, key, qpn & WIRE_24_BITS};
}

/* A DCI that was made without streams ignores them, as on a card. */
static void set_address_and_stream(struct mlx5_batch *calls, struct ibv_ah *ah, uint32_t qpn,
                                   uint64_t key, uint16_t stream)
{
    (void)stream;
    set_address(calls, ah, qpn, key);
}

/* It takes its slot as an invalidation would, since that too waits for all earlier requests. */
static void add_key_change(struct mlx5_batch *calls, struct mlx5dv_mkey *handle)
{
    struct qp *qp = calls->qp;

    if (!is_mlx5() || qp->ibv.qp_type != IBV_QPT_RC || !(qp->ex.wr_flags & IBV_SEND_INLINE))
        fail_batch(qp, EOPNOTSUPP, "a key is changed on an RC QP, and with IBV_SEND_INLINE");
    qp->ex.wr_local_inv(&qp->ex, 0);
    if (qp->batch.error)
        return;

    struct hca_send *send = &send_slot_at(&qp->sends, latest_index(qp))->send;
    struct key_change **change = &calls->changes[latest_index(qp) & qp->sends.mask];

    if (!*change && !(*change = malloc(sizeof(**change)))) {
        qp->batch.error = -ENOMEM;
        return;
    }
    **change = (struct key_change){
        .key = handle->lkey,
        .max_entries = container_of(handle, struct indirect_mkey, handle)->max_entries};
    send->operation = HCA_FACE_OPERATION;
    send->inline_data = (const uint8_t *)*change;
}

/* What a setter applies to, or NULL if the batch has failed. */
static struct key_change *latest_change(struct qp *qp)
{
    struct key_change *change =
        qp->batch.count && !qp->batch.error
            ? key_change_of(&send_slot_at(&qp->sends, latest_index(qp))->send)
            : NULL;

    if (!change)
        fail_batch(qp, EINVAL, "a key's setter must follow mlx5dv_wr_mkey_configure");
    return change;
}

static void set_access(struct mlx5_batch *calls, uint32_t flags)
{
    if (flags & ~KEY_RIGHTS)
        fail_batch(calls->qp, EINVAL, "an indirect key has no access flags %#x", flags);

    struct key_change *change = latest_change(calls->qp);

    if (change) {
        change->has_access = true;
        change->access = access_from_ibv(flags);
    }
}

/* Returns the pieces to fill in, or NULL. */
static struct indirect_piece *begin_layout(struct qp *qp, uint16_t count, uint32_t rounds)
{
    struct key_change *change = latest_change(qp);

    if (change && count > change->max_entries)
        fail_batch(qp, ENOMEM, "a layout has %u entries, and its key %u", count,
                   change->max_entries);
    if ((uint64_t)count * rounds > INDIRECT_MAX_PIECES)
        fail_batch(qp, EOPNOTSUPP, "a layout has up to %d pieces, with all its repeats",
                   INDIRECT_MAX_PIECES);
    if (!change || qp->batch.error)
        return NULL;
    change->has_layout = true;
    change->layout.count = count;
    change->layout.rounds = rounds;
    return change->layout.pieces;
}

static void set_list(struct mlx5_batch *calls, uint16_t count, const struct ibv_sge *sges)
{
    struct indirect_piece *pieces = begin_layout(calls->qp, count, 1);

    for (unsigned i = 0; pieces && i < count; i++)
        pieces[i] = (struct indirect_piece){sges[i].addr, sges[i].length, 0, sges[i].lkey};
}

static void set_interleaved(struct mlx5_batch *calls, uint32_t rounds, uint16_t count,
                            const struct mlx5dv_mr_interleaved *parts)
{
    struct indirect_piece *pieces = begin_layout(calls->qp, count, rounds);

    for (unsigned i = 0; pieces && i < count; i++)
        pieces[i] = (struct indirect_piece){parts[i].addr, parts[i].bytes_count,
                                            parts[i].bytes_skip, parts[i].lkey};
}

static void add_registration(struct mlx5_batch *calls, struct mlx5dv_mkey *handle, uint32_t access)
{
    add_key_change(calls, handle);
    set_access(calls, access);

    struct key_change *change = latest_change(calls->qp);

    if (change)
        change->needs_free_key = true;
}

static void add_list(struct mlx5_batch *calls, struct mlx5dv_mkey *handle, uint32_t access,
                     uint16_t count, const struct ibv_sge *sges)
{
    add_registration(calls, handle, access);
    set_list(calls, count, sges);
}

static void add_interleaved(struct mlx5_batch *calls, struct mlx5dv_mkey *handle, uint32_t access,
                            uint32_t rounds, uint16_t count,
                            const struct mlx5dv_mr_interleaved *parts)
{
    add_registration(calls, handle, access);
    set_interleaved(calls, rounds, count, parts);
}

static struct mlx5_batch *new_calls(struct qp *qp)
{
    struct mlx5_batch *calls =
        calloc(1, sizeof(*calls) + (qp->sends.mask + 1) * sizeof(struct key_change *));

    if (!calls)
        return NULL;
    *calls = (struct mlx5_batch){.set_address = set_address,
                                 .add_interleaved = add_interleaved,
                                 .add_list = add_list,
                                 .add_key_change = add_key_change,
                                 .set_access = set_access,
                                 .set_list = set_list,
                                 .set_interleaved = set_interleaved,
                                 .set_signature = refuse_call,
                                 .add_raw_entry = refuse_call,
                                 .set_address_and_stream = set_address_and_stream,
                                 .qp = qp};
    for (size_t i = 0; i < ARRAY_SIZE(calls->later); i++)
        calls->later[i] = refuse_call;
    return calls;
}

/* Programs pass on what ibv_qp_to_qp_ex() gave them, which for a DCT is NULL. */
EXPORT struct mlx5dv_qp_ex *mlx5dv_qp_ex_from_ibv_qp_ex(struct ibv_qp_ex *ex)
{
    if (!ex)
        return NULL;

    struct qp *qp = qp_of(&ex->qp_base);
    struct mlx5_batch *calls = __atomic_load_n(&qp->mlx5_batch, __ATOMIC_ACQUIRE), *first = NULL;

    if (!calls && (calls = new_calls(qp)) &&
        !__atomic_compare_exchange_n(&qp->mlx5_batch, &first, calls, false, __ATOMIC_ACQ_REL,
                                     __ATOMIC_ACQUIRE)) {
        free(calls);
        calls = first;
    }
    return (struct mlx5dv_qp_ex *)calls;
}

void batch_free_calls(struct qp *qp)
{
    for (uint32_t i = 0; qp->mlx5_batch && i <= qp->sends.mask; i++)
        free(qp->mlx5_batch->changes[i]);
    free(qp->mlx5_batch);
}
