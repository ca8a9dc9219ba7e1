/* delegation_cases CASE: small WRITEs and READs take the ring, and a stopped target still serves.
 */
#include "cases.h"
#include "counters.h"
#include "duo.h"

#include <stdatomic.h>

enum { CELLS = 2048, CELL_SIZE = 1024, STOPS = 1000, WHILE_STOPPED = 40, PATIENCE = 100 };

/* Message N, from 1, is a WRITE of up to a cell. Its last word is N, and its other bytes N's
 * lowest. */
struct target {
    struct cell {
        uint8_t body[CELL_SIZE - sizeof(uint64_t)];
        _Atomic uint64_t number;
    } cells[CELLS];
    _Atomic uint64_t latest; /* is written over and over */
    uint8_t bulk[4 * CELL_SIZE];
};

/* Both processes map this, so that each sees what the other has done without the adapter. */
static struct {
    struct target target;
    _Atomic uint64_t taken, last;
} * common;

static bool target_polls, is_mixed;
static struct end end;
static struct child target;
static uint64_t messages, posted, completed, latest;
static uint64_t read_after[QUEUE_DEPTH]; /* what a READ in this slot must see at least; or 0 */

static uint32_t size_of(uint64_t number)
{
    return number % 3 ? sizeof(uint64_t) : number % 2 ? CELL_SIZE : 40;
}

static void take_message(uint64_t number)
{
    struct cell *cell = &common->target.cells[number % CELLS];
    size_t body = size_of(number) - sizeof(number);

    REQUIRE(atomic_exchange(&cell->number, 0) == number);
    REQUIRE(!body || is_all(cell->body + sizeof(cell->body) - body, body, number));
    /* One that landed twice, or late, would be back in its cell. */
    REQUIRE(!common->target.cells[(number + CELLS - 2 * WHILE_STOPPED) % CELLS].number);
    common->taken = number;
}

static timer_t stop_timer;

/* Sent by the requester, the signal would strike only when no request flows. */
static void stop_soon(int signal)
{
    (void)signal;
    if (!common->last)
        timer_settime(stop_timer, 0, &(struct itimerspec){.it_value.tv_nsec = 2000000}, NULL);
}

static void serve(int line)
{
    open_end(&end, IBV_QPT_RC, false);

    struct ibv_mr *mr = ibv_reg_mr(end.pd, common, sizeof(*common), ALL_RIGHTS);

    REQUIRE(mr);
    end.card.rkey = mr->rkey;
    end.card.address = (uintptr_t)common;
    meet(line, &end);
    exchange(line, &end);
    REQUIRE(
        !timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = SIGSTOP}, &stop_timer));
    REQUIRE(!sigaction(SIGCONT, &(struct sigaction){.sa_handler = stop_soon}, NULL));
    stop_soon(0);
    while (target_polls && !common->last)
        REQUIRE(!ibv_poll_cq(end.cq, 1, &(struct ibv_wc){0}));
    await(line);
}

static uint8_t *slot_bytes(uint64_t request)
{
    return end.buffer + request % QUEUE_DEPTH * sizeof(common->target.bulk);
}

static void poll_once(void)
{
    struct ibv_wc wc;
    uint64_t value;

    if (!ibv_poll_cq(end.cq, 1, &wc))
        return;
    REQUIRE(wc.status == IBV_WC_SUCCESS && wc.wr_id == completed);
    memcpy(&value, slot_bytes(completed), sizeof(value));
    REQUIRE(wc.opcode != IBV_WC_RDMA_READ || value >= read_after[completed % QUEUE_DEPTH]);
    completed++;
}

static uint8_t *await_slot(void)
{
    while (posted - completed == QUEUE_DEPTH)
        poll_once();
    return slot_bytes(posted);
}

static void post_at(enum ibv_wr_opcode opcode, const void *place, uint32_t length)
{
    struct request request = make_request(&end, opcode, length);

    request.sge.addr = (uintptr_t)slot_bytes(posted);
    request.wr.wr.rdma.remote_addr = (uintptr_t)place;
    request.wr.wr_id = posted++;
    REQUIRE(!post(&end, request));
}

static void write_message(void)
{
    uint64_t number = ++messages;
    uint32_t body = size_of(number) - sizeof(number);
    uint8_t *bytes = await_slot();

    memset(bytes, (uint8_t)number, body);
    memcpy(bytes + body, &number, sizeof(number));
    /* Some end in the middle of a word. The number's last byte is 0 in any case. */
    post_at(IBV_WR_RDMA_WRITE, (uint8_t *)&common->target.cells[number % CELLS].number - body,
            size_of(number) - (number % 7 == 0));
}

/* The requester takes the messages too, so that it does so while the target is stopped. */
static void take_arrivals(void)
{
    static uint64_t seen;
    uint64_t now = common->target.latest;

    REQUIRE(now >= seen);
    seen = now;
    while (common->taken + WHILE_STOPPED < messages)
        take_message(common->taken + 1);
}

