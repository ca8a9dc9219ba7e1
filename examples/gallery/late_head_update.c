/*
 * Clears a ring's head for the next round, while the last round's update may be in flight.
 * After https://github.com/deepseek-ai/DeepEP/pull/310
 */
#include "pair.h"

enum { HEAD };

void client(void)
{
    words[0] = 17;
    post(QP_A, IBV_WR_RDMA_WRITE, &words[0], 1, HEAD, is_mended ? IBV_SEND_SIGNALED : 0);
    if (is_mended)
        await(send_cq);
    post(QP_B, IBV_WR_RDMA_WRITE, &words[1], 1, HEAD, IBV_SEND_SIGNALED);
    await(send_cq);
}

void server(void)
{
}
