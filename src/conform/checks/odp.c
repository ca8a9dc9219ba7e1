/* On-demand paging. */
#include "base/later_verbs.h"
#include "conform/work.h"

#include <stdio.h>
#include <sys/mman.h>

#define GROUP  "odp"
#define REG    MAN("ibv_reg_mr") "; " RDMA_CORE("tests/test_odp.py")
#define ADVISE MAN("ibv_advise_mr")

enum { SIZE = 256 * 1024, ON_DEMAND = FULL_ACCESS | IBV_ACCESS_ON_DEMAND };

static const struct kind {
    const char *name;
    bool implicit;
} kinds[] = {{"explicit", false}, {"implicit", true}};

/* An end whose buffer is covered by an on-demand region. */
static struct end *connect_on_demand(bool implicit)
{
    const uint32_t wanted =
        IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ;
    const struct ibv_odp_caps *caps = &dev.attr_ex.odp_caps;

    need((caps->per_transport_caps.rc_odp_caps & wanted) == wanted, "on-demand paging");
    need(!implicit || caps->general_caps & IBV_ODP_SUPPORT_IMPLICIT, "implicit on-demand paging");

    struct end *end = OPEN(.size = SIZE);
    MUST(ibv_dereg_mr(end->mr));
    end->mr = implicit ? MADE(ibv_reg_mr(dev.pd, NULL, SIZE_MAX, ON_DEMAND))
                       : MADE(ibv_reg_mr(dev.pd, end->buffer, SIZE, ON_DEMAND));
    return end_connect(end);
}

