/*
 * Sleeps on a channel whose CQ nobody has armed.
 * After https://github.com/ofiwg/libfabric/issues/795
 */
#include "pair.h"

void client(void)
{
    if (is_mended)
        CHECK(!ibv_req_notify_cq(send_cq, 0));
    post(QP_A, IBV_WR_RDMA_WRITE, words, 1, 0, IBV_SEND_SIGNALED);
    sleep_until_event();
    await(send_cq);
}

void server(void)
{
}
