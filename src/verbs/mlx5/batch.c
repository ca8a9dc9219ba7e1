/* The mlx5dv_wr_* calls, which add to a batch of ibv_wr_* calls. */
#include "verbs/mlx5/dc/dc.h"

#include <stdlib.h>

/* struct mlx5dv_qp_ex, whichever release the program was built with. */
struct mlx5_batch {
    uint64_t comp_mask;
    void (*set_address)(struct mlx5_batch *, struct ibv_ah *, uint32_t, uint64_t);
    void (*for_keys_and_raw_entries[8])(struct mlx5_batch *);
    void (*set_address_and_stream)(struct mlx5_batch *, struct ibv_ah *, uint32_t, uint64_t,
                                   uint16_t);
    void (*later[8])(struct mlx5_batch *);
    struct qp *qp;
};

static void refuse_call(struct mlx5_batch *calls)
{
    struct qp *qp = calls->qp;

    qp->batch.error = qp->batch.error ?: qp_refuse(qp, EOPNOTSUPP, "it lacks this mlx5dv_wr call");
}

static void set_address(struct mlx5_batch *calls, struct ibv_ah *ah, uint32_t qpn, uint64_t key)
{
    struct qp *qp = calls->qp;
    struct send_batch *batch = &qp->batch;

    if (batch->error)
        return;
    if (!qp->dc || !ah || !batch->count)
        batch->error =
            qp_refuse(qp, EINVAL, "a DC address needs a DCI, an operation and an address handle");
    else
        *dc_address_at(qp->dc, batch->first + batch->count - 1) =
            (struct dc_address){ah_of(ah)->path, key, qpn & WIRE_24_BITS};
}

/* A DCI that was made without streams ignores them, as on a card. */
static void set_address_and_stream(struct mlx5_batch *calls, struct ibv_ah *ah, uint32_t qpn,
                                   uint64_t key, uint16_t stream)
{
    (void)stream;
    set_address(calls, ah, qpn, key);
}

/* Programs pass on what ibv_qp_to_qp_ex() gave them, which for a DCT is NULL. */
EXPORT struct mlx5dv_qp_ex *mlx5dv_qp_ex_from_ibv_qp_ex(struct ibv_qp_ex *ex)
{
    if (!ex)
        return NULL;

    struct qp *qp = qp_of(&ex->qp_base);
    struct mlx5_batch *calls = __atomic_load_n(&qp->mlx5_batch, __ATOMIC_ACQUIRE), *first = NULL;

    if (!calls && (calls = malloc(sizeof(*calls)))) {
        *calls = (struct mlx5_batch){
            .set_address = set_address, .set_address_and_stream = set_address_and_stream, .qp = qp};
        for (size_t i = 0; i < ARRAY_SIZE(calls->later); i++)
            calls->for_keys_and_raw_entries[i] = calls->later[i] = refuse_call;
        if (!__atomic_compare_exchange_n(&qp->mlx5_batch, &first, calls, false, __ATOMIC_ACQ_REL,
                                         __ATOMIC_ACQUIRE))
            free(calls);
    }
    return (struct mlx5dv_qp_ex *)(first ?: calls);
}
