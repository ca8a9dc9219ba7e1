/* zero_copy_cases CASE: registers one kind of memory, and checks what WRITEs do to it. */
#include "cases.h"
#include "loopback.h"

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIZE = 256 << 10, BEFORE = 0x11, PAGE_ALIGNMENT = 64 << 10 };

/* What the writer, a child process, is to do. */
struct order {
    uint64_t address;
    uint32_t rkey, length;
    uint8_t value;
    bool stops_halfway;
};

static struct ibv_pd *pd;
static int line; /* to the other process */
static pid_t writer;
static _Alignas(PAGE_ALIGNMENT) uint8_t source[SIZE];

#define SAY(value)  REQUIRE(write(line, &(value), sizeof(value)) == sizeof(value))
#define HEAR(value) (read(line, &(value), sizeof(value)) == sizeof(value))

static bool is_all(const uint8_t *bytes, size_t length, uint8_t value)
{
    return !length || (bytes[0] == value && memcmp(bytes, bytes + 1, length - 1) == 0);
}

static uint8_t *map(int flags, size_t length)
{
    uint8_t *bytes = mmap(NULL, length, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);

    REQUIRE(bytes != MAP_FAILED);
    return memset(bytes, BEFORE, length);
}

static struct ibv_mr *register_memory(void *bytes, size_t length)
{
    struct ibv_mr *mr = ibv_reg_mr(pd, bytes, length, WRITABLE);

    REQUIRE(mr);
    return mr;
}

static struct loopback connect_ends(void)
{
    pd = open_pd();

    struct loopback end = loopback_create(pd);
    uint32_t peer;

    SAY(end.qp->qp_num);
    REQUIRE(HEAR(peer));
    connect_qp(end.qp, peer);
    return end;
}

static void stop_and_then_go_on(int signal)
{
    (void)signal;
    raise(SIGSTOP);
    mprotect(source, SIZE, PROT_READ | PROT_WRITE); /* NOLINT(bugprone-signal-handler) */
}

static void serve_orders(void)
{
    struct loopback end = connect_ends();
    struct ibv_sge sge = {(uintptr_t)source, 0, register_memory(source, SIZE)->lkey};
    struct ibv_send_wr *bad, wr = {.sg_list = &sge,
                                   .num_sge = 1,
                                   .opcode = IBV_WR_RDMA_WRITE,
                                   .send_flags = IBV_SEND_SIGNALED};
    struct ibv_wc wc;

    for (struct order order; HEAR(order);) {
        memset(source, order.value, order.length);
        if (order.stops_halfway) {
            /* A fault in its source stops the writer in its memcpy, if softhca does not expect it.
             */
            signal(SIGSEGV, stop_and_then_go_on);
            REQUIRE(syscall(SYS_mprotect, source + SIZE / 2, PAGE_ALIGNMENT, PROT_NONE) == 0);
        }
        sge.length = order.length;
        wr.wr.rdma.remote_addr = order.address;
        wr.wr.rdma.rkey = order.rkey;
        REQUIRE(ibv_post_send(end.qp, &wr, &bad) == 0);
        while (ibv_poll_cq(end.cq, 1, &wc) == 0)
            continue;
        SAY(wc.status);
    }
}

static enum ibv_wc_status outcome(void)
{
    enum ibv_wc_status status;

    REQUIRE(HEAR(status));
    return status;
}

static void fill(const struct ibv_mr *mr, uint8_t value)
{
    struct order order = {(uintptr_t)mr->addr, mr->rkey, mr->length, value, false};

    SAY(order);
    REQUIRE(outcome() == IBV_WC_SUCCESS && is_all(mr->addr, mr->length, value));
}

static void start_writer(void)
{
    static uint8_t byte;
    int ends[2];

    REQUIRE(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0 && (writer = fork()) >= 0);
    line = ends[!writer];
    close(ends[!!writer]);
    if (!writer) {
        serve_orders();
        _exit(0);
    }
    connect_ends();

    /* A connection starts with packets, and copies directly once the two ends have met. */
    struct ibv_mr *mr = register_memory(&byte, 1);

    for (int i = 0; i < 100; i++) {
        fill(mr, i);
        usleep(2000);
    }
}

/* `bytes` has SIZE bytes of BEFORE, of which the region leaves `margin` out at each end. */
static void use(uint8_t *bytes, size_t margin)
{
    size_t length = SIZE - 2 * margin;
    struct ibv_mr *mr = register_memory(bytes + margin, length);

    REQUIRE(is_all(bytes, SIZE, BEFORE));
    fill(mr, 1);
    fill(mr, 2);
    REQUIRE(ibv_dereg_mr(mr) == 0);
    REQUIRE(is_all(bytes + margin, length, 2));
    REQUIRE(is_all(bytes, margin, BEFORE) && is_all(bytes + margin + length, margin, BEFORE));
}

/* Only private memory reads as zeroes after this. */
static bool is_private(uint8_t *bytes, size_t length)
{
    return madvise(bytes, length, MADV_DONTNEED) == 0 && is_all(bytes, length, 0);
}

static void heap(void)
{
    uint8_t *bytes = malloc(SIZE);

    REQUIRE(bytes);
    use(memset(bytes, BEFORE, SIZE), 0);
    free(bytes);
}

