/*
 * Copies a value by a READ and a WRITE, with the fence on the wrong one of them.
 * After https://github.com/openucx/ucx/issues/8221
 */
#include "pair.h"

void client(void)
{
    await_peer();
    post(QP_A, IBV_WR_RDMA_READ, &words[0], 1, 0, is_mended ? 0 : IBV_SEND_FENCE);
    post(QP_A, IBV_WR_RDMA_WRITE, &words[0], 1, 1,
         IBV_SEND_SIGNALED | (is_mended ? IBV_SEND_FENCE : 0));
    await(send_cq);
}

void server(void)
{
    words[0] = 1;
    tell_peer();
}
