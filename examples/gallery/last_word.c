/*
 * Takes a message's last word as the sign that all of it has come.
 * After https://github.com/ofiwg/libfabric/issues/655
 */
#include "pair.h"

enum { LENGTH = 512 };

void client(void)
{
    for (int i = 0; i < LENGTH; i++)
        words[i] = 1 + i;
    await_peer();
    post(QP_A, is_mended ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE, words, LENGTH, 0,
         IBV_SEND_SIGNALED);
    await(send_cq);
}

void server(void)
{
    post_receive(QP_A, &words[LENGTH], 1);
    tell_peer();
    if (is_mended)
        await(receive_cq);
    while (!__atomic_load_n(&words[LENGTH - 1], __ATOMIC_ACQUIRE))
        ;
    CHECK(words[0] == 1);
}
