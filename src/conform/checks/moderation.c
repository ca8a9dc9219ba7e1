/* CQ moderation. */
#include "conform/work.h"

#define GROUP  "moderation"
#define SOURCE MAN("ibv_modify_cq")

enum { PER_EVENT = 4 };

static struct end *moderated(uint16_t period_us)
{
    const struct ibv_cq_moderation_caps *caps = &dev.attr_ex.cq_mod_caps;
    struct ibv_modify_cq_attr attr = {IBV_CQ_ATTR_MODERATE, {PER_EVENT, period_us}};

    need(caps->max_cq_count >= PER_EVENT && caps->max_cq_period >= period_us, "CQ moderation");

    struct end *end = CONNECT(.channel = true);

    MUST(ibv_modify_cq(end->send_cq, &attr));
    return end;
}

static void take_event(struct end *end)
{
    struct ibv_cq *cq;
    void *context;

    if (!readable(end->channel->fd, self.patience_ms))
        fail("expected a completion event, seen none in %d ms", self.patience_ms);
    MUST_SYS(ibv_get_cq_event(end->channel, &cq, &context));
    ibv_ack_cq_events(cq, 1);
}

CHECK(by_time, SOLO | RC,
      "With fewer completions than the count, the event still comes; it may wait for the period.",
      SOURCE)
{
    enum { PERIOD_US = 4000 };
    struct end *end = moderated(PERIOD_US);
    bool was_early = false;

    for (int round = 0; round < 3; round++) {
        MUST(ibv_req_notify_cq(end->send_cq, 0));

        uint64_t start_us = now_us();

        post_op(end, WRITE, 1, 0, 8);
        take_event(end);
        was_early |= now_us() - start_us < PERIOD_US;
        expect_sent(end, 1);
    }
    note(was_early ? "sooner" : "after the period");
}

CHECK(by_count, SOLO | RC, "The count of completions gives one event, without the period's wait.",
      SOURCE)
{
    struct end *end = moderated(4095);

    MUST(ibv_req_notify_cq(end->send_cq, 0));
    for (int i = 0; i < PER_EVENT; i++)
        perform_op(end, WRITE, 0, 8);
    note(readable(end->channel->fd, 0) ? "with the last completion" : "later");
    take_event(end);
    EXPECT(!readable(end->channel->fd, LINGER_MS));
}

CHECK(destroyed_while_waiting, SOLO | RC, "A CQ whose event is held back can be destroyed.", SOURCE)
{
    struct end *end = moderated(4095);

    MUST(ibv_req_notify_cq(end->send_cq, 0));
    perform_op(end, WRITE, 0, 8);
    end_close(end);
    linger();
}
