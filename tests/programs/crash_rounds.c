/*
 * crash_rounds ROUNDS [THREADS]: eight workers move checked data between each other, and keep
 * deregistering and destroying, while their parent kills, stops and continues them at random
 * moments. With several threads, a worker makes some QPs on a common shard, from where they may
 * move.
 */
#include "base/random.h"
#include "loopback.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { WORKERS = 8, MOST_THREADS = 3, PART_SIZE = 96 << 10, POISON = 0xff, PATIENCE_SECONDS = 60 };
enum part { SOURCE, READ_BACK, TARGET, RECEIVED, PARTS };
enum { MEMORY_SIZE = PARTS * PART_SIZE };

/* One worker's end of a connection. It sets the id to 0 before it destroys that. */
struct offer {
    _Atomic uint64_t id, partner, address;
    _Atomic uint32_t qpn, key;
    atomic_uint exchanges;
};

static struct board {
    _Atomic uint64_t last_id;
    atomic_uint passes[WORKERS][MOST_THREADS];
    atomic_bool is_dying[WORKERS];
    struct offer offers[WORKERS][WORKERS];
} * board;

struct link {
    int peer;
    struct offer *ours, *theirs;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    uint8_t *memory, *retired; /* what is retired holds poison, until it is used again */
    uint64_t address;
    uint32_t key, length, seed;
    bool is_busy, has_failed;
};

static __thread struct random dice;
static int thread_count = 1;
static uint8_t noise[2 * PART_SIZE];

static uint8_t *part_of(const struct link *link, enum part part)
{
    return link->memory + part * PART_SIZE;
}

static void post_receive(const struct link *link)
{
    struct ibv_sge sge = {(uintptr_t)part_of(link, RECEIVED), PART_SIZE, link->mr->lkey};
    struct ibv_recv_wr *bad, receive = {.wr_id = RECEIVED, .sg_list = &sge, .num_sge = 1};

    REQUIRE(ibv_post_recv(link->qp, &receive, &bad) == 0);
}

static struct ibv_pd *pd, *common_pd;

static void open_link(struct link *link)
{
    link->cq = ibv_create_cq(pd->context, 8, NULL, NULL, 0);
    link->mr = ibv_reg_mr(pd, link->memory, MEMORY_SIZE, WRITABLE | IBV_ACCESS_REMOTE_READ);
    REQUIRE(link->cq && link->mr);
    link->qp = ibv_create_qp(random_below(&dice, 2) ? pd : common_pd,
                             &(struct ibv_qp_init_attr){.send_cq = link->cq,
                                                        .recv_cq = link->cq,
                                                        .cap = {3, 1, 1, 1, 0},
                                                        .qp_type = IBV_QPT_RC});
    REQUIRE(link->qp);
    link->is_busy = link->has_failed = false;
    link->ours->partner = 0;
    link->ours->qpn = link->qp->qp_num;
    link->ours->key = link->mr->rkey;
    link->ours->address = (uintptr_t)part_of(link, TARGET);
    link->ours->id = ++board->last_id;
}

/* Either call alone must end all access to the memory. */
static void close_link(struct link *link)
{
    bool region_goes_first = random_below(&dice, 2);
    uint8_t *next = link->retired;

    link->ours->id = 0;
    REQUIRE((region_goes_first ? ibv_dereg_mr(link->mr) : ibv_destroy_qp(link->qp)) == 0);
    memset(link->memory, POISON, MEMORY_SIZE);
    REQUIRE((region_goes_first ? ibv_destroy_qp(link->qp) : ibv_dereg_mr(link->mr)) == 0);
    REQUIRE(ibv_destroy_cq(link->cq) == 0);
    REQUIRE(next[0] == POISON && memcmp(next, next + 1, MEMORY_SIZE - 1) == 0);
    link->retired = link->memory;
    link->memory = next;
    link->qp = NULL;
}

static void try_to_connect(struct link *link)
{
    uint64_t id = link->theirs->id, partner = link->theirs->partner;
    uint32_t qpn = link->theirs->qpn;

    link->address = link->theirs->address;
    link->key = link->theirs->key;
    if (!id || id != link->theirs->id || (partner && partner != link->ours->id))
        return;
    connect_qp_with(link->qp, qpn,
                    (struct ibv_qp_attr){.qp_access_flags = WRITABLE | IBV_ACCESS_REMOTE_READ,
                                         .max_dest_rd_atomic = 1,
                                         .min_rnr_timer = 14,
                                         .rnr_retry = 7,
                                         .timeout = 9});
    post_receive(link);
    link->ours->partner = id;
}

