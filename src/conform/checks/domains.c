/* Parent domains and thread domains. */
#include "conform/work.h"

#define GROUP  "domains"
#define PARENT MAN("ibv_alloc_parent_domain")

static struct ibv_pd *make_parent(struct ibv_parent_domain_init_attr init)
{
    init.pd = dev.pd;
    return OPTIONAL(ibv_alloc_parent_domain(dev.context, &init));
}

CHECK(parent_stands_for_its_pd, PAIR | RC | UD,
      "Objects of a parent domain and of the PD under it work together.", PARENT)
{
    struct end *end = OPEN(.pd = make_parent((struct ibv_parent_domain_init_attr){0}));

    end->mr = make_mr(dev.pd, end->buffer, end->size + GRH_SIZE, FULL_ACCESS);
    expect_traffic(end_connect(end));
    if (self.transport == RC && self.side == A)
        perform_op(end, WRITE, 0, end->size);
}

CHECK(thread_domain, PAIR, "A QP in a thread domain works, and each domain is EBUSY while in use.",
      MAN("ibv_alloc_td") "; " PARENT)
{
    struct ibv_td *td = OPTIONAL(ibv_alloc_td(dev.context, &(struct ibv_td_init_attr){0}));
    struct ibv_pd *parent = make_parent((struct ibv_parent_domain_init_attr){.td = td});
    struct end *end = CONNECT(.pd = parent);

    expect_traffic(end);
    EXPECT_ERRNO(ibv_dealloc_td(td), EBUSY);
    EXPECT_ERRNO(ibv_dealloc_pd(parent), EBUSY);
    end_close(end);
    EXPECT_ERRNO(ibv_dealloc_pd(dev.pd), EBUSY);
    MUST(ibv_dealloc_pd(parent));
    MUST(ibv_dealloc_td(td));
    MUST(ibv_dealloc_pd(dev.pd));
}

CHECK(parent_needs_a_pd, SOLO, "A parent domain without a PD is EINVAL.", PARENT)
{
    struct ibv_parent_domain_init_attr init = {0};

    make_parent(init);
    EXPECT_ERRNO(IF_NULL(ibv_alloc_parent_domain(dev.context, &init)), EINVAL);
}

static const struct allocator {
    const char *name;
    bool declines;
} allocators[] = {{"own", false}, {"default", true}};

static int outstanding;

static void *give(struct ibv_pd *pd, void *context, size_t size, size_t alignment, uint64_t type)
{
    (void)pd, (void)type;
    EXPECT(context == &outstanding);
    if (((const struct allocator *)self.row)->declines)
        return IBV_ALLOCATOR_USE_DEFAULT;
    outstanding++;

    uintptr_t memory = (uintptr_t)allocate(size + alignment);
    return (void *)(alignment ? (memory + alignment - 1) / alignment * alignment : memory);
}

static void take_back(struct ibv_pd *pd, void *context, void *memory, uint64_t type)
{
    (void)pd, (void)type;
    EXPECT(context == &outstanding && memory != IBV_ALLOCATOR_USE_DEFAULT);
    outstanding--;
}

CHECK(allocator, PAIR, "What a provider takes from a parent domain's allocator, it gives back.",
      PARENT, ROWS(allocators))
{
    struct ibv_pd *parent = make_parent((struct ibv_parent_domain_init_attr){
        .comp_mask =
            IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
        .alloc = give,
        .free = take_back,
        .pd_context = &outstanding,
    });
    struct end *end = CONNECT(.pd = parent);

    expect_traffic(end);
    end_close(end);
    MUST(ibv_dealloc_pd(parent));
    EXPECT_EQ(outstanding, 0);
}
