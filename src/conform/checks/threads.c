/* Every verb may be called from several threads at once. */
#include "conform/work.h"

#include <pthread.h>
#include <stdatomic.h>

#define GROUP  "threads"
#define SOURCE MAN("ibv_alloc_td")

enum { THREADS = 4, EACH = 500, TOTAL = THREADS * EACH };

static struct end *ends[THREADS];
static atomic_int completed;
static atomic_bool seen[TOTAL];

static void run_threads(void *(*body)(void *))
{
    pthread_t threads[THREADS];

    for (uintptr_t i = 0; i < THREADS; i++)
        MUST(pthread_create(&threads[i], NULL, body, (void *)i));
    for (int i = 0; i < THREADS; i++)
        MUST(pthread_join(threads[i], NULL));
}

static void collect(struct ibv_cq *cq)
{
    struct ibv_wc wcs[4];
    int polled = ibv_poll_cq(cq, COUNT(wcs), wcs);

    EXPECT_GE(polled, 0);
    for (int i = 0; i < polled; i++) {
        expect_status(&wcs[i], IBV_WC_SUCCESS, IBV_WC_SUCCESS);
        EXPECT_LE(wcs[i].wr_id, TOTAL - 1);
        if (atomic_exchange(&seen[wcs[i].wr_id], true))
            fail("request %d: expected one completion, seen two", (int)wcs[i].wr_id);
        completed++;
    }
}

static bool post_one(struct end *end, uint64_t id)
{
    struct ibv_sge sge = sge_at(end, 8 * id, 8);

    /* Which error a full queue gives is the business of other checks. */
    return !(self.side == A ? try_post(end, request(end, SEND, id, 8 * id, 8))
                            : try_post_recv(end, id, &sge, 1));
}

static void *post_and_poll(void *number)
{
    struct end *end = ends[(uintptr_t)number];
    struct ibv_cq *cq = self.side == A ? end->send_cq : end->recv_cq;

    for (uint64_t id = (uintptr_t)number; id < TOTAL; id += THREADS) {
        if (self.side == A)
            *word_at(end, 8 * id) = id + 1;
        WAIT_UNTIL (post_one(end, id))
            collect(cq);
    }
    WAIT_UNTIL (completed == TOTAL)
        collect(cq);
    return NULL;
}

static void expect_each_message_once(void)
{
    static bool arrived[TOTAL];

    run_threads(post_and_poll);
    for (int id = 0; self.side == B && id < TOTAL; id++) {
        uint64_t message = *word_at(ends[id % THREADS], 8 * id);

        EXPECT_GE(message, 1);
        EXPECT_LE(message, TOTAL);
        EXPECT(!arrived[message - 1]);
        arrived[message - 1] = true;
    }
}

CHECK(one_qp, PAIR, "Threads that post to one QP and poll its CQ see each message once.", SOURCE)
{
    struct end *end = CONNECT(.depth = 128, .send_cq = make_cq(TOTAL), .recv_cq = make_cq(TOTAL));

    for (int i = 0; i < THREADS; i++)
        ends[i] = end;
    expect_each_message_once();
}

CHECK(one_cq_and_srq, PAIR, "Threads whose QPs share a CQ and an SRQ see each message once.",
      SOURCE)
{
    struct ibv_cq *cq = make_cq(TOTAL);
    struct ibv_srq *srq = make_srq(128);

    for (int i = 0; i < THREADS; i++)
        ends[i] = CONNECT(.send_cq = cq, .recv_cq = cq, .srq = srq);
    expect_each_message_once();
}

static void write_and_read_back(struct end *end, uint32_t seed)
{
    size_t length = 16 * KIB, offset = self.side * length;
    struct ibv_send_wr *wr = request(end, WRITE, 1, offset, length);

    fill(end->buffer + offset, length, seed);
    aim(wr, end->peer.addr + 2 * length + offset, end->peer.rkey);
    perform(end, wr);
    memset(end->buffer + offset, 0, length);
    wr->opcode = READ;
    perform(end, wr);
    expect_bytes(end->buffer + offset, length, seed);
}

static void *churn_or_transfer(void *number)
{
    for (int round = 1; round <= 25; round++) {
        during("thread %d, round %d", (int)(uintptr_t)number, round);
        if (!number) {
            write_and_read_back(ends[0], round);
            continue;
        }

        struct end *end = OPEN(.channel = true);
        end->peer = end_address(end);
        climb_to(end, IBV_QPS_RTS);
        write_and_read_back(end, round);
        end_close(end);
    }
    return NULL;
}

CHECK(objects_come_and_go, PAIR, "Threads make and destroy objects while another moves data.",
      SOURCE)
{
    ends[0] = CONNECT();
    run_threads(churn_or_transfer);
}

static void *post_while_breaking(void *number)
{
    struct end *end = ends[0];

    for (int i = 0; i < 16; i++) {
        if (!number && i == 8)
            move_to(end, IBV_QPS_ERR);
        post_op(end, WRITE, (uintptr_t)number * 16 + i, 0, 4 * KIB);
    }
    return NULL;
}

CHECK(flush_amid_posts, PAIR,
      "Requests posted while another thread moves the QP to ERR complete once.",
      SOURCE "; " LINUX("sw/rdmavt/qp.c, ib_rvt_state_ops"))
{
    ends[0] = CONNECT(.depth = THREADS * 16);
    ON (A) {
        int next[THREADS] = {0};

        run_threads(post_while_breaking);
        for (int i = 0; i < THREADS * 16; i++) {
            struct ibv_wc wc = next_completion(ends[0]->send_cq);

            EXPECT_LE(wc.wr_id, THREADS * 16 - 1);
            EXPECT_EQ(wc.wr_id % 16, next[wc.wr_id / 16]++);
        }
        expect_silence(ends[0]);
    }
}
