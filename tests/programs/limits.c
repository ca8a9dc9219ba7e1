/*
 * Tries each limit that the device advertises, and each optional feature, and prints the result.
 * With an argument, it tries the numbers of objects instead, and holds all of them at once.
 */
#include "base/errno_names.h"
#include "base/later_verbs.h"
#include "rig.h"

#include <string.h>
#include <time.h>

static struct end end;

static void report(const char *what, bool is_accepted)
{
    printf("%s %s\n", what, is_accepted ? "ok" : errno_symbol(errno));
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

static bool reads_into(int sges)
{
    struct ibv_sge list[64];
    struct ibv_device_attr device;
    struct end other;

    if (sges > 64)
        return false;
    open_end(&other, IBV_QPT_RC, false);

    struct ibv_qp_init_attr init = qp_request(&other, IBV_QPT_RC);

    REQUIRE(!ibv_query_device(other.context, &device) && !ibv_destroy_qp(other.qp));
    init.cap.max_send_sge = device.max_sge;
    REQUIRE((other.qp = ibv_create_qp(other.pd, &init)));
    other.card.qpn = other.qp->qp_num;
    REQUIRE(!move_to(&other, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    REQUIRE(!join(&other, other.card));

    struct request request = make_request(&other, IBV_WR_RDMA_READ, 8);
    struct ibv_send_wr *bad;

    for (int i = 0; i < sges; i++)
        list[i] = request.sge;
    request.wr.sg_list = list;
    request.wr.num_sge = sges;

    bool has_read = !ibv_post_send(other.qp, &request.wr, &bad) &&
                    await_completion(&other).status == IBV_WC_SUCCESS;

    close_end(&other);
    return has_read;
}

/* Only a region whose pages come on demand can be that large. */
static void try_region_size(void)
{
    struct ibv_device_attr device;

    REQUIRE(!ibv_query_device(end.context, &device));
    report("largest_region",
           ibv_reg_mr(end.pd, end.buffer, device.max_mr_size, IBV_ACCESS_ON_DEMAND));
    report("larger_region",
           ibv_reg_mr(end.pd, end.buffer, device.max_mr_size + 1, IBV_ACCESS_ON_DEMAND));
}

static bool makes_batching_qp(uint64_t operations)
{
    struct ibv_qp_init_attr_ex request = {
        .send_cq = end.cq,
        .recv_cq = end.cq,
        .qp_type = IBV_QPT_RC,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = end.pd,
        .send_ops_flags = operations,
    };

    return ibv_create_qp_ex(end.context, &request);
}

static bool makes_extended_cq(uint64_t fields, uint32_t flags)
{
    struct ibv_cq_init_attr_ex request = {
        .cqe = 1, .wc_flags = fields, .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, .flags = flags};
    struct ibv_cq_ex *cq = ibv_create_cq_ex(end.context, &request);

    return cq && !ibv_destroy_cq(ibv_cq_ex_to_cq(cq));
}

static void try_newer_features(void)
{
    struct ibv_srq *srq = ibv_create_srq(end.pd, &(struct ibv_srq_init_attr){.attr = {1, 1, 0}});
    struct ibv_values_ex clock = {.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};

    report("srq_resizing",
           srq && !ibv_modify_srq(srq, &(struct ibv_srq_attr){.max_wr = 2}, IBV_SRQ_MAX_WR));
    report("batches", makes_batching_qp(IBV_QP_EX_WITH_SEND));
    report("atomic_write", makes_batching_qp(IBV_QP_EX_WITH_ATOMIC_WRITE));
    report("timestamps", makes_extended_cq(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP, 0));
    report("clock", !ibv_query_rt_values_ex(end.context, &clock));
    report("wall_clock", makes_extended_cq(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK, 0));
    report("path_bits", makes_extended_cq(IBV_WC_EX_WITH_DLID_PATH_BITS, 0));
    report("ignored_overrun", makes_extended_cq(0, IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN));
    report("thread_domain", ibv_alloc_td(end.context, &(struct ibv_td_init_attr){0}));
    report("parent_domain", ibv_alloc_parent_domain(
                                end.context, &(struct ibv_parent_domain_init_attr){.pd = end.pd}));
}

static bool makes_empty_region(size_t offset)
{
    struct ibv_mr *mr = ibv_reg_mr(end.pd, end.buffer + offset, 0, ALL_RIGHTS);

    return mr && !ibv_dereg_mr(mr);
}

static bool takes_qkey(uint32_t qkey)
{
    struct end other;

    open_end(&other, IBV_QPT_UD, false);
    other.attr.qkey = qkey;

    int error = move_to(&other, IBV_QPS_INIT, IBV_QP_QKEY);

    close_end(&other);
    errno = error;
    return !error;
}

static double cpu_seconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* Counts on from `existing` until a refusal, which must be quick and must end with a `destroy`. */
#define COUNT(what, existing, make, destroy)                                                       \
    do {                                                                                           \
        void *last = NULL;                                                                         \
        int count = existing;                                                                      \
        for (void *made; (made = (make)); count++)                                                 \
            last = made;                                                                           \
        double start = cpu_seconds();                                                              \
        REQUIRE(!(make) && errno == ENOMEM && cpu_seconds() - start < 0.05);                       \
        REQUIRE(!last || (!destroy(last) && (make)));                                              \
        printf("%s %d\n", what, count);                                                            \
    } while (0)

static void count_cqs(void)
{
    COUNT("max_cq", 1, ibv_create_cq(end.context, 1, NULL, NULL, 0), ibv_destroy_cq);
}

static struct ibv_qp *members[256];

static union ibv_gid group_of(int number)
{
    return (union ibv_gid){.raw = {0xff, 0x0e, [14] = number >> 8, number}};
}

/* Fills one group after another. */
static void count_attachments(void)
{
    int groups = 0, total = 0;

    for (;; groups++) {
        union ibv_gid group = group_of(groups);
        int count = 0, error;

        while (!(error = ibv_attach_mcast(members[count], &group, 0)))
            REQUIRE(++count < 256);
        REQUIRE(error == ENOMEM);
        if (!count)
            break;
        total += count;
    }
    printf("max_mcast_grp %d\nmax_total_mcast_qp_attach %d\n", groups, total);

    union ibv_gid first = group_of(0), another = group_of(groups);

    REQUIRE(groups > 0);
    for (int i = 0; i < total / groups; i++)
        REQUIRE(!ibv_detach_mcast(members[i], &first, 0));
    REQUIRE(!ibv_attach_mcast(members[0], &another, 0));
}

static void count_objects(void)
{
    struct ibv_qp_init_attr qp = qp_request(&end, IBV_QPT_UD);
    struct ibv_srq_init_attr srq = {.attr = {1, 1, 0}};
    struct ibv_device_attr device;

    REQUIRE(!ibv_query_device(end.context, &device) && !join(&end, end.card));
    qp.cap = (struct ibv_qp_cap){1, 1, 1, 1, 0};
    for (int i = 0; i < 256; i++)
        REQUIRE((members[i] = ibv_create_qp(end.pd, &qp)));
    count_attachments();
    COUNT("max_qp", 1 + 256, ibv_create_qp(end.pd, &qp), ibv_destroy_qp);
    count_cqs();
    if (device.max_srq)
        COUNT("max_srq", 0, ibv_create_srq(end.pd, &srq), ibv_destroy_srq);
    COUNT("max_mr", 1, ibv_reg_mr(end.pd, end.buffer, 8, 0), ibv_dereg_mr);
    COUNT("max_mw", 0, ibv_alloc_mw(end.pd, IBV_MW_TYPE_1), ibv_dealloc_mw);
    COUNT("max_pd", 1, ibv_alloc_pd(end.context), ibv_dealloc_pd);
    COUNT("max_ah", 0, ibv_create_ah(end.pd, &end.attr.ah_attr), ibv_destroy_ah);
    REQUIRE(!post(&end, make_request(&end, IBV_WR_RDMA_WRITE, 8)));
    REQUIRE(await_completion(&end).status == IBV_WC_SUCCESS);
}

int main(int argc, char **argv)
{
    (void)argv;
    open_end(&end, IBV_QPT_RC, false);
    if (argc > 1) {
        count_objects();
        return 0;
    }
    LARGEST("max_qp_wr", makes_qp(IBV_QPT_RC, (struct ibv_qp_cap){.max_send_wr = n}));
    LARGEST("max_sge", makes_qp(IBV_QPT_RC, (struct ibv_qp_cap){.max_send_sge = n}));
    LARGEST("max_sge_rd", reads_into(n));
    LARGEST("max_pkeys", !ibv_query_pkey(end.context, 1, n - 1, &(__be16){0}));
    LARGEST("inline", makes_qp(IBV_QPT_RC, (struct ibv_qp_cap){.max_inline_data = n}));
    LARGEST("max_cqe", makes_cq(n));
    LARGEST("max_srq_wr", makes_srq(n, 1));
    LARGEST("max_srq_sge", makes_srq(1, n));
    LARGEST("max_qp_init_rd_atom", connects(n, 1));
    LARGEST("max_qp_rd_atom", connects(1, n));
    printf("max_mcast_qp_attach %d\n", count_group_members());
    report("highest_qkey", takes_qkey(0x7fffffff));
    report("controlled_qkey", takes_qkey(0x80010000));
    try_newer_features();
    count_cqs();
    try_region_size();
    report("uc", makes_qp(IBV_QPT_UC, (struct ibv_qp_cap){0}));
    report("advice_on_plain_region",
           !(errno = ibv_advise_mr(end.pd, IBV_ADVISE_MR_ADVICE_PREFETCH, IBV_ADVISE_MR_FLAG_FLUSH,
                                   &(struct ibv_sge){(uintptr_t)end.buffer, 8, end.mr->lkey}, 1)));
    report("empty_region_at_a_page", makes_empty_region(0));
    report("empty_region", makes_empty_region(8));
    report("on_demand", ibv_reg_mr(end.pd, end.buffer, 8, IBV_ACCESS_ON_DEMAND));
    REQUIRE(!join(&end, end.card));

    struct request request = make_request(&end, IBV_WR_SEND, 2000);

    request.wr.send_flags |= IBV_SEND_INLINE;
    report("long_inline", !post(&end, request));
    report("atomic", !post(&end, make_request(&end, IBV_WR_ATOMIC_FETCH_AND_ADD, 8)));
    report("posted_atomic_write", !post(&end, make_request(&end, IBV_WR_ATOMIC_WRITE, 8)));
    try_memlock();
    return 0;
}
