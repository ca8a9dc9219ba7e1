/*
 * Polls, arms and sleeps. What completes between the first two raises no event.
 * After https://github.com/ofiwg/libfabric/issues/796
 */
#include "pair.h"

void client(void)
{
    post(QP_A, IBV_WR_RDMA_READ, words, WORDS, 0, IBV_SEND_SIGNALED);
    while (!has_completed(send_cq)) {
        CHECK(!ibv_req_notify_cq(send_cq, 0));
        if (is_mended && has_completed(send_cq))
            break;
        sleep_until_event();
    }
}

void server(void)
{
}
