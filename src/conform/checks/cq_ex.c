/* Extended CQs and their timestamps. */
#include "conform/work.h"

#include <endian.h>
#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

#define GROUP  "cq-ex"
#define SOURCE MAN("ibv_create_cq_ex")

enum {
    USUAL_FIELDS = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM | IBV_WC_EX_WITH_QP_NUM,
    ENTRIES = 1000,
};

static struct ibv_cq_ex *cq;

static struct ibv_cq *make_cq_ex(uint64_t fields)
{
    struct ibv_cq_init_attr_ex init = {.cqe = ENTRIES, .wc_flags = fields};

    cq = OPTIONAL(ibv_create_cq_ex(dev.context, &init));
    return ibv_cq_ex_to_cq(cq);
}

static int start_poll(void)
{
    return ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0});
}

static bool has_entry(void)
{
    int error = start_poll();

    EXPECT_EITHER(error, 0, ENOENT);
    return !error;
}

static void await_entry(uint64_t id, enum ibv_wc_status status)
{
    WAIT_UNTIL (has_entry()) {
    }
    EXPECT_EQ(cq->wr_id, id);
    EXPECT_EQ(cq->status, status);
}

CHECK(one_entry, PAIR,
      "A CQ with one entry gives 0 from start, ENOENT from next, and ENOENT from the next start.",
      SOURCE)
{
    struct end *end = CONNECT(.send_cq = make_cq_ex(USUAL_FIELDS));

    for (int id = 0; id < 3; id++) {
        EXPECT_ERRNO(start_poll(), ENOENT);
        post_op(end, WRITE, id, 0, 0);
        await_entry(id, IBV_WC_SUCCESS);
        EXPECT_ERRNO(ibv_next_poll(cq), ENOENT);
        ibv_end_poll(cq);
    }
    EXPECT_ERRNO(start_poll(), ENOENT);
}

CHECK(fields, PAIR | RC | UD | XRC, "The readers give the fields that were asked for.", SOURCE)
{
    bool datagram = self.transport == UD;
    struct end *end =
        CONNECT(.recv_cq = make_cq_ex(USUAL_FIELDS | (datagram ? IBV_WC_EX_WITH_SRC_QP : 0)));

    ON (B)
        post_recv(end, 1, 0, 200);
    ON (A)
        perform_op(end, SEND_IMM, 0, 123);
    ON (B) {
        await_entry(1, IBV_WC_SUCCESS);
        EXPECT_EQ(ibv_wc_read_opcode(cq), IBV_WC_RECV);
        EXPECT_EQ(ibv_wc_read_byte_len(cq), datagram ? 123 + GRH_SIZE : 123);
        EXPECT_EQ(ibv_wc_read_wc_flags(cq) & IBV_WC_WITH_IMM, IBV_WC_WITH_IMM);
        EXPECT_EQ(be32toh(ibv_wc_read_imm_data(cq)), IMMEDIATE);
        EXPECT_EQ(ibv_wc_read_qp_num(cq), end_address(end).recv_qpn);
        if (datagram)
            EXPECT_EQ(ibv_wc_read_src_qp(cq), end->peer.send_qpn);
        ibv_end_poll(cq);
    }
}

static void add_flushes(int count)
{
    struct end *end = CONNECT(.recv_cq = make_cq_ex(USUAL_FIELDS), .depth = count);

    for (int id = 0; id < count; id++)
        post_recv(end, id, 0, 8);
    move_to(end, IBV_QPS_ERR);
}

CHECK(batch_may_end_early, SOLO,
      "A batch consumes only the entries that it visited; ibv_poll_cq may take the next.", SOURCE)
{
    add_flushes(4);
    linger();
    await_entry(0, IBV_WC_WR_FLUSH_ERR);
    MUST(ibv_next_poll(cq));
    EXPECT_EQ(cq->wr_id, 1);
    ibv_end_poll(cq);
    expect_flushed(ibv_cq_ex_to_cq(cq), 2, 1);
    await_entry(3, IBV_WC_WR_FLUSH_ERR);
    ibv_end_poll(cq);
    EXPECT_ERRNO(start_poll(), ENOENT);
}