static void replace_pages(struct end *end, int protection)
{
    EXPECT(mmap(end->buffer, SIZE, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
           end->buffer);
}

CHECK(follows_the_mapping, PAIR,
      "Each operation reaches the pages that are mapped at the time, touched before or not.", REG,
      ROWS(kinds))
{
    static const enum ibv_wr_opcode opcodes[] = {SEND, WRITE, READ};
    struct end *end = connect_on_demand(((const struct kind *)self.row)->implicit);

    for (size_t i = 0; i < 2 * COUNT(opcodes); i++) {
        enum ibv_wr_opcode opcode = opcodes[i / 2];
        size_t length = i % 2 ? SIZE : 100;

        replace_pages(end, PROT_READ | PROT_WRITE);
        if (self.side == (opcode == READ ? B : A))
            fill(end->buffer, length, i + 1);
        if (self.side == B && opcode == SEND)
            post_recv(end, 1, 0, SIZE);
        ON (A)
            perform_op(end, opcode, 0, length);
        if (self.side == B && opcode == SEND)
            expect_received(end, 1, length);
        expect_bytes(end->buffer, length, i + 1);
    }
}

CHECK(atomic, PAIR, "An atomic faults its page in.", REG, ROWS(kinds))
{
    struct end *end = connect_on_demand(((const struct kind *)self.row)->implicit);

    need(dev.attr_ex.odp_caps.per_transport_caps.rc_odp_caps & IBV_ODP_SUPPORT_ATOMIC,
         "atomics on demand");
    replace_pages(end, PROT_READ | PROT_WRITE);
    ON (A)
        perform_op(end, FETCH_ADD, 0, 8);
    EXPECT_EQ(*word_at(end, 0), self.side == B);
}

static const struct capability {
    const char *name;
    enum ibv_wr_opcode opcode;
    uint32_t bits;
    bool uses_srq;
} capabilities[] = {
    {"send", SEND, IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV, false},
    {"srq", SEND, IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_SRQ_RECV, true},
    {"write", WRITE, IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_WRITE, false},
    {"read", READ, IBV_ODP_SUPPORT_READ, false},
    {"atomic", FETCH_ADD, IBV_ODP_SUPPORT_ATOMIC, false},
    {"atomic-write", IBV_WR_ATOMIC_WRITE, IBV_ODP_SUPPORT_ATOMIC_WRITE, false},
};

static uint32_t advertised_for_transport(void)
{
    const struct ibv_device_attr_ex *attr = &dev.attr_ex;

    return self.transport == RC   ? attr->odp_caps.per_transport_caps.rc_odp_caps
           : self.transport == UC ? attr->odp_caps.per_transport_caps.uc_odp_caps
           : self.transport == UD ? attr->odp_caps.per_transport_caps.ud_odp_caps
                                  : attr->xrc_odp_caps;
}

static void try_capability(const struct capability *capability)
{
    enum { VALUE = 0x1234 };
    bool is_source = self.side == (capability->opcode == READ ? B : A);
    struct end *end =
        OPEN(.srq = capability->uses_srq && self.transport != XRC ? make_srq(1) : NULL,
             .extra_access = IBV_ACCESS_ON_DEMAND);

    end_connect(end);
    MUST_SYS(madvise(end->buffer, end->size, MADV_DONTNEED));
    if (is_source)
        *word_at(end, 0) = VALUE;
    ON (B)
        post_recv(end, 1, 0, 8);
    ON (A) {
        struct ibv_send_wr *wr = request(end, capability->opcode, 1, 0, 8);

        if (capability->opcode == FETCH_ADD)
            wr->wr.atomic.compare_add = VALUE;
        perform(end, wr);
    }
    if (self.side == B && capability->opcode == SEND)
        expect_received(end, 1, 8);
    if (!is_source)
        WAIT_UNTIL (*(volatile uint64_t *)word_at(end, 0) == VALUE)
            continue;
}

CHECK(capability_bits, PAIR | RC | UC | UD | XRC,
      "Whatever a transport's bits advertise works on pages that are absent.",
      MAN("ibv_query_device_ex"))
{
    char tried[64] = "";

    need(advertised_for_transport(), "on-demand paging on this transport");
    for (const struct capability *next = capabilities; next < capabilities + COUNT(capabilities);
         next++) {
        if (next->bits & ~advertised_for_transport())
            continue;
        during("%s", next->name);
        try_capability(next);
        snprintf(tried + strlen(tried), sizeof(tried) - strlen(tried), " %s", next->name);
    }
    ON (A)
        note("%s", tried + !!*tried);
}

CHECK(registers_unmapped_memory, SOLO,
      "An on-demand region needs no mapping when it is registered.", REG)
{
    void *hole = allocate(SIZE);

    connect_on_demand(false);
    MUST_SYS(munmap(hole, SIZE));
    MUST(ibv_dereg_mr(MADE(ibv_reg_mr(dev.pd, hole, SIZE, ON_DEMAND))));
}

static const struct fault {
    const char *name;
    bool implicit;
    enum side side;
    enum ibv_wr_opcode opcode;
    size_t length;
} faults[] = {
    {"write-target", false, B, WRITE, 64},    {"long-write-target", true, B, WRITE, SIZE},
    {"read-source", false, B, READ, 64},      {"long-read-source", true, B, READ, SIZE},
    {"atomic-target", true, B, FETCH_ADD, 8}, {"receive", false, B, SEND, 64},
    {"send-source", true, A, SEND, 64},       {"long-write-source", false, A, WRITE, SIZE},
    {"read-target", false, A, READ, 64},
};

CHECK(inaccessible_page, PAIR,
      "A page that cannot be faulted in fails the request, not the process.", REG, ROWS(faults))
{
    const struct fault *fault = self.row;
    struct end *end = connect_on_demand(fault->implicit);

    post_recv(end, 1, 0, SIZE);
    ON (fault->side)
        replace_pages(end, PROT_NONE);
    ON (A) {
        post_op(end, fault->opcode, 2, 0, fault->length);
        EXPECT_NE(next_completion(end->send_cq).status, IBV_WC_SUCCESS);
    }
}

static int advise(enum ibv_advise_mr_advice advice, uint32_t flags, struct ibv_sge sge)
{
    int error = ibv_advise_mr(dev.pd, advice, flags, &sge, 1);

    need(error != EOPNOTSUPP, "ibv_advise_mr");
    return error;
}

CHECK(prefetch, PAIR, "Each kind of prefetch succeeds, and changes no byte.", ADVISE, ROWS(kinds))
{
    struct end *end = connect_on_demand(((const struct kind *)self.row)->implicit);
    struct ibv_sge all = sge_at(end, 0, SIZE);

    fill(end->buffer, SIZE / 2, 1);
    MUST(advise(IBV_ADVISE_MR_ADVICE_PREFETCH, 0, all));
    MUST(advise(IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, IBV_ADVISE_MR_FLAG_FLUSH, all));
    MUST(advise(IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH, all));
    expect_bytes(end->buffer, SIZE / 2, 1);
    expect_bytes(end->buffer + SIZE / 2, SIZE / 2, BLANK);
    expect_traffic(end);
}

CHECK(prefetch_refused, SOLO,
      "A prefetch outside its region, or with a bad key or flag, is refused.", ADVISE)
{
    const enum ibv_advise_mr_advice for_write = IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
    const uint32_t flush = IBV_ADVISE_MR_FLAG_FLUSH;
    struct end *end = connect_on_demand(false);
    struct ibv_sge sge = sge_at(end, 0, SIZE);

    EXPECT_ERRNO(advise(for_write, flush, sge_at(end, 8 * KIB, SIZE)), EFAULT);
    EXPECT_ERRNO(advise(for_write, 1 << 20, sge), EINVAL);
    sge.lkey = wrong_key(sge.lkey);
    EXPECT_EITHER(advise(for_write, flush, sge), ENOENT, EFAULT);
    sge.lkey = make_mr(dev.pd, end->buffer, SIZE, IBV_ACCESS_ON_DEMAND)->lkey;
    EXPECT_EITHER(advise(for_write, flush, sge), EPERM, EFAULT);
}
