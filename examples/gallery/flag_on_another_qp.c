/*
 * Takes QPs in turn, so the flag that announces the data goes by another one.
 * After https://github.com/flagos-ai/FlagCX/pull/461
 */
#include "pair.h"

enum { DATA, FLAG };

void client(void)
{
    words[DATA] = 42;
    words[FLAG] = 1;
    post(QP_A, IBV_WR_RDMA_WRITE, &words[DATA], 1, DATA, IBV_SEND_SIGNALED);
    post(is_mended ? QP_A : QP_B, IBV_WR_RDMA_WRITE, &words[FLAG], 1, FLAG, IBV_SEND_SIGNALED);
    await(send_cq);
    await(send_cq);
}

void server(void)
{
    while (!__atomic_load_n(&words[FLAG], __ATOMIC_ACQUIRE))
        ;
    CHECK(words[DATA] == 42);
}
