/* Registering memory, and registering it again. */
#include "conform/work.h"

#include <sys/mman.h>
#include <unistd.h>

#define GROUP "memory"
#define REG   MAN("ibv_reg_mr")
#define REREG MAN("ibv_rereg_mr")
#define PIN   LINUX("core/umem.c, ib_umem_get")

CHECK(unmapped, SOLO, "Memory that is unmapped, wholly or in part, cannot be registered: EFAULT.",
      PIN)
{
    size_t page = getpagesize();
    uint8_t *memory = allocate(3 * page);

    MUST_SYS(munmap(memory + page, page));
    EXPECT_ERRNO(IF_NULL(ibv_reg_mr(dev.pd, memory + page, page, 0)), EFAULT);
    EXPECT_ERRNO(IF_NULL(ibv_reg_mr(dev.pd, memory, 3 * page, FULL_ACCESS)), EFAULT);
    EXPECT_ERRNO(IF_NULL(ibv_reg_mr(dev.pd, memory, page + 1, FULL_ACCESS)), EFAULT);
    MADE(ibv_reg_mr(dev.pd, memory, page, FULL_ACCESS));
}

CHECK(range_wraps, SOLO, "A range that runs past the end of the address space is refused.", PIN)
{
    EXPECT_EITHER(IF_NULL(ibv_reg_mr(dev.pd, allocate(64), SIZE_MAX - 8, 0)), EINVAL, EFAULT);
}

CHECK(read_only_pages, PAIR, "Read-only pages can be registered and sent, but not for writing.",
      PIN)
{
    struct end *end = CONNECT();
    uint8_t *memory = allocate(4 * KIB);

    fill(memory, 4 * KIB, 1);
    MUST_SYS(mprotect(memory, 4 * KIB, PROT_READ));
    EXPECT_ERRNO(IF_NULL(ibv_reg_mr(dev.pd, memory, 4 * KIB, IBV_ACCESS_LOCAL_WRITE)), EFAULT);
    ON (A) {
        struct ibv_send_wr *wr = request(end, WRITE, 1, 0, 4 * KIB);

        wr->sg_list->addr = (uintptr_t)memory;
        wr->sg_list->lkey = make_mr(dev.pd, memory, 4 * KIB, 0)->lkey;
        perform(end, wr);
    }
    ON (B)
        expect_bytes(end->buffer, 4 * KIB, 1);
}

CHECK(remote_write_needs_local_write, SOLO,
      "Remote write or atomic access without local write is EINVAL.", REG)
{
    void *memory = allocate(64);

    EXPECT_ERRNO(IF_NULL(ibv_reg_mr(dev.pd, memory, 64, IBV_ACCESS_REMOTE_WRITE)), EINVAL);
    EXPECT_ERRNO(IF_NULL(ibv_reg_mr(dev.pd, memory, 64, IBV_ACCESS_REMOTE_ATOMIC)), EINVAL);
    MADE(ibv_reg_mr(dev.pd, memory, 64, IBV_ACCESS_REMOTE_READ));
}

CHECK(access_flags, SOLO, "An unknown access flag is EINVAL, unless it is in the optional range.",
      "Linux include/rdma/ib_verbs.h, ib_check_mr_access")
{
    void *memory = allocate(64);

    EXPECT_ERRNO(IF_NULL(ibv_reg_mr(dev.pd, memory, 64, IBV_ACCESS_OPTIONAL_FIRST >> 1)), EINVAL);
    MADE(ibv_reg_mr(dev.pd, memory, 64, IBV_ACCESS_RELAXED_ORDERING));
    MADE(ibv_reg_mr(dev.pd, memory, 64, IBV_ACCESS_OPTIONAL_FIRST << 5));
}

