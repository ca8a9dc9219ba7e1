/*
 * A registration cache knows the address, but the memory there is new.
 * After https://github.com/ofi-cray/libfabric-cray/issues/1350
 */
#include "pair.h"

void client(void)
{
    reallocate();
    if (is_mended)
        register_again();
    words[0] = 1;
    post(QP_A, IBV_WR_RDMA_WRITE, words, 1, 0, IBV_SEND_SIGNALED);
    await(send_cq);
}

void server(void)
{
    if (is_mended)
        learn_key();
}
