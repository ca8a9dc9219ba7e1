/* Tries each limit that the device advertises, and each optional feature, and prints the result. */
#include "rig.h"

#include <string.h>

static struct end end;

static void report(const char *what, bool is_accepted)
{
    printf("%s %s\n", what, is_accepted ? "ok" : strerrorname_np(errno));
}

static bool makes_qp(enum ibv_qp_type type, struct ibv_qp_cap cap)
{
    struct ibv_qp_init_attr request = qp_request(&end, type);

    request.cap = cap;

    struct ibv_qp *qp = ibv_create_qp(end.pd, &request);

    return qp && !ibv_destroy_qp(qp);
}

/* The largest value of `n`, up to 2^23, for which the expression holds. */
#define LARGEST(what, expression)                                                                  \
    do {                                                                                           \
        int largest = 0;                                                                           \
        for (int bit = 1 << 22, n = bit; bit; bit /= 2, n = largest + bit)                         \
            largest = (expression) ? n : largest;                                                  \
        printf("%s %d\n", what, largest);                                                          \
    } while (0)

static bool makes_cq(int entries)
{
    struct ibv_cq *cq = ibv_create_cq(end.context, entries, NULL, NULL, 0);

    return cq && !ibv_destroy_cq(cq);
}

static bool makes_srq(uint32_t depth, uint32_t sges)
{
    struct ibv_srq *srq = ibv_create_srq(
        end.pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = depth, .max_sge = sges}});

    return srq && !ibv_destroy_srq(srq);
}

static bool connects(int requester_depth, int responder_depth)
{
    struct end other;

    if (requester_depth > UINT8_MAX || responder_depth > UINT8_MAX)
        return false;
    open_end(&other, IBV_QPT_RC, false);
    other.attr.max_rd_atomic = requester_depth;
    other.attr.max_dest_rd_atomic = responder_depth;

    int error = join(&other, end.card);

    close_end(&other);
    return !error;
}

static int count_group_members(void)
{
    struct ibv_qp_init_attr request = qp_request(&end, IBV_QPT_UD);
    union ibv_gid group = {.raw = {0xff, 0x0e}};
    int count = 0;

    while (!ibv_attach_mcast(ibv_create_qp(end.pd, &request), &group, 0))
        count++;
    return count;
}

static void try_memlock(void)
{
    struct ibv_mr *second = ibv_reg_mr(end.pd, end.buffer, BUFFER_SIZE, 0);

    report("second_region", second);
    report("third_region", ibv_reg_mr(end.pd, end.buffer, BUFFER_SIZE, 0));
    report("after_deregistering",
           second && !ibv_dereg_mr(second) && ibv_reg_mr(end.pd, end.buffer, BUFFER_SIZE, 0));
}

int main(void)
{
    int cqs = 1;

    open_end(&end, IBV_QPT_RC, false);
    LARGEST("max_qp_wr", makes_qp(IBV_QPT_RC, (struct ibv_qp_cap){.max_send_wr = n}));
    LARGEST("max_sge", makes_qp(IBV_QPT_RC, (struct ibv_qp_cap){.max_send_sge = n}));
    LARGEST("inline", makes_qp(IBV_QPT_RC, (struct ibv_qp_cap){.max_inline_data = n}));
    LARGEST("max_cqe", makes_cq(n));
    LARGEST("max_srq_wr", makes_srq(n, 1));
    LARGEST("max_srq_sge", makes_srq(1, n));
    LARGEST("max_qp_init_rd_atom", connects(n, 1));
    LARGEST("max_qp_rd_atom", connects(1, n));
    printf("max_mcast_qp_attach %d\n", count_group_members());
    while (ibv_create_cq(end.context, 1, NULL, NULL, 0))
        cqs++;
    printf("max_cq %d\n", cqs);
    report("uc", makes_qp(IBV_QPT_UC, (struct ibv_qp_cap){0}));
    report("on_demand", ibv_reg_mr(end.pd, end.buffer, 8, IBV_ACCESS_ON_DEMAND));
    REQUIRE(!join(&end, end.card));

    struct request request = make_request(&end, IBV_WR_SEND, 2000);

    request.wr.send_flags |= IBV_SEND_INLINE;
    report("long_inline", !post(&end, request));
    report("atomic", !post(&end, make_request(&end, IBV_WR_ATOMIC_FETCH_AND_ADD, 8)));
    try_memlock();
    return 0;
}