static atomic_int visits[ENTRIES], visited;

static void *visit_entries(void *unused)
{
    WAIT_UNTIL (visited >= ENTRIES) {
        if (!has_entry())
            continue;
        for (int batch = 0; batch == 0 || (batch < 3 && ibv_next_poll(cq) == 0); batch++) {
            EXPECT_LE(cq->wr_id, ENTRIES - 1);
            visits[cq->wr_id]++;
            visited++;
        }
        ibv_end_poll(cq);
    }
    return unused;
}

CHECK(two_threads, SOLO, "Two threads that poll one CQ see each entry once between them.", SOURCE)
{
    pthread_t other;

    add_flushes(ENTRIES);
    MUST(pthread_create(&other, NULL, visit_entries, NULL));
    visit_entries(NULL);
    MUST(pthread_join(other, NULL));
    for (int id = 0; id < ENTRIES; id++)
        EXPECT_EQ(visits[id], 1);
}

CHECK(frees_send_slots, PAIR, "A batch frees send slots, as ibv_poll_cq does.", SOURCE)
{
    struct end *end = CONNECT(.send_cq = make_cq_ex(USUAL_FIELDS), .depth = 4);

    for (uint32_t id = 0; id < 4 * end->cap.max_send_wr; id++) {
        post_op(end, WRITE, id, 0, 0);
        await_entry(id, IBV_WC_SUCCESS);
        ibv_end_poll(cq);
    }
}

static uint64_t device_clock(void)
{
    struct ibv_values_ex values = {.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};

    MUST(ibv_query_rt_values_ex(dev.context, &values));
    EXPECT_EQ(values.comp_mask, IBV_VALUES_MASK_RAW_CLOCK);
    return (uint64_t)values.raw_clock.tv_sec * 1000000000 + values.raw_clock.tv_nsec;
}

CHECK(
    timestamps, PAIR,
    "A timestamp lies between readings of the device's clock around the work, and that clock runs "
    "at hca_core_clock.",
    SOURCE "; " MAN("ibv_query_rt_values_ex"))
{
    need(dev.attr_ex.completion_timestamp_mask && dev.attr_ex.hca_core_clock, "timestamps");
    struct end *end = CONNECT(.send_cq = make_cq_ex(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP));
    uint64_t mask = dev.attr_ex.completion_timestamp_mask, start_us = now_us();
    uint64_t before = device_clock();

    linger();
    post_op(end, WRITE, 1, 0, 8);
    await_entry(1, IBV_WC_SUCCESS);
    uint64_t ticks = (ibv_wc_read_completion_ts(cq) - before) & mask;
    ibv_end_poll(cq);
    EXPECT_LE(ticks, (device_clock() - before) & mask);

    uint64_t stamped_us = ticks * 1000 / dev.attr_ex.hca_core_clock;
    EXPECT_GE(stamped_us, LINGER_MS * 900);
    EXPECT_LE(stamped_us, (now_us() - start_us) * 11 / 10);
}

CHECK(wall_clock, PAIR, "A wall-clock timestamp is the time of day, in nanoseconds.", SOURCE)
{
    need(dev.attr_ex.completion_timestamp_mask, "timestamps");
    struct end *end = CONNECT(.send_cq = make_cq_ex(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK));
    time_t before = time(NULL);

    post_op(end, WRITE, 1, 0, 8);
    await_entry(1, IBV_WC_SUCCESS);
    time_t stamped = ibv_wc_read_completion_wallclock_ns(cq) / 1000000000;
    ibv_end_poll(cq);
    /* A card's own clock may keep atomic time, which is most of a minute ahead. */
    EXPECT_GE(stamped, before - 60);
    EXPECT_LE(stamped, time(NULL) + 60);
}

CHECK(unknown_field, SOLO, "A CQ that asks for a field that does not exist is refused.", SOURCE)
{
    struct ibv_cq_init_attr_ex init = {.cqe = 1, .wc_flags = 1 << 30};

    make_cq_ex(USUAL_FIELDS);
    EXPECT_EITHER(IF_NULL(ibv_create_cq_ex(dev.context, &init)), EOPNOTSUPP, EINVAL);
}
