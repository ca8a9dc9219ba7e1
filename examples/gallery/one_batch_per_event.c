/*
 * Takes one batch of completions for each event, however many there are.
 * After https://github.com/linux-rdma/perftest/pull/203
 */
#include "pair.h"

enum { COUNT = 40, BATCH = 16 };

void client(void)
{
    await_peer();
    for (int i = 0; i < COUNT; i++)
        post(QP_A, IBV_WR_SEND, words, 1, 0, i == COUNT - 1 ? IBV_SEND_SIGNALED : 0);
    await(send_cq);
    tell_peer();
}

void server(void)
{
    struct ibv_wc batch[BATCH];

    for (int i = 0; i < COUNT; i++)
        post_receive(QP_A, &words[i], 1);
    CHECK(!ibv_req_notify_cq(receive_cq, 0));
    tell_peer();
    await_peer();
    for (int taken = 0, count; taken < COUNT;) {
        sleep_until_event();
        CHECK(!ibv_req_notify_cq(receive_cq, 0));
        do
            taken += count = ibv_poll_cq(receive_cq, BATCH, batch);
        while (is_mended && count);
    }
}