/* Writes some noise, reads it back, and sends it too. */
static void start_exchange(struct link *link)
{
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                                 IBV_WR_SEND_WITH_IMM};

    link->length = 1 + random_below(&dice, random_below(&dice, 4) ? PART_SIZE : 100);
    link->seed = random_below(&dice, PART_SIZE);
    link->is_busy = true;
    memcpy(part_of(link, SOURCE), noise + link->seed, link->length);
    for (size_t i = 0; i < ARRAY_SIZE(opcodes); i++) {
        uint8_t *buffer = part_of(link, opcodes[i] == IBV_WR_RDMA_READ ? READ_BACK : SOURCE);
        struct ibv_sge sge = {(uintptr_t)buffer, link->length, link->mr->lkey};
        struct ibv_send_wr *bad, request = {.sg_list = &sge,
                                            .num_sge = 1,
                                            .opcode = opcodes[i],
                                            .send_flags = i ? IBV_SEND_SIGNALED : 0,
                                            .imm_data = link->seed,
                                            .wr.rdma = {link->address, link->key}};

        REQUIRE(ibv_post_send(link->qp, &request, &bad) == 0);
    }
}

static void check_completion(struct link *link, const struct ibv_wc *done)
{
    if (done->status != IBV_WC_SUCCESS) {
        bool peer_is_gone = board->is_dying[link->peer] || link->theirs->id != link->ours->partner;

        if (!peer_is_gone)
            fprintf(stderr, "a sound connection: %s\n", ibv_wc_status_str(done->status));
        REQUIRE(peer_is_gone);
        link->has_failed = true;
    } else if (done->wr_id == RECEIVED) {
        REQUIRE(memcmp(part_of(link, RECEIVED), noise + done->imm_data, done->byte_len) == 0);
        post_receive(link);
    } else if (done->opcode == IBV_WC_RDMA_READ) {
        REQUIRE(memcmp(part_of(link, READ_BACK), noise + link->seed, link->length) == 0);
    } else {
        link->is_busy = false;
        link->ours->exchanges++;
    }
}

static void tend(struct link *link)
{
    struct ibv_wc done;

    if (!link->qp)
        open_link(link);
    if (!link->ours->partner) {
        try_to_connect(link);
        return;
    }
    while (ibv_poll_cq(link->cq, 1, &done) > 0)
        check_completion(link, &done);

    /* A request to a peer that is gone is waited for, since it must fail rather than hang. */
    bool peer_is_gone = link->theirs->id != link->ours->partner;

    if (link->has_failed || (peer_is_gone && !link->is_busy)) {
        close_link(link);
    } else if (!link->is_busy && link->theirs->partner == link->ours->id) {
        start_exchange(link);
        if (!random_below(&dice, 16))
            close_link(link);
    }
}

static uint8_t *poisoned_memory(void)
{
    uint8_t *memory = malloc(MEMORY_SIZE);

    REQUIRE(memory);
    return memset(memory, POISON, MEMORY_SIZE);
}

static struct link links[WORKERS];
static int own_number;

/* A thread tends every so many links, from `first` on. */
static void *tend_links(void *first)
{
    int thread = (int)((struct link *)first - links);

    dice.state += thread ? (uint64_t)getpid() << thread : 0;
    for (;; board->passes[own_number][thread]++) {
        for (int other = thread; other < WORKERS; other += thread_count)
            if (other != own_number)
                tend(&links[other]);
        usleep(random_below(&dice, 300));
    }
    return NULL;
}

static pid_t start_worker(int self)
{
    uint64_t seed = random_next(&dice);
    pid_t child = fork();

    REQUIRE(child >= 0);
    if (child)
        return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dice.state = seed;
    own_number = self;
    common_pd = pd = open_pd();
    if (thread_count > 1) {
        struct ibv_td *td = ibv_alloc_td(pd->context, &(struct ibv_td_init_attr){0});

        common_pd = ibv_alloc_parent_domain(
            pd->context, &(struct ibv_parent_domain_init_attr){.pd = pd, .td = td});
        REQUIRE(td && common_pd);
    }
    for (int other = 0; other < WORKERS; other++)
        links[other] = (struct link){.peer = other,
                                     .ours = &board->offers[self][other],
                                     .theirs = &board->offers[other][self],
                                     .memory = poisoned_memory(),
                                     .retired = poisoned_memory()};
    for (int thread = 1; thread < thread_count; thread++)
        REQUIRE(!pthread_create(&(pthread_t){0}, NULL, tend_links, &links[thread]));
    tend_links(links);
    abort();
}