static void step(void)
{
    write_message();
    memcpy(await_slot(), &messages, sizeof(messages));
    post_at(IBV_WR_RDMA_WRITE, &common->target.latest, sizeof(latest));
    latest = messages;
    if (is_mixed) {
        memset(await_slot(), 0, sizeof(latest));
        read_after[posted % QUEUE_DEPTH] = latest;
        post_at(IBV_WR_RDMA_READ, &common->target.latest, sizeof(latest));
    }
    if (is_mixed && messages % 200 == 0) {
        await_slot();
        post_at(IBV_WR_RDMA_WRITE, common->target.bulk, sizeof(common->target.bulk));
    }
    take_arrivals();
}

static void finish_requests(void)
{
    while (completed < posted)
        poll_once();
}

static void start(void)
{
    alarm(PATIENCE);
    common = mmap(NULL, sizeof(*common), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(common != MAP_FAILED);
    target = spawn(serve);
    open_end(&end, IBV_QPT_RC, false);
    meet(target.line, &end);
    exchange(target.line, &end);
}

/* The target is stopped, and stays so until all has landed. */
static void finish(void)
{
    finish_requests();
    while (common->taken < messages)
        take_message(common->taken + 1);
    common->last = messages;
    resume(target);
    wake(target.line);
    reap(target);
    for (int i = 0; i < CELLS; i++)
        REQUIRE(!common->target.cells[i].number);
    REQUIRE(common->target.latest == latest);
}

static bool has_stopped(void)
{
    int status;

    return waitpid(target.pid, &status, WUNTRACED | WNOHANG) == target.pid;
}

static void run_until_stopped(void)
{
    for (int i = 1; i % 200 || !has_stopped(); i++)
        step();
    for (int i = 0; i < WHILE_STOPPED; i++)
        step();
    finish_requests();
}

/* Now and then the target stops in mid-request. A sleeper polls only if a CPU is free. */
static void stop_again_and_again(void)
{
    start();
    run_until_stopped();
    for (int round = 0; round < STOPS || (target_polls && !counter(recalled_requests)); round++) {
        resume(target);
        run_until_stopped();
    }
    finish();
}

static void writes_to_a_poller(void)
{
    target_polls = true;
    stop_again_and_again();
}

static void writes_to_a_sleeper(void)
{
    stop_again_and_again();
}

static void a_mix_to_a_poller(void)
{
    is_mixed = true;
    writes_to_a_poller();
}

static void a_mix_to_a_sleeper(void)
{
    is_mixed = true;
    writes_to_a_sleeper();
}

/* Some of these WRITEs meet a target that has just stopped. */
static void nobody_polls(void)
{
    target_polls = true;
    start();
    for (int round = 0; round < STOPS / 4 || !counter(recalled_requests); round++) {
        if (round)
            resume(target);
        for (int i = 1; i % 200 || !has_stopped(); i++) {
            step();
            while (common->target.latest != latest)
                continue;
            finish_requests();
        }
    }
    finish();
}

/* For less time than the watchdog takes. */
static bool stays_unplaced(void)
{
    double until = seconds_on(CLOCK_MONOTONIC) + 30e-6;

    while (common->target.latest != latest)
        if (seconds_on(CLOCK_MONOTONIC) > until)
            return true;
    return false;
}

/* Requests that wait in the ring are not flushed, to land at some later time. */
static void the_qp_ends_first(void)
{
    target_polls = true;
    start();
    run_until_stopped();
    /* Until a full queue has gone unanswered for a while: those requests are in the ring. */
    for (bool is_stuck = false; !is_stuck;) {
        resume(target);
        for (int i = 1; !is_stuck && (i % 200 || !has_stopped()); i++) {
            finish_requests();
            for (int j = 0; j < QUEUE_DEPTH / 2; j++)
                step();
            is_stuck = stays_unplaced();
        }
    }
    REQUIRE(!move_to(&end, IBV_QPS_ERR, 0) && common->target.latest == latest);
    REQUIRE(waitpid(target.pid, NULL, WUNTRACED) == target.pid);
    finish();
}

/* Its recalled packets are still in the ring when their PSNs come round again. */
static void a_long_stop(void)
{
    enum { SIZE = 1 << 20, PSNS = 1 << 24, MTU = 1024 };

    target_polls = true;
    start();
    run_until_stopped();
    for (long recalled = -1; recalled < 0 || recalled == counter(recalled_requests);) {
        recalled = counter(recalled_requests);
        resume(target);
        run_until_stopped();
    }

    struct ibv_mr *mr = ibv_reg_mr(end.pd, malloc(SIZE), SIZE, ALL_RIGHTS);

    REQUIRE(mr);
    for (long psns = 0; psns < PSNS - 4 * SIZE / MTU; psns += SIZE / MTU) {
        struct request request = make_request(&end, IBV_WR_RDMA_READ, SIZE);

        request.sge = (struct ibv_sge){(uintptr_t)mr->addr, SIZE, mr->lkey};
        REQUIRE(!post(&end, request));
        expect_success(&end);
    }
    for (int i = 0; i < 10; i++) {
        resume(target);
        run_until_stopped();
    }
    finish();
}

int main(int argc, char **argv)
{
    static const struct named_case cases[] = {
        CASE(writes_to_a_poller), CASE(writes_to_a_sleeper),
        CASE(a_mix_to_a_poller),  CASE(a_mix_to_a_sleeper),
        CASE(nobody_polls),       CASE(the_qp_ends_first),
        CASE(a_long_stop),        {0},
    };

    run_named_case(argc, argv, cases);
    return 0;
}