static void partial_pages(void)
{
    uint8_t *bytes = map(MAP_PRIVATE, SIZE);

    use(bytes, 1234);
    REQUIRE(is_private(bytes, SIZE));
}

static void *use_own_stack(void *unused)
{
    uint8_t bytes[SIZE];

    use(memset(bytes, BEFORE, SIZE), 0);
    return unused;
}

static void stack(void)
{
    pthread_t thread;

    use_own_stack(NULL);
    REQUIRE(pthread_create(&thread, NULL, use_own_stack, NULL) == 0);
    REQUIRE(pthread_join(thread, NULL) == 0);
}

static void transparent_huge_pages(void)
{
    size_t huge = 2 << 20;
    uint8_t *bytes = aligned_alloc(huge, huge);

    REQUIRE(bytes);
    madvise(bytes, huge, MADV_HUGEPAGE);
    use(memset(bytes, BEFORE, huge), 0);
    REQUIRE(is_all(bytes + SIZE, huge - SIZE, BEFORE));
    free(bytes);
}

static void huge_pages(void)
{
    use(map(MAP_PRIVATE | MAP_HUGETLB, 2 << 20), 0);
}

static void already_shared(void)
{
    uint8_t *bytes = map(MAP_SHARED, SIZE), *alias = mremap(bytes, 0, SIZE, MREMAP_MAYMOVE);

    REQUIRE(alias != MAP_FAILED);
    use(bytes, 0);
    REQUIRE(is_all(alias, SIZE, 2));
}

static void overlapping(void)
{
    uint8_t *bytes = map(MAP_PRIVATE, 2 * SIZE);
    struct ibv_mr *low = register_memory(bytes, SIZE),
                  *high = register_memory(bytes + SIZE / 2, SIZE);

    fill(low, 1);
    fill(high, 2);
    REQUIRE(ibv_dereg_mr(low) == 0);
    REQUIRE(is_all(bytes, SIZE / 2, 1) && is_private(bytes, SIZE / 2));
    fill(high, 3);
    REQUIRE(ibv_dereg_mr(high) == 0);
    REQUIRE(is_all(bytes + SIZE / 2, SIZE, 3) && is_private(bytes, 2 * SIZE));
}

static void await_success(pid_t child)
{
    int status;

    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

static void forking(void)
{
    uint8_t *bytes = map(MAP_PRIVATE, SIZE);
    struct ibv_mr *mr = register_memory(bytes, SIZE);
    int go[2];

    fill(mr, 1);
    REQUIRE(pipe(go) == 0);

    pid_t child = fork();

    if (child == 0) {
        REQUIRE(read(go[0], &(char){0}, 1) == 1 && is_all(bytes, SIZE, 1));
        memset(bytes, 3, SIZE);
        _exit(0);
    }
    fill(mr, 2);
    REQUIRE(write(go[1], "", 1) == 1);
    await_success(child);
    REQUIRE(is_all(bytes, SIZE, 2));
    fill(mr, 4);
}

/* Registration caches deregister only after the memory has moved or gone. */
static void moved_and_unmapped(void)
{
    uint8_t *bytes = map(MAP_PRIVATE, SIZE), *elsewhere = map(MAP_PRIVATE, SIZE);
    struct ibv_mr *mr = register_memory(bytes, SIZE);

    fill(mr, 1);
    REQUIRE(mremap(bytes, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere) == elsewhere);
    REQUIRE(mmap(bytes, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
                 0) == bytes);
    use(memset(bytes, BEFORE, SIZE), 0);
    REQUIRE(ibv_dereg_mr(mr) == 0);
    REQUIRE(is_all(bytes, SIZE, 2) && is_all(elsewhere, SIZE, 1) && is_private(elsewhere, SIZE));
}

static void stopped_peer(void)
{
    uint8_t *bytes = map(MAP_PRIVATE, SIZE);
    struct ibv_mr *mr = register_memory(bytes, SIZE), *other = register_memory(bytes, SIZE);
    struct order order = {(uintptr_t)bytes, mr->rkey, SIZE, 1, true};
    int status;

    SAY(order);
    REQUIRE(waitpid(writer, &status, WUNTRACED) == writer && WIFSTOPPED(status));
    REQUIRE(!is_all(bytes, SIZE, BEFORE));

    /* Neither a region that stays nor one registered anew may let the rest of the copy in. */
    REQUIRE(ibv_dereg_mr(mr) == 0);
    mr = register_memory(memset(bytes, 2, SIZE), SIZE);
    REQUIRE(kill(writer, SIGCONT) == 0);
    REQUIRE(outcome() == IBV_WC_REM_ACCESS_ERR && is_all(bytes, SIZE, 2));
    REQUIRE(ibv_dereg_mr(mr) == 0 && ibv_dereg_mr(other) == 0);
}

int main(int argc, char **argv)
{
    static const struct named_case cases[] = {
        {"heap", heap},
        {"partial-pages", partial_pages},
        {"stack", stack},
        {"transparent-huge-pages", transparent_huge_pages},
        {"huge-pages", huge_pages},
        {"already-shared", already_shared},
        {"overlapping", overlapping},
        {"fork", forking},
        {"moved-and-unmapped", moved_and_unmapped},
        {"stopped-peer", stopped_peer},
        {0},
    };

    start_writer();
    run_named_case(argc, argv, cases);
    close(line);
    await_success(writer);
    return 0;
}