/* Waits a little, and fails if a worker has ended or if the wait began too long ago. */
static void be_patient(time_t since, const char *awaited)
{
    bool is_overdue = time(NULL) - since > PATIENCE_SECONDS;

    REQUIRE(waitpid(-1, NULL, WNOHANG) == 0);
    if (is_overdue)
        fprintf(stderr, "waited in vain for %s\n", awaited);
    REQUIRE(!is_overdue);
    usleep(500);
}

static void await_growth(const atomic_uint *counter, unsigned before, const char *awaited)
{
    for (time_t since = time(NULL); *counter == before;)
        be_patient(since, awaited);
}

static int count_ring_mappings(pid_t process)
{
    char line[512];
    int count = 0;

    snprintf(line, sizeof(line), "/proc/%d/maps", process);

    FILE *maps = fopen(line, "r");

    REQUIRE(maps);
    while (fgets(line, sizeof(line), maps))
        count += strstr(line, "softhca-rings") != NULL;
    fclose(maps);
    return count;
}

static pid_t workers[WORKERS];
static bool is_stopped[WORKERS];

static void play_round(void)
{
    int victim = (int)random_below(&dice, WORKERS);
    int thread = (int)random_below(&dice, thread_count);
    unsigned passes[WORKERS];

    usleep(random_below(&dice, 5000));
    if (!random_below(&dice, 3)) {
        board->is_dying[victim] = true;
        REQUIRE(kill(workers[victim], SIGKILL) == 0 && waitpid(workers[victim], NULL, 0) > 0);
        for (int other = 0; other < WORKERS; other++)
            board->offers[victim][other].id = 0;
        board->is_dying[victim] = false;
        workers[victim] = start_worker(victim);
        is_stopped[victim] = false;
    } else {
        is_stopped[victim] = !is_stopped[victim];
        REQUIRE(kill(workers[victim], is_stopped[victim] ? SIGSTOP : SIGCONT) == 0);
    }
    for (int i = 0; i < WORKERS; i++)
        passes[i] = board->passes[i][thread];
    for (int i = 0; i < WORKERS; i++)
        if (!is_stopped[i] && i != victim)
            await_growth(&board->passes[i][thread], passes[i], "a survivor's calls to return");
}

static void check_recovery(void)
{
    unsigned exchanges[WORKERS][WORKERS];

    for (int i = 0; i < WORKERS; i++) {
        for (int other = 0; other < WORKERS; other++)
            exchanges[i][other] = board->offers[i][other].exchanges;
        REQUIRE(kill(workers[i], SIGCONT) == 0);
        is_stopped[i] = false;
    }
    for (int i = 0; i < WORKERS; i++) {
        for (int other = 0; other < WORKERS; other++)
            if (other != i)
                await_growth(&board->offers[i][other].exchanges, exchanges[i][other], "traffic");
        /* Two that met each other at the same moment have two pairs of rings. */
        for (time_t since = time(NULL);
             thread_count == 1 && count_ring_mappings(workers[i]) > 2 * (WORKERS - 1);)
            be_patient(since, "the rings of the dead to be unmapped");
    }
}

int main(int argc, char **argv)
{
    thread_count = argc == 3 ? (int)strtol(argv[2], NULL, 10) : 1;
    REQUIRE(argc >= 2 && thread_count >= 1 && thread_count <= MOST_THREADS);
    board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(board != MAP_FAILED);
    dice.state = getpid();
    for (size_t i = 0; i < sizeof(noise); i++)
        noise[i] = random_below(&dice, POISON);
    for (int i = 0; i < WORKERS; i++)
        workers[i] = start_worker(i);
    for (long rounds = strtol(argv[1], NULL, 10); rounds > 0; rounds--) {
        play_round();
        if (rounds % 25 == 1)
            check_recovery();
    }
    return 0; /* the workers end with us */
}
