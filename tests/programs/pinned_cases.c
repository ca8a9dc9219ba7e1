/*
 * pinned_cases CASE: the program gives registered memory up in one way. Then a peer, and the
 * program itself, use the region on every way that data takes.
 */
#include "cases.h"
#include "duo.h"

#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/shm.h>
#include <sys/syscall.h>

enum { BLOCK = 1 << 20, SMALL = 24, OLD = 'o', NEW = 'n', FOREIGN = 'f' };

/* What the peer is to do: with its buffer full of `fill`, and expecting it full of `expected`. */
struct order {
    enum ibv_wr_opcode opcode;
    bool receives, repeats;
    uint32_t length, rkey;
    uint64_t address;
    uint8_t fill, expected;
};

static struct end end;
static struct child peer;
static struct ibv_mr *region;

static void carry_out(const struct order *order)
{
    memset(end.buffer, order->fill, order->length);
    end.peer.address = order->address;
    end.peer.rkey = order->rkey;

    struct request request = make_request(&end, order->opcode, order->length);

    if (order->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        request.wr.wr.atomic.compare_add = 0x0101010101010101;
    REQUIRE(!(order->receives ? post_receive(&end, order->length) : post(&end, request)));
    expect_success(&end);
    REQUIRE(is_all(end.buffer, order->length, order->expected));
}

static void obey(int line)
{
    open_end(&end, IBV_QPT_RC, false);
    meet(line, &end);
    for (struct order order;; wake(line)) {
        hear(line, &order, sizeof(order));
        do
            carry_out(&order);
        while (order.repeats && recv(line, &(char){0}, 1, MSG_DONTWAIT) < 0);
    }
}

static void start_order(enum ibv_wr_opcode opcode, void *address, uint32_t length, uint8_t value,
                        bool repeats)
{
    bool fetches = opcode == IBV_WR_RDMA_READ || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    struct order order = {
        opcode, false, repeats, length, region->rkey, (uintptr_t)address, fetches ? 0 : value,
        value};

    tell(peer.line, &order, sizeof(order));
}

static void peer_does(enum ibv_wr_opcode opcode, void *address, uint32_t length, uint8_t value)
{
    start_order(opcode, address, length, value, false);
    await(peer.line);
}

static void receive_into(void *address, uint32_t length, uint8_t value)
{
    struct ibv_sge sge = {(uintptr_t)address, length, region->lkey};
    struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;

    REQUIRE(!ibv_post_recv(end.qp, &wr, &bad));
    peer_does(IBV_WR_SEND, NULL, length, value);
    expect_success(&end);
}

static void post_from(enum ibv_wr_opcode opcode, void *address, uint32_t length)
{
    struct request request = make_request(&end, opcode, length);

    request.sge = (struct ibv_sge){(uintptr_t)address, length, region->lkey};
    REQUIRE(!post(&end, request));
    expect_success(&end);
}

static void send_from(void *address, uint32_t length, uint8_t expected)
{
    tell(peer.line, &(struct order){.receives = true, .length = length, .expected = expected},
         sizeof(struct order));
    post_from(IBV_WR_SEND, address, length);
    await(peer.line);
}

/* The region's bytes at `address` hold `value` at first, and NEW in the end. */
static void use_every_way(uint8_t *address, uint8_t value)
{
    for (uint32_t length = BUFFER_SIZE; length; length = length == SMALL ? 0 : SMALL) {
        peer_does(IBV_WR_RDMA_READ, address, length, value);
        peer_does(IBV_WR_RDMA_WRITE, address, length, 1);
        send_from(address, length, 1);
        receive_into(address, length, 2);
        peer_does(IBV_WR_ATOMIC_FETCH_AND_ADD, address, 8, 2);
        peer_does(IBV_WR_RDMA_READ, address, 8, 3);
        peer_does(IBV_WR_RDMA_WRITE, address, length, NEW);
        post_from(IBV_WR_RDMA_READ, address, length); /* the peer's buffer is full of NEW too */
        peer_does(IBV_WR_RDMA_READ, address, length, NEW);
        value = NEW;
    }
}

static uint8_t *map(void *address, size_t size, int flags)
{
    void *bytes = mmap(address, size, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);

    REQUIRE(bytes != MAP_FAILED && (!address || bytes == address));
    return bytes;
}

static uint8_t *pin(void *block, size_t size)
{
    REQUIRE(block);
    memset(block, OLD, size);
    REQUIRE((region = ibv_reg_mr(end.pd, block, size, ALL_RIGHTS | IBV_ACCESS_MW_BIND)));
    return region->addr;
}

static uint8_t *pin_mapping(int flags)
{
    return pin(map(NULL, BLOCK, flags), BLOCK);
}

/* The registered addresses hold other memory now. The region must leave it alone. */
static void expect_apart(size_t offset)
{
    volatile uint8_t *block = region->addr;
    uint8_t *foreign = memset((uint8_t *)block + offset, FOREIGN, BUFFER_SIZE);

    use_every_way(foreign, OLD);
    REQUIRE(is_all(foreign, BUFFER_SIZE, FOREIGN));
}

/* The program still has the pages that were registered at `offset`, at `view`. */
static void expect_together(size_t offset, uint8_t *view)
{
    use_every_way((uint8_t *)region->addr + offset, OLD);
    REQUIRE(is_all(view, BUFFER_SIZE, NEW));
}

static void unmapped(void)
{
    uint8_t *block = pin_mapping(MAP_PRIVATE);

    REQUIRE(!munmap(block, BLOCK));
    use_every_way(block + BLOCK / 2, OLD);
}

static void partly_unmapped(void)
{
    uint8_t *block = pin_mapping(MAP_PRIVATE), *hole = block + BUFFER_SIZE / 4;

    REQUIRE(!munmap(hole, BUFFER_SIZE / 2));
    memset(map(hole, BUFFER_SIZE / 2, MAP_PRIVATE | MAP_FIXED), FOREIGN, BUFFER_SIZE / 2);
    use_every_way(block, OLD);
    REQUIRE(is_all(block, BUFFER_SIZE / 4, NEW) && is_all(hole, BUFFER_SIZE / 2, FOREIGN));
    REQUIRE(is_all(hole + BUFFER_SIZE / 2, BUFFER_SIZE / 4, NEW));
}

static void mapped_over(void)
{
    map(pin_mapping(MAP_PRIVATE), BLOCK, MAP_PRIVATE | MAP_FIXED);
    expect_apart(0);
}

/* The program takes a hole that it has made for its own, so no pages may be kept there. */
static void unmapped_in_turn(void)
{
    enum { SIZE = 16 * BLOCK + 4096 * 16 }; /* larger than any earlier hole */
    uint8_t *whole = map(NULL, 2 * SIZE, MAP_PRIVATE), *block = pin(whole, SIZE);

    REQUIRE(!munmap(whole + SIZE, SIZE) && !munmap(block, SIZE));
    memset(map(whole, 2 * SIZE, MAP_PRIVATE | MAP_FIXED_NOREPLACE), FOREIGN, 2 * SIZE);
    expect_apart(0);
    REQUIRE(is_all(whole, 2 * SIZE, FOREIGN));
}

static void unmapped_with_a_hole(void)
{
    enum { SIZE = 16 * BLOCK + 4096 * 16 };
    uint8_t *whole = map(NULL, 2 * SIZE, MAP_PRIVATE), *block = pin(whole, SIZE);

    REQUIRE(!munmap(whole + SIZE, SIZE) && !munmap(whole, 2 * SIZE));
    use_every_way(block, OLD);
}

static void mapping_fails(void)
{
    uint8_t *block = pin_mapping(MAP_PRIVATE);

    REQUIRE(mmap(block, BLOCK, PROT_READ, MAP_PRIVATE | MAP_FIXED, 1 << 20, 0) == MAP_FAILED);
    REQUIRE(errno == EBADF && is_all(block, BLOCK, OLD));
    expect_together(0, block);
}

static void remapped(void)
{
    uint8_t *block = pin(map(NULL, BLOCK, MAP_PRIVATE) + 64, BLOCK - 128) - 64;
    uint8_t *target = map(NULL, 2 * BLOCK, MAP_PRIVATE);

    REQUIRE(mremap(block, BLOCK, 2 * BLOCK, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target);
    memset(map(block, BLOCK, MAP_PRIVATE | MAP_FIXED), FOREIGN, BLOCK);
    expect_together(0, target + 64);
    REQUIRE(is_all(block, BLOCK, FOREIGN) && !munmap(target, 2 * BLOCK));
    use_every_way(block + 64, NEW);
}

static void remapped_over(void)
{
    uint8_t *block = pin_mapping(MAP_PRIVATE), *other = map(NULL, BLOCK, MAP_PRIVATE);

    REQUIRE(mremap(other, BLOCK, BLOCK, MREMAP_MAYMOVE | MREMAP_FIXED, block) == block);
    expect_apart(0);
}

static void shrunk(void)
{
    uint8_t *block = pin_mapping(MAP_PRIVATE);

    REQUIRE(mremap(block, BLOCK, BLOCK / 2, 0) == block);
    map(block + BLOCK / 2, BLOCK / 2, MAP_PRIVATE | MAP_FIXED);
    expect_apart(BLOCK / 2);
    expect_together(0, block);
}

static void dropped(void)
{
    uint8_t *block = pin_mapping(MAP_PRIVATE);

    REQUIRE(!madvise(block, BLOCK, MADV_DONTNEED) && is_all(block, BLOCK, 0));
    expect_apart(0);
}

static void dropped_but_shared(void)
{
    uint8_t *block = pin_mapping(MAP_SHARED);

    REQUIRE(!madvise(block, BLOCK, MADV_DONTNEED));
    expect_together(0, block);
}

static void removed(void)
{
    REQUIRE(!madvise(pin_mapping(MAP_SHARED), BLOCK, MADV_REMOVE));
    expect_apart(0);
}

static void detached(void)
{
    int segment = shmget(IPC_PRIVATE, BLOCK, 0600);
    uint8_t *block = shmat(segment, NULL, 0), *other = shmat(segment, NULL, 0);

    REQUIRE(segment >= 0 && !shmctl(segment, IPC_RMID, NULL) && !shmdt(pin(block, BLOCK)));
    memset(map(block, BLOCK, MAP_PRIVATE | MAP_FIXED), FOREIGN, BLOCK);
    expect_together(0, other);
    REQUIRE(is_all(block, BLOCK, FOREIGN));
}

static void protected(void)
{
    uint8_t *block = pin_mapping(MAP_PRIVATE);
    int ends[2];

    REQUIRE(!mprotect(block, BLOCK, PROT_READ));
    expect_together(0, block);
    REQUIRE(!mprotect(block, BLOCK, PROT_NONE));
    use_every_way(block + BLOCK / 2, OLD);
    REQUIRE(!pipe(ends) && write(ends[1], block + BLOCK / 2, 1) < 0 && errno == EFAULT);
    REQUIRE(!mprotect(block, BLOCK, PROT_READ | PROT_WRITE));
    REQUIRE(is_all(block + BLOCK / 2, BUFFER_SIZE, NEW));
    expect_together(BLOCK / 4, block + BLOCK / 4);
}

static void overlapping_regions_and_a_window(void)
{
    uint8_t *block = pin_mapping(MAP_PRIVATE), *middle = block + BLOCK / 2;
    struct ibv_mr *whole = region, *part = ibv_reg_mr(end.pd, middle, BUFFER_SIZE, ALL_RIGHTS);
    struct ibv_mw *window = ibv_alloc_mw(end.pd, IBV_MW_TYPE_1);
    struct ibv_mw_bind bind = {
        .send_flags = IBV_SEND_SIGNALED,
        .bind_info = {whole, (uintptr_t)middle, BUFFER_SIZE, IBV_ACCESS_REMOTE_WRITE}};

    REQUIRE(part && window && !ibv_bind_mw(end.qp, window, &bind));
    expect_success(&end);
    memset(map(block, BLOCK, MAP_PRIVATE | MAP_FIXED), FOREIGN, BLOCK);
    region = &(struct ibv_mr){.rkey = window->rkey};
    peer_does(IBV_WR_RDMA_WRITE, middle, BUFFER_SIZE, 7);
    REQUIRE(!ibv_dealloc_mw(window) && !ibv_dereg_mr(whole));
    region = part;
    use_every_way(middle, 7);
    REQUIRE(is_all(block, BLOCK, FOREIGN));
}

static long mapped_pages(void)
{
    char text[64] = "";
    FILE *file = fopen("/proc/self/statm", "r");

    REQUIRE(file && fgets(text, sizeof(text), file) && !fclose(file));
    return strtol(text, NULL, 10);
}

static void deregistered(void)
{
    long before = 0;

    for (int round = 0; round < 64; round++) {
        REQUIRE(!munmap(pin_mapping(MAP_PRIVATE), BLOCK) && !ibv_dereg_mr(region));
        before = round == 8 ? mapped_pages() : before;
    }
    REQUIRE(mapped_pages() - before < BLOCK / getpagesize());
}

/* Such a child runs no fork handler. */
static void unmapped_in_a_bare_child(void)
{
    uint8_t *block = pin_mapping(MAP_PRIVATE);
    pid_t child = (pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    int status;

    if (!child)
        _exit(munmap(block, BLOCK));
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    use_every_way(block, OLD);
}

/* The peer never pauses, so some of its requests meet the change itself. */
static void under_fire(void)
{
    for (int round = 0; round < 60; round++) {
        uint8_t *block = pin_mapping(MAP_PRIVATE);
        bool writes = round % 2;

        start_order(writes ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, block,
                    round % 4 < 2 ? BUFFER_SIZE : SMALL, OLD, true);
        usleep(500);
        if (round % 3)
            REQUIRE(!madvise(block, BLOCK, MADV_DONTNEED));
        else
            map(block, BLOCK, MAP_PRIVATE | MAP_FIXED);
        memset(block, FOREIGN, BUFFER_SIZE);
        usleep(500);
        in_step(peer.line);
        REQUIRE(is_all(block, BUFFER_SIZE, FOREIGN) && !ibv_dereg_mr(region) &&
                !munmap(block, BLOCK));
    }
}

/* With any allocator, the key works; and a later block is safe, since this one goes to the kernel.
 */
static void freed(void)
{
    enum { SIZE = 40 * BLOCK };
    uint8_t *block = pin(malloc(SIZE), SIZE), *later[4];

    free(region->addr);
    for (int i = 0; i < 4; i++)
        memset((later[i] = malloc(SIZE)), FOREIGN, SIZE);
    use_every_way(block + BLOCK, OLD);
    peer_does(IBV_WR_RDMA_WRITE, block, BUFFER_SIZE, NEW);
    peer_does(IBV_WR_RDMA_WRITE, block + SIZE - BUFFER_SIZE, BUFFER_SIZE, NEW);
    for (int i = 0; i < 4; i++) {
        REQUIRE(is_all(later[i], SIZE, FOREIGN));
        free(later[i]);
    }
}

static void reallocated(void)
{
    enum { SIZE = 40 * BLOCK };
    uint8_t *larger = realloc(pin(malloc(SIZE), SIZE), 4 * (size_t)SIZE);

    REQUIRE(larger && is_all(larger, SIZE, OLD));
    expect_together(BLOCK, larger + BLOCK);

    uint8_t *smaller = realloc(larger, SIZE / 2);

    REQUIRE(smaller);
    use_every_way((uint8_t *)region->addr + SIZE - BLOCK, OLD);
    free(smaller);
    use_every_way((uint8_t *)region->addr + BLOCK, NEW);
}

#ifdef __GLIBC__

/* Once it is freed, it takes what registering allocates. */
static void *make_fenced_hole(void)
{
    static void *volatile hole, *volatile fence;

    REQUIRE((hole = malloc(BLOCK / 16)) && (fence = malloc(BLOCK / 16)));
    return hole;
}

/* A block at the top of the heap. */
static uint8_t *pin_on_heap(void)
{
    void *hole = make_fenced_hole();

    REQUIRE(mallopt(M_MMAP_THRESHOLD, 8 * BLOCK) && mallopt(M_TRIM_THRESHOLD, BLOCK / 8));

    uint8_t *block = malloc(BLOCK);

    free(hole);
    return pin(block, BLOCK);
}

static void expect_apart_from_next_block(void)
{
    uint8_t *next = malloc(BLOCK);

    REQUIRE(next == region->addr);
    expect_apart(BLOCK / 2);
}

static void trimmed(void)
{
    free(pin_on_heap());
    expect_apart_from_next_block();
}

static void trimmed_later(void)
{
    uint8_t *block = pin_on_heap(), *volatile above = malloc(BLOCK);

    free(block);
    free(above);
    expect_apart_from_next_block();
}

static void trimmed_on_request(void)
{
    uint8_t *block = pin_on_heap(), *volatile above = malloc(BLOCK);

    free(block);
    REQUIRE(above && malloc_trim(0));
    expect_apart_from_next_block();
}

static void *trim_arena(void *unused)
{
    trimmed();
    return unused;
}

static void in_a_thread(void *(*run)(void *))
{
    pthread_t thread;

    REQUIRE(!pthread_create(&thread, NULL, run, NULL) && !pthread_join(thread, NULL));
}

static void trimmed_in_a_thread(void)
{
    in_a_thread(trim_arena);
}

/* A thread's arena grows by heaps of 64 MiB, and one free() may unmap several. */
static void *empty_arena(void *unused)
{
    enum { SIZE = 24 * BLOCK, COUNT = 6, HEAP = 64 * BLOCK };
    uint8_t *hole = make_fenced_hole(), *blocks[COUNT];

    REQUIRE(mallopt(M_MMAP_THRESHOLD, 32 * BLOCK));
    for (int i = 0; i < COUNT; i++)
        REQUIRE((blocks[i] = malloc(SIZE)));
    free(hole);

    uint8_t *block = pin(blocks[2] + BLOCK, BLOCK);

    for (int i = 0; i < COUNT; i++)
        free(blocks[i]);
    map(block - (uintptr_t)block % HEAP, HEAP, MAP_PRIVATE | MAP_FIXED_NOREPLACE);
    expect_apart(0);
    return unused;
}

static void arena_emptied(void)
{
    in_a_thread(empty_arena);
}

/* A cache keeps freed blocks registered. Other blocks beside them must stay cheap to free. */
static void *free_beside_a_region(void *unused)
{
    enum { SIZE = 6 * BLOCK };
    void *hole = make_fenced_hole();

    REQUIRE(mallopt(M_MMAP_THRESHOLD, 8 * BLOCK) && mallopt(M_TRIM_THRESHOLD, 16 * BLOCK));

    uint8_t *block = malloc(SIZE), *volatile other = malloc(BLOCK / 4);

    free(hole);
    pin(block, SIZE);
    other = realloc(other, 1000);
    free(region->addr);

    double start = seconds_on(CLOCK_THREAD_CPUTIME_ID);

    /* First one that stays in the thread's cache, just below the top; then the top itself. */
    for (int i = 0; i < 500; i++) {
        free(other);
        other = malloc(1000);
    }
    free(realloc(other, BLOCK / 4));
    for (int i = 0; i < 500; i++)
        free((other = malloc(BLOCK / 4)));
    REQUIRE(seconds_on(CLOCK_THREAD_CPUTIME_ID) - start < 0.2);

    REQUIRE(mallopt(M_TRIM_THRESHOLD, BLOCK / 8));
    free((other = malloc(BLOCK / 4)));
    REQUIRE((other = malloc(SIZE)) == region->addr);
    expect_apart(SIZE / 2);
    return unused;
}

static void freed_beside(void)
{
    free_beside_a_region(NULL);
}

static void freed_beside_in_a_thread(void)
{
    in_a_thread(free_beside_a_region);
}

/* No unmapping tells a registration cache otherwise, so it uses the old key for the next block. */
static void kept_by_the_heap(void)
{
    uint8_t *block = pin_on_heap();

    REQUIRE(mallopt(M_TRIM_THRESHOLD, 64 * BLOCK));
    free(block);
    block = malloc(BLOCK);
    REQUIRE(block == region->addr);
    expect_together(BLOCK / 2, block + BLOCK / 2);
}

static void break_lowered(void)
{
    void *hole = make_fenced_hole();

    free(hole);
    pin(sbrk(BLOCK), BLOCK);
    REQUIRE(sbrk(-BLOCK) != (void *)-1 && sbrk(BLOCK) == region->addr);
    expect_apart(BLOCK / 2);
}

#endif

static atomic_bool is_done;

static void *churn(void *seed)
{
    unsigned state = (uintptr_t)seed;

    while (!is_done) {
        size_t size = (size_t)1 << (10 + rand_r(&state) % 11);
        uint8_t *block = memset(malloc(size), FOREIGN, size);
        struct ibv_mr *mr = ibv_reg_mr(end.pd, block, size, ALL_RIGHTS);

        block = realloc(block, 2 * size);
        REQUIRE(mr && block && is_all(block, size, FOREIGN));
        free(block);
        REQUIRE(!ibv_dereg_mr(mr));
    }
    return NULL;
}

/* Threads free what they have registered, as under a registration cache, while data flows. */
static void churning(void)
{
    uint8_t *block = pin_mapping(MAP_PRIVATE);
    pthread_t threads[3];

    for (uintptr_t i = 0; i < 3; i++)
        REQUIRE(!pthread_create(&threads[i], NULL, churn, (void *)i));
    for (int round = 0; round < 20; round++)
        use_every_way(block, round ? NEW : OLD);
    usleep(300000);
    is_done = true;
    for (int i = 0; i < 3; i++)
        REQUIRE(!pthread_join(threads[i], NULL));
}

int main(int argc, char **argv)
{
    static const struct named_case cases[] = {
        CASE(unmapped),
        CASE(partly_unmapped),
        CASE(mapped_over),
        CASE(unmapped_in_turn),
        CASE(unmapped_with_a_hole),
        CASE(mapping_fails),
        CASE(remapped),
        CASE(remapped_over),
        CASE(shrunk),
        CASE(dropped),
        CASE(dropped_but_shared),
        CASE(removed),
        CASE(detached),
        CASE(protected),
        CASE(overlapping_regions_and_a_window),
        CASE(deregistered),
        CASE(unmapped_in_a_bare_child),
        CASE(under_fire),
        CASE(freed),
        CASE(reallocated),
        CASE(churning),
#ifdef __GLIBC__
        CASE(trimmed),
        CASE(trimmed_later),
        CASE(trimmed_on_request),
        CASE(trimmed_in_a_thread),
        CASE(arena_emptied),
        CASE(freed_beside),
        CASE(freed_beside_in_a_thread),
        CASE(kept_by_the_heap),
        CASE(break_lowered),
#endif
        {0},
    };

    peer = spawn(obey);
    open_end(&end, IBV_QPT_RC, false);
    meet(peer.line, &end);
    run_named_case(argc, argv, cases);
    kill_and_reap(peer);
    return 0;
}