CHECK(overlapping, PAIR, "Regions over the same bytes have their own keys, and outlive each other.",
      REG)
{
    struct end *end = CONNECT();
    struct ibv_mr *first = make_mr(dev.pd, end->buffer + 3, 9000, FULL_ACCESS);
    struct ibv_mr *second = make_mr(dev.pd, end->buffer + 3, 9000, FULL_ACCESS);

    EXPECT(second->addr == end->buffer + 3 && second->length == 9000 && second->pd == dev.pd);
    EXPECT_NE(first->rkey, second->rkey);
    MUST(ibv_dereg_mr(first));
    offer(end, B, (uintptr_t)end->buffer, second->rkey);
    ON (A) {
        fill(end->buffer + 3, 9000, 1);
        perform_op(end, WRITE, 3, 9000);
    }
    ON (B)
        expect_bytes(end->buffer + 3, 9000, 1);
}

static const struct base {
    const char *name;
    uint64_t iova;
} bases[] = {{"high", 0xabcd000000000000}, {"zero", 0}};

/*
 * Linux 6.1's mlx4 picks a region's page size, of up to 2 GiB, by its address and not by its iova.
 * Unless the two agree within such a page, the card is led to memory outside the region.
 */
static uint8_t *map_aligned(size_t size)
{
    const size_t alignment = 1UL << 31;
    uint8_t *space = mmap(NULL, alignment + size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    need(space != MAP_FAILED, "2 GiB of address space");
    space += -(uintptr_t)space % alignment;
    MUST_SYS(mprotect(space, size, PROT_READ | PROT_WRITE));
    return space;
}

CHECK(iova, PAIR, "With ibv_reg_mr_iova, both keys address the region from the base given.", REG,
      ROWS(bases))
{
    uint64_t iova = ((const struct base *)self.row)->iova;
    struct end *end = CONNECT();
    uint8_t *memory = map_aligned(end->size);
    struct ibv_mr *mr = OPTIONAL(ibv_reg_mr_iova(dev.pd, memory, end->size, iova, FULL_ACCESS));

    offer(end, B, iova, mr->rkey);
    ON (A) {
        struct ibv_send_wr *wr = request(end, WRITE, 1, 100, 20000);

        fill(memory + 5000, 20000, 1);
        wr->sg_list[0] = (struct ibv_sge){iova + 5000, 20000, mr->lkey};
        perform(end, wr);
        wr->opcode = READ;
        wr->sg_list->addr = iova + 30000;
        perform(end, wr);
        expect_bytes(memory + 30000, 20000, 1);
    }
    ON (B)
        expect_bytes(memory + 100, 20000, 1);
}

CHECK(registered_again, SOLO,
      "Memory that is deregistered and registered again is reached anew, also from within its own "
      "process.",
      REG)
{
    struct end *end = CONNECT(.size = 128 * KIB);
    size_t half = end->size / 2;

    for (int round = 1; round <= 3; round++) {
        struct ibv_send_wr *wr = request(end, WRITE, 1, 0, half);

        during("round %d", round);
        fill(end->buffer, half, round);
        aim(wr, end->peer.addr + half, end->mr->rkey);
        perform(end, wr);
        expect_bytes(end->buffer + half, half, round);
        MUST(ibv_dereg_mr(end->mr));
        end->mr = make_mr(dev.pd, end->buffer, end->size, FULL_ACCESS);
    }
}

CHECK(stack_and_static, PAIR, "Stack and static memory can be registered like any other.", REG)
{
    static uint8_t in_data[10000];
    uint8_t on_stack[10000];
    uint8_t *const places[] = {in_data, on_stack};
    struct end *end = CONNECT();

    for (size_t i = 0; i < COUNT(places); i++) {
        struct ibv_mr *mr = make_mr(dev.pd, places[i], 10000, FULL_ACCESS);

        offer(end, B, (uintptr_t)places[i], mr->rkey);
        ON (A) {
            fill(end->buffer, 10000, i + 1);
            perform_op(end, WRITE, 0, 10000);
        }
        ON (B)
            expect_bytes(places[i], 10000, i + 1);
        MUST(ibv_dereg_mr(mr));
    }
}

static void rereg(struct ibv_mr *mr, int change, struct ibv_pd *pd, void *memory, int access)
{
    int result = ibv_rereg_mr(mr, change, pd, memory, memory ? 4 * KIB : 0, access);

    need(result != IBV_REREG_MR_ERR_CMD || errno != EOPNOTSUPP, "re-registration");
    EXPECT_EQ(result, 0);
}

static void expect_write(struct end *end, enum ibv_wc_status status)
{
    ON (A) {
        fill(end->buffer, 4 * KIB, 1);
        post_op(end, WRITE, 1, 0, 4 * KIB);
        expect_completion(end->send_cq, 1, status);
    }
}

CHECK(rereg_translation, PAIR, "A region registered again elsewhere covers only the new memory.",
      REREG)
{
    struct end *end = CONNECT();
    uint8_t *elsewhere = allocate(4 * KIB);
    struct ibv_mr *mr = make_mr(dev.pd, end->buffer, 4 * KIB, FULL_ACCESS);

    rereg(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, elsewhere, 0);
    offer(end, B, (uintptr_t)elsewhere, mr->rkey);
    expect_write(end, IBV_WC_SUCCESS);
    offer(end, B, (uintptr_t)end->buffer, mr->rkey);
    expect_write(end, IBV_WC_REM_ACCESS_ERR);
    ON (B) {
        expect_bytes(elsewhere, 4 * KIB, 1);
        expect_bytes(end->buffer, 4 * KIB, BLANK);
    }
}

CHECK(rereg_access, PAIR, "Registering again grants access, and takes it away.", REREG)
{
    struct end *end = CONNECT();
    struct ibv_mr *mr = make_mr(dev.pd, end->buffer, 4 * KIB, 0);
    bool is_refused =
        ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE);

    /* Newer kernels refuse, since the pages were pinned only for reading. */
    if (self.side == B)
        note("a read-only region %s be made writable", is_refused ? "cannot" : "can");
    if (is_refused)
        mr = make_mr(dev.pd, end->buffer, 4 * KIB, IBV_ACCESS_LOCAL_WRITE);
    rereg(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, FULL_ACCESS);
    offer(end, B, (uintptr_t)end->buffer, mr->rkey);
    expect_write(end, IBV_WC_SUCCESS);
    rereg(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, IBV_ACCESS_LOCAL_WRITE);
    offer(end, B, (uintptr_t)end->buffer, mr->rkey);
    expect_write(end, IBV_WC_REM_ACCESS_ERR);
}

CHECK(rereg_pd, PAIR, "A region moved to another PD serves that PD's QPs and frees the old one.",
      REREG)
{
    struct end *end = CONNECT();
    struct ibv_pd *old = MADE(ibv_alloc_pd(dev.context));
    struct ibv_mr *mr = make_mr(old, end->buffer, 4 * KIB, FULL_ACCESS);

    rereg(mr, IBV_REREG_MR_CHANGE_PD, dev.pd, NULL, 0);
    MUST(ibv_dealloc_pd(old));
    offer(end, B, (uintptr_t)end->buffer, mr->rkey);
    expect_write(end, IBV_WC_SUCCESS);
}

CHECK(rereg_bad_input, PAIR, "Bad input is IBV_REREG_MR_ERR_INPUT, and the old region stays valid.",
      REREG)
{
    struct end *end = CONNECT();

    EXPECT_EQ(ibv_rereg_mr(end->mr, 1 << 10, NULL, NULL, 0, 0), IBV_REREG_MR_ERR_INPUT);
    EXPECT_EQ(ibv_rereg_mr(end->mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, NULL, 0, 0),
              IBV_REREG_MR_ERR_INPUT);
    expect_write(end, IBV_WC_SUCCESS);
}
