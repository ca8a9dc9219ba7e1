/*
 * Fetches a value, and then overwrites it. The READ may see the WRITE.
 * After https://github.com/openucx/ucx/issues/7215
 */
#include "pair.h"

void client(void)
{
    await_peer();
    words[1] = 2;
    post(QP_A, IBV_WR_RDMA_READ, &words[0], 1, 0, 0);
    post(QP_A, IBV_WR_RDMA_WRITE, &words[1], 1, 0,
         IBV_SEND_SIGNALED | (is_mended ? IBV_SEND_FENCE : 0));
    await(send_cq);
    CHECK(words[0] == 1);
}

void server(void)
{
    words[0] = 1;
    tell_peer();
}
